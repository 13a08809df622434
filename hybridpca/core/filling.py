"""The likeliest values for a row's gaps under a model, given the values that it has."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from hybridpca.core.rows import Array, dense, slabs

if TYPE_CHECKING:
    from hybridpca.core.model import Model

_SLAB_VALUES = 1 << 20
# No direction counts as having less than this share of the largest variance, so that every system can be solved.
_LEAST_VARIANCE = 1e-9
_FEWEST_ALIKE = 32
_MOST_OF_LIMIT = 0.9


def alike_in_gaps(missing: Array, side: int = 0) -> Iterator[tuple[Array, Array]]:
    """Rows that can be solved together, and the places of their gaps: (rows, gaps), or (1, gaps) if they share them.

    A row's system has `side` unknowns, or by default one for each gap.
    """
    counts = np.count_nonzero(missing, axis=1)
    for count in np.unique(counts[counts > 0]).tolist():
        alike = np.flatnonzero(counts == count)
        # As when some sensors are out for long.
        shared = len(alike) >= _FEWEST_ALIKE and (missing[alike] == missing[alike[len(alike) // 2]]).all(axis=1)
        if np.count_nonzero(shared) >= _FEWEST_ALIKE:
            yield alike[shared], np.flatnonzero(missing[alike[len(alike) // 2]])[None]
            alike = alike[np.logical_not(shared)]
        for slab in slabs(len(alike), max(1, _SLAB_VALUES // (count * (side or count) + missing.shape[1]))):
            yield alike[slab], np.nonzero(missing[alike[slab]])[1].reshape(-1, count)


class Allowance:
    """What the numbers that a row lacks would be expected to add to its distance, so that one limit suits all rows."""

    def __init__(self, model: Model) -> None:
        numbers, weighed = ~model.encoding.flags(len(model.mean), model.lags)[0], model.whitener.any(axis=1)
        # Features that are constant or repeat others add less than 1, and an empty row must not alarm.
        each = min(1, _MOST_OF_LIMIT * model.limits.distance / len(numbers))
        self._each, self.for_all = each * (numbers & weighed), each * np.count_nonzero(numbers & ~weighed)

    def for_gaps(self, rows: Array) -> Array:
        return np.asarray(~np.isfinite(rows) @ self._each)


class Filler:
    """A filled row has the smallest distance that its values allow, which is the distance of those values alone.

    A model without a whitener stands for its components, and equal variance in all other directions.
    """

    def __init__(self, model: Model) -> None:
        self._mean, self._scale = model.origin_of_distance, model.scale
        self._precision: Array | None = None
        self._basis = np.empty((0, 0))
        if model.weighs_residual:
            norms = np.linalg.norm(model.whitener, axis=1)
            self._scale = 1 / np.where(norms > 0, norms, 1)
            whitener = model.whitener * self._scale[:, None]
            self._precision = whitener @ whitener.T + np.diag(norms == 0)
            return
        variances = model.explained_variance[model.explained_variance > 0]
        others = len(model.mean) - len(variances)
        rest = model.residual_variance / others if others else variances[-1]
        rest = max(rest, _LEAST_VARIANCE * variances.max(initial=0))
        # The precision matrix is the identity less this times its transpose.
        self._basis = model.components[: len(variances)].T * np.sqrt(np.maximum(1 - rest / variances, 0))

    def filled(self, rows: Any) -> Array:
        """A float64 copy, since rounding the guesses could move a row far along a direction of little variance."""
        values = np.array(dense(rows), np.float64, order="C")
        missing = ~np.isfinite(values)
        for chosen, places in alike_in_gaps(missing, self._basis.shape[1]):
            centred = np.where(missing[chosen], 0, (values[chosen] - self._mean) / self._scale)
            guesses = self._likeliest(centred, places) if places.shape[1] < values.shape[1] else 0
            values[chosen[:, None], places] = self._mean[places] + guesses * self._scale[places]
        return values

    def _likeliest(self, centred: Array, places: Array) -> Array:
        """(rows, gaps), for rows that have 0 at those `places`."""
        if self._precision is not None:
            pull = np.take_along_axis(centred @ self._precision, places, axis=1)
            return _solved(self._precision[places[:, :, None], places[:, None]], -pull)
        basis, projected = self._basis[places], centred @ self._basis
        gaps, components = basis.shape[1:]
        # The same solution from whichever system is smaller.
        if gaps < components:
            return _solved(np.eye(gaps) - basis @ basis.mT, np.matvec(basis, projected))
        return np.asarray(np.matvec(basis, _solved(np.eye(components) - basis.mT @ basis, projected)))


def _solved(matrices: Array, vectors: Array) -> Array:
    if len(matrices) == 1:
        return np.asarray(np.linalg.solve(matrices[0], vectors.T).T)
    return np.asarray(np.linalg.solve(matrices, vectors[..., None])[..., 0])
