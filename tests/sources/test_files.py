import gzip

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hybridpca import HybridPCAError
from hybridpca.sources import external_sort, npy, parquet, text_file
from hybridpca.sources.choices import Choices
from hybridpca.sources.files import FileSource
from tests.support import correlated, seconds

X = correlated(300, 3).round(6)
FRAME = pd.DataFrame({"time": seconds(range(300)), "a": X[:, 0], "b": X[:, 1], "c": X[:, 2]})
CLEAN = FRAME.to_csv(index=False, lineterminator="\n")


@pytest.fixture(autouse=True)
def small_splits(monkeypatch):
    monkeypatch.setattr(text_file, "_RANGE_BYTES", (997, 997))
    monkeypatch.setattr(text_file, "_SAMPLE_BYTES", 4000)
    monkeypatch.setattr(npy, "SPLIT_BYTES", 1000)
    monkeypatch.setattr(parquet, "SPLIT_BYTES", 2000)
    monkeypatch.setattr(parquet, "_MOST_GROUP_BYTES", 4000)


def read(*inputs, **choices):
    source = FileSource(list(map(str, inputs)), Choices(**choices))
    blocks = [split.read() for split in source.splits()]
    blocks = [block for block in blocks if len(block.rows)]
    return np.vstack([block.rows for block in blocks]), pa.concat_tables(block.labels for block in blocks), source


SAVED = {
    "clean": CLEAN,
    "no last newline": CLEAN.rstrip(),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": FRAME.to_csv(index=False, sep=";", decimal=","),
    "spaces": CLEAN.replace(",", ", "),
    "all quoted": FRAME.to_csv(index=False, quoting=1),
    "pandas index": FRAME.to_csv(),
    "title": "Pump 7\n\n" + CLEAN,
    "padded title": "Pump 7,,,\n,,,\n" + CLEAN,
    "a quote far down": FRAME.assign(note=["ok"] * 299 + ["two\nlines"]).to_csv(index=False),
    "empty rows": CLEAN.replace("\n2026-01-01 00:01:00", "\n\n,,,\n2026-01-01 00:01:00") + ",,,\n\n",
    "notes over lines": FRAME.assign(note='one "two",\nthree').to_csv(index=False),
    "zone": FRAME.assign(time=FRAME.time.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")).to_csv(index=False),
}


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("form", SAVED)
def test_csv_as_people_save_it(tmp_path, form, compressed):
    path = tmp_path / ("rows.csv.gz" if compressed else "rows.csv")
    path.write_bytes((gzip.compress if compressed else bytes)(SAVED[form].encode()))
    rows, labels, source = read(path, time_column="time", ignore=("note",) * ("note" in SAVED[form]))
    assert source.columns.names == ("a", "b", "c")
    np.testing.assert_array_equal(rows, X)
    np.testing.assert_array_equal(labels["time"].to_numpy(), seconds(range(300)))


@pytest.mark.parametrize("separator", [",", ", "])
def test_quoted_ids_keep_their_commas_spaces_and_quotes(tmp_path, separator):
    ids = ["plain", "Smith, Jo", 'said, "stop"', 'pipe, 5"'] * 50
    quoted = ['"' + name.replace('"', '""') + '"' for name in ids]
    lines = [separator.join([str(row % 7), name, str(row / 2)]) for row, name in enumerate(quoted)]
    (path := tmp_path / "rows.csv").write_text("\n".join([separator.join(["a", "id", "b"]), *lines]))
    rows, labels, _ = read(path, id_column="id")
    assert labels["id"].to_pylist() == ids
    assert rows.tolist() == [[row % 7, row / 2] for row in range(200)]


@pytest.mark.parametrize("header", [False, True])
def test_csv_of_bare_numbers(tmp_path, header):
    pd.DataFrame(X).to_csv(tmp_path / "rows.csv", header=header, index=False)
    np.testing.assert_array_equal(read(tmp_path / "rows.csv")[0], X)


@pytest.mark.parametrize("first_row", ["400,402,404", "1.5,ERR,2.5"])
def test_a_first_row_that_could_be_names_or_values(tmp_path, first_row):
    (tmp_path / "rows.csv").write_text(first_row + "\n3,2,1" * 20)
    with pytest.raises(HybridPCAError, match="--header or --no-header"):
        read(tmp_path / "rows.csv")
    assert read(tmp_path / "rows.csv", header=True)[2].columns.names == tuple(first_row.split(","))


@pytest.mark.parametrize("group_rows", [20, 300])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_parquet_in_small_and_oversized_row_groups(tmp_path, group_rows, dtype):
    frame = FRAME.astype(dict.fromkeys("abc", dtype)).assign(name="pump").set_index(np.arange(300) ** 2)
    frame.to_parquet(tmp_path / "rows.parquet", row_group_size=group_rows)
    rows, labels, source = read(tmp_path / "rows.parquet", time_column="time", id_column="name")
    assert rows.dtype == dtype and labels.column_names == ["time", "name"]
    assert len(list(source.splits())) > 2
    np.testing.assert_array_equal(rows, X.astype(dtype))


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f4", ">f8", "i2"])
def test_npy(tmp_path, order, dtype):
    stored = np.asarray(X * 100, dtype, order)
    np.save(tmp_path / "rows.npy", stored)
    np.testing.assert_array_equal(read(tmp_path / "rows.npy")[0], stored)
    np.testing.assert_array_equal(read(tmp_path / "rows.npy", ignore=("x1",))[0], stored[:, ::2])


def test_globs_and_folders_sort_by_number_and_match_columns_by_name(tmp_path):
    FRAME[:100].to_csv(tmp_path / "part2.csv", index=False)
    FRAME[100:][["c", "time", "a", "b"]].to_parquet(tmp_path / "part10.parquet")
    (tmp_path / "_SUCCESS").touch()
    for inputs in (tmp_path, tmp_path / "part*"):
        np.testing.assert_array_equal(read(inputs, time_column="time")[0], X)
    FRAME.drop(columns="b").to_csv(tmp_path / "part11.csv", index=False)
    with pytest.raises(HybridPCAError, match=r"part11.csv lacks the column 'b'"):
        read(tmp_path)


def with_line_200(text):
    lines = CLEAN.splitlines()
    return "\n".join([*lines[:199], text, *lines[200:]])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", with_line_200("2026-01-01,1,2,1e200"), "line 200: 'c' is 1e.200"),
        ("a.csv", with_line_200('2026-01-01,1,"2,5",3'), "line 200: 'b' is '2,5'.*--decimal"),
        ("a.csv", with_line_200("2026-01-01,1,2"), "line 200 has 3 fields"),
        ("a.csv", with_line_200("01/02/2026,1,2,3"), "line 200: 'time' is '01/02/2026'.*--time-format day-first"),
        ("a.csv", with_line_200(",1,2,3"), "line 200: 'time' is empty"),
        ("a.csv", "time,a,a\n2026-01-01,1,2\n", "'a' appears more than once"),
        ("a.csv", "times,a\n2026-01-01,1\n", "Did you mean 'times'"),
        ("a.csv", 'time,a,b\n2026-01-01,1,"1,200"\n', "decimals or thousands"),
        ("a.csv", "time,a\n2026-01-01,on\n", "no columns to use"),
        ("a.csv", "", "is empty"),
        ("a.csv", "time,a\n", "no rows"),
        ("a.csv", CLEAN + "2026-01-01,1,2,3,4\n", "line 302 has 5 fields"),
        ("a.csv", "time,a,b\n2026-01-01,1,2\n" + CLEAN, "line 3 has 4 fields"),
        (
            "a.csv",
            CLEAN.replace("\n", ",ok\n").replace("ok\n2026-01-01 00:01:00", '"5 inch\n2026-01-01'),
            "line 61: a quote",
        ),
        ("a.csv", CLEAN.encode("utf-16"), "not UTF-8"),
        ("a.parquet", "time,a\n", "a.parquet.*Parquet"),
        ("a.npy", "time,a\n", "a.npy"),
        ("a.xlsx", "time,a\n", "a.xlsx"),
        ("a.pdf", "", "Give .csv"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(HybridPCAError, match=message):
        read(tmp_path / name, time_column="time")


@settings(max_examples=25)
@given(st.integers(0, 999), st.sampled_from([1, 5, 10**6]))
def test_the_external_sort_is_stable_and_bounded(monkeypatch, seed, distinct):
    monkeypatch.setattr(external_sort, "_PAGE_BYTES", 160)
    rng = np.random.default_rng(seed)
    keys = rng.integers(0, distinct, 3000)
    sorter = external_sort.ExternalSort("key", table_bytes=2000)
    for places in np.split(np.arange(3000), np.sort(rng.integers(0, 3000, 6))):
        sorter.add(pa.table({"key": keys[places], "place": places}))
    tables = list(sorter)
    sorter.close()
    np.testing.assert_array_equal(pa.concat_tables(tables)["place"], np.argsort(keys, kind="stable"))
    assert max(map(len, tables)) < 400
