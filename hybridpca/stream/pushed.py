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
from hybridpca.stream import loops
from hybridpca.stream.hashing_job import HashingJob
from hybridpca.stream.lanes import Crew
from hybridpca.stream.live import LiveJob
from hybridpca.stream.node_outputs import NodeOutputs
from hybridpca.stream.plan import HashingPlan, Plan

_TICK_SECONDS = 0.02
# In this process no rows wait to be scored, and a tick only looks for idle partitions.
_IDLE_TICK_SECONDS = 0.25


class Work(NamedTuple):
    """What a node is to do, and where."""

    plan: Plan | HashingPlan
    cluster: ClusterSpec
    routing: str


class Pushed:
    def __init__(self, node: Any, work: Work, partitions: int | None, crew: Crew, intake: ThreadPoolExecutor) -> None:
        self.rebaseline = threading.Event()
        self._crew = crew
        self._intake = intake
        self._outputs = NodeOutputs(node, crew.fail)
        self.job: LiveJob | HashingJob
        if isinstance(work.plan, HashingPlan):
            self.job = HashingJob(work.plan, partitions, crew, node.versions, self._outputs)
        else:
            router = make_router(work.routing, partitions or 1, crew.workers.hosts)
            self.job = LiveJob(work.plan, partitions, crew, router, node.versions, self._outputs, self.rebaseline)
        self._flushed = False
        self._unheard: deque[Exception] = deque(maxlen=1)
        self._queues = loops.Queues(self._unheard.append)
        self._queues.watch(loops.ancestors(node))
        if self._queues:
            loops.check_before_emitting(node, partial(_raise_unheard, self._unheard))
        self._stopped = threading.Event()
        threading.Thread(target=_keep_ticking, args=(self.job, crew, self._stopped), daemon=True).start()
        weakref.finalize(node, self._stopped.set)

    def flush(self) -> None:
        if not self._flushed:
            try:
                self._queues.drain()
                # Behind the batches that are still on their way in.
                self._intake.submit(int).result()
                self.job.flush()
                self._outputs.queues.drain()
                self._crew.raise_failure()
                self._flushed = True
            finally:
                self.stop()
        _raise_unheard(self._unheard)

    def stop(self) -> None:
        self._stopped.set()
        self._crew.close()


def _raise_unheard(errors: deque[Exception]) -> None:
    if errors:
        error = errors.pop()
        error.add_note("This came from an earlier batch, behind a queue. A batch that was just emitted was not taken.")
        raise error


def _keep_ticking(job: LiveJob | HashingJob, crew: Crew, stopped: threading.Event) -> None:
    while not stopped.wait(_IDLE_TICK_SECONDS if crew.workers.inline else _TICK_SECONDS):
        # The job keeps its failure for the next `emit` or `flush`.
        with suppress(Exception):
            job.poll_requests()
            job.tick()
    crew.close()
