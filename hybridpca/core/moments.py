"""The one statistic that PCA needs, and how two of them merge."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hybridpca.core.gaps import FEWEST_VALUES, Gaps, add_moved, completed, no_gaps
from hybridpca.core.rows import Array
from hybridpca.core.triangle import Layout


def _degrees(count: float) -> float:
    return max(count - 1, 1)


class Marginals(NamedTuple):
    """What the moments say of each feature by itself. Arrays are (features,)."""

    n_rows: float  # whole, unless rows have weights
    mean: Array
    variance: Array
    # The covariance's own diagonal. It differs from `variance` only in a sketch.
    diagonal: Array
    collisions: Array
    epsilon: float
    # How many rows have the feature, and how many have none.
    present: Array
    empty_rows: int = 0

    @property
    def degrees(self) -> float:
        return _degrees(self.n_rows)

    @property
    def complete(self) -> Array:
        """Which features have no gaps."""
        return self.present >= self.n_rows * (1 - 1e-12)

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
    count: float, mean: Array, diagonal: Array, diagonal_error: Array | float, collisions: Array, epsilon: float
) -> Marginals:
    variance, held = (np.maximum(squares, 0) / _degrees(count) for squares in (diagonal + diagonal_error, diagonal))
    return Marginals(count, mean, variance, held, collisions, epsilon, np.full(len(mean), count))


def joined_marginals(*parts: Marginals) -> Marginals:
    """Those of all the features, from those of the tiles on the diagonal."""
    names = "mean", "variance", "diagonal", "present"
    columns: dict[str, Any] = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
    return parts[0]._replace(epsilon=max(part.epsilon for part in parts), **columns)


@dataclass(frozen=True, eq=False)
class Moments:
    """Count, mean and centred scatter matrix, or one tile of them. Never changed once made.

    For a tile off the diagonal, `mean` covers the features down the tile and then those across it.
    """

    count: float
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
    # With gaps, the mean is of the values present, and each product in the scatter of the rows that have both.
    gaps: Gaps | None = None

    @property
    def degrees(self) -> float:
        return _degrees(self.count)

    def __sizeof__(self) -> int:
        # Dask plans transfers and spilling by this.
        return self.scatter.nbytes * (4 if self.gaps else 1) + 2 * self.mean.nbytes

    def matrix(self, *sides: Marginals) -> Array:
        """The scatter as an ordinary matrix, which must not be changed.

        A tile off the diagonal needs the `sides`: the marginals of the features down it and across it.
        """
        if self.gaps is None:
            return self.layout.unpack(self.scatter)
        deviations = [np.sqrt(side.variance) for side in sides or [self.marginals()] * 2]
        return self.layout.unpack(completed(self.layout, self.scatter, self.gaps, self.degrees, *deviations))

    def marginals(self) -> Marginals:
        diagonal = self.layout.diagonal(self.scatter)
        own = marginals_of(self.count, self.mean, diagonal, self.diagonal_error, self.collisions, self.epsilon)
        if self.gaps is None:
            return own
        present = self.gaps.present
        growth = (present >= FEWEST_VALUES) * self.degrees / np.maximum(present - 1, 1)
        grown = own._replace(variance=own.variance * growth, diagonal=own.diagonal * growth)
        return grown._replace(present=np.minimum(present, self.count), empty_rows=self.gaps.empty_rows)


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
    parts: Sequence[Moments], shares: Array, weights: Sequence[float], scatter: Array, count: float, spread: float
) -> Moments:
    """Add the spread of the parts' means, mixed by `shares`, to their scatters, summed with `weights`."""
    first = parts[0]
    if any(part.gaps for part in parts):
        origin, shift, gaps = _pool_gaps(parts, np.array(weights), scatter)
    else:
        offsets = np.array([(part.mean - first.mean) + part.mean_tail for part in parts])
        origin, shift, gaps = first.mean, shares @ offsets, None
        first.layout.add_outer(scatter, offsets - shift, spread * shares)
    epsilon = max(part.epsilon for part in parts)
    collisions = np.square(weights) @ np.array([part.collisions for part in parts])
    error = sum(weight * part.diagonal_error for weight, part in zip(weights, parts, strict=True))
    return Moments(count, *split_sum(origin, shift), scatter, first.layout, epsilon, collisions, error, gaps)


def _pool_gaps(parts: Sequence[Moments], weights: Array, scatter: Array) -> tuple[Array, Array, Gaps]:
    """The mean, as a point and a small shift from it, and the gaps. Each row of a part has its weight."""
    layout, features = parts[0].layout, np.arange(len(parts[0].mean))
    present = weights[:, None] * [p.gaps.present if p.gaps else np.full(len(features), p.count) for p in parts]
    means, tails = np.array([(part.mean, part.mean_tail) for part in parts]).swapaxes(0, 1)
    origin = means[present.argmax(axis=0), features]
    offsets = np.where(present > 0, (means - origin) + tails, 0)
    totals = present.sum(axis=0)
    shift = (present * offsets).sum(axis=0) / np.where(totals > 0, totals, 1)
    empty_rows = round(float(weights @ [part.gaps.empty_rows if part.gaps else 0 for part in parts]))
    gaps = no_gaps(layout, len(features))._replace(present=totals, empty_rows=empty_rows)
    for part, weight, offset in zip(parts, weights, offsets, strict=True):
        add_moved(layout, scatter, gaps, part.gaps or part.count, offset - shift, weight)
    return origin, shift, gaps
