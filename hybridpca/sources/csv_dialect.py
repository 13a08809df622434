"""How a CSV file is written, judged from its first lines."""

import csv
import io
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

import duckdb

from hybridpca.core.rows import Names, numbered_names
from hybridpca.errors import InputError

MISSING = ("", "NaN", "nan", "NAN", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None")

_SNIFFED_LINES = 200
_JUDGED_CELLS = 100_000
_NUMBER = r"[-+]?(?:(?:\d+{0}?\d*|{0}\d+)(?:[eE][-+]?\d+)?|[iI]nf(?:inity)?)"
_POINT_NUMBER, _COMMA_NUMBER = (re.compile(_NUMBER.format(mark)) for mark in (r"\.", ","))
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_DRESSED_NUMBER = re.compile(r"[-+\u2212($€£'=\" ]*\d[\d.,;'\s]*(?:[eE][-+]?\d+)?[-%$€£)\" ]*|(?i:true|false)")


@dataclass(frozen=True)
class Dialect:
    separator: str
    newline: bytes
    decimal: str
    quoted: bool  # whether the first rows hold any quotes, and so might hold line breaks in values
    body_offset: int  # in bytes, where the rows begin
    names: Names
    named: bool


def sniff(sample: bytes, label: str) -> tuple[Dialect, dict[str, str], set[str]]:
    """The dialect of whole lines from a file's start; its columns of text; those of them that look like numbers."""
    try:
        sample.decode("utf-8")
    except UnicodeDecodeError as error:
        raise InputError(f"{label} is not UTF-8 text ({error}). Save it as CSV in UTF-8.") from None
    mark = len(sample) - len(sample.removeprefix(b"\xef\xbb\xbf"))
    lines = sample[mark:].splitlines(keepends=True)
    if not any(line.strip() for line in lines):
        raise InputError(f"{label} is empty. Give a file with rows.")
    separator, skipped = _separator_and_preamble(lines[:_SNIFFED_LINES], label)
    reader = csv.reader(io.StringIO(b"".join(lines[skipped:]).decode(), newline=""), delimiter=separator)
    filled = ([cell.strip() for cell in row] for row in reader if "".join(row).strip())
    first = next(filled, [])
    first_end = skipped + reader.line_num
    body = [row for _, row in zip(range(max(20, _JUDGED_CELLS // max(len(first), 1))), filled, strict=False)]
    cells = [[row[at] for row in body if at < len(row) and row[at] not in MISSING] for at in range(len(first))]
    decimal = _decimal_mark(cells, separator, label)
    is_number = (_COMMA_NUMBER if decimal == "," else _POINT_NUMBER).fullmatch
    numeric = [any(map(is_number, column)) for column in cells]
    # A header has a word above some column of numbers, or just numbers the columns as pandas does.
    counting = [cell for cell in first if cell] == [str(at) for at in range(sum(map(bool, first)))]
    worded = any(
        kind and cell not in MISSING and not is_number(cell) for kind, cell in zip(numeric, first, strict=True)
    )
    named = worded or not any(numeric) or (counting and len(first) > 1)
    names = (
        tuple(cell or f"(column {at + 1})" for at, cell in enumerate(first)) if named else numbered_names(len(first))
    )
    text = {
        name: f"text such as {column[0]!r}" if column else "no values in its first rows"
        for name, column, kind in zip(names, cells, numeric, strict=True)
        if not kind
    }
    if named and not first[0] and numeric[0]:
        text[names[0]] = "a row index"
    number_like = {
        name
        for name, column in zip(names, cells, strict=True)
        if name in text and name != "(column 1)" and column and all(map(_DRESSED_NUMBER.fullmatch, column))
    }
    start = first_end if named else skipped
    newline = b"\n" if b"\n" in sample or b"\r" not in sample else b"\r"
    quoted = any(b'"' in line for line in lines[start:])
    offset = mark + sum(map(len, lines[:start]))
    return Dialect(separator, newline, decimal, quoted, offset, names, named), text, number_like


def _separator_and_preamble(lines: list[bytes], label: str) -> tuple[str, int]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "sample.csv")
        path.write_bytes(b"".join(line.rstrip(b"\r\n") + b"\n" for line in lines))
        query = "SELECT Delimiter, SkipRows FROM sniff_csv(?, all_varchar=true, ignore_errors=?, comment='')"
        with duckdb.connect() as database:
            # Strictly first, which finds a preamble. Leniently, a ragged row is left for the reader to name.
            for lenient in (False, True):
                try:
                    separator, skipped = database.execute(query, [str(path), lenient]).fetchall()[0]
                except duckdb.Error:
                    continue
                if lenient or separator.encode() in lines[-1]:
                    return separator, skipped
    raise InputError(f"{label} is not a table with commas, semicolons or tabs between its columns. Save it as CSV.")


def _decimal_mark(cells: list[list[str]], separator: str, label: str) -> str:
    commas = [cell for column in cells for cell in column if "," in cell and _COMMA_NUMBER.fullmatch(cell)]
    if not commas or any("." in cell and _POINT_NUMBER.fullmatch(cell) for column in cells for cell in column):
        return "."
    if all(map(_GROUPED.fullmatch, commas)) and separator != ";":
        raise InputError(
            f"{label} has numbers such as {commas[0]!r}, where the comma could mark decimals or thousands. "
            "Save it without thousands separators, or with decimal points."
        )
    return ","
