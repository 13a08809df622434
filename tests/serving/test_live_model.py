"""Consumers that follow a folder, a bucket, Redis or a gRPC server."""

import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pandas as pd
import pytest

from hybridpca import HybridPCAError, LiveModel, Window, load_model, release_pin, roll_back, save_model
from hybridpca.serving import live_model
from hybridpca.store.redis_models import RedisModels
from hybridpca.store.snapshots import Store
from tests.servers import eventually, free_port
from tests.serving.support import X, fitted, served
from tests.support import command, correlated, pipeline, python

pytestmark = pytest.mark.usefixtures("in_folder")


def assert_same(live, seed):
    assert np.array_equal(live.transform(X), fitted(seed).transform(X))


def test_every_kind_of_consumer_follows_new_models_and_rollbacks(tmp_path, redis, bucket, minio):
    store, options = bucket
    where = {"redis": redis.url(), "storage_options": options}
    save_model(fitted(1), store, **where)
    with ExitStack() as stack:
        urls = [store, redis.url(), stack.enter_context(served(tmp_path, redis.url())).url]
        consumers = [stack.enter_context(LiveModel(url, poll_every=0.02, storage_options=options)) for url in urls]

        def all_have(version, seed):
            for live in consumers:
                assert live.wait_for(version, 20).version == version and live.error is None
                assert_same(live, seed)

        all_have(1, 1)
        all_have(save_model(fitted(2), store, **where).version, 2)
        all_have(roll_back(store, 1, **where).version, 1)
        assert save_model(fitted(3), store, **where).version == 4
        time.sleep(0.2)
        all_have(3, 1)
        all_have(release_pin(store, **where).version, 3)


def test_threads_never_see_a_mixture_of_two_models_in_1000_swaps(redis):
    models, stop = [fitted(seed, 40) for seed in range(3)], threading.Event()
    rows = correlated(20, 40)
    expected = [model.score(rows) for model in models]
    store = Store("memory://swaps", keep=2, redis=redis.url())
    store.publish(models[0])

    def score():
        seen = set()
        while not stop.is_set():
            scores = live.score(rows)
            (which,) = (at for at, one in enumerate(expected) if np.array_equal(one.components, scores.components))
            assert all(np.array_equal(getattr(scores, n), getattr(expected[which], n)) for n in ("spe", "t2", "score"))
            seen.add(which)
            time.sleep(0.0005)
        return seen

    with LiveModel(redis.url()) as live, ThreadPoolExecutor(3) as threads:
        scorers = [threads.submit(score) for _ in range(3)]
        try:
            for turn in range(1, 1001):
                assert live.wait_for(store.publish(models[turn % 3]).version, 20).version == turn + 1
        finally:
            stop.set()
        assert [scorer.result() for scorer in scorers] == [{0, 1, 2}] * 3


def test_a_bad_snapshot_leaves_the_last_good_model(tmp_path, caplog):
    save_model(fitted(1), "store")
    with LiveModel("store") as live:
        (tmp_path / "store/models/0000000002.npz").write_bytes(b"junk")
        (tmp_path / "store/latest.json").write_text('{"version": 2}')
        assert "Version 2 in" in str(eventually(lambda: live.error)) and "Keeping version 1" in caplog.text
        save_model(fitted(2, width=7), "store")
        eventually(lambda: "other columns" in str(live.error))
        assert_same(live, 1)
        aged = live.age
        save_model(fitted(3), "store")
        assert live.wait_for(4, 10) and live.error is None and 0 < live.age < aged + 1


def test_a_consumer_outlives_its_server_and_tells_its_age(tmp_path):
    save_model(fitted(1), "store")
    with served(tmp_path, "store", port=free_port()) as server, LiveModel(server.url) as live:
        server.kill()
        aged = live.age
        assert "Cannot use grpc://" in str(eventually(lambda: live.error))
        time.sleep(0.2)
        assert_same(live, 1)
        assert live.age >= aged + 0.2
        save_model(fitted(2), "store")
        server.start()
        assert live.wait_for(2, 30) and live.error is None


def test_a_job_outlives_redis_and_fills_it_again(redis, caplog):
    source, node, models = pipeline(2, Window("100rows"))
    node.sink_to_snapshots("store", redis=redis.url())
    source.emit(X)
    with LiveModel(redis.url()) as live:
        assert live.model.version == 2
        redis.kill()
        source.emit(X)
        eventually(lambda: live.error and "Redis gets the newest model when" in caplog.text)
        assert len(models) == 4 and live.model.version == 2
        redis.start()
        assert live.wait_for(4, 20)
        redis.client.flushall()
        eventually(lambda: redis.client.hget("pca:model", "version") == b"4")
    redis.kill()
    source.emit(X)
    with pytest.raises(HybridPCAError, match="The store is up to date, but Redis is not"):
        node.flush()
    assert load_model("store").version == 6


def test_a_rollback_outlives_a_restart_of_redis_from_an_older_dump(redis):
    source, node, _ = pipeline(2, Window("100rows"))
    node.sink_to_snapshots("store", redis=redis.url())
    source.emit(X)
    redis.client.save()
    roll_back("store", 1)
    eventually(lambda: redis.client.hget("pca:model", "version") == b"3")
    redis.kill()
    redis.start()
    eventually(lambda: redis.client.hget("pca:model", "version") == b"3")
    node.flush()


def test_an_older_model_never_comes_back(redis):
    store, models = Store("store"), RedisModels(redis.url())
    first, second = (store.read(store.publish(fitted(seed)).version) for seed in (1, 2))
    assert [models.put(snapshot) for snapshot in (first, second, first, second)] == [True, True, False, False]
    with LiveModel(redis.url()) as live:
        # As after a restart of Redis from an old dump.
        redis.client.flushall()
        models.put(first)
        time.sleep(0.3)
        assert live.model.version == 2


def test_a_store_that_is_begun_again_is_followed(redis):
    save_model(fitted(1), "store", redis=redis.url())
    with LiveModel("store") as one, LiveModel(redis.url()) as other:
        shutil.rmtree("store")
        save_model(fitted(2), "store", redis=redis.url())
        eventually(lambda: all(np.array_equal(live.model.mean, fitted(2).mean) for live in (one, other)))


def test_a_version_without_a_pointer_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr(live_model, "_THOROUGH_SECONDS", 0.1)
    save_model(fitted(1), "store")
    with LiveModel("store") as live:
        monkeypatch.setattr(Store, "point_to_current", lambda self, latest, pinned: latest)
        save_model(fitted(2), "store")
        assert live.wait_for(2, 10)


def test_two_stores_cannot_share_a_name(redis):
    save_model(fitted(1), "store", redis=redis.url())
    with pytest.raises(HybridPCAError, match=r"has the models of file://.*store, and its consumers"):
        save_model(fitted(2), "other", redis=redis.url())


def test_the_commands_publish_each_keys_model(redis):
    pd.DataFrame(X).add_prefix("f").assign(pump=["a", "b/c"] * 100).to_parquet("rows.parquet")
    command("fit", "rows.parquet", "--store", "store", "--model-per", "pump", "--redis", redis.url())
    command("run", "rows.parquet", "--store", "one", "--window", "50rows", "--redis", redis.url("one"))
    with LiveModel(redis.url(), key="b/c") as keyed, LiveModel(redis.url("one")) as whole:
        np.testing.assert_allclose(keyed.model.mean, X[1::2].mean(axis=0))
        assert whole.model.window_end == 200


def test_a_consumer_may_start_before_the_first_model():
    threading.Timer(0.2, save_model, (fitted(1), "store")).start()
    with LiveModel("store") as live:
        assert_same(live, 1)
        with pytest.raises(TimeoutError, match="Version 2 has not come"):
            live.wait_for(2, 0.05)
    with pytest.raises(FileNotFoundError, match="holds no models"):
        LiveModel("nothing", wait=0.1)


@pytest.mark.parametrize(
    ("url", "message"),
    [("redis://127.0.0.1:x/a", "a port or an option"), ("redis://a/b/c/d", "must be redis://"), ("grpc://a", "PORT")],
)
def test_bad_addresses(url, message):
    with pytest.raises(HybridPCAError, match=message):
        LiveModel(url)


FORKED = """
import os, sys, hybridpca
live = hybridpca.LiveModel("store")
if not os.fork():
    hybridpca.save_model(live.model, "store")
    print(live.wait_for(2, 10).version, {"dask", "pandas", "pyarrow", "sklearn", "streamz", "numba"} & set(sys.modules))
else:
    os.wait()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
def test_a_consumer_is_light_and_follows_after_a_fork():
    save_model(fitted(1), "store")
    assert python("-c", FORKED).stdout == "2 set()\n"


@pytest.mark.parametrize(
    ("module", "extra", "words"),
    [
        ("redis", "redis", ["rollback", "store", "--to", 1, "--redis", "redis://127.0.0.1:1"]),
        ("grpc", "grpc", ["serve", "store"]),
        ("onnx", "onnx", ["export", "store"]),
        (
            "feast",
            "feast",
            ["run", "in", "--follow", "--window", "1s", "--store", "store", "--online", "feast://repository/view"],
        ),
    ],
)
def test_a_missing_extra_is_named(module, extra, words):
    save_model(fitted(1), "store")
    without = f"import sys; sys.modules[{module!r}] = None; from hybridpca.cli.main import main; main()"
    assert python("-c", without, *words, check=False).stderr.endswith(f"pip install 'hybridpca[{extra}]'\n")
