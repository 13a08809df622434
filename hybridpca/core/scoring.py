"""Rows through a model: components, SPE and T2."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from hybridpca.core.rows import Array, dense, require_finite, slabs

_CACHED_VALUES = 1 << 17
_LEAST_SLAB_ROWS = 256
# SPE is a difference of two squared norms unless it is below this share of them, where digits would cancel.
_CANCELLING_SHARE = {np.dtype(np.float32): 2e-2, np.dtype(np.float64): 1e-4}


@dataclass(frozen=True, eq=False)
class Scores:
    """One entry for each row."""

    components: Array  # (rows, components), as from `Model.transform`
    spe: Array  # squared norm of the residual, in scaled units
    t2: Array  # Hotelling's statistic
    alarm: Array  # whether either is over its limit


class Projector:
    """A model's arrays, made ready for rows of one type."""

    def __init__(self, mean: Array, scale: Array, components: Array, variances: Array, dtype: np.dtype[Any]):
        self._dtype = dtype
        self._origin = mean.astype(dtype)
        # float32 cannot hold a large mean to the precision of the variation around it.
        tail = mean - self._origin
        self._tail = tail.astype(dtype) if tail.any() else None
        self._weights = None if (scale == 1).all() else (1 / scale).astype(dtype)
        self._basis = np.ascontiguousarray(components.T, dtype)
        # Movement along a component without variance counts as residual, or nothing would notice it.
        self._rank = np.count_nonzero(variances)
        self._precisions = 1 / variances[: self._rank]

    def project(self, rows: Any, statistics: bool) -> tuple[Array, Array, Array]:
        """Unwhitened components (rows, components), SPE and T2 (rows,); the last two only with `statistics`."""
        count, width = rows.shape
        projected = np.empty((count, self._basis.shape[1]), self._dtype)
        spe = np.empty(count if statistics else 0)
        size = max(_LEAST_SLAB_ROWS, _CACHED_VALUES // width)
        by_column = isinstance(rows, np.ndarray) and abs(rows.strides[0]) < abs(rows.strides[1])
        scratch = np.empty((min(size, count), width), self._dtype, order="F" if by_column else "C")
        for slab in slabs(count, size):
            block = dense(rows[slab])
            centred = np.subtract(block, self._origin, out=scratch[: len(block)])
            if self._tail is not None:
                centred -= self._tail
            if self._weights is not None:
                centred *= self._weights
            np.matmul(centred, self._basis, out=projected[slab])
            if statistics:
                spe[slab] = self._spe(centred, projected[slab, : self._rank])
            if not np.isfinite(projected[slab]).all():
                require_finite(block, slab.start)
        kept = projected[: len(spe), : self._rank]
        return projected, spe, np.square(kept, dtype=np.float64) @ self._precisions

    def _spe(self, centred: Array, projected: Array) -> Array:
        norms = np.vecdot(centred, centred)
        spe = norms - np.vecdot(projected, projected)
        doubtful = ~(spe > _CANCELLING_SHARE[self._dtype] * norms) | np.isinf(spe)
        if doubtful.any():
            chosen = slice(None) if doubtful.all() else doubtful
            residual = centred[chosen] - projected[chosen] @ self._basis[:, : self._rank].T
            spe[chosen] = np.vecdot(residual, residual)
        return np.asarray(spe)
