"""A Dask cluster inside this process."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import dask
from dask.system import CPU_COUNT
from distributed import Client, Scheduler, SpecCluster, Worker
from distributed.comm.inproc import global_manager
from distributed.utils import silence_logging_cmgr

from hybridpca.core.blas_threads import thread_pool

# The scheduler and every worker open an HTTP port even in-process, and by default on every interface.
_LOOPBACK_ONLY = {"protocol": "inproc://", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
_QUIET = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",
    "distributed.scheduler.work-stealing": False,
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.admin.low-level-log-length": 0,
}


@contextmanager
def embedded_cluster(workers: int | None, yielding: bool = False) -> Iterator[Client]:
    """Workers are threads: arrays reach them without a copy, and BLAS and Arrow free the GIL."""
    # Otherwise Dask names in-process addresses after the interface that leads to the internet.
    global_manager._ip = global_manager._ip or "127.0.0.1"
    # A second thread lets rows flow past a solve. Backpressure bounds memory, and Dask's own limit would
    # count all of the user's process against each worker.
    count = workers or CPU_COUNT
    options = {**_LOOPBACK_ONLY, "nthreads": 2, "memory_limit": 0}
    specs = {
        index: {"cls": Worker, "options": {**options, "executor": thread_pool(2, max(1, CPU_COUNT // count), yielding)}}
        for index in range(count)
    }
    # A failed task is raised to the caller, so Dask need not print it too. The cluster's own `silence_logs`
    # ends before its connections have closed, and their last words look like a crash.
    with silence_logging_cmgr(logging.CRITICAL):
        with dask.config.set(_QUIET):
            cluster = SpecCluster(specs, {"cls": Scheduler, "options": _LOOPBACK_ONLY})
        with cluster, Client(cluster, set_as_default=False) as client:
            yield client
