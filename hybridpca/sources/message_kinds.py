"""What a topic's messages hold, as most of its first ones have it."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import filterfalse
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from hybridpca.core.rows import numbered_names
from hybridpca.errors import SettingError
from hybridpca.sources.choices import Choices
from hybridpca.sources.columns import Columns, choose_columns
from hybridpca.sources.header import SAMPLED_ROWS, Header, fields_of, text_column
from hybridpca.sources.ids import MESSAGE_KEY
from hybridpca.sources.messages import MessageLayout, arrow_table, records
from hybridpca.sources.names import Spellings
from hybridpca.sources.times import settled_format, time_text, unsettled

log = logging.getLogger(__name__)

_ARROW_STARTS = (b"\xff\xff\xff\xff", b"ARROW1")
# Bytes of another kind, read as float32, soon give a value outside this range.
_LIKELY = (1e-20, 1e20)
_LEAST_SHARE = 0.2


class _Kind(NamedTuple):
    format: str
    length: int  # 0 if the values have names


def layout_of(values: Sequence[bytes], label: str, choices: Choices, format: str | None) -> MessageLayout | None:
    """None unless one kind is clear. With `format`, only messages of that format count."""
    found = [pair for value in values if (pair := _kind(value, format))]
    if not found:
        return None
    ((kind, count),) = Counter(kind for kind, _ in found).most_common(1)
    if format is None and kind.format == "float32" and 2 * count <= len(values):
        return None
    alike = [content for other, content in found if other == kind]
    if kind.format == "json":
        header = _json_header(label, [record for held in alike for record in held])
    elif kind.format == "arrow":
        ((schema, _),) = Counter(table.schema for table in alike).most_common(1)
        header = Header.of_table(label, schema, pa.concat_tables(t for t in alike if t.schema == schema)[:SAMPLED_ROWS])
    elif choices.time_column is not None:
        raise SettingError(
            f"{label} holds float32 vectors, which are too coarse for times. Leave out --time-column, so that "
            "each row has the time of its message."
        )
    else:
        header = Header(label, numbered_names(kind.length), named=False)
    if kind == ("json", 0):
        spellings = Spellings(header.names)
        names = spellings.split(choices.ignore)
        for name in filterfalse(spellings.of, names):
            log.warning("The first messages have no field %r, so it is left out anyway.", name)
        choices = choices._replace(ignore=tuple(filter(spellings.of, names)))
    if choices.model_per == MESSAGE_KEY:
        choices = choices._replace(model_per=None)
    return MessageLayout(kind.format, _with_time_format(choose_columns(header, choices), header), kind.length)


def count_rows(values: Sequence[bytes]) -> int:
    """A message of no clear kind counts as one."""
    contents = (pair[1] if (pair := _kind(value, None)) else None for value in values)
    return sum(1 if content is None else len(content) for content in contents)


def _kind(value: bytes, format: str | None) -> tuple[_Kind, Any] | None:
    if format in (None, "arrow") and value.startswith(_ARROW_STARTS):
        with suppress(pa.ArrowException, OSError):
            return _Kind("arrow", 0), arrow_table(value)
    if format in (None, "json"):
        with suppress(ValueError):
            held = records(value)
            if held and held[0] and {type(record) for record in held} in ({list}, {dict}):
                return _Kind("json", len(held[0]) if type(held[0]) is list else 0), held
    if len(value) % 4 == 0 and (format == "float32" or (format is None and _like_floats(value))):
        return _Kind("float32", len(value) // 4), None
    return None


def _like_floats(value: bytes) -> bool:
    sizes = np.abs(np.frombuffer(value, "<f4"))
    # One odd value in a hundred may be real.
    odd = np.count_nonzero(~((sizes == 0) | ((_LIKELY[0] < sizes) & (sizes < _LIKELY[1]))))
    return bool(odd <= len(sizes) // 100) and not (value.isascii() and "".join(value.decode().split()).isprintable())


def _json_header(label: str, found: list[Any]) -> Header:
    """A field counts if a good part of the rows have it, so that a stray message adds none."""
    header = Header.of_records(label, found[:SAMPLED_ROWS])
    counts = Counter(name for record in found[:SAMPLED_ROWS] for name in fields_of(record))
    return replace(
        header, rare=tuple(name for name, count in counts.items() if count < _LEAST_SHARE * max(counts.values()))
    )


def _with_time_format(columns: Columns, header: Header) -> Columns:
    """A topic cannot be read ahead, so its first messages must settle how dates are written."""
    time, clock = columns.selection.time, columns.selection.clock
    if time is None or time not in header.values or columns.selection.time_format is not None:
        return columns
    text = time_text(text_column(header.values[time]), text_column(header.values[clock]) if clock else None).drop_null()
    if (formats := settled_format(text)) is None or formats == {"epoch"}:
        return columns
    if len(formats) != 1:
        raise unsettled(formats, f"In {header.label}, {time!r}", text[-1].as_py())
    return columns.with_time_format(min(formats))
