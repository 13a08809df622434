"""Hashing and t-SNE, through every interface."""

import json
import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from openTSNE import TSNE
from scipy.spatial.distance import pdist
from sklearn.datasets import load_digits
from sklearn.manifold import trustworthiness

from hybridpca import Batch, HybridPCA, Window, errors, load_model, save_model
from hybridpca.core.sample import Sampling
from hybridpca.errors import InputError, SettingError
from tests.support import command, correlated, pipeline, python


def hashing(width, columns, seed=0):
    return HybridPCA(columns, method="hashing", random_state=seed).fit(np.zeros((2, width))).model_


def documented_matrix(model):
    matrix, features = np.zeros((model.n_features, model.n_outputs)), np.arange(model.n_features)
    matrix[features, model.buckets[features % len(model.buckets)].astype(int)] = model.signs
    return matrix


@pytest.mark.parametrize(
    ("width", "columns"), [(1, 1), (8, 8), (52, 5), (251, 128), (590, 50), (3000, 128), (700, 300)]
)
def test_hashing_is_its_documented_matrix_and_uses_every_column(width, columns):
    model, X = hashing(width, columns), np.random.default_rng(0).normal(size=(70, width))
    expected = X @ documented_matrix(model)
    assert expected.shape == (70, columns)
    assert expected.any(axis=0).all()
    for rows in (X, np.asfortranarray(X), scipy.sparse.csr_array(X), X.astype(np.float32)):
        assert model.transform(rows).dtype == rows.dtype
        np.testing.assert_allclose(model.transform(rows), expected, atol=1e-4 if rows.dtype == np.float32 else 1e-12)
    np.testing.assert_allclose(model.transform(X[3]), expected[3], atol=1e-12)
    assert model.transform(X[:0]).shape == (0, columns)


@pytest.mark.parametrize("spacing", [1, 8, 16, 128])
def test_hashing_keeps_distances_as_well_as_a_gaussian_projection_whatever_the_layout(spacing):
    X = np.zeros((80, 8192))
    X[:, ::spacing] = np.random.default_rng(0).normal(size=X[:, ::spacing].shape)
    ratios = pdist(hashing(8192, 128).transform(X), "sqeuclidean") / pdist(X, "sqeuclidean")
    assert abs(ratios.mean() - 1) < 0.05
    assert ratios.std() < 1.2 * np.sqrt(2 / 128)


def test_hashing_follows_from_the_seed_alone():
    X = correlated(50, 300)
    first, second = (HybridPCA(16, method="hashing", random_state=3).fit(rows) for rows in (X, 7 + X[:9]))
    np.testing.assert_array_equal(first.transform(X), second.transform(da.from_array(X, chunks=20)).compute())
    assert not np.allclose(first.transform(X), hashing(300, 16, seed=4).transform(X))


def test_hashing_many_rows_counts_a_gap_as_nothing():
    X = np.ones((9000, 1000), np.float32)
    model = hashing(1000, 16)
    np.testing.assert_array_equal(model.transform(X), X @ documented_matrix(model))
    X[8500, 7] = np.nan
    np.testing.assert_array_equal(model.transform(X), np.nan_to_num(X) @ documented_matrix(model))


def test_a_hashing_stream_stores_one_model_and_scores_every_row(tmp_path):
    X = correlated(100, 40)
    source, node, models = pipeline(8, None, method="hashing", random_state=5)
    node.sink_to_snapshots(tmp_path)
    scored = node.scores.sink_to_list()
    source.emit(Batch(X[:30], ids=np.arange(30)))
    with pytest.raises(InputError, match="39 features"):
        source.emit(X[:, 1:])
    source.emit(X[30:])
    node.flush()
    assert [model.version for model in models] == [1]
    assert node.counts.rows == 100
    assert scored[0].ids.tolist() == list(range(30))
    np.testing.assert_array_equal(np.vstack([s.components for s in scored]), load_model(tmp_path).transform(X))
    np.testing.assert_array_equal(load_model(tmp_path).transform(X), hashing(40, 8, seed=5).transform(X))
    assert all(np.isnan(s.spe).all() and not s.alarm.any() and (s.model_version == 1).all() for s in scored)


def test_a_failing_sink_ends_a_hashing_stream():
    source, node, _ = pipeline(2, None, method="hashing")
    node.scores.sink(lambda scores: 1 / 0)
    for call in (lambda: source.emit(np.eye(3)), node.flush):
        with pytest.raises(ZeroDivisionError):
            call()


@pytest.mark.parametrize(
    ("components", "options", "message"),
    [
        (0.95, {}, "needs a count"),
        (4, {"standardize": True}, "standardize was given"),
        (4, {"solver": "sketch"}, "solver was given"),
        (4, {"decay": 0.5}, "decay was given"),
        (4, {"init": HybridPCA(1).fit(np.eye(5)).model_}, "init is of method 'pca'"),
        (4, {"init": hashing(5, 3)}, "hashes to 3 columns"),
    ],
)
def test_hashing_refuses_what_it_cannot_honour(components, options, message):
    with pytest.raises(SettingError, match=message):
        pipeline(components, None, method="hashing", **options)


def clusters(count, kinds, seed):
    centres, rng = 2 * np.random.default_rng(0).normal(size=(8, 20)), np.random.default_rng(seed)
    labels = rng.integers(kinds, size=count)
    return centres[labels] + rng.normal(size=(count, 20)), labels


def share_beside_own_kind(placed, labels):
    distances = np.linalg.norm(placed[:, None] - placed, axis=2) + np.diag(np.full(len(placed), np.inf))
    return (labels[distances.argmin(axis=1)] == labels).mean()


@pytest.fixture(scope="module")
def digits_map():
    return HybridPCA(20, method="tsne").fit(load_digits().data[::3])


def test_placed_rows_are_as_trustworthy_as_with_opentsne(digits_map):
    model, unseen = digits_map.model_, load_digits().data[1::3]
    reduced = (unseen - model.mean) @ model.components.T
    theirs = trustworthiness(reduced, TSNE(random_state=0).fit(model.anchors).transform(reduced))
    assert trustworthiness(reduced, model.transform(unseen)) > theirs - 0.02


def test_a_map_scores_as_its_pca_does_and_places_a_row_the_same_alone(digits_map):
    X = load_digits().data
    scores, plain = digits_map.model_.score(X), HybridPCA(20).fit(X[::3]).model_.score(X)
    np.testing.assert_allclose([scores.spe, scores.t2], [plain.spe, plain.t2], rtol=1e-7)
    np.testing.assert_allclose(digits_map.model_.transform(X[500]), scores.components[500], atol=1e-9)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(digits_map)).transform(X), scores.components)
    assert len(digits_map.get_feature_names_out()) == 2
    with pytest.raises(SettingError, match="cannot be turned back"):
        digits_map.inverse_transform(scores.components)


def test_the_map_stays_steady_between_windows_and_takes_in_a_new_cluster(clients):
    source, node, models = pipeline(10, Window("500rows"), clients(2), method="tsne")
    scored = node.scores.sink_to_list()
    for window, kinds in enumerate((6, 6, 6, 7)):
        for batch in np.split(clusters(500, kinds, window)[0], 5):
            source.emit(batch)
    node.flush()
    assert np.vstack([batch.components for batch in scored]).shape == (2000, 2)
    X, labels = clusters(700, 7, 9)
    centres = np.array([[m.transform(X[labels == kind]).mean(axis=0) for kind in range(6)] for m in models])
    # Windows share no rows, and still no cluster moves half way to its nearest neighbour.
    assert np.linalg.norm(np.diff(centres[:3], axis=0), axis=2).max() < pdist(centres[0]).min() / 2
    before, after = (np.median(m.transform(X[labels == 6]), axis=0) for m in models[2:])
    gaps = np.linalg.norm(centres[2] - before, axis=1).min(), np.linalg.norm(centres[3] - after, axis=1).min()
    assert gaps[0] < pdist(centres[3]).min() / 2 < gaps[1]


@pytest.mark.parametrize("options", [{}, {"solver": "sketch"}, {"chunk_size": 8}])
def test_the_sample_of_a_dask_array_is_bounded_and_covers_it(options, monkeypatch):
    monkeypatch.setattr("hybridpca.core.spec._MAP_ROWS", 100)
    X, labels = clusters(6000, 4, 0)
    computed = []
    lazy = da.from_array(X[np.argsort(labels)], chunks=(500, -1))
    lazy = lazy.map_blocks(lambda chunk: computed.append(len(chunk)) or chunk, meta=X[:0])
    model = HybridPCA(5, method="tsne", **options).fit(lazy).model_
    assert sum(computed) == 6000
    assert 90 <= len(model.anchors) <= 100
    assert share_beside_own_kind(model.transform(X[:300]), labels[:300]) > 0.97


def test_a_sample_does_not_depend_on_how_its_rows_arrive():
    X, sampling, sample = np.arange(50_000.0)[:, None], Sampling(500, 1), ()
    for start in range(0, len(X), 370):
        sample = sampling.pool(sample, sampling.draw(X[start : start + 370], start, min(start + 370, len(X))))
        assert len(sample) <= 500
    whole = sampling.rows(sampling.draw(X, 0, len(X)))
    assert len(np.setxor1d(sampling.rows(sample), whole)) <= 5
    assert np.ptp(np.histogram(whole, 10)[0]) <= 6


@pytest.mark.parametrize("X", [np.eye(2), np.eye(5), np.ones((30, 3)), np.repeat(np.eye(3), 20, axis=0)])
def test_few_or_equal_rows_give_a_finite_map(X):
    assert np.isfinite(HybridPCA(1, method="tsne").fit_transform(X)).all()


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(errors, "find_spec", lambda module: None)
    with pytest.raises(SettingError, match=r"hybridpca\[tsne\]"):
        pipeline(2, Window("9rows"), method="tsne")


@pytest.mark.parametrize(("method", "window", "width"), [("hashing", [], 4), ("tsne", ["--window", "150rows"], 2)])
def test_commands_write_what_the_stored_models_give(tmp_path, method, window, width):
    frame = pd.DataFrame(clusters(300, 4, 0)[0]).add_prefix("f")
    frame.to_parquet(tmp_path / "rows.parquet")
    shared, options = [tmp_path / "rows.parquet", "--store", tmp_path / "s"], ["--method", method, "--components", 4]
    command("run", *shared, *options, *window, "--out", tmp_path / "run.parquet")
    command("fit", *shared, *options)
    command("score", *shared, "--out", tmp_path / "score.csv")
    for output in (pd.read_parquet(tmp_path / "run.parquet"), pd.read_csv(tmp_path / "score.csv")):
        assert len(output) == 300
        assert output.spe.isna().all() == (method == "hashing")
        for version, rows in output.groupby("model_version"):
            expected = load_model(tmp_path / "s", int(version)).transform(frame.loc[rows.index])
            np.testing.assert_allclose(rows.filter(like="pc"), expected, atol=1e-6)
    described = json.loads(command("inspect", tmp_path / "s", "--json"))
    assert (described["method"], described["n_outputs"]) == (method, width)
    assert f"Version {described['version']}" in command("inspect", tmp_path / "s")


def test_a_consumer_of_either_method_imports_nothing_heavy(tmp_path, digits_map):
    for model in (digits_map.model_, hashing(64, 8)):
        save_model(model, tmp_path)
    script = f"""
import sys, numpy, hybridpca
for version in (1, 2):
    print(hybridpca.load_model({str(tmp_path)!r}, version).score(numpy.ones((9, 64))).components.shape)
print(sorted({{"dask", "numba", "openTSNE", "pandas", "scipy", "sklearn"}} & set(sys.modules)))
"""
    assert python("-c", script).stdout.split("\n")[:3] == ["(9, 2)", "(9, 8)", "[]"]
