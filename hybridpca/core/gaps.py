"""What moments need beside the scatter when values are missing, so that they still merge exactly.

Each covariance is then that of the rows which have both features.
"""

from typing import NamedTuple

import numpy as np

from hybridpca.core.devices import beside, to_host
from hybridpca.core.rows import Array
from hybridpca.core.triangle import Layout

# With fewer values than this a feature has no variance, and a pair no covariance.
FEWEST_VALUES = 2


class Gaps(NamedTuple):
    """For one tile. The matrices are packed as its scatter is, and are always on the host."""

    present: Array  # (features,) counts
    # Over the rows that have both features: their number, and the sums of the centred values down and across.
    pairs: Array
    down: Array
    across: Array
    empty_rows: int


def no_gaps(layout: Layout, features: int, count: float = 0) -> Gaps:
    pairs, down, across = np.zeros((3, layout.size))
    return Gaps(np.full(features, float(count)), pairs + count, down, across, 0)


def gaps_of(layout: Layout, centred: Array, missing: Array, present: Array, count: float, empty_rows: int) -> Gaps:
    """From those of `count` rows that have gaps. They are centred on the means of all, and 0 where `missing`.

    Both arrays carry the root of each row's weight.
    """
    lacking, some = count - present, np.asarray(missing.any(axis=0))
    gaps = no_gaps(layout, len(lacking), count)._replace(present=present, empty_rows=empty_rows)
    first, second = slice(layout.height), slice(-layout.width, None)
    # Only columns with gaps are multiplied.
    some_first, some_second = np.flatnonzero(some[first]), np.flatnonzero(some[second])
    flags_first = missing[:, first].take(some_first, axis=1).astype(centred.dtype)
    flags_second = flags_first if layout.symmetric else missing[:, second].take(some_second, 1).astype(centred.dtype)
    # A feature's centred values add up to 0, so those beside a gap give those beside a value.
    down, pairs = np.zeros((2, layout.height, layout.width), centred.dtype)
    down[:, some_second] = -(centred[:, first].T @ flags_second)
    across = down.T if layout.symmetric else np.zeros_like(down)
    if not layout.symmetric:
        across[some_first] = -(flags_first.T @ centred[:, second])
    pairs[np.ix_(some_first, some_second)] = flags_first.T @ flags_second
    pairs -= lacking[first, None] + lacking[second]
    for packed, matrix in ((gaps.pairs, pairs), (gaps.down, down), (gaps.across, across)):
        layout.add(packed, matrix)
    return gaps


def add_moved(
    layout: Layout, scatter: Array, total: Gaps | None, part: Gaps | float, offsets: Array, weight: float
) -> None:
    """Add `weight` times what a part's values gain when `offsets` are added to them. A number is a complete part."""
    for rows, columns, stored in layout.places():
        first, second = offsets[: layout.height][rows, None], offsets[-layout.width :][columns]
        pairs, down, across = _bands_of(part, stored, columns) if isinstance(part, Gaps) else (part, 0.0, 0.0)
        moved_down, moved_across = down + first * pairs, across + second * pairs
        gain = moved_down * second + first * across
        scatter[stored] += beside(scatter, weight * gain.ravel())
        if total is not None:
            for band, values in zip(_bands_of(total, stored, columns), (pairs, moved_down, moved_across), strict=True):
                band += weight * values


def completed(layout: Layout, scatter: Array, gaps: Gaps, degrees: float, down: Array, across: Array) -> Array:
    """The packed scatter of complete rows with the same covariances.

    None may pass the product of the deviations `down` and `across`, as one from a few odd rows would.
    """
    whole = np.array(to_host(scatter))
    for rows, columns, stored in layout.places():
        (pairs, first, second), band = _bands_of(gaps, stored, columns), whole[stored].reshape(-1, columns.stop)
        counts, most = np.maximum(pairs, FEWEST_VALUES), down[rows, None] * across[columns]
        covariance = np.clip((band - first / counts * second) / (counts - 1), -most, most)
        band[:] = np.where(pairs >= FEWEST_VALUES, covariance * degrees, 0)
    return beside(scatter, whole)


def _bands_of(gaps: Gaps, stored: slice, columns: slice) -> tuple[Array, ...]:
    return tuple(packed[stored].reshape(-1, columns.stop) for packed in (gaps.pairs, gaps.down, gaps.across))
