"""Control limits for T2 and SPE, as derived for Gaussian rows."""

import sys

from scipy.special import chdtri, fdtri

from hybridpca.core.model import Limits
from hybridpca.core.rows import Array

# Half for each statistic.
FALSE_ALARM_RATE = 0.01


def gaussian_limits(
    variances: Array, n_rows: int, width: int, total: float, total_squared: float, rounding: float
) -> Limits:
    """Hotelling's F limit for T2 and Box's scaled chi-squared limit for SPE.

    `total` and `total_squared` sum all the eigenvalues and their squares. An SPE up to `rounding` is noise.
    """
    kept = variances[variances > 0]
    rank, tail = len(kept), FALSE_ALARM_RATE / 2
    t2 = sys.float_info.max
    if 0 < rank < n_rows:
        factor = rank * (n_rows**2 - 1) / (n_rows * (n_rows - rank))
        t2 = factor * fdtri(rank, n_rows - rank, 1 - tail)
    spe, left = 0.0, total - kept.sum()
    if 0 < rank < width and left > 0:
        # The subtraction cancels when one component dominates, so hold it within what is possible.
        typical = (total_squared - kept @ kept) / left
        typical = max(min(typical, kept[-1], left), left / (width - rank))
        spe = typical * chdtri(left / typical, tail)
    return Limits(t2=float(t2), spe=float(max(spe, rounding)))
