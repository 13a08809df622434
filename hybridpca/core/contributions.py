"""Each feature's share of a row's score."""

from typing import TYPE_CHECKING, Any

import numpy as np

from hybridpca.core.rows import Array, dense, numbered_names, slabs, working_dtype

if TYPE_CHECKING:
    from hybridpca.core.model import Model

_TOP_FEATURES = 3
_SLAB_VALUES = 1 << 19


def moved_constants(model: "Model", rows: Any) -> tuple[Array, Array]:
    """The features that were constant, and (rows, those) how many times each has moved as far as it may."""
    places, allowed = model.constants[0].astype(np.intp), model.constants[1]
    return places, (dense(rows[:, places]) - model.mean[places]) / allowed


@np.errstate(all="ignore")
def contributions(model: "Model", rows: Any) -> Array:
    """(rows, features) that add up to 1 in each row.

    Each statistic is the squared norm of a vector with one entry for each feature: the row with its directions
    rescaled and turned back. The shares are those of the statistic that is highest over its limit.
    """
    centred = dense(rows) - model.mean
    if model.weighs_residual:
        parts = centred @ model.whitener
    else:
        parts, rank = centred / model.scale, np.count_nonzero(model.explained_variance)
        components, deviations = model.components[:rank], np.sqrt(model.explained_variance[:rank])
        projected = parts @ components.T
        t2, spe = ((projected / deviations) ** 2).sum(axis=1), np.vecdot(parts, parts) - (projected**2).sum(axis=1)
        by_t2 = t2 / model.limits.t2 * model.limits.spe > spe
        parts[by_t2] = 0
        parts -= np.where(by_t2[:, None], projected / deviations, projected) @ components
        if model.constants.size:
            places, moved = moved_constants(model, rows)
            by_constants = np.square(moved).sum(axis=1) > np.fmax(t2 / model.limits.t2, spe / model.limits.spe)
            parts[by_constants] = 0
            parts[np.ix_(by_constants, places)] = moved[by_constants]
    squares = np.square(parts, out=parts).reshape(len(parts), model.lags + 1, model.n_features).sum(axis=1)
    totals = squares.sum(axis=1, keepdims=True)
    return np.asarray(squares / np.where(totals > 0, totals, 1), working_dtype(rows.dtype))


def no_features(count: int) -> Array:
    named = np.empty(count, object)
    named.fill(())
    return named


def top_features(model: "Model", rows: Any, chosen: Array) -> Array:
    """For each of the `chosen` rows, a tuple of the names with the largest shares, largest first."""
    named = no_features(len(chosen))
    if not chosen.any():
        return named
    places, names = np.flatnonzero(chosen), np.array(model.feature_names or numbered_names(model.n_features), object)
    for slab in slabs(len(places), max(1, _SLAB_VALUES // rows.shape[1])):
        shares, best = contributions(model, rows[places[slab]]), []
        for _ in range(min(_TOP_FEATURES, len(names))):
            best.append(shares.argmax(axis=1))
            shares[np.arange(len(shares)), best[-1]] = -1
        named[places[slab]] = np.fromiter(zip(*(names[column] for column in best), strict=True), object)
    return named
