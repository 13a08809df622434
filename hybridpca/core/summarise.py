"""Rows to moments: the step in which nearly all the time goes."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from hybridpca.core.devices import array_module, beside, gram, moved_to, prefers_float64, to_host
from hybridpca.core.gaps import add_moved, gaps_of
from hybridpca.core.moments import Moments, merge_onto, split_sum
from hybridpca.core.rows import Array, block_rows, dense, has_gaps, scratch_like, slabs, working_dtype
from hybridpca.core.sparse import shifted, stays_sparse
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


def summarise(
    rows: Any, tile: Tile | None = None, precision: str = "auto", first_row: int = 0, weights: Array | None = None
) -> Moments:
    """The moments of `rows` (at least one row, features), or one tile of them.

    float32 rows, and any rows under `precision="float32"`, are multiplied in float32. Sums are float64.
    `first_row` numbers the rows in error messages. `weights` are above 0, and count each row that many times.
    """
    tile = tile or Tile(slice(0, rows.shape[1]), slice(0, rows.shape[1]))
    wanted = product_dtype(rows.dtype, precision)
    # The origin ignores the weights, and so may be far from the mean.
    doubled = rows.shape[1] <= _NARROW or weights is not None or prefers_float64(tile.device)
    first_choice = np.dtype(np.float64) if doubled else wanted
    epsilon = float(np.finfo(wanted).eps)
    if weights is None and stays_sparse(rows):
        return _of_sparse(rows, tile, epsilon)
    with np.errstate(all="ignore"):
        moments = _summarise_in(first_choice, rows, tile, epsilon, weights)
        if moments is None:
            spans = list(slabs(rows.shape[0], block_rows(rows.shape[1], working_dtype(rows.dtype))))
            if sum(has_gaps(dense(rows[span]), first_row + span.start) for span in spans):
                parts = (_with_gaps(dense(rows[s]), tile, precision, part_of(weights, s)) for s in spans)
                return reduce(merge_onto, parts)
            moments = _summarise_in(np.dtype(np.float64), rows, tile, epsilon, weights)
    if moments is None:
        raise InputError(TOO_LARGE)
    return moments


def accumulate(earlier: Moments | None, rows: Any, tile: Tile | None, precision: str) -> Moments:
    return merge_onto(earlier, summarise(rows, tile, precision))


def part_of(weights: Array | None, chosen: slice | Array) -> Array | None:
    return None if weights is None else weights[chosen]


def _summarise_in(dtype: np.dtype[Any], rows: Any, tile: Tile, epsilon: float, weights: Array | None) -> Moments | None:
    """None if `dtype` cannot hold the products, or the rows have gaps."""
    symmetric, xp = tile.symmetric, array_module(tile.device)
    layout = Layout(*tile.shape, symmetric, tile.device)
    count = rows.shape[0]
    origin = near_mean(rows, tile.columns_of)
    if not np.isfinite(origin).all():
        return None
    size = min(count, slab_rows(len(origin)))
    scratch = scratch_like(rows, (size, len(origin)), dtype) if xp is np else xp.empty((size, len(origin)), dtype)
    product, centre = xp.empty((layout.height, layout.width), dtype), beside(scratch, origin)
    scatter, sums, spans = layout.zeros(), np.zeros(len(origin)), list(slabs(count, size))
    blocks = (tile.columns_of(rows[span]) for span in spans)
    for block, span in zip(moved_to(tile.device, blocks, origin.dtype), spans, strict=True):
        centred = xp.subtract(block, centre, out=scratch[: len(block)], casting="same_kind")
        if weights is None:
            sums += to_host(_column_sums(centred))
        else:
            sums += to_host(beside(centred, weights[span]) @ centred)
            centred *= beside(centred, np.sqrt(weights[span, None]))
        if symmetric:
            gram(centred, product)
        else:
            xp.matmul(centred[:, : layout.height].T, centred[:, -layout.width :], out=product)
        squares = to_host(product.diagonal() if symmetric else xp.einsum("ij,ij->j", centred, centred))
        if loses_range(squares, centred):
            return None
        if symmetric and dtype == np.float32:
            _redo_dominant(centred, squares, product)
        layout.add(scatter, product)
    return _about_mean(count if weights is None else float(weights.sum()), origin, sums, scatter, layout, epsilon)


def _about_mean(count: float, origin: Array, sums: Array, scatter: Array, layout: Layout, epsilon: float) -> Moments:
    """From the sums and products of the rows less `origin`."""
    shift = sums / count
    layout.add_outer(scatter, shift[None], np.array([-count]))
    mean, tail = split_sum(origin.astype(np.float64), shift)
    return Moments(count, mean, tail, scatter, layout, epsilon)


def _of_sparse(rows: Any, tile: Tile, epsilon: float) -> Moments:
    values, origin = shifted(rows, lambda full: near_mean(rows[:, full]))
    layout = Layout(*tile.shape, tile.symmetric, tile.device)
    scatter = layout.zeros()
    layout.add(scatter, beside(scatter, (values[:, tile.down].T @ values[:, tile.across]).toarray()))
    origin, sums = map(tile.columns_of, (origin, values.sum(axis=0)))
    return _about_mean(rows.shape[0], origin, sums, scatter, layout, epsilon)


def _with_gaps(rows: Array, tile: Tile, precision: str, weights: Array | None) -> Moments:
    """Rows that are filled with their means give the scatter, but for what the rounding of those means adds."""
    values = tile.columns_of(rows)
    missing = ~np.isfinite(values)
    if not len(incomplete := np.flatnonzero(missing.any(axis=1))):
        return summarise(values, tile.rebased(), precision, 0, weights)
    filled, origin = _filled_with_means(values, missing)
    moments = summarise(filled, tile.rebased(), precision, 0, weights)
    layout, count, drift = moments.layout, moments.count, (moments.mean - origin) + moments.mean_tail
    layout.add_outer(moments.scatter, drift[None], np.array([count]))
    centred, lacking = filled[incomplete], missing[incomplete]
    present = (count - lacking.sum(axis=0) if weights is None else weights @ ~missing).astype(float)
    shift = drift * count / np.where(present > 0, present, np.inf)
    centred -= origin
    centred -= shift.astype(centred.dtype)
    centred *= ~lacking
    empty_rows = sum(not np.isfinite(rows[row]).any() for row in incomplete[lacking.all(axis=1)])
    if weights is not None:
        centred, lacking = (part * np.sqrt(weights[incomplete, None]) for part in (centred, lacking))
    gaps = gaps_of(layout, centred, lacking, present, count, empty_rows)
    if not np.isfinite(gaps.down.sum() + gaps.across.sum()):
        return _with_gaps(rows.astype(np.float64), tile, precision, weights)
    add_moved(layout, moments.scatter, None, gaps, shift, -1)
    mean, tail = split_sum(origin.astype(np.float64), shift)
    return replace(moments, mean=mean, mean_tail=tail, gaps=gaps)


def _filled_with_means(values: Array, missing: Array) -> tuple[Array, Array]:
    """A copy, and those means. That of a constant column is exactly its value."""
    first = np.nan_to_num(values[missing.argmin(axis=0), np.arange(values.shape[1])], posinf=0, neginf=0)
    filled = np.where(missing, first, values).astype(working_dtype(values.dtype), copy=False)
    present = np.maximum(len(values) - np.count_nonzero(missing, axis=0), 1)
    means = first + (filled.mean(axis=0, dtype=np.float64) - first) * len(values) / present
    means = np.where((filled != first).any(axis=0), means, first).astype(filled.dtype)
    np.copyto(filled, means, where=missing)
    return filled, means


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
