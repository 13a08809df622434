"""A folder that is followed as its files arrive."""

import os
import time

import numpy as np
import pandas as pd
import pytest
import streamz

from hybridpca import HybridPCAError, Window
from hybridpca.sources import arrivals, followed_folder, text_file
from tests.jobs import Job
from tests.servers import eventually
from tests.support import command, models_in
from tests.topics import Rows

OPTIONS = [
    "--follow",
    "--window",
    "30s",
    "--slide",
    "10s",
    "--components",
    2,
    "--time-column",
    "time",
    "--id-column",
    "id",
]
ROWS = Rows.made(1500)
FRAME = pd.DataFrame(ROWS.X, columns=ROWS.names).assign(time=ROWS.times, id=[f"r{row}" for row in range(1500)])


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(followed_folder, "_LIST_SECONDS", 0.05)
    monkeypatch.setattr(text_file, "_RANGE_BYTES", (9000, 9000))
    os.mkdir("in")


def catch_up(*more, source="in", store="store"):
    return command("run", source, *OPTIONS, "--store", store, "--until-caught-up", *more)


@pytest.mark.parametrize("workers", [0, 2])
def test_unsorted_and_overlapping_files_have_no_late_rows(workers):
    FRAME[:900:2].sample(frac=1, random_state=0).to_csv("in/a.csv", index=False)
    FRAME[1:900:2].iloc[:, ::-1].to_parquet("in/b.parquet")
    # The job's own files lie in the folder.
    options = "--out", "in/out.parquet", "--workers", workers
    catch_up(*options, store="in/store")
    FRAME[900:].to_csv("in/0 later.csv.gz", index=False)
    assert "1,500 rows (0 late" in catch_up(*options, store="in/store")
    ROWS.assert_models(models_in("in/store"), 30, 10)
    ROWS.assert_output(output := pd.read_parquet("in/out.parquet"), models_in("in/store"))
    assert output.groupby("source_file", sort=False).source_row.agg(list).to_dict() == {
        "a.csv": list(range(450)),
        "b.parquet": list(range(450)),
        "0 later.csv.gz": list(range(600)),
    }


def test_a_bad_file_is_refused_whole_and_taken_once_it_is_mended():
    FRAME[:500].to_csv("in/1.csv", index=False)
    FRAME[500:].assign(f2=FRAME.f2.where(FRAME.index != 1400, 1e200)).to_csv("in/2.csv", index=False)
    assert "500 rows (0 late, 0 from the future), 0 empty messages, 1 dead letter" in catch_up("--out", "out.parquet")
    FRAME[500:].to_csv("in/2.csv", index=False)
    catch_up("--out", "out.parquet")
    (letter,) = pd.read_parquet("store/dead-letters.parquet").itertuples()
    assert letter.source_file == "2.csv" and "line 902: 'f2' is 1e+200" in letter.reason
    ROWS.assert_output(pd.read_parquet("out.parquet"), models_in("store"))


def test_a_file_that_changes_stops_the_job_and_one_that_was_read_may_go():
    FRAME[:500].to_csv("in/1.csv", index=False)
    catch_up()
    FRAME[:600].to_csv("in/1.csv", index=False)
    with pytest.raises(HybridPCAError, match=r"1\.csv has changed"):
        catch_up()
    os.remove("in/1.csv")
    FRAME[500:].to_csv("in/2.csv", index=False)
    catch_up()
    ROWS.assert_models(models_in("store"), 30, 10)


def test_files_keep_their_order_when_the_job_starts_over(tmp_path, monkeypatch):
    monkeypatch.setattr(arrivals, "_RECORDS_BETWEEN_WHOLE_LISTS", 1)
    for start, name in zip(range(0, 1500, 500), "cba", strict=True):
        FRAME[start : start + 500].to_csv(f"in/{name}.csv", index=False)
        catch_up("--out", "out.parquet")
    for file in (tmp_path / "store/checkpoints/parts").iterdir():
        file.unlink()
    assert "Read 1,500 rows" in catch_up("--out", "out.parquet")
    ROWS.assert_models(models_in("store"), 30, 10)
    ROWS.assert_output(pd.read_parquet("out.parquet"), models_in("store"))


@pytest.mark.slow
def test_a_prefix_on_s3_is_followed_through_a_kill(tmp_path, minio, bucket):
    url, options = bucket
    arguments = (
        "run",
        f"{url}/in",
        *OPTIONS,
        "--store",
        f"{url}/store",
        "--out",
        f"{url}/out.csv",
        "--checkpoint-every",
        "1s",
    )
    with Job(tmp_path, *arguments, env=minio) as job:
        FRAME[:800].to_parquet(f"{url}/in/1.parquet", storage_options=options)
        job.says("Version 6:")
        job.kill()
        FRAME[800:].to_csv(f"{url}/in/2.csv", index=False, storage_options=options)
        job.start()
        eventually(lambda: len(models_in(f"{url}/store", options)) == 13)
        assert job.stop() == 0
    import dask.dataframe as dd

    output = dd.read_csv(f"{url}/out.csv/part-*", storage_options=options).compute(scheduler="sync")
    ROWS.assert_output(output, models := models_in(f"{url}/store", options))
    ROWS.assert_models(models, 30, 10)


def test_arrays_without_times():
    np.save("in/1.npy", ROWS.X)
    command(
        "run", "in", "--follow", "--until-caught-up", "--window", "500rows", "--store", "store", "--out", "out.parquet"
    )
    assert [model.window_end for model in models_in("store")] == [500, 1000, 1500]
    assert pd.read_parquet("out.parquet").source_row.tolist() == list(range(1500))


def test_a_name_is_used_again_after_its_file_has_gone():
    FRAME[:500].to_csv("in/batch.csv", index=False)
    catch_up()
    os.remove("in/batch.csv")
    source = streamz.Stream.follow("in", time_column="time", id_column="id", checkpoint_every="0s")
    node = source.windowed_pca(2, Window("30s", "10s"), standardize=True)
    node.sink_to_snapshots("store")
    source.start()
    time.sleep(1)
    FRAME[500:].to_csv("in/batch.csv", index=False)
    eventually(lambda: node.counts.rows == 1500)
    source.stop()
    assert "Read 0 rows" in catch_up()
    ROWS.assert_models(models_in("store"), 30, 10)
    with pytest.raises(HybridPCAError, match=r"input was 'the folder .*in' and is 'files'"):
        command("run", "in", *OPTIONS[1:], "--store", "store")


def test_ids_of_bytes_are_kept_and_ids_of_lists_refused():
    FRAME[:500].assign(id=[b"\xff%d" % row for row in range(500)]).to_parquet("in/1.parquet")
    FRAME[500:].assign(id=[[1]] * 1000).to_parquet("in/2.parquet")
    catch_up("--out", "out.parquet")
    assert pd.read_parquet("out.parquet").id[7] == "\\xff7"
    assert "must be numbers, text or bytes" in pd.read_parquet("store/dead-letters.parquet").reason[0]
