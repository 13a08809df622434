"""What every file format provides: named columns, cut into splits that can be read anywhere."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from hybridpca.core.rows import Array, Names, first_gap
from hybridpca.errors import InputError
from hybridpca.store.folder import shown

# The decoded size that a split aims for.
SPLIT_BYTES = 64 << 20

_TIME_TYPES = [pa.timestamp(unit, zone) for unit in ("us", "ns") for zone in (None, "UTC")]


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

    @property
    def label(self) -> str:
        return shown(self.url)

    def read(self, start: int, stop: int) -> bytes:
        stop = min(stop, self.size)
        return bytes(self.fs.cat_file(self.path, start=start, end=stop)) if start < stop else b""


@dataclass(frozen=True)
class Selection:
    """The columns to read."""

    features: Names
    time: str | None = None
    id: str | None = None

    @property
    def labels(self) -> list[str]:
        return list(dict.fromkeys(name for name in (self.time, self.id) if name is not None))


class Block(NamedTuple):
    rows: Array  # (rows, features), all finite
    labels: pa.Table  # the time and id columns, if any


class Split(NamedTuple):
    read: Callable[[], Block]
    file_bytes: int  # how much of the input it stands for
    # Most splits only describe their rows. Those of input that must be read from its start hold the data.
    holds_data: bool = False


class TableFile(Protocol):
    file: File
    names: Names
    least_rows: int  # how many rows it has, as far as that is known without reading them
    has_rows: bool
    notes: list[str]  # what the user should know of how it is read
    named: bool  # False if the names are made up, as x0, x1, ...
    not_numeric: dict[str, str]  # for each such column, what it holds
    number_like: set[str]  # those of them that look like numbers in another spelling

    def splits(self, selection: Selection) -> Iterator[Split]: ...


def block_from_table(table: pa.Table, selection: Selection, locate: Callable[[int], str]) -> Block:
    """`locate` names a row of `table` by its place in the file."""
    labels = table.select(selection.labels)
    # Each block would have a dictionary of its own.
    labels = labels.cast(
        pa.schema((f.name, f.type.value_type if pa.types.is_dictionary(f.type) else f.type) for f in labels.schema)
    )
    if selection.time is not None:
        times = as_times(table[selection.time], selection.time, locate)
        labels = labels.set_column(0, selection.time, times)
    features = table.select(list(selection.features))
    if not features.num_columns or not features.num_rows:
        return Block(np.empty((table.num_rows, features.num_columns)), labels)
    single = all(kind in (pa.float32(), pa.float16()) for kind in features.schema.types)
    kind = pa.float32() if single else pa.float64()
    if any(other != kind for other in features.schema.types):
        features = features.cast(pa.schema((name, kind) for name in selection.features), safe=False)
    batch = features.combine_chunks().to_batches()[0]
    rows = batch.to_tensor(null_to_nan=True, row_major=False).to_numpy()
    return checked_block(rows, labels, selection, locate)


def checked_block(rows: Array, labels: pa.Table, selection: Selection, locate: Callable[[int], str]) -> Block:
    if gap := first_gap(rows):
        value = "empty or NaN" if np.isnan(rows[gap]) else str(rows[gap])
        raise InputError(
            f"{locate(gap[0])}: {selection.features[gap[1]]!r} is {value}, but a feature needs a finite number "
            "in every row. Fill it in, drop the row, or leave the column out with --ignore."
        )
    return Block(rows, labels)


def as_times(column: pa.ChunkedArray, name: str, locate: Callable[[int], str]) -> pa.ChunkedArray:
    rule = "but times must be timestamps or ISO 8601 text, such as 2026-05-01 10:00:00, all with a zone or all without"
    if column.null_count:
        row = int(np.argmax(column.is_null()))
        raise InputError(f"{locate(row)}: {name!r} is empty, but every row needs a time. Fill it in or drop the row.")
    if pa.types.is_timestamp(column.type):
        return column if column.type.unit == "ns" else column.cast(pa.timestamp("us", column.type.tz))
    if pa.types.is_date(column.type):
        return column.cast(_TIME_TYPES[0])
    is_text = len(column) == 0 or isinstance(column[0].as_py(), str)
    if is_text and (times := _parsed(column.cast(pa.string()))) is not None:
        return times
    low, high = 0, len(column) if is_text else 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if _parsed(column[:middle].cast(pa.string())) is None else (middle, high)
    raise InputError(f"{locate(low)}: {name!r} is {column[low].as_py()!r}, {rule}. Convert that column.")


def _parsed(text: pa.ChunkedArray) -> pa.ChunkedArray | None:
    for kind in _TIME_TYPES:
        try:
            # A failed cast is slow, so let one value rule a type out.
            text[:1].cast(kind)
            return text.cast(kind)
        except pa.ArrowInvalid:
            continue
    return None
