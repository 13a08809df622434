"""The sketch captures what it is asked to, and says truly how much."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest

from hybridpca import Batch, HybridPCA, Window, load_model
from hybridpca.errors import InputError
from tests.support import assert_is_pca_of, centred, command, correlated, pipeline, seconds

ROWS, WIDTH, K = 200_000, 120, 10


@pytest.fixture(scope="module")
def base():
    return correlated(ROWS, WIDTH, dtype=np.float32)


def captured(model, X):
    """The variance along the model's components, as a share of that along the exact ones."""
    rows = centred(X) / model.scale
    scatter = rows.T @ rows
    best = np.linalg.eigvalsh(scatter)[-model.n_components :].sum()
    return np.trace(model.components @ scatter @ model.components.T) / best


def kind_of_data(kind, base):
    rng, row = np.random.default_rng(1), np.arange(ROWS)[:, None]
    directions = np.linalg.qr(rng.normal(size=(WIDTH, 4)))[0].T
    made = {
        "offset": lambda: base + 1e4,
        "drifting": lambda: np.where(row < ROWS // 3, base, base[:, ::-1]) + 3 * row / ROWS * directions[0],
        "heavy tails": lambda: base * rng.standard_t(2.5, (ROWS, 1)),
        "flat floor": lambda: rng.normal(size=base.shape) + rng.normal(size=(ROWS, 4)) * [9, 5, 2, 1] @ directions,
        "periodic": lambda: base + np.sin(2 * np.pi * row / [2, 32, 49, 4096]) @ directions,
        "autocorrelated": lambda: np.repeat(base[: ROWS // 100], 100, axis=0) + 0.1 * base,
        "a burst": lambda: base * np.where(abs(row - 70_000) < 1000, 100, 1),
    }
    return made[kind]().astype(np.float32)


KINDS = ["offset", "drifting", "heavy tails", "flat floor", "periodic", "autocorrelated"]


@pytest.mark.parametrize("kind", KINDS)
def test_fit_reaches_its_accuracy_with_exact_means_and_variances(base, kind):
    X = kind_of_data(kind, base)
    model = HybridPCA(K, solver="sketch", standardize=kind == "offset").fit(X).model_
    assert 0.99 <= model.accuracy <= 1 and captured(model, X) >= 0.99
    assert model.accuracy < 1 or kind == "flat floor"
    assert model.accuracy <= captured(model, X) + 0.003
    np.testing.assert_allclose(model.mean, X.mean(0, dtype=float), rtol=1e-9, atol=1e-6)
    variances = X.var(0, ddof=1, dtype=float)
    assert model.total_variance == pytest.approx((variances / model.scale**2).sum(), rel=1e-6)


@pytest.mark.parametrize("kind", [*KINDS, "a burst"])
@pytest.mark.slow
def test_a_stream_does_not_overstate_its_accuracy(base, kind):
    X = kind_of_data(kind, base)
    source, node, models = pipeline(K, Window(f"{ROWS}rows"), solver="sketch")
    for batch in np.array_split(X, 300):
        source.emit(batch)
    assert models[0].accuracy <= captured(models[0], X) + 0.003
    assert captured(models[0], X) > 0.98 or kind == "a burst"
    node.flush()


@pytest.mark.parametrize("places", ["together", "spread", "evenly"])
def test_a_direction_that_twenty_rows_in_half_a_million_carry(places):
    rng = np.random.default_rng(0)
    X = correlated(500_000, 40, dtype=np.float32)
    rare = {"together": 123_456 + np.arange(20), "spread": rng.choice(500_000, 20), "evenly": 122 * np.arange(20)}
    X[rare[places], 7] += 400
    assert not np.isin(rng.choice(500_000, 4096), rare[places]).any()
    pca = HybridPCA(3, solver="sketch").fit(X)
    assert abs(pca.components_[0, 7]) > 0.99
    assert pca.explained_variance_[0] == pytest.approx(20 * 400**2 / 500_000, rel=0.25)


@pytest.mark.parametrize("way", ["partial_fit", "dask", "fortran", "float64", "int16", "frame", "huge", "chunks"])
def test_every_kind_of_input(base, way):
    pca, X = HybridPCA(K, solver="sketch", chunk_size=50 if way == "chunks" else None), base
    if way == "partial_fit":
        for batch in np.array_split(X, 777):
            pca.partial_fit(batch)
    else:
        X = {"float64": X.astype(float) + 1e9, "int16": (X * 1000).astype(np.int16), "huge": X * 1e19}.get(way, X)
        wrap = {"dask": lambda X: da.from_array(X, (30_000, 50)), "fortran": np.asfortranarray, "frame": pd.DataFrame}
        pca.fit(wrap.get(way, np.asarray)(X))
    assert pca.n_samples_seen_ == ROWS
    assert 0.99 < pca.model_.accuracy < 1 and 0.99 < captured(pca.model_, X) < 0.99999


def test_a_seed_reproduces_the_sketch_on_any_number_of_workers(base, tmp_path):
    np.save(tmp_path / "rows.npy", base)
    for name, seed, workers in [("a", 1, 0), ("b", 1, 3), ("c", 2, 0)]:
        options = ["--solver", "sketch", "--components", K, "--seed", seed, "--workers", workers]
        command("run", tmp_path / "rows.npy", "--window", "50000rows", *options, "--store", tmp_path / name)
    a, b, c = (load_model(tmp_path / name).components for name in "abc")
    assert np.allclose(a, b, atol=1e-6) and not np.allclose(a, c, atol=1e-3)
    first, again = (HybridPCA(K, solver="sketch", random_state=5).fit(base).components_ for _ in range(2))
    np.testing.assert_array_equal(first, again)


def test_the_command_refines_a_sketch_that_falls_short(base, tmp_path):
    X = kind_of_data("flat floor", base)
    np.save(tmp_path / "rows.npy", X)
    options = ["--solver", "sketch", "--components", K, "--no-standardize", "--workers", 2]
    command("fit", tmp_path / "rows.npy", *options, "--accuracy", 0.998, "--store", tmp_path / "store")
    assert min(load_model(tmp_path / "store").accuracy, captured(load_model(tmp_path / "store"), X)) >= 0.998


def test_a_stream_adapts_to_hard_data(base, clients):
    X = kind_of_data("flat floor", base)
    source, node, models = pipeline(K, Window(f"{ROWS}rows"), clients(2), solver="sketch", accuracy=0.995)
    for _ in range(4):
        source.emit(X)
    node.flush()
    assert models[0].accuracy < 0.995 <= min(models[-1].accuracy, captured(models[-1], X))


@pytest.mark.parametrize("width", [8, 150])
def test_a_slow_stream_stays_exact(clients, width):
    X = correlated(3000, width, offset=1e6)
    source, node, models = pipeline(4, Window("2000rows", "100rows"), clients(2), solver="sketch")
    for batch in np.array_split(X, 23):
        source.emit(batch)
    node.flush()
    for model in models[::6]:
        assert model.accuracy == 1
        assert_is_pca_of(model, X[model.window_start : model.window_end])


LARGE_BATCH = 5000


@pytest.mark.parametrize("kind", [*KINDS, "a burst"])
@pytest.mark.slow
def test_large_batches_are_folded_as_they_come_and_stay_honest(base, kind):
    X = kind_of_data(kind, base)
    source, node, models = pipeline(K, Window(f"{ROWS}rows"), solver="sketch")
    buffer = np.empty_like(X[:LARGE_BATCH])
    for batch in np.split(X, ROWS // LARGE_BATCH):
        buffer[:] = batch
        source.emit(buffer)
    node.flush()
    assert models[0].n_samples == ROWS
    assert models[0].accuracy <= captured(models[0], X) + 0.003
    assert captured(models[0], X) > 0.98 or kind == "a burst"
    np.testing.assert_allclose(models[0].total_variance, centred(X).var(axis=0, ddof=1).sum(), rtol=1e-6)


@pytest.mark.parametrize("scored", [False, True])
def test_folding_on_arrival_refuses_a_bad_batch_whole_and_copes_with_huge_and_late_rows(base, clients, scored):
    X, times = base[:100_000].copy(), seconds(np.arange(100_000) // 2000 + 60)
    X[70_000] *= 1e25
    source, node, models = pipeline(K, Window("1min"), clients(2), solver="sketch", standardize=True)
    scores = node.scores.sink_to_list() if scored else []
    for start in range(0, len(X), LARGE_BATCH):
        rows = slice(start, start + LARGE_BATCH)
        spoiled = X[rows].astype(np.float64)
        spoiled[4999, 3] = 1e200
        with pytest.raises(InputError, match="Row 4999, column 3"):
            source.emit(Batch(spoiled, times[rows]))
        source.emit(Batch(X[rows], times[rows]))
    source.emit(Batch(X[:LARGE_BATCH], seconds(np.zeros(LARGE_BATCH))))
    node.flush()
    assert (len(models), models[0].n_samples, node.counts.late) == (1, len(X), LARGE_BATCH)
    assert sum(map(len, scores)) == scored * (len(X) + LARGE_BATCH)
    np.testing.assert_allclose(models[0].scale, X.astype(float).std(axis=0, ddof=1), rtol=1e-6)
    np.testing.assert_allclose(
        models[0].mean / models[0].scale, X.mean(axis=0, dtype=float) / models[0].scale, atol=1e-6
    )
