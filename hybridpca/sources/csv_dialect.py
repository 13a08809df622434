"""How a CSV file is written, judged from its first lines."""

import csv
import io
import re
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path
from statistics import mode
from typing import NamedTuple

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
    title_lines: int
    body_offset: int  # in bytes, where the rows begin
    names: Names
    named: bool


class Sniffed(NamedTuple):
    dialect: Dialect
    not_numeric: dict[str, str]
    number_like: set[str]
    has_rows: bool


class Record(NamedTuple):
    cells: list[str]
    end: int  # the lines read, up to and with this one


def records(text: str, separator: str) -> Iterator[Record]:
    """The rows that are not wholly empty lines."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator)
    return (Record(cells, reader.line_num) for cells in reader if cells)


def sniff(sample: bytes, label: str, header: bool | None, known_names: Collection[str]) -> Sniffed:
    """`sample` is whole lines from the file's start. If `header` is None, the first row is judged."""
    try:
        text = sample.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{label} is not UTF-8 text ({error}). Save it as CSV in UTF-8.") from None
    mark = len(sample) - len(sample.removeprefix(b"\xef\xbb\xbf"))
    lines = sample[mark:].splitlines(keepends=True)
    separator = _separator(lines[:_SNIFFED_LINES])
    stripped = (Record([cell.strip() for cell in cells], end) for cells, end in records(text, separator))
    filled = (record for record in stripped if any(record.cells))
    rows = list(islice(filled, 30))
    if not rows:
        raise InputError(f"{label} is empty. Give a file with rows.")
    width = mode(len(cells) for cells, _ in reversed(rows))
    rows += islice(filled, _JUDGED_CELLS // width)
    titles = next((at for at, row in enumerate(rows) if not _is_title(row.cells, width)), 0)
    first, body = rows[titles].cells, [row.cells for row in rows[titles + 1 :]]

    columns = [[row[at] for row in body if at < len(row) and row[at] not in MISSING] for at in range(len(first))]
    decimal = _decimal_mark(columns, separator, label)
    is_number = (_COMMA_NUMBER if decimal == "," else _POINT_NUMBER).fullmatch
    numeric = [any(map(is_number, column)) for column in columns]
    if header is None:
        header = not set(known_names).isdisjoint(first) or _is_header(first, body, numeric, is_number, label)
    names = (
        tuple(cell or f"(column {at + 1})" for at, cell in enumerate(first)) if header else numbered_names(len(first))
    )
    words = {name: column for name, column, kind in zip(names, columns, numeric, strict=True) if not kind}
    not_numeric = {
        name: f"text such as {column[0]!r}" if column else "no values in its first rows"
        for name, column in words.items()
    }
    number_like = {name for name, column in words.items() if column and all(map(_DRESSED_NUMBER.fullmatch, column))}
    if header and not first[0] and columns[0]:
        not_numeric[names[0]] = "a row index"
        number_like.discard(names[0])

    title_lines = rows[titles - 1].end if titles else 0
    start = rows[titles].end if header else title_lines
    newline = b"\n" if b"\n" in sample or b"\r" not in sample else b"\r"
    quoted = any(b'"' in line for line in lines[start:])
    dialect = Dialect(
        separator, newline, decimal, quoted, title_lines, mark + sum(map(len, lines[:start])), names, header
    )
    return Sniffed(dialect, not_numeric, number_like, bool(body) or not header)


def _separator(lines: list[bytes]) -> str:
    query = "SELECT Delimiter FROM sniff_csv(?, all_varchar=true, ignore_errors=?, comment='')"
    with tempfile.TemporaryDirectory() as folder, duckdb.connect() as database:
        path = Path(folder, "sample.csv")
        path.write_bytes(b"".join(line.rstrip(b"\r\n") + b"\n" for line in lines))
        # A strict look sees past a title. A lenient one sees past a ragged row, which the reader then names.
        for lenient in (False, True):
            with suppress(duckdb.Error):
                separator: str = database.execute(query, [str(path), lenient]).fetchall()[0][0]
                if 2 * sum(separator.encode() in line for line in lines) >= sum(map(bool, map(bytes.strip, lines))):
                    return separator
    return ","


def _is_title(cells: list[str], width: int) -> bool:
    """A few words above the table. A line of numbers is never one, so that no row is passed over."""
    filled = [cell for cell in cells if cell]
    if 2 * sum(bool(_DRESSED_NUMBER.fullmatch(cell)) for cell in filled) > len(filled):
        return False
    return len(filled) <= max(1, width // 2) if len(cells) != width else len(filled) == 1 and width > 2


def _is_header(
    first: list[str], body: list[list[str]], numeric: list[bool], is_number: Callable[[str], object], label: str
) -> bool:
    above_numbers = [cell for cell, kind in zip(first, numeric, strict=True) if kind and cell not in MISSING]
    numbers = sum(bool(is_number(cell)) for cell in above_numbers)
    # pandas numbers the columns that have no names.
    counting = len(above_numbers) > 1 and above_numbers == [str(at) for at in range(len(above_numbers))]
    if counting or not any(numeric) or 2 * numbers <= len(above_numbers) > numbers:
        return True

    def regularity(row: list[str]) -> int:
        """1 if the row's numbers rise from column to column, and 2 if they do so in even steps."""
        steps = [high - low for low, high in pairwise(float(cell.replace(",", ".")) for cell in row if is_number(cell))]
        return 0 if len(steps) < 2 or min(steps) <= 0 else 1 + (max(steps) < 1.000001 * min(steps))

    # Names such as wavelengths or years are more regular than the rows below them.
    names_like = all(re.fullmatch(r"\d+([.,]\d{1,3})?", cell) for cell in above_numbers)
    if numbers < len(above_numbers) or (names_like and regularity(first) > max(map(regularity, body))):
        raise InputError(
            f"The first row of {label} begins {', '.join(first[:4])}, and could be names or values. "
            "Say which with --header or --no-header."
        )
    return False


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
