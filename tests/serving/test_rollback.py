"""Pins, under retention, races and running jobs; and the comparison of versions."""

import json
import threading
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.linalg import subspace_angles

from hybridpca import (
    Batch,
    HybridPCA,
    HybridPCAError,
    LiveModel,
    Window,
    load_model,
    release_pin,
    roll_back,
    save_model,
)
from hybridpca.store.snapshots import Store
from hybridpca.stream import pushed
from tests.jobs import Job
from tests.servers import eventually
from tests.serving.support import X, fitted
from tests.support import command, correlated, models_in, pipeline, seconds

pytestmark = pytest.mark.usefixtures("in_folder")


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(pushed, "_POLL_SECONDS", 0.01)


def test_a_pin_holds_through_retention_until_it_is_released():
    for seed in (1, 2):
        save_model(fitted(seed), "store")
    assert "Version 1 is back, as version 3" in command("rollback", "store", "--to", 1)
    for seed in (3, 4, 5):
        save_model(fitted(seed), "store", keep=1)
    during = datetime.now(UTC)
    assert np.array_equal(load_model("store").mean, fitted(1).mean) and Store("store").versions() == [3, 4, 5, 6]
    assert json.loads(Path("store/latest.json").read_text())["path"] == "models/0000000003.npz"
    said = command("inspect", "store")
    assert "pinned to version 3" in said and "made it from version 1" in said
    assert "Released. Version 6" in command("rollback", "store", "--release")
    assert [load_model("store", at=at).version for at in (None, during, datetime.now(UTC))] == [6, 3, 6]
    assert save_model(fitted(1), "store", keep=1) and Store("store").versions() == [7]


def test_mistakes_change_nothing():
    save_model(fitted(1), "store")
    with pytest.raises(HybridPCAError, match="has no version 5"):
        roll_back("store", 5)
    with pytest.raises(HybridPCAError, match="no rollback to release"):
        release_pin("store")
    assert sorted(path.name for path in Path("store").iterdir()) == ["latest.json", "models"]


def test_consumers_follow_each_rollback_that_races_with_a_writer(redis):
    stop, writer = threading.Event(), Store("store", redis=redis.url())
    writer.publish(fitted(1))

    def write():
        while not stop.is_set():
            writer.publish(fitted(2))

    (thread := threading.Thread(target=write)).start()
    try:
        with LiveModel("store") as one, LiveModel(redis.url()) as other:
            for _ in range(15):
                version = roll_back("store", 1, redis=redis.url()).version
                eventually(lambda: writer.latest() > version + 1)  # noqa: B023
                assert [live.wait_for(version, 10).version for live in (one, other)] == [version] * 2
                release_pin("store")
                assert one.wait_for(version + 2, 10) and other.wait_for(version + 2, 10)
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("keyed", [False, True])
def test_a_running_job_scores_with_the_pinned_model_and_goes_on_learning(clients, workers, keyed):
    source, node, _ = pipeline(2, Window("200rows"), clients(workers) if workers else None, model_per_key=keyed)
    node.sink_to_snapshots("store")
    scored, key = node.scores.sink_to_list(), "a" if keyed else None

    def next_version():
        rows, before = correlated(200, 6, len(scored)), sum(map(len, scored))
        source.emit(Batch(rows, keys=key))
        eventually(lambda: sum(map(len, scored)) == before + 200)
        if version := int(scored[-1].model_version[-1]):
            np.testing.assert_allclose(scored[-1].spe[-1], load_model("store", version, key=key).score(rows[-1]).spe)
        return version

    eventually(lambda: next_version() > 2)
    pinned = roll_back("store", 1, key=key).version
    eventually(lambda: next_version() == pinned)
    assert {next_version() for _ in range(4)} == {pinned} == {load_model("store", key=key).version}
    newest = release_pin("store", key=key).version
    assert newest > pinned
    eventually(lambda: next_version() > newest)
    node.flush()


def test_a_pinned_monitor_keeps_alarming_on_a_change_that_it_had_accepted():
    rows = correlated(9000, 6)
    rows[2000:, 1] += 8
    source, node, _ = pipeline(2, Window("500rows"), monitor=True)
    node.sink_to_snapshots("store")
    scored, events = node.scores.sink_to_list(), node.events.sink_to_list()
    source.emit(rows[:5000])
    assert scored[-1].alarm[-100:].mean() < 0.1
    pinned, accepted = roll_back("store", 2).version, sum(hasattr(event, "cause") for event in events)
    eventually(lambda: node.versions.pinned and node.versions.pinned.version == pinned)
    scored.clear()
    source.emit(rows[5000:])
    node.flush()
    assert all(batch.alarm.all() and (batch.model_version == pinned).all() for batch in scored)
    assert sum(hasattr(event, "cause") for event in events) == accepted == 1


def test_a_pinned_model_of_another_job_is_passed_over(caplog):
    save_model(fitted(1, width=7), "store")
    roll_back("store", 1)
    source, node, _ = pipeline(2, Window("100rows"))
    node.sink_to_snapshots("store")
    scored = node.scores.sink_to_list()
    source.emit(X)
    node.flush()
    assert scored[-1].model_version[-1] == 3 and caplog.text.count("does not fit this job") == 1


def test_a_followed_job_passes_a_rollback_on_to_redis_and_resumes_under_it(tmp_path, redis):
    def arrive(number):
        times = seconds(np.arange(200) + 200 * number)
        pd.DataFrame(correlated(200, 6, number)).add_prefix("f").assign(time=times).to_parquet(f"in/.{number}")
        Path(f"in/.{number}").rename(f"in/{number}.parquet")

    Path("in").mkdir()
    arrive(0)
    words = ["run", "in", "--follow", "--window", "50s", "--store", "store", "--redis", redis.url(), "--workers", 0]
    with Job(tmp_path, *words, "--out", "out.parquet") as job:
        job.says("Version 3")
        with LiveModel(redis.url()) as live:
            assert live.wait_for(roll_back("store", 1).version, 20).window_end == seconds(50)
    arrive(1)
    command(*words, "--out", "out.parquet", "--until-caught-up")
    # The killed job had no checkpoint, and finds its three models again.
    assert [model.window_end for model in models_in("store")] == list(seconds([50, 100, 150, 50, 200, 250, 300, 350]))
    assert (
        set(pd.read_parquet("out.parquet").model_version) == {4} and redis.client.hget("pca:model", "version") == b"4"
    )


def test_two_versions_are_compared():
    frame = pd.DataFrame(X, columns=list("abcdef"))
    tables = frame, frame[::2].assign(c=frame.c + 5), frame.drop(columns="a").assign(g=frame.a)
    one, other, _ = (save_model(HybridPCA(2).fit(table).model_, "store") for table in tables)
    found = json.loads(command("inspect", "store", "--version", 2, "--compare", 1, "--json"))
    assert found["drift"] == pytest.approx(np.degrees(subspace_angles(one.components.T, other.components.T).max()))
    assert next(iter(found["mean_shifts"].items())) == ("c", pytest.approx(5, abs=0.2))
    assert found["n_samples"] == [200, 100] and found["limits"]["distance"][1] == other.limits.distance
    assert "Features added: 'g'.\nFeatures removed: 'a'." in command("inspect", "store", "--compare", 1)
