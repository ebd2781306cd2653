"""A real PostgreSQL server on loopback. `postgres` is an empty database, new for each test."""

import shutil
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import psycopg
import pytest

from tests.support.servers import AS_USER, create_server_directory, find_free_port, require_program

USER = "grimp"
PASSWORD = "s3cret-of-the-test-server"


@dataclass(frozen=True)
class PostgresDatabase:
    port: int
    name: str
    host = "127.0.0.1"
    user = USER
    password = PASSWORD

    @property
    def url(self):
        return self.build_url(self.user, self.password)

    def build_url(self, user, password):
        return f"postgresql://{user}:{password}@{self.host}:{self.port}/{self.name}"

    def connect(self, autocommit=True):
        return psycopg.connect(self.url, autocommit=autocommit)

    def run_sql(self, statement, parameters=None):
        """Run and commit `statement`, and return its rows, if any."""
        with self.connect() as connection:
            cursor = connection.execute(statement, parameters)
            return cursor.fetchall() if cursor.description else None


class PostgresServer:
    def __init__(self, directory, durable):
        installed = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
        self.programs = require_program(installed[-1] if installed else shutil.which("initdb"), "postgresql").parent
        self.directory, self.port, self._numbers = directory, find_free_port(), count()
        self._options = f"-h 127.0.0.1 -p {self.port} -k {directory} -c fsync={'on' if durable else 'off'}"
        password_file = directory / "password"
        password_file.write_text(PASSWORD)
        password_file.chmod(0o644)
        self._run_program(
            "initdb", "-N", "-E", "UTF8", "--no-locale", "-A", "md5", "-U", USER, "--pwfile", password_file
        )

    def start(self):
        self._run_program("pg_ctl", "-w", "-l", self.directory / "log", "-o", self._options, "start")

    def stop(self):
        """Stop immediately, without waiting for open transactions."""
        self._run_program("pg_ctl", "-w", "-m", "immediate", "stop")

    def create_database(self):
        name = f"db{next(self._numbers)}"
        PostgresDatabase(self.port, "postgres").run_sql(f"CREATE DATABASE {name}")
        return PostgresDatabase(self.port, name)

    def _run_program(self, program, *arguments):
        command = [self.programs / program, "-D", self.directory / "data", *arguments]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **AS_USER)


@contextmanager
def start_postgres(is_durable=False):
    with create_server_directory() as directory:
        server = PostgresServer(directory, is_durable)
        server.start()
        try:
            yield server
        finally:
            server.stop()


@pytest.fixture(scope="session")
def postgres_server():
    with start_postgres() as server:
        yield server


@pytest.fixture
def postgres(postgres_server):
    return postgres_server.create_database()
