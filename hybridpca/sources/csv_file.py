"""CSV, TSV and whitespace tables, which Arrow parses."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from hybridpca.errors import InputError
from hybridpca.sources.cells import MISSING
from hybridpca.sources.choices import Choices
from hybridpca.sources.csv_dialect import WHITESPACE, Dialect, footer_length, records, sniff, squeezed
from hybridpca.sources.header import Header
from hybridpca.sources.splits import Raw, RawSplit, Selection
from hybridpca.sources.text_file import Stretch, TextFile
from hybridpca.sources.times import Locate

_FOOTER_BYTES, _FOOTER_LINES = 1 << 16, 200
_CACHED_BYTES_A_COLUMN = 20_000


class CsvFile:
    least_rows = 0

    def __init__(self, text: TextFile, choices: Choices, separator: str | None = None) -> None:
        self.file, self._text = text.file, text
        self._dialect, rows, whole, indexed, shown, self.notes = sniff(text.head(), self.file.label, choices, separator)
        names = self._dialect.names
        columns = zip(*(cells for cells in rows if len(cells) == len(names) and tuple(cells) != names), strict=True)
        self.header = Header(
            self.file.label,
            names,
            named=bool(self._dialect.header_line),
            has_rows=bool(rows),
            values=dict(zip(names, columns, strict=False)),
            whole=whole,
            index=names[:indexed],
            decimal=self._dialect.decimal,
            decimal_shown=shown,
        )

    def splits(self, selection: Selection) -> Iterator[RawSplit]:
        dialect = self._dialect
        parse = partial(_parse, self._text, dialect, selection)
        return self._text.splits(dialect.body_offset, dialect.newline, parse, self._has_quotes)

    @cached_property
    def _has_quotes(self) -> bool:
        return self._text.has_quotes(self._dialect.body_offset)


def _parse(text: TextFile, dialect: Dialect, selection: Selection, stretch: Stretch) -> Raw:
    data, label, notes = stretch.data, text.file.label, []

    def locate(row: int) -> str:
        return f"{label}, line {stretch.lines_before() + _line_of(data, dialect, row)}"

    if stretch.last and (footer := data[(end := _end_of_table(data, dialect)) :].strip(b"\r\n ,;\t|")):
        data = data[:end]
        notes.append(f"Passed over a footer in {label}, which begins {footer[:40].decode(errors='replace')!r}.")
    table = None
    with suppress(pa.ArrowInvalid):
        table = _table(data, dialect, selection, pa.float64(), _CACHED_BYTES_A_COLUMN * len(dialect.names))
    hides_rows = b'"' in data and (table is None or len(table) < data.count(dialect.newline))
    if hides_rows and (line := _open_quote(data, dialect)):
        raise InputError(
            f"{label}, line {stretch.lines_before() + line}: a quote opens a value that runs on over other rows. "
            "Close it, or write it twice inside a quoted value."
        )
    if table is None or _has_blank_rows(table) or _repeats_names(table):
        data = _without_other_lines(data, dialect)
        table = _table_of_any_cells(text, data, dialect, selection, locate)
    return Raw(table, locate, dialect.decimal, tuple(notes))


def _table(data: bytes, dialect: Dialect, selection: Selection, numbers: pa.DataType, step: int = 0) -> pa.Table:
    """It is faster by a `step` of some bytes at a time, but then fails on a longer line."""
    types = dict.fromkeys(selection.texts, pa.string()) | dict.fromkeys(selection.features, numbers)
    if dialect.separator == WHITESPACE:
        data = squeezed(data)
    elif b'"' in data and f'{dialect.separator} "'.encode() in data:
        data = _without_spaces_before_quotes(data, dialect.separator)
    if not data or data.isspace():
        return pa.schema(types).empty_table()
    return pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(
            use_threads=False, block_size=min(step or len(data), len(data)) + 1, column_names=dialect.names
        ),
        pyarrow.csv.ParseOptions(delimiter=dialect.separator, newlines_in_values=True),
        pyarrow.csv.ConvertOptions(
            column_types=types,
            include_columns=list(types),
            null_values=[*MISSING, *selection.encoding.missing],
            decimal_point=dialect.decimal,
        ),
    )


def _without_spaces_before_quotes(data: bytes, separator: str) -> bytes:
    """Arrow sees a quote only right behind the separator. Each quoted value is matched whole, so it stays as it is."""
    return re.sub(rb'(?<![^%b\r\n]) ?("[^"]*(?:""[^"]*)*")' % re.escape(separator.encode()), rb"\1", data)


def _table_of_any_cells(
    text: TextFile, data: bytes, dialect: Dialect, selection: Selection, locate: Locate
) -> pa.Table:
    """Where some features are not plain numbers, all stay text."""
    with suppress(pa.ArrowInvalid):
        return _table(data, dialect, selection, pa.float64())
    try:
        return _table(data, dialect, selection, pa.string())
    except pa.ArrowInvalid as error:
        if found := re.search(r"Row #(\d+): Expected (\d+) columns, got (\d+)", str(error)):
            raise InputError(
                f"{locate(int(found[1]) - 1)} has {found[3]} fields, but the table has {found[2]} columns. "
                "Correct or remove that line."
            ) from None
        raise text.not_text(error) from None


def _has_blank_rows(table: pa.Table) -> bool:
    blank = pa.repeat(True, len(table))
    for column in table.columns:
        empty = pc.equal(pc.utf8_trim_whitespace(column), "") if column.type == pa.string() else column.is_null()
        if not pc.any(blank := pc.and_(blank, empty)).as_py():
            return False
    return True


def _repeats_names(table: pa.Table) -> bool:
    """Above numbers, a second header fails the parse. This is for when only text is read."""
    only_text = set(table.schema.types) == {pa.string()}
    return only_text and bool(pc.any(pc.equal(table.column(0), table.column_names[0])).as_py())


def _without_other_lines(data: bytes, dialect: Dialect) -> bytes:
    """Spreadsheets write an empty row as separators alone, and files that were joined repeat their header."""
    separator, header = re.escape(dialect.separator.encode()), re.escape(dialect.header_line)
    line = rb'(?:[ \t%b]|"")+' % separator + (rb"|(?:\xef\xbb\xbf)?" + header if header else b"")
    # A pattern that begins with a plain byte is found many times faster.
    return re.sub(dialect.newline + rb"(?:%b)(?=[\r\n]|\Z)" % line, dialect.newline, dialect.newline + data)[1:]


def _end_of_table(data: bytes, dialect: Dialect) -> int:
    end = len(data.rstrip(b"\r\n ,;\t|"))
    start = data.rfind(dialect.newline, 0, max(end - _FOOTER_BYTES, 0)) + 1
    lines = data[start:end].splitlines(keepends=True)[-_FOOTER_LINES:]
    if not lines:
        return len(data)
    # With the separators that were stripped from the last one.
    lines[-1] += re.split(rb"[\r\n]", data[end:], maxsplit=1)[0]
    cells = [next(records(line, dialect.separator), ([], 0))[0] for line in lines]
    count = footer_length(cells, dialect.shape, data)
    footer = b"".join(lines[len(lines) - count :])
    # An odd number of quotes closes a value that began above.
    return data.rfind(footer) if count and footer.count(b'"') % 2 == 0 else len(data)


def _line_of(data: bytes, dialect: Dialect, row: int) -> int:
    """The line on which a row ends, counted from 1. Empty lines and quoted line breaks set the two apart."""
    found = next(islice(records(data, dialect.separator), row, None), None)
    return found.end if found else data.count(dialect.newline)


def _open_quote(data: bytes, dialect: Dialect) -> int | None:
    """The line of a stray quote. The value that it opens would swallow rows without any error."""
    line, separators = 1, len(dialect.names) - 1
    try:
        for cells, end in records(data, dialect.separator):
            inner = (text for cell in cells for text in cell.splitlines()[1:]) if end > line else ()
            if any(text.count(dialect.separator) >= separators for text in inner):
                return line
            line = end + 1
    except csv.Error:
        return line
    return None
