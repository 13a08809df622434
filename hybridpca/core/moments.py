"""The one statistic that PCA needs, and how two of them merge."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hybridpca.core.rows import Array
from hybridpca.core.triangle import Layout


def _degrees(count: int) -> int:
    return max(count - 1, 1)


class Marginals(NamedTuple):
    """What the moments say of each feature by itself. Arrays are (features,)."""

    n_rows: int
    mean: Array
    variance: Array
    # The covariance's own diagonal. It differs from `variance` only in a sketch.
    diagonal: Array
    collisions: Array
    epsilon: float

    @property
    def degrees(self) -> int:
        return _degrees(self.n_rows)

    @property
    def varies(self) -> Array:
        """False for a feature that only rounding moves."""
        return np.asarray(np.sqrt(self.variance) > 2 * np.finfo(float).eps * np.abs(self.mean))

    @property
    def noise(self) -> float:
        """One over the number of Gaussian rows whose covariance would be as uncertain as this; 0 if it is exact."""
        if not self.collisions.any():
            return 0.0
        totals = np.array([self.n_rows, self.variance.sum() * self.degrees or 1])
        return float((self.collisions / totals / totals).max())


def marginals_of(
    count: int, mean: Array, diagonal: Array, diagonal_error: Array | float, collisions: Array, epsilon: float
) -> Marginals:
    variance, held = (np.maximum(squares, 0) / _degrees(count) for squares in (diagonal + diagonal_error, diagonal))
    return Marginals(count, mean, variance, held, collisions, epsilon)


def joined_marginals(*parts: Marginals) -> Marginals:
    """Those of all the features, from those of the tiles on the diagonal."""
    columns: dict[str, Any] = {
        name: np.concatenate([getattr(part, name) for part in parts]) for name in ("mean", "variance", "diagonal")
    }
    return parts[0]._replace(epsilon=max(part.epsilon for part in parts), **columns)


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
    # For a sketch: the pairs of rows that were added together, as a number and weighted by their squared norms;
    # and what the scatter's diagonal lacks of the exact one.
    collisions: Array = field(default_factory=lambda: np.zeros(2))
    diagonal_error: Array | float = 0.0

    @property
    def degrees(self) -> int:
        return _degrees(self.count)

    def __sizeof__(self) -> int:
        # Dask plans transfers and spilling by this.
        return self.scatter.nbytes + 2 * self.mean.nbytes

    def matrix(self) -> Array:
        """The scatter as an ordinary matrix, which must not be changed."""
        return self.layout.unpack(self.scatter)

    def marginals(self) -> Marginals:
        diagonal = self.layout.diagonal(self.scatter)
        return marginals_of(self.count, self.mean, diagonal, self.diagonal_error, self.collisions, self.epsilon)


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
    shares = np.array([part.count / count for part in parts])
    return _pool(parts, shares, [1.0] * len(parts), scatter, count, spread=count)


def merge_onto(earlier: Moments | None, moments: Moments) -> Moments:
    return moments if earlier is None else merge(earlier, moments)


def blend(old: Moments, new: Moments, decay: float) -> Moments:
    """`decay` of the old covariance and the rest of the new, with the term for the shift of the mean."""
    weights = [decay * new.degrees / old.degrees, 1 - decay]
    scatter = weights[0] * old.scatter
    scatter += weights[1] * new.scatter
    return _pool([old, new], np.array([decay, 1 - decay]), weights, scatter, new.count, spread=new.degrees)


def _pool(
    parts: Sequence[Moments], shares: Array, weights: Sequence[float], scatter: Array, count: int, spread: float
) -> Moments:
    """Add the spread of the parts' means, mixed by `shares`, to their scatters, summed with `weights`."""
    first = parts[0]
    offsets = np.array([(part.mean - first.mean) + part.mean_tail for part in parts])
    shift = shares @ offsets
    first.layout.add_outer(scatter, offsets - shift, spread * shares)
    epsilon = max(part.epsilon for part in parts)
    collisions = np.square(weights) @ np.array([part.collisions for part in parts])
    error = sum(weight * part.diagonal_error for weight, part in zip(weights, parts, strict=True))
    return Moments(count, *split_sum(first.mean, shift), scatter, first.layout, epsilon, collisions, error)
