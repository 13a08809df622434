"""Fewer rows with the same scatter on average: centred rows, added together with random signs.

Two rows that are added together collide. Collisions are the only source of error, so they are counted.
"""

import heapq
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hybridpca.core.factor import Factor, Piece, centre, even_piece, join, narrowed
from hybridpca.core.moments import split_sum
from hybridpca.core.rows import Array, block_rows, dense, require_finite, slabs, working_dtype
from hybridpca.core.summarise import TOO_LARGE, loses_range, near_mean, product_dtype
from hybridpca.errors import InputError

Seed = Sequence[int]

# A burst of up to this many rows in one block never collides with itself there.
_LEAST_FOLDED_ROWS = 32
# A sketch may outgrow its budget by this much before it is thinned.
_SLACK = 1.5


def fold(rows: Any, every: float, precision: str, seed: Seed, first_row: int = 0) -> Factor:
    """The factor of `rows` (at least one row, features), with about one row for `every` of them.

    The mean and the variances are exact. With `every` up to 1, so is everything else.
    """
    count, width = rows.shape
    if every <= 1:
        return centre(rows, precision, first_row)
    spans = list(slabs(count, block_rows(width, working_dtype(rows.dtype))))
    return join(
        *(
            _fold_block(dense(rows[span]), every, precision, (*seed, index), first_row + span.start)
            for index, span in enumerate(spans)
        )
    )


def absorb(earlier: Factor | None, part: Factor, budget: int | None, seed: Seed) -> Factor:
    """Both factors together, thinned if they have far more rows than `budget`."""
    whole = part if earlier is None else join(earlier, part)
    return thin(whole, budget, seed) if budget and whole.n_rows > _SLACK * budget else whole


def thin(factor: Factor, budget: int | None, seed: Seed) -> Factor:
    """At most `budget` rows. Those that stand for the least are folded in pairs."""
    excess = factor.n_rows - budget if budget else 0
    if excess <= 0:
        return factor
    rng, totals = np.random.default_rng(seed), np.array([factor.count, factor.squares.sum() or 1])
    pieces, collisions = list(factor.pieces), factor.collisions.copy()

    def entry(index: int) -> tuple[float, int]:
        weights = pieces[index].weights
        return (float((weights.mean(axis=1) / totals).max()) if weights.shape[1] > 1 else np.inf), index

    lightest = sorted(map(entry, range(len(pieces))))
    while excess > 0 and lightest[0][0] < np.inf:
        index = lightest[0][1]
        rows, weights = pieces[index]
        pairs = min(excess, len(rows) // 2)
        # The last rows go onto the first, turned by a random offset so that periodic rows do not meet.
        moved = len(rows) - pairs + np.roll(np.arange(pairs), rng.integers(pairs))
        folded, summed = np.empty_like(rows[:-pairs]), weights[:, :-pairs].copy()
        np.take(rows, moved, axis=0, out=folded[:pairs], mode="clip")
        folded[:pairs] *= _signs(rng, (pairs, 1), rows.dtype)
        folded[:pairs] += rows[:pairs]
        folded[pairs:] = rows[pairs:-pairs]
        collisions += 2 * (summed[:, :pairs] * weights[:, moved]).sum(axis=1)
        summed[:, :pairs] += weights[:, moved]
        pieces[index], excess = Piece(folded, summed), excess - pairs
        heapq.heapreplace(lightest, entry(index))
    return replace(factor, pieces=tuple(pieces), collisions=collisions)


def _signs(rng: np.random.Generator, shape: tuple[int, int], dtype: np.dtype[Any]) -> Array:
    return (2 * rng.integers(2, size=shape, dtype=np.int8) - 1).astype(dtype)


def _members(count: int, buckets: int, rng: np.random.Generator) -> Array:
    """The rows of each bucket, or -1. Each run of `buckets` rows is dealt out once, from a random start.

    So neighbouring rows, which are often alike, do not meet, and nor do rows that are one period apart.
    """
    runs = 4 * -(-count // (4 * buckets))
    members = np.arange(buckets)[:, None] + rng.integers(buckets, size=runs)
    members[members >= buckets] -= buckets
    members += buckets * np.arange(runs)
    members[members >= count] = -1
    return members


def _fold_block(rows: Array, every: float, precision: str, seed: Seed, first_row: int) -> Factor:
    from hybridpca.core.kernels import fold_rows

    count, width = rows.shape
    buckets = max(round(count / every), _LEAST_FOLDED_ROWS)
    if buckets >= count:
        return centre(rows, precision, first_row)
    rng, stored = np.random.default_rng(seed), product_dtype(rows.dtype, precision)
    members = _members(count, buckets, rng)
    signs = _signs(rng, members.shape, np.dtype(np.int8)) * (members >= 0)
    for dtype in (working_dtype(rows.dtype), np.dtype(np.float64)):
        values = _read_only(np.ascontiguousarray(rows, dtype))
        with np.errstate(all="ignore"):
            origin = _read_only(near_mean(values, slice(None)))
        folded, sums, squares = np.zeros((buckets, width), dtype), np.zeros(width), np.zeros(width)
        fold_rows(values, origin, members, signs.astype(dtype), folded, sums, squares)
        if not loses_range(squares, folded):
            break
        require_finite(rows, first_row)
    else:
        raise InputError(TOO_LARGE)
    shift = sums / count
    folded -= np.dot(signs.sum(axis=1, keepdims=True).astype(dtype), shift[None].astype(dtype))
    squares = np.maximum(squares - sums * shift, 0)
    counts = np.count_nonzero(members >= 0, axis=1).astype(float)
    piece = even_piece(narrowed(folded, squares, stored), counts, squares.sum())
    collisions = (piece.weights**2 * (1 - 1 / np.maximum(counts, 1))).sum(axis=1)
    mean, tail = split_sum(origin.astype(np.float64), shift)
    return Factor(count, mean, tail, squares, (piece,), float(np.finfo(stored).eps), collisions)


def _read_only(array: Array) -> Array:
    # Numba would compile the kernel again for each mix of writable and read-only arrays.
    view = array.view()
    view.flags.writeable = False
    return view
