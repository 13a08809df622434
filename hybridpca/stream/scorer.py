"""Blocks of rows through their models on the workers, delivered in order."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np

from hybridpca.cluster.workers import Ref
from hybridpca.core.contributions import no_features
from hybridpca.core.model import Model
from hybridpca.core.rows import Array
from hybridpca.core.scoring import Scores
from hybridpca.sources.shelves import HeldRows
from hybridpca.stream.lanes import Crew, done


@dataclass(frozen=True, eq=False)
class VersionedScores(Scores):
    model_version: Array  # (rows,)

    def of(self, rows: slice | Array) -> VersionedScores:
        return VersionedScores(*(getattr(self, field.name)[rows] for field in fields(VersionedScores)))


class Stretch(NamedTuple):
    """Consecutive rows of a block, and the model that scores them once it is ready. The first `quiet` cannot alarm."""

    rows: slice
    model: Future[Model]
    quiet: int = 0
    # If they have been scored already.
    scores: VersionedScores | None = None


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
        self.last: Future[Future[Any]] = done(done(None))

    @property
    def idle(self) -> bool:
        return self._dispatch.idle and self._delivery.idle

    def submit(self, work: Sequence[Work], deliver: Callable[[list[VersionedScores]], object]) -> None:
        """Call `deliver` with one result for each piece of work, after all earlier deliveries."""
        self.last = self._dispatch.submit(self._start, work, deliver)

    def afterwards(self, action: Callable[[], object]) -> Future[Future[Any]]:
        """Call `action` behind all earlier deliveries."""
        self.submit([], lambda _: action())
        return self.last

    def drain(self) -> None:
        self._dispatch.drain()
        self._delivery.drain()

    def score_now(self, worker: int, block: Ref, stretch: Stretch) -> VersionedScores:
        scores: VersionedScores = self._workers.fetch(self._task(worker, block, [stretch]))[0]
        return scores

    def _start(self, work: Sequence[Work], deliver: Callable[[list[VersionedScores]], object]) -> Future[Any]:
        tasks = [
            self._task(worker, block, [s for s in stretches if s.scores is None]) for worker, block, stretches in work
        ]

        def finished(stretches: Sequence[Stretch], task: Ref | None) -> VersionedScores:
            new = iter(() if task is None else self._workers.fetch(task))
            return assemble([stretch.scores or next(new) for stretch in stretches], [s.rows for s in stretches])

        return self._delivery.submit(
            lambda: deliver(list(map(finished, (part.stretches for part in work), tasks, strict=True)))
        )

    def _task(self, worker: int, block: Ref, stretches: Sequence[Stretch]) -> Ref | None:
        if not stretches:
            return None
        models = [self._on(worker, stretch.model.result()) for stretch in stretches]
        spans = tuple((stretch.rows, stretch.quiet) for stretch in stretches)
        return self._workers.submit(score_block, block, spans, *models, worker=worker)

    def _on(self, worker: int, model: Model) -> Ref:
        held = self._sent.get(worker)
        if held is None or held[0] is not model:
            held = self._sent[worker] = model, self._workers.put(model, worker)
        return held[1]


def score_block(rows: Array, spans: Sequence[tuple[slice, int]], *models: Model) -> list[VersionedScores]:
    return [scored(model, rows[span], quiet) for (span, quiet), model in zip(spans, models, strict=True)]


def scored(model: Model, rows: Array | HeldRows, quiet: int = 0) -> VersionedScores:
    scores = rows.scores(model) if isinstance(rows, HeldRows) else model.score_rows(rows, quiet)
    return VersionedScores(**vars(scores), model_version=np.full(len(rows), model.version))


def unscored(count: int, width: int, dtype: np.dtype[Any]) -> VersionedScores:
    """For rows that have no model."""
    spe, t2, score = np.full((3, count), np.nan)
    components = np.full((count, width), np.nan, dtype)
    return VersionedScores(components, spe, t2, np.zeros(count, bool), score, no_features(count), np.zeros(count, int))


def assemble(
    parts: Sequence[VersionedScores], places: Sequence[slice | Array], width: int = 0, in_order: bool = True
) -> VersionedScores:
    """Each part's rows at its places, which rise if `in_order`. NaN pads components to the widest, or to `width`."""
    width = max(width, *(part.components.shape[1] for part in parts))
    if len(parts) == 1 and parts[0].components.shape[1] == width and in_order:
        return parts[0]
    count = sum(len(part.spe) for part in parts)
    components = np.full((count, width), np.nan, parts[0].components.dtype)
    others = {name: np.empty(count, column.dtype) for name, column in vars(parts[0]).items() if name != "components"}
    for part, place in zip(parts, places, strict=True):
        components[place, : part.components.shape[1]] = part.components
        for name, column in others.items():
            column[place] = getattr(part, name)
    return VersionedScores(components, **others)
