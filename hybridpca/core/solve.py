"""A covariance to a model."""

import logging

import numpy as np

from hybridpca.core import dimensions
from hybridpca.core.accuracy import estimated_accuracy
from hybridpca.core.covariance import Covariance, DenseCovariance, FactorCovariance, Problem
from hybridpca.core.eigensolver import Eigenpairs, leading_eigenpairs, prefers_lapack
from hybridpca.core.factor import Factor
from hybridpca.core.limits import Residual, gaussian_limits
from hybridpca.core.model import Convergence, Model
from hybridpca.core.moments import Marginals, Moments
from hybridpca.core.rows import Array
from hybridpca.core.spec import PCASpec

log = logging.getLogger(__name__)

_EPSILON = float(np.finfo(np.float64).eps)
_FIRST_GUESS = 16


def solve_whole(summary: Moments | Factor, spec: PCASpec, previous: Model | None = None) -> Model:
    """The model of a summary that is all in this process."""
    if isinstance(summary, Factor):
        return solve(FactorCovariance(summary), spec, previous)
    return solve(DenseCovariance(summary.marginals(), summary.matrix()), spec, previous)


def solve(covariance: Covariance, spec: PCASpec, previous: Model | None = None) -> Model:
    """The PCA model of `covariance`. `previous` gives the warm start, the signs and the count to hold."""
    marginals = covariance.marginals
    width, epsilon = len(marginals.mean), marginals.epsilon
    scale, weights = _scaling(marginals, spec.standardize)
    spread = marginals.variance * weights**2
    total, trace = float(spread.sum()), float(marginals.diagonal @ weights**2)
    most = spec.most_components(width)
    if spec.fixed_count is None:
        most = min(most, max(marginals.n_rows - 1, 1) if spec.steady else marginals.n_rows)
    # The solver sees a matrix of trace 1, so that its norms neither overflow nor vanish.
    problem = covariance.weighted(weights / np.sqrt(trace or 1), most)
    tolerance = 1e-6 if epsilon > _EPSILON else 1e-9
    # A sketch need not be solved far beyond its own noise.
    pairs = _leading(problem, spec, width, most, previous, max(tolerance, marginals.noise / 10), float(trace > 0))
    if pairs.method == "unconverged":
        log.warning("The solver stopped at a residual of %.1e. Ask for fewer components.", pairs.residual)

    vectors = problem.to_features(pairs.vectors)
    # With precision="float32", rows are centred in float64 before they are rounded, so a large mean costs no digits.
    stored = _EPSILON if spec.precision == "float32" else epsilon
    storage_noise = (stored * marginals.mean * weights) ** 2 / 4 * (marginals.variance > 0)
    variances = _without_noise(pairs.values * total, vectors, spread, storage_noise, epsilon, tolerance)
    order = np.argsort(-variances, kind="stable")
    variances = variances[order]
    rounding = 64 * epsilon * total * (epsilon if len(order) == width and variances.all() else 1)
    residual = Residual.beyond(variances, width, total, problem.sum_of_squares)
    return Model(
        mean=marginals.mean,
        scale=scale,
        components=_signed(vectors.T[order], previous),
        explained_variance=variances,
        total_variance=total,
        n_samples=marginals.n_rows,
        whiten=bool(spec.whiten),
        limits=gaussian_limits(variances, marginals.n_rows, residual, rounding + 16 * storage_noise.sum()),
        convergence=Convergence(pairs.method, pairs.iterations, pairs.residual),
        accuracy=estimated_accuracy(variances, *residual, marginals.noise),
    )


def _scaling(marginals: Marginals, standardize: bool) -> tuple[Array, Array]:
    """Each feature's divisor, and its weight in the covariance: none if only rounding moves it."""
    deviation = np.sqrt(marginals.variance)
    if not standardize:
        return np.ones_like(deviation), np.ones_like(deviation)
    varies = deviation > 2 * _EPSILON * np.abs(marginals.mean)
    scale = np.where(varies, deviation, 1.0)
    return scale, varies / scale


def _leading(
    problem: Problem, spec: PCASpec, width: int, most: int, previous: Model | None, tolerance: float, trace: float
) -> Eigenpairs:
    matrix, target, rng = problem.matrix, spec.variance_target, np.random.default_rng(spec.seed)
    start = None if previous is None else problem.from_features(previous.components.T)
    if target is None:
        return leading_eigenpairs(matrix, most, start, tolerance, rng)

    held = previous.n_components if previous is not None and spec.steady else None
    count, iterations = min(most, held or _FIRST_GUESS), 0
    while True:
        count = most if prefers_lapack(matrix, count) else count
        pairs = leading_eigenpairs(matrix, count, start, tolerance, rng)
        iterations += pairs.iterations
        if spec.steady:
            chosen = dimensions.steady_count(pairs.values, trace, target, width, held)
        else:
            chosen = dimensions.needed(pairs.values, trace, target)
        if count == most or (chosen is not None and chosen <= count):
            kept = slice(chosen)
            return pairs._replace(values=pairs.values[kept], vectors=pairs.vectors[:, kept], iterations=iterations)
        # No missing eigenvalue exceeds the last one found, which bounds how many more are needed.
        at_least = count + (target - pairs.values.sum()) / max(pairs.values[-1], _EPSILON)
        count, start = min(most, chosen or int(max(1.5 * count + 1, 1.25 * at_least))), pairs.vectors


def _without_noise(
    values: Array, vectors: Array, spread: Array, storage_noise: Array, epsilon: float, tolerance: float
) -> Array:
    """`values`, with zero for those that rounding alone could have made.

    A product's error follows its own two columns, so a small column beside a large one keeps its variance.
    """
    root_width, largest = np.sqrt(len(spread)), max(values[0], 0)
    noise = (8 * epsilon * root_width * spread + storage_noise) @ vectors**2
    noise = np.minimum(noise + 8 * _EPSILON * root_width * largest, tolerance * largest / 2)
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
