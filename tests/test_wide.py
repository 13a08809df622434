"""Far more features than rows, and matrices too large for one worker."""

import tracemalloc

import dask.array as da
import numpy as np
import pytest
import scipy.io

from hybridpca import HybridPCA, HybridPCAError, Window, load_model
from hybridpca.cluster import memory
from hybridpca.core.moments import Moments
from hybridpca.core.tiling import Tiling
from tests.support import assert_is_pca_of, command, correlated, pipeline


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("way", ["fit", "partial_fit", "dask", "stream", "command"])
@pytest.mark.slow
def test_fewer_rows_than_features_form_no_square_matrix(clients, tmp_path, way, dtype):
    rng = np.random.default_rng(0)
    X = (rng.normal(size=(60, 60)) / np.arange(1, 61) @ rng.normal(size=(60, 30_000)) + 100).astype(dtype)
    pca = HybridPCA(5, standardize=True)
    tracemalloc.start()
    if way == "stream":
        source, node, models = pipeline(5, Window("60rows", "20rows"), clients(2), standardize=True)
        source.emit(X)
        node.flush()
        model = models[2]
    elif way == "command":
        np.save(tmp_path / "rows.npy", X)
        command("fit", tmp_path / "rows.npy", "--components", 5, "--store", tmp_path / "store")
        model = load_model(tmp_path / "store")
    elif way == "partial_fit":
        model = [pca.partial_fit(batch) for batch in np.array_split(X, 25)][-1].model_
    else:
        model = pca.fit(da.from_array(X, (7, 10_000)) if way == "dask" else X).model_
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # One triangle would take 3.6 GB.
    assert peak < 1e9
    assert_is_pca_of(model, X, standardize=True)


def test_the_prostate_genes(shared):
    X = scipy.io.loadmat(shared / "prostate/Prostate-GE.mat")["X"]
    assert X.shape == (102, 5966)
    assert_is_pca_of(HybridPCA(20).fit(X).model_, X)


@pytest.mark.parametrize("decay", [0, 1e-12])
def test_windows_move_between_rows_and_moments(clients, decay):
    X = correlated(700, 100, offset=1e5)
    source, node, models = pipeline(3, Window("180rows", "60rows"), clients(2), decay=decay)
    for batch in np.array_split(X, 31):
        source.emit(batch)
    node.flush()
    for model in models:
        assert_is_pca_of(model, X[model.window_start : model.window_end])


def test_no_worker_holds_all_the_tiles_of_a_spread_matrix(clients, monkeypatch):
    monkeypatch.setattr(memory, "_MOST_WHOLE_WIDTH", 50)
    client, X = clients(3), correlated(900, 90) + 10 * (np.arange(90) // 30)
    source, node, models = pipeline(3, Window("600rows", "300rows"), client, chunk_size=30)
    held = []
    workers = client.cluster.workers.values()
    node.sink(lambda _: held.append([tiles_on(worker) for worker in workers]))
    source.emit(X)
    node.flush()
    # Each has two of its own. Dask may have copied another for a product.
    assert len(set().union(*held[-1])) == 6 and all(2 <= len(tiles) < 6 for tiles in held[-1])
    for model in models:
        assert_is_pca_of(model, X[model.window_start : model.window_end])


def tiles_on(worker):
    """The tiles that a worker has, told apart by their features' means."""
    tiles = [value for value in list(worker.data.values()) if isinstance(value, Moments)]
    return {(round(tile.mean[0]), round(tile.mean[-1])) for tile in tiles if len(tile.mean) in (30, 60)}


def test_many_cores_in_little_memory_are_no_reason_to_refuse():
    laptop = memory.Room(workers=32, bytes_each=8e9 / 32, pooled=True)
    assert memory.needs(Tiling(2000), 100, laptop).matrices < laptop.bytes_each
    with pytest.raises(HybridPCAError, match=r"each has 0\.2 GB"):
        memory.require_room(Tiling(2000), 100, laptop._replace(pooled=False))


def test_a_job_that_cannot_fit_is_refused_at_the_start():
    source, node, _ = pipeline(5, Window("1000000rows", "10000rows"))
    with pytest.raises(HybridPCAError, match=r"200,000 features in windows of 100 panes need about [\d,.]+ GB.*slide"):
        source.emit(np.zeros((2, 200_000), np.float32))
    node.close()
    with pytest.raises(HybridPCAError, match=r"need about [\d,.]+ GB.*more workers"):
        HybridPCA(5).fit(da.zeros((10**7, 10**6), chunks=(10**5, -1)))
