"""A file of lines, as UTF-8, cut into stretches of whole lines."""

import codecs
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import IO, NamedTuple

import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

from hybridpca.errors import InputError
from hybridpca.sources.packing import unpacked
from hybridpca.sources.splits import File, Raw, RawSplit

MOST_LINE_BYTES = 16 << 20

_SAMPLE_BYTES = 1 << 20
_SAMPLE_LINES = 30
_RANGE_BYTES = (4 << 20, 32 << 20)
_SEEK_BYTES = 1 << 16
# The last stretch has at least this much, so that it holds all of a footer.
_FOOTER_BYTES = 1 << 16


class Stretch(NamedTuple):
    data: bytes
    # Counting them may take reading the file, so it is left until an error needs it.
    lines_before: Callable[[], int]
    last: bool


class Head(NamedTuple):
    """A file's first lines, after any byte order mark."""

    data: bytes
    text: str
    offset: int
    whole: bool

    @property
    def newline(self) -> bytes:
        return b"\n" if b"\n" in self.data or b"\r" not in self.data else b"\r"


@dataclass(frozen=True)
class TextFile:
    file: File
    packing: str | None = None
    encoding: str = "utf-8"

    @property
    def _recoded(self) -> bool:
        return codecs.lookup(self.encoding).name not in ("utf-8", "utf-8-sig")

    def head(self) -> Head:
        data, whole = b"", True
        with self.opened() as (stream, _):
            while more := stream.read(_SAMPLE_BYTES):
                data += more
                end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
                self._require_short(len(data) - end)
                if len(more) == _SAMPLE_BYTES and max(data.count(b"\n"), data.count(b"\r")) > _SAMPLE_LINES:
                    data, whole = data[:end], False
                    break
            body = data.removeprefix(codecs.BOM_UTF8)
            return Head(body, body.decode(), len(data) - len(body), whole)

    @contextmanager
    def opened(self) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
        """The text, and the stored bytes that it comes from."""
        with ExitStack() as stack:
            stored = stack.enter_context(self.file.fs.open(self.file.path, "rb"))
            stream = stack.enter_context(unpacked(stored, self.packing, self.file.label))
            try:
                yield (
                    pa.transcoding_input_stream(pa.input_stream(stream), self.encoding, "utf-8")
                    if self._recoded
                    else stream,
                    stored,
                )
            except UnicodeError as error:
                raise self.not_text(error) from None

    def not_text(self, cause: object) -> InputError:
        return InputError(
            f"{self.file.label} is not {self.encoding.upper()} text ({cause}). Name its encoding, as in "
            "--encoding cp1252 for CSV from Excel, or --encoding utf-16 for its Unicode text."
        )

    def splits(self, offset: int, newline: bytes, parse: Callable[[Stretch], Raw], quotes: bool) -> Iterator[RawSplit]:
        """The lines from `offset` on. With `quotes`, values in double quotes may hold line breaks."""
        file = self.file
        size = min(max(file.size // 8, _RANGE_BYTES[0]), _RANGE_BYTES[1])
        if self.packing is None and not (self._recoded or file.private or quotes):
            starts = range(offset, max(file.size - min(_FOOTER_BYTES, size), offset + 1), size)
            for start, stop in zip(starts, [*starts[1:], file.size], strict=True):
                yield RawSplit(partial(self._read_range, offset, start, stop, newline, parse), stop - start)
            return
        with self.opened() as (stream, stored):
            lines, consumed = stream.read(offset).count(newline), 0
            for data, last in self._whole_rows(stream, size, newline, quotes):
                stretch = Stretch(data, partial(int, lines), last)
                yield RawSplit(partial(parse, stretch), stored.tell() - consumed, holds_data=True)
                lines, consumed = lines + data.count(newline), stored.tell()

    def has_quotes(self, offset: int) -> bool:
        """Only a plain local file is cheap to look through. In a remote one, a range that cuts a value is refused."""
        if self.packing or self._recoded or self.file.private:
            return True
        starts = range(offset, self.file.size, _SAMPLE_BYTES)
        local = isinstance(self.file.fs, LocalFileSystem)
        return any(b'"' in self.file.read(start, start + _SAMPLE_BYTES) for start in (starts if local else starts[:1]))

    def _require_short(self, line_bytes: int) -> None:
        if line_bytes > MOST_LINE_BYTES:
            raise InputError(
                f"{self.file.label} has a line longer than the limit of {MOST_LINE_BYTES >> 20} MiB. "
                "Check that it is what its name says, or save it as Parquet."
            )

    def _whole_rows(self, stream: IO[bytes], size: int, newline: bytes, quotes: bool) -> Iterator[tuple[bytes, bool]]:
        data = stream.read(size)
        while len(more := stream.read(size)) >= min(_FOOTER_BYTES, size):
            end = _end_of_rows(data, newline) if quotes else data.rfind(newline) + 1
            self._require_short(len(data) - end)
            yield data[:end], False
            data = data[end:] + more
        yield data + more, True

    def _line_start(self, offset: int, newline: bytes) -> int:
        """Where the first line begins at or after `offset`."""
        for start in range(offset - 1, self.file.size, _SEEK_BYTES):
            self._require_short(start - offset)
            if (found := self.file.read(start, start + _SEEK_BYTES).find(newline)) >= 0:
                return start + found + 1
        return self.file.size

    def _read_range(self, body: int, start: int, stop: int, newline: bytes, parse: Callable[[Stretch], Raw]) -> Raw:
        """The lines that begin in the byte range."""
        start, stop = start if start == body else self._line_start(start, newline), self._line_start(stop, newline)
        lines_before = partial(self._lines_before, start, newline)
        return parse(Stretch(self.file.read(start, stop), lines_before, stop >= self.file.size))

    def _lines_before(self, offset: int, newline: bytes) -> int:
        starts = range(0, offset, _RANGE_BYTES[1])
        return sum(self.file.read(start, min(start + _RANGE_BYTES[1], offset)).count(newline) for start in starts)


def _end_of_rows(data: bytes, newline: bytes) -> int:
    last = end = data.rfind(newline) + 1
    quotes = data.count(b'"', 0, end)
    # An odd number of quotes means a line break inside a value, or a stray quote if it never evens out.
    while quotes % 2 and last - end < _SAMPLE_BYTES and (earlier := data.rfind(newline, 0, end - 1) + 1):
        quotes, end = quotes - data.count(b'"', earlier, end), earlier
    return last if quotes % 2 else end
