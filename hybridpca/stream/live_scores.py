"""Scores a live stream with whichever model is newest, and never waits for a better one."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

import numpy as np

from hybridpca.cluster.workers import Ref
from hybridpca.core.model import Model
from hybridpca.core.rows import Array, working_dtype
from hybridpca.sources.shelves import HeldRows
from hybridpca.stream.batch import Labels, ScoredBatch
from hybridpca.stream.incidents import silenced
from hybridpca.stream.lanes import Crew, done
from hybridpca.stream.learner import Learner
from hybridpca.stream.plan import Plan
from hybridpca.stream.scorer import Scorer, Stretch, VersionedScores, Work, assemble, scored
from hybridpca.stream.versions import Versions

log = logging.getLogger(__name__)

_MOST_PROVISIONAL_ROWS = 4096


class Sent(NamedTuple):
    """A block on a worker, and the places of its last rows in the input."""

    worker: int
    block: Ref
    places: Array


class LiveScores:
    def __init__(
        self,
        plan: Plan,
        features: int,
        crew: Crew,
        learner: Learner,
        versions: Versions,
        emit: Callable[[object], None],
    ) -> None:
        self.scorer = Scorer(crew, depth=2)
        self.starting: Future[Model] | None = None
        self._plan = plan
        self._learner = learner
        self._versions = versions
        self._emit = emit
        self._meter = crew.meter
        self._width = plan.output_width(features)
        self._first_rows: list[Array] = []
        self._first_count = 0
        self._held: list[tuple[Sequence[Sent], Sequence[Labels]]] = []
        self._unfit: Model | None = None

    @property
    def pinned(self) -> Model | None:
        """The model that a rollback has brought back, unless it is of another job."""
        if (model := self._versions.pinned) is None or model is self._unfit:
            return None
        if self._learner.makes_the_like_of(model) and model.n_outputs <= self._width:
            return model
        log.warning("Version %d is pinned, but does not fit this job, which scores with its own.", abs(model.version))
        self._unfit = model
        return None

    @property
    def waiting(self) -> bool:
        """Whether rows are held for want of a model."""
        return bool(self._held)

    def current_model(self) -> Model | None:
        """What would score a row now, even if it is provisional."""
        model = self._model(force=False)
        return model.result() if model else None

    def score_held(self, rows: HeldRows, labels: Labels, model: Model) -> None:
        provisional = self._plan.init is None and self.starting is not None and model is self.starting.result()
        self.pass_on(scored(model, rows), labels._replace(unready=labels.unready | provisional))

    def note(self, rows: Array) -> None:
        """Keep the stream's first rows, for a provisional model."""
        room = max(_MOST_PROVISIONAL_ROWS, 2 * self._plan.fewest_rows) - self._first_count
        if self.starting is None and self._learner.newest is None and self._plan.init is None and room:
            self._first_rows.append(np.array(rows[:room], working_dtype(rows.dtype)))
            self._first_count += len(self._first_rows[-1])

    def submit(self, sent: Sequence[Sent], labels: Sequence[Labels]) -> None:
        self._held.append((sent, labels))
        self.release(force=False)

    def pass_on(self, scores: VersionedScores, labels: Labels) -> None:
        """Send out rows that have been scored already, behind all earlier ones."""
        self.release(force=True)
        self.scorer.submit([], lambda _: self._deliver([slice(None)], [labels], [scores]))

    def give_up_waiting(self) -> None:
        """The rows that wait for a first model are never scored."""
        self._held = []

    def ready_model(self) -> Model | None:
        """The newest model that may raise alarms."""
        return self.current_model() if self.pinned or self._learner.newest or self._plan.init else None

    def release(self, force: bool) -> None:
        """Score what is held, if there is a model. With `force`, make one from however few rows there are."""
        if not self._held or (model := self._model(force)) is None:
            return
        alarms = len(self._held) == 1 and not force and not (model is self.starting and self._plan.init is None)
        held, self._held, self._first_rows = self._held, [], []
        for sent, labels in held:
            work = [
                Work(
                    part.worker,
                    part.block,
                    [Stretch(slice(-len(part.places), None), model, 0 if alarms else len(part.places))],
                )
                for part in sent
            ]
            self.scorer.submit(work, partial(self._deliver, [part.places for part in sent], labels))

    def _model(self, force: bool) -> Future[Model] | None:
        if (model := self.pinned or self._learner.newest) is not None:
            return done(model)
        if self.starting is None and self._plan.init is not None:
            self.starting = self._learner.lane.submit(self._versions.adopt, self._plan.init)
        elif self.starting is None and (force or self._first_count >= max(2 * self._plan.fewest_rows, 20)):
            self.starting = self._learner.provisional(np.concatenate(self._first_rows))
        return self.starting

    def _deliver(
        self,
        places: Sequence[Array | slice],
        labels: Sequence[Labels],
        parts: list[VersionedScores],
    ) -> None:
        scores = assemble(parts, places, self._width)
        scores = silenced(scores, np.concatenate([batch.unready for batch in labels]))
        start = 0
        for count, times, ids, partition, _, arrived in labels:
            columns = vars(scores.of(slice(start, start + count)))
            self._emit(ScoredBatch(**columns, times=times, ids=ids, partition=partition))
            self._meter.passed(arrived, times)
            start += count
        self._meter.scored(scores)
