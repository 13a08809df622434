"""Calibrates a stream's models, on the scores that rows had before they were learned."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hybridpca.cluster.site import Here, Placed, SamplePart, Site
from hybridpca.core.calibration import Calibration, held_out
from hybridpca.core.model import Model
from hybridpca.core.rows import Array
from hybridpca.core.sample import Sample
from hybridpca.store.state import State, fields_of, set_fields

# With fewer scores than this from like models, or than half the window, folds of the window are added.
_ENOUGH_SCORES = 500
_MOST_WATCHED_ROWS = 4000


class Evidence(NamedTuple):
    """What a window offers for calibration."""

    samples: list[SamplePart]
    # Those of the samples that have rows which no model has seen, and the places where these begin.
    unseen: list[tuple[SamplePart, int]]


class StreamLimits:
    """Used from the lane of models only."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self.calibration = Calibration(site.spec.false_alarm_rate)

    def score_unseen(self, previous: Model, evidence: Evidence, worker: int) -> Array:
        """The statistics of the sampled rows that no model has seen."""
        workers = self._site.workers
        here = [(part.sample, place) for part, place in evidence.unseen if isinstance(part, Here)]
        parts = [unseen_statistics(previous, [place for _, place in here], *(sample for sample, _ in here))]
        if away := [pair for pair in evidence.unseen if not isinstance(pair[0], Here)]:
            samples, places = zip(*away, strict=True)
            task = workers.submit(unseen_statistics, workers.put(previous, worker), places, *samples, worker=worker)
            parts.append(workers.fetch(task))
        return np.concatenate(parts)

    def note(self, scored: Sequence[tuple[Model, Array]], believed: bool) -> None:
        """Unless the scores are `believed` to be normal, their alarms have a bounded say."""
        take = held_out if believed else self.calibration.before_learning
        self.calibration = self.calibration.plus(
            *(take(*pair) for pair in scored if pair[0].limit_rule == "calibrated")
        )

    def calibrated(
        self, model: Model, summary: Placed, samples: Sequence[SamplePart], weight: float, afresh: bool
    ) -> Model:
        if model.limit_rule != "calibrated":
            return model
        if afresh or self.calibration.like(model).n_rows < min(_ENOUGH_SCORES, model.n_samples / 2):
            self.calibration = self.calibration.plus(*self._site.folds(summary, model, samples, weight).parts)
        return self.calibration.like(model).applied_to(model)


def unseen_statistics(model: Model, places: Sequence[int], *samples: Sample) -> Array:
    runs = [run.rows for first, sample in zip(places, samples, strict=True) for run in sample if run.place >= first]
    rows = np.concatenate(runs) if runs else np.empty((0, len(model.mean)))
    return model.statistics(model.score_rows(rows, unready=len(rows)))


class Watched:
    """The statistics that a monitor's models have given lately. When they grow many, every second one goes."""

    _SAVED = ("_step", "_seen", "_held")

    def __init__(self) -> None:
        self._parts: dict[Model, list[Array]] = {}
        self._step, self._seen, self._held = 1, 0, 0

    def add(self, model: Model, statistics: Array) -> None:
        kept = statistics[-self._seen % self._step :: self._step]
        self._seen, self._held = self._seen + len(statistics), self._held + len(kept)
        if len(kept):
            self._parts.setdefault(model, []).append(kept.copy())
        while self._held > _MOST_WATCHED_ROWS:
            self._parts = {model: [np.concatenate(parts)[::2].copy()] for model, parts in self._parts.items()}
            self._step, self._held = 2 * self._step, self._held // 2

    def parts(self) -> list[tuple[Model, Array]]:
        return [(model, np.concatenate(parts)) for model, parts in self._parts.items()]

    def saved(self) -> State:
        return fields_of(self, *self._SAVED) | {"parts": self.parts()}

    def restore(self, state: State) -> None:
        set_fields(self, state, *self._SAVED)
        self._parts = {model: [statistics] for model, statistics in state["parts"]}
