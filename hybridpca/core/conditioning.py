"""The condition number of a whole covariance, over the directions that have variance."""

from typing import NamedTuple

import numpy as np

from hybridpca.core.rows import Array

# All the eigenvalues of a matrix up to this width cost little beside the rest of a solve.
CHEAP_WIDTH = 256
# About, for each cube of the width.
_SECONDS = 7e-11


class Conditioning(NamedTuple):
    condition: float | None = None
    rank: int | None = None


def seconds_for(width: int) -> float:
    return _SECONDS * width**3


def conditioning(matrix: Array, epsilon: float, noise: float) -> Conditioning:
    """Eigenvalues within what rounding the products to `epsilon` can make, or below `noise`, count as none."""
    values = np.linalg.eigvalsh(matrix)
    rounding = 4 * max(epsilon, len(matrix) * np.finfo(float).eps) * values[-1]
    # With gaps, some can be negative, and none so small can then be believed.
    real = values[values > max(rounding, noise, -values[0])]
    return Conditioning(float(real[-1] / real[0]), len(real)) if len(real) else Conditioning(None, 0)
