"""Replays of files that are broken off at a checkpoint, or between two, against the unbroken run."""

import os
from itertools import count

import numpy as np
import pandas as pd
import pytest

from hybridpca import HybridPCAError
from hybridpca.sources import text_file
from hybridpca.store.checkpoints import Checkpoints
from hybridpca.store.snapshots import Store
from hybridpca.stream import time_order
from hybridpca.stream.recovery import Keeper
from tests import host_cupy
from tests.jobs import Job
from tests.servers import eventually
from tests.support import assert_same_models, command, correlated, models_in, seconds

TIMED = ["--time-column", "time", "--window", "300s", "--slide", "100s"]
MONITOR = ["--smooth", 3, "--accept-after", "250s", "--events", "{}.events.csv"]


class Crash(HybridPCAError):
    pass


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(text_file, "_RANGE_BYTES", (30_000, 30_000))
    monkeypatch.setattr(time_order, "SPLIT_BYTES", 30_000)


def write_rows(width=6, shuffled=False, rows=1500):
    X = correlated(rows, width, offset=4)
    X[700:, 1] += 6
    X[[450, 520], 3] += 30
    frame = pd.DataFrame(X).add_prefix("f").assign(time=seconds(range(rows)), id=np.arange(rows))
    (frame.sample(frac=1, random_state=0) if shuffled else frame).to_csv("rows.csv", index=False)


def run(name, into, options, *more):
    options = [str(option).format(into) for option in options]
    return command(name, "rows.csv", "--id-column", "id", "--store", into, "--out", f"{into}.parquet", *options, *more)


def failing(method, every):
    calls = count(1)

    def crashing(*given):
        if next(calls) % every == 0:
            raise Crash
        return method(*given)

    return crashing


def crash_instead_of_checkpoint(monkeypatch, number):
    monkeypatch.setattr(Checkpoints, "write", failing(Checkpoints.write, number))
    # One after each step, whether or not the last one has been written.
    monkeypatch.setattr(Keeper, "due", True)


@pytest.mark.parametrize(
    ("name", "options", "data"),
    [
        ("run", [*TIMED, "--components", 2], {}),
        ("run", [*TIMED, "--components", 2, "--lags", 2], {"shuffled": True}),
        ("run", ["--window", "200rows", "--refresh-every", 70, "--decay", 0.5, "--components", 0.8, "--align"], {}),
        ("run", [*TIMED, "--components", 3, "--chunk-size", 4, "--checkpoint-codec", "snappy"], {}),
        ("run", ["--window", "60rows", "--slide", "20rows", "--components", 2], {"width": 80, "rows": 700}),
        ("run", [*TIMED, "--components", 2, "--solver", "sketch", "--accuracy", 0.6], {"width": 70}),
        ("run", [*TIMED, "--components", 2, "--device", "cuda"], {}),
        ("monitor", [*TIMED, "--components", 2, *MONITOR], {}),
        ("monitor", [*TIMED, "--components", 2, "--lags", 1, "--events", "{}.events.csv"], {"shuffled": True}),
    ],
    ids=["plain", "unsorted lags", "decay", "tiles", "few wide rows", "sketch", "gpu", "monitor", "unsorted monitor"],
)
def test_a_replay_that_keeps_crashing_gives_what_the_unbroken_one_does(monkeypatch, clients, name, options, data):
    if "cuda" in options:
        host_cupy.install(monkeypatch)
    write_rows(**data)
    run(name, "unbroken", options)
    # Each try gets four checkpoints further, and has gone beyond the last when it crashes.
    crash_instead_of_checkpoint(monkeypatch, 5)
    for tries in count():
        cluster = ["--scheduler", clients(2).scheduler.address] if tries % 8 == 1 else []
        try:
            run(name, "broken", options, *cluster)
            break
        except Crash:
            assert not os.path.exists("broken.parquet")
    assert tries >= 2
    assert_same_models(models_in("broken"), models_in("unbroken"))
    pd.testing.assert_frame_equal(pd.read_parquet("broken.parquet"), pd.read_parquet("unbroken.parquet"), atol=1e-7)
    if name == "monitor":
        events = pd.read_csv("unbroken.events.csv")
        pd.testing.assert_frame_equal(pd.read_csv("broken.events.csv"), events)
        assert len(events) > 1
    assert not os.listdir("broken/checkpoints/parts")


def broken_off(monkeypatch, options=TIMED, checkpoints=3):
    with monkeypatch.context() as patch, pytest.raises(Crash):
        crash_instead_of_checkpoint(patch, checkpoints + 1)
        run("run", "store", options)


def test_killed_before_its_first_checkpoint_or_run_again_a_job_repeats_no_model(monkeypatch):
    write_rows()
    run("run", "unbroken", TIMED)
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(Store, "publish", failing(Store.publish, 6))
        run("run", "store", TIMED)
    assert len(models_in("store")) == 5
    for _ in range(2):
        run("run", "store", TIMED)
        assert_same_models(models_in("store"), models_in("unbroken"))
    # With other settings, it is another job.
    run("run", "store", TIMED, "--components", 1)
    assert len(models_in("store")) == 2 * len(models_in("unbroken"))


def test_contradictions_are_refused_by_name(monkeypatch):
    write_rows()
    broken_off(monkeypatch)
    with pytest.raises(HybridPCAError, match=r"standardize was True and is False; lags was 0 and is 1.*--no-resume"):
        run("run", "store", TIMED, "--lags", 1, "--no-standardize")
    with pytest.raises(HybridPCAError, match="monitor was False and is True"):
        run("monitor", "store", TIMED)
    write_rows(rows=1400)
    with pytest.raises(HybridPCAError, match=r"rows\.csv has changed"):
        run("run", "store", TIMED)
    assert "Read 1,400 rows" in run("run", "store", TIMED, "--no-resume")


def test_a_job_resumes_though_retention_has_taken_its_models(monkeypatch):
    write_rows()
    run("run", "unbroken", TIMED)
    broken_off(monkeypatch, [*TIMED, "--keep", 1])
    run("run", "store", TIMED, "--keep", 1)
    (last,), expected = models_in("store"), models_in("unbroken")[-1]
    np.testing.assert_allclose(last.components, expected.components, atol=1e-9)
    pd.testing.assert_frame_equal(
        *(pd.read_parquet(f"{name}.parquet").drop(columns="model_version") for name in ("store", "unbroken"))
    )


def test_sigterm_checkpoints_and_the_same_command_goes_on(tmp_path):
    np.save("rows.npy", correlated(12_000, 5))
    options = ["rows.npy", "--window", "20rows", "--components", 2, "--out", "out.csv", "--store", "store"]
    with Job(tmp_path, "run", *options) as job:
        eventually(lambda: os.path.exists("store/models/0000000003.npz"))
        assert job.stop() == 130
    stored = len(models_in("store"))
    said = command("run", *options)
    assert f"after {20 * stored:,} rows" in said and stored < 600 == len(models_in("store"))
    assert pd.read_csv("out.csv").model_version.tolist() == np.maximum(np.arange(12_000) // 20, 1).tolist()


def test_a_monitor_on_files_sends_alarms_with_stable_ids(monkeypatch):
    write_rows()
    options = [*TIMED, "--alarms", "alarms.jsonl"]
    with monkeypatch.context() as patch, pytest.raises(Crash):
        crash_instead_of_checkpoint(patch, 9)
        run("monitor", "store", options)
    run("monitor", "store", options)
    alarms, output = pd.read_json("alarms.jsonl", lines=True), pd.read_parquet("store.parquet")
    assert alarms.drop_duplicates("alarm_id").id.tolist() == output.id[output.alarm].astype(int).tolist()
    assert 450 in alarms.id.values
