"""Rows through a model: components, SPE and T2, in one pass over slabs that stay in cache."""

import math
import weakref
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hybridpca.core.filling import Allowance, Filler
from hybridpca.core.rows import Array, Incomplete, dense, require_complete, scratch_like, slabs
from hybridpca.core.shares import in_shares
from hybridpca.core.sparse import shifted, stays_sparse

if TYPE_CHECKING:
    from hybridpca.core.model import Limits, Model

_CACHED_VALUES = 1 << 17
# From 501 rows up, NumPy frees the GIL while it takes their norms.
_LEAST_SLAB_ROWS = 512
# Up to this many go straight through, with no scratch space or threads.
_FEW_ROWS = 64
_NONE = np.empty(0)
# SPE is a difference of two squared norms unless it is below this share of them, where digits would cancel.
_CANCELLING_SHARE = {np.dtype(np.float32): 2e-2, np.dtype(np.float64): 1e-4}


@dataclass(frozen=True, eq=False)
class Scores:
    """One entry for each row."""

    components: Array  # (rows, components), as from `Model.transform`
    spe: Array  # squared norm of the residual, in scaled units
    t2: Array  # Hotelling's statistic
    alarm: Array
    score: Array  # how many times its limit the row is; above 1 is an alarm
    top_features: Array  # for an alarm, a tuple of the names with the largest shares of the score


class Reduced(NamedTuple):
    """Statistics that were not asked for, or that the model lacks, are empty."""

    components: Array
    spe: Array
    t2: Array
    distance: Array


class Projector:
    """A model's arrays, made ready for rows of one type."""

    def __init__(self, model: Model, dtype: np.dtype[Any]):
        mean, scale, components, variances = model.mean, model.scale, model.components, model.explained_variance
        self._model = weakref.proxy(model)
        self._dtype, self._cancelling = dtype, _CANCELLING_SHARE[dtype]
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
        self._whitener = (scale[:, None] * model.whitener).astype(dtype) if model.weighs_residual else None
        if self._whitener is not None:
            self._tail_whitened = ((model.origin_of_distance - self._origin) @ model.whitener).astype(dtype)
            self._allowance = Allowance(model)

    @cached_property
    def filler(self) -> Filler:
        return Filler(self._model)

    def project(self, rows: Any, statistics: bool) -> Reduced:
        """The components are unwhitened and unaligned."""
        count, width = rows.shape
        if type(rows) is not np.ndarray and self._whitener is None and stays_sparse(rows):
            return self._project_sparse(rows, statistics)
        if count <= _FEW_ROWS:
            centred = self._centred(rows, None)
            norms, distance = (np.vecdot(centred, centred), self._distance(centred)) if statistics else (None, _NONE)
            try:
                return Reduced(*self._finish(rows, 0, centred @ self._basis, norms), distance)
            except Incomplete:
                reduced = self.project(self.filler.filled(rows), statistics)
                self._allow_for_gaps(rows, reduced.distance)
                return reduced
        spe, t2 = np.empty((2, count if statistics else 0))
        distance = _NONE if self._whitener is None else np.empty_like(spe)
        reduced = Reduced(np.empty((count, self._count), self._dtype), spe, t2, distance)
        in_shares(count, width, partial(self._project_share, rows, *reduced))
        return reduced

    @np.errstate(all="ignore")
    def _project_share(self, rows: Any, projected: Array, spe: Array, t2: Array, distance: Array, share: slice) -> None:
        size = max(_LEAST_SLAB_ROWS, _CACHED_VALUES // rows.shape[1])
        scratch = scratch_like(rows, (min(size, share.stop - share.start), rows.shape[1]), self._dtype)
        # Several slabs are finished together, since each small step has to wait for the GIL.
        step = size * max(1, _CACHED_VALUES // (size * self._basis.shape[1]))

        def project(block: Any, span: slice) -> None:
            product = np.empty((block.shape[0], self._basis.shape[1]), self._dtype)
            norms = np.empty(len(product), self._dtype) if len(spe) else None
            for at in range(0, len(product), size):
                slab = slice(at, at + size)
                centred = self._centred(block[slab], scratch[: len(product[slab])])
                np.matmul(centred, self._basis, out=product[slab])
                if norms is not None:
                    norms[slab], distance[span][slab] = _squared_norms(centred), self._distance(centred)
            projected[span], spe[span], t2[span] = self._finish(block, span.start, product, norms)

        for start in range(share.start, share.stop, step):
            span = slice(start, min(start + step, share.stop))
            try:
                project(rows[span], span)
            except Incomplete:
                # A slab at a time, since filling copies.
                for at in range(start, span.stop, size):
                    slab = slice(at, min(at + size, span.stop))
                    project(self.filler.filled(rows[slab]), slab)
                    self._allow_for_gaps(rows[slab], distance[slab])

    def _allow_for_gaps(self, rows: Any, distance: Array) -> None:
        if len(distance):
            distance += self._allowance.for_gaps(dense(rows))

    def _project_sparse(self, rows: Any, statistics: bool) -> Reduced:
        values, origin = shifted(rows, self._origin.__getitem__)
        weights = np.ones(len(origin)) if self._weights is None else self._weights
        values, left = values.multiply(weights).tocsr(), (self._origin - origin) * weights
        product = values @ self._basis - left @ self._basis
        norms = (values * values).sum(axis=1) - 2 * (values @ left) + left @ left if statistics else None
        return Reduced(*self._finish(rows, 0, product, norms), _NONE)

    def by_feature(self, rows: Any, limits: Limits) -> tuple[Array, Array]:
        """The vectors whose squared norms are the rows' deciding statistics, and without a distance, their scores."""
        centred = self._centred(rows, None)
        if self._whitener is not None:
            return centred @ self._whitener - self._tail_whitened, _NONE
        centred -= self._tail
        basis = self._basis[:, : self._rank]
        projected = centred @ basis
        centred -= projected @ basis.T
        whitened = projected * np.sqrt(self._sums[1]).astype(self._dtype)
        t2, spe = (
            np.vecdot(part, part) / np.float64(limit) for part, limit in ((whitened, limits.t2), (centred, limits.spe))
        )
        centred[t2 > spe] = whitened[t2 > spe] @ basis.T
        return centred, np.fmax(t2, spe)

    def _distance(self, centred: Array) -> Array:
        if self._whitener is None:
            return _NONE
        whitened = centred @ self._whitener
        whitened -= self._tail_whitened
        return np.add(_squared_norms(whitened), self._allowance.for_all, dtype=np.float64)

    def _centred(self, rows: Any, out: Array | None) -> Array:
        centred: Array = np.subtract(dense(rows), self._origin, out=out).astype(self._dtype, copy=False)
        if self._weights is not None:
            centred *= self._weights
        return centred

    def _finish(self, rows: Any, first_row: int, product: Array, norms: Array | None) -> tuple[Array, Array, Array]:
        if norms is None and not math.isfinite(product.sum()):
            require_complete(dense(rows), first_row)
        projected = product[:, : self._count] - self._tail_projected
        if norms is None:
            return projected, _NONE, _NONE
        kept, t2 = self._sums @ np.square(projected[:, : self._rank], dtype=np.float64).T
        norms += self._tail_squared
        spe = norms - kept - product[:, -1]
        if np.count_nonzero(sound := spe > self._cancelling * norms) < len(spe):
            # NaN is never sound, so a gap leads here too.
            if not math.isfinite(product.sum()):
                require_complete(dense(rows), first_row)
            unsound = np.flatnonzero(~sound)
            for slab in slabs(len(unsound), max(_FEW_ROWS, _CACHED_VALUES // rows.shape[1])):
                chosen = unsound[slab] if sound.any() else slab
                residual = projected[chosen, : self._rank] @ self._basis[:, : self._rank].T
                residual += self._tail
                residual -= self._centred(rows[chosen], None)
                spe[chosen] = np.vecdot(residual, residual)
        return projected, spe, t2


def _squared_norms(rows: Array) -> Array:
    return np.asarray(np.vecdot(rows, rows) if rows.flags.c_contiguous else np.einsum("ij,ij->i", rows, rows))
