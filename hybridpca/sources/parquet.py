"""Parquet files, read by row groups."""

from collections.abc import Iterator
from functools import lru_cache, partial

import pyarrow as pa
import pyarrow.parquet as pq

from hybridpca.sources.header import SAMPLED_ROWS, Header, sampled_columns
from hybridpca.sources.splits import SPLIT_BYTES, File, Raw, RawSplit, Selection, numbered_rows

# A row group cannot be entered in the middle. One larger than this is read in batches by the driver.
_MOST_GROUP_BYTES = 4 * SPLIT_BYTES


class ParquetFile:
    def __init__(self, file: File) -> None:
        self.file = file
        schema = _metadata(file).schema.to_arrow_schema()
        self.least_rows = _metadata(file).num_rows
        self.notes: list[str] = []
        sampled = sampled_columns(schema)
        first_rows = next(_batches(file, SAMPLED_ROWS, None, sampled), None) if sampled else None
        self.header = Header.of_table(file.label, schema, first_rows)
        self._value_bytes = 4 if set(schema.types) & {pa.float32()} and pa.float64() not in schema.types else 8

    def splits(self, selection: Selection) -> Iterator[RawSplit]:
        metadata = _metadata(self.file)
        row_bytes = self._value_bytes * selection.width + 8 * len(selection.labels)
        file_bytes_a_row = self.file.size / max(metadata.num_rows, 1)
        for groups, first_row, count in _runs(metadata, max(1, SPLIT_BYTES // row_bytes)):
            if count * row_bytes <= _MOST_GROUP_BYTES:
                yield RawSplit(partial(_read, self.file, groups, first_row, selection), int(count * file_bytes_a_row))
                continue
            for batch in _batches(self.file, SPLIT_BYTES // row_bytes, groups, _columns(selection)):
                read = partial(numbered_rows, self.file.label, pa.Table.from_batches([batch]), first_row)
                yield RawSplit(read, int(batch.num_rows * file_bytes_a_row), holds_data=True)
                first_row += batch.num_rows


def _batches(file: File, rows: int, groups: list[int] | None, columns: list[str]) -> Iterator[pa.RecordBatch]:
    with file.fs.open(file.path, "rb") as stream:
        reader = pq.ParquetFile(stream, metadata=_metadata(file), buffer_size=1 << 16, pre_buffer=False)
        yield from reader.iter_batches(rows, groups, columns)


@lru_cache(maxsize=4)
def _metadata(file: File) -> pq.FileMetaData:
    # A wide file's footer is large, and every split needs it.
    with file.fs.open(file.path, "rb") as stream:
        return pq.read_metadata(stream)


def _runs(metadata: pq.FileMetaData, most_rows: int) -> Iterator[tuple[list[int], int, int]]:
    """Runs of consecutive row groups, with the first row and the number of rows of each."""
    groups: list[int] = []
    first_row = count = 0
    for group in range(metadata.num_row_groups):
        rows = metadata.row_group(group).num_rows
        if count and count + rows > most_rows:
            yield groups, first_row, count
            groups, first_row, count = [], first_row + count, 0
        groups.append(group)
        count += rows
    if count:
        yield groups, first_row, count


def _columns(selection: Selection) -> list[str]:
    return [*selection.texts, *selection.features]


def _read(file: File, groups: list[int], first_row: int, selection: Selection) -> Raw:
    with file.fs.open(file.path, "rb") as stream:
        reader = pq.ParquetFile(stream, metadata=_metadata(file), pre_buffer=True)
        table = reader.read_row_groups(groups, _columns(selection), use_threads=False)
    return numbered_rows(file.label, table, first_row)
