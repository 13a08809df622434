"""Control limits for T2 and SPE, as derived for Gaussian rows."""

import sys
from typing import NamedTuple

from scipy.special import chdtri, fdtri

from hybridpca.core.model import Limits
from hybridpca.core.rows import Array

# Half for each statistic.
FALSE_ALARM_RATE = 0.01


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


def gaussian_limits(variances: Array, n_rows: int, residual: Residual, rounding: float) -> Limits:
    """Hotelling's F limit for T2 and Box's scaled chi-squared limit for SPE. An SPE up to `rounding` is noise."""
    rank, tail = int((variances > 0).sum()), FALSE_ALARM_RATE / 2
    t2 = sys.float_info.max
    if 0 < rank < n_rows:
        factor = rank * (n_rows**2 - 1) / (n_rows * (n_rows - rank))
        t2 = factor * fdtri(rank, n_rows - rank, 1 - tail)
    spe = residual.typical * chdtri(residual.variance / residual.typical, tail) if residual.typical else 0.0
    return Limits(t2=float(t2), spe=float(max(spe, rounding)))
