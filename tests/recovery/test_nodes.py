"""`Stream.follow` and `sink_to_rows`, and clusters that change under a job."""

import json
import os
import signal
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import streamz
from confluent_kafka import ConsumerGroupTopicPartitions

from hybridpca import HybridPCAError, NewNormal, Window
from tests.jobs import Job
from tests.servers import Scheduler, certificate, eventually
from tests.support import assert_is_pca_of, command, correlated, models_in, process_cluster
from tests.topics import Rows, frame_of

WINDOW = Window("30s", "10s")
FIELDS = {"time_column": "time", "id_column": "id"}


pytestmark = pytest.mark.usefixtures("in_folder")


def doubled(batch):
    return replace(batch, X=2 * batch.X)


@pytest.mark.parametrize(
    "between",
    [lambda s: s, lambda s: s.rescale(workers=2), lambda s: s.map(doubled).buffer(4).rescale(workers=1)],
    ids=["alone", "cluster", "map"],
)
@pytest.mark.slow
def test_a_script_resumes(kafka, between, request):
    rows, topic, out, late = Rows.made(1200, 2, disorder=45), kafka.topic(2), kafka.topic(), []
    for part in (slice(500), slice(500, None)):
        rows.send(kafka, topic, part)
        source = streamz.Stream.follow(kafka.url(topic), **FIELDS, until_caught_up=True)
        node = between(source).windowed_pca(2, WINDOW)
        node.sink_to_snapshots("store")
        node.sink_to_rows(kafka.url(out))
        node.late.sink(late.append)
        source.run()
    rows.X *= 1 + ("map" in request.node.name)
    rows.assert_models(models_in("store"), 30, 10, standardize=False)
    rows.assert_output(frame_of(kafka.read(out)), models_in("store"))
    assert models_in("store")[0].feature_names == tuple(rows.names)
    assert (node.counts.rows, node.counts.late) == (1200, sum(len(batch.X) for batch in late))
    np.testing.assert_array_equal(late[0].X, rows.X[[int(name[1:]) for name in late[0].ids["id"]]])


def test_the_source_alone_emits_batches(kafka):
    rows, topic = Rows.made(100, dtype=np.float32), kafka.topic()
    rows.send(kafka, topic, values=[row.tobytes() for row in rows.X])
    source = streamz.Stream.follow(kafka.url(topic), until_caught_up=True)
    batches = source.sink_to_list()
    source.run()
    assert np.array_equal(np.concatenate([batch.X for batch in batches]), rows.X)
    assert np.array_equal(np.concatenate([batch.times for batch in batches]), rows.times)


@pytest.mark.parametrize("queued", [False, True])
def test_case_25_no_offset_is_committed_past_a_failing_sink(kafka, queued):
    rows, topic = Rows.made(600), kafka.topic()
    rows.send(kafka, topic)
    source = streamz.Stream.follow(kafka.url(topic), **FIELDS, group=topic, checkpoint_every="0s")
    node = source.rescale(workers=1).windowed_pca(2, WINDOW)
    (node.scores.buffer(9) if queued else node.scores).sink(lambda batch: 1 / ("r400" not in list(batch.ids["id"])))
    with pytest.raises(ZeroDivisionError):
        source.run()
    (asked,) = kafka.admin.list_consumer_group_offsets([ConsumerGroupTopicPartitions(topic)]).values()
    assert all(place.offset <= 400 for place in asked.result().topic_partitions)


def test_a_sink_can_rebaseline_and_stop(kafka):
    rows, topic = Rows.made(900), kafka.topic()
    rows.send(kafka, topic)
    source = streamz.Stream.follow(kafka.url(topic))
    node = source.windowed_pca(2, WINDOW, monitor=True)
    node.sink(lambda model: model.version == 3 and node.rebaseline())
    node.events.sink(lambda event: isinstance(event, NewNormal) and source.stop())
    events = node.events.sink_to_list()
    source.run()
    assert [event.cause for event in events if isinstance(event, NewNormal)] == ["rebaseline"]


def test_mistakes(kafka):
    source = streamz.Stream.follow(kafka.url(kafka.topic()))
    node = source.windowed_pca(2, WINDOW)
    node.sink_to_rows("out.csv")
    with pytest.raises(HybridPCAError, match="feeds one windowed_pca"):
        source.windowed_pca(2, WINDOW)
    with pytest.raises(HybridPCAError, match="sink_to_snapshots"):
        source.run()
    with pytest.raises(HybridPCAError, match=r"Stream\.follow"):
        streamz.Stream().windowed_pca(2, WINDOW).sink_to_rows("out.csv")
    with pytest.raises(HybridPCAError, match="it concerns Kafka"):
        streamz.Stream.follow("folder", start="latest")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_workers_die_join_and_leave(kafka):
    rows, topic, out = Rows.made(2000, 2), kafka.topic(2), kafka.topic()
    with process_cluster(2) as client:
        source = streamz.Stream.follow(kafka.url(topic), **FIELDS, checkpoint_every="1s")
        node = source.rescale(client=client).windowed_pca(2, WINDOW, standardize=True)
        node.sink_to_snapshots("store")
        node.sink_to_rows(kafka.url(out))
        source.start()
        changes = [
            (lambda: None, 2),
            (lambda: os.kill(min(client.run(os.getpid).values()), signal.SIGKILL), 2),
            (lambda: client.cluster.scale(3), 3),
            (lambda: client.cluster.scale(1), 1),
        ]
        for part, (change, workers) in enumerate(changes):
            change()
            rows.send(kafka, topic, slice(500 * part, 500 * part + 500))
            eventually(lambda: len(kafka.read(out)) >= 500 * part + 500)  # noqa: B023
            readers = lambda dask_worker: len(dask_worker.state.actors)  # noqa: E731
            eventually(lambda: list(client.run(readers, on_error="ignore").values()) == [1] * workers)  # noqa: B023
        eventually(lambda: len(os.listdir("store/models")) == 18)
        source.stop()
        eventually(lambda: not client.cluster.scheduler.tasks)
    rows.assert_models(models_in("store"), 30, 10)
    rows.assert_output(frame_of(kafka.read(out)), models_in("store"))


@pytest.mark.filterwarnings("ignore")
def test_a_fit_starts_over_when_a_worker_dies(monkeypatch):
    from hybridpca.cluster.site import Site

    np.save("rows.npy", X := correlated(500, 4))
    with process_cluster(2) as client:
        victims, gather = list(client.run(os.getpid).values()), Site.gather

        def killing(*given):
            while victims:
                os.kill(victims.pop(), signal.SIGKILL)
            return gather(*given)

        monkeypatch.setattr(Site, "gather", killing)
        command("fit", "rows.npy", "--components", 2, "--store", "store", "--scheduler", client.scheduler.address)
    assert not victims
    assert_is_pca_of(*models_in("store"), X, standardize=True)


@pytest.mark.slow
def test_a_cluster_with_tls(kafka, tmp_path):
    certified, key = map(str, certificate(tmp_path))
    roles = {role: {"cert": certified, "key": key} for role in ("scheduler", "worker", "client")}
    comm = {"require-encryption": True, "tls": {"ca-file": certified, **roles}}
    (tmp_path / "dask.yaml").write_text(json.dumps({"distributed": {"comm": comm}}))
    rows, topic, env = Rows.made(600), kafka.topic(), {"DASK_CONFIG": str(tmp_path / "dask.yaml")}
    rows.send(kafka, topic)
    options = ["--window", "30s", "--slide", "10s", "--components", 2, "--id-column", "id", "--out", "out.parquet"]
    with Scheduler(tmp_path, protocol="tls", env=env) as scheduler, scheduler.worker():
        cluster = ["--scheduler", scheduler.address, "--until-caught-up"]
        with Job(tmp_path, "run", kafka.url(topic), "--store", "store", *options, *cluster, env=env) as job:
            assert job.process.wait(90) == 0, job.said
    rows.assert_output(pd.read_parquet("out.parquet"), models_in("store"))
