"""Blocks of rows through their models on the workers, delivered in order."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hybridpca.cluster.workers import Ref
from hybridpca.core.model import Model
from hybridpca.core.rows import Array
from hybridpca.core.scoring import Scores
from hybridpca.stream.lanes import Crew, done


@dataclass(frozen=True, eq=False)
class VersionedScores(Scores):
    model_version: Array  # (rows,)


class Stretch(NamedTuple):
    """Consecutive rows of a block, and the model that scores them once it is ready."""

    rows: slice
    model: Future[Model]


class Work(NamedTuple):
    worker: int
    block: Ref
    stretches: Sequence[Stretch]


class Scorer:
    def __init__(self, crew: Crew, depth: int) -> None:
        self._workers = crew.workers
        # One lane waits for models and the other for results, so that several blocks are scored at once.
        self._dispatch = crew.lane("dispatch", depth)
        self._delivery = crew.lane("delivery", depth)
        self._sent: dict[int, tuple[Model, Ref]] = {}
        self.last: Future[Future[None]] = done(done(None))

    @property
    def idle(self) -> bool:
        return self._dispatch.idle and self._delivery.idle

    def submit(self, work: Sequence[Work], deliver: Callable[[list[VersionedScores]], None]) -> None:
        """Call `deliver` with one result for each piece of work, after all earlier deliveries."""
        self.last = self._dispatch.submit(self._start, work, deliver)

    def drain(self) -> None:
        self._dispatch.drain()
        self._delivery.drain()

    def _start(self, work: Sequence[Work], deliver: Callable[[list[VersionedScores]], None]) -> Future[None]:
        tasks = []
        for worker, block, stretches in work:
            models = [self._on(worker, stretch.model.result()) for stretch in stretches]
            spans = tuple(stretch.rows for stretch in stretches)
            tasks.append(self._workers.submit(score_block, block, spans, *models, worker=worker))
        return self._delivery.submit(lambda: deliver([self._workers.fetch(task) for task in tasks]))

    def _on(self, worker: int, model: Model) -> Ref:
        if worker not in self._sent or self._sent[worker][0] is not model:
            self._sent[worker] = model, self._workers.put(model, worker)
        return self._sent[worker][1]


def score_block(rows: Array, spans: Sequence[slice], *models: Model) -> VersionedScores:
    scored = []
    for span, model in zip(spans, models, strict=True):
        scores = model.score(rows[span])
        scored.append(VersionedScores(**vars(scores), model_version=np.full(len(scores.spe), model.version)))
    return assemble(scored, spans)


def assemble(parts: Sequence[VersionedScores], places: Sequence[slice | Array], width: int = 0) -> VersionedScores:
    """Each part's rows at its places. Components are padded with NaN to the widest, or to `width`."""
    width = max(width, *(part.components.shape[1] for part in parts))
    if len(parts) == 1 and parts[0].components.shape[1] == width:
        return parts[0]
    count = sum(len(part.spe) for part in parts)
    components = np.full((count, width), np.nan, parts[0].components.dtype)
    whole = VersionedScores(components, np.empty(count), np.empty(count), np.empty(count, bool), np.empty(count, int))
    for part, place in zip(parts, places, strict=True):
        components[place, : part.components.shape[1]] = part.components
        for name in ("spe", "t2", "alarm", "model_version"):
            getattr(whole, name)[place] = getattr(part, name)
    return whole
