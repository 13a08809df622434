"""The forms in which the solver can be given a covariance."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from hybridpca.core.devices import beside, device_of, to_host
from hybridpca.core.eigensolver import Operator
from hybridpca.core.factor import Factor
from hybridpca.core.moments import Marginals
from hybridpca.core.rows import Array, slabs

_BAND_ROWS = 16
_GRAM_COLUMNS = 1024


def _same(vectors: Array) -> Array:
    return vectors


class Problem(NamedTuple):
    """A matrix with the eigenvalues that are wanted, and the way between its vectors and the features."""

    matrix: Operator
    sum_of_squares: float
    from_features: Callable[[Array], Array] = _same
    to_features: Callable[[Array], Array] = _same
    # The (features, features) matrix, if `matrix` is not that.
    covariance: Operator | None = None

    def in_features(self) -> Operator:
        return self.covariance or self.matrix


class Covariance(Protocol):
    marginals: Marginals

    def weighted(self, weights: Array, most_components: int) -> Problem:
        """The problem for the covariance of the features times `weights`."""


def weighted_squares(matrix: Array, down: Array, across: Array, rounded: Array | None = None) -> float:
    """The sum of the squares of `matrix`, with its rows times `down` and its columns times `across`.

    The same pass fills `rounded` with the weighted matrix.
    """
    total, even = 0.0, np.ptp(down) == 0 and np.ptp(across) == 0
    on_host, column, row = device_of(matrix) == "cpu", beside(matrix, down[:, None]), beside(matrix, across)
    for band in slabs(len(matrix), _BAND_ROWS if on_host else len(matrix)):
        values = matrix[band] * (down[0] * across[0] if even else row)
        if not even:
            values *= column[band]
        if rounded is not None:
            rounded[band] = values
        total += float((np.vecdot(values, values) if on_host else values * values).sum())
    return total


class DenseCovariance:
    """A scatter matrix in this process."""

    def __init__(self, marginals: Marginals, scatter: Array) -> None:
        self.marginals = marginals
        self._scatter = scatter

    def weighted(self, weights: Array, most_components: int) -> Problem:
        return _dense_problem(self._scatter, weights / np.sqrt(self.marginals.degrees))


class FactorCovariance:
    """Solved through the products of the rows with each other, so that no d x d matrix is formed."""

    def __init__(self, factor: Factor) -> None:
        self.marginals = factor.marginals()
        self._factor = factor

    def weighted(self, weights: Array, most_components: int) -> Problem:
        weights, count = weights / np.sqrt(self.marginals.degrees), self._factor.n_rows
        spans = list(slabs(len(weights), _GRAM_COLUMNS))

        def columns(span: slice) -> Array:
            return np.asarray(self._factor.columns(span) * weights[span])

        # Rows of zeros stand in where more components are wanted than there are rows.
        gram = np.zeros((max(count, most_components),) * 2)
        for block in map(columns, spans):
            gram[:count, :count] += block @ block.T

        def from_features(vectors: Array) -> Array:
            images = np.zeros((len(gram), vectors.shape[1]))
            for span in spans:
                images[:count] += columns(span) @ vectors[span]
            return np.asarray(images / np.maximum(np.linalg.norm(images, axis=0), np.finfo(float).tiny))

        def to_features(vectors: Array) -> Array:
            # QR also completes the basis where the rows span too few directions.
            return np.asarray(np.linalg.qr(np.vstack([columns(span).T @ vectors[:count] for span in spans]))[0])

        def multiply(block: Array) -> Array:
            images = sum(columns(span) @ block[span] for span in spans)
            return np.vstack([columns(span).T @ images for span in spans])

        return _dense_problem(gram, np.ones(len(gram)))._replace(
            from_features=from_features,
            to_features=to_features,
            covariance=Operator(len(weights), multiply, None, False),
        )


def _dense_problem(matrix: Array, weights: Array) -> Problem:
    column = weights[:, None]
    # On a GPU the products are a small part of a step, so float32 would gain little.
    rounded = np.empty(matrix.shape, np.float32) if device_of(matrix) == "cpu" else None
    operator = Operator(
        len(matrix),
        multiply=lambda block: column * to_host(matrix @ beside(matrix, column * block)),
        gather=lambda: column * to_host(matrix) * weights,
        in_memory=True,
        in_float32=None if rounded is None else rounded.__matmul__,
    )
    return Problem(operator, weighted_squares(matrix, weights, weights, rounded))
