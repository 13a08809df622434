"""The likeliest values for a row's gaps under a model, given the values that it has."""

from typing import TYPE_CHECKING, Any

import numpy as np

from hybridpca.core.rows import Array, dense, slabs, working_dtype

if TYPE_CHECKING:
    from hybridpca.core.model import Model

_SLAB_VALUES = 1 << 20
# No direction counts as having less than this share of the largest variance, so that every system can be solved.
_LEAST_VARIANCE = 1e-9


class Filler:
    """A filled row has the smallest distance that its values allow, which is the distance of those values alone.

    A model without a whitener stands for its components, and equal variance in all other directions.
    """

    def __init__(self, model: "Model") -> None:
        self._mean, self._scale = model.mean, model.scale
        self._precision: Array | None = None
        if model.weighs_residual:
            self._scale = 1 / np.linalg.norm(model.whitener, axis=1)
            whitener = model.whitener * self._scale[:, None]
            self._precision = whitener @ whitener.T
            return
        variances = model.explained_variance[model.explained_variance > 0]
        others = len(model.mean) - len(variances)
        rest = model.residual_variance / others if others else variances[-1]
        rest = max(rest, _LEAST_VARIANCE * variances.max(initial=0))
        # The precision matrix is the identity less this times its transpose.
        self._basis = model.components[: len(variances)].T * np.sqrt(np.maximum(1 - rest / variances, 0))

    def filled(self, rows: Any) -> Array:
        """A copy."""
        values = np.array(dense(rows), working_dtype(rows.dtype), order="C")
        missing = ~np.isfinite(values)
        counts = missing.sum(axis=1)
        # Rows with equally many gaps are solved together.
        for count in np.unique(counts[counts > 0]).tolist():
            alike = np.flatnonzero(counts == count)
            side = count if self._precision is not None else self._basis.shape[1]
            for slab in slabs(len(alike), max(1, _SLAB_VALUES // (count * side + values.shape[1]))):
                chosen = alike[slab]
                places = np.nonzero(missing[chosen])[1].reshape(len(chosen), count)
                centred = np.where(missing[chosen], 0, (values[chosen] - self._mean) / self._scale)
                guesses = self._likeliest(centred, places) if count < values.shape[1] else 0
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
    return np.asarray(np.linalg.solve(matrices, vectors[..., None])[..., 0])
