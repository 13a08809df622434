"""device="cuda", on a GPU if there is one, and otherwise on a stand-in for CuPy."""

import dask.array as da
import numpy as np
import pytest
import scipy.sparse

from hybridpca import HybridPCA, Window, errors, load_model
from hybridpca.core import devices
from hybridpca.core.devices import device_of, moved_to, require_device, to_host
from hybridpca.core.moments import merge
from hybridpca.core.summarise import summarise
from hybridpca.core.tiling import Tiling
from hybridpca.errors import SettingError
from tests import host_cupy
from tests.support import assert_is_pca_of, command, correlated, pipeline


@pytest.fixture(autouse=True)
def cuda(monkeypatch):
    try:
        require_device("cuda")
    except SettingError:
        host_cupy.install(monkeypatch)


@pytest.fixture(params=["built for float64", "built for float32"])
def either_gpu(request, monkeypatch):
    monkeypatch.setattr("hybridpca.core.summarise.prefers_float64", lambda device: "64" in request.param)


@pytest.mark.usefixtures("either_gpu")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("rows", "width"), [(20_000, 3), (20_001, 70), (3000, 600)])
@pytest.mark.parametrize("standardize", [False, True])
def test_a_fit_is_exact(rows, width, dtype, standardize):
    X = correlated(rows, width, dtype=dtype, offset=1e3)
    X[:, 0] *= 30
    X[:, 1] = 14.62
    assert_is_pca_of(HybridPCA(2, standardize=standardize, device="cuda").fit(X).model_, X, standardize)


@pytest.mark.parametrize("form", [np.asfortranarray, scipy.sparse.csr_array, lambda X: da.from_array(X, chunks=900)])
def test_other_forms_of_input(form):
    X = (correlated(10_000, 40) * 100).astype(np.int16)
    assert_is_pca_of(HybridPCA(5, device="cuda").fit(form(X[:9990])).partial_fit(X[9990:]).model_, X)


def test_blocks_that_go_up_in_many_pieces(monkeypatch):
    monkeypatch.setattr(devices, "_PIECE_BYTES", 100_000)
    X = correlated(30_001, 70)
    assert_is_pca_of(HybridPCA(5, device="cuda").fit(X).model_, X)


def test_weights_count_rows():
    X, weights = correlated(9000, 40), np.arange(9000) % 3
    assert_is_pca_of(HybridPCA(5, device="cuda").fit(X, sample_weight=weights).model_, np.repeat(X, weights, axis=0))


@pytest.mark.usefixtures("either_gpu")
def test_huge_values_and_gaps_are_right():
    X = correlated(5000, 30, dtype=np.float32) * np.float32(1e19)
    assert_is_pca_of(HybridPCA(3, device="cuda").fit(X).model_, X.astype(np.float64), tolerance=1e-6)
    X[4321, 5] = np.nan
    on_cpu, on_gpu = (HybridPCA(3, device=device).fit(X) for device in ("cpu", "cuda"))
    np.testing.assert_allclose(on_gpu.explained_variance_, on_cpu.explained_variance_, rtol=1e-6)


def test_a_sketch_is_the_same_on_either_device():
    X = correlated(30_000, 100)
    on_cpu, on_gpu = (HybridPCA(5, solver="sketch", device=device).fit(X) for device in ("cpu", "cuda"))
    np.testing.assert_allclose(on_gpu.explained_variance_, on_cpu.explained_variance_, rtol=1e-6)


def test_the_matrix_stays_on_the_device():
    X, (tile,) = correlated(500, 20), Tiling(20, None, "cuda").tiles
    whole = merge(summarise(X[:100], tile), summarise(X[100:], tile))
    assert device_of(whole.matrix()) == "cuda"
    np.testing.assert_allclose(to_host(whole.matrix()) / 499, np.cov(X.T), atol=1e-12)


def test_the_next_block_is_on_its_way_while_one_is_in_use():
    taken = []
    blocks = (taken.append(index) or np.full((2, 3), float(index)) for index in range(4))
    for index, block in enumerate(moved_to("cuda", blocks, np.dtype(float))):
        assert len(taken) == min(index + 2, 4)
        assert (to_host(block) == index).all()


@pytest.mark.parametrize("decay", [0, 0.5])
def test_a_stream_on_a_cluster_gives_the_models_of_the_cpu(clients, decay):
    X, models = correlated(2000, 30), {}
    for device in ("cpu", "cuda"):
        source, node, models[device] = pipeline(4, Window("600rows", "200rows"), clients(2), decay=decay, device=device)
        for batch in np.split(X, 20):
            source.emit(batch)
        node.flush()
    assert len(models["cuda"]) == 12
    for on_cpu, on_gpu in zip(*models.values(), strict=True):
        np.testing.assert_allclose(on_gpu.components, on_cpu.components, atol=1e-7)


def test_the_command(tmp_path):
    np.save(tmp_path / "rows.npy", X := correlated(500, 10))
    command("fit", tmp_path / "rows.npy", "--store", tmp_path / "s", "--device", "cuda", "--components", 3)
    assert_is_pca_of(load_model(tmp_path / "s"), X, standardize=True)


def stream_of_one_batch():
    pipeline(1, Window("9rows"), device="cuda")[0].emit(np.eye(3))


@pytest.mark.parametrize("job", [lambda: HybridPCA(1, device="cuda").fit(np.eye(3)), stream_of_one_batch])
def test_a_missing_gpu_or_extra_is_named_at_the_first_rows(monkeypatch, job):
    host_cupy.install(monkeypatch, available=False)
    with pytest.raises(SettingError, match="finds no GPU"):
        job()
    monkeypatch.setattr(errors, "find_spec", lambda module: None)
    with pytest.raises(SettingError, match=r"hybridpca\[cuda\]"):
        job()
