"""The one statistic that PCA needs, and how two of them merge."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hybridpca.core.rows import Array
from hybridpca.core.triangle import Layout


class Marginals(NamedTuple):
    """What the moments say of each feature by itself. Arrays are (features,)."""

    n_rows: int
    mean: Array
    variance: Array
    epsilon: float


@dataclass(frozen=True, eq=False)
class Moments:
    """Count, mean and centred scatter matrix, or one tile of them. Never changed once made.

    For a tile off the diagonal, `mean` covers the features down the tile and then those across it.
    """

    count: int
    mean: Array
    # What rounding took from `mean`. Merging subtracts means, so large ones need the extra digits.
    mean_tail: Array
    scatter: Array
    layout: Layout
    # Machine epsilon of the coarsest type that rows were multiplied in.
    epsilon: float

    @property
    def degrees(self) -> int:
        return max(self.count - 1, 1)

    def __sizeof__(self) -> int:
        # Dask plans transfers and spilling by this.
        return self.scatter.nbytes + 2 * self.mean.nbytes

    def covariance(self) -> Array:
        return self.layout.unpack(self.scatter, 1 / self.degrees)

    def marginals(self) -> Marginals:
        variance = np.maximum(self.layout.diagonal(self.scatter), 0) / self.degrees
        return Marginals(self.count, self.mean, variance, self.epsilon)


def split_sum(large: Array, small: Array) -> tuple[Array, Array]:
    """The rounded sum, and what the rounding lost."""
    total = large + small
    return total, small - (total - large)


def merge(*parts: Moments) -> Moments:
    """The moments of all the parts' rows together."""
    if len(parts) == 1:
        return parts[0]
    count = sum(part.count for part in parts)
    scatter = parts[0].scatter + parts[1].scatter
    for part in parts[2:]:
        scatter += part.scatter
    return _pool(parts, np.array([part.count / count for part in parts]), scatter, count, spread=count)


def blend(old: Moments, new: Moments, decay: float) -> Moments:
    """`decay` of the old covariance and the rest of the new, with the term for the shift of the mean."""
    scatter = old.scatter * (decay * new.degrees / old.degrees)
    scatter += (1 - decay) * new.scatter
    return _pool([old, new], np.array([decay, 1 - decay]), scatter, new.count, spread=new.degrees)


def _pool(parts: Sequence[Moments], shares: Array, scatter: Array, count: int, spread: float) -> Moments:
    """Add to `scatter` the spread of the parts' means about their weighted mean."""
    first = parts[0]
    offsets = np.array([(part.mean - first.mean) + part.mean_tail for part in parts])
    shift = shares @ offsets
    first.layout.add_outer(scatter, offsets - shift, spread * shares)
    epsilon = max(part.epsilon for part in parts)
    return Moments(count, *split_sum(first.mean, shift), scatter, first.layout, epsilon)
