"""The covariance of sparse rows that are too wide for a matrix. The solver multiplies by the rows themselves."""

from functools import partial, reduce
from operator import iadd
from typing import Any

import numpy as np

from hybridpca.core import blas_threads
from hybridpca.core.covariance import Problem
from hybridpca.core.eigensolver import Operator
from hybridpca.core.moments import marginals_of
from hybridpca.core.rows import Array, slabs, working_dtype
from hybridpca.core.sparse import shifted
from hybridpca.core.summarise import near_mean

_PROBES = 16


class SparseCovariance:
    def __init__(self, rows: Any) -> None:
        count = rows.shape[0]
        self._rows, origin = shifted(rows, lambda full: near_mean(rows[:, full]))
        self._shift = self._rows.sum(axis=0) / count
        squares = (self._rows * self._rows).sum(axis=0) - count * self._shift**2
        epsilon = float(np.finfo(working_dtype(rows.dtype)).eps)
        self.marginals = marginals_of(count, origin + self._shift, squares, 0.0, np.zeros(2), epsilon)

    def weighted(self, weights: Array, most_components: int) -> Problem:
        column = weights[:, None] / np.sqrt(self.marginals.degrees)

        count = self._rows.shape[0]
        shares = [
            self._rows[span].multiply(column.T).tocsr() for span in slabs(count, -(-count // blas_threads.current()))
        ]
        multiply = partial(_product, shares, self._shift * column[:, 0])
        # An estimate, which only the limits for Gaussian rows rest on.
        probes = np.random.default_rng(0).choice([-1.0, 1.0], (len(column), _PROBES))
        return Problem(Operator(len(column), multiply, None, False), float(np.square(multiply(probes)).sum() / _PROBES))


def _product(shares: list[Any], shift: Array, block: Array) -> Array:
    block, offsets = np.ascontiguousarray(block), shift @ block

    def of_share(rows: Any) -> Array:
        images = rows @ block
        images -= offsets
        # All the images add up to 0, so the rows need no centring on the way back.
        return np.asarray(rows.T @ images)

    return reduce(iadd, blas_threads.in_threads([partial(of_share, share) for share in shares]))
