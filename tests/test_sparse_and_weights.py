import tracemalloc

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from scipy.sparse.linalg import LinearOperator, svds

from hybridpca import Batch, HybridPCA, HybridPCAError, Window
from tests.support import assert_is_pca_of, correlated, pipeline


def sparse(rows, width, density):
    X = scipy.sparse.random_array((rows, width), density=density, format="csr", rng=0)
    return X.multiply(1 / np.sqrt(np.arange(1, width + 1))).tocsr()


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array, lambda X: da.from_array(X, (70, -1))])
@pytest.mark.parametrize("shape", [(400, 6), (20, 90)])
def test_case_12_weights_equal_repeated_rows(form, shape):
    X, weights = correlated(*shape, offset=1e4), np.resize([1, 2, 0, 3], shape[0])
    assert_is_pca_of(HybridPCA(3).fit(form(X), sample_weight=weights).model_, X.repeat(weights, axis=0))
    pca = HybridPCA(3).partial_fit(X[:8]).partial_fit(form(X[8:]), sample_weight=weights[8:])
    assert_is_pca_of(pca.model_, np.vstack([X[:8], X[8:].repeat(weights[8:], axis=0)]))


def test_weights_with_gaps_and_fractions():
    X, weights = correlated(300, 5), np.resize([1, 2, 0, 3], 300)
    fractions = np.random.default_rng(0).random(300)
    covariance = np.cov(X.T, aweights=fractions, ddof=0) * fractions.sum() / (fractions.sum() - 1)
    variances = HybridPCA().fit(X, sample_weight=fractions).explained_variance_
    np.testing.assert_allclose(variances, np.linalg.eigvalsh(covariance)[::-1])
    X[::7, 1] = np.nan
    weighted, repeated = HybridPCA(3).fit(X, sample_weight=weights), HybridPCA(3).fit(X.repeat(weights, axis=0))
    np.testing.assert_allclose(weighted.explained_variance_, repeated.explained_variance_)


@pytest.mark.parametrize(("weights", "message"), [([1, 2], "one weight a row"), ([1, -1, 1], "-1"), ([0] * 3, "zero")])
def test_bad_weights_are_refused(weights, message):
    with pytest.raises(HybridPCAError, match=message):
        HybridPCA(1).fit(np.eye(3), sample_weight=weights)


@pytest.mark.parametrize("chunk_size", [None, 64])
@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("forms", ["ssss", "dddd", "sdsd", "ssds"])
def test_case_14_sparse_dense_and_alternating_give_one_model(forms, standardize, chunk_size):
    # One column is full, and far from zero.
    X = scipy.sparse.hstack([sparse(1200, 150, 0.01), correlated(1200, 1, offset=1e6)], "csr")
    parts = [X[at * 300 :][:300] if form == "s" else X[at * 300 :][:300].toarray() for at, form in enumerate(forms)]
    pca = HybridPCA(4, standardize=standardize, chunk_size=chunk_size)
    source, node, models = pipeline(4, Window("1200rows"), standardize=standardize)
    for part in parts:
        pca.partial_fit(part)
        source.emit(Batch(part))
    node.flush()
    for model in (pca.model_, *models):
        assert_is_pca_of(model, X.toarray(), standardize)
        np.testing.assert_allclose(model.score(X).spe, model.score(X.toarray()).spe, rtol=1e-6, atol=1e-9)


def test_a_model_takes_any_sparse_format_and_one_row():
    X = sparse(200, 30, 0.2)
    model = HybridPCA(3).fit(X).model_
    np.testing.assert_allclose(model.transform(X.todok()), model.transform(X.toarray()))
    np.testing.assert_allclose(model.transform(X[5]), model.transform(X.toarray())[5])


def test_wide_sparse_rows_are_never_made_dense():
    X = sparse(20_000, 50_000, 2e-4)
    tracemalloc.start()
    pca = HybridPCA(3).fit(X)
    reduced = pca.transform(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # The rows would take 8 GB, and their covariance 20.
    assert peak < 300e6
    mean = X.mean(axis=0)
    centred = LinearOperator(X.shape, lambda v: X @ v - mean @ v, lambda u: X.T @ u.ravel() - mean * u.sum())
    expected = svds(centred, 3, return_singular_vectors=False, rng=0)[::-1] ** 2 / 19_999
    np.testing.assert_allclose(pca.explained_variance_, expected, rtol=1e-7)
    np.testing.assert_allclose(reduced.var(axis=0, ddof=1), expected, rtol=1e-7)
