"""The covariance of sparse rows that are too wide for a matrix. The solver multiplies by the rows themselves."""

from typing import Any

import numpy as np

from hybridpca.core.covariance import Problem
from hybridpca.core.eigensolver import Operator
from hybridpca.core.moments import marginals_of
from hybridpca.core.rows import Array, working_dtype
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

        def multiply(block: Array) -> Array:
            images = self._rows @ (block := column * block) - self._shift @ block
            # The images add up to 0, so the rows need no centring on the way back.
            return np.asarray(column * (self._rows.T @ images))

        # An estimate, which only the limits for Gaussian rows rest on.
        probes = np.random.default_rng(0).choice([-1.0, 1.0], (len(column), _PROBES))
        return Problem(Operator(len(column), multiply, None, False), float(np.square(multiply(probes)).sum() / _PROBES))
