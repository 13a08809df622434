"""What every file format provides: named columns, cut into splits that can be read anywhere."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from hybridpca.core.encoding import Encoding
from hybridpca.core.rows import Array, Names
from hybridpca.redaction import shown
from hybridpca.sources.header import Header
from hybridpca.sources.times import Locate

# The decoded size that a split aims for.
SPLIT_BYTES = 64 << 20

_MOST_NOTES = 5


@dataclass(frozen=True)
class File:
    fs: Any
    path: str
    size: int
    # The address as the user gave it, and a token that changes with the contents.
    url: str
    stamp: str
    # A token that also stays the same for as long as the contents do.
    version: str
    # Set for a temporary copy, which only the driver can open.
    private: object = None

    @property
    def label(self) -> str:
        return shown(self.url)

    @property
    def identity(self) -> tuple[str, str]:
        """The same for as long as its place and its contents are."""
        return self.url if self.private else shown(self.path), self.version

    def read(self, start: int, stop: int) -> bytes:
        stop = min(stop, self.size)
        return bytes(self.fs.cat_file(self.path, start=start, end=stop)) if start < stop else b""


@dataclass(frozen=True)
class Selection:
    """The columns to read, and how."""

    features: Names  # those that hold numbers
    time: str | None = None
    id: str | None = None
    # The time of day, if it has a column of its own.
    clock: str | None = None
    time_format: str | None = None
    encoding: Encoding = field(default_factory=Encoding)
    # The column whose values each have their own model.
    key: str | None = None

    @property
    def ids(self) -> list[str]:
        return list(dict.fromkeys(name for name in (self.id, self.key) if name is not None))

    @property
    def labels(self) -> list[str]:
        """Those that go to the output."""
        return list(dict.fromkeys(name for name in (self.time, *self.ids) if name is not None))

    @property
    def texts(self) -> list[str]:
        return list(dict.fromkeys([*self.labels, *filter(None, [self.clock]), *self.encoding.columns]))

    @property
    def width(self) -> int:
        return len(self.features) + self.encoding.width

    @property
    def only_times(self) -> Selection:
        return replace(self, features=(), id=None, key=None, encoding=Encoding())

    def renamed(self, new: Callable[[str], str]) -> Selection:
        time, id_, clock, key = (name and new(name) for name in (self.time, self.id, self.clock, self.key))
        categories = tuple(category._replace(column=new(category.column)) for category in self.encoding.categories)
        encoding = replace(self.encoding, categories=categories)
        return Selection(tuple(map(new, self.features)), time, id_, clock, self.time_format, encoding, key)


class Flaws(NamedTuple):
    """What was wrong with some rows, but did not stop them from being read."""

    missing: int = 0  # values
    empty_rows: int = 0
    strays: int = 0  # words among numbers, which count as missing
    notes: tuple[str, ...] = ()

    def plus(self, other: Flaws) -> Flaws:
        missing, empty_rows, strays = (mine + theirs for mine, theirs in zip(self[:3], other[:3], strict=True))
        return Flaws(missing, empty_rows, strays, (*self.notes, *other.notes)[:_MOST_NOTES])


class Raw(NamedTuple):
    """Columns as a format has them."""

    table: pa.Table
    locate: Locate
    decimal: str = "."
    notes: tuple[str, ...] = ()
    # The features, if the format has them as one array.
    numbers: Array | None = None


class Block(NamedTuple):
    rows: Array  # (rows, features), with NaN or infinity for missing values
    labels: pa.Table  # the time and id columns, if any
    flaws: Flaws = Flaws()


class RawSplit(NamedTuple):
    read: Callable[[], Raw]
    file_bytes: int  # how much of the input it stands for
    # Most splits only describe their rows. Those of input that must be read from its start hold the data.
    holds_data: bool = False


class Split(NamedTuple):
    read: Callable[[], Block]
    file_bytes: int
    holds_data: bool = False
    origin: tuple[str, str] | None = None  # its file's identity


class TableFile(Protocol):
    file: File
    header: Header
    least_rows: int  # how many rows it has, as far as that is known without reading them
    notes: list[str]  # what the user should know of how it is read

    def splits(self, selection: Selection) -> Iterator[RawSplit]: ...


def numbered_rows(label: str, table: pa.Table, first_row: int, numbers: Array | None = None) -> Raw:
    return Raw(table, lambda row: f"{label}, row {first_row + row}", numbers=numbers)
