"""Unreduced rows in a Hudi table or Parquet, read back by hudi-rs and by `fit`."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import streamz
from hudi import HudiTableBuilder

from hybridpca import HybridPCAError, Window, load_model
from hybridpca.sinks import raw_rows
from hybridpca.sinks.hudi import HudiOutlet
from hybridpca.store.folder import Folder
from tests.jobs import Job
from tests.servers import eventually
from tests.support import assert_is_pca_of, command, correlated, seconds
from tests.topics import Rows

pytestmark = pytest.mark.usefixtures("in_folder")
X = correlated(600, 4)
FRAME = pd.DataFrame(X, columns=["a", "b c", "d.é", "e"]).assign(time=seconds(range(600)), row=range(600))
RUN = ["--window", "100s", "--components", 2, "--store", "store", "--id-column", "row"]


def read_hudi(url, options=None):
    builder = HudiTableBuilder.from_base_uri(url if options else Path(url).resolve().as_uri())
    if options:
        names = {"aws_endpoint": "endpoint_url", "aws_access_key_id": "key", "aws_secret_access_key": "secret"}
        given = {name: options[ours] for name, ours in names.items()}
        builder = builder.with_options(given | {"aws_allow_http": "true", "aws_region": "us-east-1"})
    return pa.Table.from_batches(builder.build().read()).to_pandas()


def test_each_row_is_there_once_after_kills_and_fit_reads_it_back(tmp_path, kafka, bucket, minio):
    (root, options), rows, topic = bucket, Rows.made(6000, 2, disorder=5), kafka.topic(2)
    table, commits = f"{root}/raw", lambda: sum(n.endswith(".commit") for n in Folder(table, options).names(".hoodie"))
    words = ["run", kafka.url(topic), "--time-column", "time", "--id-column", "id", "--window", "60s", "--workers", 2]
    words += ["--store", f"{root}/store", "--offline", table, "--checkpoint-every", "1s"]
    for part in np.split(np.arange(4000), 2):
        before = commits()
        with Job(tmp_path, *words, env=minio):
            rows.send(kafka, topic, slice(part[0], part[1000]))
            eventually(lambda: commits() > before)  # noqa: B023
            rows.send(kafka, topic, slice(part[1000], part[-1] + 1))
    rows.send(kafka, topic, slice(4000, None))
    Path("job.yaml").write_text(f"storage_options: {options}")
    command(*words, "--until-caught-up", "--config", "job.yaml")
    found = read_hudi(table, options).sort_values("id", key=lambda ids: ids.str[1:].astype(int))
    assert np.array_equal(found[rows.names], rows.X) and found._hoodie_record_key.is_unique and commits() >= 3
    assert np.array_equal(found.time.dt.tz_localize(None), rows.times)
    command("fit", table, "--store", "again", "--components", 2, "--config", "job.yaml")
    assert load_model("again").feature_names == tuple(rows.names)
    assert_is_pca_of(load_model("again"), rows.X, standardize=True)


@pytest.mark.parametrize("step", ["upload", "move", "replace", "tidy_away"])
def test_a_crash_at_any_step_of_a_commit_repeats_nothing(monkeypatch, step):
    for number in range(3):
        FRAME[200 * number : 200 * number + 200].to_parquet(f"{number}.parquet")
    monkeypatch.setattr(raw_rows, "_TABLE_BYTES", 1)
    words, real = ["run", "*.parquet", *RUN, "--offline", "table", "--checkpoint-every", "1us"], getattr(Folder, step)

    def crash_in_a_later_commit(folder, name, *more, **options):
        real(folder, name, *more, **options)
        if list(Path("table/.hoodie").glob("*.commit")):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(AssertionError, match="Aborted"):
        patch.setattr(Folder, step, crash_in_a_later_commit)
        command(*words)
    assert len(read_hudi("table")) == 200
    command("fit", "table", "--store", "early")
    assert load_model("early").n_samples == 200
    for _ in range(2):
        command(*words)
        assert sorted(read_hudi("table").row) == list(range(600))


@pytest.mark.parametrize("table", ["table", "table.parquet"])
def test_gaps_and_categories_come_back_as_the_same_features(table):
    rng = np.random.default_rng(0)
    frame = FRAME.assign(mode=rng.choice(["on", "off", None], 600), part=[f"p{n}" for n in rng.integers(0, 90, 600)])
    frame.loc[::9, "a"] = -200
    Path("in").mkdir()
    frame.to_parquet("in/rows.parquet")
    choices = {"id_column": "row", "missing": [-200], "categories": ["part"], "until_caught_up": True}
    source = streamz.Stream.follow("in", **choices)
    node = source.windowed_pca(2, Window("600rows"), standardize=True)
    node.sink_to_snapshots("store")
    node.sink_to_features(offline=table)
    source.run()
    command("fit", table, "--store", "again", "--components", 2)
    streamed, again = load_model("store"), load_model("again")
    assert again.features == streamed.features and again.columns == ("a", "b c", "d.é", "e", "mode", "part")
    np.testing.assert_allclose(np.abs(again.transform(frame)), np.abs(streamed.transform(frame)), atol=1e-6)
    command("score", table, "--store", "again", "--out", "scores.parquet")
    np.testing.assert_allclose(pd.read_parquet("scores.parquet").spe, again.score(frame).spe)


def test_only_committed_and_current_files_are_read():
    FRAME.to_parquet("rows.parquet")
    command("run", "rows.parquet", *RUN, "--offline", "table")
    (first,) = Path("table").glob("*.parquet")
    shutil.copy(first, "table/other-0_0-0-0_30000101000000000.parquet")
    # Another writer's update of the same file group.
    pd.read_parquet(first)[:100].to_parquet(f"table/{first.name.split('_')[0]}_0-1-0_29990101000000000.parquet")
    Path("table/.hoodie/29990101000000000.commit").touch()
    command("fit", "table", "--store", "again", "--ignore", "row")
    assert load_model("again").n_samples == 100 and load_model("again").n_features == 4
    Path("table/.hoodie/hoodie.properties").write_text("hoodie.table.type=MERGE_ON_READ")
    with pytest.raises(HybridPCAError, match="only copy-on-write"):
        command("fit", "table", "--store", "again")
    with pytest.raises(HybridPCAError, match="of another writer"):
        HudiOutlet(Folder("table", None), "job")


@pytest.mark.parametrize("table", ["table", "table.parquet"])
def test_several_jobs_add_each_file_once_and_only_with_the_same_features(table):
    frame, options = FRAME.assign(mode=["on", "off"] * 300, note=1.5), ["--ignore", "note", "--categories", "mode"]
    frame[:200].to_parquet("a.parquet")
    frame[200:400].to_parquet("b.parquet")
    Path("in").mkdir()
    frame[400:].assign(mode="new").to_parquet("in/c.parquet")
    run, follow = ["run", *RUN, *options, "--offline", table], ["in", "--follow", "--until-caught-up"]
    assert "Added 200 rows" in command(*run, "a.parquet")
    with pytest.raises(HybridPCAError, match=r"differ in the features 'mode#1'.*--init"):
        command(*run, *follow)
    command("fit", table, "--store", "first", *options)
    command(*run, *follow, "--init", "first")
    assert "Added 200 rows" in command(*run, "a.parquet", "b.parquet", "--store", "other")
    command("fit", table, "--store", "all", *options)
    assert load_model("all").n_samples == 600 and load_model("all").mean[-3:] == pytest.approx([1 / 3] * 3)
    command("fit", table, "--store", "all", "--ignore", "mode")
    assert load_model("all").columns == ("a", "b c", "d.é", "e")


def test_rows_without_labels_and_a_folder_that_has_parts():
    np.save("rows.npy", X)
    words = ["run", "rows.npy", "--window", "200rows", "--store", "store", "--offline", "table.parquet"]
    command(*words)
    assert np.array_equal(pd.read_parquet("table.parquet"), X)
    shutil.rmtree("table.parquet/_commits")
    with pytest.raises(HybridPCAError, match="has parts but no _commits"):
        command(*words)


def test_a_table_is_not_copied_into_itself():
    FRAME.to_parquet("rows.parquet")
    command("run", "rows.parquet", *RUN, "--offline", "table")
    with pytest.raises(HybridPCAError, match="whose rows would repeat"):
        command("run", "table", *RUN, "--offline", "table")
