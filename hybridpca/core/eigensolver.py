"""Leading eigenpairs of a covariance matrix, from a warm start."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.linalg

from hybridpca.core.rows import Array

type Multiply = Callable[[Array], Array]

# An old basis can be exactly invariant and still miss a new, stronger direction: it would pass the residual
# test at once. Nudging it forces enough steps for the random columns to find that direction.
_NUDGE = 0.03
# A residual is also held to this many tolerances of its own eigenvalue, or small pairs would pass unsolved.
_OWN_TOLERANCES = 100
_MOST_BLOCKS, _RESTART_BLOCKS = 4, 2
_FAR = 8
_MOST_ITERATIONS = 500
# LAPACK costs about as much as this many iterations for each block that fits into the matrix's width.
_LAPACK_ITERATIONS_PER_BLOCK = 1.0
_FEWEST_USEFUL_ITERATIONS = 10
# The smallest residual that float32 steps reach reliably, over the largest eigenvalue.
_FLOAT32_REACH = 8e-7


@dataclass(frozen=True)
class Operator:
    """A symmetric positive semi-definite (width, width) matrix, wherever it is stored."""

    width: int
    multiply: Multiply
    # The whole matrix in this process, for LAPACK. None if it is too large for that.
    gather: Callable[[], Array] | None
    in_memory: bool
    in_float32: Multiply | None = None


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
    """The `count` largest eigenpairs, with residuals below `tolerance` times the largest value.

    `start` (width, any number) is a guess at the vectors. It changes the time taken, not the answer.
    """
    search = _Search(count, tolerance, _iteration_budget(matrix, count) if matrix.in_memory else None)
    if not prefers_lapack(matrix, count):
        block = _first_block(matrix.width, count, start, rng)
        hopeful = True
        if matrix.in_float32 is not None:
            # Most of the way at half the cost. float64 steps finish what float32 cannot reach.
            rough, block, hopeful = search.run(matrix.in_float32, block.astype(np.float32), _FLOAT32_REACH)
            if hopeful and search.allowed(rough.values).min() >= _FLOAT32_REACH * rough.values[0] > 0:
                return _polished(rough.vectors, search.images)._replace(iterations=search.iterations)
        if hopeful:
            rounding = 8 * np.finfo(float).eps * math.sqrt(matrix.width)
            pairs, _, converged = search.run(matrix.multiply, block.astype(np.float64), rounding)
            if converged or matrix.gather is None:
                return pairs if converged else pairs._replace(method="unconverged")
    assert matrix.gather is not None
    return _lapack(matrix.gather(), count)._replace(iterations=search.iterations)


class _Search:
    """Restarted block Krylov iteration: each step adds the residuals to the basis, then Rayleigh-Ritz."""

    def __init__(self, count: int, tolerance: float, budget: float | None) -> None:
        self.iterations = 0
        # The matrix times the best vectors so far.
        self.images = np.empty(0)
        self._count = count
        self._tolerance = tolerance
        self._budget = budget

    def allowed(self, values: Array) -> Array:
        return np.asarray(self._tolerance * np.minimum(values[0], _OWN_TOLERANCES * values))

    def run(self, multiply: Multiply, block: Array, reach: float) -> tuple[Eigenpairs, Array, bool]:
        """The best pairs, the block that they lead, and whether they converged or got as far as `reach`."""
        count, size, dtype = self._count, block.shape[1], block.dtype
        basis = _orthonormal(block, None)
        image = self._product(multiply, basis)
        projected = (basis.T @ image).astype(np.float64)
        excesses: list[tuple[int, float]] = []
        while True:
            values, rotation = np.linalg.eigh(projected)
            values, rotation = values[::-1], np.ascontiguousarray(rotation[:, ::-1], dtype)
            vectors = basis @ rotation[:, :size]
            self.images = image @ rotation[:, :size]
            residuals = self.images - vectors * values[:size].astype(dtype)
            errors, largest = _norms(residuals), max(values[0], np.finfo(np.float32).tiny)
            excess = errors / np.maximum(self.allowed(values[:size]), reach * largest)
            excesses.append((self.iterations, excess[:count].max()))
            residual = _relative(errors[:count], values)
            pairs = Eigenpairs(values[:count], vectors[:, :count], self.iterations, residual, "iteration")
            if excesses[-1][1] <= 1 or basis.shape[1] == len(basis):
                return pairs, vectors, True
            if self._hopeless(excesses):
                return pairs, vectors, False
            # Rayleigh-Ritz costs as much as a product, so far from the goal it follows every second one only.
            steps = 2 if excesses[-1][1] > _FAR else 1
            if basis.shape[1] + steps * size > _MOST_BLOCKS * size:
                kept = rotation[:, : _RESTART_BLOCKS * size]
                basis, image, projected = basis @ kept, image @ kept, np.diag(values[: kept.shape[1]])
            directions = residuals[:, excess > 1]
            for step in range(steps):
                fresh = _orthonormal(directions, basis)
                if not fresh.size and step == 0:
                    return pairs, vectors, False
                if fresh.size:
                    directions = self._product(multiply, fresh)
                    cross = basis.T @ directions
                    projected = np.block([[projected, cross], [cross.T, fresh.T @ directions]])
                    basis, image = np.hstack([basis, fresh]), np.hstack([image, directions])

    def _product(self, multiply: Multiply, block: Array) -> Array:
        self.iterations += 1
        return multiply(block)

    def _hopeless(self, excesses: list[tuple[int, float]]) -> bool:
        """`excesses` has the iterations so far, and the worst residual over what is allowed, at each check."""
        if self._budget is None or len(excesses) < 5:
            return self.iterations >= _MOST_ITERATIONS
        (then, before), (now, excess) = excesses[-3], excesses[-1]
        gain_a_step = math.log(before / excess) / (now - then)
        return self.iterations > 2 * self._budget or gain_a_step * self._budget < math.log(excess)


def _polished(vectors: Array, images: Array) -> Eigenpairs:
    """Rayleigh-Ritz in float64 on float32 vectors and their products, whose rounding averages out."""
    vectors, images = vectors.astype(np.float64), images[:, : vectors.shape[1]].astype(np.float64)
    turn = np.linalg.inv(np.linalg.cholesky(vectors.T @ vectors)).T
    projected = turn.T @ (vectors.T @ images) @ turn
    values, rotation = np.linalg.eigh((projected + projected.T) / 2)
    values, turn = values[::-1], turn @ rotation[:, ::-1]
    vectors = vectors @ turn
    return Eigenpairs(values, vectors, 0, _relative(_norms(images @ turn - vectors * values), values), "iteration")


def _block_width(width: int, count: int) -> int:
    return min(width, count + max(6, count // 8))


def _iteration_budget(matrix: Operator, count: int) -> float:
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


def _first_block(width: int, count: int, start: Array | None, rng: np.random.Generator) -> Array:
    columns = rng.standard_normal((width, _block_width(width, count))) / math.sqrt(width)
    if start is not None:
        guess = start[:, :count]
        columns[:, : guess.shape[1]] *= _NUDGE
        columns[:, : guess.shape[1]] += guess
    # Random columns that nearly fill the space can be nearly dependent.
    return np.linalg.qr(columns)[0] if 2 * columns.shape[1] > width else columns


def _orthonormal(columns: Array, basis: Array | None) -> Array:
    """An orthonormal basis of what `columns` add to `basis`. Matrix products only: QR is several times slower."""
    columns = np.asarray(columns / np.maximum(_norms(columns), np.finfo(columns.dtype).tiny))
    for _ in range(3):
        if basis is not None:
            columns -= basis @ (basis.T @ columns)
        squares, directions = np.linalg.eigh(columns.T @ columns)
        independent = squares > (1e-12 if columns.dtype == np.float64 else 1e-5)
        columns = columns @ (directions[:, independent] / np.sqrt(squares[independent]))
        # Rounding is magnified only where the columns were nearly dependent.
        if squares[independent].min(initial=1) > 0.1:
            break
    return columns


def _norms(columns: Array) -> Array:
    return np.asarray(np.sqrt(np.einsum("ij,ij->j", columns, columns)))


def _relative(errors: Array, values: Array) -> float:
    return float(errors.max() / values[0]) if values[0] > 0 else 0.0
