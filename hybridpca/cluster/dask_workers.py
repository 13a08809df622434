"""The workers of a Dask cluster, addressed one by one."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from itertools import count
from typing import Any
from uuid import uuid4

from dask.system import CPU_COUNT
from dask.utils import funcname
from distributed import Client, Future
from distributed.client import FutureCancelledError
from distributed.comm import get_address_host
from distributed.scheduler import KilledWorker

from hybridpca.cluster.covariance import on_tiles
from hybridpca.cluster.dask_input import cluster_room
from hybridpca.cluster.embedded import embedded_cluster
from hybridpca.cluster.memory import machine_room
from hybridpca.cluster.workers import ClusterSpec, Ref
from hybridpca.core import blas_threads
from hybridpca.core.tiling import Tiling
from hybridpca.errors import ClusterError, SettingError

_CONNECT_SECONDS = 10
_WORKER_WAIT_SECONDS = 30
_LIVENESS_SECONDS = 1
_START_AGAIN = "Check the workers' logs and memory, and start the job again."


class DaskWorkers:
    """The workers that were there when the job started. Tasks are pinned, so matrices stay where they are made."""

    inline = False

    def __init__(self, spec: ClusterSpec) -> None:
        self._job = uuid4().hex
        self._serial = count()
        self._closed = False
        with ExitStack() as stack:
            self.client = _connect(spec, stack)
            self.addresses = sorted(_worker_threads(self.client), key=lambda a: (get_address_host(a), a))
            self.hosts = [get_address_host(address) for address in self.addresses]
            self.room = cluster_room(self.client) or machine_room(len(self.hosts))
            stack.callback(self._release_cores)
            self._share_cores(whole_host=spec.client is None and spec.scheduler is None)
            self._cleanup = stack.pop_all()

    def put(self, value: object, worker: int) -> Ref:
        # No hashing: it is slow, and two jobs with equal rows would share, and free, each other's data.
        while True:
            try:
                address = [self.addresses[worker]]
                return self.client.scatter([value], workers=address, hash=False, timeout=_LIVENESS_SECONDS)[0]
            except TimeoutError:
                # Dask pauses a worker that is short of memory; that is backpressure.
                self._require_alive()
            except OSError as error:
                raise ClusterError(f"Rows could not be sent to a worker ({error}). {_START_AGAIN}") from error

    def submit(self, task: Callable[..., object], *args: object, worker: int) -> Ref:
        key = f"{funcname(task).strip('_')}-{self._job}-{next(self._serial)}"
        return self.client.submit(task, *args, key=key, workers=[self.addresses[worker]])

    def wait(self, ref: Future[Any]) -> None:
        while not ref.done():
            try:
                ref.exception(timeout=_LIVENESS_SECONDS)
            except TimeoutError:
                # A task that is pinned to a dead worker would wait for ever.
                self._require_alive()
        if ref.status != "finished":
            self._result(ref)

    def fetch(self, ref: Future[Any]) -> Any:
        self.wait(ref)
        return self._result(ref)

    def on_covariance(
        self, task: Callable[..., Any], tiles: Sequence[Ref], tiling: Tiling, *refs: Ref, worker: int
    ) -> Any:
        # Several chunks are multiplied wherever their tiles are.
        place = [self.addresses[worker]] if len(tiles) == 1 else None
        return on_tiles(
            task, tiles, tiling, refs, lambda lazy: self.fetch(self.client.compute(lazy, workers=place, priority=1))
        )

    def close(self) -> None:
        self._closed = True
        self._cleanup.close()

    def _result(self, ref: Future[Any]) -> Any:
        try:
            return ref.result()
        except (FutureCancelledError, KilledWorker) as error:
            raise ClusterError(f"The cluster has lost part of the job's work ({error}). {_START_AGAIN}") from error

    def _require_alive(self) -> None:
        if self._closed or self.client.status != "running":
            raise ClusterError(f"The connection to the Dask scheduler has closed. {_START_AGAIN}")
        if lost := set(self.addresses) - set(self.client.nthreads()):
            raise ClusterError(f"Worker {min(lost)} has gone, and with it rows of open windows. {_START_AGAIN}")

    def _share_cores(self, whole_host: bool) -> None:
        neighbours = {address: self.hosts.count(get_address_host(address)) for address in self.addresses}
        try:
            self.client.run(_take_share, self._job, neighbours, whole_host, workers=self.addresses)
        except ModuleNotFoundError as error:
            raise ClusterError(f"A worker cannot import {error.name}. Install hybridpca on every worker.") from error

    def _release_cores(self) -> None:
        blas_threads.release(self._job)
        if self.client.status == "running":
            with suppress(OSError):
                self.client.run(blas_threads.release, self._job, on_error="ignore")


def _connect(spec: ClusterSpec, stack: ExitStack) -> Client:
    if spec.client is not None:
        if not isinstance(spec.client, Client) or spec.client.asynchronous:
            raise SettingError(
                f"client is {spec.client!r}, but must be a blocking distributed.Client. "
                "Pass one, or give the address as scheduler=..."
            )
        return spec.client
    if spec.scheduler is None:
        return stack.enter_context(embedded_cluster(spec.workers))
    try:
        client: Client = stack.enter_context(Client(spec.scheduler, timeout=_CONNECT_SECONDS, set_as_default=False))
    except (OSError, ValueError) as error:
        raise ClusterError(
            f"No Dask scheduler answers at {spec.scheduler} ({error}). Check the address, such as tcp://host:8786."
        ) from error
    return client


def _worker_threads(client: Client) -> dict[str, int]:
    try:
        client.wait_for_workers(1, timeout=_WORKER_WAIT_SECONDS)
    except TimeoutError as error:
        raise ClusterError(f"The cluster has had no workers for {_WORKER_WAIT_SECONDS} s. Start some.") from error
    threads: dict[str, int] = client.nthreads()
    return threads


def _take_share(job: str, neighbours: dict[str, int], whole_host: bool, dask_worker: Any) -> None:
    # A worker sums its blocks one after another, so BLAS gets the cores that the worker was given.
    share = max(1, CPU_COUNT // neighbours[dask_worker.address])
    blas_threads.hold(job, share if whole_host else min(share, dask_worker.state.nthreads))
