"""Bounded, ordered background work, in which the first failure stops everything and reaches the caller."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from hybridpca.cluster.metered import MeteredWorkers
from hybridpca.cluster.workers import Ref, Workers
from hybridpca.core.meter import NO_METER, Meter
from hybridpca.errors import HybridPCAError

_LANE_THREAD = "hybridpca-lane-"


def done[Result](value: Result) -> Future[Result]:
    future: Future[Result] = Future()
    future.set_result(value)
    return future


def in_lane() -> bool:
    return threading.current_thread().name.startswith(_LANE_THREAD)


class Crew:
    """A job's workers, its lanes, and the failure that they share."""

    def __init__(self, workers: Workers, meter: Meter = NO_METER) -> None:
        self.workers: Workers = MeteredWorkers(workers, meter) if meter else workers
        self.meter = meter
        self.failure: BaseException | None = None
        self._lanes: list[Lane] = []
        self._closing = threading.Lock()

    def lane(self, name: str, depth: int, always_behind: bool = False) -> Lane:
        """With workers in this process, a lane runs its jobs at once, unless it is `always_behind`."""
        self._lanes.append(Lane(self, name, depth, self.workers.inline and not always_behind))
        return self._lanes[-1]

    def fail(self, error: BaseException) -> None:
        if self.failure is None:
            interrupted = HybridPCAError("The job was interrupted in the middle of a batch. Start a new one.")
            self.failure = error if isinstance(error, Exception) else interrupted

    def raise_failure(self) -> None:
        if self.failure is not None:
            raise self.failure

    def run[Result](self, job: Callable[..., Result], *args: object) -> Result:
        """Unless the crew has failed, which it does if `job` does."""
        self.raise_failure()
        try:
            return job(*args)
        except BaseException as error:
            self.fail(error)
            raise

    def stop_lanes(self) -> bool:
        """Let running jobs end, and drop those that wait. False if called from a lane, which cannot wait for itself."""
        self.fail(HybridPCAError("The stream has ended, so it takes no more rows. Build a new one."))
        if in_lane():
            return False
        for lane in self._lanes:
            lane.stop()
        return True

    def close(self) -> None:
        """Also give up the workers. After a lane's call, whoever next hears the failure closes the rest."""
        if self.stop_lanes():
            with self._closing:
                self.workers.close()


class Lane:
    """Runs jobs one at a time, in order."""

    def __init__(self, crew: Crew, name: str, depth: int, at_once: bool) -> None:
        self._crew = crew
        self._depth = depth
        self._thread = None if at_once else ThreadPoolExecutor(1, _LANE_THREAD + name)
        self._pending: deque[Future[Any]] = deque()

    @property
    def idle(self) -> bool:
        return all(job.done() for job in tuple(self._pending))

    def submit[Result](self, job: Callable[..., Result], *args: object) -> Future[Result]:
        """Blocks while the lane is full."""
        if self._thread is None:
            return done(self._crew.run(job, *args))
        while self._pending and (self._pending[0].done() or len(self._pending) >= self._depth):
            self._pending.popleft().result()
        self._crew.raise_failure()
        future = self._thread.submit(self._crew.run, job, *args)
        self._pending.append(future)
        return future

    def drain(self) -> None:
        while self._pending:
            self._pending.popleft().result()

    def stop(self) -> None:
        if self._thread is not None:
            self._thread.shutdown()


class InFlight:
    """Backpressure: holds the caller while too many blocks are still being summarised."""

    def __init__(self, workers: Workers, blocks_a_worker: int = 2) -> None:
        self._workers = workers
        self._most = 0 if workers.inline else blocks_a_worker * len(workers.hosts)
        self._blocks: deque[list[Ref]] = deque()

    def add(self, tasks: list[Ref]) -> None:
        self._blocks.append(tasks)
        self._wait_until(self._most)

    def drain(self) -> None:
        self._wait_until(0)

    def _wait_until(self, left: int) -> None:
        while len(self._blocks) > left:
            for task in self._blocks.popleft():
                self._workers.wait(task)
