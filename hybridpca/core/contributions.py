"""Each feature's share of a row's score."""

from typing import TYPE_CHECKING, Any

import numpy as np

from hybridpca.core.rows import Array, dense, has_gaps, slabs, working_dtype

if TYPE_CHECKING:
    from hybridpca.core.model import Model

_TOP_FEATURES = 3
_SLAB_VALUES = 1 << 19


def moved_constants(model: Model, rows: Any) -> tuple[Array, Array]:
    """The features that were constant, and (rows, those) how many times each has moved as far as it may."""
    places, allowed = model.constants[0].astype(np.intp), model.constants[1]
    values = dense(rows[:, places])
    return places, np.where(np.isfinite(values), values - model.mean[places], 0) / allowed


def contributions(model: Model, rows: Any) -> Array:
    """(rows, columns) that add up to 1 in each row."""
    squares = _squares(model, rows)
    totals = squares.sum(axis=1, keepdims=True)
    return np.asarray(squares / np.where(totals > 0, totals, 1), working_dtype(rows.dtype))


@np.errstate(all="ignore")
def _squares(model: Model, rows: Any, exact: bool = False) -> Array:
    """Each statistic is the squared norm of a vector with one entry for each feature: the row with its directions
    rescaled and turned back. These are the squared entries for the statistic that is highest over its limit.
    """
    projector, rows = model.projector(np.dtype(np.float64) if exact else rows.dtype), dense(rows)
    incomplete = has_gaps(rows)
    parts, highest = projector.by_feature(projector.filler.filled(rows) if incomplete else rows, model.limits)
    if incomplete:
        parts[~np.isfinite(rows)] = 0
    if model.constants.size:
        places, moved = moved_constants(model, rows)
        by_constants = np.square(moved).sum(axis=1) > highest
        parts[by_constants] = 0
        parts[np.ix_(by_constants, places)] = moved[by_constants]
    squares: Array = np.square(parts, out=parts)
    if not exact and not np.isfinite(squares.sum() + highest.sum()):
        return _squares(model, rows, exact=True)
    if model.lags:
        squares = squares.reshape(len(parts), model.lags + 1, model.n_features).sum(axis=1)
    return model.encoding.by_column(squares)


def no_features(count: int) -> Array:
    named = np.empty(count, object)
    named.fill(())
    return named


def top_features(model: Model, rows: Any, chosen: Array) -> Array:
    """For each of the `chosen` rows, a tuple of the names with the largest shares, largest first."""
    named = no_features(len(chosen))
    if not np.count_nonzero(chosen):
        return named
    places, names = np.flatnonzero(chosen), model.names
    for slab in slabs(len(places), max(1, _SLAB_VALUES // rows.shape[1])):
        shares, best = _squares(model, rows[places[slab]]), []
        for _ in range(min(_TOP_FEATURES, len(names))):
            best.append(shares.argmax(axis=1))
            shares[np.arange(len(shares)), best[-1]] = -1
        named[places[slab]] = np.fromiter(zip(*(names[column] for column in best), strict=True), object)
    return named
