"""NumPy .npy files: one two-dimensional array, read by byte ranges."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from hybridpca.core.rows import Array, numbered_names, slabs
from hybridpca.errors import InputError
from hybridpca.sources.header import Header, require_few_columns
from hybridpca.sources.splits import SPLIT_BYTES, File, Raw, RawSplit, Selection, numbered_rows


class NpyFile:
    def __init__(self, file: File) -> None:
        self.file = file
        header = np.lib.format
        with file.fs.open(file.path, "rb") as stream:
            read = header.read_array_header_1_0 if header.read_magic(stream) == (1, 0) else header.read_array_header_2_0
            shape, by_column, dtype = read(stream)
            offset = stream.tell()
        if len(shape) != 2 or dtype.kind not in "fiub":
            raise InputError(
                f"{file.label} holds a {shape} array of {dtype}, but must hold real numbers as (rows, features). "
                "Reshape or convert it, and save it again."
            )
        if file.size != (size := offset + shape[0] * shape[1] * dtype.itemsize):
            raise InputError(
                f"{file.label} has {file.size:,} bytes, but its {shape} array takes {size:,}. "
                "It is cut short, or holds several arrays. Save one array to it again."
            )
        self._array = _StoredArray(file, offset, shape[0], shape[1], dtype, by_column)
        self.least_rows = shape[0]
        self.notes: list[str] = []
        require_few_columns(shape[1], file.label)
        self.header = Header(file.label, numbered_names(shape[1]), named=False)

    def splits(self, selection: Selection) -> Iterator[RawSplit]:
        if selection.time is not None and self._array.dtype.itemsize < 8:
            raise InputError(
                f"{self.file.label} holds {self._array.dtype}, which is too coarse for times. "
                "Leave out --time-column, and count windows in rows."
            )
        array = self._array
        row_bytes = array.width * array.dtype.itemsize
        for span in slabs(array.height, max(1, SPLIT_BYTES // (array.width * max(4, array.dtype.itemsize)))):
            yield RawSplit(partial(_read, array, span, selection), (span.stop - span.start) * row_bytes)


@dataclass(frozen=True)
class _StoredArray:
    file: File
    offset: int
    height: int
    width: int
    dtype: np.dtype[np.generic]
    by_column: bool

    def rows(self, span: slice) -> Array:
        count = span.stop - span.start
        if self.by_column:
            starts = [column * self.height + span.start for column in range(self.width)]
            return np.stack(self._values(starts, count)).T
        return self._values([span.start * self.width], count * self.width)[0].reshape(count, self.width)

    def _values(self, starts: list[int], count: int) -> list[Array]:
        firsts = [self.offset + start * self.dtype.itemsize for start in starts]
        ends = [first + count * self.dtype.itemsize for first in firsts]
        pieces = self.file.fs.cat_ranges([self.file.path] * len(firsts), firsts, ends, on_error="raise")
        return [np.frombuffer(piece, self.dtype) for piece in pieces]


def _read(array: _StoredArray, span: slice, selection: Selection) -> Raw:
    rows = array.rows(span)
    names = {name: index for index, name in enumerate(numbered_names(array.width))}
    labels = pa.table({name: rows[:, names[name]].astype(rows.dtype.newbyteorder("=")) for name in selection.texts})
    if selection.features != tuple(names):
        rows = rows[:, [names[name] for name in selection.features]]
    return numbered_rows(array.file.label, labels, span.start, rows)
