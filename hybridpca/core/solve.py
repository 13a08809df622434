"""A covariance to a model."""

import logging

import numpy as np

from hybridpca.core import continuity, dimensions
from hybridpca.core.accuracy import estimated_accuracy
from hybridpca.core.calibration import FEWEST_ROWS
from hybridpca.core.conditioning import CHEAP_WIDTH, Conditioning, conditioning
from hybridpca.core.covariance import Covariance, DenseCovariance, FactorCovariance, Problem
from hybridpca.core.distance import Flags, Weights, joint_of, plain, weights_of
from hybridpca.core.eigensolver import Eigenpairs, leading_eigenpairs, prefers_lapack
from hybridpca.core.factor import Factor
from hybridpca.core.features import Features
from hybridpca.core.limits import Residual, constants, hotelling_limit, textbook_limits
from hybridpca.core.model import ABSENT, NO_LIMIT, Convergence, Limits, Model
from hybridpca.core.moments import Marginals, Moments
from hybridpca.core.rows import Array
from hybridpca.core.sample import Sample
from hybridpca.core.spec import PCASpec

log = logging.getLogger(__name__)

_EPSILON = float(np.finfo(np.float64).eps)
_FIRST_GUESS = 16
_MEAN_ERRORS = 3
# Up to this width, all the eigenvalues are found for the textbook limit.
_MOST_SPECTRUM_WIDTH = 1024

_UNNAMED = Features()


def whole_covariance(summary: Moments | Factor) -> Covariance:
    """That of a summary that is all in this process."""
    if isinstance(summary, Factor):
        return FactorCovariance(summary)
    return DenseCovariance(summary.marginals(), summary.matrix())


def solve_whole(summary: Moments | Factor, spec: PCASpec, previous: Model | None = None) -> Model:
    return solve(whole_covariance(summary), spec=spec, previous=previous)


def solve(
    covariance: Covariance,
    *samples: Sample,
    spec: PCASpec,
    previous: Model | None = None,
    strays: Array | float = 0,
    features: Features = _UNNAMED,
    spectrum: bool = False,
) -> Model:
    """The PCA model of `covariance`. `previous` gives the warm start, the signs and the count to hold.

    `strays` is a scatter matrix that counts for the weights of the distance alone. With gaps, these need the `samples`.
    With `spectrum`, even a wide matrix gets its condition number.
    """
    marginals = covariance.marginals
    width, epsilon, n_rows = len(marginals.mean), marginals.epsilon, max(round(marginals.n_rows), 1)
    scale, weights = _scaling(marginals, spec.standardize)
    spread = marginals.variance * weights**2
    total, trace = float(spread.sum()), float(marginals.diagonal @ weights**2)
    most = spec.most_components(width)
    if spec.fixed_count is None:
        most = min(most, max(n_rows - 1, 1) if spec.steady else n_rows)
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
    components, spe_noise = continuity.signed(vectors.T[order], previous), rounding + 16 * storage_noise.sum()
    limits = _theoretical_limits(problem, spec, n_rows - marginals.empty_rows, variances, residual)
    weighs, gaps = spec.may_weigh(width) and n_rows >= max(2 * width, FEWEST_ROWS), not marginals.complete.all()
    joint = joint_of(spec.sampling(width).rows(*samples), marginals) if weighs and gaps and any(samples) else None
    weighs, flags = weighs and (not gaps or joint is not None), Flags(*features.encoding.flags(width, spec.lags))
    whitener, centre, consistent = (
        weights_of(plain(covariance), marginals, flags, strays, joint) if weighs else Weights()
    )
    distance = hotelling_limit(width, n_rows, spec.false_alarm_rate) if weighs else NO_LIMIT
    measured = spectrum or problem.matrix.width <= CHEAP_WIDTH
    noise = 16 * storage_noise.max() / (total or 1)
    gather = problem.matrix.gather if measured else None
    if consistent.size:
        scales = weights * marginals.varies / np.sqrt(total or 1)
        condition, rank = conditioning(consistent * np.outer(scales, scales), epsilon, noise)
    else:
        condition, rank = conditioning(gather(), epsilon, noise) if gather else Conditioning()
    return Model(
        mean=marginals.mean,
        scale=scale,
        components=components,
        explained_variance=variances,
        total_variance=total,
        n_samples=n_rows,
        present=marginals.present if gaps else ABSENT,
        feature_names=features.names,
        encoding=features.encoding,
        empty_rows=marginals.empty_rows,
        whiten=bool(spec.whiten),
        lags=int(spec.lags),
        limits=Limits(limits.t2, max(limits.spe, float(spe_noise)), distance),
        limit_rule=spec.limits,
        false_alarm_rate=float(spec.false_alarm_rate),
        spe_noise=float(spe_noise),
        whitener=whitener,
        centre=centre,
        condition=condition,
        rank=rank,
        constants=constants(marginals, spec.false_alarm_rate) if spec.limits == "calibrated" and not weighs else ABSENT,
        drift=None if previous is None else continuity.drift(components, variances, previous),
        rotation=continuity.alignment(components, previous) if spec.align and previous is not None else ABSENT,
        convergence=Convergence(pairs.method, pairs.iterations, pairs.residual),
        accuracy=estimated_accuracy(variances, *residual, marginals.noise),
    )


def _theoretical_limits(problem: Problem, spec: PCASpec, n_rows: int, variances: Array, residual: Residual) -> Limits:
    if spec.limits == "mean-error":
        return Limits(NO_LIMIT, float(_MEAN_ERRORS * residual.variance * (n_rows - 1) / n_rows))
    if spec.limits == "calibrated" and n_rows < FEWEST_ROWS:
        return Limits(NO_LIMIT, NO_LIMIT)
    if spec.limits == "calibrated":
        return textbook_limits(variances, n_rows, residual, None, spec.false_alarm_rate / 2)
    matrix, others = problem.matrix, None
    if matrix.width <= _MOST_SPECTRUM_WIDTH and matrix.gather is not None:
        others = np.maximum(np.linalg.eigvalsh(matrix.gather())[::-1][np.count_nonzero(variances) :], 0)
    return textbook_limits(variances, n_rows, residual, others, spec.false_alarm_rate)


def _scaling(marginals: Marginals, standardize: bool) -> tuple[Array, Array]:
    """Each feature's divisor, and its weight in the covariance: none if only rounding moves it."""
    if not standardize:
        return np.ones_like(marginals.mean), np.ones_like(marginals.mean)
    scale = np.where(marginals.varies, np.sqrt(marginals.variance), 1.0)
    return scale, marginals.varies / scale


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
