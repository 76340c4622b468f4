"""Buckets on loopback. tests/conftest.py offers these fixtures to every folder."""

import os
import shutil
import socket
import subprocess
import time
import uuid

import pytest

from tests.stores import server


def use(monkeypatch, endpoint):
    """Leaves no variable that could lead a client to a real store, or give it real keys."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "GCE_", "CLOUDSDK_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SDK_UA_APP_ID", uuid.uuid4().hex)  # New clients, if a port recurs.
    for name, value in server.environment(endpoint).items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """A `server.Server` of the empty folder `bucket.folder`, which `bucket.url(name)` reaches."""
    (tmp_path / "bucket").mkdir()
    with server.Server(tmp_path / "bucket") as running:
        use(monkeypatch, running.endpoint)
        yield running


@pytest.fixture(scope="session")
def minio_server(tmp_path_factory):
    if not shutil.which("minio"):
        pytest.skip("needs MinIO on PATH: conda-forge's minio-server")
    data = tmp_path_factory.mktemp("minio")
    (data / "data" / server.BUCKET).mkdir(parents=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    variables = {"MINIO_ROOT_USER": server.KEY, "MINIO_ROOT_PASSWORD": server.SECRET}
    variables |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "HOME": str(data)}
    command = [shutil.which("minio"), "server", data / "data", f"--address=127.0.0.1:{port}"]
    with subprocess.Popen([*command, "--quiet"], env=variables) as process:
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.fixture
def minio(minio_server, monkeypatch):
    """The `s3://` URL of an empty folder in a real MinIO. Mark the test `slow`."""
    use(monkeypatch, minio_server)
    return f"s3://{server.BUCKET}/{uuid.uuid4().hex}"
