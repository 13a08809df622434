"""Fewer rows with the same scatter on average: centred rows, added together with random signs.

Two rows that are added together collide. Collisions are the only source of error, so they are counted.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hybridpca.core.factor import Factor, centre, even_piece, join, narrowed
from hybridpca.core.moments import split_sum
from hybridpca.core.rows import LARGEST, Array, block_rows, dense, require_complete, slabs, working_dtype
from hybridpca.core.summarise import TOO_LARGE, loses_range, near_mean, product_dtype
from hybridpca.errors import InputError

Seed = Sequence[int]

# A burst of up to this many rows in one block never collides with itself there.
_LEAST_FOLDED_ROWS = 32
# A smaller batch does not repay the fixed cost of being folded as it comes.
_LEAST_BATCH_VALUES = 1 << 19
# Few enough to stay in cache. The loop takes four rows to a bucket at a time.
_OPEN_BUCKETS, _ROWS_A_BUCKET = 64, 4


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


def random_signs(rng: np.random.Generator, shape: tuple[int, int], dtype: np.dtype[Any]) -> Array:
    return np.asarray(np.copysign(1, rng.random(shape, np.float32) - 0.5), dtype)


def _members(count: int, buckets: int, rng: np.random.Generator) -> Array:
    """The rows of each bucket, or -1. Each run of `buckets` rows is dealt out once, from a random start.

    So neighbouring rows, which are often alike, do not meet, and nor do rows that are one period apart.
    """
    runs = 4 * -(-count // (4 * buckets))
    members = (np.arange(buckets)[:, None] + (buckets * rng.random(runs)).astype(np.intp)) % buckets
    members += np.arange(0, buckets * runs, buckets)
    members[members >= count] = -1
    return members


def _fold_block(rows: Array, every: float, precision: str, seed: Seed, first_row: int) -> Factor:
    buckets = max(round(len(rows) / every), _LEAST_FOLDED_ROWS)
    if buckets >= len(rows):
        return centre(rows, precision, first_row)
    fold = OpenFold(buckets, precision, seed)
    fold.add(rows, first_row)
    return fold.close()


class OpenFold:
    """Buckets that batches are folded into as they come, about a point near the mean of the first."""

    def __init__(self, buckets: int, precision: str, seed: Seed) -> None:
        self.count = 0
        self.buckets = buckets
        self._precision = precision
        self._rng = np.random.default_rng(seed)
        self._sizes, self._sign_sums = np.zeros((2, buckets))

    def add(self, rows: Array, first_row: int = 0) -> None:
        """Rows that raise an error leave no trace."""
        from hybridpca.core.kernels import fold_rows

        if not self.count:
            with np.errstate(all="ignore"):
                self._origin = near_mean(rows)
            self._folded = np.zeros((self.buckets, rows.shape[1]), self._origin.dtype)
            self._spare = np.empty_like(self._folded)
            self._totals, self._stored = np.zeros((2, rows.shape[1])), product_dtype(rows.dtype, self._precision)
        members = _members(len(rows), self.buckets, self._rng)
        signs = random_signs(self._rng, members.shape, np.dtype(np.int8)) * (members >= 0)
        for dtype in (np.result_type(working_dtype(rows.dtype), self._folded), np.dtype(np.float64)):
            values, origin = (_read_only(np.ascontiguousarray(given, dtype)) for given in (rows, self._origin))
            before = self._folded.astype(dtype, copy=False)
            folded = self._spare if self._spare.dtype == dtype else np.empty_like(before)
            totals = np.zeros_like(self._totals)
            fold_rows(values, origin, members, signs.astype(dtype), before, folded, totals[0], totals[1])
            if not loses_range(totals[1], folded) and totals[1].max() < LARGEST**2:
                break
            require_complete(rows, first_row)
        else:
            raise InputError(TOO_LARGE)
        self._folded, self._spare, self.count = folded, before, self.count + len(rows)
        self._totals += totals
        self._sizes += np.count_nonzero(signs, axis=1)
        self._sign_sums += signs.sum(axis=1)

    def close(self) -> Factor:
        from hybridpca.core.kernels import subtract_outer

        folded, (sums, squares) = self._folded, self._totals
        shift = sums / self.count
        subtract_outer(folded, self._sign_sums.astype(folded.dtype), shift.astype(folded.dtype))
        squares = np.maximum(squares - sums * shift, 0)
        piece = even_piece(narrowed(folded, squares, self._stored), self._sizes, squares.sum())
        collisions = (piece.weights**2 * (1 - 1 / np.maximum(self._sizes, 1))).sum(axis=1)
        mean, tail = split_sum(self._origin.astype(np.float64), shift)
        return Factor(self.count, mean, tail, squares, (piece,), float(np.finfo(self._stored).eps), collisions)


class BatchFolder:
    """Folds a stream's batches as they come, into buckets that stay open until they have their share of rows."""

    def __init__(self, precision: str, seed: Callable[[], Seed]) -> None:
        self._precision = precision
        self._seed = seed
        self._open: OpenFold | None = None
        self._closed: list[Factor] = []
        self.nbytes = 0

    def add(self, rows: Array, every: float) -> bool:
        """Whether the batch was taken. One with gaps raises `Incomplete`."""
        count = len(rows)
        if every < _ROWS_A_BUCKET or count < _ROWS_A_BUCKET * _LEAST_FOLDED_ROWS or rows.size < _LEAST_BATCH_VALUES:
            return False
        if self._open is not None and self._open.count + count / 2 < self._open.buckets * every:
            self._open.add(rows)
            return True
        buckets = max(min(_OPEN_BUCKETS, count // _ROWS_A_BUCKET), round(count / every))
        following = OpenFold(buckets, self._precision, self._seed())
        following.add(rows)
        self._closed += [self._open.close()] if self._open else []
        self._open, self.nbytes = following, self.nbytes + buckets * rows[0].nbytes
        return True

    def take(self) -> Factor:
        assert self._open is not None
        whole = join(*self._closed, self._open.close())
        self._open, self._closed, self.nbytes = None, [], 0
        return whole


def _read_only(array: Array) -> Array:
    # Numba would compile the kernel again for each mix of writable and read-only arrays.
    view = array.view()
    view.flags.writeable = False
    return view
