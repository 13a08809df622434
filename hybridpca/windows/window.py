"""Window sizes and boundaries, in integer ticks: microseconds since the epoch, or row numbers."""

import math
import re
from datetime import timedelta
from fractions import Fraction

import numpy as np

from hybridpca.core.rows import Array
from hybridpca.errors import SettingError

type Span = str | timedelta | np.timedelta64

TICKS_PER_SECOND = 1_000_000
MOST_PANES = 10_000
_MOST_TICKS = 1 << 60
_UNITS = {
    name: ticks
    for names, ticks in {
        "us": 1,
        "ms": 1000,
        "s sec second seconds": TICKS_PER_SECOND,
        "m min minute minutes": 60 * TICKS_PER_SECOND,
        "h hour hours": 3600 * TICKS_PER_SECOND,
        "d D day days": 86_400 * TICKS_PER_SECOND,
        "w W week weeks": 7 * 86_400 * TICKS_PER_SECOND,
    }.items()
    for name in names.split()
}
_PLAIN_UNITS = ("us", "ms", "s", "min", "h", "d")
_TERM = r"\s*(\d+(?:\.\d+)?)\s*([A-Za-z]+)\s*"


def to_ticks(times: Array) -> Array:
    return times.astype("datetime64[us]").view(np.int64)


class Window:
    """Half-open windows, aligned to the epoch or to the first row.

    Args:
        size: a duration such as "5min" or "1h30min", or a count such as "500rows".
        slide: how far each window starts after the one before. By default windows tumble.
        out_of_order: how far a live row may lag the newest of its partition without being late.
        idle_after: how long a partition may be silent before windows stop waiting for it.
    """

    def __init__(
        self, size: Span, slide: Span | None = None, out_of_order: Span = "10s", idle_after: Span = "60s"
    ) -> None:
        self._text = f"Window({size!r}, {slide!r}, out_of_order={out_of_order!r}, idle_after={idle_after!r})"
        slide = size if slide is None else slide
        self.size, self.by_count = _parse("The window size", size)
        self.slide, slide_by_count = _parse("The slide", slide)
        if slide_by_count != self.by_count:
            raise SettingError(f"The window is {size!r} and the slide {slide!r}. Give both in rows or both in time.")
        if not 0 < self.slide <= self.size:
            raise SettingError(
                f"The window is {size!r} and the slide {slide!r}, but the slide must be above zero and "
                "no longer than the window, or some rows would be in no window."
            )
        self.pane = math.gcd(self.size, self.slide)
        if self.size // self.pane > MOST_PANES:
            raise SettingError(
                f"A window of {size!r} sliding by {slide!r} needs {self.size // self.pane:,} panes, and the "
                f"limit is {MOST_PANES:,}. Choose a longer slide that divides the window."
            )
        self.out_of_order = _parse_time("out_of_order", out_of_order)
        self.idle_seconds = seconds_of("idle_after", idle_after)

    def __repr__(self) -> str:
        return self._text

    def first_end_after(self, tick: int) -> int:
        """The end of the earliest window that holds `tick`."""
        return ((tick - self.size) // self.slide + 1) * self.slide + self.size

    def ticks(self, name: str, span: Span) -> int:
        """Another span, which must be in this window's units."""
        ticks, by_count = _parse(name, span)
        if by_count != self.by_count or not ticks:
            example = "1500rows" if self.by_count else "15min"
            raise SettingError(
                f"{name} is {span!r}, but must be above zero and in the window's units, such as {example!r}."
            )
        return ticks

    def span(self, ticks: int) -> str:
        """A number of ticks as a user would write it."""
        unit = max((name for name in _PLAIN_UNITS if ticks % _UNITS[name] == 0), key=_UNITS.__getitem__)
        return f"{ticks}rows" if self.by_count else f"{ticks // _UNITS[unit]}{unit}"

    def bound(self, tick: int) -> np.datetime64 | int:
        """A tick as models report it."""
        return max(tick, 0) if self.by_count else np.datetime64(tick, "us")


def seconds_of(name: str, span: Span) -> float:
    return _parse_time(name, span) / TICKS_PER_SECOND


def _parse(name: str, span: Span) -> tuple[int, bool]:
    """Ticks, and whether they count rows."""
    ticks: Fraction | int | None = None
    by_count = False
    if isinstance(span, timedelta | np.timedelta64):
        ticks = int(np.timedelta64(span).astype("timedelta64[us]").astype(np.int64))
    elif isinstance(span, str) and (count := re.fullmatch(r"\s*(\d+(?:_\d+)*)\s*rows?\s*", span)):
        ticks, by_count = int(count[1]), True
    elif isinstance(span, str) and re.fullmatch(f"(?:{_TERM})+", span):
        terms = re.findall(_TERM, span)
        if all(unit in _UNITS for _, unit in terms):
            ticks = sum(Fraction(number) * _UNITS[unit] for number, unit in terms)
    if ticks is None or ticks != int(ticks) or not 0 <= ticks < _MOST_TICKS:
        raise SettingError(
            f"{name} is {span!r}, but must be a duration such as '30s', '5min', '1h' or '7d' "
            "(in whole microseconds), or a count such as '500rows'."
        )
    return int(ticks), by_count


def _parse_time(name: str, span: Span) -> int:
    ticks, by_count = _parse(name, span)
    if by_count:
        raise SettingError(f"{name} is {span!r}, but must be a duration such as '10s'.")
    return ticks
