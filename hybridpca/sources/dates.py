"""Dates and times of day that are written out, in the forms that exports use."""

import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hybridpca.core.rows import Array

ORDERS = {"day-first": "cba", "month-first": "cab", "year-first": "abc"}

_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_MONTH = f"(?:{'|'.join(_MONTHS)})[a-z]*"
_DATE = (
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    rf"(?P<a>\d{{4}}|\d\d?|{_MONTH})[-/. ]+(?P<b>\d\d?|{_MONTH})[-/., ]+(?P<c>\d{{4}}|\d\d?)\.?"
)
_CLOCK = (
    r"(?P<hour>\d\d?)[:.](?P<minute>\d\d)(?:[:.](?P<second>\d\d)(?:[.,:](?P<fraction>\d{1,9}))?)? ?(?P<half>[ap]m)?"
    r" ?(?P<zone>z|utc|gmt)? ?(?:(?P<sign>[-+])(?P<ahead>\d\d?):?(?P<minutes_ahead>\d\d)?)?"
)
_WRITTEN = rf"^{_DATE}(?:[t ,_]+{_CLOCK})?$"
_COMPACT = [
    (r"^((?:19|20)\d\d)(\d\d)(\d\d)[t_ ]?(\d\d)(\d\d)(\d\d)", r"\1-\2-\3 \4:\5:\6"),
    (r"^((?:19|20)\d\d)(\d\d)(\d\d)( |$)", r"\1-\2-\3\4"),
]
# As POSIX reads a year of two digits.
_FIRST_YEAR = 69

looks_written = re.compile(_WRITTEN, re.ASCII | re.IGNORECASE).match
looks_like_clock = re.compile(_CLOCK, re.ASCII | re.IGNORECASE).fullmatch


class Instants(NamedTuple):
    microseconds: Array
    valid: Array
    zoned: Array


class Written:
    """A column of text, taken apart into the fields of dates and times."""

    def __init__(self, text: pa.ChunkedArray) -> None:
        text = pc.utf8_lower(text)
        if pc.any(pc.match_substring_regex(text, r"^\d{8}")).as_py():
            for pattern, spread in _COMPACT:
                text = pc.replace_substring_regex(text, pattern, spread)
        fields = pc.extract_regex(text, _WRITTEN).combine_chunks()
        self._matched = fields.is_valid().to_numpy(zero_copy_only=False)
        self._text = {field.name: v.fill_null("") for field, v in zip(fields.type, fields.flatten(), strict=True)}
        self._lengths = {name: pc.binary_length(values).to_numpy() for name, values in self._text.items()}
        self._named = {name: pc.utf8_is_alpha(self._text[name]).to_numpy(zero_copy_only=False) for name in "ab"}
        self._date = {name: self._month_or_number(name) for name in "abc"}
        self._year_first = (self._lengths["a"] == 4) & ~self._named["a"]
        # Those whose meaning depends on the order.
        self._open = self._matched & ~(self._year_first | self._named["a"] | self._named["b"])

    @property
    def has_clock(self) -> bool:
        return bool(self._lengths["hour"].any())

    def orders(self) -> set[str] | None:
        """Those in which all the dates are real ones. None if the order makes no difference."""
        valid = {order: self.instants(order).valid for order in ORDERS}
        dates, telling = self._date, self._open & np.logical_or.reduce(list(valid.values()))
        # Years change more slowly than days, so 24/01/31 is year-first only if its last field moves the most.
        if len(np.unique(dates["c"][telling])) <= len(np.unique(dates["a"][telling])):
            del valid["year-first"]
        if "year-first" not in valid or (self._lengths["c"][telling] == 4).all():
            telling &= dates["a"] != dates["b"]
        return {order for order, real in valid.items() if real[telling].all()} if telling.any() else None

    def first_open(self) -> int:
        return int((self._open & (self._date["a"] != self._date["b"])).argmax())

    def instants(self, order: str) -> Instants:
        fixed = [self._year_first, self._named["a"], self._named["b"]]
        orders = [ORDERS[name] for name in ("year-first", "month-first", "day-first")]

        def field(values: dict[str, Array], at: int) -> Array:
            return np.select(fixed, [values[places[at]] for places in orders], values[ORDERS[order][at]])

        (year, month, day), digits = (field(self._date, at) for at in range(3)), field(self._lengths, 0)
        year = year + (digits == 2) * np.where(year < _FIRST_YEAR, 2000, 1900)
        first = (12 * (year - 1970) + month - 1).astype("datetime64[M]")
        dates = first.astype("datetime64[D]") + (day - 1)
        valid = self._matched & (digits > 1) & (month >= 1) & (month <= 12) & (dates.astype(first.dtype) == first)
        clock, valid_clock = self._clock()
        zoned = self._lengths["zone"] + self._lengths["sign"] > 0
        return Instants(dates.astype("datetime64[us]").view(np.int64) + clock, valid & valid_clock, zoned)

    def _clock(self) -> tuple[Array, Array]:
        hour, minute, second = (self._number(self._text[name]) for name in ("hour", "minute", "second"))
        halved = self._lengths["half"] > 0
        # Loggers end a day with 24:00, and a leap second is the 60th.
        valid = (minute < 60) & (second <= 60) & np.where(halved, hour <= 12, 3600 * hour + 60 * minute <= 86_400)
        hour = np.where(halved, hour % 12 + 12 * self._is("half", "pm"), hour)
        ahead = 60 * self._number(self._text["ahead"]) + self._number(self._text["minutes_ahead"])
        minutes = 60 * hour + minute - np.where(self._is("sign", "-"), -ahead, ahead)
        fraction = self._number(pc.utf8_slice_codeunits(pc.utf8_rpad(self._text["fraction"], 6, "0"), 0, 6))
        return 1_000_000 * (60 * minutes + second) + fraction, valid

    def _is(self, name: str, value: str) -> Array:
        return np.asarray(pc.equal(self._text[name], value))

    def _month_or_number(self, name: str) -> Array:
        text = self._text[name]
        if name not in self._named or not self._named[name].any():
            return self._number(text)
        months = pc.index_in(pc.utf8_slice_codeunits(text, 0, 3), pa.array(_MONTHS)).fill_null(-1).to_numpy() + 1
        return np.asarray(months + self._number(pc.if_else(self._named[name], "", text)))

    @staticmethod
    def _number(digits: pa.Array) -> Array:
        return np.asarray(pc.utf8_lpad(digits, 1, "0").cast(pa.int64()))
