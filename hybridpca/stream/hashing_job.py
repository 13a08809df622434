"""A live job that hashes. That is faster than sending rows to a worker, so it is done as they come."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from hybridpca.core.features import Features
from hybridpca.core.model import Model
from hybridpca.core.rows import has_gaps
from hybridpca.sources.shelves import HeldRows
from hybridpca.store.state import State
from hybridpca.stream.batch import Intake, ScoredBatch
from hybridpca.stream.lanes import Crew, done
from hybridpca.stream.outputs import Counts, Outputs
from hybridpca.stream.plan import HashingPlan
from hybridpca.stream.scorer import scored
from hybridpca.stream.versions import Versions
from hybridpca.windows.watermark import AFTER_ALL


class UnwindowedJob:
    """As `ResumableJob`, for a job that finishes each batch as it comes. This one does nothing with them."""

    hold_from = AFTER_ALL

    def __init__(self) -> None:
        self.counts = Counts()
        self.starting_model: Model | None = None

    @property
    def scoring_model(self) -> Model | None:
        return None

    def awaits_idleness(self) -> bool:
        return False

    def release(self, force: bool) -> bool:
        return True

    def after_scores(self, action: Callable[[], object]) -> Future[Any]:
        return done(action())

    def saved(self) -> State | None:
        return None

    def _nothing(self, *args: Any) -> None:
        pass

    hear = keep_open_from = poll_requests = tick = drain = _nothing

    def accept(self, item: Any, receipt: Callable[[], None] | None = None) -> None:
        pass

    def expect(self, width: int, features: Features) -> None:
        pass

    def restore(self, state: State) -> None:
        pass


class HashingJob(UnwindowedJob):
    """Emits its one model at the first row. It has no windows, so no row is late."""

    def __init__(
        self, plan: HashingPlan, partitions: int | None, crew: Crew, versions: Versions, outputs: Outputs
    ) -> None:
        super().__init__()
        self._plan = plan
        self.crew = crew
        self._versions = versions
        self._outputs = outputs
        self._intake = Intake(False, False, partitions, plan.init)
        self._lock = threading.RLock()

    def accept(self, item: Any, receipt: Callable[[], None] | None = None) -> None:
        arrived, meter = time.monotonic(), self.crew.meter
        with self._lock:
            self.crew.raise_failure()
            batch = self._intake.check(item)
            if count := len(batch.X):
                if self.starting_model is None:
                    # A bad batch must not settle the features. Hashing itself checks later ones.
                    has_gaps(batch.X)
                model = self.starting_model or self._start(batch.X.shape[1])
                if self._outputs.wanted("scores"):
                    scores = vars(scored(model, batch.X))
                    labelled = ScoredBatch(**scores, times=batch.times, ids=batch.ids, partition=batch.partition)
                    self.crew.run(self._outputs.send, "scores", labelled)
                    meter.scored(labelled)
                if isinstance(batch.X, HeldRows):
                    batch.X.drop()
                self.counts.rows += count
                meter.add("rows_in", count)
                meter.passed(arrived, batch.times)
            if receipt is not None:
                receipt()

    def expect(self, width: int, features: Features) -> None:
        self._intake.features = features
        self._start(width)

    @property
    def scoring_model(self) -> Model | None:
        return self.starting_model if self._outputs.wanted("scores") else None

    def saved(self) -> State | None:
        return {"model": self.starting_model, "counts": dict(vars(self.counts))} if self.starting_model else None

    def restore(self, state: State) -> None:
        self.starting_model, self.counts = self._versions.adopt(state["model"]), Counts(**state["counts"])
        self._intake.features = state["model"].features
        self._intake.settle(state["model"].n_features)

    def flush(self) -> None:
        self.crew.raise_failure()

    def _start(self, width: int) -> Model:
        unnumbered = self._plan.model(width, self._intake.features)
        self._intake.settle(width)
        model = self.starting_model = self.crew.run(self._versions.number, unnumbered)
        self.counts.models += 1
        self.crew.meter.published(model)
        self.crew.run(self._outputs.send, "models", model)
        return model
