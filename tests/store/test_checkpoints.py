import io
import json
import os
import threading
import zipfile

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from hybridpca import HybridPCAError
from hybridpca.errors import DamagedError, FencedError
from hybridpca.sinks.parts import PartsOutlet
from hybridpca.store.checkpoints import Checkpoints
from hybridpca.store.folder import Folder
from hybridpca.store.state import CODECS, Part, no_part, pack, unpack
from tests.servers import Minio, eventually
from tests.support import command, correlated


@pytest.fixture(params=["folder", "s3"])
def folder(request, tmp_path):
    url, options = request.getfixturevalue("bucket") if request.param == "s3" else (tmp_path, None)
    return Folder(f"{url}/store", options)


def started(folder):
    checkpoints = Checkpoints(folder, "zstd")
    checkpoints.take_over()
    checkpoints.begin({"job": "one"})
    return checkpoints


KINDS = st.sampled_from(["f4", "f8", "i8", "?", "M8[us]"]).map(np.dtype)


@given(
    arrays.arrays(KINDS, arrays.array_shapes(min_side=0, max_side=40, max_dims=2)), st.sampled_from(CODECS), st.floats()
)
def test_every_codec_is_lossless(array, codec, number):
    back = unpack(pack({"array": array.T, "more": [number, None, "text"]}, codec, no_part), "it", no_part)
    assert (back["array"].dtype, back["array"].shape) == (array.dtype, array.T.shape)
    assert back["array"].tobytes() == array.T.tobytes() and repr(back["more"]) == repr((number, None, "text"))


def test_no_altered_byte_changes_a_value():
    array = correlated(20, 8)
    data, refused = pack({"array": array}, "zstd", no_part), 0
    for place in range(len(data)):
        try:
            back = unpack(data[:place] + bytes([data[place] ^ 4]) + data[place + 1 :], "it", no_part)
            assert np.array_equal(back["array"], array)
        except DamagedError:
            refused += 1
    assert refused > 0.9 * len(data)


def test_a_newer_format_is_not_taken_for_damage():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("state.json", json.dumps({"format_version": 99}))
    with pytest.raises(HybridPCAError, match="Upgrade hybridpca"):
        unpack(buffer.getvalue(), "it", no_part)


def test_a_part_is_written_once_and_goes_with_its_last_checkpoint(folder):
    checkpoints, loads = started(folder), []
    lasting = Part(lambda: loads.append(1) or np.arange(500))
    for number in range(5):
        checkpoints.write({"lasting": lasting, "passing": Part(lambda number=number: number)})
    assert (len(loads), len(folder.names("checkpoints/parts"))) == (1, 3)
    state = Checkpoints(folder, "none").resume(lambda record: record.state)
    assert (state["passing"].load(), state["lasting"].load().sum()) == (4, 124_750)
    assert len([name for name in folder.names("checkpoints") if name.isdigit()]) == 3


@pytest.mark.parametrize("written", [0, 5])
def test_a_fenced_job_can_neither_write_nor_harm_its_successor(folder, written):
    older, newer = started(folder), Checkpoints(folder, "lz4")
    older.write({"by": Part(lambda: "older")})
    newer.take_over()
    newer.resume(lambda record: None)
    # Enough to free the number that the older job will try.
    for _ in range(written):
        newer.write({"by": Part(lambda: "newer")})
    for attempt in (older.check, lambda: older.write({"by": Part(lambda: "late")})):
        with pytest.raises(FencedError):
            attempt()
    newer.check()
    assert newer.resume(lambda record: record.state["by"].load()) == ("newer" if written else "older")


def test_the_next_job_finishes_a_part_that_was_committed_and_drops_one_that_was_not(folder, monkeypatch):
    def crashed_in(method, place):
        outlet = PartsOutlet(folder, ".csv", "job")
        outlet.write(pa.table({"place": [place]}))
        with monkeypatch.context() as patch, pytest.raises(HybridPCAError):
            patch.setattr(Folder, method, None)
            outlet.commit({0: place + 1}, at_checkpoint=True)()

    crashed_in("move", 10)
    crashed_in("create", 20)
    assert PartsOutlet(folder, ".csv", "job").done == {0: 11} and not folder.names("_staged")
    assert [folder.read(name) for name in folder.names("") if name.startswith("part")] == [b'"place"\n10\n']
    assert PartsOutlet(folder, ".csv", "another job").done == {}


def test_an_outage_of_s3_is_waited_out(minio, tmp_path, caplog, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    with Minio(tmp_path) as server:
        folder = Folder(server.bucket(), server.options | {"config_kwargs": {"retries": {"max_attempts": 0}}})
        checkpoints, folder.give_up = started(folder), threading.Event()
        server.kill()
        writing = threading.Thread(target=checkpoints.write, args=({"part": Part(lambda: 7)},))
        writing.start()
        eventually(lambda: "Trying again" in caplog.text)
        server.start()
        writing.join(60)
        assert checkpoints.resume(lambda record: record.state["part"].load()) == 7


def test_a_closed_pane_is_written_once(tmp_path, monkeypatch):
    from hybridpca.stream.recovery import Keeper

    uploads, upload = [], Folder.upload
    monkeypatch.setattr(Folder, "upload", lambda *given: (uploads.append(given[1]), upload(*given)))
    monkeypatch.setattr(Keeper, "due", True)
    np.save(tmp_path / "rows.npy", correlated(2000, 5))
    options = ["--window", "500rows", "--slide", "100rows", "--limits", "textbook"]
    command("run", tmp_path / "rows.npy", *options, "--store", tmp_path / "store")
    # Twenty checkpoints, each of up to four panes.
    assert len(uploads) == 20 and not os.listdir(tmp_path / "store/checkpoints/parts")
