"""A live job that hashes. That is faster than sending rows to a worker, so it is done as they come."""

import threading
from collections.abc import Callable
from typing import Any

from hybridpca.core.model import Model
from hybridpca.core.rows import Array, require_finite
from hybridpca.stream.batch import Intake, ScoredBatch
from hybridpca.stream.lanes import Crew
from hybridpca.stream.live import Counts, Outputs
from hybridpca.stream.plan import HashingPlan
from hybridpca.stream.scorer import scored
from hybridpca.stream.versions import Versions


class HashingJob:
    """Emits its one model at the first row. It has no windows, so no row is late."""

    def __init__(
        self, plan: HashingPlan, partitions: int | None, crew: Crew, versions: Versions, outputs: Outputs
    ) -> None:
        self.counts = Counts()
        self.starting_model: Model | None = None
        self._plan = plan
        self._crew = crew
        self._versions = versions
        self._outputs = outputs
        self._intake = Intake(False, False, partitions, plan.init)
        self._lock = threading.RLock()

    def accept(self, item: Any, receipt: Callable[[], None] | None = None) -> None:
        with self._lock:
            self._crew.raise_failure()
            batch = self._intake.check(item)
            if count := len(batch.X):
                model = self.starting_model or self._start(batch.X)
                if self._outputs.wanted("scores"):
                    scores = vars(scored(model, batch.X))
                    labelled = ScoredBatch(**scores, times=batch.times, ids=batch.ids, partition=batch.partition)
                    self._crew.run(self._outputs.send, "scores", labelled)
                self.counts.rows += count
            if receipt is not None:
                receipt()

    def tick(self) -> None:
        pass

    def flush(self) -> None:
        self._crew.raise_failure()

    def _start(self, rows: Array) -> Model:
        # A bad batch must not settle the features. In later ones, hashing itself finds the gaps.
        require_finite(rows)
        width = rows.shape[1]
        unnumbered = self._plan.model(width, self._intake.names)
        self._intake.settle(width)
        model = self.starting_model = self._crew.run(self._versions.number, unnumbered)
        self.counts.models += 1
        self._crew.run(self._outputs.send, "models", model)
        return model
