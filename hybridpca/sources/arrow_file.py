"""Arrow and Feather files, and Arrow streams."""

from collections.abc import Iterator
from functools import partial

import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

from hybridpca.core.rows import slabs
from hybridpca.sources.header import SAMPLED_ROWS, Header
from hybridpca.sources.splits import SPLIT_BYTES, File, RawSplit, Selection, numbered_rows


class ArrowFile:
    least_rows = 0

    def __init__(self, file: File) -> None:
        self.file = file
        self.notes: list[str] = []
        first = next((batch for batch in self._batches() if len(batch)), None)
        self.header = Header.of_table(file.label, self._schema, first and first[:SAMPLED_ROWS])

    def splits(self, selection: Selection) -> Iterator[RawSplit]:
        """The driver reads them, since a batch's size is not known beforehand and there is nothing to parse."""
        first_row, bytes_left = 0, self.file.size
        for table, share in self._tables(selection):
            for span in slabs(len(table), max(1, SPLIT_BYTES * len(table) // max(table.nbytes, 1))):
                # A slice would be sent with all of its buffers.
                rows = pa.table(pa.concat_batches(table[span].to_batches()))
                size = min(share * len(rows) // len(table), bytes_left)
                yield RawSplit(partial(numbered_rows, self.file.label, rows, first_row), size, holds_data=True)
                first_row, bytes_left = first_row + len(rows), bytes_left - size

    def _tables(self, selection: Selection) -> Iterator[tuple[pa.Table, int]]:
        """Small batches together, with the bytes that they have in all their columns."""
        held, size, wanted = [], 0, [*selection.texts, *selection.features]
        for batch in self._batches():
            held.append(batch.select(wanted))
            if (size := size + batch.nbytes) >= SPLIT_BYTES // 2:
                yield pa.Table.from_batches(held), size
                held, size = [], 0
        if held:
            yield pa.Table.from_batches(held), size

    def _batches(self) -> Iterator[pa.RecordBatch]:
        file, local = self.file, isinstance(self.file.fs, LocalFileSystem)
        with pa.memory_map(file.path) if local else file.fs.open(file.path, "rb") as stream:
            if file.read(0, 6) == b"ARROW1":
                reader = pa.ipc.open_file(stream)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = reader = pa.ipc.open_stream(stream)
            self._schema = reader.schema
            yield from batches
