"""Limits, contributions, lags and alignment of single models."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.linalg

from hybridpca import HybridPCA, Window, load_model, save_model
from hybridpca.core.folds import calibration_by_folds
from hybridpca.core.solve import solve_whole, whole_covariance
from hybridpca.core.spec import PCASpec
from hybridpca.core.summarise import summarise
from hybridpca.errors import InputError, SettingError
from tests.support import assert_is_pca_of, command, correlated, pipeline, svd_pca


def heavy_tailed(rows, width):
    return correlated(rows, width) / np.sqrt(np.random.default_rng(1).chisquare(4, (rows, 1)))


@pytest.mark.parametrize(
    ("rows", "width", "options"),
    [
        (3000, 20, {}),
        (3000, 20, {"false_alarm_rate": 0.05}),
        (600, 700, {}),
        (3000, 300, {"standardize": True}),
        (3000, 300, {"chunk_size": 128}),
        (40_000, 100, {"solver": "sketch"}),
        (40_000, 300, {"solver": "sketch"}),
    ],
)
@pytest.mark.parametrize("make", [correlated, heavy_tailed])
def test_unseen_rows_alarm_at_the_stated_rate(rows, width, options, make):
    X, rate = make(rows + 10_000, width), options.get("false_alarm_rate", 0.01)
    model = HybridPCA(10, **options).fit(X[:rows]).model_
    assert rate / 3 < model.score(X[rows:]).alarm.mean() < 2.2 * rate


def test_textbook_limits_are_far_off_on_those_heavy_tails():
    X = heavy_tailed(13_000, 20)
    assert HybridPCA(10, limits="textbook").fit(X[:3000]).model_.score(X[3000:]).alarm.mean() > 0.08


def test_a_rate_beyond_the_sample_is_extrapolated():
    X = correlated(102_000, 10)
    model = HybridPCA(3, false_alarm_rate=1e-4).fit(X[:2000]).model_
    assert model.limits.distance > model.score(X[:2000]).score.max() * model.limits.distance
    assert model.score(X[2000:]).alarm.mean() < 4e-4


@pytest.mark.parametrize(("width", "folds"), [(12, 10), (300, 5)])
def test_folds_score_as_models_fitted_without_them_do(width, folds):
    X, spec = correlated(500, width, offset=50), PCASpec(3)
    moments, expected = summarise(X), []
    for held in np.split(np.arange(500), folds):
        others = np.delete(X, held, axis=0)
        rows, (variances, components) = X[held] - others.mean(axis=0), svd_pca(others)
        squares = (rows @ components.T) ** 2
        t2, spe = (squares / variances)[:, :3].sum(axis=1), squares[:, 3:].sum(axis=1)
        expected.append((squares / variances).sum(axis=1, keepdims=True) if folds == 10 else np.column_stack([t2, spe]))
    model, sample = solve_whole(moments, spec), spec.sampling(width).draw(X, 0, 500)
    (part,) = calibration_by_folds(whole_covariance(moments), model, sample, spec=spec).parts
    found = part.relative * (1 if folds == 10 else [3, model.residual_variance])
    np.testing.assert_allclose(found, np.concatenate(expected), rtol=0.02, atol=0.02)


def test_limits_are_the_same_through_dask_and_partial_fit_and_travel_in_the_snapshot(tmp_path):
    X = heavy_tailed(5000, 20)
    model, in_parts = HybridPCA(4).fit(X).model_, HybridPCA(4)
    for batch in np.array_split(X, 77):
        in_parts.partial_fit(batch)
    for other in (in_parts, HybridPCA(4).fit(da.from_array(X, chunks=(333, -1)))):
        assert other.model_.limits.distance == pytest.approx(model.limits.distance)
    save_model(model, tmp_path)
    np.testing.assert_array_equal(load_model(tmp_path).score(X).score, model.score(X).score)


def test_a_pickled_estimator_has_its_limits_but_no_input_rows():
    X = heavy_tailed(5000, 20)
    stored = pickle.dumps(HybridPCA(4).fit(X[:4990]))
    assert X[1234].tobytes() not in stored
    restored, whole = pickle.loads(stored), HybridPCA(4).fit(X).model_
    assert restored.model_.limits == HybridPCA(4).fit(X[:4990]).model_.limits
    assert restored.partial_fit(X[4990:]).model_.limits.distance == pytest.approx(whole.limits.distance, rel=0.05)


def test_the_mean_error_rule():
    X = heavy_tailed(2000, 20)
    scores = HybridPCA(4, limits="mean-error").fit(X).model_.score(X)
    assert scores.alarm.any()
    np.testing.assert_array_equal(scores.alarm, scores.spe > 3 * scores.spe.mean())


def test_a_small_break_of_a_tight_relation_alarms():
    X = np.random.default_rng(0).normal(size=(3000, 12))
    X[:, 1] = X[:, 0] + 0.01 * X[:, 1]
    row = np.eye(12)[1] / 5
    assert HybridPCA(5).fit(X).model_.score(row).alarm
    assert not HybridPCA(5, limits="textbook").fit(X).model_.score(row).alarm


def test_a_flag_that_is_set_in_one_stretch_does_not_blind_the_model():
    X = np.column_stack([correlated(2000, 6), np.arange(2000) // 60 == 7])
    assert HybridPCA(3).fit(X).model_.score([8, 0, 0, 0, 0, 0, 0]).alarm


@pytest.mark.parametrize("value", [0, 1e-9, 14.62, 1e9])
@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("width", [8, 300])
def test_case_6_a_constant_column_moves(value, standardize, width):
    X = np.column_stack([correlated(2000, width), np.full(2000, value)])
    model = HybridPCA(3, standardize=standardize).fit(X).model_
    moved = np.append(model.mean[:-1], 1.05 * value or 1)
    scores = model.score(moved)
    assert scores.alarm and np.isfinite(scores.score) and scores.top_features[0] == f"x{width}"
    assert not model.score(model.mean.astype(np.float32)).alarm


def test_case_18_the_point_off_the_line():
    along = np.linspace(-3, 3, 200)
    X = np.vstack([np.column_stack([along, along + np.random.default_rng(0).normal(0, 0.05, 200)]), [0.5, -0.5]])
    model = HybridPCA(1).fit(X).model_
    scores = model.score(X)
    assert scores.spe.argmax() == scores.score.argmax() == 200 and scores.alarm[200]
    np.testing.assert_allclose([model.score(row).score for row in X], scores.score)


@pytest.mark.parametrize("align", [False, True])
def test_case_17_components_that_swap_places(align):
    white = scipy.linalg.hadamard(64)[:, 1:4]
    source, node, models = pipeline(2, Window("64rows"), align=align)
    for variances in ([1.01, 1, 0.1], [1, 1.01, 0.1], [1.01, 1, 0.1]):
        source.emit(white * np.sqrt(variances))
    node.flush()
    row = np.array([1.0, 2, 3])
    np.testing.assert_allclose([abs(m.transform(row)) for m in models], [[1, 2], [1, 2] if align else [2, 1], [1, 2]])
    scores = models[1].score(row)
    np.testing.assert_allclose([scores.spe, scores.t2], [9, (1 + 4 / 1.01) * 63 / 64])
    np.testing.assert_allclose(models[1].inverse_transform(scores.components), [1, 2, 0], atol=1e-12)
    assert models[0].drift is None and models[1].drift < 1e-4


def test_drift_is_the_largest_principal_angle(tmp_path):
    source, node, _ = pipeline(3, Window("200rows"), align=True)
    node.sink_to_snapshots(tmp_path)
    source.emit(correlated(400, 10))
    node.flush()
    first, second = load_model(tmp_path, 1), load_model(tmp_path, 2)
    angles = scipy.linalg.subspace_angles(first.components.T, second.components.T)
    assert second.drift == pytest.approx(np.degrees(angles.max()))
    best = scipy.linalg.orthogonal_procrustes(second.components.T, first.components.T)[0]
    np.testing.assert_allclose(second.rotation, best, atol=1e-9)


@pytest.mark.parametrize("width", [10, 2000])
def test_the_biased_sensor_is_named_first(width):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3020, 4)) @ rng.normal(size=(4, width)) + 0.1 * rng.normal(size=(3020, width))
    frame = pd.DataFrame(X).add_prefix("s")
    model, rows = HybridPCA(4).fit(frame[:3000]).model_, frame[3000:].copy()
    rows.loc[3010:, "s7"] += 4
    scores, shares = model.score(rows[rows.columns[::-1]]), model.contributions(rows)
    assert [named[:1] for named in scores.top_features[10:]] == [("s7",)] * 10
    assert [len(named) for named in scores.top_features] == (3 * scores.alarm).tolist()
    assert (shares >= 0).all() and np.allclose(shares.sum(axis=1), 1) and (shares[10:].argmax(axis=1) == 7).all()


def test_a_fault_along_a_component_is_blamed_on_that_components_features():
    X = np.random.default_rng(0).normal(size=(2000, 300)) / 10
    X[:, [5, 9]] += np.random.default_rng(1).normal(size=(2000, 1)) * [4, 2]
    scores = HybridPCA(1).fit(X).model_.score(X[0] + 10 * (4 * np.eye(300)[5] + 2 * np.eye(300)[9]))
    assert scores.top_features[:2] == ("x5", "x9")


def with_two_lags(X):
    return np.hstack([X[2:], X[1:-1], X[:-2]])


@pytest.mark.parametrize("workers", [0, 2])
def test_lags_reach_across_files_and_workers(tmp_path, workers):
    X = correlated(400, 4).cumsum(axis=0)
    for index, part in enumerate(np.split(X, [1, 2, 150, 151])):
        np.save(tmp_path / f"{index}.npy", part)
    shared = [tmp_path / "*.npy", "--store", tmp_path / "s", "--workers", workers]
    command("fit", *shared, "--lags", 2, "--components", 5, "--no-standardize")
    model = load_model(tmp_path / "s")
    assert_is_pca_of(model, with_two_lags(X))
    command("score", *shared, "--out", tmp_path / "out.parquet")
    output = pd.read_parquet(tmp_path / "out.parquet")
    np.testing.assert_allclose(output.filter(like="pc")[2:], (with_two_lags(X) - model.mean) @ model.components.T)
    np.testing.assert_allclose(output.score, model.score(X).score)
    assert model.score(X[9], before=X[:9]).score == pytest.approx(output.score[9])
    assert model.contributions(X).shape == model.inverse_transform(model.transform(X)).shape == X.shape
    assert "[-1]" in command("inspect", tmp_path / "s")
    with pytest.raises(InputError, match="needs the 2 before it"):
        model.score(X[9])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"false_alarm_rate": 1}, "For 1%, give 0.01"),
        ({"limits": "tight"}, "'textbook'"),
        ({"lags": -1}, "lags is -1"),
        ({"smooth": 3}, "monitor=True"),
        ({"monitor": True, "accept_after": "5min"}, "1500rows"),
        ({"monitor": True, "smooth": 0}, "smooth is 0"),
        ({"monitor": True, "method": "hashing"}, "monitor was given"),
        ({"lags": 1, "init": HybridPCA(1).fit(np.eye(3)).model_}, "init has 0 lags"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(SettingError, match=message):
        pipeline(2, Window("100rows"), **options)
