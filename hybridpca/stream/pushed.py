"""Runs the job of a `windowed_pca` node whose batches a program pushes in."""

import threading
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from hybridpca.cluster.routing import make_router
from hybridpca.cluster.workers import ClusterSpec
from hybridpca.core.meter import NO_METER, Meter
from hybridpca.errors import HybridPCAError
from hybridpca.stream import loops
from hybridpca.stream.hashing_job import HashingJob
from hybridpca.stream.keyed_job import KeyedJob
from hybridpca.stream.lanes import Crew
from hybridpca.stream.node_outputs import NodeOutputs
from hybridpca.stream.outputs import Outputs
from hybridpca.stream.plan import HashingPlan, Plan
from hybridpca.stream.resumable import ResumableJob
from hybridpca.stream.retaining import RetainingJob
from hybridpca.stream.versions import Versions

type _Job = ResumableJob | KeyedJob | RetainingJob | HashingJob

_TICK_SECONDS = 0.02
# In this process no rows wait to be scored, and a tick only looks for idle partitions.
_IDLE_TICK_SECONDS = 0.25
_POLL_SECONDS = 1


class Work(NamedTuple):
    """What a node is to do, and where."""

    plan: Plan | HashingPlan
    cluster: ClusterSpec
    routing: str
    meter: Meter = NO_METER


class Pushed:
    def __init__(self, node: Any, work: Work, partitions: int | None, crew: Crew, intake: ThreadPoolExecutor) -> None:
        self.rebaseline = threading.Event()
        self._stopped = threading.Event()
        self._intake = intake
        self._outputs = NodeOutputs(node, lambda error: self.job.crew.fail(error))
        self.job: _Job
        if isinstance(work.plan, HashingPlan):
            self.job = HashingJob(work.plan, partitions, crew, node.versions, self._outputs)
        elif work.plan.keyed:
            router = make_router("key", 1, crew.workers.hosts)
            self.job = KeyedJob(work.plan, partitions, crew, router, node.versions, self._outputs, self.rebaseline)
        else:
            make = partial(_live_job, work, partitions, node.versions, self.rebaseline)
            if work.cluster.client is None and work.cluster.scheduler is None:
                self.job = make(work.plan, crew, self._outputs)
            else:
                parts = node.versions, self._outputs, self._stopped
                self.job = RetainingJob(crew, lambda: Crew(work.cluster.open(), work.meter), work.plan, make, *parts)
        self._flushed = False
        self._unheard: deque[Exception] = deque(maxlen=1)
        self._queues = loops.Queues(self._unheard.append)
        self._queues.watch(loops.ancestors(node))
        if self._queues:
            loops.check_before_emitting(node, partial(_raise_unheard, self._unheard))
        for routine in (_keep_ticking, _keep_polling):
            threading.Thread(target=routine, args=(self.job, self._stopped), daemon=True).start()
        weakref.finalize(node, self._stopped.set)

    def flush(self) -> None:
        if not self._flushed:
            try:
                self._queues.drain()
                # Behind the batches that are still on their way in.
                self._intake.submit(int).result()
                self.job.flush()
                self._outputs.queues.drain()
                self.job.crew.raise_failure()
                self._flushed = True
            finally:
                self.stop()
        _raise_unheard(self._unheard)

    def stop(self) -> None:
        self._stopped.set()
        self.job.crew.close()


def _live_job(
    work: Work,
    partitions: int | None,
    versions: Versions,
    asked: threading.Event,
    plan: Plan,
    crew: Crew,
    outputs: Outputs,
) -> ResumableJob:
    router = make_router(work.routing, partitions or 1, crew.workers.hosts)
    return ResumableJob(plan, partitions, crew, router, versions, outputs, asked)


def _raise_unheard(errors: deque[Exception]) -> None:
    if errors:
        error = errors.pop()
        error.add_note("This came from an earlier batch, behind a queue. A batch that was just emitted was not taken.")
        raise error


def _keep_ticking(job: _Job, stopped: threading.Event) -> None:
    while not stopped.wait(_IDLE_TICK_SECONDS if job.crew.workers.inline else _TICK_SECONDS):
        # The job keeps its failure for the next `emit` or `flush`.
        with suppress(Exception):
            job.tick()
    job.crew.close()


def _keep_polling(job: _Job, stopped: threading.Event) -> None:
    """Apart from the ticks, which must not wait for the store."""
    while not stopped.wait(_POLL_SECONDS):
        with suppress(HybridPCAError):
            job.poll_requests()
