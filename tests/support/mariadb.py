"""A real MariaDB server on loopback. `mariadb` is an empty database, new for each test."""

import os
import shutil
import socket
import subprocess
from dataclasses import dataclass
from itertools import count

import pymysql
import pytest

from tests.support.servers import AS_USER, create_server_directory, find_free_port, require_program, wait_until

USER = "grimp"
PASSWORD = "s3cret-of-the-test-server"
_numbers = count()


@dataclass(frozen=True)
class MariaDatabase:
    port: int
    name: str

    @property
    def url(self):
        return self.build_url(USER, PASSWORD)

    def build_url(self, user, password):
        return f"mysql+pymysql://{user}:{password}@127.0.0.1:{self.port}/{self.name}"

    def run_sql(self, statement, parameters=None):
        """Run and commit `statement`, and return its rows. Double quotes delimit identifiers, as in standard SQL."""
        login = {"host": "127.0.0.1", "port": self.port, "user": USER, "password": PASSWORD}
        options = {"autocommit": True, "sql_mode": "ANSI_QUOTES", "ssl_disabled": True}
        with pymysql.connect(database=self.name, **login, **options) as connection:
            cursor = connection.cursor()
            cursor.execute(statement, parameters)
            return list(cursor.fetchall())


@pytest.fixture(scope="session")
def mariadb_server():
    path = f"{os.environ['PATH']}:/usr/sbin"
    program = require_program(shutil.which("mariadbd", path=path), "mariadb-server")
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, **AS_USER}
    with create_server_directory() as directory:
        options = ["--no-defaults", f"--datadir={directory}/data", "--innodb-log-file-size=8M"]
        options += ["--innodb-flush-log-at-trx-commit=0", "--skip-name-resolve"]
        subprocess.run(["mariadb-install-db", *options, "--skip-test-db"], check=True, **quiet)
        setup, port = directory / "setup.sql", find_free_port()
        setup.write_text(f"GRANT ALL ON *.* TO {USER} IDENTIFIED BY '{PASSWORD}' WITH GRANT OPTION;\n")
        setup.chmod(0o644)
        options += ["--bind-address=127.0.0.1", f"--port={port}", f"--socket={directory}/socket"]
        server = subprocess.Popen([program, *options, f"--init-file={setup}"], **quiet)

        def is_listening():
            assert server.poll() is None, "MariaDB did not start"
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        try:
            wait_until(is_listening)
            yield MariaDatabase(port, "mysql")
        finally:
            server.kill()
            server.wait()


@pytest.fixture
def mariadb(mariadb_server):
    name = f"db{next(_numbers)}"
    mariadb_server.run_sql(f"CREATE DATABASE {name} CHARACTER SET utf8mb4")
    return MariaDatabase(mariadb_server.port, name)
