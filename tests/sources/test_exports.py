"""Files as programs and people save them give the rows of the clean file."""

import bz2
import gzip
import io
import json
import lzma
import subprocess
import sys
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from hybridpca import HybridPCAError, load_model
from hybridpca.sources import header, json_file, text_file, workbook
from tests.sources.test_files import CLEAN, FRAME, X, read, small_splits  # noqa: F401
from tests.support import command, seconds

HEAD, BODY = CLEAN.split("\n", 1)
TIMED = FRAME.assign(time=FRAME.time.astype(str))
RECORDS = TIMED.to_dict("records")


def saved(write):
    write(buffer := io.BytesIO())
    return buffer.getvalue()


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def zipped(buffer):
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("export/rows.csv", CLEAN)
        archive.writestr("__MACOSX/._rows.csv", "")


def book(buffer):
    with pd.ExcelWriter(buffer) as writer:
        pd.DataFrame({"About": ["Pump 7"]}).to_excel(writer, sheet_name="Notes", index=False)
        FRAME.to_excel(writer, sheet_name="Rows", index=False, startrow=3, startcol=1)
        writer.sheets["Rows"]["A1"] = "Pump 7, hourly"


FILES = {
    "pipes.txt": CLEAN.replace(",", "|"),
    "aligned.dat": FRAME.assign(time=TIMED.time.str.replace(" ", "T")).to_string(index=False),
    "long preamble.csv": "".join(f"Setting {n}: on, since 2019\n" for n in range(60)) + CLEAN,
    "comments.csv": "# logger 7\n# firmware 1.2\n" + CLEAN,
    "separator line.csv": "sep=;\n" + CLEAN.replace(",", ";"),
    "units.csv": f"{HEAD}\n,bar,°C,m/s\nTS,Avg,Avg,Max\n{BODY}",
    "no units.csv": f"{HEAD}\n,-,-,-\n{BODY}",
    "footer.csv": CLEAN + "\nTotal,1.5,2.5,3.5\nExported by the plant historian\n",
    "sums.csv": CLEAN + ",1.5,2.5,3.5\n",
    "long note.csv": FRAME.assign(note=[f"{n}{'x' * 200_000 * (n == 1)} remark" for n in range(300)]).to_csv(
        index=False
    ),
    "joined.csv": CLEAN.replace("\n2026-01-01 00:02:00", f"\n{HEAD}\n2026-01-01 00:02:00"),
    "empty columns.csv": CLEAN.replace("\n", ",,\n"),
    "counter.csv": FRAME.assign(n=range(1, 301)).to_csv(index=False),
    "rows.csv.bz2": bz2.compress(CLEAN.encode()),
    "rows.csv.xz": lzma.compress(CLEAN.encode()),
    "rows.csv.zst": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "rows.zip": saved(zipped),
    "rows.jsonl": lines(RECORDS),
    "rows.jsonl.gz": gzip.compress(lines(RECORDS).encode()),
    "text.jsonl": lines(TIMED.astype(str).to_dict("records")),
    "rows.json": json.dumps(RECORDS, indent=1),
    "rows.feather": saved(FRAME.to_feather),
    "rows.parquet.gz": gzip.compress(saved(FRAME.to_parquet)),
    "rows.xlsx": saved(lambda buffer: FRAME.to_excel(buffer, index=False)),
    "second sheet.xlsx": saved(book),
}


def written(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize("name", FILES)
def test_an_export_gives_the_clean_rows(tmp_path, name):
    rows, labels, source = read(written(tmp_path, name, FILES[name]), times="needed")
    assert source.columns.names == ("a", "b", "c")
    np.testing.assert_array_equal(rows, X)
    np.testing.assert_array_equal(labels["time"].to_numpy(), seconds(range(300)))


@pytest.mark.parametrize("name", ["units.csv", "rows.jsonl.gz", "rows.feather", "rows.xlsx"])
@pytest.mark.slow
def test_standard_input(tmp_path, name):
    content = written(tmp_path, name, FILES[name]).read_bytes()
    job = [sys.executable, "-m", "hybridpca", "fit", "-", "--store", tmp_path, "--workers", "0"]
    subprocess.run(job, input=content, check=True, capture_output=True)
    np.testing.assert_allclose(load_model(tmp_path).mean, X.mean(axis=0))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_has_to_be_named(tmp_path, encoding):
    path = written(tmp_path, "rows.csv", CLEAN.replace("a,", "°C,").encode(encoding))
    with pytest.raises(HybridPCAError, match="--encoding"):
        read(path)
    rows, _, source = read(path, encoding=encoding)
    assert source.columns.names[0] == "°C" and np.array_equal(rows, X)


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        *((word, np.nan) for word in ("", "NaN", "N/A", "Bad", "?", "#DIV/0!", "-200", "-200.0", "I/O Timeout")),
        *(("inf", np.nan), (" 7 ", 7), ("1,234.5", 1234.5), ("$5", 5), ("12%", 0.12), ("(3)", -3), ("\u22124", -4)),
    ],
)
@pytest.mark.parametrize("row", [0, 250])
def test_cells_among_numbers(tmp_path, cell, value, row):
    frame, expected = FRAME.astype(object), X.copy()
    frame.loc[row, "b"], expected[row, 1] = cell, value
    rows = read(written(tmp_path, "rows.csv", frame.to_csv(index=False)), missing=("-200",))[0]
    np.testing.assert_array_equal(np.where(np.isfinite(rows), rows, np.nan), expected)


def test_sums_without_a_label_are_no_row(tmp_path):
    frame = pd.DataFrame([*X[:40], X[:40].sum(axis=0)], columns=list("abc"))
    np.testing.assert_array_equal(read(written(tmp_path, "rows.csv", frame.to_csv(index=False)))[0], X[:40])


def test_a_sensor_that_begins_with_a_word_for_long_holds_numbers(tmp_path):
    frame = FRAME.assign(b=FRAME.b.where(FRAME.index >= 200, "Shutdown"))
    rows = read(written(tmp_path, "rows.csv", frame.to_csv(index=False)))[0]
    np.testing.assert_array_equal(rows[:, 1], [np.nan] * 200 + X[200:, 1].tolist())


def test_a_json_field_that_comes_late_is_pointed_out(tmp_path):
    path = written(tmp_path, "rows.jsonl", lines([*RECORDS[:200], *(record | {"d": 1.5} for record in RECORDS[200:])]))
    assert "the field 'd' only after its first rows" in command("fit", path, "--store", tmp_path)
    np.testing.assert_array_equal(read(path, include=("d",))[0][:, 3], [np.nan] * 200 + [1.5] * 100)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("follow", [[], ["--follow", "--until-caught-up"]])
def test_a_file_that_does_not_show_its_decimal_mark_has_that_of_the_others(tmp_path, order, follow):
    (tmp_path / "in").mkdir()
    for name, text in zip(("1.csv", "2.csv"), ["1,5;2.950\n2,5;3.010\n", "1;2.990\n4;3.050\n"][::order], strict=True):
        written(tmp_path / "in", name, "a;b\n" + text)
    command("run", tmp_path / "in", *follow, "--window", "4rows", "--components", 1, "--store", tmp_path / "store")
    np.testing.assert_allclose(load_model(tmp_path / "store").mean, [2.25, 3000])


@pytest.mark.parametrize("follow", [[], ["--follow", "--until-caught-up"]])
def test_later_files_settle_what_a_short_first_one_does_not(tmp_path, follow):
    (tmp_path / "in").mkdir()
    times = pd.date_range("2026-04-02", periods=300, freq="2h").strftime("%d/%m/%Y %H:%M")
    frame = FRAME.assign(time=times, id=[f"r{n}" for n in range(300)])
    frame[:3].to_csv(tmp_path / "in/1.csv", index=False)
    frame[3:].to_csv(tmp_path / "in/2.csv", index=False)
    said = command("run", tmp_path / "in", *follow, "--window", "7d", "--store", tmp_path / "store")
    assert "Time: 'time', day-first" in said and "Leaving out 'id'" in said
    said = command("score", tmp_path / "in/1.csv", "--store", tmp_path / "store", "--out", tmp_path / "out.csv")
    assert "Leaving out 'time': its times are unclear" in said and "--time-format day-first" in said


@pytest.mark.parametrize("kind", [pa.string_view(), pa.binary(), pa.large_binary(), pa.large_string()], ids=str)
def test_ids_and_keys_of_any_text_type_stay_text_in_a_spreadsheet(tmp_path, kind):
    labels = {"id": [f"=r{n}" for n in range(300)], "pump": ["=1+1", "@b"] * 150}
    table = pa.table(dict(FRAME) | {name: pa.array(values).cast(kind) for name, values in labels.items()})
    with pa.ipc.new_file(tmp_path / "rows.arrow", table.schema) as writer:
        writer.write_table(table)
    options = ["--id-column", "id", "--model-per", "pump", "--window", "50rows", "--store", tmp_path / "store"]
    command("run", tmp_path / "rows.arrow", *options, "--out", tmp_path / "out.csv")
    assert pd.read_csv(tmp_path / "out.csv")[["id", "pump"]].to_dict("list") == {
        name: [f"'{value}" for value in values] for name, values in labels.items()
    }


def test_names_match_in_any_case_and_order_across_files_and_against_a_model(tmp_path):
    FRAME[:100].to_csv(tmp_path / "1.csv", index=False)
    FRAME[100:].rename(columns=str.upper).iloc[:, ::-1].to_excel(tmp_path / "2.xlsx", index=False)
    np.testing.assert_array_equal(read(tmp_path, ignore=("Time",))[0], X)
    command("fit", tmp_path / "1.csv", "--store", tmp_path / "store", "--components", 2)
    command("score", tmp_path / "2.xlsx", "--store", tmp_path / "store", "--out", tmp_path / "out.parquet")
    np.testing.assert_allclose(
        pd.read_parquet(tmp_path / "out.parquet").t2, load_model(tmp_path / "store").score(X[100:]).t2
    )


def test_a_command_says_what_becomes_of_each_column(tmp_path):
    more = {
        "n": range(300),
        "order_id": np.arange(300) * 7 % 100,
        "mode": ["on", "off"] * 150,
        "site": "A",
        "gap": None,
    }
    FRAME.assign(**more, note=[f"remark {n}" for n in range(300)]).to_parquet(path := tmp_path / "rows.parquet")
    said = command("run", path, "--store", tmp_path / "store", "--window", "1min")
    for line in (
        "Numbers (4): 'a', 'b', 'c', 'order_id'.",
        "Categories (1): 'mode'.",
        "Time: 'time'.",
        "Leaving out 'n': it only counts the rows",
        "Leaving out 'site': it has only one value",
        "Leaving out 'gap': it has no values",
        "Leaving out 'note': it holds text that hardly repeats",
        "'order_id' looks like an id",
    ):
        assert line in said
    assert "'c', 'n', 'order_id'" in command("fit", path, "--store", tmp_path / "store", "--include", "n")


@pytest.mark.parametrize(
    ("module", "limit", "name", "message"),
    [
        (header, "MOST_COLUMNS", "rows.jsonl", "4 columns, but the limit is 3"),
        (text_file, "MOST_LINE_BYTES", "units.csv", "a line longer than the limit"),
        (json_file, "MOST_DOCUMENT_BYTES", "rows.json", "Save it as JSON Lines"),
        (workbook, "MOST_WORKBOOK_BYTES", "rows.xlsx", "Save it as CSV"),
    ],
)
def test_input_past_a_limit_is_refused(tmp_path, monkeypatch, module, limit, name, message):
    monkeypatch.setattr(module, limit, 3)
    with pytest.raises(HybridPCAError, match=message):
        read(written(tmp_path, name, FILES[name]))
