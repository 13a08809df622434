"""Missing values, against pandas' pairwise covariance and the conditional Gaussian."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hybridpca import Batch, HybridPCA, Window, load_model, save_model
from tests.support import command, correlated, models_in, pipeline, seconds, svd_pca


def with_gaps(X, share, seed=0):
    return np.where(np.random.default_rng(seed).random(X.shape) < share, np.nan, X).astype(X.dtype)


def assert_is_pairwise_pca_of(model, X, tolerance=1e-9):
    frame = pd.DataFrame(X.astype(np.float64))
    variances = np.linalg.eigvalsh((frame - frame.median()).cov())[::-1]
    np.testing.assert_allclose(model.explained_variance, variances[: model.n_components], rtol=tolerance)
    np.testing.assert_allclose(model.mean, frame.mean(), rtol=1e-12, atol=tolerance)
    assert (model.n_samples, model.missing_values) == (len(X), np.isnan(X).sum())


@settings(max_examples=20)
@given(st.integers(0, 99), st.sampled_from([0, 1e8]), st.sampled_from([None, 4]))
def test_any_split_gives_the_pairwise_covariance(seed, offset, chunk_size):
    X, rng = with_gaps(correlated(3000, 9, offset=offset), 0.1, seed), np.random.default_rng(seed)
    X[:700, 2], X[2000:] = np.nan, correlated(1000, 9, 1, offset=offset)
    pca = HybridPCA(3, chunk_size=chunk_size)
    for part in np.split(X, np.sort(rng.integers(2, 3000, 4))):
        pca.partial_fit(part).components_  # noqa: B018  # it summarises what has been gathered
    assert_is_pairwise_pca_of(pca.model_, X, 1e-7 if offset else 1e-9)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "form", [np.asarray, pd.DataFrame, np.ma.masked_invalid, lambda X: da.from_array(X, (500, 30))]
)
def test_every_kind_of_input_may_have_gaps(form, dtype):
    X = with_gaps(correlated(2000, 80, dtype=dtype, offset=3), 0.05)
    assert_is_pairwise_pca_of(HybridPCA(4).fit(form(X)).model_, X, 1e-5 if dtype == np.float32 else 1e-9)


@pytest.mark.parametrize("solver", ["exact", "sketch"])
@pytest.mark.parametrize("standardize", [False, True])
def test_a_tenth_missing_leaves_the_leading_eigenvalues_within_two_percent(solver, standardize):
    X = correlated(20_000, 100)
    pca = HybridPCA(10, solver=solver, standardize=standardize).fit(with_gaps(X, 0.1))
    expected = svd_pca(X, standardize)[0][:10]
    np.testing.assert_allclose(pca.explained_variance_, expected, rtol=0.02)
    if not standardize:
        # Filling in the means would shrink them.
        assert svd_pca(np.nan_to_num(with_gaps(X, 0.1)))[0][0] < 0.9 * expected[0]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("options", [{}, {"solver": "sketch"}, {"chunk_size": 32}], ids=str)
def test_windows_with_and_without_gaps(clients, workers, options):
    X, times = correlated(3000, 70, offset=5), seconds(np.arange(3000) // 10)
    X[1000:2000] = with_gaps(X[1000:2000], 0.02)
    source, node, models = pipeline(3, Window("100s", "50s"), clients(workers) if workers else None, **options)
    scores = node.scores.sink_to_list()
    for rows in np.array_split(np.arange(3000), 23):
        source.emit(Batch(X[rows], times[rows]))
    node.flush()
    assert len(models) == 7 and all(np.isfinite(batch.spe).all() for batch in scores)
    for model in models:
        assert_is_pairwise_pca_of(model, X[(model.window_start <= times) & (times < model.window_end)])


def test_a_window_of_empty_rows_leaves_the_last_good_model():
    source, node, models = pipeline(2, Window("100rows"))
    for rows in (correlated(100, 5), np.full((100, 5), np.nan), correlated(100, 5)):
        source.emit(rows)
    node.flush()
    assert [model.window_end for model in models] == [100, 300]


def test_a_row_is_scored_as_the_values_that_it_has():
    X = correlated(5000, 6) * [1, 10, 100, 1, 1, 1]
    model, rows = HybridPCA(2, standardize=True).fit(X).model_, with_gaps(2 * X[:200], 0.3)
    scores, covariance = model.score(rows), np.cov(X.T)
    for row, score in zip(rows, scores.score, strict=True):
        present = np.isfinite(row)
        centred = (row - X.mean(axis=0))[present]
        distance = centred @ np.linalg.solve(covariance[np.ix_(present, present)], centred)
        # Each gap counts as much as a value would on average.
        np.testing.assert_allclose(score * model.limits.distance, distance + (~present).sum(), rtol=0.01, atol=1e-9)
    assert not model.contributions(rows)[np.isnan(rows)].any()
    np.testing.assert_allclose(model.score(rows[7]).spe, scores.spe[7])


@pytest.mark.parametrize("width", [20, 300])
def test_gaps_raise_no_alarms_and_hide_no_fault(width):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(9000, 4)) @ rng.normal(size=(4, width)) + 0.1 * rng.normal(size=(9000, width))
    model, later = HybridPCA(4).fit(X[:6000]).model_, with_gaps(X[6000:], 0.2)
    assert model.score(later).alarm.mean() < 0.02
    later[:, 3] += 3
    scores = model.score(later[np.isfinite(later[:, 3])])
    assert scores.alarm.mean() > 0.99 and scores.top_features[0][0] == "x3"


def sensors(rows, seed, noise=0.01):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(rows, 3)) @ np.random.default_rng(5).normal(size=(3, 8)) + noise * rng.normal(
        size=(rows, 8)
    )


@pytest.mark.parametrize("share", [0.001, 0.01, 0.1])
@pytest.mark.parametrize("seed", range(3))
def test_gaps_in_training_leave_the_small_variances_sharp(share, seed):
    X, later = with_gaps(sensors(2000, seed), share, seed), sensors(4000, 9)
    # The pairwise covariances alone would be far off.
    smallest = np.linalg.eigvalsh(pd.DataFrame(X).cov())[:5]
    assert abs(smallest - 1e-4).max() > 2e-4
    model = HybridPCA(3).fit(X).model_
    assert model.score(later).alarm.mean() < 0.025 and model.score(later + 0.1 * np.eye(8)[0]).alarm.mean() > 0.95


def test_limits_hold_with_few_rows_for_the_features():
    X = with_gaps(correlated(2400, 60), 0.1)
    assert HybridPCA(3).fit(X[:200]).model_.score(X[200:]).alarm.mean() < 0.04


@pytest.mark.parametrize("back", [4400, 4970, 4999])
def test_a_sensor_that_comes_back_floods_no_monitor(back):
    X = sensors(8000, 0, 0.1) + np.outer(np.sin(np.arange(8000) / 200), np.arange(5, 13))
    X[2000:back, 0], X[7500:, 0] = np.nan, X[7500:, 0] + 3
    source, node, _ = pipeline(3, Window("1000rows"), monitor=True)
    scores = node.scores.sink_to_list()
    source.emit(X)
    node.flush()
    alarms = np.concatenate([batch.alarm for batch in scores])
    assert alarms[2000:7500].mean() < 0.03 and alarms[7500:].all()


def test_case_13_some_gaps_an_empty_row_and_an_infinity(tmp_path):
    complete = correlated(5000, 8)
    X = with_gaps(complete, 0.05)
    X[10], X[20, 3] = np.nan, np.inf
    np.save(tmp_path / "rows.npy", X)
    options = ["--components", 3, "--no-standardize", "--window", "5000rows", "--store", tmp_path / "store"]
    said, missing = command("run", tmp_path / "rows.npy", *options), (~np.isfinite(X)).sum()
    assert f"Missing: {missing:,} values. 1 row had no value at all." in said
    for model in (HybridPCA(3).fit(X).model_, *models_in(tmp_path / "store")):
        np.testing.assert_allclose(model.explained_variance, svd_pca(complete)[0][:3], rtol=0.02)
        assert (model.missing_values, model.empty_rows) == (missing, 1)
        scores = model.score(X)
        assert np.isfinite(scores.components).all() and np.isfinite(scores.spe).all() and not scores.alarm[10]


def test_a_sensor_that_comes_on_later_raises_no_alarm(tmp_path):
    X = correlated(1000, 5, offset=100)
    save_model(HybridPCA(2, standardize=True).fit(X * [1, 1, np.nan, 1, 1]).model_, tmp_path)
    assert load_model(tmp_path).score(X).alarm.mean() < 0.05
