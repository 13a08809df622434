"""Rows through a model: components, SPE and T2, in one pass over slabs that stay in cache."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from hybridpca.core.rows import Array, dense, require_finite, scratch_like
from hybridpca.core.shares import in_shares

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
        self._weights = None if (scale == 1).all() else (1 / scale).astype(dtype)
        # float32 cannot hold a large mean to the precision of the variation around it. Subtracting what it lacks
        # would take another pass, so that is one more column of the product, and corrects the results.
        tail = (mean - self._origin) / scale
        self._tail = tail.astype(dtype)
        self._tail_projected, self._tail_squared = (components @ tail).astype(dtype), dtype.type(tail @ tail)
        self._count = len(components)
        # BLAS is slower on a ragged last panel of columns.
        self._basis = np.zeros((len(mean), (self._count + 4) // 4 * 4), dtype)
        self._basis[:, : self._count], self._basis[:, -1] = components.T, 2 * tail
        # Movement along a component without variance counts as residual, or nothing would notice it.
        self._rank = np.count_nonzero(variances)
        self._sums = np.array([np.ones(self._rank), 1 / variances[: self._rank]])

    def project(self, rows: Any, statistics: bool) -> tuple[Array, Array, Array]:
        """Unwhitened components (rows, components), SPE and T2 (rows,); the last two only with `statistics`."""
        count = rows.shape[0]
        projected, (spe, t2) = np.empty((count, self._count), self._dtype), np.empty((2, count if statistics else 0))
        in_shares(count, rows.shape[1], partial(self._fill, rows, projected, spe, t2))
        return projected, spe, t2

    @np.errstate(all="ignore")
    def _fill(self, rows: Any, projected: Array, spe: Array, t2: Array, share: slice) -> None:
        size = max(_LEAST_SLAB_ROWS, _CACHED_VALUES // rows.shape[1])
        scratch = scratch_like(rows, (min(size, share.stop - share.start), rows.shape[1]), self._dtype)
        for start in range(share.start, share.stop, size):
            slab = slice(start, min(start + size, share.stop))
            block = dense(rows[slab])
            centred = np.subtract(block, self._origin, out=scratch[: len(block)])
            if self._weights is not None:
                centred *= self._weights
            product = centred @ self._basis
            np.subtract(product[:, : self._count], self._tail_projected, out=projected[slab])
            if len(spe):
                kept, t2[slab] = self._sums @ np.square(projected[slab, : self._rank], dtype=np.float64).T
                spe[slab] = self._spe(centred, projected[slab, : self._rank], kept + product[:, -1])
            if not np.isfinite(product).all():
                require_finite(block, start)

    def _spe(self, centred: Array, projected: Array, explained: Array) -> Array:
        norms = np.vecdot(centred, centred) if centred.flags.c_contiguous else np.einsum("ij,ij->i", centred, centred)
        norms += self._tail_squared
        spe: Array = norms - explained
        sound = spe > _CANCELLING_SHARE[self._dtype] * norms
        if not sound.all():
            chosen = ~sound if sound.any() else slice(None)
            residual = projected[chosen] @ self._basis[:, : self._rank].T
            residual += self._tail
            residual -= centred[chosen]
            spe[chosen] = np.vecdot(residual, residual)
        return spe
