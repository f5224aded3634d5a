import getpass
from contextlib import suppress
from urllib.parse import unquote, urlsplit

from tests.servers.base import HOST, Server, find_program, with_database


class MySQL(Server):
    """MariaDB or Oracle's MySQL, whichever PATH has first. `settings` are server options."""

    def __init__(self, **settings):
        self._program = find_program("mysqld", "mariadbd", package="mariadb-server")
        super().__init__()
        self._settings = {
            "bind_address": HOST,
            "port": self.port,
            "max_connections": 300,
            "innodb_flush_log_at_trx_commit": 1,
            **settings,
        }

    def execute(self, sql, url=None):
        """Run one statement, in the database at `url`, and return any rows."""
        import pymysql

        target = urlsplit(url or self.url)
        connection = pymysql.connect(
            host=target.hostname,
            port=target.port or 3306,
            user=unquote(target.username or ""),
            password=unquote(target.password or ""),
            database=target.path[1:] or None,
            autocommit=True,
            read_timeout=120,
        )
        with connection, connection.cursor() as cursor:
            cursor.execute(sql)
            return list(cursor.fetchall())

    def version(self):
        version = self.execute("SELECT VERSION()")[0][0]
        return f"{'MariaDB' if 'MariaDB' in version else 'MySQL'} {version.split('-')[0]}"

    def _own_url(self):
        return f"mysql://root@{HOST}:{self.port}/"

    def _common_options(self):
        # --no-defaults must come first. It keeps the machine's own server's settings out.
        return [
            "--no-defaults",
            f"--datadir={self.directory / 'data'}",
            f"--tmpdir={self.directory}",
            f"--user={getpass.getuser()}",
        ]

    def _initialise(self):
        if "MariaDB" not in self._run(self._program, "--no-defaults", "--version"):
            self._settings["mysqlx"] = "OFF"  # It would listen on a fixed port.
            self._run(self._program, *self._common_options(), "--initialize-insecure")
            return
        installer = find_program(
            "mariadb-install-db",
            package="mariadb-server",
            also_in=[self._program.parent.parent / "scripts"],
        )
        self._run(
            installer,
            *self._common_options(),
            "--auth-root-authentication-method=normal",
            "--skip-test-db",
        )

    def _launch(self):
        self._spawn(
            self._program,
            *self._common_options(),
            f"--socket={self.directory / 'socket'}",
            f"--pid-file={self.directory / 'pid'}",
            *(f"--{name}={value}" for name, value in self._settings.items()),
        )

    def _is_ready(self):
        import pymysql

        try:
            return self.execute("SELECT 1")
        except pymysql.OperationalError:
            return False

    def _create_namespace(self, name):
        self.execute(f"CREATE DATABASE {name}")
        return with_database(self.url, name)

    def _drop_namespace(self, name):
        import pymysql

        # A transaction that a test left open would block the drop.
        sessions = f"SELECT id FROM information_schema.processlist WHERE db = '{name}'"
        for (session,) in self.execute(sessions):
            with suppress(pymysql.MySQLError):
                self.execute(f"KILL {session}")
        self.execute(f"DROP DATABASE IF EXISTS {name}")
