"""Control limits from a model's eigenvalues alone, and the weights of the distance."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri, fdtri, ndtri

from hybridpca.core.covariance import Covariance
from hybridpca.core.model import ABSENT, NO_LIMIT, Limits
from hybridpca.core.moments import Marginals
from hybridpca.core.rows import Array

# Added to each direction's variance, in standardised units. It is above what float32 products can resolve.
_RIDGE = 1e-5
# A constant feature counts as having this deviation, relative to its value.
_CONSTANT_DEVIATION = 1e-3


class Residual(NamedTuple):
    """The variance outside the components, and the mean of its eigenvalues weighted by themselves."""

    variance: float
    typical: float

    @classmethod
    def beyond(cls, variances: Array, width: int, total: float, squared_shares: float) -> "Residual":
        """`squared_shares` sums the squares of all the eigenvalues, each as a share of `total`."""
        shares = variances[variances > 0] / (total or 1)
        left = 1 - shares.sum()
        if not 0 < len(shares) < width or left <= 0:
            return cls(0.0, 0.0)
        # The subtraction cancels when one component dominates, so hold it within what is possible.
        typical = (squared_shares - shares @ shares) / left
        return cls(left * total, max(min(typical, shares[-1], left), left / (width - len(shares))) * total)


def hotelling_limit(rank: int, n_rows: int, rate: float) -> float:
    if not 0 < rank < n_rows:
        return NO_LIMIT
    return float(rank * (n_rows**2 - 1) / (n_rows * (n_rows - rank)) * fdtri(rank, n_rows - rank, 1 - rate))


def textbook_limits(variances: Array, n_rows: int, residual: Residual, others: Array | None, rate: float) -> Limits:
    """Hotelling's F limit for T2, and for SPE Jackson and Mudholkar's, each at `rate`.

    The latter takes `others`, the eigenvalues outside the components. Without them, Box's limit stands in.
    """
    t2 = hotelling_limit(int((variances > 0).sum()), n_rows, rate)
    if not residual.typical:
        return Limits(t2, 0.0)
    spe = residual.typical * chdtri(residual.variance / residual.typical, rate)
    if others is not None and others.sum() > 0:
        second, third = (((others / others.sum()) ** power).sum() for power in (2, 3))
        skew = 1 - 2 * third / (3 * second**2)
        # The formula fails where a few eigenvalues far outweigh many.
        if skew > 0:
            spread = -ndtri(rate) * skew * math.sqrt(2 * second) + second * skew * (skew - 1)
            spe = residual.variance * (1 + spread) ** (1 / skew)
    return Limits(t2, float(spe))


def correlation(covariance: Covariance) -> tuple[Array, Array]:
    """What the distance divides each feature by, and the covariance matrix in those units."""
    divisors, varies = _units(covariance.marginals), covariance.marginals.varies
    return divisors, covariance.weighted(varies / divisors, 1).in_features().multiply(np.eye(len(divisors)))


def constants(marginals: Marginals, rate: float) -> Array:
    """The constant features, and how far each may move. SPE alone would miss that among many features.

    Each has about a 1 in `n_rows` chance of moving in a normal row, so if they are many, none is watched.
    """
    places = np.flatnonzero(~marginals.varies)
    watched = 0 < len(places) <= max(1, rate * marginals.n_rows)
    return np.array([places, _units(marginals)[places]]) if watched else ABSENT


def _units(marginals: Marginals) -> Array:
    deviation, varies = np.sqrt(marginals.variance), marginals.varies
    usual = np.median(deviation[varies]) if varies.any() else 1.0
    return np.where(varies, deviation, _CONSTANT_DEVIATION * np.where(marginals.mean, abs(marginals.mean), usual))


def whitener(correlation: Array) -> Array:
    """The symmetric matrix that gives every direction unit variance, and so leaves each feature most like itself."""
    variances, directions = np.linalg.eigh(correlation)
    # Covariances of different rows, as with gaps, can give negative variances. None so small can then be believed.
    return np.asarray(directions / np.sqrt(np.maximum(variances, -min(variances[0], 0)) + _RIDGE) @ directions.T)


def quick_whitener(correlation: Array) -> Array:
    """It gives the same distances, but not by feature."""
    try:
        return np.asarray(np.linalg.inv(np.linalg.cholesky(correlation + _RIDGE * np.eye(len(correlation)))).T)
    except np.linalg.LinAlgError:
        return whitener(correlation)
