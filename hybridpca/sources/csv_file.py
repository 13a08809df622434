"""CSV files, read by byte ranges."""

import csv
import re
from collections.abc import Callable, Collection, Iterator
from functools import cached_property, partial
from itertools import islice
from typing import IO

import pyarrow as pa
import pyarrow.compute
import pyarrow.csv
from fsspec.compression import compr
from fsspec.implementations.local import LocalFileSystem

from hybridpca.errors import InputError
from hybridpca.sources.csv_dialect import MISSING, Dialect, records, sniff
from hybridpca.sources.splits import Block, File, Selection, Split, block_from_table

_SAMPLE_BYTES = 1 << 20
_SAMPLE_LINES = 30
_RANGE_BYTES = (4 << 20, 32 << 20)
_SEEK_BYTES = 1 << 16
MOST_LINE_BYTES = 16 << 20


class CsvFile:
    least_rows = 0

    def __init__(self, file: File, compression: str | None, header: bool | None, known_names: Collection[str]) -> None:
        self.file = file
        self._compression = compression
        with _open(file, compression) as stream:
            sample = _sample(stream, file)
        self._dialect, self.not_numeric, self.number_like, self.has_rows = sniff(
            sample, file.label, header, known_names
        )
        self.names, self.named = self._dialect.names, self._dialect.named
        titles = self._dialect.title_lines
        self.notes = [f"Passing over a title in {file.label}, up to line {titles}."] if titles else []

    def splits(self, selection: Selection) -> Iterator[Split]:
        file, dialect = self.file, self._dialect
        size = min(max(file.size // 8, _RANGE_BYTES[0]), _RANGE_BYTES[1])
        if self._compression is None and not (dialect.quoted or self._quoted_later):
            for start in range(dialect.body_offset, file.size, size):
                stop = min(start + size, file.size)
                yield Split(partial(_read_range, file, dialect, start, stop, selection), stop - start)
            return
        # Neither compressed bytes nor quoted line breaks allow a start in the middle.
        with file.fs.open(file.path, "rb") as raw, _decompressed(raw, self._compression) as stream:
            stream.read(dialect.body_offset)
            offset, consumed = dialect.body_offset, 0
            for data in _whole_rows(stream, size, dialect.newline, file):
                parse = partial(_parse, file, self._compression, dialect, data, offset, selection)
                yield Split(parse, raw.tell() - consumed, holds_data=True)
                offset, consumed = offset + len(data), raw.tell()

    @cached_property
    def _quoted_later(self) -> bool:
        """Only a local file is cheap to look through. In a remote one, a range that cuts a value is refused."""
        if not isinstance(self.file.fs, LocalFileSystem):
            return False
        starts = range(self._dialect.body_offset, self.file.size, _SAMPLE_BYTES)
        return any(b'"' in self.file.read(start, start + _SAMPLE_BYTES) for start in starts)


def _open(file: File, compression: str | None) -> IO[bytes]:
    stream: IO[bytes] = file.fs.open(file.path, "rb", compression=compression)
    return stream


def _decompressed(raw: IO[bytes], compression: str | None) -> IO[bytes]:

    stream: IO[bytes] = compr[compression](raw, mode="rb")
    return stream


def _too_long(file: File) -> InputError:
    return InputError(f"{file.label} has a line longer than {MOST_LINE_BYTES >> 20} MiB. Is it a CSV file?")


def _sample(stream: IO[bytes], file: File) -> bytes:
    sample = b""
    while more := stream.read(_SAMPLE_BYTES):
        sample += more
        end = max(sample.rfind(b"\n"), sample.rfind(b"\r", 0, -1)) + 1
        if len(sample) - end > MOST_LINE_BYTES:
            raise _too_long(file)
        if len(more) == _SAMPLE_BYTES and max(sample.count(b"\n"), sample.count(b"\r")) > _SAMPLE_LINES:
            return sample[:end]
    return sample


def _whole_rows(stream: IO[bytes], size: int, newline: bytes, file: File) -> Iterator[bytes]:
    rest = b""
    while more := stream.read(size):
        data = rest + more
        last = end = data.rfind(newline) + 1
        quotes = data.count(b'"', 0, end)
        # An odd number of quotes means a line break inside a value, or a stray quote if it never evens out.
        while quotes % 2 and last - end < _SAMPLE_BYTES and (earlier := data.rfind(newline, 0, end - 1) + 1):
            quotes, end = quotes - data.count(b'"', earlier, end), earlier
        end = last if quotes % 2 else end
        rest = data[end:]
        if len(rest) > MOST_LINE_BYTES:
            raise _too_long(file)
        yield data[:end]
    yield rest


def _line_start(file: File, offset: int, dialect: Dialect) -> int:
    """Where the first line begins at or after `offset`."""
    if offset == dialect.body_offset:
        return offset
    for start in range(offset - 1, file.size, _SEEK_BYTES):
        if start - offset > MOST_LINE_BYTES:
            raise _too_long(file)
        found = file.read(start, start + _SEEK_BYTES).find(dialect.newline)
        if found >= 0:
            return start + found + 1
    return file.size


def _read_range(file: File, dialect: Dialect, start: int, stop: int, selection: Selection) -> Block:
    """The lines that begin in the byte range."""
    start, stop = _line_start(file, start, dialect), _line_start(file, stop, dialect)
    data = file.read(start, stop)
    return _parse(file, None, dialect, data, start, selection)


def _parse(
    file: File, compression: str | None, dialect: Dialect, data: bytes, offset: int, selection: Selection
) -> Block:
    def locate(row: int) -> str:
        return f"{file.label}, line {_lines_before(file, compression, dialect, offset) + _line_of(data, dialect, row)}"

    try:
        table = _table(data, dialect, selection)
        blank_rows, count = any(column.null_count for column in table.columns[:1]), table.num_rows
    except pa.ArrowInvalid:
        blank_rows, count = True, 0
    if b'"' in data and count < data.count(dialect.newline) and (line := _open_quote(data, dialect)):
        raise InputError(
            f"{file.label}, line {_lines_before(file, compression, dialect, offset) + line}: a quote opens a value "
            "that runs on over other rows. Close it, or write it twice inside a quoted value."
        )
    if blank_rows:
        # Spreadsheets write an empty row as separators alone. Only a failed read pays for looking.
        data = re.sub(rb"(?:^|(?<=[\r\n]))[ \t%b]+(?=[\r\n]|\Z)" % re.escape(dialect.separator.encode()), b"", data)
        try:
            table = _table(data, dialect, selection)
        except pa.ArrowInvalid as error:
            raise _explained(str(error), dialect, locate, file) from None
    return block_from_table(table, selection, locate)


def _table(data: bytes, dialect: Dialect, selection: Selection) -> pa.Table:
    types = dict.fromkeys(selection.labels, pa.string()) | dict.fromkeys(selection.features, pa.float64())
    if not data.strip(b"\r\n"):
        return pa.schema(types).empty_table()
    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=max(len(data), 1) + 1, column_names=dialect.names),
        pyarrow.csv.ParseOptions(delimiter=dialect.separator, newlines_in_values=True),
        pyarrow.csv.ConvertOptions(
            column_types=types,
            include_columns=list(types),
            null_values=MISSING,
            decimal_point=dialect.decimal,
        ),
    )
    if selection.time is None:
        return table
    times = pa.compute.utf8_trim_whitespace(table[selection.time])
    return table.set_column(0, selection.time, pa.compute.if_else(pa.compute.equal(times, ""), None, times))


def _explained(message: str, dialect: Dialect, locate: Callable[[int], str], file: File) -> InputError:
    if found := re.search(r"column #(\d+): Row #(\d+):.*invalid value '(.*)'", message, re.DOTALL):
        return InputError(
            f"{locate(int(found[2]) - 1)}: {dialect.names[int(found[1])]!r} is {found[3]!r}, but a feature must be "
            "a plain number. Correct it, or leave the column out with --ignore."
        )
    if found := re.search(r"Row #(\d+): Expected (\d+) columns, got (\d+)", message):
        return InputError(
            f"{locate(int(found[1]) - 1)} has {found[3]} fields, but the table has {found[2]} columns. "
            "Correct or remove that line."
        )
    return InputError(f"{file.label} cannot be read ({message}). Save it as CSV in UTF-8.")


def _lines_before(file: File, compression: str | None, dialect: Dialect, offset: int) -> int:
    lines = 0
    with _open(file, compression) as stream:
        while offset and (data := stream.read(min(offset, _RANGE_BYTES[1]))):
            lines, offset = lines + data.count(dialect.newline), offset - len(data)
    return lines


def _line_of(data: bytes, dialect: Dialect, row: int) -> int:
    """The line on which a row ends, counted from 1. Empty lines and quoted line breaks set the two apart."""
    found = next(islice(records(data.decode(errors="replace"), dialect.separator), row, None), None)
    return found.end if found else data.count(dialect.newline)


def _open_quote(data: bytes, dialect: Dialect) -> int | None:
    """The line of a stray quote. The value that it opens would swallow rows without any error."""
    line, separators = 1, len(dialect.names) - 1
    try:
        for cells, end in records(data.decode(errors="replace"), dialect.separator):
            inner = (text for cell in cells for text in cell.splitlines()[1:]) if end > line else ()
            if any(text.count(dialect.separator) >= separators for text in inner):
                return line
            line = end + 1
    except csv.Error:
        return line
    return None
