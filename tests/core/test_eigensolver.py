import numpy as np
import pytest

from hybridpca.core.eigensolver import Operator, leading_eigenpairs


def with_spectrum(values, seed=0):
    vectors = np.linalg.qr(np.random.default_rng(seed).normal(size=(len(values), len(values))))[0]
    return (vectors * values) @ vectors.T, vectors


def solve(matrix, count, start=None, lapack=False, tolerance=1e-9):
    rough = matrix.astype(np.float32).__matmul__ if lapack else None
    operator = Operator(len(matrix), matrix.__matmul__, (lambda: matrix) if lapack else None, lapack, rough)
    return leading_eigenpairs(operator, count, start, tolerance, np.random.default_rng(0))


INDEX = np.arange(1.0, 601)
SPECTRA = {
    "slow decay": 1 / INDEX,
    "graded over twelve orders": 10 ** -(INDEX - 1).clip(max=12),
    "rank 4": (INDEX <= 4) / INDEX,
    "ties at the cut": 1 / np.ceil(INDEX / 7),
    "flat floor": np.where(INDEX <= 3, 10, 1 - INDEX / 3000),
    "zero": 0 * INDEX,
}


@pytest.mark.parametrize("lapack", [False, True])
@pytest.mark.parametrize("name", SPECTRA)
def test_finds_the_leading_pairs_and_reports_its_true_residual(name, lapack):
    values = SPECTRA[name]
    matrix, _ = with_spectrum(values)
    pairs = solve(matrix, 10, lapack=lapack)
    residual = np.linalg.norm(matrix @ pairs.vectors - pairs.vectors * pairs.values, axis=0).max()
    np.testing.assert_allclose(pairs.values, values[:10], rtol=0, atol=1e-12 * values[0])
    np.testing.assert_allclose(pairs.vectors.T @ pairs.vectors, np.eye(10), atol=1e-12)
    assert pairs.method != "unconverged"
    assert pairs.residual <= 1e-9
    assert pairs.residual == pytest.approx(residual / (values[0] or 1), abs=1e-13)


def test_case_9_warm_start_from_the_wrong_axes():
    matrix, start = np.diag([5.0, 4, 1, 9]), np.eye(4)[:, :2]
    powered = np.linalg.qr(np.linalg.matrix_power(matrix, 3) @ start)[0]
    assert np.allclose(np.diag(powered.T @ matrix @ powered), [5, 4])
    np.testing.assert_allclose(solve(matrix, 2, start).values, [9, 5])


@pytest.mark.parametrize("tolerance", [1e-6, 1e-9])
@pytest.mark.parametrize("lapack", [False, True])
@pytest.mark.parametrize("excess", [1.001, 1.05, 30])
def test_an_invariant_start_does_not_hide_a_new_direction(excess, lapack, tolerance):
    values = 1 / INDEX
    values[-1] = excess * values[9]
    matrix, vectors = with_spectrum(values)
    pairs = solve(matrix, 10, vectors[:, :10], lapack, tolerance)
    np.testing.assert_allclose(pairs.values, np.sort(values)[::-1][:10], rtol=0, atol=tolerance)


def test_a_warm_start_takes_fewer_steps():
    matrix, vectors = with_spectrum(1 / INDEX)
    assert solve(matrix, 10, vectors[:, :10]).iterations < solve(matrix, 10).iterations


def test_small_and_slow_problems_go_to_lapack():
    small, _ = with_spectrum(1 / INDEX[:30])
    slow, _ = with_spectrum(1 - INDEX / 1000)
    assert solve(small, 3, lapack=True)[2::2] == (0, "lapack")
    assert solve(slow, 10, lapack=True).method == "lapack"
    assert solve(with_spectrum(1 / INDEX)[0], 10, lapack=True).method == "iteration"
