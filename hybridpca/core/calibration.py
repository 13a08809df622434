"""Control limits from the statistics of rows that a model was not fitted on."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hybridpca.core.model import Model
from hybridpca.core.rows import Array

# A model of fewer rows raises no alarms.
FEWEST_ROWS = 10
# The limit rests on about this many rows above it.
_ROWS_ABOVE, _MOST_ROWS = 50, 200_000
_TAIL_ROWS = 20
# Rows that alarmed may be a fault, so they can raise a limit only this much at a time.
_MOST_RISE = 2
# Beyond twice its own due, one set of scores brings at most this share of the alarms that all are expected to hold.
_MOST_SHARE = 0.5
# How much more a model may overfit than one whose scores are to speak for it.
_ALIKE = 0.02


class Scored(NamedTuple):
    """Statistics (rows, statistics) over their mean in the model's own rows, so that models can be compared."""

    relative: Array
    overfit: float


def held_out(model: Model, statistics: Array) -> Scored:
    return Scored(statistics / _usual(model), _overfit(model))


@dataclass(frozen=True)
class Calibration:
    """The newest scores of unseen rows, newest last. Its size is bounded, and two merge by `plus`."""

    rate: float
    parts: tuple[Scored, ...] = ()

    @property
    def size(self) -> int:
        return min(math.ceil(_ROWS_ABOVE / self.rate), _MOST_ROWS)

    def plus(self, *parts: Scored) -> Calibration:
        kept: list[Scored] = []
        room = self.size
        for part in reversed((*self.parts, *parts)):
            if room > 0 and len(part.relative):
                kept.append(part)
                room -= len(part.relative)
        return replace(self, parts=tuple(reversed(kept)))

    def before_learning(self, model: Model, statistics: Array) -> Scored:
        """Of rows that `model` met in a stream. Alarmed rows count, or limits would shrink, but not without bound."""
        limits = np.array(model.limits.in_force(model.weighs_residual))
        alarmed = np.flatnonzero((statistics > limits).any(axis=1))
        allowed = int(self.rate * (min(self.n_rows, self.size) * _MOST_SHARE + 2 * len(statistics))) + 1
        excess = np.random.default_rng(0).permutation(alarmed)[allowed:]
        return held_out(model, np.minimum(np.delete(statistics, excess, axis=0) / _MOST_RISE, limits) * _MOST_RISE)

    def like(self, model: Model) -> Calibration:
        """Only the scores from models that would do about as well as this one on unseen rows."""
        columns, overfit = len(_usual(model)), _overfit(model)
        alike = (p for p in self.parts if p.relative.shape[1] == columns and abs(p.overfit - overfit) <= _ALIKE)
        return replace(self, parts=tuple(alike))

    @property
    def n_rows(self) -> int:
        return sum(len(part.relative) for part in self.parts)

    def applied_to(self, model: Model) -> Model:
        if min(self.n_rows, model.n_samples - model.empty_rows) < FEWEST_ROWS:
            return model
        relative = np.concatenate([part.relative for part in self.parts])
        # Statistics that go up together need not each take only a part of the rate.
        either = (relative > np.quantile(relative, 1 - self.rate, axis=0, method="higher")).any(axis=1).sum()
        each = (relative[:, 0] > np.quantile(relative[:, 0], 1 - self.rate, method="higher")).sum()
        share = self.rate * (max(each / either, 1 / relative.shape[1]) if either else 1 / relative.shape[1])
        first, *second = (
            float(_passed_by(share, column) * usual) for column, usual in zip(relative.T, _usual(model), strict=True)
        )
        if model.weighs_residual:
            return replace(model, limits=model.limits._replace(distance=max(first, 1.0)))
        return replace(model, limits=model.limits._replace(t2=max(first, 1.0), spe=max(*second, model.spe_noise)))


def _passed_by(share: float, values: Array) -> float:
    """The level that `share` of further values like these would pass."""
    if share * (len(values) + 1) >= 1:
        return float(np.quantile(values, 1 - share, method="weibull"))
    # Beyond the largest value, the tail is taken to fall exponentially.
    top = np.sort(values)[-min(_TAIL_ROWS, len(values) // 2) :]
    return float(top[-1] - (top[1:] - top[0]).mean() * math.log(share * (len(values) + 1)))


def _usual(model: Model) -> Array:
    if model.weighs_residual:
        return np.ones(1)
    return np.array(
        [max(np.count_nonzero(model.explained_variance), 1), max(model.residual_variance, model.spe_noise) or 1]
    )


def _overfit(model: Model) -> float:
    return (len(model.mean) if model.weighs_residual else model.n_components) / model.n_samples
