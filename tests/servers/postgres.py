import signal
from pathlib import Path

from tests.servers.base import HOST, Server, find_program, with_database


class Postgres(Server):
    """`settings` are server settings. The user `postgres` needs no password; others do."""

    stop_signal = signal.SIGINT  # SIGTERM would wait for the clients to leave.
    orphan_signal = "QUIT"  # Unlike SIGKILL, it frees the shared memory.
    refuses_root = True

    def __init__(self, **settings):
        versions = Path("/usr/lib/postgresql").glob("*/bin")
        newest_first = sorted(versions, key=lambda path: -float(path.parent.name))
        self._programs = (
            find_program("postgres", package="postgresql", also_in=newest_first).resolve().parent
        )
        super().__init__()
        self._settings = {
            "listen_addresses": HOST,
            "port": self.port,
            "unix_socket_directories": "",
            "max_connections": 300,
            "dynamic_shared_memory_type": "mmap",  # In the data directory, so a crash leaks none.
            **settings,
        }

    def execute(self, sql, url=None):
        """Run SQL outside a transaction, in the database at `url`, and return any rows."""
        import psycopg

        with psycopg.connect(url or self.url, autocommit=True, connect_timeout=10) as connection:
            cursor = connection.execute(sql)
            return cursor.fetchall() if cursor.description else []

    def version(self):
        return "PostgreSQL " + self.execute("SHOW server_version")[0][0].split()[0]

    def close(self):
        self.stop_signal = signal.SIGQUIT
        self.stop()
        super().close()

    def _own_url(self):
        return f"postgresql://postgres@{HOST}:{self.port}/postgres"

    def _initialise(self):
        self._run(
            self._programs / "initdb",
            *("-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8"),
            *("--no-locale", "--no-sync"),
        )
        (self.directory / "data/pg_hba.conf").write_text(
            f"host all postgres {HOST}/32 trust\nhost all all {HOST}/32 scram-sha-256\n"
        )

    def _launch(self):
        settings = (f"--{name}={value}" for name, value in self._settings.items())
        self._spawn(self._programs / "postgres", "-D", "data", *settings)

    def _is_ready(self):
        import psycopg

        try:
            return self.execute("SELECT 1")
        except psycopg.OperationalError:
            return False

    def _create_namespace(self, name):
        self.execute(f"CREATE DATABASE {name}")
        return with_database(self.url, name)

    def _drop_namespace(self, name):
        self.execute(f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")
