"""The statistics that sampled rows would have under models fitted without them.

A fold's model comes from the whole covariance less the fold's own part, so no rows are read again.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hybridpca.core.calibration import FEWEST_ROWS, Calibration, held_out
from hybridpca.core.covariance import Covariance
from hybridpca.core.distance import (
    Flags,
    Joint,
    joint_of,
    joint_places,
    plain,
    quick_whitener,
    units,
    weights_of,
    with_floors,
)
from hybridpca.core.eigensolver import Operator, leading_eigenpairs
from hybridpca.core.joint import Gaussian
from hybridpca.core.model import NO_LIMIT, Model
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
    if model.weighs_residual:
        statistics = (_distances_with_gaps if model.centre.size else _whole_distances)(covariance, model, rows, weight)
    else:
        rows = model.filled(rows) if model.present.size else rows
        statistics = _statistics(covariance, model, rows - model.mean, weight)
    return Calibration(spec.false_alarm_rate, (held_out(model, statistics.reshape(len(statistics), -1)),))


def _whole_distances(covariance: Covariance, model: Model, sampled: Array, weight: float) -> Array:
    marginals, flags = covariance.marginals, Flags(*model.encoding.flags(len(model.mean), model.lags))
    rows, whole = (sampled - model.mean) / units(marginals), with_floors(plain(covariance).covariance, marginals, flags)

    def by_folds(most: int) -> Array:
        folds = _folds(rows, marginals, most, weight)
        return np.concatenate([_distance(f.held_out, f.growth * (whole - f.part.T @ f.part)) for f in folds])

    return _judged(_distance(rows, whole), by_folds, _CHEAP_FOLDS, len(whole) / marginals.n_rows)


@np.errstate(invalid="ignore")
def _distances_with_gaps(covariance: Covariance, model: Model, sampled: Array, weight: float) -> Array:
    """Each fold's weights are found anew, since a row's own values shape the guesses for its gaps."""
    marginals, flags = covariance.marginals, Flags(*model.encoding.flags(len(model.mean), model.lags))
    whole, rows, joint = plain(covariance).covariance, sampled[joint_places(sampled)], joint_of(sampled, marginals)
    assert joint is not None
    unlimited = replace(model, limits=model.limits._replace(distance=NO_LIMIT))

    def held_out_distances(chosen: Array) -> Array:
        fold = _fold(np.nan_to_num(own := joint.rows[chosen]), marginals.n_rows / weight)
        others = Gaussian(own[0] - fold.held_out[0], fold.growth * (whole - fold.part.T @ fold.part))
        found = weights_of(
            others, marginals, flags, 0, Joint.of(np.delete(joint.rows, chosen, axis=0), marginals.complete)
        )
        return (
            replace(unlimited, whitener=found.whitener, centre=found.centre)
            .reduce(rows[chosen], statistics=True)
            .distance
        )

    def by_folds(count: int) -> Array:
        return np.concatenate(list(map(held_out_distances, np.array_split(np.arange(len(rows)), count))))

    return _judged(unlimited.reduce(rows, statistics=True).distance, by_folds, _COSTLY_FOLDS, len(whole) / len(rows))


def _statistics(covariance: Covariance, model: Model, rows: Array, weight: float) -> Array:
    marginals = covariance.marginals
    # The solver needs a matrix of trace 1.
    unit = math.sqrt(model.total_variance) or 1
    operator = covariance.weighted(marginals.varies / model.scale / unit, 1).in_features()
    folds = _folds(rows * marginals.varies / model.scale / unit, marginals, _COSTLY_FOLDS, weight)
    return np.concatenate([_t2_and_spe(fold, operator, model) * [1, unit**2] for fold in folds])


def _folds(rows: Array, marginals: Marginals, most: int, weight: float) -> Iterator[_Fold]:
    """As many contiguous folds as it takes for each to be no more than one part in `most` of all the rows."""
    total = marginals.n_rows / weight
    return (_fold(rows, total) for rows in np.array_split(rows, min(len(rows), math.ceil(most * len(rows) / total))))


def _fold(rows: Array, total: float) -> _Fold:
    others, sums = total - len(rows), rows.sum(axis=0)
    part = np.vstack([rows, sums / math.sqrt(others)]) / math.sqrt(total - 1)
    return _Fold(rows + sums / others, part, (total - 1) / (others - 1))


def _judged(within: Array, by_folds: Callable[[int], Array], folds: int, overfit: float) -> Array:
    """The held-out distances, from those `within` the model and those that so many folds give."""

    def optimism(without: Array) -> float:
        return max(float(np.median(without) / (np.median(within) or np.inf)), 1)

    without = by_folds(folds)
    if optimism(without) * (1 - overfit) > _SLOW_PROCESS:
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
