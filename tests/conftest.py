import os
import shutil
import socket
import subprocess
import time
import urllib.request
import uuid
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture(scope="session")
def shared():
    folder = os.environ.get("HYBRIDPCA_SHARED")
    if not folder or not Path(folder, "data").is_dir():
        unavailable("HYBRIDPCA_SHARED does not name the folder with the public data sets")
    return Path(folder, "data")


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """A real MinIO server. Yields the environment with which a client reaches it."""
    if (program := shutil.which("minio")) is None:
        unavailable("minio is not on PATH; `make test` installs it if micromamba, mamba or conda is there")
    folder, address = tmp_path_factory.mktemp("minio"), f"127.0.0.1:{free_port()}"
    keys = {"MINIO_ROOT_USER": "testkey", "MINIO_ROOT_PASSWORD": "testsecret123"}
    offline = {"MINIO_UPDATE": "off", "MINIO_CALLHOME_ENABLE": "off", "MINIO_BROWSER": "off"}
    command = [program, "server", folder / "data", "--address", address, "--certs-dir", folder / "certs", "--quiet"]
    server = subprocess.Popen(command, env={**os.environ, **keys, **offline}, stdout=subprocess.DEVNULL)
    try:
        for _ in range(300):
            try:
                urllib.request.urlopen(f"http://{address}/minio/health/cluster", timeout=1).close()
                break
            except OSError:
                time.sleep(0.1)
        yield {
            "AWS_ENDPOINT_URL": f"http://{address}",
            "AWS_ACCESS_KEY_ID": "testkey",
            "AWS_SECRET_ACCESS_KEY": "testsecret123",
            "AWS_DEFAULT_REGION": "us-east-1",
        }
    finally:
        server.terminate()
        server.wait()


@pytest.fixture
def bucket(minio):
    """The URL of a new bucket, and the storage options that reach it."""
    import s3fs

    options = {
        "endpoint_url": minio["AWS_ENDPOINT_URL"],
        "key": minio["AWS_ACCESS_KEY_ID"],
        "secret": minio["AWS_SECRET_ACCESS_KEY"],
    }
    name = uuid.uuid4().hex
    s3fs.S3FileSystem(**options).mkdir(name)
    return f"s3://{name}", options


@pytest.fixture(scope="session")
def clients():
    """`clients(n)` is the client of an in-process cluster of n workers, started once."""
    from contextlib import ExitStack
    from functools import cache

    from hybridpca.cluster.embedded import embedded_cluster

    with ExitStack() as stack:
        yield cache(lambda workers: stack.enter_context(embedded_cluster(workers)))


@pytest.fixture(scope="session")
def two_processes():
    from tests.support import process_cluster

    with process_cluster(2) as client:
        yield client
