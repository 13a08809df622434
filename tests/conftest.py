import os
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.servers import Kafka, Minio

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


@pytest.fixture(scope="session")
def shared():
    folder = os.environ.get("HYBRIDPCA_SHARED")
    if not folder or not Path(folder, "data").is_dir():
        unavailable("HYBRIDPCA_SHARED does not name the folder with the public data sets")
    return Path(folder, "data")


def program(name):
    return shutil.which(name) or unavailable(f"{name} is not on PATH; Debian has a package of that name")


@pytest.fixture
def prometheus_program():
    return program("prometheus")


@pytest.fixture
def promtool():
    return program("promtool")


@pytest.fixture
def chromium():
    return program("chromium")


def started(kind, folder):
    if reason := kind.lack():
        unavailable(reason)
    return kind(folder)


@pytest.fixture(scope="session")
def minio_server(tmp_path_factory):
    with started(Minio, tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture(scope="session")
def minio(minio_server):
    """The environment with which a client reaches a real MinIO server."""
    return minio_server.environment


@pytest.fixture
def bucket(minio_server):
    """The URL of a new bucket, and the storage options that reach it."""
    return minio_server.bucket(), minio_server.options


@pytest.fixture(scope="session")
def kafka(tmp_path_factory):
    """A real Apache Kafka broker."""
    with started(Kafka, tmp_path_factory.mktemp("kafka")) as broker:
        yield broker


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
