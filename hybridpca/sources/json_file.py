"""JSON Lines: one object or array for each row. The fields of nested objects get names with dots."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import IO, Any

import pyarrow as pa
import pyarrow.json

from hybridpca.core.rows import Names
from hybridpca.errors import InputError
from hybridpca.sources.header import Header, fields_of, text_column
from hybridpca.sources.names import Spellings
from hybridpca.sources.packing import private_copy
from hybridpca.sources.splits import Raw, RawSplit, Selection
from hybridpca.sources.text_file import Stretch, TextFile

# One document cannot be read in parts.
MOST_DOCUMENT_BYTES = 256 << 20

_JUDGED_RECORDS, _LOOKS = 2000, 50
_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}


class JsonFile:
    least_rows = 0

    def __init__(self, text: TextFile, included: Names) -> None:
        """The `included` fields need not be among the first rows."""
        self.file, label = text.file, text.file.label
        if _is_one_document(text):
            text = TextFile(private_copy(text.file, partial(_write_as_lines, text)))
        head = text.head()
        found = [record for _, record in islice(_records(Stretch(head.data, int, False), label), _JUDGED_RECORDS)]
        if not found:
            raise InputError(f"{label} is empty. Give a file with rows.")
        self._text, self._offset, self._newline = text, head.offset, head.newline
        header = Header.of_records(label, found, whole=head.whole and len(found) < _JUDGED_RECORDS)
        spellings = Spellings(header.names)
        later = [name for name in spellings.split(included) if not (header.whole or spellings.of(name))]
        self.header = replace(header, names=(*header.names, *later))
        self._known = frozenset(self.header.names)
        self.notes: list[str] = []
        # Arrow is far faster, but takes only fields at the top that keep their types.
        first = {
            name: value for record in reversed(found) if isinstance(record, dict) for name, value in record.items()
        }
        self._types = {name: _TYPES.get(type(value), pa.float64()) for name, value in first.items()}

    def splits(self, selection: Selection) -> Iterator[RawSplit]:
        types = {name: self._types.get(name) for name in selection.texts}
        types |= {name: self._types.get(name) and pa.float64() for name in selection.features}
        parse = partial(_parse, self.file.label, types, selection.ids, self._known)
        return self._text.splits(self._offset, self._newline, parse, quotes=False)


def _is_one_document(text: TextFile) -> bool:
    with text.opened() as (stream, _):
        start = b"".join(stream.read(1 << 12).removeprefix(b"\xef\xbb\xbf").split())
    return start.startswith((b"[{", b"[["))


def _write_as_lines(text: TextFile, target: IO[bytes]) -> None:
    with text.opened() as (stream, _):
        data = stream.read(MOST_DOCUMENT_BYTES + 1)
    if len(data) > MOST_DOCUMENT_BYTES:
        raise InputError(
            f"{text.file.label} is one JSON array above the limit of {MOST_DOCUMENT_BYTES >> 20} MiB. "
            "Save it as JSON Lines, with one row on each line."
        )
    target.writelines(json.dumps(record).encode() + b"\n" for record in json.loads(data))


def _parse(
    label: str, types: dict[str, pa.DataType | None], ids: list[str], known: frozenset[str], stretch: Stretch
) -> Raw:
    def locate(row: int) -> str:
        return f"{label}, line {stretch.lines_before() + next(islice(_records(stretch, label), row, None))[0]}"

    notes = tuple(
        f"{label} has the field {name!r} only after its first rows, so it is left out (--include takes it)."
        for name in sorted(_some_fields(stretch) - known)
    )
    if all(types.values()):
        with suppress(pa.ArrowInvalid):
            table = pyarrow.json.read_json(
                pa.BufferReader(stretch.data),
                pyarrow.json.ReadOptions(use_threads=False, block_size=len(stretch.data) + 1),
                pyarrow.json.ParseOptions(pa.schema(types), unexpected_field_behavior="ignore"),
            )
            # As below, so that all parts of the output have one type.
            return Raw(table.cast(pa.schema(types | dict.fromkeys(ids, pa.string()))), locate, notes=notes)
    rows = [fields_of(record) for _, record in _records(stretch, label)]
    return Raw(pa.table({name: text_column([row.get(name) for row in rows]) for name in types}), locate, notes=notes)


def _some_fields(stretch: Stretch) -> set[str]:
    """Of rows that are evenly spread. Arrow would take far longer if it had to look for new fields."""
    data, names = stretch.data.rstrip(), set[str]()
    for end in range(len(data), 0, -(len(data) // _LOOKS + 1)):
        start, stop = data.rfind(b"\n", 0, end) + 1, data.find(b"\n", end)
        with suppress(ValueError, AttributeError):
            names.update(fields_of(json.loads(data[start : stop if stop >= 0 else None])))
    return names


def _records(stretch: Stretch, label: str) -> Iterator[tuple[int, Any]]:
    """Each with its line, counted from 1."""
    for number, line in enumerate(stretch.data.splitlines(), 1):
        if line.strip():
            try:
                # Unlike orjson, this takes the NaN and Infinity that Python writes.
                record = json.loads(line)
                if not isinstance(record, dict | list):
                    raise ValueError("it is a single value")
            except ValueError as error:
                raise InputError(
                    f"{label}, line {stretch.lines_before() + number} is not a JSON object or array "
                    f"({getattr(error, 'msg', error)}). Each line must hold one row, and nothing else."
                ) from None
            yield number, record
