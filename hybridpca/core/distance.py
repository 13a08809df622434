"""The weights of the distance, by which each direction counts by the inverse of its variance."""

from typing import NamedTuple

import numpy as np

from hybridpca.core.calibration import FEWEST_ROWS
from hybridpca.core.covariance import Covariance
from hybridpca.core.joint import Gaussian, is_tractable, likeliest
from hybridpca.core.model import ABSENT
from hybridpca.core.moments import Marginals
from hybridpca.core.rows import Array

# Added to each direction's variance, in standardised units. It is above what float32 products can resolve.
_RIDGE = 1e-5
# A constant feature counts as having this deviation, relative to its value.
_CONSTANT_DEVIATION = 1e-3
# A category's rare values would otherwise each be far out, and the limit would have to rise above them all.
_LEAST_FLAG_VARIANCE = 0.1
_MOST_JOINT_ROWS, _VALUES_A_FEATURE = 5000, 3


class Weights(NamedTuple):
    whitener: Array = ABSENT
    centre: Array = ABSENT
    # With gaps: the consistent covariance of the features that are weighed, and 0 for the others.
    covariance: Array = ABSENT


class Flags(NamedTuple):
    """Among the features: those of categories, and of these, those for values that were not foreseen."""

    all: Array
    spare: Array


class Joint(NamedTuple):
    """Rows with gaps, in `units` about the mean; and the features that they can weigh, the best covered first."""

    rows: Array
    used: Array

    @classmethod
    def of(cls, rows: Array, complete: Array) -> Joint:
        counts = np.isfinite(rows).sum(axis=0)
        # With fewer values, a feature would seem to follow from the others.
        usable = complete | (counts >= max(min(_VALUES_A_FEATURE * rows.shape[1], len(rows) / 2), 2))
        return cls(rows, np.lexsort((~complete, -counts, ~usable))[: usable.sum()])


def units(marginals: Marginals) -> Array:
    """What the distance divides each feature by."""
    deviation, varies = np.sqrt(marginals.variance), marginals.varies
    usual = np.median(deviation[varies]) if varies.any() else 1.0
    return np.where(varies, deviation, _CONSTANT_DEVIATION * np.where(marginals.mean, abs(marginals.mean), usual))


def plain(covariance: Covariance) -> Gaussian:
    """In `units`, about the mean."""
    scales = covariance.marginals.varies / units(covariance.marginals)
    return Gaussian(np.zeros(len(scales)), covariance.weighted(scales, 1).in_features().multiply(np.eye(len(scales))))


def joint_places(sampled: Array) -> Array:
    """Those of the sampled rows that the weights rest on, if there are gaps."""
    filled = np.flatnonzero(np.isfinite(sampled).any(axis=1))
    return filled[:: max(1, -(-len(filled) // _MOST_JOINT_ROWS))]


def joint_of(sampled: Array, marginals: Marginals) -> Joint | None:
    """None if the rows will not do for a distance."""
    rows = (sampled[joint_places(sampled)] - marginals.mean) / units(marginals)
    rows = np.where(np.isfinite(rows), rows, np.nan) * marginals.varies
    if len(rows) < max(2 * rows.shape[1], FEWEST_ROWS):
        return None
    joint, present = Joint.of(rows, marginals.complete), np.isfinite(rows)
    most = 2 * len(joint.used) > np.count_nonzero(present.any(axis=0))
    return joint if most and is_tractable(~present[:, joint.used]) else None


def weights_of(
    whole: Gaussian, marginals: Marginals, flags: Flags, strays: Array | float, joint: Joint | None
) -> Weights:
    """`strays` is a scatter matrix that is added."""
    matrix, centre, covariance, divisors = whole.covariance.copy(), ABSENT, ABSENT, units(marginals)
    used = np.arange(len(matrix)) if joint is None else joint.used
    if joint is not None:
        exact = used[: np.count_nonzero(marginals.complete)]
        found = likeliest(joint.rows[:, used], Gaussian(whole.mean[exact], matrix[np.ix_(exact, exact)]))
        matrix[np.ix_(used, used)], centre = found.covariance, marginals.mean.copy()
        centre[used] += found.mean * divisors[used]
        covariance = np.zeros_like(matrix)
        covariance[np.ix_(used, used)] = found.covariance * np.outer(divisors[used], divisors[used])
    matrix = with_floors(matrix, marginals, flags) + strays / np.outer(divisors, divisors) / marginals.degrees
    result, own = np.zeros_like(matrix), np.ix_(used, used)
    result[own] = whitener(matrix[own])
    return Weights(result / divisors[:, None], centre, covariance)


def whitener(correlation: Array) -> Array:
    """The symmetric matrix that gives every direction unit variance, and so leaves each feature most like itself."""
    variances, directions = np.linalg.eigh(correlation)
    return np.asarray(directions / np.sqrt(np.maximum(variances, 0) + _RIDGE) @ directions.T)


def quick_whitener(correlation: Array) -> Array:
    """It gives the same distances, but not by feature."""
    try:
        return np.asarray(np.linalg.inv(np.linalg.cholesky(correlation + _RIDGE * np.eye(len(correlation)))).T)
    except np.linalg.LinAlgError:
        return whitener(correlation)


def with_floors(matrix: Array, marginals: Marginals, flags: Flags) -> Array:
    """The first value of a kind that no encoding has foreseen is still to alarm."""
    raised = flags.all & (marginals.varies | ~flags.spare)
    lacking = np.maximum(_LEAST_FLAG_VARIANCE - marginals.variance, 0) * raised
    return matrix + np.diag(lacking / units(marginals) ** 2) if raised.any() else matrix
