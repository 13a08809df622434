"""Rows to moments: the step in which nearly all the time goes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from hybridpca.core.devices import array_module, beside, moved_to, to_host
from hybridpca.core.moments import Moments, merge_onto, split_sum
from hybridpca.core.rows import Array, dense, require_finite, scratch_like, slabs, working_dtype
from hybridpca.core.tiling import Tile
from hybridpca.core.triangle import Layout
from hybridpca.errors import InputError

TOO_LARGE = "Some values are so large that their squares overflow. Rescale or drop them."

_CACHED_VALUES = 1 << 19
_MOST_SLAB_ROWS = 8192
_RUN_ROWS = 16
# Long float32 sums of a few repeating values, such as flags, round the same way each time and drift past 1e-6.
# That averages out over many columns. So narrow rows, and columns that dominate the variance, get float64.
_NARROW = 16
# Squares this small are near the end of float32's range, where they lose digits.
_SMALLEST_SQUARE = 1e-30


def slab_rows(width: int) -> int:
    """Rows for one product: few enough to stay in cache, or enough to outweigh adding a d x d result."""
    return min(_MOST_SLAB_ROWS, max(_CACHED_VALUES // width, 4 * width))


def product_dtype(dtype: Any, precision: str) -> np.dtype[Any]:
    return np.dtype(np.float32) if precision == "float32" else working_dtype(dtype)


def summarise(rows: Any, tile: Tile | None = None, precision: str = "auto", first_row: int = 0) -> Moments:
    """The moments of `rows` (at least one row, features), or one tile of them.

    float32 rows, and any rows under `precision="float32"`, are multiplied in float32. Sums are float64.
    `first_row` numbers the rows in error messages.
    """
    tile = tile or Tile(slice(0, rows.shape[1]), slice(0, rows.shape[1]))
    wanted = product_dtype(rows.dtype, precision)
    first_choice = np.dtype(np.float64) if rows.shape[1] <= _NARROW else wanted
    epsilon = float(np.finfo(wanted).eps)
    with np.errstate(all="ignore"):
        moments = _summarise_in(first_choice, rows, tile, epsilon)
        if moments is None:
            for slab in slabs(rows.shape[0], slab_rows(rows.shape[1])):
                require_finite(dense(rows[slab]), first_row + slab.start)
            moments = _summarise_in(np.dtype(np.float64), rows, tile, epsilon)
    if moments is None:
        raise InputError(TOO_LARGE)
    return moments


def accumulate(earlier: Moments | None, rows: Any, tile: Tile | None, precision: str) -> Moments:
    return merge_onto(earlier, summarise(rows, tile, precision))


def _summarise_in(dtype: np.dtype[Any], rows: Any, tile: Tile, epsilon: float) -> Moments | None:
    """None if `dtype` cannot hold the products."""
    symmetric, xp = tile.symmetric, array_module(tile.device)
    layout = Layout(*tile.shape, symmetric, tile.device)
    count = rows.shape[0]
    origin = near_mean(rows, tile.columns_of)
    size = min(count, slab_rows(len(origin)))
    scratch = scratch_like(rows, (size, len(origin)), dtype) if xp is np else xp.empty((size, len(origin)), dtype)
    product, centre = xp.empty((layout.height, layout.width), dtype), beside(scratch, origin)
    scatter, sums = layout.zeros(), np.zeros(len(origin))
    blocks = (tile.columns_of(rows[slab]) for slab in slabs(count, size))
    for block in moved_to(tile.device, blocks, scratch.size, origin.dtype):
        centred = xp.subtract(block, centre, out=scratch[: len(block)], casting="same_kind")
        sums += to_host(_column_sums(centred))
        # NumPy hands a matrix times its own transpose to BLAS syrk and, unlike SciPy, frees the GIL.
        xp.matmul(centred[:, : layout.height].T, centred[:, -layout.width :], out=product)
        squares = to_host(product.diagonal() if symmetric else xp.einsum("ij,ij->j", centred, centred))
        if loses_range(squares, centred):
            return None
        if symmetric and dtype == np.float32:
            _redo_dominant(centred, squares, product)
        layout.add(scatter, product)
    shift = sums / count
    layout.add_outer(scatter, shift[None], np.array([-count]))
    mean, tail = split_sum(origin.astype(np.float64), shift)
    return Moments(count, mean, tail, scatter, layout, epsilon)


def near_mean(rows: Any, columns_of: Callable[[Any], Array] = dense) -> Array:
    """A point to centre on: close to the mean, and exactly the value of a constant column."""
    # With twice the root of the rows in the sample, one spike in it moves the point by under half a deviation.
    sample = rows[:: math.isqrt(rows.shape[0]) // 2 | 1]
    dtype = working_dtype(rows.dtype)
    first = columns_of(sample[:1]).astype(dtype)[0]
    total = sum(
        (columns_of(sample[slab]) - first).sum(axis=0, dtype=np.float64)
        for slab in slabs(sample.shape[0], max(1, _CACHED_VALUES // len(first)))
    )
    return np.asarray(first + total / sample.shape[0], dtype)


def _column_sums(rows: Array) -> Array:
    """In float64, but for short runs that BLAS adds first: converting every value would take three times as long."""
    if not rows.flags.c_contiguous:
        # Along a contiguous column NumPy adds pairwise, which is as good.
        return np.asarray(rows.sum(axis=0), np.float64)
    whole, width = len(rows) // _RUN_ROWS * _RUN_ROWS, rows.shape[1]
    runs = beside(rows, np.ones(_RUN_ROWS, rows.dtype)) @ rows[:whole].reshape(_RUN_ROWS, whole // _RUN_ROWS * width)
    sums: Array = runs.reshape(whole // _RUN_ROWS, width).sum(axis=0, dtype=np.float64)
    sums += rows[whole:].sum(axis=0, dtype=np.float64)
    return sums


def _redo_dominant(centred: Array, squares: Array, product: Array) -> None:
    dominant = np.flatnonzero(squares > (squares / _NARROW).sum())
    if len(dominant):
        dominant = beside(product, dominant)
        columns = centred[:, dominant].astype(np.float64)
        product[dominant[:, None], dominant] = (columns.T @ columns).astype(product.dtype)


def loses_range(squares: Array, centred: Array) -> bool:
    """Whether the sums of `squares` of the columns of `centred` have overflowed, or underflowed in float32."""
    if not np.isfinite(squares).all():
        return True
    faint = squares < _SMALLEST_SQUARE
    return bool(centred.dtype == np.float32 and faint.any() and centred[:, beside(centred, faint)].any())
