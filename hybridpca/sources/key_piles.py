"""Gathers each key's rows, however many there are, through a temporary file."""

import os
import tempfile
from collections.abc import Iterator
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hybridpca.core.rows import Array, slabs, working_dtype
from hybridpca.sources.blocks import gaps_in
from hybridpca.sources.splits import SPLIT_BYTES, Block, Split

# Columns beside the labels: a row's number in the input, and that of its key.
ROW, CODE = "_hybridpca_input_row", "_hybridpca_key"

_CACHED_VALUES = 1 << 17


class _Run(NamedTuple):
    """One block, in the order of its keys."""

    offset: int
    dtype: np.dtype[np.generic]
    labels: slice
    schema: pa.Schema


def in_order(rows: Array, order: Array) -> Array:
    """A slab at a time, since the rows may be stored by column."""
    ordered, places = np.empty(rows.shape, working_dtype(rows.dtype)), np.empty_like(order)
    places[order] = np.arange(len(order))
    for slab in slabs(len(rows), max(1, _CACHED_VALUES // rows.shape[1])):
        ordered[places[slab]] = np.ascontiguousarray(rows[slab])
    return ordered


def split_of(rows: Array, labels: pa.Table) -> Split:
    return Split(partial(Block, rows, labels, gaps_in(rows)), rows.nbytes, holds_data=True)


class KeyPiles:
    def __init__(self, width: int) -> None:
        self.counts: Array = np.zeros(0, np.int64)
        self._width = width
        self._folder = tempfile.TemporaryDirectory(prefix="hybridpca-")
        self._rows = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  # `close` closes it
        self._labels = pa.OSFile(f"{self._folder.name}/labels", "wb")
        self._runs: list[_Run] = []

    def close(self) -> None:
        self._rows.close()
        self._labels.close()
        self._folder.cleanup()

    def add(self, rows: Array, labels: pa.Table) -> None:
        """Both sorted by the labels' `CODE`."""
        start, batch = self._labels.tell(), labels.combine_chunks().to_batches()[0]
        self._labels.write(batch.serialize())
        self._runs.append(_Run(self._rows.tell(), rows.dtype, slice(start, self._labels.tell()), batch.schema))
        rows.tofile(self._rows)
        counts = np.bincount(batch[CODE].to_numpy(), minlength=len(self.counts))
        counts[: len(self.counts)] += self.counts
        self.counts = counts

    @cached_property
    def dtype(self) -> np.dtype[np.generic]:
        return np.result_type(*{run.dtype for run in self._runs})

    def spans(self, most_bytes: int, most_keys: int) -> Iterator[range]:
        """Codes whose rows together take at most so many bytes, or else a single code."""
        ends, start = np.cumsum(self.counts) * self._width * self.dtype.itemsize, 0
        while start < len(ends):
            fitting = int(np.searchsorted(ends, (ends[start - 1] if start else 0) + most_bytes, "right"))
            yield (span := range(start, min(max(fitting, start + 1), start + most_keys)))
            start = span.stop

    def nbytes(self, codes: range) -> int:
        return int(self.counts[codes.start : codes.stop].sum()) * self._width * self.dtype.itemsize

    def blocks(self, codes: range) -> Iterator[tuple[Array, pa.Table]]:
        """The rows of some keys, each key's in the order of the input."""
        held: list[tuple[_Run, int, pa.RecordBatch]] = []
        size = 0
        for run, batch in zip(self._runs, self._batches, strict=True):
            first, stop = np.searchsorted(
                batch[CODE].to_numpy(), np.array([codes.start, codes.stop], np.int32)
            ).tolist()
            held += [(run, first, batch[first:stop])] if stop > first else []
            if (size := size + (stop - first) * self._width * self.dtype.itemsize) > SPLIT_BYTES:
                yield self._joined(held)
                held, size = [], 0
        if held:
            yield self._joined(held)

    @cached_property
    def _batches(self) -> list[pa.RecordBatch]:
        self._labels.flush()
        with pa.memory_map(f"{self._folder.name}/labels") as file:
            stored = file.read_buffer()
        return [pa.ipc.read_record_batch(stored[run.labels], run.schema) for run in self._runs]

    def _joined(self, pieces: list[tuple[_Run, int, pa.RecordBatch]]) -> tuple[Array, pa.Table]:
        # A copy, since a slice would be sent with all of its buffers.
        labels = pa.table(pa.concat_batches([batch for _, _, batch in pieces]))
        rows, start = np.empty((len(labels), self._width), self.dtype), 0
        for run, first, batch in pieces:
            target = rows[start : (start := start + len(batch))]
            read = target if run.dtype == self.dtype else np.empty(target.shape, run.dtype)
            os.preadv(self._rows.fileno(), [read.data], run.offset + first * self._width * run.dtype.itemsize)
            if read is not target:
                target[:] = read
        return rows, labels
