"""Messages to rows. Each is decoded whole, or else refused with a reason."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import starmap
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import orjson
import pyarrow as pa

from hybridpca.core.buffers import SizedRecycler
from hybridpca.core.rows import BLOCK_BYTES, Array, slabs
from hybridpca.errors import InputError
from hybridpca.sources.blocks import block_of, features_of
from hybridpca.sources.cells import MISSING, number_of
from hybridpca.sources.columns import Columns
from hybridpca.sources.header import fields_of, text_column
from hybridpca.sources.ids import id_values
from hybridpca.sources.splits import Raw, Selection
from hybridpca.sources.times import as_times, time_text

FORMATS = ("json", "float32", "arrow")
# A row's place is its message's offset, and then this many bits for its number in the message.
ROW_BITS = 20

_BAD = (ValueError, TypeError, KeyError, OverflowError, OSError, struct.error, pa.ArrowException)
_REASONS: dict[type, str] = {KeyError: "It lacks the field {}.", orjson.JSONDecodeError: "It is not JSON: {}."}
_LONGEST_REASON = 400
_MOST_MILLISECONDS = 1e14


@dataclass(frozen=True)
class MessageLayout:
    format: str
    columns: Columns
    # For messages without names: how many values a row has. They are called x0, x1 and so on.
    length: int = 0

    @cached_property
    def features(self) -> list[Any]:
        return list(map(self.key, self.columns.selection.features))

    @cached_property
    def memory(self) -> SizedRecycler:
        return SizedRecycler(2 * BLOCK_BYTES)

    def key(self, name: str) -> Any:
        return int(name[1:]) if self.length else name


class Decoded(NamedTuple):
    rows: Array
    counts: Array  # of rows, for each message
    times: Array
    ids: Array  # (rows, the id and key columns)


def decode(layout: MessageLayout, values: Sequence[bytes], stamps: Array | None) -> tuple[Decoded, dict[int, str]]:
    """The rows of the good messages, and the reason for each bad one. `stamps` are times in milliseconds."""
    parts: list[Decoded] = []
    reasons: dict[int, str] = {}
    spans = [slice(0, len(values))] if values else []
    while spans:
        span = spans.pop()
        try:
            parts.append(_checked(layout, values[span], None if stamps is None else stamps[span]))
        except _BAD as error:
            if (count := span.stop - span.start) > 1:
                # Messages are decoded together, since bad ones are rare.
                smaller = reversed(list(slabs(count, -(-count // 16))))
                spans += (slice(span.start + part.start, span.start + part.stop) for part in smaller)
                continue
            reason = _REASONS.get(type(error), "{}").format(error)
            reasons[span.start] = reason[:_LONGEST_REASON].encode(errors="backslashreplace").decode()
            parts.append(_no_rows(layout, 1))
    if len(parts) != 1:
        parts = [Decoded(*map(np.concatenate, zip(_no_rows(layout, 0), *parts, strict=True)))]
    return parts[0], reasons


def records(value: bytes) -> list[Any]:
    """The objects or arrays that a JSON message holds, one for each row."""
    parsed = orjson.loads(value)
    return parsed if type(parsed) is list and (not parsed or type(parsed[0]) in (list, dict)) else [parsed]


def arrow_table(value: bytes) -> pa.Table:
    table = (pa.ipc.open_file if value.startswith(b"ARROW1") else pa.ipc.open_stream)(value).read_all()
    table.validate(full=True)
    return table


def _no_rows(layout: MessageLayout, messages: int) -> Decoded:
    rows = np.empty((0, layout.columns.selection.width), np.float32)
    ids = np.empty((0, len(layout.columns.selection.ids)), object)
    return Decoded(rows, np.zeros(messages, np.int64), np.empty(0, "datetime64[us]"), ids)


def _checked(layout: MessageLayout, values: Sequence[bytes], stamps: Array | None) -> Decoded:
    rows, counts, column = _READERS[layout.format](layout, values)
    selection = layout.columns.selection
    if counts.max() >= 1 << ROW_BITS:
        raise InputError(f"It has {counts.max():,} rows, but the limit is {(1 << ROW_BITS) - 1:,}.")
    if not len(rows):
        return _no_rows(layout, len(values))
    rows = features_of(rows, column, selection, _row)
    if stamps is None:
        name, clock = str(selection.time), column(selection.clock) if selection.clock else None
        found = as_times(time_text(column(name), clock), name, _row, selection.time_format)
        times = np.asarray(found.to_numpy(), "datetime64[us]")
    elif stamps.min() < 0 or stamps.max() >= _MOST_MILLISECONDS:
        raise InputError(f"Its timestamp is {stamps[0]}, which is not milliseconds since 1970.")
    else:
        times = np.repeat(stamps * 1000, counts).view("datetime64[us]")
    ids = np.array([id_values(column(name)) for name in selection.ids], object).reshape(-1, len(rows))
    return Decoded(rows, counts, times, ids.T)


def _row(number: int) -> str:
    return f"Row {number}"


class _Read(NamedTuple):
    rows: Array  # only the numbers
    counts: Array
    column: Callable[[str], pa.ChunkedArray]


def _read_float32(layout: MessageLayout, values: Sequence[bytes]) -> _Read:
    if set(map(len, values)) != {4 * layout.length}:
        raise InputError(f"It has {len(values[0]):,} bytes, but {layout.length:,} float32 values take 4 each.")
    whole = layout.memory.empty((len(values), layout.length), np.dtype("<f4"))
    whole.view(f"S{4 * layout.length}")[:, 0] = values
    rows = whole if layout.features == list(range(layout.length)) else whole[:, layout.features]
    return _Read(rows, np.ones(len(values), np.int64), lambda name: pa.chunked_array([whole[:, layout.key(name)]]))


def _read_json(layout: MessageLayout, values: Sequence[bytes]) -> _Read:
    by_message, features = list(map(records, values)), layout.features
    found = [record for held in by_message for record in held]
    if layout.length and any(type(record) is not list or len(record) != layout.length for record in found):
        raise InputError(f"It is not an array of {layout.length:,} numbers, as the first messages were.")
    if not layout.length and set(map(type, found)) - {dict}:
        raise InputError("It is not a JSON object, as the first messages were.")
    selection = layout.columns.selection
    try:
        # With one key, itemgetter gives no tuple.
        picked = map(itemgetter(*features), found) if len(features) > 1 else ([r[f] for f in features] for r in found)
        numbers = np.frombuffer(b"".join(starmap(struct.Struct(f"{len(features)}d").pack, picked)))
    except struct.error, KeyError:
        numbers = np.array([_numbers_with_gaps(fields_of(record), selection) for record in found])

    def column(name: str) -> pa.ChunkedArray:
        try:
            values = list(map(itemgetter(layout.key(name)), found))
        except KeyError:
            values = [fields_of(record).get(name) for record in found]
            if name not in selection.encoding.columns and None in values:
                raise
        return text_column(values) if name in selection.encoding.columns else pa.chunked_array([pa.array(values)])

    return _Read(numbers.reshape(len(found), len(features)), np.array(list(map(len, by_message))), column)


def _numbers_with_gaps(fields: dict[str, Any], selection: Selection) -> list[float]:
    # Such a message is of another kind, rather than a row without values.
    if fields.keys().isdisjoint(selection.features):
        raise KeyError(selection.features[0])
    numbers = []
    for name in selection.features:
        value = given = fields.get(name)
        if given is None or (isinstance(given, str) and given.strip() in (*MISSING, *selection.encoding.missing)):
            value = np.nan
        elif isinstance(given, str):
            value = number_of(given, ".")
        if not isinstance(value, int | float):
            raise InputError(f"{name!r} is {orjson.dumps(given).decode()}, but a feature must be a number or null.")
        numbers.append(float(value))
    return numbers


def _read_arrow(layout: MessageLayout, values: Sequence[bytes]) -> _Read:
    tables, selection = list(map(arrow_table, values)), layout.columns.selection
    table = pa.concat_tables(tables)
    for name in {*selection.texts, *selection.features} - set(table.column_names):
        raise KeyError(name)
    block = block_of(Raw(table, _row), Selection(selection.features))
    return _Read(block.rows, np.array(list(map(len, tables))), table.column)


_READERS = {"float32": _read_float32, "json": _read_json, "arrow": _read_arrow}
