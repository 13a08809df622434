"""How raw records become features: numbers first, then a block of flags for each column of categories."""

import re
import unicodedata
import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hybridpca.core.rows import Array, Names, as_rows, listed, working_dtype
from hybridpca.errors import InputError

# What programs write for no value. Many readers do not keep them apart.
BLANKS = ("", "NaN", "nan", "NAN", "NA", "N/A", "n/a", "#N/A", "<NA>", "null", "NULL", "None", "NaT")
MOST_LEVELS = 64
# For all the values of a column with too many, and for those that a sample may have missed.
_HASHED_BUCKETS, _SPARE_BUCKETS = 64, 8
_WHOLE = re.compile(r"(-?\d+)\.0*")


def label_of(value: object) -> str:
    """Empty for no value."""
    return "" if (text := text_of(value)) in BLANKS else text


def text_of(value: object) -> str:
    """The same for a value however a file or a library has typed it."""
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    text = unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ").rstrip("\0").strip()
    if whole := _WHOLE.fullmatch(text):
        return whole[1]
    return text.lower() if text.lower() in ("true", "false") else text


class Category(NamedTuple):
    """One flag for each level, and some buckets into which all other values are hashed."""

    column: str
    levels: Names
    buckets: int

    @classmethod
    def of(cls, column: str, labels: Collection[str], complete: bool) -> Category:
        """`complete` if `labels` are all that the input has."""
        if len(labels) > MOST_LEVELS:
            return cls.hashed(column)
        return cls(column, tuple(sorted(set(labels) - {""})), 1 if complete else _SPARE_BUCKETS)

    @classmethod
    def hashed(cls, column: str) -> Category:
        return cls(column, (), _HASHED_BUCKETS)

    @property
    def width(self) -> int:
        return len(self.levels) + self.buckets

    @property
    def names(self) -> list[str]:
        known = [f"{self.column}={level}" for level in self.levels]
        return known + [f"{self.column}#{bucket}" for bucket in range(self.buckets)]

    def places(self, values: Iterable[object]) -> Array:
        """The flag that each value sets, or -1 if it is missing."""
        known = {level: place for place, level in enumerate(self.levels)} | {"": -1}
        # By their text, since NaN is unequal to itself and True equals 1.
        texts = [value if isinstance(value, str | bytes) else str(value) for value in values]
        found = {}
        for text in set(texts):
            label = label_of(text)
            found[text] = known.get(label, len(self.levels) + zlib.crc32(label.encode(errors="replace")) % self.buckets)
        return np.fromiter(map(found.__getitem__, texts), np.intp, len(texts))


@dataclass(frozen=True)
class Encoding:
    categories: tuple[Category, ...] = ()
    # Numbers and words that stand for a missing value.
    missing: Names = ()

    @cached_property
    def width(self) -> int:
        """Of the flags."""
        return sum(category.width for category in self.categories)

    @property
    def columns(self) -> Names:
        return tuple(category.column for category in self.categories)

    @cached_property
    def sentinels(self) -> list[float]:
        found = []
        for text in self.missing:
            with suppress(ValueError):
                found.append(float(text))
        return found

    def saved(self) -> dict[str, Any]:
        return {"categories": [category._asdict() for category in self.categories], "missing": self.missing}

    @classmethod
    def restored(cls, saved: Mapping[str, Any] | None) -> Encoding:
        if saved is None:
            return cls()
        found = (Category(one["column"], tuple(one["levels"]), one["buckets"]) for one in saved["categories"])
        return cls(tuple(found), tuple(saved["missing"]))

    def flags(self, width: int, lags: int) -> tuple[Array, Array]:
        """Which of `width` features are flags, and which of those are for values beyond a category's levels."""
        spare = [at >= len(one.levels) > 0 for one in self.categories for at in range(one.width)]
        numbers = np.zeros(width // (lags + 1) - self.width, bool)
        flags, spares = (np.append(numbers, np.array(part, bool)) for part in ([True] * self.width, spare))
        return np.tile(flags, lags + 1), np.tile(spares, lags + 1)

    def feature_names(self, numbers: Names) -> Names:
        return (*numbers, *(name for category in self.categories for name in category.names))

    def numbers(self, feature_names: Names) -> Names:
        return feature_names[: len(feature_names) - self.width]

    def by_column(self, values: Array) -> Array:
        """(rows, features) to (rows, columns), with each category's flags added up."""
        if not self.categories:
            return values
        widths = [1] * (values.shape[1] - self.width) + [category.width for category in self.categories]
        return np.add.reduceat(values, np.cumsum([0, *widths[:-1]]), axis=1)

    def without_sentinels(self, numbers: Array) -> Array:
        if not self.sentinels:
            return numbers
        numbers = numbers.astype(working_dtype(numbers.dtype), copy=False)
        marked = np.logical_or.reduce([numbers == numbers.dtype.type(value) for value in self.sentinels])
        return np.where(marked, np.nan, numbers) if marked.any() else numbers

    def rows(self, numbers: Array, places: Sequence[Array]) -> Array:
        """`places` has, for each category, the flag that each row sets."""
        numbers = self.without_sentinels(numbers)
        if not self.categories:
            return numbers
        (count, start), order = numbers.shape, np.arange(len(numbers))
        rows = np.zeros((count, start + self.width), working_dtype(numbers.dtype), order="F")
        rows[:, :start] = numbers
        for category, chosen in zip(self.categories, places, strict=True):
            flags = rows[:, start : start + category.width]
            flags[order, chosen], flags[chosen < 0] = 1, np.nan
            start += category.width
        return rows

    def of_records(self, records: Any, feature_names: Names) -> Array:
        """From a data frame or a dictionary of columns."""
        numbers = self.numbers(feature_names)
        if absent := [name for name in (*numbers, *self.columns) if name not in records]:
            raise InputError(f"The input lacks the feature {listed(absent)}. Add or rename that column.")
        places = [category.places(records[category.column]) for category in self.categories]
        if not numbers:
            return self.rows(np.empty((len(places[0]), 0)), places)
        with suppress(ValueError):
            table = records[list(numbers)] if hasattr(records, "iloc") else np.array([records[n] for n in numbers]).T
            return self.rows(as_rows(table), places)
        return self.rows(np.array([[self._number(name, v) for v in records[name]] for name in numbers]).T, places)

    def _number(self, column: str, value: Any) -> float:
        if label_of(value) in ("", *self.missing):
            return np.nan
        try:
            return float(value)
        except TypeError, ValueError:
            raise InputError(f"{column!r} is {value!r}, but must be a number, or None if it is missing.") from None
