"""A real S3-compatible server, MinIO, on loopback."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from http.client import HTTPConnection
from uuid import uuid4

import pytest

from tests.support.servers import find_free_port, require_program, wait_until

KEY, SECRET = "test-key", "test-secret-marker"

# For every process that connects to the server: it must not look up credentials elsewhere.
CLIENT_ENV = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_DEFAULT_REGION": "us-east-1",
}


class S3Server:
    def __init__(self, directory):
        self.directory = directory
        self.port = find_free_port()
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.storage_options = {"key": KEY, "secret": SECRET, "endpoint_url": self.endpoint}

    def start(self):
        settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "HOME": str(self.directory)}
        offline = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
        self._process = subprocess.Popen(
            [shutil.which("minio"), "server", "--quiet", "--address", f"127.0.0.1:{self.port}", "data"],
            cwd=self.directory,
            env=settings | offline,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        wait_until(self._is_ready, timeout_seconds=120)

    def stop(self):
        self._process.kill()
        self._process.wait()

    def create_bucket(self):
        """Create an empty bucket, and return its URL."""
        import s3fs

        name = f"test-{uuid4().hex[:12]}"
        s3fs.S3FileSystem(**self.storage_options).mkdir(name)
        return f"s3://{name}"

    def _is_ready(self):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=5)
        try:
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200
        except OSError:
            return False
        finally:
            connection.close()


@contextmanager
def start_s3(directory):
    require_program(shutil.which("minio"), "minio-server")
    server = S3Server(directory)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in CLIENT_ENV.items():
            patch.setenv(name, value)
        try:
            server.start()
            yield server
        finally:
            server.stop()
