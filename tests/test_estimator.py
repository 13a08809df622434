import pickle
from collections import Counter

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.datasets import make_classification
from sklearn.decomposition import PCA, IncrementalPCA
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from hybridpca import HybridPCA
from hybridpca.core import blas_threads
from tests.support import assert_is_pca_of, correlated


def beyond_the_rank(estimator):
    checks = [f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")]
    return dict.fromkeys(checks * (estimator.n_components is None), "Components without variance are arbitrary.")


@parametrize_with_checks(
    [HybridPCA(), HybridPCA(2, standardize=True, whiten=True), HybridPCA(0.9, chunk_size=3)],
    expected_failed_checks=beyond_the_rank,
)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("components", [None, 3, 0.8])
@pytest.mark.parametrize("shape", [(200, 12), (10, 40)])
def test_agrees_with_scikit_learn(components, shape):
    X = correlated(*shape)
    ours, theirs = HybridPCA(components).fit(X), PCA(components, svd_solver="full").fit(X)
    assert ours.n_components_ == theirs.n_components_
    for name in ("explained_variance_", "explained_variance_ratio_", "singular_values_", "mean_"):
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-10)
    np.testing.assert_allclose(ours.transform(X), theirs.transform(X), atol=1e-9)


@pytest.mark.parametrize("components", [8, 0.5])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_wide_data_iterates_in_threads_and_restores_blas(dtype, components):
    X, threads = correlated(2000, 700, dtype=dtype, offset=30), blas_threads.current()
    pca = HybridPCA(components, standardize=True).fit(X)
    assert_is_pca_of(pca.model_, X, standardize=True)
    assert pca.model_.convergence.method == "iteration"
    assert pca.components_.dtype == pca.mean_.dtype == pca.explained_variance_.dtype == np.float64
    assert blas_threads.current() == threads


def test_in_a_pipeline_with_data_frames():
    X, y = make_classification(400, 12, class_sep=3, random_state=0)
    frame = pd.DataFrame(X).add_prefix("f")
    steps = make_pipeline(HybridPCA(4).set_output(transform="pandas"), LogisticRegression()).fit(frame, y)
    assert steps.score(frame, y) > 0.95
    reduced = steps[0].transform(frame[frame.columns[::-1]])
    assert list(reduced) == list(steps[0].get_feature_names_out()) == [f"hybridpca{i}" for i in range(4)]
    np.testing.assert_allclose(reduced, steps[0].model_.transform(X))
    with pytest.raises(ValueError, match="lacks the feature 'f3'"):
        steps[0].transform(frame.drop(columns="f3"))


def counted_chunks(X, chunks, reads):
    def read(chunk, block_id=None):
        reads[block_id] += 1
        return chunk

    return da.from_array(X, chunks=chunks).map_blocks(read, meta=X[:0], name=f"read-{id(reads)}")


@pytest.mark.parametrize("chunk_size", [None, 4])
def test_case_15_a_dask_array_chunked_by_columns_is_read_once(chunk_size):
    X, reads = correlated(900, 10, offset=1e6), Counter()
    array = counted_chunks(X, (100, 3), reads)
    pca = HybridPCA(4, standardize=True, chunk_size=chunk_size).fit(array)
    assert_is_pca_of(pca.model_, X, standardize=True)
    reduced = pca.transform(array)
    restored = pca.inverse_transform(reduced)
    assert list(reads.values()) == [1] * 36
    np.testing.assert_allclose(reduced.compute(), pca.transform(X))
    np.testing.assert_allclose(restored.compute(), pca.inverse_transform(pca.transform(X)))


def test_case_15_a_dask_data_frame_of_unknown_length_with_an_empty_partition():
    frame, reads = pd.DataFrame(correlated(300, 5), columns=list("abcde")), Counter()

    def partition(start, stop):
        reads[start, stop] += 1
        return frame[start:stop]

    parts = [dask.delayed(partition)(*span) for span in [(0, 0), (0, 120), (120, 120), (120, 300)]]
    lazy = dd.from_delayed(parts, meta=frame[:0])
    pca = HybridPCA(3).fit(lazy)
    reduced = pca.transform(lazy[list("edcba")])
    assert list(reads.values()) == [1] * 4
    assert_is_pca_of(pca.model_, frame.to_numpy())
    assert pca.model_.feature_names == tuple("abcde")
    np.testing.assert_allclose(reduced.compute(), pca.transform(frame))


@pytest.mark.parametrize("chunk_size", [None, 5])
def test_on_a_cluster_and_then_in_memory(two_processes, chunk_size):
    X = correlated(1000, 12)
    with two_processes.as_current(), dask.config.set(scheduler=two_processes):
        pca = HybridPCA(3, chunk_size=chunk_size).fit(da.from_array(X[:600], chunks=(100, 12)))
        pca.partial_fit(X[600:700]).partial_fit(da.from_array(X[700:900], chunks=(50, 6)))
        stored = pickle.dumps(pca)
    assert_is_pca_of(pickle.loads(stored).partial_fit(X[900:]).model_, X)


def test_sparse_rows_give_the_dense_model():
    X = scipy.sparse.random(400, 9, density=0.2, random_state=0, format="csc")
    pca = HybridPCA(3).fit(X)
    assert_is_pca_of(pca.model_, X.toarray())
    np.testing.assert_allclose(pca.transform(X), pca.transform(X.toarray()))


@pytest.mark.parametrize("rows", [10, 100_000])
def test_a_refused_batch_loses_nothing(rows):
    X, bad = correlated(100, 4), correlated(rows, 4)
    bad[-1, 0] = 1e200
    pca = HybridPCA(2).partial_fit(X[:50])
    for method in (pca.partial_fit, pca.fit):
        with pytest.raises(ValueError, match=f"Row {rows - 1}, column 0"):
            method(bad)
    with pytest.raises(ValueError, match="3 features"):
        pca.partial_fit(X[:, :3])
    assert_is_pca_of(pca.partial_fit(X[50:]).model_, X)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_components": 0}, "at least 1"),
        ({"n_components": 1.5}, "share of the variance"),
        ({"n_components": 9}, "only 4 features"),
        ({"n_components": 4}, "at least 4 rows"),
        ({"solver": "magic"}, "'exact'"),
        ({"chunk_size": 0}, "chunk_size is 0"),
    ],
)
def test_bad_options_are_explained(options, message):
    pca = HybridPCA(**options)
    with pytest.raises(ValueError, match=message):
        pca.fit(correlated(3, 4))
    with pytest.raises(NotFittedError):
        pca.transform(correlated(3, 4))


def test_it_stands_in_for_incremental_pca():
    X = correlated(900, 12, offset=3)
    labels = X[:, 0] > 3
    # With one batch, IncrementalPCA is exact too.
    ours, theirs = (kind(4, batch_size=900, copy=True).fit(X) for kind in (HybridPCA, IncrementalPCA))
    for name in ("components_", "singular_values_", "explained_variance_ratio_", "mean_", "var_", "noise_variance_"):
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-8, err_msg=name)
    np.testing.assert_allclose(ours.get_covariance(), theirs.get_covariance(), atol=1e-8)
    np.testing.assert_allclose(ours.get_precision(), theirs.get_precision(), atol=1e-6)
    grid = {"pca__n_components": [2, 6], "pca__whiten": [False, True], "pca__batch_size": [900]}
    found = [
        GridSearchCV(Pipeline([("pca", kind()), ("classifier", RidgeClassifier())]), grid, cv=2).fit(X, labels)
        for kind in (HybridPCA, IncrementalPCA)
    ]
    np.testing.assert_allclose(*(search.cv_results_["mean_test_score"] for search in found))
