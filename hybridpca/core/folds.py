"""The statistics that sampled rows would have under models fitted without them.

A fold's model comes from the whole covariance less the fold's own part, so no rows are read again.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hybridpca.core.calibration import FEWEST_ROWS, Calibration, held_out
from hybridpca.core.covariance import Covariance
from hybridpca.core.eigensolver import Operator, leading_eigenpairs
from hybridpca.core.limits import correlation, quick_whitener
from hybridpca.core.model import Model
from hybridpca.core.moments import Marginals
from hybridpca.core.rows import Array
from hybridpca.core.sample import Sample
from hybridpca.core.spec import PCASpec

# For the distance a fold costs a small matrix's inverse. Otherwise it costs a short solve.
_CHEAP_FOLDS, _COSTLY_FOLDS = 10, 5
_TOLERANCE = 5e-4
# What only one fold shows, such as a flag that is set once, has no variance without it. That must not blind the model.
_MOST_OPTIMISM = 5
# Held-out rows that do this much worse than independent ones would are from a process that wanders. A short fold
# between its neighbours then flatters the model, so halves are held out.
_SLOW_PROCESS = 1.5


class _Fold(NamedTuple):
    """Without the fold, the covariance is `growth` times the whole one less `part.T @ part`."""

    held_out: Array  # its rows, about the mean of the others
    part: Array
    growth: float


def calibration_by_folds(
    covariance: Covariance, model: Model, *samples: Sample, spec: PCASpec, weight: float = 1
) -> Calibration:
    """`weight` is that of a sampled row in the covariance."""
    if model.n_samples < FEWEST_ROWS or not any(samples):
        return Calibration(spec.false_alarm_rate)
    rows = spec.sampling(len(model.mean)).rows(*samples)
    rows = (model.filled(rows) if model.present.size else rows) - model.mean
    return Calibration(spec.false_alarm_rate, (held_out(model, _statistics(covariance, model, rows, weight)),))


def _statistics(covariance: Covariance, model: Model, rows: Array, weight: float) -> Array:
    marginals = covariance.marginals
    if model.weighs_residual:
        divisors, whole = correlation(covariance)
        return _distances(rows / divisors, whole, marginals, weight)[:, None]
    # The solver needs a matrix of trace 1.
    unit = math.sqrt(model.total_variance) or 1
    operator = covariance.weighted(marginals.varies / model.scale / unit, 1).in_features()
    folds = _folds(rows * marginals.varies / model.scale / unit, marginals, _COSTLY_FOLDS, weight)
    return np.concatenate([_t2_and_spe(fold, operator, model) * [1, unit**2] for fold in folds])


def _folds(rows: Array, marginals: Marginals, most: int, weight: float) -> Iterator[_Fold]:
    """As many contiguous folds as it takes for each to be no more than one part in `most` of all the rows."""
    total = marginals.n_rows / weight
    for fold in np.array_split(rows, min(len(rows), math.ceil(most * len(rows) / total))):
        others, sums = total - len(fold), fold.sum(axis=0)
        part = np.vstack([fold, sums / math.sqrt(others)]) / math.sqrt(total - 1)
        yield _Fold(fold + sums / others, part, (total - 1) / (others - 1))


def _distances(rows: Array, whole: Array, marginals: Marginals, weight: float) -> Array:
    def by_folds(most: int) -> Array:
        folds = _folds(rows, marginals, most, weight)
        return np.concatenate([_distance(f.held_out, f.growth * (whole - f.part.T @ f.part)) for f in folds])

    def optimism(without: Array) -> float:
        return max(float(np.median(without) / (np.median(within) or np.inf)), 1)

    within, without = _distance(rows, whole), by_folds(_CHEAP_FOLDS)
    if optimism(without) * (1 - len(whole) / marginals.n_rows) > _SLOW_PROCESS:
        without = by_folds(2)
    return np.asarray(np.minimum(without, _MOST_OPTIMISM * optimism(without) * within))


def _distance(rows: Array, covariance: Array) -> Array:
    whitened = rows @ quick_whitener(covariance)
    return np.asarray(np.vecdot(whitened, whitened))


def _t2_and_spe(fold: _Fold, whole: Operator, model: Model) -> Array:
    part, count = fold.part, max(1, int(np.count_nonzero(model.explained_variance)))
    without = Operator(whole.width, lambda block: whole.multiply(block) - part.T @ (part @ block), None, False)
    pairs = leading_eigenpairs(without, count, model.components.T, _TOLERANCE, np.random.default_rng(0))
    # A component that the fold alone made is gone, as if it had no variance.
    left = pairs.values * model.total_variance > 1e-3 * model.explained_variance[:count]
    vectors, variances = pairs.vectors[:, left], fold.growth * pairs.values[left]
    projected = fold.held_out @ vectors
    residual = fold.held_out - projected @ vectors.T
    return np.column_stack([projected**2 @ (1 / variances), np.vecdot(residual, residual)])
