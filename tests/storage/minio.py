"""A real MinIO on loopback, and the fixtures that give a test a bucket in it."""

import itertools
import os
import socket
import subprocess
import time
import urllib.request

import pytest

from tests.support.requirements import require_program

ACCESS_KEY = "gradwire-tests"
SECRET_KEY = "not-a-real-secret-4f1c9a"
_bucket_numbers = itertools.count()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until_ready(process, url, log):
    """Poll a server that was just started, failing with its log if it dies or stays silent."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + 90
    while process.poll() is None and time.monotonic() < deadline:
        try:
            direct.open(url, timeout=5).close()
            return
        except OSError:
            time.sleep(0.05)
    process.kill()
    raise RuntimeError(f"{process.args[0]} did not start:\n{log.read_text()}")


def aws_environment(endpoint):
    """Settings that leave boto3 no source of credentials or endpoints but these."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }


def use_environment(monkeypatch, environment):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)


class Minio:
    def __init__(self, folder):
        self._program = require_program("minio", "run .ci/setup/storage.sh")
        self._folder = folder
        self._address = f"127.0.0.1:{free_port()}"
        self.endpoint = f"http://{self._address}"
        self.environment = aws_environment(self.endpoint)

    def start(self):
        log = self._folder / "log"
        with log.open("a") as output:
            self._process = subprocess.Popen(
                [
                    *(self._program, "server", self._folder / "data", "--quiet"),
                    *("--address", self._address, "--certs-dir", self._folder / "certs"),
                ],
                env={
                    "HOME": str(self._folder),
                    "MINIO_ROOT_USER": ACCESS_KEY,
                    "MINIO_ROOT_PASSWORD": SECRET_KEY,
                    "MINIO_UPDATE": "off",
                    "MINIO_BROWSER": "off",
                    "MINIO_CALLHOME_ENABLE": "off",
                },
                stdout=output,
                stderr=output,
            )
        wait_until_ready(self._process, f"{self.endpoint}/minio/health/cluster", log)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def client(self, **options):
        import boto3

        return boto3.session.Session(ACCESS_KEY, SECRET_KEY, region_name="us-east-1").client(
            "s3", endpoint_url=self.endpoint, **options
        )


@pytest.fixture(scope="package")
def minio(tmp_path_factory):
    server = Minio(tmp_path_factory.mktemp("minio"))
    server.start()
    server.admin = server.client()
    yield server
    server.kill()


@pytest.fixture
def bucket(minio, monkeypatch):
    """The URL of a new bucket, with the standard AWS variables pointing at its server."""
    use_environment(monkeypatch, minio.environment)
    name = f"bucket-{next(_bucket_numbers)}"
    minio.admin.create_bucket(Bucket=name)
    return f"s3://{name}"


@pytest.fixture(params=["local", pytest.param("s3", marks=pytest.mark.service)])
def place(request, tmp_path):
    """A folder that does not exist yet, once on disk and once in a bucket."""
    root = tmp_path if request.param == "local" else request.getfixturevalue("bucket")
    return f"{root}/place"


def unfinished_uploads(minio, bucket, key):
    reply = minio.admin.list_multipart_uploads(Bucket=bucket.removeprefix("s3://"), Prefix=key)
    return reply.get("Uploads", [])
