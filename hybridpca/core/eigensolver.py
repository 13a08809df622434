"""Leading eigenpairs of a covariance matrix, from a warm start."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.linalg

from hybridpca.core.rows import Array

_EPSILON = float(np.finfo(np.float64).eps)
# An old basis can be exactly invariant and still miss a new, stronger direction: it would pass the residual
# test at once. Nudging it forces enough steps for the random columns to find that direction.
_NUDGE = 0.01
_MOST_BLOCKS, _RESTART_BLOCKS = 5, 2
_MOST_ITERATIONS = 500
# LAPACK costs about as much as this many iterations for each block that fits into the matrix's width.
_LAPACK_ITERATIONS_PER_BLOCK = 0.6
_FEWEST_USEFUL_ITERATIONS = 8


@dataclass(frozen=True)
class Operator:
    """A symmetric positive semi-definite (width, width) matrix, wherever it is stored."""

    width: int
    multiply: Callable[[Array], Array]
    # The whole matrix in this process, for LAPACK. None if it is too large for that.
    gather: Callable[[], Array] | None
    in_memory: bool


class Eigenpairs(NamedTuple):
    values: Array  # (count,), largest first
    vectors: Array  # (width, count)
    iterations: int
    residual: float  # the largest |C v - value v|, over the largest value
    method: str


def prefers_lapack(matrix: Operator, count: int) -> bool:
    return matrix.in_memory and _iteration_budget(matrix, count) < _FEWEST_USEFUL_ITERATIONS


def leading_eigenpairs(
    matrix: Operator, count: int, start: Array | None, tolerance: float, rng: np.random.Generator
) -> Eigenpairs:
    """The `count` largest eigenpairs, each with a residual below `tolerance` times its own value.

    `start` (width, any number) is a guess at the vectors. It changes the time taken, not the answer.
    """
    iterations = 0
    if not prefers_lapack(matrix, count):
        pairs, converged = _iterate(matrix, count, start, tolerance, rng)
        if converged:
            return pairs
        if matrix.gather is None:
            return pairs._replace(method="unconverged")
        iterations = pairs.iterations
    assert matrix.gather is not None
    return _lapack(matrix.gather(), count)._replace(iterations=iterations)


def _block_width(width: int, count: int) -> int:
    return min(width, count + max(8, count // 4))


def _iteration_budget(matrix: Operator, count: int) -> float:
    if not matrix.in_memory:
        return _MOST_ITERATIONS
    return _LAPACK_ITERATIONS_PER_BLOCK * matrix.width / max(_block_width(matrix.width, count), 24)


def _lapack(matrix: Array, count: int) -> Eigenpairs:
    width = len(matrix)
    if width > 256 and count < width // 4:
        values, vectors = scipy.linalg.eigh(matrix, subset_by_index=(width - count, width - 1))
    else:
        values, vectors = np.linalg.eigh(matrix)
    values, vectors = values[::-1][:count], np.ascontiguousarray(vectors[:, ::-1][:, :count])
    errors = _norms(matrix @ vectors - vectors * values)
    return Eigenpairs(values, vectors, 0, _relative(errors, values), "lapack")


def _iterate(
    matrix: Operator, count: int, start: Array | None, tolerance: float, rng: np.random.Generator
) -> tuple[Eigenpairs, bool]:
    """Restarted block Krylov iteration: each step adds the residuals to the basis, then Rayleigh-Ritz."""
    block = _block_width(matrix.width, count)
    budget = _iteration_budget(matrix, count)
    basis = _orthonormal(_first_block(matrix.width, block, count, start, rng), None)
    image = matrix.multiply(basis)
    projected = basis.T @ image
    iterations, earlier_excess = 1, math.inf
    while True:
        values, rotation = np.linalg.eigh(projected)
        values, rotation = values[::-1], np.ascontiguousarray(rotation[:, ::-1])
        vectors = basis @ rotation[:, :block]
        residuals = image @ rotation[:, :block] - vectors * values[:block]
        errors = _norms(residuals)
        rounding = 8 * _EPSILON * math.sqrt(matrix.width) * max(values[0], 0) + np.finfo(float).tiny
        excesses = errors / (tolerance * np.abs(values[:block]) + rounding)
        excess = excesses[:count].max()
        residual = _relative(errors[:count], values)
        pairs = Eigenpairs(values[:count], vectors[:, :count], iterations, residual, "iteration")
        if excess <= 1 or basis.shape[1] == matrix.width:
            return pairs, True
        too_slow = matrix.in_memory and iterations >= 6 and _steps_left(excess, earlier_excess) > budget
        if too_slow or iterations >= min(2 * budget, _MOST_ITERATIONS):
            return pairs, False
        if basis.shape[1] >= _MOST_BLOCKS * block:
            kept = rotation[:, : _RESTART_BLOCKS * block]
            basis, image, projected = basis @ kept, image @ kept, np.diag(values[: kept.shape[1]])
        fresh = _orthonormal(residuals[:, excesses > 1], basis)
        if not fresh.size:
            return pairs, False
        fresh_image = matrix.multiply(fresh)
        cross = basis.T @ fresh_image
        projected = np.block([[projected, cross], [cross.T, fresh.T @ fresh_image]])
        basis, image = np.hstack([basis, fresh]), np.hstack([image, fresh_image])
        iterations, earlier_excess = iterations + 1, excess


def _steps_left(excess: float, earlier_excess: float) -> float:
    return math.log(excess) / math.log(earlier_excess / excess) if excess < earlier_excess else math.inf


def _first_block(width: int, block: int, count: int, start: Array | None, rng: np.random.Generator) -> Array:
    columns = rng.standard_normal((width, block)) / math.sqrt(width)
    if start is not None:
        guess = start[:, :count]
        columns[:, : guess.shape[1]] *= _NUDGE
        columns[:, : guess.shape[1]] += guess
    return columns


def _orthonormal(columns: Array, basis: Array | None) -> Array:
    """An orthonormal basis of what `columns` add to `basis`. Matrix products only: QR is several times slower."""
    columns = columns / _norms(columns)
    for _ in range(2):
        if basis is not None:
            columns = columns - basis @ (basis.T @ columns)
        squares, directions = np.linalg.eigh(columns.T @ columns)
        independent = squares > 1e-12
        columns = columns @ (directions[:, independent] / np.sqrt(squares[independent]))
    return columns


def _norms(columns: Array) -> Array:
    return np.asarray(np.sqrt(np.einsum("ij,ij->j", columns, columns)))


def _relative(errors: Array, values: Array) -> float:
    return float(errors.max() / values[0]) if values[0] > 0 else 0.0
