"""How a CSV file is written, judged from its first lines."""

import csv
import io
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hybridpca.core.rows import Names
from hybridpca.errors import InputError
from hybridpca.sources.cells import decimal_mark, is_number
from hybridpca.sources.choices import Choices
from hybridpca.sources.header import require_few_columns
from hybridpca.sources.table_layout import Cells, Shape, find_table
from hybridpca.sources.text_file import MOST_LINE_BYTES, Head

# As a separator, any run of spaces and tabs.
WHITESPACE = " "

_SEPARATORS = ",;\t|"
_SNIFFED_LINES, _SNIFFED_BYTES = 50, 1 << 16
_JUDGED_CELLS, _LEAST_JUDGED_LINES = 100_000, 30

csv.field_size_limit(max(csv.field_size_limit(), MOST_LINE_BYTES))


@dataclass(frozen=True)
class Dialect:
    separator: str
    newline: bytes
    decimal: str
    shape: Shape
    names: Names
    header_line: bytes  # empty if there is none
    body_offset: int  # in bytes, where the rows begin


class Sniffed(NamedTuple):
    dialect: Dialect
    rows: list[Cells]  # the first ones
    whole: bool  # whether those are all
    indexed: bool
    decimal_shown: bool
    notes: list[str]


class Record(NamedTuple):
    cells: list[str]
    end: int  # the lines read, up to and with this one


def records(data: bytes, separator: str) -> Iterator[Record]:
    """The rows that are not wholly empty lines, with their cells trimmed."""
    text = (squeezed(data) if separator == WHITESPACE else data).decode(errors="replace")
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=separator != WHITESPACE)
    return (Record([cell.strip() for cell in cells], reader.line_num) for cells in reader if cells)


def squeezed(data: bytes) -> bytes:
    """With one space between the fields of each line, and none around them."""
    values = np.frombuffer(b"\n" + data.replace(b"\t", b" ") + b"\n", np.uint8)
    blank = values == ord(" ")
    values = values[1:][~(blank[1:] & (values[:-1] <= ord(" ")))]
    return bytes(values[:-1][~((values[:-1] == ord(" ")) & (values[1:] < ord(" ")))].data)


def sniff(head: Head, label: str, choices: Choices, separator: str | None) -> Sniffed:
    lines = head.data.splitlines(keepends=True)
    # Before any cell is looked at. Decimal commas are no more than the separators.
    require_few_columns(1 + max(map(max(lines, key=len, default=b"").count, _SEPARATORS.encode())), label)
    separator = separator or _separator(lines)
    judged, cells_left = list[Record](), _JUDGED_CELLS
    for record in records(head.data, separator):
        if any(record.cells):
            judged.append(record)
            cells_left -= len(record.cells)
        if cells_left < 0 and len(judged) > _LEAST_JUDGED_LINES:
            break
    if not judged:
        raise InputError(f"{label} is empty. Give a file with rows.")
    shape, names, header, start, indexed = find_table([r.cells for r in judged], label, choices.header, choices.names)
    whole, rows = head.whole and cells_left >= 0, [record.cells for record in judged[start:]]
    rows = rows[: len(rows) - footer_length(rows, shape, head.data)] if whole else rows
    cells = (cell for row in rows for at, cell in enumerate(row) if at not in shape.times)
    usual = "," if separator == ";" else None
    decimal, shown = (
        (choices.decimal, True) if choices.decimal else decimal_mark(cells, label, choices.decimal_of_others, usual)
    )
    if whole and (shape := shape.with_total(rows, decimal)).total:
        rows.pop()
    ends = [0, *(record.end for record in judged)]
    offset = head.offset + [0, *accumulate(map(len, lines))][ends[start]]
    header_line = b"" if header is None else lines[ends[header + 1] - 1].rstrip(b"\r\n")
    above, notes = start if header is None else header, []
    if above:
        notes.append(f"Passing over a title in {label}, up to line {ends[above]}.")
    if header is not None and start > header + 1:
        notes.append(f"Passing over units in {label}, below its names and up to line {ends[start]}.")
    dialect = Dialect(separator, head.newline, decimal, shape, names, header_line, offset)
    return Sniffed(dialect, list(rows), whole, indexed, shown, notes)


def footer_length(lines: list[list[str]], shape: Shape, data: bytes) -> int:
    """How many of the last `lines` of `data` are no rows."""

    def is_no_row(cells: list[str]) -> bool:
        first = next(filter(None, cells), None)
        return first is None or shape.is_footer(cells, unique=data.count(first.encode()) <= 1 + (first == "```"))

    return sum(1 for _ in takewhile(is_no_row, reversed(lines)))


def _separator(lines: list[bytes]) -> str:
    """Going by the last lines, since the first may be a preamble."""
    last = [line.rstrip(b"\r\n") for line in lines if line.strip(b"\r\n ,;\t|")][-_SNIFFED_LINES:]
    sample = b"\n".join(last[-max(3, _SNIFFED_BYTES // max(map(len, last), default=1)) :]) + b"\n"
    # DuckDB only counts fields, and so cannot tell decimal commas from separators. The right cut leaves numbers.
    digits = {separator: _in_numbers(sample, separator) for separator in _SEPARATORS + WHITESPACE}
    digits[WHITESPACE] //= 2
    best = [separator for separator, count in digits.items() if count == max(digits.values())]
    if len(best) == 1:
        return best[0]
    import duckdb

    with tempfile.TemporaryDirectory() as folder, duckdb.connect() as database, suppress(duckdb.Error):
        Path(path := f"{folder}/sample.csv").write_bytes(sample)
        query = "SELECT Delimiter FROM sniff_csv(?, all_varchar=true, ignore_errors=true, comment='')"
        return str(database.execute(query, [path]).fetchall()[0][0])
    return best[0]


def _in_numbers(sample: bytes, separator: str) -> int:
    try:
        rows = [cells for cells, _ in records(sample, separator) if len(cells) > 1]
    except csv.Error:
        return 0
    return sum(len(cell) for cells in rows for cell in cells if is_number(cell))
