"""Moments to a model."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hybridpca.core import dimensions
from hybridpca.core.eigensolver import Eigenpairs, Multiply, Operator, leading_eigenpairs, prefers_lapack
from hybridpca.core.limits import gaussian_limits
from hybridpca.core.model import Convergence, Model
from hybridpca.core.moments import Marginals
from hybridpca.core.rows import Array, slabs
from hybridpca.core.spec import PCASpec

log = logging.getLogger(__name__)

_EPSILON = float(np.finfo(np.float64).eps)
_FIRST_GUESS = 16
_BAND_ROWS = 16


@dataclass(frozen=True)
class Covariance:
    """A covariance matrix, wherever it is stored."""

    marginals: Marginals
    matrix: Operator
    # For weights w, the sum over i and j of w[i] * C[i, j]**2 * w[j].
    weighted_squares: Callable[[Array], float]

    @classmethod
    def in_memory(cls, marginals: Marginals, matrix: Array) -> "Covariance":
        operator = Operator(len(matrix), matrix.__matmul__, lambda: matrix, in_memory=True)
        return cls(marginals, operator, lambda weights: weighted_squares(matrix, weights, weights))


def weighted_squares(matrix: Array, down: Array, across: Array) -> float:
    bands = slabs(len(matrix), _BAND_ROWS)
    with np.errstate(over="ignore"):
        return float(sum(down[band] @ (np.square(matrix[band]) @ across) for band in bands))


def solve(covariance: Covariance, spec: PCASpec, previous: Model | None = None) -> Model:
    """The PCA model of `covariance`. `previous` gives the warm start, the signs and the count to hold."""
    n_rows, mean, variance, epsilon = covariance.marginals
    scale, weights = _scaling(covariance.marginals, spec.standardize)
    spread = variance * weights**2
    total = float(spread.sum())
    # The solver sees a matrix of trace 1, so that its norms neither overflow nor vanish.
    matrix = _rescaled(covariance.matrix, weights / np.sqrt(total or 1))
    accuracy = 1e-6 if epsilon > _EPSILON else 1e-9
    pairs = _leading(matrix, spec, n_rows, previous, accuracy, trace=float(total > 0))
    if pairs.method == "unconverged":
        log.warning("The solver stopped at a residual of %.1e. Ask for fewer components.", pairs.residual)

    storage_noise = (epsilon * mean * weights) ** 2 / 4 * (variance > 0)
    variances = _without_noise(pairs.values * total, pairs.vectors, spread, storage_noise, epsilon, accuracy)
    order = np.argsort(-variances, kind="stable")
    rounding = 64 * epsilon * total * (epsilon if len(order) == len(mean) and variances.all() else 1)
    rounding += 16 * float(storage_noise.sum())
    squares = covariance.weighted_squares(weights**2)
    return Model(
        mean=mean,
        scale=scale,
        components=_signed(pairs.vectors.T[order], previous),
        explained_variance=variances[order],
        total_variance=total,
        n_samples=n_rows,
        whiten=bool(spec.whiten),
        limits=gaussian_limits(variances[order], n_rows, len(mean), total, squares, rounding),
        convergence=Convergence(pairs.method, pairs.iterations, pairs.residual),
    )


def _scaling(marginals: Marginals, standardize: bool) -> tuple[Array, Array]:
    """Each feature's divisor, and its weight in the covariance: none if only rounding moves it."""
    deviation = np.sqrt(marginals.variance)
    if not standardize:
        return np.ones_like(deviation), np.ones_like(deviation)
    varies = deviation > 2 * _EPSILON * np.abs(marginals.mean)
    scale = np.where(varies, deviation, 1.0)
    return scale, varies / scale


def _rescaled(matrix: Operator, weights: Array) -> Operator:
    column, gather = weights[:, None], matrix.gather

    def in_float32() -> Multiply:
        assert gather is not None
        whole, rounded = gather(), np.empty((matrix.width, matrix.width), np.float32)
        for band in slabs(matrix.width, _BAND_ROWS):
            np.multiply(whole[band] * weights, column[band], out=rounded[band], casting="same_kind")
        return rounded.__matmul__

    return Operator(
        matrix.width,
        lambda block: column * matrix.multiply(column * block),
        gather and (lambda: column * gather() * weights),
        matrix.in_memory,
        in_float32 if matrix.in_memory else None,
    )


def _leading(
    matrix: Operator, spec: PCASpec, n_rows: int, previous: Model | None, tolerance: float, trace: float
) -> Eigenpairs:
    rng = np.random.default_rng(spec.seed)
    start = None if previous is None else previous.components.T
    most = spec.most_components(matrix.width)
    if spec.fixed_count is None:
        most = min(most, max(n_rows - 1, 1) if spec.steady else n_rows)
    target = spec.variance_target
    if target is None:
        return leading_eigenpairs(matrix, most, start, tolerance, rng)

    held = previous.n_components if previous is not None and spec.steady else None
    count, iterations = min(most, held or _FIRST_GUESS), 0
    while True:
        count = most if prefers_lapack(matrix, count) else count
        pairs = leading_eigenpairs(matrix, count, start, tolerance, rng)
        iterations += pairs.iterations
        if spec.steady:
            chosen = dimensions.steady_count(pairs.values, trace, target, matrix.width, held)
        else:
            chosen = dimensions.needed(pairs.values, trace, target)
        if count == most or (chosen is not None and chosen <= count):
            kept = slice(chosen)
            return pairs._replace(values=pairs.values[kept], vectors=pairs.vectors[:, kept], iterations=iterations)
        # No missing eigenvalue exceeds the last one found, which bounds how many more are needed.
        at_least = count + (target - pairs.values.sum()) / max(pairs.values[-1], _EPSILON)
        count, start = min(most, chosen or int(max(1.5 * count + 1, 1.25 * at_least))), pairs.vectors


def _without_noise(
    values: Array, vectors: Array, spread: Array, storage_noise: Array, epsilon: float, accuracy: float
) -> Array:
    """`values`, with zero for those that rounding alone could have made.

    A product's error follows its own two columns, so a small column beside a large one keeps its variance.
    """
    root_width, largest = np.sqrt(len(spread)), max(values[0], 0)
    noise = (8 * epsilon * root_width * spread + storage_noise) @ vectors**2
    noise = np.minimum(noise + 8 * _EPSILON * root_width * largest, accuracy * largest / 2)
    return np.where(values > noise, values, 0.0)


def _signed(components: Array, previous: Model | None) -> Array:
    """Each component points as its predecessor did, or else has its largest loading positive."""
    sizes = np.abs(components)
    # The first of the loadings that tie for largest: standardised pairs always tie, and rounding must not choose.
    largest = (sizes >= sizes.max(axis=1, keepdims=True) * (1 - 1e-4)).argmax(axis=1)
    signs = np.sign(components[np.arange(len(components)), largest])
    if previous is not None:
        shared = min(len(components), previous.n_components)
        overlap = np.einsum("ij,ij->i", components[:shared], previous.components[:shared])
        signs[:shared] = np.where(np.abs(overlap) > 1e-6, np.sign(overlap), signs[:shared])
    return np.asarray(components * signs[:, None])
