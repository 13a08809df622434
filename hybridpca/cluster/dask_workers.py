"""The workers of a Dask cluster, addressed one by one."""

import asyncio
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, wait
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import count
from typing import Any
from uuid import uuid4

import dask
from dask.system import CPU_COUNT
from dask.utils import funcname
from distributed import Client, Future
from distributed.client import ClosedClientError, FutureCancelledError
from distributed.comm import get_address_host
from distributed.scheduler import KilledWorker

from hybridpca.cluster import residents
from hybridpca.cluster.covariance import on_tiles
from hybridpca.cluster.dask_input import cluster_room
from hybridpca.cluster.embedded import embedded_cluster
from hybridpca.cluster.memory import machine_room
from hybridpca.cluster.workers import ClusterSpec, Ref, Resident
from hybridpca.core import blas_threads
from hybridpca.core.tiling import Tiling
from hybridpca.errors import ClusterError, SettingError

_CONNECT_SECONDS = 10
_WORKER_WAIT_SECONDS = 30
_LIVENESS_SECONDS = 1
_TASKS_REMEMBERED = 1000
_REMEDY = "Check the workers' logs and memory."


class DaskWorkers:
    """The workers that were there when the job started. Tasks are pinned, so matrices stay where they are made."""

    inline = False

    def __init__(self, spec: ClusterSpec, yielding: bool) -> None:
        self._job = uuid4().hex
        self._serial = count()
        self._submitted = count(1)
        self._closed = False
        self._refs: dict[int, weakref.ref[Future[Any]]] = {}
        with ExitStack() as stack, _connected():
            self.client = _connect(spec, yielding, stack)
            self.addresses = sorted(_worker_threads(self.client), key=lambda a: (get_address_host(a), a))
            self.hosts = [get_address_host(address) for address in self.addresses]
            self.room = cluster_room(self.client) or machine_room(len(self.hosts))
            stack.callback(self._release_cores)
            self._share_cores(whole_host=spec.client is None and spec.scheduler is None)
            self._cleanup = stack.pop_all()

    def put(self, value: object, worker: int) -> Ref:
        # No hashing: it is slow, and two jobs with equal rows would share, and free, each other's data.
        while True:
            # The scheduler raises KeyError for a worker that has gone.
            with _connected(KeyError), suppress(TimeoutError):
                address = [self.addresses[worker]]
                return self._kept(
                    self.client.scatter([value], workers=address, hash=False, timeout=_LIVENESS_SECONDS)[0]
                )
            # Dask pauses a worker that is short of memory; that is backpressure.
            self.newcomers()

    def submit(self, task: Callable[..., object], *args: object, worker: int) -> Ref:
        key = f"{funcname(task).strip('_')}-{self._job}-{next(self._serial)}"
        with self._submitting():
            return self._kept(self.client.submit(task, *args, key=key, workers=[self.addresses[worker]]))

    def wait(self, ref: Future[Any]) -> None:
        while not ref.done():
            try:
                ref.exception(timeout=_LIVENESS_SECONDS)
            except TimeoutError:
                # A task that is pinned to a dead worker would wait for ever.
                self.newcomers()
            except FutureCancelledError:
                break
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

        def compute(lazy: Any) -> Any:
            with self._submitting():
                running = self._kept(self.client.compute(lazy, workers=place, priority=1))
            return self.fetch(running)

        return on_tiles(task, tiles, tiling, refs, compute)

    def settle(self, make: Callable[[], object], worker: int) -> Resident:
        name = f"home-{self._job}-{next(self._serial)}"
        with self._submitting():
            home = self.client.submit(
                residents.Home, name, make, key=name, workers=[self.addresses[worker]], actor=True
            )
        self._cleanup.callback(home.release)
        self.wait(home)
        return _DaskResident(self, name, worker)

    def call(self, name: str, method: str, args: tuple[object, ...], worker: int) -> Any:
        with _connected():
            asking = residents.call(self.client, self.addresses[worker], name, method, args)
            result, error = self._outcome(asking)
        if error is not None:
            raise error
        return result

    def newcomers(self) -> bool:
        if self._closed or self.client.status != "running":
            raise ClusterError(f"The connection to the Dask scheduler has closed. {_REMEDY}")
        with _connected():
            present = set(self.client.nthreads())
        if lost := set(self.addresses) - present:
            raise ClusterError(f"Worker {min(lost)} has gone, and with it rows of open windows. {_REMEDY}")
        return len(present) > len(self.addresses)

    def close(self) -> None:
        self._closed = True
        # Tracebacks may keep these for long, and with them the panes on the workers.
        for reference in self._refs.copy().values():
            if (ref := reference()) is not None:
                ref.release()
        self._cleanup.close()

    @contextmanager
    def _submitting(self) -> Iterator[None]:
        """In a Dask span of the job's own, whose history is cleared now and then."""
        with _connected(), dask.annotate(span={"name": ("hybridpca",), "ids": (self._job,)}):
            if next(self._submitted) % _TASKS_REMEMBERED == 0:
                self.client.run_on_scheduler(_forget_history, self._job)
            yield

    def _kept(self, ref: Future[Any]) -> Future[Any]:
        number = next(self._serial)
        self._refs[number] = weakref.ref(ref, partial(self._refs.pop, number))
        return ref

    def _result(self, ref: Future[Any]) -> Any:
        # If its worker dies just now, Dask waits for the task to run again there.
        try:
            return self._outcome(_awaited(ref))
        except (CancelledError, KilledWorker) as error:
            raise ClusterError(f"The cluster has lost part of the job's work ({error}). {_REMEDY}") from error

    def _outcome(self, coroutine: Any) -> Any:
        asking = asyncio.run_coroutine_threadsafe(coroutine, self.client.loop.asyncio_loop)
        try:
            while not wait([asking], _LIVENESS_SECONDS).done:
                self.newcomers()
        finally:
            asking.cancel()
        return asking.result()

    def _share_cores(self, whole_host: bool) -> None:
        neighbours = {address: self.hosts.count(get_address_host(address)) for address in self.addresses}
        try:
            self.client.run(_take_share, self._job, neighbours, whole_host, workers=self.addresses)
        except ModuleNotFoundError as error:
            raise SettingError(f"A worker cannot import {error.name}. Install hybridpca on every worker.") from error

    def _release_cores(self) -> None:
        blas_threads.release(self._job)
        if self.client.status == "running":
            with suppress(OSError):
                self.client.run(blas_threads.release, self._job, on_error="ignore")


class _DaskResident:
    def __init__(self, workers: DaskWorkers, name: str, worker: int) -> None:
        self._workers = workers
        self._name = name
        self._worker = worker

    def call(self, method: str, *args: object) -> Any:
        return self._workers.call(self._name, method, args, self._worker)

    def submit(self, method: str, *args: object) -> Ref:
        return self._workers.submit(partial(residents.call_here, self._name, method, *args), worker=self._worker)


@contextmanager
def _connected(*others: type[Exception]) -> Iterator[None]:
    try:
        yield
    except (OSError, CancelledError, ClosedClientError, *others) as error:
        raise ClusterError(f"The job has lost touch with a part of the cluster ({error}). {_REMEDY}") from error


async def _awaited(ref: Future[Any]) -> Any:
    return await ref


def _connect(spec: ClusterSpec, yielding: bool, stack: ExitStack) -> Client:
    if spec.client is not None:
        if not isinstance(spec.client, Client) or spec.client.asynchronous:
            raise SettingError(
                f"client is {spec.client!r}, but must be a blocking distributed.Client. "
                "Pass one, or give the address as scheduler=..."
            )
        if spec.client.status == "closed":
            raise SettingError("The Dask client has closed. Keep it open for as long as the job runs.")
        return spec.client
    if spec.scheduler is None:
        return stack.enter_context(embedded_cluster(spec.workers, yielding))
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


def _forget_history(job: str, dask_scheduler: Any) -> None:
    # The scheduler keeps a note of every submission for as long as it lives: gigabytes a day for a stream.
    if (spans := dask_scheduler.extensions.get("spans")) and (span := spans.spans.get(job)):
        finished = {group for group in span.groups if dask_scheduler.task_groups.get(group.name) is not group}
        span._metadata = None
        for holder in (span, *dask_scheduler.computations):
            holder.groups -= finished


def _take_share(job: str, neighbours: dict[str, int], whole_host: bool, dask_worker: Any) -> None:
    # A worker sums its blocks one after another, so BLAS gets the cores that the worker was given.
    share = max(1, CPU_COUNT // neighbours[dask_worker.address])
    blas_threads.hold(job, share if whole_host else min(share, dask_worker.state.nthreads))
