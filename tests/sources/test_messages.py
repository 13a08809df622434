import gc
import json
import sys

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hybridpca import HybridPCA, HybridPCAError
from hybridpca.sources.choices import Choices
from hybridpca.sources.message_kinds import layout_of
from hybridpca.sources.messages import decode
from tests.support import correlated

X = correlated(40, 3, dtype=np.float32, offset=5)
NOON = np.datetime64("2026-05-01T12:00:00.250", "us")


def arrow(columns, open_writer=pa.ipc.new_stream):
    table, buffer = pa.table(columns), pa.BufferOutputStream()
    with open_writer(buffer, table.schema) as writer:
        writer.write_table(table)
    return buffer.getvalue().to_pybytes()


def dumped(value):
    return json.dumps(value).encode()


def named(row):
    return dict(zip("abc", row.tolist(), strict=True))


ENCODINGS = {
    "objects": [dumped(named(row) | {"note": f"row {at}"}) for at, row in enumerate(X)],
    "objects in another order": [dumped(named(X[0])), *(dumped(dict(reversed(named(row).items()))) for row in X[1:])],
    "pretty objects": [json.dumps(named(row), indent=2).encode() for row in X],
    "lists of objects": [dumped(list(map(named, rows))) for rows in np.split(X, 4)],
    "arrays": [dumped(row.tolist()) for row in X],
    "lists of arrays": [dumped(rows.tolist()) for rows in np.split(X, 4)],
    "float32": [row.tobytes() for row in X],
    "arrow streams": [arrow(dict(zip("abc", rows.T, strict=True))) for rows in np.split(X, 4)],
    "arrow files": [arrow(dict(zip("abc", rows.T, strict=True)), pa.ipc.new_file) for rows in np.split(X, 4)],
}


def decoded(values, sample=None, format=None, **choices):
    layout = layout_of(sample or values, "the topic", Choices(**choices), format)
    return decode(layout, values, None if "time_column" in choices else np.arange(len(values)) + 1000)


@pytest.mark.parametrize("name", ENCODINGS)
def test_each_encoding_is_recognised_and_gives_the_rows(name):
    rows, reasons = decoded(ENCODINGS[name])
    assert np.array_equal(rows.rows, X) and not reasons
    assert np.array_equal(
        rows.times, np.repeat(np.arange(len(rows.counts)) + 1000, rows.counts).astype("datetime64[ms]")
    )


@pytest.mark.parametrize("name", ENCODINGS)
@given(junk=st.binary(min_size=1, max_size=11), place=st.integers(0, 4))
def test_junk_costs_no_other_message_its_rows(name, junk, place):
    values = ENCODINGS[name]
    rows, reasons = decoded([*values[:place], junk, b"{" + values[0][:-2], *values[place:]])
    assert np.array_equal(rows.rows, X) and place + 1 in reasons and set(reasons) <= {place, place + 1}


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("objects", b'{"heartbeat": 1}', "lacks the field 'a'"),
        ("objects", b'{"a": 1, "b": "two", "c": 3}', "'b' is \"two\""),
        ("objects", b'{"a": 1, "b": 1e200, "c": 3}', "'b' is 1e+200"),
        ("objects", b"[1, 2, 3]", "not a JSON object"),
        ("objects", b'[{"a": 1, "b": 2, "c": 3}, {"d": 1}]', "lacks the field 'a'"),
        ("objects", b"[" * 100_000, "depth"),
        ("arrays", b"[1, 2]", "not an array of 3 numbers"),
        ("float32", np.float64([1, 2, 3]).tobytes(), "24 bytes"),
        ("arrow streams", arrow({"a": [1.0], "b": [2.0]}), "lacks the field 'c'"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_message_gets_a_reason(name, value, reason):
    rows, reasons = decoded([*ENCODINGS[name], value])
    assert np.array_equal(rows.rows, X) and reason in reasons[len(ENCODINGS[name])]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("objects", b'{"a": 1, "c": 3}'),
        ("objects", b'{"a": "1", "b": null, "c": 3}'),
        ("objects", b'{"a": 1, "b": "N/A", "c": 3}'),
        ("objects", b'{"a": 1, "b": -200, "c": 3}'),
        ("arrays", b"[1, null, 3]"),
        ("float32", np.float32([1, np.nan, 3]).tobytes()),
        ("arrow streams", arrow({"a": [1.0], "b": [None], "c": [3.0]})),
    ],
)
def test_a_message_with_a_gap_is_a_row(name, value):
    rows, reasons = decoded([*ENCODINGS[name], value], missing=("-200",))
    assert not reasons
    np.testing.assert_array_equal(rows.rows, [*X, [1, np.nan, 3]])


def test_times_in_every_spelling_may_be_mixed():
    micro = int(NOON.astype(int))
    spellings = ["2026-05-01T12:00:00.25Z", "2026-05-01 14:00:00.250+02:00", "2026-05-01T12:00:00.250"]
    spellings += [micro / 1e6, micro // 1000, micro, micro * 1000]
    bad = ["yesterday", None, 1e30, True]
    values = [dumped({"t": time, "id": 7, "a": 1.5}) for time in (*spellings, *bad)]
    rows, reasons = decoded(values, time_column="t", id_column="id")
    assert rows.times.tolist() == [NOON.item()] * len(spellings) and rows.ids.tolist() == [["7"]] * len(spellings)
    assert len(reasons) == len(bad) and all("'t' is" in reason for reason in reasons.values())


def test_columns_of_arrays_are_chosen_by_number_and_an_arrow_time_keeps_its_zone():
    rows, _ = decoded([dumped([1777636800.25, 1, 2, 3])], time_column="x0", ignore=("x2",))
    assert (rows.rows.tolist(), rows.times[0]) == ([[1, 3]], NOON)
    zoned = pa.array([NOON.item()], pa.timestamp("ms", "UTC")).cast(pa.timestamp("ms", "Asia/Tokyo"))
    assert decoded([arrow({"t": zoned, "a": [1]})], time_column="t")[0].times[0] == NOON


def test_a_field_that_the_first_messages_lack_may_be_ignored(caplog):
    layout = layout_of(ENCODINGS["objects"], "topic", Choices(ignore=("c,label",)), None)
    assert layout.columns.names == ("a", "b") and "no field 'label'" in caplog.text


def test_a_starting_model_decides_the_features():
    import pandas as pd

    model = HybridPCA(1).fit(pd.DataFrame(X[:, ::-2], columns=["c", "a"])).model_
    assert np.array_equal(decoded(ENCODINGS["objects"], model=model)[0].rows, X[:, ::-2])


@pytest.mark.parametrize(
    "values",
    [
        [row.tobytes() for row in correlated(40, 30)],
        [row.astype(">f4").tobytes() for row in correlated(40, 30)],
        [b"1.5,2.5,3.50", b"7.5,2.5,3.50"],
        [np.random.default_rng(seed).bytes(40) for seed in range(50)],
    ],
    ids=["float64", "big-endian", "text", "other binary"],
)
def test_other_bytes_are_not_taken_for_float32(values):
    assert layout_of(values, "the topic", Choices(), None) is None
    assert layout_of(values, "the topic", Choices(), "float32").format == "float32"


def test_float32_holds_no_time():
    with pytest.raises(HybridPCAError, match="too coarse for times"):
        decoded(ENCODINGS["float32"], time_column="x0")


@pytest.mark.parametrize("bad", [[], [b"junk"]])
def test_decoding_keeps_no_messages_for_the_garbage_collector(bad):
    values = [*ENCODINGS["objects"], *bad]
    gc.disable()
    try:
        before = sys.getrefcount(values)
        decoded(values)
        assert sys.getrefcount(values) == before
    finally:
        gc.enable()
