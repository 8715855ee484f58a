import contextlib
import json
import os
import socket
import subprocess
import sys
import time

import fsspec.asyn
import pytest
from object_server import Served

from h5fast import _core
from h5fast._storage.remote.collecting import guard_this_thread

KEY, SECRET = "dummy-key", "dummy-secret-of-the-tests"
LOOPBACK_HOSTS = ("127.0.0.1", "::1", "localhost", None)  # None stands for a Unix socket.


@pytest.fixture(scope="session")
def _served(tmp_path_factory):
    with Served(tmp_path_factory.getbasetemp()) as served:
        yield served


@pytest.fixture
def server(_served):
    """Serves every temporary folder of the tests."""
    _served.set()
    _core.clear_cache()
    return _served


@pytest.fixture(autouse=True, scope="session")
def _no_deadlock_in_the_oracle():
    """h5py over fsspec hangs if fsspec's thread collects an object of h5py's."""
    fsspec.asyn.get_loop().call_soon_threadsafe(guard_this_thread)


@pytest.fixture(autouse=True)
def _reject_non_loopback_hosts(monkeypatch):
    """Blocks the call and fails the test, even if the client library ignores the error."""
    rejected_hosts = []

    def patch_socket_call(owner, name, get_host):
        original = getattr(owner, name)

        def call(*arguments, **options):
            if (host := get_host(*arguments, **options)) not in LOOPBACK_HOSTS:
                rejected_hosts.append(host)
                raise PermissionError(f"{name}: host {host!r} is not loopback")
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, call)

    patch_socket_call(socket, "getaddrinfo", lambda host, *_, **__: host)
    patch_socket_call(
        socket.socket,
        "connect",
        lambda _, address: address[0] if isinstance(address, tuple) else None,
    )
    yield
    assert not rejected_hosts


@pytest.fixture(autouse=True)
def _set_environment_credentials(monkeypatch):
    """A handle that was loaded from a pickle uses these."""
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture
def hurried(monkeypatch):
    """Short pauses between tries, and little patience with a stall."""
    monkeypatch.setenv("H5FAST_STALL_SECONDS", "0.25")
    monkeypatch.setattr("h5fast._storage.remote.retries.FIRST_BACKOFF_SECONDS", 0.001)


def free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


def seaweedfs(program, folder, port, other_ports):
    credentials = [{"accessKey": KEY, "secretKey": SECRET}]
    user = {
        "name": "tests",
        "credentials": credentials,
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    names = [
        f"{part}.port{grpc}" for part in ("master", "volume", "filer") for grpc in ("", ".grpc")
    ]
    ports = [f"-{name}={n}" for name, n in zip([*names, "s3.port.grpc"], other_ports, strict=True)]
    return [
        program, "server", f"-dir={folder}", "-ip=127.0.0.1", "-master.telemetry=false", *ports,
        "-s3", f"-s3.port={port}", "-s3.port.iceberg=0", f"-s3.config={folder}/users.json",
        "-master.volumeSizeLimitMB=100",
    ]  # fmt: skip


class Bucket:
    def __init__(self, endpoint):
        import boto3
        from botocore.config import Config

        self.options = {"endpoint_url": endpoint, "key": KEY, "secret": SECRET}
        self.client = boto3.client(
            "s3",
            "us-east-1",
            endpoint_url=endpoint,
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            config=Config(signature_version="s3v4"),
        )
        self.client.create_bucket(Bucket="data")

    def url(self, path):
        return f"s3://data{path}"

    def put(self, *paths):
        """Each file, or all below each folder. Returns the URL of the first."""
        for path in paths:
            for file in [path] if path.is_file() else filter(os.path.isfile, path.rglob("*")):
                self.client.put_object(Bucket="data", Key=str(file)[1:], Body=file.read_bytes())
        return self.url(paths[0])


@pytest.fixture(scope="session")
def bucket(tmp_path_factory):
    """In moto's S3, or in SeaweedFS if H5FAST_TEST_SEAWEEDFS names its program."""
    port, *others = free_ports(8)
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    if program := os.environ.get("H5FAST_TEST_SEAWEEDFS"):
        command = seaweedfs(program, tmp_path_factory.mktemp("seaweedfs"), port, others)
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while not listens(port):
                assert process.poll() is None, f"{command} ended"
                time.sleep(0.1)
            yield Bucket(f"http://127.0.0.1:{port}")
        finally:
            process.kill()


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
