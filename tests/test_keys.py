"""A model for each key equals the job on that key's rows alone."""

import json
import time

import numpy as np
import pandas as pd
import pytest

from hybridpca import Batch, HybridPCA, HybridPCAError, Incident, NewNormal, Window, load_model, save_model
from hybridpca.sources import key_piles, text_file
from hybridpca.store.snapshots import Store
from hybridpca.stream import key_codes, keyed_files, keyed_job
from tests.support import assert_is_pca_of, assert_same_models, command, correlated, pipeline, seconds

FEATURES = list("abcd")
KEYS = ["pump 1", "../pump/2", "007"]
WINDOWS = ["--window", "400s", "--slide", "200s", "--components", 2]


def fleet(rows=2400, keys=KEYS, shares=(0.7, 0.15, 0.15)):
    """Each machine has its own level."""
    codes = np.random.default_rng(1).choice(len(keys), rows, p=shares)
    frame = pd.DataFrame(correlated(rows, 4) + 50 * codes[:, None], columns=FEATURES)
    return frame.assign(time=seconds(np.arange(rows) // 2), machine=np.array(keys, object)[codes])


def models_of(store, key):
    own = Store(store).of_key(key)
    return [own.read(version).model for version in own.versions()]


@pytest.fixture
def frame(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(text_file, "_RANGE_BYTES", (30_000, 30_000))
    # The first key is too large for one task.
    monkeypatch.setattr(keyed_files, "_TASK_BYTES", 30_000)
    monkeypatch.setattr(key_piles, "SPLIT_BYTES", 30_000)
    frame = fleet()
    frame.loc[1500:1540, "a"] += 9 * (frame.machine[1500:1541] == "007")
    frame.loc[::50, "b"] = np.nan
    frame.to_csv("rows.csv", index=False)
    return frame


@pytest.mark.parametrize(
    ("job", "workers", "shuffled"), [("run", 0, True), ("monitor", 0, False), ("monitor", 2, True)]
)
def test_each_key_of_a_file_runs_as_if_it_were_alone(frame, job, workers, shuffled):
    frame = frame.sample(frac=1, random_state=0).reset_index(drop=True) if shuffled else frame
    frame.to_csv("rows.csv", index=False)
    keyed = [job, "rows.csv", *WINDOWS, "--model-per", "machine", "--store", "all", "--workers", workers]
    command(*keyed, "--out", "all.parquet")
    output = pd.read_parquet("all.parquet")
    assert output.machine.tolist() == frame.machine.tolist() and Store("all").keys() == sorted(KEYS)
    for at, key in enumerate(KEYS):
        frame[frame.machine == key].to_csv("own.csv", index=False)
        command(job, "own.csv", *WINDOWS, "--id-column", "machine", "--store", at, "--out", "own.parquet")
        assert_same_models(models_of("all", key), models_of(str(at), None), limits=False)
        own, alone = output[frame.machine == key].reset_index(drop=True), pd.read_parquet("own.parquet")
        pd.testing.assert_frame_equal(
            own.filter(regex="time|pc|spe|version"), alone.filter(regex="time|pc|spe|version")
        )
    assert load_model("all", key="007").key == "007"
    # A job that is run again finds its models.
    before = len(models_of("all", "007")), len(models_of("all", "pump 1"))
    command(*keyed, "--out", "again.parquet")
    assert (len(models_of("all", "007")), len(models_of("all", "pump 1"))) == before
    pd.testing.assert_frame_equal(pd.read_parquet("again.parquet"), output)


def test_fit_then_score_and_monitor_by_key(frame):
    rare = frame[1:2].assign(machine="new")
    pd.concat([frame[:1400], rare]).dropna().to_csv("normal.csv", index=False)
    said = command("fit", "normal.csv", "--model-per", "MACHINE", "--store", "store", "--components", 0.8)
    assert "Stored 3 models of 3 keys" in said and "for 1 key: 'new'" in said
    for key in KEYS:
        rows = frame[:1400].dropna().query("machine == @key")[FEATURES].to_numpy()
        assert_is_pca_of(load_model("store", key=key), rows, standardize=True)
    pd.concat([frame, rare]).to_csv("rows.csv", index=False)
    command("score", "rows.csv", "--model-per", "machine", "--store", "store", "--out", "out.parquet")
    output = pd.read_parquet("out.parquet")
    assert output.iloc[-1][["pc1", "spe"]].isna().all() and output.model_version.iloc[-1] == 0
    for key, rows in frame.groupby("machine"):
        np.testing.assert_allclose(output.score[rows.index], load_model("store", key=key).score(rows).score)

    files = ["--events", "events.csv", "--alarms", "alarms.jsonl", "--out", "out.parquet"]
    command("monitor", "rows.csv", *WINDOWS, "--model-per", "machine", "--store", "store", "--init", "store", *files)
    output, events = pd.read_parquet("out.parquet"), pd.read_csv("events.csv", dtype={"key": str})
    assert output.alarm[1500:1541][frame.machine == "007"].all() and output.model_version[0] == 1
    assert events.loc[events.peak.idxmax(), ["key", "features"]].str[:3].tolist()[0] == "007"
    assert (
        pd.read_json("alarms.jsonl", lines=True, dtype=False).machine.tolist() == output.machine[output.alarm].tolist()
    )
    assert json.loads(command("inspect", "store", "--json"))["keys"] == sorted([*KEYS, "new"])
    assert json.loads(command("inspect", "store", "--key", "007", "--json"))["key"] == "007"
    with pytest.raises(HybridPCAError, match=r"a model for each key.*--model-per"):
        command("score", "rows.csv", "--store", "store", "--out", "out.csv")


def test_versions_go_on_from_those_in_the_store(frame):
    command("fit", "rows.csv", "--model-per", "machine", "--store", "store")
    command("run", "rows.csv", *WINDOWS, "--model-per", "machine", "--store", "store", "--out", "out.parquet")
    output = pd.read_parquet("out.parquet")
    assert output.model_version.min() == 2
    for (key, version), rows in output.groupby(["machine", "model_version"]):
        expected = load_model("store", version, key=key).transform(frame.loc[rows.index])
        np.testing.assert_allclose(rows[["pc1", "pc2"]], expected, atol=1e-9)


def test_a_key_with_a_handful_of_rows_raises_no_alarms(frame):
    frame.groupby("machine").head(7).to_csv("few.csv", index=False)
    command("fit", "few.csv", "--model-per", "machine", "--store", "store")
    assert "0 alarms" in command("score", "rows.csv", "--model-per", "machine", "--store", "store", "--out", "out.csv")
    assert "too few for alarms" in command("inspect", "store", "--key", "007")


def test_too_many_keys_are_refused(frame, monkeypatch):
    monkeypatch.setattr(key_codes, "MOST_KEYS", 2)
    with pytest.raises(HybridPCAError, match="over 2, which is the limit"):
        command("fit", "rows.csv", "--model-per", "machine", "--store", "store")
    source, node, _ = pipeline(1, Window("10rows"), model_per_key=True)
    with pytest.raises(HybridPCAError, match="limit"):
        source.emit(Batch(np.eye(3), keys=[1, 2, 3]))
    source.emit(Batch(np.eye(3), keys=[8, 9, 9]))
    node.flush()
    assert node.counts.rows == 3


@pytest.mark.parametrize("key", ["", ".", "..", "a/b", "%", "a=b", "ü" * 300, 7, "Pump"])
def test_any_key_has_a_folder_of_its_own_within_the_store(tmp_path, key):
    model = HybridPCA(1).fit(correlated(20, 3)).model_
    Store(tmp_path / "store").of_key(key).begin("job")
    assert save_model(model, tmp_path / "store", key=key).key == str(key)
    assert [path.parent.parent.parent for path in tmp_path.rglob("*.npz")] == [tmp_path / "store/keys"]
    assert Store(tmp_path / "store").keys() == [str(key)]
    assert load_model(tmp_path / "store", key=7.0 if key == 7 else key).version == 1


@pytest.mark.parametrize(
    ("workers", "window"), [(0, Window("400s", "200s")), (3, Window("400s")), (2, Window("90rows"))]
)
def test_a_stream_gives_each_key_its_windows(clients, tmp_path, monkeypatch, workers, window):
    monkeypatch.setattr(keyed_job, "_ROUND_ROWS", 200)
    frame = fleet()
    # One machine falls silent.
    frame = frame[(frame.machine != "007") | (frame.index < 700)].reset_index(drop=True)
    save_model(HybridPCA(1).fit(np.eye(4)).model_, tmp_path, key="007")
    source, node, models = pipeline(2, window, clients(workers) if workers else None, model_per_key=True)
    node.sink_to_snapshots(tmp_path)
    scores = node.scores.sink_to_list()
    for rows in np.array_split(frame.index, 7):
        source.emit(Batch(frame.loc[rows, FEATURES], frame.time[rows], ids=rows, keys=frame.machine[rows]))
    deadline = time.monotonic() + 10
    while not any(model.key == "007" for model in models):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    node.flush()
    for key, rows in frame.groupby("machine"):
        places = np.arange(len(rows)) if window.by_count else rows.time.to_numpy()
        own = [model for model in models if model.key == key]
        assert sum(model.n_samples for model in own) >= len(rows) * window.size // window.slide - 4
        for model in own:
            within = (model.window_start <= places) & (places < model.window_end)
            assert_is_pca_of(model, rows[FEATURES].to_numpy()[within])
    assert np.concatenate([batch.ids for batch in scores]).tolist() == frame.index.tolist()
    versions, components = (
        np.concatenate([getattr(b, name) for b in scores]) for name in ("model_version", "components")
    )
    assert versions.max() > 1
    for (key, version), rows in frame[versions > 0].groupby(["machine", versions[versions > 0]]):
        np.testing.assert_allclose(
            components[rows.index], load_model(tmp_path, version, key=key).transform(rows), atol=1e-9
        )


def test_a_live_monitor_alarms_and_takes_a_new_normal_for_one_key(monkeypatch):
    monkeypatch.setattr(keyed_job, "_ROUND_ROWS", 100)
    frame = fleet(6000, [1, 2], (0.5, 0.5))
    frame.loc[3000:, "a"] += 20 * (frame.machine[3000:] == 2)
    source, node, _ = pipeline(2, Window("500s"), monitor=True, accept_after="1h", model_per_key=True)
    scores, events, late = (stream.sink_to_list() for stream in (node.scores, node.events, node.late))
    for rows in np.array_split(frame.index, 60):
        source.emit(Batch(frame.loc[rows, FEATURES], frame.time[rows], keys=frame.machine[rows]))
        if rows[0] == 4000:
            node.rebaseline(2)
    source.emit(Batch(frame[FEATURES][:5], frame.time[:5], keys=1))
    node.flush()
    alarms = pd.Series(np.concatenate([batch.alarm for batch in scores])[:6000])
    faulty = frame.machine == 2
    assert alarms[faulty].loc[3000:3900].all() and alarms[faulty].loc[5000:].mean() < 0.1 > alarms[~faulty].mean()
    assert max((e for e in events if isinstance(e, Incident)), key=lambda incident: incident.rows).key == "2"
    assert [event.key for event in events if isinstance(event, NewNormal)] == ["2"]
    assert node.counts.late == sum(len(batch.X) for batch in late) == 5


def test_a_followed_folder_resumes_every_key_on_other_workers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame, job = fleet(), ["monitor", "in", "--follow", "--until-caught-up", *WINDOWS, "--model-per", "machine"]
    (tmp_path / "in").mkdir()
    frame[:1300].to_parquet("in/1.parquet")
    command(*job, "--store", "store", "--out", "out.parquet", "--workers", 2)
    frame[1300:].to_parquet("in/2.parquet")
    assert "after 1,300 rows" in command(*job, "--store", "store", "--out", "out.parquet", "--false-alarm-rate", 0.01)
    assert pd.read_parquet("out.parquet").machine.tolist() == frame.machine.tolist()
    for key, rows in frame.groupby("machine"):
        models = models_of("store", key)
        assert [model.window_end for model in models] == list(seconds([200, 400, 600, 800, 1000]))
        within = rows[rows.time.between(*seconds([400, 799]))][FEATURES]
        # A monitor keeps a few rows out.
        assert 0.9 * len(within) <= models[3].n_samples <= len(within)
        np.testing.assert_allclose(models[3].mean, within.mean(), atol=0.1)
