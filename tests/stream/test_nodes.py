import asyncio
import gc
import threading
import time
import tracemalloc
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import streamz
from streamz.core import RefCounter

from hybridpca import Batch, HybridPCA, HybridPCAError, Window, load_model, save_model
from hybridpca.cluster import tally
from tests.support import assert_is_pca_of, correlated, pipeline, python, seconds, svd_pca

X = correlated(1000, 6)


@pytest.fixture(params=["in process", "on workers"])
def client(request, clients):
    return clients(2) if request.param == "on workers" else None


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_the_nodes_are_there_without_an_import():
    python("-c", "import streamz; streamz.Stream().rescale(2)")


def test_a_window_closes_once_its_end_plus_the_bound_is_seen():
    source, _, models = pipeline(1, Window("10s", out_of_order="5s"))
    source.emit(Batch(X[:15], seconds(range(15))))
    source.emit(Batch(X[:1], seconds([15]) - np.timedelta64(1, "ns")))
    assert not models
    source.emit(Batch(X[:1], seconds([15])))
    assert [(model.window_start, model.window_end) for model in models] == [tuple(seconds([0, 10]))]


def test_a_silent_partition_holds_windows_until_it_is_idle(client):
    source, node, models = pipeline(1, Window("10s", out_of_order="0s", idle_after="1s"), client, partitions=2)
    source.emit(Batch(X[:15], seconds(range(15))))
    time.sleep(0.3)
    assert not models
    eventually(lambda: models)
    node.close()


def test_backpressure_makes_no_partition_idle():
    source, node, _ = pipeline(1, Window("10s", out_of_order="0s", idle_after="300ms"), partitions=2)
    node.scores.sink(lambda _: time.sleep(0.4))
    for start, partition in [(0, 1), (0, 0), (30, 0), (60, 0), (30, 1)]:
        source.emit(Batch(X[:30], seconds(range(start, start + 30)), partition))
    assert node.counts.late == 0
    node.close()


def test_a_row_from_the_future_is_rejected_and_makes_nothing_late(client):
    source, node, models = pipeline(2, Window("100s"), client)
    rejected, scored = node.rejected.sink_to_list(), node.scores.sink_to_list()
    times = seconds(range(100))
    times[10] = np.datetime64("2099-01-01")
    source.emit(Batch(X[:50], times[:50]))
    source.emit(Batch(X[50:100], times[50:]))
    node.flush()
    assert (node.counts.rejected, node.counts.late, sum(map(len, scored))) == (1, 0, 100)
    np.testing.assert_array_equal(rejected[0].X, X[10:11])
    assert_is_pca_of(models[0], np.delete(X[:100], 10, axis=0))


def test_a_thin_window_leaves_the_last_good_model():
    source, node, models = pipeline(3, Window("10s", out_of_order="0s"))
    scored = node.scores.sink_to_list()
    for rows, second in [(30, 0), (3, 10), (1, 20), (30, 30)]:
        source.emit(Batch(X[:rows], seconds([second] * rows)))
    node.flush()
    assert [model.window_start for model in models] == list(seconds([0, 30]))
    assert [batch.model_version[0] for batch in scored] == [0, 0, 1, 1]


def test_refreshes_between_window_ends(client):
    source, node, models = pipeline(2, Window("500rows"), client, refresh_every=200)
    for batch in np.array_split(X, 7):
        source.emit(batch)
    node.flush()
    assert [model.refreshed_at for model in models] == [200, 400, None, 700, 900, None]
    for model in models:
        assert_is_pca_of(model, X[model.window_start : model.refreshed_at or model.window_end])


@pytest.mark.parametrize("chunk_size", [None, 4])
def test_decay(client, chunk_size):
    drifting = X + np.arange(1000)[:, None] / 200
    source, node, models = pipeline(6, Window("250rows"), client, decay=0.7, chunk_size=chunk_size)
    source.emit(drifting)
    node.flush()
    mean, covariance = drifting[:250].mean(0), np.cov(drifting[:250].T)
    for model, rows in zip(models, np.split(drifting, 4), strict=True):
        shift = rows.mean(0) - mean
        mean, covariance = mean + 0.3 * shift, 0.7 * covariance + 0.3 * np.cov(rows.T) + 0.21 * np.outer(shift, shift)
        np.testing.assert_allclose(model.explained_variance, np.linalg.eigvalsh(covariance)[::-1], rtol=1e-9)
        np.testing.assert_allclose(model.mean, mean)


def test_a_variance_target_follows_the_data_in_fives_under_one_schema(client):
    rng = np.random.default_rng(0)
    source, node, models = pipeline(0.95, Window("600rows"), client, max_components=40)
    scored, windows = node.scores.sink_to_list(), []
    for rank in (8, 8, 23, 23, 3):
        windows.append(rng.normal(size=(600, rank)) @ np.linalg.qr(rng.normal(size=(400, rank)))[0].T)
        source.emit(windows[-1])
    node.flush()
    assert [model.n_components for model in models] == [10, 10, 25, 25, 5]
    for model, rows in zip(models, windows, strict=True):
        assert_is_pca_of(model, rows)
    assert {batch.components.shape[1] for batch in scored} == {40}
    assert np.isfinite(scored[0].components[0]).sum() == 10


def test_scores_name_stored_versions_and_init_starts_the_stream(client, tmp_path):
    frame = pd.DataFrame(X, columns=list("abcdef"))
    for _ in range(3):
        save_model(HybridPCA(1).fit(X).model_, tmp_path)
    init = HybridPCA(2).fit(frame[:300]).model_
    source, node, models = pipeline(2, Window("250rows"), client, init=init)
    node.sink_to_snapshots(tmp_path)
    scored = node.scores.sink_to_list()
    for start in range(0, 1000, 100):
        source.emit(Batch(frame[start : start + 100].iloc[:, ::-1], ids=range(start, start + 100)))
    node.flush()
    assert [model.version for model in models] == [5, 6, 7, 8]
    assert models[0].feature_names == init.feature_names and models[0].components[0] @ init.components[0] > 0
    assert scored[0].model_version[0] == 4
    for batch in scored:
        model = load_model(tmp_path, batch.model_version[0])
        assert (model.window_end or 0) <= batch.ids[0]
        np.testing.assert_allclose(batch.spe, model.score(X[batch.ids]).spe)


def test_snapshots_behind_a_filter(tmp_path):
    source, node, _ = pipeline(2, Window("250rows"))
    node.filter(lambda model: model.version % 2 == 0).sink_to_snapshots(tmp_path)
    source.emit(X)
    assert (load_model(tmp_path).version, load_model(tmp_path).window_end) == (2, 1000)


@pytest.mark.parametrize("rows", [1, 3, 200])
def test_first_rows_are_scored_by_a_provisional_model_and_raise_no_alarm(client, rows):
    source, node, _ = pipeline(3, Window("1000rows"), client)
    scored = node.scores.sink_to_list()
    for row in range(rows):
        source.emit(X[row : row + 1] * (100 if row == 150 else 1))
    node.flush()
    assert len(scored) == rows
    assert all(np.isfinite(batch.spe) and not batch.alarm and batch.model_version == 0 for batch in scored)


def test_scores_come_out_of_a_slow_stream_without_a_flush(clients):
    source, node, _ = pipeline(2, Window("1000rows"), clients(2))
    scored = node.scores.sink_to_list()
    source.emit(X[:50])
    eventually(lambda: scored)
    node.close()


def test_nothing_is_scored_without_a_consumer():
    source, node, _ = pipeline(2, Window("1000rows"))
    source.emit(X)
    node.flush()
    assert node.starting_model is None


def test_a_sink_on_the_scores_keeps_the_node_alive():
    source = streamz.Stream()
    scored = source.windowed_pca(2, Window("100rows")).scores.sink_to_list()
    gc.collect()
    source.emit(X[:100])
    assert len(scored) == 1


def test_a_slow_sink_holds_emit_back_but_a_solve_does_not(clients):
    source, node, _ = pipeline(2, Window("10rows"), clients(2))
    gate = threading.Event()
    node.sink(lambda _: gate.wait(30))
    feeder = threading.Thread(target=lambda: [source.emit(batch) for batch in np.split(X, 100)])
    feeder.start()
    eventually(lambda: node.counts.rows >= 40)
    time.sleep(0.5)
    assert node.counts.rows <= 80 and node.counts.models == 1
    gate.set()
    feeder.join()
    node.flush()
    assert node.counts.models == 100


@pytest.mark.slow
def test_memory_does_not_grow_with_the_stream(client):
    batch = correlated(20_000, 100, dtype=np.float32)

    def peak(batches):
        source, node, _ = pipeline(2, Window("2000000rows", "1000000rows"), client)
        tracemalloc.start()
        for _ in range(batches):
            source.emit(batch)
        node.flush()
        return tracemalloc.get_traced_memory()[1], tracemalloc.stop()

    # The stream is 2.4 GB, and a block 26 MB.
    assert peak(300)[0] < 14 * 26e6


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (Batch(X[:5, :3], seconds(range(5))), "3 features, but 6"),
        (Batch(X[:5] * 1e200, seconds(range(5))), "overflow"),
        (Batch(X[:5]), "no times"),
        (Batch(X[:5], seconds(range(4))), "5 rows, but its times"),
        (Batch(X[:5], np.arange(5)), "must be datetime64"),
        (Batch(X[:1], np.array(["NaT"], "datetime64[s]")), "NaT"),
        (Batch(X[:5], seconds(range(5)), partition=1), "partition 1"),
        (Batch(X[0], seconds(range(6))), "must be .rows, features"),
    ],
)
def test_a_bad_batch_is_refused_and_the_stream_goes_on(batch, message):
    source, node, models = pipeline(2, Window("100s"))
    source.emit(Batch(X[:50], seconds(range(50))))
    with pytest.raises(HybridPCAError, match=message):
        source.emit(batch)
    source.emit(Batch(X[50:100], pd.Series(seconds(range(50, 100))).dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")))
    node.flush()
    assert_is_pca_of(models[0], X[:100])
    with pytest.raises(HybridPCAError, match="has ended"):
        source.emit(batch)


def fail(*_):
    raise ZeroDivisionError("planted")


@pytest.mark.parametrize("buffered", [False, True])
@pytest.mark.parametrize("where", ["models", "scores", "task"])
def test_case_25_a_failure_reaches_the_caller_and_nothing_past_it_is_acknowledged(client, where, buffered, monkeypatch):
    source = streamz.Stream()
    upstream = source.buffer(2) if buffered else source
    node = (upstream.rescale(1, client) if client else upstream).windowed_pca(2, Window("100rows"))
    if where == "task":
        monkeypatch.setattr(tally, "accumulate", fail)
    else:
        (node if where == "models" else node.scores).sink(fail)
    references = [RefCounter(initial=0, loop=object()) for _ in range(20)]
    with pytest.raises(ZeroDivisionError, match="planted"):
        for batch, reference in zip(np.split(X, 20), references, strict=True):
            source.emit(batch, metadata=[{"ref": reference}])
        node.flush()
    with pytest.raises(ZeroDivisionError, match="planted"):
        node.flush()
    assert references[0].count > 0


def test_a_batch_is_acknowledged_once_all_its_windows_are_out():
    source, node, _ = pipeline(2, Window("200rows", "100rows"))
    references = [RefCounter(initial=0, loop=object()) for _ in range(3)]
    for batch, reference in zip(np.split(X[:300], 3), references, strict=True):
        source.emit(batch, metadata=[{"ref": reference}])
    assert [reference.count for reference in references] == [0, 0, 1]
    node.flush()
    assert references[2].count == 0


def test_flush_waits_for_a_buffer_on_the_dask_clients_own_loop(clients):
    source = streamz.Stream(loop=clients(2).loop)
    node = source.buffer(50).rescale(1, clients(2)).windowed_pca(2, Window("500rows"))
    models = node.sink_to_list()
    for batch in np.split(X, 50):
        source.emit(batch)
    node.flush()
    assert_is_pca_of(models[1], X[500:])


@pytest.mark.parametrize(
    "queue",
    [
        lambda rows: rows.delay(0.002),
        lambda rows: rows.timed_window(0.3).filter(len),
        lambda rows: rows.partition(30, timeout=0.2),
    ],
)
def test_flush_waits_for_other_queues_too(queue):
    source = streamz.Stream()
    node = queue(source).map(np.atleast_2d).windowed_pca(2, Window("100rows"))
    models = node.sink_to_list()
    for row in X[:100]:
        source.emit(row)
    node.flush()
    assert_is_pca_of(models[0], X[:100])


@pytest.mark.parametrize("room", [2, 500])
def test_a_buffer_after_the_node_is_waited_for_and_its_failures_are_heard(client, room, tmp_path):
    source, node, _ = pipeline(2, Window("50rows"), client)
    node.buffer(room).sink_to_snapshots(tmp_path)
    source.emit(X)
    node.flush()
    assert load_model(tmp_path).version == 20

    source, node, _ = pipeline(2, Window("50rows"), client)
    node.scores.buffer(room).sink(fail)
    with pytest.raises(ZeroDivisionError), node:
        source.emit(X)


def test_a_bad_batch_behind_a_buffer_is_reported_once_and_nothing_is_taken_twice():
    source, other = streamz.Stream(), streamz.Stream()
    node = source.buffer(4).windowed_pca(2, Window("100rows"))
    models = other.buffer(5).sink_to_list()
    node.sink(other.emit)
    source.emit(X[:5] * 1e200)
    time.sleep(0.3)
    with pytest.raises(HybridPCAError, match="overflow"):
        source.emit(X[:100])
    source.emit(X[:100])
    node.flush()
    eventually(lambda: models)
    assert node.counts.rows == 100


@pytest.mark.parametrize("fault", [None, "a bad batch", "the source"])
def test_flush_waits_for_a_source_that_ends_and_raises_what_stopped_it(client, fault):
    def batches():
        for index, batch in enumerate(np.split(X, 20)):
            time.sleep(0.005)
            if index == 15 and fault == "the source":
                raise ValueError("planted")
            yield batch * 1e200 if index == 15 and fault else batch

    source = streamz.Stream.from_iterable(batches())
    node = (source.rescale(1, client) if client else source).windowed_pca(2, Window("1000rows"))
    models = node.sink_to_list()
    source.start()
    with pytest.raises(ValueError, match=r"overflow|planted") if fault else nullcontext():
        node.flush()
    assert_is_pca_of(models[0], X[:750] if fault else X)


def test_a_refused_first_batch_settles_nothing():
    source, _, models = pipeline(3, Window("100rows"))
    for columns, message in [(["a", "b"], "only 2 features"), (["a", "b", 3], "not text")]:
        with pytest.raises(HybridPCAError, match=message):
            source.emit(pd.DataFrame(X[:5, : len(columns)], columns=columns))
    source.emit(X[:100])
    assert_is_pca_of(models[0], X[:100])


def test_a_sink_can_close_the_stream(client):
    source, node, models = pipeline(2, Window("10rows"), client)
    node.sink(lambda _: node.close())
    with pytest.raises(HybridPCAError, match="has ended"), node:
        source.emit(X)
    assert len(models) == 1


def test_an_asynchronous_stream(client):
    async def run():
        source, models = streamz.Stream(asynchronous=True), []
        node = (source.rescale(1, client) if client else source).windowed_pca(2, Window("500rows"))

        async def keep(model):
            await asyncio.sleep(0.01)
            models.append(model)

        node.sink(keep)
        for batch in np.split(X, 10):
            await source.emit(batch)
        await node.flush()
        return models

    np.testing.assert_allclose(asyncio.run(run())[1].explained_variance, svd_pca(X[500:])[0][:2])
