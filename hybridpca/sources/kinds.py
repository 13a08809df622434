"""What a column holds, judged from its name and its first values."""

import re
from collections.abc import Sequence
from enum import Enum
from typing import Any

import numpy as np
import pyarrow as pa

from hybridpca.sources.cells import MISSING, is_number, number_of
from hybridpca.sources.dates import ORDERS, Written, looks_like_clock, looks_written
from hybridpca.sources.times import SERIAL_DAYS, is_text


class Kind(Enum):
    """Each value completes "it ..." as the reason for leaving a column out."""

    NUMBERS = "holds numbers"
    NUMBERED_IDS = "holds numbers that look like ids"
    COUNTER = "only counts the rows"
    INDEX = "is a row index"
    LABEL = "only labels the rows"
    CATEGORIES = "holds categories"
    FREE_TEXT = "holds text that hardly repeats, such as ids or notes"
    TIMES = "holds times"
    DATES = "holds dates"
    CLOCKS = "holds times of day"
    ELAPSED = "holds times, as numbers"
    QUANTITIES = "holds numbers with units"
    OTHER_MARK = "holds numbers with another decimal mark than the rest"
    EMPTY = "has no values"
    RARE = "is in too few of the first messages"
    OTHER = "holds neither numbers nor text"


_NUMERIC = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_decimal)
_TIME_NAME = re.compile(
    r"(?i)(event|unix|utc|local)?[ _]?(time|ts|timestamp|date|datetime|epoch)([ _]?\(?(utc|[mun]?s)\)?)?"
)
_ID_NAME = re.compile(r"(?i:(.*[^a-z])?(id|key|no|nr|number|code|serial))|.*[a-z](Id|ID|Key|No|Number|Code)")
_QUANTITY = re.compile(r"[-+]?\d[\d.,]* ?[^\d\s][^\s]{0,7}")
# Seconds since 1970, between the years 2001 and 2096.
_EPOCH_SECONDS = (1e9, 4e9)
_FEWEST_TO_COUNT, _FEWEST_TO_REPEAT = 5, 10
_NEARLY_ALL = 0.9
_JUDGED_TIMES = 50


def is_numeric(kind: pa.DataType) -> bool:
    return any(test(kind) for test in _NUMERIC)


def mostly_numbers(numbers: Sequence[object], words: Sequence[object]) -> bool:
    """A sensor may fail for long, but in few ways. Categories such as 1, 2 to 4 and 5 or more are no numbers."""
    share = len(numbers) / max(len(numbers) + len(words), 1)
    return share >= _NEARLY_ALL or len(set(numbers)) >= 2 * len(set(words)) > 0


def needs_values(name: str, kind: pa.DataType) -> bool:
    """Whether a typed column's values matter to its kind."""
    named_as_time = pa.types.is_floating(kind) and _TIME_NAME.fullmatch(name)
    return bool(pa.types.is_integer(kind) or is_text(kind) or named_as_time)


def kind_of_type(kind: pa.DataType) -> Kind:
    temporal = {Kind.TIMES: pa.types.is_timestamp, Kind.DATES: pa.types.is_date, Kind.CLOCKS: pa.types.is_time}
    tests = {Kind.NUMBERS: is_numeric, Kind.EMPTY: pa.types.is_null, **temporal}
    return next((found for found, test in tests.items() if test(kind)), Kind.OTHER)


def kind_of(name: str, values: Sequence[Any], decimal: str = ".", missing: Sequence[str] = ()) -> Kind:
    """`values` are text, numbers, None, or anything else that JSON holds."""
    blank = {None, *MISSING, *missing}
    if 2 * sum(isinstance(value, list | dict) for value in values) > sum(value is not None for value in values):
        return Kind.OTHER
    cells = [value for value in values if not isinstance(value, list | dict) and value not in blank]
    read = [number_of(cell, decimal) if isinstance(cell, str) else float(cell) for cell in cells]
    numbers = [number for number in read if number is not None]
    words = [cell for cell, number in zip(cells, read, strict=True) if number is None]
    if not cells:
        return Kind.EMPTY
    if mostly_numbers(numbers, words):
        return _kind_of_numbers(name, np.array(numbers))
    if kind := _kind_of_times([word.strip() for word in words[-_JUDGED_TIMES:]]):
        return kind
    if sum(map(is_number, words)) >= _NEARLY_ALL * len(words):
        return Kind.OTHER_MARK
    distinct = len(set(cells))
    if 2 * distinct > len(cells) and all(map(_QUANTITY.fullmatch, words)):
        return Kind.QUANTITIES
    return Kind.FREE_TEXT if distinct >= max(_NEARLY_ALL * len(cells), _FEWEST_TO_REPEAT) else Kind.CATEGORIES


def _kind_of_numbers(name: str, numbers: Any) -> Kind:
    with np.errstate(all="ignore"):
        steps, whole = np.diff(numbers), bool((numbers % 1 == 0).all())
    if _TIME_NAME.fullmatch(name):
        ranges = [SERIAL_DAYS, (19e6, 21e6), (19e12, 21e12), *np.outer(1000.0 ** np.arange(4), _EPOCH_SECONDS)]
        if any(low <= numbers.min() and numbers.max() < high for low, high in ranges):
            return Kind.TIMES
        if len(numbers) >= _FEWEST_TO_COUNT and (steps >= 0).all() and steps.any():
            return Kind.ELAPSED
    if whole and len(numbers) >= _FEWEST_TO_COUNT and (steps == 1).mean() >= _NEARLY_ALL:
        return Kind.COUNTER
    rising = len(numbers) >= _FEWEST_TO_REPEAT and (steps > 0).all()
    return Kind.NUMBERED_IDS if whole and (rising or _ID_NAME.fullmatch(name)) else Kind.NUMBERS


def _kind_of_times(words: list[str]) -> Kind | None:
    if 2 * sum(bool(looks_written(word) or re.match(r"\d{8}[T_ ]\d", word)) for word in words) > len(words):
        written = Written(pa.chunked_array([words], pa.string()))
        if max(written.instants(order).valid.mean() for order in ORDERS) >= _NEARLY_ALL:
            return Kind.TIMES if written.has_clock else Kind.DATES
    return Kind.CLOCKS if 2 * sum(bool(looks_like_clock(word)) for word in words) > len(words) else None
