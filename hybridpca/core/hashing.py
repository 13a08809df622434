"""Random-projection hashing: each feature is added to one output column, with a random sign."""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np

from hybridpca.core.features import Features
from hybridpca.core.model import NO_LIMIT, Convergence, Limits, Model
from hybridpca.core.rows import Array, dense, has_gaps, slabs, working_dtype
from hybridpca.core.scoring import Reduced
from hybridpca.core.shares import in_shares
from hybridpca.core.spec import PCASpec
from hybridpca.errors import InputError

_LEAST_PERIOD = 256
_SLAB_VALUES = 1 << 20


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class HashingModel(Model):
    """Learns nothing, so it has no principal components, and its SPE and T2 are NaN. Missing values add nothing.

    Attributes:
        signs: (features,) 1 or -1.
        buckets: (period,) feature `i` goes to the output column `buckets[i % period]`.
    """

    method: ClassVar[str] = "hashing"
    array_names: ClassVar[tuple[str, ...]] = (*Model.array_names, "signs", "buckets")

    signs: Array
    buckets: Array

    @property
    def n_outputs(self) -> int:
        return int(self.buckets.max()) + 1

    def _outline(self) -> str:
        return f"{self.n_features} features hashed to {self.n_outputs} columns"

    @cached_property
    def _members(self) -> Array:
        """(most in a bucket, columns): the places in a period that go to each column, padded with the period."""
        order = np.argsort(self.buckets, kind="stable")
        columns = self.buckets[order].astype(np.intp)
        ranks = np.arange(len(order)) - np.searchsorted(columns, columns)
        members = np.full((ranks.max() + 1, self.n_outputs), len(order))
        members[ranks, columns] = order
        return members

    def reduce(self, rows: Any, statistics: bool) -> Reduced:
        hashed = np.empty((rows.shape[0], self.n_outputs), working_dtype(rows.dtype))
        in_shares(len(hashed), self.n_features, partial(self._fill, rows, hashed))
        return Reduced(hashed, *np.full((3, len(hashed)), np.nan))

    @np.errstate(all="ignore")
    def _fill(self, rows: Any, hashed: Array, share: slice) -> None:
        # Whole periods are added first, in runs that vectorise. Only one period's values are then moved singly.
        period, signs = len(self.buckets), self.signs.astype(hashed.dtype)
        whole = len(signs) // period * period
        rows, hashed, size = rows[share], hashed[share], max(1, _SLAB_VALUES // len(signs))
        scratch = np.zeros((min(size, len(hashed)), period + 1), hashed.dtype)
        for slab in slabs(len(hashed), size):
            block = dense(rows[slab]).astype(hashed.dtype, copy=False)
            folded, periods = scratch[: len(block)], block[:, :whole].reshape(len(block), -1, period)
            np.einsum("rpi,pi->ri", periods, signs[:whole].reshape(-1, period), out=folded[:, :period])
            folded[:, : len(signs) - whole] += block[:, whole:] * signs[whole:]
            folded.take(self._members, axis=1, mode="clip").sum(axis=1, out=hashed[slab])
            if not np.isfinite(hashed[slab]).all():
                if not has_gaps(block, share.start + slab.start):
                    raise InputError(f"Some values are so large that their sums overflow {hashed.dtype}. Rescale them.")
                self._fill(np.where(np.isfinite(block), block, 0), hashed[slab], slice(0, len(block)))


def hashing_model(spec: PCASpec, width: int, features: Features) -> HashingModel:
    columns, rng = spec.most_components(width), np.random.default_rng(spec.seed)
    # Features a period apart always share a column. A prime is the least likely to be the spacing of like features.
    period = min(width, _prime_up_to(columns * max(2, math.ceil(_LEAST_PERIOD / columns))))
    return HashingModel(
        signs=rng.choice([-1.0, 1.0], width),
        buckets=rng.permutation(period) % columns,
        mean=np.zeros(width),
        scale=np.ones(width),
        components=np.empty((0, width)),
        explained_variance=np.empty(0),
        total_variance=0.0,
        n_samples=0,
        limits=Limits(NO_LIMIT, NO_LIMIT),
        convergence=Convergence("none", 0, 0.0),
        feature_names=features.names,
        encoding=features.encoding,
    )


def _prime_up_to(most: int) -> int:
    return next(n for n in range(most, 1, -1) if all(n % factor for factor in range(2, math.isqrt(n) + 1)))
