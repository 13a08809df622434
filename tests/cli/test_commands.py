import json
import signal
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest

from hybridpca import HybridPCA, HybridPCAError, load_model, save_model
from hybridpca.sources import text_file
from hybridpca.store.snapshots import Store
from hybridpca.stream import time_order
from tests.support import assert_is_pca_of, command, correlated, models_in, python, seconds

FEATURES = list("abcde")
RUN = ["--time-column", "time", "--id-column", "id", "--window", "60s", "--slide", "20s", "--components", "2"]


@pytest.fixture
def frame(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(text_file, "_RANGE_BYTES", (4000, 4000))
    monkeypatch.setattr(time_order, "SPLIT_BYTES", 8000)
    times = np.sort(np.random.default_rng(0).integers(0, 200, 600))
    frame = pd.DataFrame(correlated(600, 5, offset=9) * [1, 10, 100, 1, 1], columns=FEATURES)
    frame = frame.assign(time=seconds(times + 1000 * (times > 150)), id=[f"r{row:03d}" for row in range(600)])
    frame.to_csv("rows.csv", index=False)
    return frame


def assert_rows_follow_from_their_versions(output, frame, store):
    assert output.id.tolist() == frame.id.tolist()
    for version, rows in output.groupby("model_version"):
        scores = load_model(store, version).score(frame[FEATURES].iloc[rows.index])
        kept = scores.components.shape[1]
        np.testing.assert_allclose(rows.filter(like="pc").iloc[:, :kept], scores.components, atol=1e-9)
        np.testing.assert_allclose(rows[["spe", "t2"]].T, [scores.spe, scores.t2], atol=1e-9)
        assert rows.filter(like="pc").iloc[:, kept:].isna().all(axis=None)


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("workers", [0, 1, 3])
def test_run_gives_each_window_its_pca_and_each_row_the_model_before_it(frame, shuffled, workers):
    frame = frame.sample(frac=1, random_state=0).reset_index(drop=True) if shuffled else frame
    frame.to_csv("rows.csv", index=False)
    command("run", "rows.csv", *RUN, "--store", "store", "--out", "out.parquet", "--workers", workers)
    models, output = models_in("store"), pd.read_parquet("out.parquet")
    starts = [
        s for s in seconds(range(-40, 1300, 20)) if frame.time.between(s, s + np.timedelta64(60, "s"), "left").sum() > 2
    ]
    assert [model.window_start for model in models] == starts
    for model in models:
        rows = frame[frame.time.between(model.window_start, model.window_end, "left")]
        assert_is_pca_of(model, rows[FEATURES].to_numpy(), standardize=True)
    assert list(output) == ["time", "id", "pc1", "pc2", "spe", "t2", "model_version"]
    ends = np.array([model.window_end for model in models])
    assert output.model_version.tolist() == np.searchsorted(ends, frame.time, "right").clip(min=1).tolist()
    assert_rows_follow_from_their_versions(output, frame, "store")


def test_a_replay_with_every_option_does_not_depend_on_the_workers(frame):
    options = ["--window", "200rows", "--refresh-every", 70, "--decay", 0.5, "--components", 0.8, "--chunk-size", 3]
    for workers in (0, 2):
        where = ["--store", f"store{workers}", "--out", f"out{workers}.csv", "--workers", workers]
        command("run", "rows.csv", "--id-column", "id", *options, *where)
    assert [m.refreshed_at or m.window_end for m in models_in("store2")] == [70, 140, 200, 270, 340, 400, 470, 540, 600]
    output = pd.read_csv("out2.csv")
    pd.testing.assert_frame_equal(output, pd.read_csv("out0.csv"), atol=1e-9)
    assert output.model_version[[0, 139, 140, 200, 599]].tolist() == [1, 1, 2, 3, 8]
    assert_rows_follow_from_their_versions(output, frame, "store2")


def test_unsorted_parquet_with_a_categorical_id(frame):
    frame = frame[::-1].reset_index(drop=True)
    frame.astype({"id": "category"}).to_parquet("rows.parquet")
    command("run", "rows.parquet", *RUN, "--store", "store", "--out", "out.csv")
    assert_rows_follow_from_their_versions(pd.read_csv("out.csv"), frame, "store")


def test_rows_before_a_first_model_that_comes_only_at_the_end(frame):
    command("run", "rows.csv", "--id-column", "id", "--window", "9999rows", "--store", "store", "--out", "out.csv")
    assert_rows_follow_from_their_versions(pd.read_csv("out.csv"), frame, "store")


@pytest.mark.parametrize("init", ["store", "elsewhere"])
def test_a_batch_model_starts_a_run(frame, init):
    command("fit", "rows.csv", "--components", 2, "--store", init)
    command("run", "rows.csv", *RUN, "--init", init, "--store", "store", "--out", "out.csv")
    output = pd.read_csv("out.csv")
    assert (output.model_version[0], load_model("store", 1).n_samples, load_model("store", 2).n_samples < 600) == (
        1,
        600,
        True,
    )
    assert_rows_follow_from_their_versions(output, frame, "store")


@pytest.mark.parametrize("name", ["rows.csv", "rows.parquet", "rows.npy"])
def test_fit_score_and_inspect(frame, name):
    frame.to_parquet("rows.parquet")
    np.save("rows.npy", frame[FEATURES])
    command("fit", name, "--components", 3, "--no-standardize", "--store", "store", "--workers", 2)
    model = load_model("store")
    assert_is_pca_of(model, frame[FEATURES].to_numpy())

    described = json.loads(command("inspect", "store", "--json"))
    assert (described["version"], described["n_samples"]) == (1, 600)
    assert described["feature_names"] == (["x0", "x1", "x2", "x3", "x4"] if name == "rows.npy" else FEATURES)
    assert described["explained_variance"] == model.explained_variance.tolist()
    assert "3 components of 5 features" in command("inspect", "store")

    command("score", "rows.csv", "--id-column", "id", "--store", "store", "--out", "out.csv")
    output = pd.read_csv("out.csv")
    assert output.alarm.tolist() == model.score(frame[FEATURES]).alarm.tolist()
    assert_rows_follow_from_their_versions(output, frame, "store")


def test_yaml_and_flags_are_one_set_of_settings(frame, tmp_path):
    frame.rename(columns={"e": "no"}).to_csv("rows.csv", index=False)
    text = "inputs: rows.csv\nstore: store\ncomponents: 1\nignore: [no]\nwindow: 300rows\nstandardize: false\nkeep: 1\n"
    (tmp_path / "job.yaml").write_text(text)
    command("fit", "--config", "job.yaml")
    command("run", "--config", "job.yaml", "--components", 2, "--ignore", "a,b")
    (model,) = models_in("store")
    assert (model.version, model.feature_names) == (3, ("c", "d", "no"))
    assert_is_pca_of(model, frame[["c", "d", "e"]].to_numpy()[300:])


def test_text_stays_text_in_a_spreadsheet(frame):
    frame.assign(id=["=1+1", "@x", "-5", "007"] * 150).to_csv("rows.csv", index=False)
    command("run", "rows.csv", *RUN, "--store", "store", "--out", "out.csv")
    assert pd.read_csv("out.csv").id[:4].tolist() == ["'=1+1", "'@x", "-5", "007"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit absent.csv --store s", "No file is at absent.csv"),
        ("fit rows.csv", "--store is missing"),
        ("fit rows.csv --store s --components many", "--components is 'many', but must be a count"),
        ("fit rows.csv --store s --components 9", "only 5 features"),
        ("fit rows.csv --store s --ignore aa", "Did you mean 'a'"),
        ("fit rows.csv --store rows.csv/s", "Cannot use rows.csv/s"),
        ("fit rows.csv --store nowhere://s", "Protocol not known"),
        ("fit rows.csv --store s --config typo.yaml", "unknown setting 'component'. Did you mean 'components'"),
        ("fit rows.csv --store s --workers 2 --scheduler tcp://127.0.0.1:1", "only one of them"),
        ("run rows.csv --store s --window 5min --ignore time", "--time-column"),
        ("run rows.csv --store s --window 3rows --components 3", "would never give a model"),
        ("run rows.csv --store s --window 1ms --time-column time --ignore a --components 4 --decay 1", "decay is 1.0"),
        ("run rows.csv --store s --window 50rows --out rows.csv", "would be lost"),
        ("run rows.csv --store s --window 50rows --out out.txt", "end in .csv or .parquet"),
        ("score rows.csv --store s --out out.csv", "holds no models"),
        ("inspect s", "holds no models"),
    ],
)
def test_mistakes_are_explained(frame, tmp_path, arguments, message):
    (tmp_path / "typo.yaml").write_text("component: 3\n")
    with pytest.raises(HybridPCAError, match=message):
        command(*arguments.split())
    assert not Store("s").versions()


def test_an_error_on_a_worker_is_one_line_and_keeps_the_old_output(frame, tmp_path):
    save_model(HybridPCA(2).fit(frame[FEATURES]).model_, "store")
    frame.assign(c=frame.c.where(frame.index != 500, 1e200)).to_csv("rows.csv", index=False)
    (tmp_path / "out.csv").write_text("precious")
    done = python("-m", "hybridpca", "score", "rows.csv", "--store", "store", "--out", "out.csv", check=False)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert done.stderr.splitlines()[-1].startswith("Error: rows.csv, line 502: 'c' is 1e+200")
    assert (tmp_path / "out.csv").read_text() == "precious" and not list(tmp_path.glob(".*.tmp"))


def test_ctrl_c_stops_cleanly(frame, tmp_path):
    np.save("rows.npy", correlated(200_000, 5))
    arguments = ["run", "rows.npy", "--window", "20rows", "--store", "store", "--out", "out.csv"]
    with subprocess.Popen([sys.executable, "-m", "hybridpca", *arguments], stderr=subprocess.PIPE, text=True) as job:
        while len(Store("store").versions()) < 3:
            assert job.poll() is None
            time.sleep(0.05)
        job.send_signal(signal.SIGINT)
        said = job.communicate(timeout=20)[1]
    assert job.returncode == 130 and "Traceback" not in said and said.endswith("Stopped.\n")
    assert f"Stored {len(models_in('store'))} models" in said
    assert sorted(path.name for path in tmp_path.iterdir()) == ["rows.csv", "rows.npy", "store"]


def test_the_demo_catches_its_planted_fault(tmp_path):
    said = python("-m", "hybridpca", "demo", cwd=tmp_path).stdout
    assert "Alarms: 100.0% of the faulty rows" in said
    # Of the 11 windows, one closes during the fault and the last is only half there.
    assert len(Store(tmp_path / "hybridpca-demo").versions()) == 9
    assert "x17" in (tmp_path / "hybridpca-demo" / "report.html").read_text()


REPRODUCE = """
import sys, numpy as np, pandas as pd, hybridpca
rows, output = pd.read_csv(sys.argv[1], sep=";"), pd.read_parquet(sys.argv[3])
assert (output.datetime == pd.to_datetime(rows.datetime)).all()
for version, part in output.groupby("model_version"):
    scores = hybridpca.load_model(sys.argv[2], version=version).score(rows.iloc[part.index])
    expected = np.column_stack([scores.components, scores.spe, scores.t2])
    np.testing.assert_allclose(part[["pc1", "pc2", "pc3", "pc4", "spe", "t2"]], expected, rtol=1e-9, atol=1e-9)
print(len(output), output.model_version.nunique())
"""


@pytest.mark.slow
def test_the_pump_on_two_processes_with_minio(shared, minio, bucket, two_processes, tmp_path):
    rows, store, out = shared / "skab/anomaly-free/anomaly-free.csv", f"{bucket[0]}/pump", tmp_path / "out.parquet"
    options = ["--time-column", "datetime", "--window", "30min", "--slide", "5min", "--components", 4]
    cluster = ["--scheduler", two_processes.scheduler.address]
    python("-m", "hybridpca", "run", rows, *options, "--store", store, "--out", out, *cluster, env=minio)
    assert python("-c", REPRODUCE, rows, store, out, env=minio).stdout == "9405 33\n"

    frame, model = (
        pd.read_csv(rows, sep=";", parse_dates=["datetime"]),
        load_model(store, 20, storage_options=bucket[1]),
    )
    window = frame[frame.datetime.between(model.window_start, model.window_end, "left")]
    assert_is_pca_of(model, window.drop(columns="datetime").to_numpy(), standardize=True)


def test_input_and_output_on_s3(frame, bucket, two_processes, tmp_path):
    url, options = bucket
    frame[:200].to_csv(f"{url}/rows/1.csv", index=False, storage_options=options)
    frame[200:].to_parquet(f"{url}/rows/2.parquet", storage_options=options)
    (tmp_path / "s3.yaml").write_text(json.dumps({"storage_options": options}))
    where = ["--store", "store", "--out", f"{url}/out.parquet", "--scheduler", two_processes.scheduler.address]
    command("run", f"{url}/rows/*", *RUN, "--config", "s3.yaml", *where)
    assert_rows_follow_from_their_versions(
        pd.read_parquet(f"{url}/out.parquet", storage_options=options), frame, "store"
    )
