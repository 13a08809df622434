"""Checkpoints that releases have written must open for ever. `python -m tests.recovery.test_released` writes a set."""

import shutil
import tempfile
from contextlib import chdir
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pytest

from hybridpca.store.state import FORMAT_VERSION
from hybridpca.stream.recovery import Keeper
from tests.support import assert_same_models, command, models_in, seconds

RELEASED = Path(__file__).parent / "released"
OPTIONS = [
    "--time-column",
    "time",
    "--window",
    "300s",
    "--slide",
    "100s",
    "--components",
    2,
    "--lags",
    1,
    "--smooth",
    3,
]
JOBS = {"files": ["--decay", 0.5, "--events", "events.csv"], "folder": ["--follow", "--until-caught-up"]}
JOBS["keys"] = [*JOBS["folder"], "--model-per", "machine"]
SETS = [
    (path, kind)
    for path in sorted(RELEASED.glob("*.zip"))
    for kind in JOBS
    if (path.stem, kind) != ("format-1", "keys")
]


def put_rows(kind, *starts):
    """In memory, where a file has the same name and stamp on every machine."""
    memory = fsspec.filesystem("memory")
    for name in memory.find("/released"):
        memory.rm_file(name)
    for start in starts:
        rows = np.arange(start, start + 450)
        X = np.sin(np.outer(rows**1.5, [1, 2, 3])) + 9 * np.outer(rows >= 430, [1, 0, 0])
        frame = pd.DataFrame(X, columns=list("abc")).assign(time=seconds(rows))
        if kind == "keys":
            frame = frame.assign(machine=rows % 2, b=frame.b.where(rows % 40 > 1), mode=np.where(rows % 3, "on", "off"))
        memory.pipe_file(f"/released/{start}.csv", frame.to_csv(index=False, float_format="%+.4e").encode())


def monitor(kind, store):
    return command("monitor", "memory://released", *OPTIONS, *JOBS[kind], "--store", store, "--out", f"{store}.parquet")


@pytest.mark.parametrize(("archive", "kind"), SETS, ids=lambda value: getattr(value, "stem", value))
def test_a_released_checkpoint_resumes(archive, kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(archive)
    put_rows(kind, 0, 450)
    assert "Going on from the checkpoint, after 450 rows" in monitor(kind, kind)
    monitor(kind, "unbroken")
    own = "/keys/1" * (kind == "keys")
    assert_same_models(models_in(kind + own), models_in("unbroken" + own), limits=kind == "files")
    resumed, unbroken = (pd.read_parquet(f"{name}.parquet") for name in (kind, "unbroken"))
    pd.testing.assert_frame_equal(resumed[["time", "alarm"]], unbroken[["time", "alarm"]])
    assert resumed.alarm[435:460].all()


def write_set():
    with tempfile.TemporaryDirectory() as folder, chdir(folder), pytest.MonkeyPatch.context() as patch:
        for kind in ("folder", "keys"):
            put_rows(kind, 0)
            monitor(kind, kind)
        put_rows("files", 0, 450)
        save = Keeper.save

        def save_and_stop(keeper, state):
            save(keeper, state)
            if state["replay"]["rows"] == 450:
                keeper.drain()
                raise InterruptedError

        patch.setattr(Keeper, "due", True)
        patch.setattr(Keeper, "save", save_and_stop)
        with pytest.raises(InterruptedError):
            monitor("files", "files")
        shutil.make_archive(str(RELEASED / f"format-{FORMAT_VERSION}"), "zip")


if __name__ == "__main__":
    write_set()
