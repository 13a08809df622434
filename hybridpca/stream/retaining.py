"""Lets a job whose batches are pushed in outlive its workers.

Such batches cannot be read again, so copies stay here until a checkpoint in a temporary folder holds their rows.
"""

import copy
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from hybridpca.core.model import Model
from hybridpca.errors import ClusterError
from hybridpca.store.checkpoints import Checkpoints, Record
from hybridpca.store.folder import Folder
from hybridpca.store.state import State
from hybridpca.stream.batch import Batch, ScoredBatch
from hybridpca.stream.incidents import Event
from hybridpca.stream.lanes import Crew
from hybridpca.stream.outputs import Channel, Counts, Outputs
from hybridpca.stream.plan import Plan
from hybridpca.stream.recovery import Attempts, result_of
from hybridpca.stream.resumable import ResumableJob
from hybridpca.stream.versions import Versions
from hybridpca.windows.watermark import BEFORE_ALL

# A checkpoint is taken when the copies are this many times a pane, within these bounds.
_PANES_OF_ROWS, _KEPT_BYTES = 16, (8 << 20, 512 << 20)
_BATCH_BYTES = 2048
_WATCH_SECONDS = 1


@dataclass
class _Step:
    item: Any
    receipt: Callable[[], None] | None
    # By the next step. It follows from the clock too, so a replay must be told.
    watermark: int = BEFORE_ALL


def _value_bytes(item: Any) -> int:
    rows = item.X if isinstance(item, Batch) else item
    return rows.itemsize if isinstance(rows, np.ndarray) else 8


class _SentOnce:
    """Passes over what a replay produces again."""

    def __init__(self, outputs: Outputs) -> None:
        self.produced, self._sent = Counter[str](), Counter[str]()
        self._outputs = outputs

    def wanted(self, channel: Channel) -> bool:
        return self._outputs.wanted(channel)

    def send(self, channel: Channel, item: Any) -> None:
        had = self._sent[channel] - self.produced[channel]
        if isinstance(item, Model):
            self.produced[channel] = item.version
        else:
            self.produced[channel] += len(item) if isinstance(item, ScoredBatch) else 1
        if self.produced[channel] > self._sent[channel]:
            self._sent[channel] = self.produced[channel]
            self._outputs.send(channel, item.rows_from(had) if isinstance(item, ScoredBatch) and had > 0 else item)

    def prepare_event(self, event: Event) -> Callable[[], None]:
        return partial(self.send, "events", event)


class RetainingJob:
    def __init__(
        self,
        crew: Crew,
        open_crew: Callable[[], Crew],
        plan: Plan,
        make_job: Callable[[Plan, Crew, Outputs], ResumableJob],
        versions: Versions,
        outputs: Outputs,
        stopped: threading.Event,
    ) -> None:
        self._open_crew = open_crew
        self._plan, self._make_job = plan, make_job
        self._versions = versions
        self._outputs = _SentOnce(outputs)
        self._attempts = Attempts(stopped)
        self._attempts.under_way, versions.recent = True, {}
        self._folder = TemporaryDirectory(prefix="hybridpca-")
        self._checkpoints = Checkpoints(Folder(self._folder.name, None, durable=False), "none")
        self._checkpoints.begin({})
        self._lock = threading.RLock()
        # The steps from the one with this number on, which the last checkpoint holds; and the next checkpoint.
        self._steps: list[_Step] = [_Step(None, None)]
        self._first = 0
        self._writing: Future[int] | None = None
        self._bytes, self._watched_at, self._regroup = 0, time.monotonic(), False
        self._begin(crew)

    @property
    def counts(self) -> Counts:
        return self._job.counts

    @property
    def starting_model(self) -> Model | None:
        return self._job.starting_model

    def accept(self, item: Any, receipt: Callable[[], None] | None = None) -> None:
        step = _Step(copy.deepcopy(item), receipt and cache(receipt))

        def take() -> None:
            self._checkpoint_if_due()
            self._job.accept(step.item, step.receipt)

        with self._lock:
            rows = self.counts.rows
            self._do(take)
            step.watermark = self._job.watermark
            self._steps.append(step)
            self._bytes += _BATCH_BYTES + (self.counts.rows - rows) * self._job.width * _value_bytes(item)

    def replan(self, plan: Plan) -> None:
        self._plan = plan
        self._job.replan(plan)

    def poll_requests(self) -> None:
        self._job.poll_requests()

    def tick(self) -> None:
        def keep_time() -> None:
            self._job.tick()
            self._steps[-1].watermark = self._job.watermark
            if time.monotonic() - self._watched_at >= _WATCH_SECONDS:
                self._watched_at, self._regroup = time.monotonic(), self.crew.workers.newcomers()

        if self._lock.acquire(blocking=False):
            try:
                self._do(keep_time)
            finally:
                self._lock.release()

    def flush(self) -> None:
        with self._lock:
            self._do(lambda: self._job.flush())
            with suppress(ClusterError):
                self._writer.drain()
            self._steps.clear()
            self._folder.cleanup()

    def _begin(self, crew: Crew) -> None:
        self.crew, self._job = crew, self._make_job(self._plan, crew, self._outputs)
        self._writer = crew.lane("checkpoints", 1)

    def _do(self, action: Callable[[], None]) -> None:
        def attempt() -> None:
            try:
                if self._regroup or isinstance(self.crew.failure, ClusterError):
                    self._replay()
                self.crew.raise_failure()
                action()
            except ClusterError as error:
                self.crew.fail(error)
                raise

        self._attempts.run(attempt)

    def _replay(self) -> None:
        self._regroup = True
        self.crew.close()
        crew = self._open_crew()
        if self._attempts.stop.is_set():
            crew.close()
        self._regroup, self._writing = False, None
        self._begin(crew)
        first = self._checkpoints.resume(self._restore)
        for number, step in enumerate(self._steps, self._first):
            if number > first:
                self._job.accept(step.item, step.receipt)
            if number >= first:
                self._job.advance_to(step.watermark)

    def _restore(self, record: Record) -> int:
        """Returns the number of the last step that the checkpoint holds."""
        state = record.state or {"step": 0, "produced": {}, "job": None}
        self._outputs.produced = Counter(state["produced"])
        if state["job"]:
            self._job.restore(state["job"])
        return int(state["step"])

    def _checkpoint_if_due(self) -> None:
        due = self._bytes >= min(max(_PANES_OF_ROWS * self._job.pane_bytes, _KEPT_BYTES[0]), _KEPT_BYTES[1])
        if self._writing is not None and (due or self._writing.done()):
            last, self._writing = self._writing.result(), None
            self._steps, self._first, self._attempts.losses = self._steps[last - self._first :], last, 0
        if due and self._job.release(force=False):
            job, counted = self._job.saved(), self._outputs.produced
            # Late rows go out at once, and the others behind the scores.
            now, behind = dict(counted), self._job.after_scores(counted.copy)
            version, step = self._job.after_models(lambda: counted["models"]), self._first + len(self._steps) - 1
            self._writing = self._writer.submit(self._write, step, job, now, behind, version)
            self._bytes = 0

    def _write(self, step: int, job: State | None, now: State, behind: Future[Any], version: Future[int]) -> int:
        produced = now | {channel: result_of(behind)[channel] for channel in ("scores", "events")}
        self._checkpoints.write({"step": step, "produced": produced, "job": job})
        self._versions.forget_before(result_of(version))
        return step
