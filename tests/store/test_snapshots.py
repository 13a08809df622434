import io
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pytest

from hybridpca import HybridPCA, HybridPCAError, load_model, save_model
from hybridpca.errors import SnapshotError
from hybridpca.redaction import shown
from hybridpca.store.format import Snapshot, decode
from hybridpca.store.snapshots import Store
from tests.support import assert_is_pca_of, correlated, python

X = correlated(100, 5)
MODEL = HybridPCA(2, standardize=True, whiten=True).fit(pd.DataFrame(X, columns=list("abcdé"))).model_


class Place:
    def __init__(self, url, options):
        self.url, self.options = url, options
        self.fs, self.root = fsspec.url_to_fs(url, **options, use_listings_cache=False)

    def save(self, model=MODEL, **options):
        return save_model(model, self.url, storage_options=self.options, **options)

    def load(self, **options):
        return load_model(self.url, storage_options=self.options, **options)

    def path(self, version):
        return f"{self.root}/models/{version:010d}.npz"


@pytest.fixture(params=["folder", "s3"])
def place(request, tmp_path):
    url, options = request.getfixturevalue("bucket") if request.param == "s3" else (str(tmp_path), {})
    return Place(f"{url}/pca", options)


def test_a_model_comes_back_whole(place):
    start = np.datetime64("2026-05-01T10:00")
    model = replace(MODEL, window_start=start, window_end=start + np.timedelta64(5, "m"))
    assert [place.save(model).version for _ in range(2)] == [1, 2]
    loaded = place.load()
    for name, value in vars(replace(model, version=2)).items():
        assert np.array_equal(getattr(loaded, name), value), name
    np.testing.assert_array_equal(loaded.score(X).spe, model.score(X).spe)


def test_numpy_alone_reads_a_snapshot(place):
    place.save()
    pointer = json.loads(place.fs.cat_file(f"{place.root}/latest.json"))
    stored = np.load(io.BytesIO(place.fs.cat_file(f"{place.root}/{pointer['path']}")), allow_pickle=False)
    assert sorted(stored) == ["components", "explained_variance", "mean", "metadata", "scale", "whitener"]
    assert json.loads(str(stored["metadata"]))["format_version"] == 3
    whitened = (X - stored["mean"]) / stored["scale"] @ stored["components"].T / np.sqrt(stored["explained_variance"])
    np.testing.assert_allclose(whitened, MODEL.transform(X))


def test_racing_writers_lose_nothing_and_readers_see_only_whole_models(place):
    place.save()
    finished, seen = threading.Event(), []

    def read():
        while not finished.is_set():
            seen.append(place.load().version)

    with ThreadPoolExecutor(5) as pool:
        reader = pool.submit(read)
        saved = list(pool.map(lambda mark: place.save(replace(MODEL, n_samples=mark)), range(40)))
        finished.set()
        reader.result()
    assert sorted(model.version for model in saved) == list(range(2, 42))
    assert [place.load(version=model.version).n_samples for model in saved] == list(range(40))
    assert seen and seen == sorted(seen)
    assert json.loads(place.fs.cat_file(f"{place.root}/latest.json"))["version"] == 41


@pytest.mark.slow
def test_case_23_a_reader_sees_what_another_process_publishes(place):
    place.save()
    reader = Store(place.url, place.options)
    assert (reader.versions(), reader.read().model.version) == ([1], 1)
    where = f"{place.url!r}, storage_options={place.options!r}"
    python("-c", f"from hybridpca import *; save_model(load_model({where}), {where})")
    assert (reader.versions(), reader.read().model.version) == ([1, 2], 2)


@pytest.mark.parametrize("pointer", [b'{"version": 1}', b'{"version": 99}', b"{", b"[]", None])
def test_a_stale_or_damaged_pointer_hides_nothing(place, pointer):
    for _ in range(3):
        place.save()
    path = f"{place.root}/latest.json"
    place.fs.rm_file(path) if pointer is None else place.fs.pipe_file(path, pointer)
    assert (place.load().version, place.save().version) == (3, 4)


def test_retention_keeps_the_newest(place):
    for _ in range(5):
        place.save(keep=2)
    assert Store(place.url, place.options).versions() == [4, 5]
    with pytest.raises(FileNotFoundError, match=r"no version 3\. It holds versions 4 to 5"):
        place.load(version=3)


@pytest.mark.parametrize("earlier", [0, 1])
def test_a_stalled_writer_does_not_reuse_a_number_that_retention_freed(place, monkeypatch, earlier):
    slow = Store(place.url, place.options)
    create = slow.folder.create

    def stall(name, data):
        monkeypatch.undo()
        for _ in range(3):
            place.save(keep=1)
        return create(name, data)

    for _ in range(earlier):
        place.save()
    monkeypatch.setattr(slow.folder, "create", stall)
    assert slow.publish(MODEL).version == place.load().version == earlier + 4
    assert slow.versions() == [earlier + 3, earlier + 4]


def test_the_model_in_force_at_a_time_even_after_a_replay_of_older_data(tmp_path):
    hours = np.arange("2026-05-01", "2026-05-02", dtype="datetime64[h]")
    for end in [10, 11, 12, 13, 5, 6]:
        save_model(replace(MODEL, window_start=hours[end - 1], window_end=hours[end]), tmp_path)
    assert load_model(tmp_path, at="2026-05-01T05:59Z").version == 5
    assert load_model(tmp_path, at="2026-05-01T08:00+02:00").version == 6
    assert save_model(MODEL, tmp_path).version == load_model(tmp_path, at="2999-01-01").version == 7
    for version in (5, 6):
        (tmp_path / f"models/{version:010d}.npz").unlink()
    assert load_model(tmp_path, at=hours[11]).version == 2
    with pytest.raises(FileNotFoundError, match="or before"):
        load_model(tmp_path, at="2026-05-01T09:00")


def test_no_altered_byte_or_truncation_goes_unnoticed():
    data = Snapshot(MODEL, np.datetime64("2026-01-01"), 0).data
    refused = 0
    for at in range(0, len(data), 3):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 0x41]) + data[at + 1 :]):
            try:
                # Some bytes of a zip file, such as its dates, carry nothing.
                assert replace(decode(damaged, "It")).data == data
            except SnapshotError as error:
                refused += "is damaged" in str(error)
    assert refused > len(data) / 2


def rewritten(data, change):
    arrays = dict(np.load(io.BytesIO(data)))
    change(arrays)
    np.savez(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda arrays: arrays["mean"].fill(0), "checksum does not match"),
        (lambda arrays: arrays.update(metadata='{"format_version": 99}'), "format version 99.*Upgrade"),
        (lambda arrays: arrays.update(mean=np.array([print], object)), "is damaged"),
    ],
)
def test_a_damaged_or_too_new_snapshot_is_named_and_can_be_superseded(place, change, message):
    place.save()
    place.fs.pipe_file(place.path(1), rewritten(place.fs.cat_file(place.path(1)), change))
    with pytest.raises(SnapshotError, match=f"Version 1 in .*{message}"):
        place.load()
    assert place.save().version == place.load().version == 2


def test_an_empty_store(place):
    with pytest.raises(FileNotFoundError, match="holds no models"):
        place.load()


def test_wrong_credentials_and_buckets_are_explained(bucket):
    url, options = bucket
    with pytest.raises(HybridPCAError, match="credentials") as refusal:
        load_model(url, storage_options={**options, "secret": "wrong-secret"})
    assert "wrong-secret" not in str(refusal.value)
    with pytest.raises(HybridPCAError, match="bucket does not exist"):
        save_model(MODEL, "s3://no-such-bucket/pca", storage_options=options)
    assert shown("sftp://me:pw@host/pca?token=abc") == "sftp://host/pca"


def test_a_consumer_imports_nothing_heavy(tmp_path):
    save_model(MODEL, tmp_path)
    script = f"import sys, hybridpca; hybridpca.load_model({str(tmp_path)!r}).score([[1] * 5]); print(*sys.modules)"
    heavy = {"dask", "distributed", "streamz", "sklearn", "pandas", "numba", "scipy", "pyarrow"}
    assert not heavy & set(python("-c", script).stdout.split())


def test_a_store_of_format_1_opens_and_takes_new_versions(tmp_path):
    shutil.copytree(Path(__file__).parent / "released/format-1", tmp_path / "store")
    model = load_model(tmp_path / "store")
    scores = model.score(np.array([[1, 2, 3, 4], [0, 0, 0, 0.5]]))
    # As the release that wrote it scored these rows.
    np.testing.assert_allclose(scores.components, [[2.56186165, 2.38079198], [0.2204114, 0.26122299]], atol=1e-8)
    np.testing.assert_allclose(
        [scores.spe, scores.t2], [[5.15803013, 0.08400849], [11.71252702, 0.11278698]], atol=1e-8
    )
    assert scores.alarm.tolist() == [True, False]
    assert model.feature_names == tuple("abcd")
    assert save_model(model, tmp_path / "store").version == 2
    np.testing.assert_array_equal(load_model(tmp_path / "store").score(np.eye(4)).spe, model.score(np.eye(4)).spe)


def test_a_store_of_format_2_opens_and_takes_new_versions(tmp_path):
    shutil.copytree(Path(__file__).parent / "released/format-2", tmp_path / "store")
    model, rows = load_model(tmp_path / "store"), np.sin(np.outer(np.arange(60) ** 1.5, [1, 2, 3]))
    assert_is_pca_of(model, rows, standardize=True)
    assert model.feature_names == tuple("abc") and model.limit_rule == "calibrated"
    assert model.score(np.array([[0, 0, 0], [9, np.nan, 0]])).alarm.tolist() == [False, True]
    assert save_model(model, tmp_path / "store").version == 2
    np.testing.assert_array_equal(load_model(tmp_path / "store").score(rows).score, model.score(rows).score)
