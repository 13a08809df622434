"""A column of timestamps, numbers or text as times. What could be read in two ways is refused."""

import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hybridpca.core.rows import Array
from hybridpca.errors import InputError, SettingError
from hybridpca.sources.dates import ORDERS, Written
from hybridpca.windows.window import TICKS_PER_SECOND

# Names a row by its place in the input.
type Locate = Callable[[int], str]

# Days since 1900 that fall between the years 1954 and 2119.
SERIAL_DAYS = (20_000, 80_000)

_ISO_TYPES = [pa.timestamp(unit, zone) for unit in ("us", "ns") for zone in (None, "UTC")]
_MICROSECONDS = {"s": 10**6, "ms": 1000, "us": 1, "ns": 1}
_FORMATS = (*ORDERS, *_MICROSECONDS, "excel")
# A number below the first is seconds since 1970; then come milliseconds, microseconds and nanoseconds.
_EPOCH_LIMITS = np.array([1e11, 1e14, 1e17, 9e18])
_EXCEL_DAYS_TO_1970 = 25_569
_NUMBER = r"^[-+]?\d+([.,]\d*)?([eE][-+]?\d+)?$"
_COMPACT = r"^(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d(\d{6})?$"
_MOST_SECONDS_AHEAD = 3600


def horizon() -> int:
    """The latest tick that a row can be believed to have."""
    return int((time.time() + _MOST_SECONDS_AHEAD) * TICKS_PER_SECOND)


def check_time_format(format: str | None) -> None:
    if format is not None and format not in _FORMATS and "%" not in format:
        raise SettingError(
            f"The time format is {format!r}, but must be one of {', '.join(_FORMATS)}, or a pattern such as %d%b%Y."
        )


def time_text(column: pa.ChunkedArray, clock: pa.ChunkedArray | None) -> pa.ChunkedArray:
    """A time column with its time of day beside it, if that has a column of its own. Text is trimmed."""
    if clock is not None:
        # A spreadsheet or a data frame gives a date its midnight.
        days = pc.replace_substring_regex(_trimmed(column), r"[T ]00:00:00(\.0+)?$", "")
        return pc.binary_join_element_wise(days, _trimmed(clock), " ")
    return _trimmed(column) if is_text(column.type) else column


def is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind))


def settled_format(column: pa.ChunkedArray) -> set[str] | None:
    """The formats that some of a column's values allow, if they have to be told apart."""
    column = column.drop_null()
    if not len(column):
        return None
    if (numbers := _as_numbers(column)) is not None:
        return {"s", "excel"} if SERIAL_DAYS[0] <= numbers.min() <= numbers.max() < SERIAL_DAYS[1] else {"epoch"}
    return Written(column).orders() if is_text(column.type) and _iso(column) is None else None


def unsettled(formats: set[str], where: str, value: object) -> InputError:
    if "excel" in formats:
        meanings, remedy = "seconds, or a spreadsheet's count of days", "--time-format s or --time-format excel"
    else:
        orders = sorted(formats or {"day-first", "month-first"})
        meanings, remedy = " or ".join(orders), " or ".join(f"--time-format {order}" for order in orders)
    others = "The other values do not tell" if formats else "The other values contradict each other"
    return InputError(f"{where} is {value!r}, which could be {meanings}. {others}. Say which with {remedy}.")


def as_times(column: pa.ChunkedArray, name: str, locate: Locate, format: str | None = None) -> pa.ChunkedArray:
    """Timestamps, which have a zone only if the values have."""
    if column.null_count:
        row = int(np.argmax(column.is_null()))
        raise InputError(f"{locate(row)}: {name!r} is empty, but every row needs a time. Fill it in or drop the row.")
    if pa.types.is_timestamp(column.type):
        return column if column.type.unit == "ns" else column.cast(pa.timestamp("us", column.type.tz))
    if pa.types.is_date(column.type) or not len(column):
        return column.cast(_ISO_TYPES[0])
    if format is not None and "%" in format:
        times, valid = _by_pattern(column.cast(pa.string()), format)
    elif (numbers := _as_numbers(column, compact=format not in _MICROSECONDS)) is not None:
        times, valid = _from_numbers(numbers, format)
    elif not (is_text(column.type) or pa.types.is_integer(column.type)):
        times, valid = column, np.zeros(1, bool)
    elif (times := _iso(column.cast(pa.string()))) is not None:
        return times
    else:
        times, valid = _from_words(column.cast(pa.string()), name, locate, format)
    if not valid.all():
        row, written = int(valid.argmin()), f" as {format}" if format not in (None, "epoch") else ""
        raise InputError(
            f"{locate(row)}: {name!r} is {column[row].as_py()!r}, which cannot be read{written} as a time. Times must "
            "all have a date, and all a zone or none. Correct it, or give a pattern such as --time-format %d%b%Y."
        )
    return times


def _trimmed(column: pa.ChunkedArray) -> pa.ChunkedArray:
    text = pc.utf8_trim_whitespace(column.cast(pa.string()))
    return pc.if_else(pc.equal(text, ""), None, text)


def _iso(text: pa.ChunkedArray) -> pa.ChunkedArray | None:
    for kind in _ISO_TYPES:
        with suppress(pa.ArrowInvalid):
            # A failed cast is slow, so let one value rule a type out.
            text[:1].cast(kind)
            return text.cast(kind)
    return None


def _as_numbers(column: pa.ChunkedArray, compact: bool = True) -> Array | None:
    """None for words and, if `compact`, for dates such as 20260501. Text that is no number is NaN."""
    numeric = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
    if not (numeric or is_text(column.type)):
        return None
    first = column[:1].cast(pa.string())
    if compact and not pa.types.is_floating(column.type) and pc.match_substring_regex(first, _COMPACT)[0].as_py():
        return None
    if numeric:
        return np.asarray(column)
    if not pc.match_substring_regex(first, _NUMBER)[0].as_py():
        return None
    with suppress(pa.ArrowInvalid):
        column[:1].cast(pa.int64())
        return np.asarray(column.cast(pa.int64()))
    plain = pc.if_else(pc.match_substring_regex(column, _NUMBER), column, None)
    return np.asarray(pc.replace_substring(plain, ",", ".").cast(pa.float64()))


def _from_numbers(numbers: Array, format: str | None) -> tuple[pa.ChunkedArray, Array]:
    sizes = np.abs(numbers.astype(float))
    if format == "excel":
        # A day's fraction is stored to about a microsecond, and was meant to the millisecond.
        valid = sizes < 3e6
        ticks = np.round((np.where(valid, numbers, 0) - _EXCEL_DAYS_TO_1970) * 86_400_000.0) * 1000
    else:
        units = list(_MICROSECONDS)
        unit = np.array(units.index(format)) if format in units else np.searchsorted(_EPOCH_LIMITS[:3], sizes, "right")
        valid = sizes < _EPOCH_LIMITS[unit]
        whole = np.where(valid, numbers, 0).astype(np.float64 if numbers.dtype.kind == "f" else np.int64)
        ticks = np.round(np.where(unit == 3, whole // 1000, whole * np.array(list(_MICROSECONDS.values()))[unit]))
    return _stamps(ticks.astype(np.int64), zoned=format != "excel"), valid


def _from_words(text: pa.ChunkedArray, name: str, locate: Locate, format: str | None) -> tuple[pa.ChunkedArray, Array]:
    written = Written(text)
    orders = {format} if format in ORDERS else written.orders()
    if orders is not None and len(orders) != 1:
        raise unsettled(orders, f"{locate(row := written.first_open())}: {name!r}", text[row].as_py())
    microseconds, valid, zoned = written.instants(min(orders or ORDERS))
    return _stamps(microseconds, bool(zoned[0])), valid & (zoned == zoned[0])


def _by_pattern(text: pa.ChunkedArray, pattern: str) -> tuple[pa.ChunkedArray, Array]:
    import pandas

    # Arrow's strptime has no fractions of a second, and would take 30 February.
    times = pandas.to_datetime(text.to_pandas(), format=pattern, errors="coerce", utc=True)
    return _stamps(times.to_numpy("datetime64[us]").view(np.int64), "%z" in pattern.lower()), times.notna().to_numpy()


def _stamps(microseconds: Array, zoned: bool) -> pa.ChunkedArray:
    return pa.chunked_array([microseconds]).cast(pa.timestamp("us", "UTC" if zoned else None))
