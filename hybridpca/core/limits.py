"""Control limits from a model's eigenvalues alone."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri, fdtri, ndtri

from hybridpca.core.distance import units
from hybridpca.core.model import ABSENT, NO_LIMIT, Limits
from hybridpca.core.moments import Marginals
from hybridpca.core.rows import Array


class Residual(NamedTuple):
    """The variance outside the components, and the mean of its eigenvalues weighted by themselves."""

    variance: float
    typical: float

    @classmethod
    def beyond(cls, variances: Array, width: int, total: float, squared_shares: float) -> Residual:
        """`squared_shares` sums the squares of all the eigenvalues, each as a share of `total`."""
        shares = variances[variances > 0] / (total or 1)
        left = 1 - shares.sum()
        if not 0 < len(shares) < width or left <= 0:
            return cls(0.0, 0.0)
        # The subtraction cancels when one component dominates, so hold it within what is possible.
        typical = float(squared_shares - shares @ shares) / left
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


def constants(marginals: Marginals, rate: float) -> Array:
    """The constant features, and how far each may move. SPE alone would miss that among many features.

    Each has about a 1 in `n_rows` chance of moving in a normal row, so if they are many, none is watched.
    """
    places = np.flatnonzero(~marginals.varies & (2 * marginals.present >= marginals.n_rows))
    watched = 0 < len(places) <= max(1, rate * marginals.n_rows)
    return np.array([places, units(marginals)[places]]) if watched else ABSENT
