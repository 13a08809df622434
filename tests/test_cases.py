"""Inputs on which other tools fail, through the estimator and through windowed streams."""

import tracemalloc

import dask.array as da
import numpy as np
import pandas as pd
import pytest

from hybridpca import Batch, HybridPCA, Window
from hybridpca.core.rows import BLOCK_BYTES
from tests.support import assert_is_pca_of, correlated, pipeline, svd_pca


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["fit", "partial_fit", "dask", "dask in chunks", "stream", "cluster", "cluster in chunks"])
def fit(request, clients):
    """One model of all the rows, by each way there is to get one."""
    way = request.param
    chunks = {"chunk_size": 2} if way.endswith("in chunks") else {}

    def fit(X, components, cuts=(1, 1, 4, -1), **options):
        options |= chunks if X.shape[1] < 10 else {"chunk_size": X.shape[1] // 2} if chunks else {}
        batches = np.split(X, [min(cut % len(X), len(X) - 1) for cut in cuts])
        pca = HybridPCA(components, **options)
        if way == "fit":
            return pca.fit(X).model_
        if way.startswith("dask"):
            return pca.fit(da.from_array(X, chunks=(tuple(map(len, batches)), -1))).model_
        if way == "partial_fit":
            for batch in batches:
                pca.partial_fit(batch)
            return pca.model_
        client = clients(2) if way.startswith("cluster") else None
        source, node, models = pipeline(components, Window(f"{len(X)}rows"), client, **options)
        for batch in batches:
            source.emit(Batch(batch))
        node.flush()
        (model,) = models
        return model

    return fit


@pytest.mark.parametrize(("dtype", "offset"), [(np.float32, 1e4), (np.float64, 1e8)])
@pytest.mark.parametrize("cuts", [(), (1, 2, 3, 1000, 9999)])
@pytest.mark.parametrize("width", [3, 40])
def test_case_1_offset_data(rng, fit, dtype, offset, cuts, width):
    X = (rng.normal(size=(10_000, width)) * [3, 2, *[1] * (width - 2)] + offset).astype(dtype)
    naive = np.linalg.eigvalsh(X.T @ X / len(X) - np.outer(X.mean(0), X.mean(0)))[::-1]
    assert not np.allclose(naive, svd_pca(X)[0], rtol=1e-2)
    np.testing.assert_allclose(fit(X, 3, cuts).explained_variance, svd_pca(X)[0][:3], rtol=2e-6)


def test_case_2_tiny_deviations_around_large_means(rng, fit):
    X = rng.normal(size=(1000, 2)) * 1e-5 + [1e5, 2e5]
    model = fit(X, 2)
    assert_is_pca_of(model, X)
    np.testing.assert_allclose(model.explained_variance, 1e-10, rtol=0.2)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_case_3_a_spike_leaves_no_trace(clients, workers, dtype):
    X = correlated(600, 5, dtype=dtype)
    X[150] = 1e12
    source, node, models = pipeline(3, Window("300rows", "100rows"), clients(workers) if workers else None)
    source.emit(Batch(X))
    node.flush()
    assert [model.window_end for model in models] == list(range(100, 900, 100))
    for model in models:
        assert_is_pca_of(model, X[model.window_start : model.window_end])


@pytest.mark.parametrize("size", [1e19, 1e-25])
def test_case_4_float32_near_the_ends_of_its_range(fit, size):
    X = (correlated(500, 30, offset=1) * size).astype(np.float32)
    model = fit(X, 3)
    np.testing.assert_allclose(model.explained_variance, svd_pca(X)[0][:3], rtol=1e-6)
    scores = model.score(X)
    assert scores.t2.sum() == pytest.approx(3 * 499, rel=1e-5)
    assert scores.spe.sum() == pytest.approx(499 * svd_pca(X)[0][3:].sum(), rel=1e-4, abs=0)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_case_4_small_integers(rng, fit, dtype):
    X = rng.integers(0, np.iinfo(dtype).max, (2000, 4), dtype, endpoint=True)
    assert_is_pca_of(fit(X, 3), X)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_case_5_a_constant_beside_a_tiny_variation(rng, fit, dtype):
    X = np.column_stack([np.full(700, 14.62), rng.normal(size=700) * 1e-12]).astype(dtype)
    model = fit(X, 2, standardize=True)
    np.testing.assert_allclose(model.explained_variance, [1, 0], atol=1e-6)
    np.testing.assert_allclose(model.transform(X).std(0, ddof=1), [1, 0], atol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_case_7_whitening_beyond_the_rank(rng, fit, dtype):
    X = (rng.normal(size=(400, 2)) @ rng.normal(size=(2, 30)) + 100).astype(dtype)
    whitened = fit(X, 5, whiten=True).transform(X)
    np.testing.assert_allclose(whitened.std(0, ddof=1), [1, 1, 0, 0, 0], atol=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("rows", "rank", "width"), [(5, 4, 100), (300, 3, 8)])
def test_case_8_as_many_components_as_the_rank(rng, fit, dtype, rows, rank, width):
    X = (rng.uniform(-1, 1, (rows, rank)) @ rng.normal(size=(rank, width)) + 7).astype(dtype)
    model = fit(X, rank)
    scores = model.score(X)
    # Only the rows that lie farthest out along the components may alarm.
    assert np.isfinite(scores.t2).all() and not scores.alarm[scores.t2 <= np.quantile(scores.t2, 0.98)].any()
    assert 0.99999 < model.explained_variance_ratio.sum() <= 1


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_case_9_a_new_leading_direction(clients, chunk_size):
    def with_variances(variances):
        axes = np.diag(np.sqrt(3.5 * np.array(variances)))
        return np.vstack([axes, -axes])

    source, node, models = pipeline(2, Window("8rows"), clients(2), chunk_size=chunk_size)
    source.emit(Batch(np.vstack([with_variances([5, 4, 1, 0.5]), with_variances([5, 4, 1, 9])])))
    node.flush()
    np.testing.assert_allclose([model.explained_variance for model in models], [[5, 4], [9, 5]])


def test_case_10_tiny_and_empty_batches(fit):
    X = correlated(100, 8)
    assert_is_pca_of(fit(X, 5, cuts=(2, 2, 50, 99)), X)


@pytest.mark.slow
def test_case_11_a_large_read_only_memory_map(tmp_path):
    block = correlated(50_000, 200, dtype=np.float16)
    with open(tmp_path / "rows", "wb") as file:
        file.writelines([block.data] * 20)
    X = np.memmap(tmp_path / "rows", np.float16, "r", shape=(1_000_000, 200))
    source, node, models = pipeline(3, Window("1000000rows"))
    tracemalloc.start()
    fitted = HybridPCA(3).fit(X).model_
    source.emit(Batch(X))
    node.flush()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # As float32, the rows would take 800 MB.
    assert peak < 4 * BLOCK_BYTES
    assert np.array_equal(X[-50_000:], block)
    for model in (fitted, *models):
        np.testing.assert_allclose(model.explained_variance, svd_pca(block)[0][:3] * 49_999 * 20 / 999_999, rtol=1e-6)


def test_case_24_columns_go_by_name():
    frame = pd.DataFrame(correlated(200, 4), columns=list("abcd"))
    first, turned, lacking = frame[:100], frame[100:][list("dbac")], frame.drop(columns="c")
    pca = HybridPCA(2).partial_fit(first).partial_fit(turned)
    source, node, models = pipeline(2, Window("200rows"))
    source.emit(Batch(first))
    for call in (pca.partial_fit, pca.transform, pca.model_.score, lambda rows: source.emit(Batch(rows))):
        with pytest.raises(ValueError, match="lacks the feature 'c'"):
            call(lacking)
    source.emit(Batch(turned))
    node.flush()
    for model in (pca.model_, *models):
        assert_is_pca_of(model, frame.to_numpy())
        np.testing.assert_allclose(model.transform(turned), model.transform(frame[100:].to_numpy()))


@pytest.mark.parametrize("workers", [0, 2])
def test_case_16_signs_are_continuous(rng, clients, workers):
    source, node, models = pipeline(1, Window("50rows"), clients(workers) if workers else None)
    for slope in (-0.999, -1.001, -0.999, -1.2):
        source.emit(Batch(np.outer(rng.normal(size=50), [1, slope])))
    node.flush()
    assert [np.sign(model.components[0, 0]) for model in models] == [1, 1, 1, 1]


@pytest.mark.parametrize("way", ["partial_fit", "stream", "cluster", "buffered"])
def test_case_19_the_caller_reuses_its_buffer(clients, way):
    import streamz

    X, buffer = correlated(200, 4), np.empty((20, 4))
    pca = HybridPCA(2)
    source, node, models = pipeline(2, Window("200rows"), clients(2) if way == "cluster" else None)
    if way == "buffered":
        source = streamz.Stream(asynchronous=False)
        node = source.windowed_pca(2, Window("200rows"))
        models = node.sink_to_list()
    for batch in np.split(X, 10):
        buffer[:] = batch
        pca.partial_fit(buffer) if way == "partial_fit" else source.emit(Batch(buffer))
        buffer[:] = 1e9
    node.flush()
    assert_is_pca_of(pca.model_ if way == "partial_fit" else models[0], X)


def test_case_20_two_streams_of_equal_values_on_one_client(clients):
    batch = correlated(50, 4)
    streams = [pipeline(2, Window("200rows"), clients(2)) for _ in range(2)]
    for _ in range(8):
        for source, _, _ in streams:
            source.emit(Batch(batch))
    for _, node, models in streams:
        node.flush()
        assert len(models) == 2
        for model in models:
            assert_is_pca_of(model, np.tile(batch, (4, 1)))
