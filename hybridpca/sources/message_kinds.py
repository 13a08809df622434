"""What a topic's messages hold, as most of its first ones have it."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from hybridpca.core.rows import numbered_names
from hybridpca.errors import SettingError
from hybridpca.sources.columns import Choices, Header, choose_columns
from hybridpca.sources.messages import MessageLayout, arrow_table, records
from hybridpca.sources.parquet import columns_without_numbers

_ARROW_STARTS = (b"\xff\xff\xff\xff", b"ARROW1")
# Bytes of another kind, read as float32, soon give a value outside this range.
_LIKELY = (1e-20, 1e20)
_JSON_NAMES = {str: "text", list: "arrays", dict: "objects", type(None): "null"}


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
        header = _json_header(label, [record for held in alike for record in held], kind.length)
    elif kind.format == "arrow":
        ((schema, _),) = Counter(table.schema for table in alike).most_common(1)
        header = Header(label, tuple(schema.names), True, columns_without_numbers(schema))
    elif choices.time is not None:
        raise SettingError(
            f"{label} holds float32 vectors, which are too coarse for times. Leave out --time-column, so that "
            "each row has the time of its message."
        )
    else:
        header = Header(label, numbered_names(kind.length), False, {})
    return MessageLayout(kind.format, choose_columns(header, choices), kind.length)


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


def _json_header(label: str, found: list[Any], length: int) -> Header:
    """A field counts if most rows have it, and is a feature if most of those hold a number."""
    rows = [dict(zip(numbered_names(length), record, strict=False)) for record in found] if length else found
    held: dict[str, Counter[type]] = {}
    for row in rows:
        for name, value in row.items():
            held.setdefault(name, Counter())[type(value)] += 1
    others = {}
    for name, kinds in held.items():
        if 2 * sum(kinds[kind] for kind in (int, float, bool)) <= len(rows):
            usual = _JSON_NAMES.get(kinds.most_common(1)[0][0])
            others[name] = usual or "a number in too few of the first messages"
    return Header(label, tuple(held), not length, others)
