from urllib.parse import urlsplit

from tests.servers.base import HOST, Server, find_program, with_database
from tests.servers.postgres import Postgres


class PgBouncer(Server):
    """Transaction pooling in front of `postgres`, by default a server of its own."""

    refuses_root = True

    def __init__(self, postgres=None, **settings):
        self._program = find_program("pgbouncer", package="pgbouncer")
        self._owns_postgres = postgres is None
        self.postgres = postgres or Postgres()
        super().__init__()
        self._settings = {
            "listen_addr": HOST,
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "any",
            "pool_mode": "transaction",
            "max_client_conn": 500,
            # Hands out a different server connection each time, which exposes session state.
            "server_round_robin": 1,
            **settings,
        }

    def direct(self, url):
        """The URL of the same database that bypasses the pooler."""
        return with_database(self.postgres.url, urlsplit(url).path[1:])

    def stop(self):
        self.kill()  # It stores nothing, and newer versions wait for clients on SIGTERM.

    def _own_url(self):
        return f"postgresql://postgres@{HOST}:{self.port}/postgres"

    def _initialise(self):
        if self._owns_postgres:
            self._resources.enter_context(self.postgres)
        target = urlsplit(self.postgres.url)
        login = f"user={target.username}" + (
            f" password={target.password}" if target.password else ""
        )
        lines = [
            "[databases]",
            f"* = host={target.hostname} port={target.port or 5432} {login}",
            "[pgbouncer]",
            *(f"{name} = {value}" for name, value in self._settings.items()),
        ]
        (self.directory / "pgbouncer.ini").write_text("\n".join(lines) + "\n")

    def _launch(self):
        self._spawn(self._program, "pgbouncer.ini")

    def _create_namespace(self, name):
        self.postgres._create_namespace(name)
        return with_database(self.url, name)

    def _drop_namespace(self, name):
        if self.postgres.running:
            self.postgres._drop_namespace(name)
