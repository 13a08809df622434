import gc
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.servers import ROOT, Kafka, Minio, Redis

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# Test processes share the cores, and threads of OpenBLAS that wait for one another then run many times slower.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Clusters that several tests share would each take a tenth of a core while idle.
os.environ |= {
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "500ms",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL": "2s",
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__WORKER__MEMORY__MONITOR_INTERVAL": "500ms",
}


def pytest_collection_finish():
    # Every full collection would look through all that the tests have imported.
    gc.collect()
    gc.freeze()
    # A command's own freeze would keep its Kafka clients and their threads for as long as this process lives.
    gc.freeze = lambda: None


@pytest.fixture(autouse=True)
def two_threads(monkeypatch):
    """The package's own threads still divide the work."""
    from hybridpca.core import blas_threads

    real = blas_threads.current
    monkeypatch.setattr(blas_threads, "current", lambda: real() if blas_threads._holders else max(real(), 2))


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


def started(kind, folder, **options):
    if reason := kind.lack():
        unavailable(reason)
    return kind(folder, **options)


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


@pytest.fixture
def redis(tmp_path_factory):
    with started(Redis, tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
def feast_python():
    """Feast holds pandas and others back, so it has an environment of its own."""
    found = Path(os.environ.get("HYBRIDPCA_FEAST_PYTHON", ROOT / ".venv-feast/bin/python"))
    return found if found.exists() else unavailable("`make test` makes the environment with Feast")


@pytest.fixture
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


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
