"""Parquet files, read by row groups."""

from collections.abc import Iterator
from functools import lru_cache, partial

import pyarrow as pa
import pyarrow.parquet as pq

from hybridpca.errors import InputError
from hybridpca.sources.splits import SPLIT_BYTES, Block, File, Selection, Split, block_from_table

# A row group cannot be entered in the middle. One larger than this is read in batches by the driver.
_MOST_GROUP_BYTES = 4 * SPLIT_BYTES
_NUMERIC = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_decimal)


class ParquetFile:
    named = True

    def __init__(self, file: File) -> None:
        self.file = file
        schema = _metadata(file).schema.to_arrow_schema()
        self.least_rows, self.has_rows = _metadata(file).num_rows, True
        self.notes: list[str] = []
        self.names = tuple(schema.names)
        self.not_numeric = columns_without_numbers(schema)
        self.number_like: set[str] = set()
        self._value_bytes = 4 if set(schema.types) & {pa.float32()} and pa.float64() not in schema.types else 8

    def splits(self, selection: Selection) -> Iterator[Split]:
        metadata = _metadata(self.file)
        if unusable := [name for name in selection.features if name in self.not_numeric]:
            raise InputError(
                f"In {self.file.label}, {unusable[0]!r} holds {self.not_numeric[unusable[0]]}, but it is a feature "
                "and must hold numbers. Convert that column."
            )
        row_bytes = self._value_bytes * len(selection.features) + 8 * len(selection.labels)
        file_bytes_a_row = self.file.size / max(metadata.num_rows, 1)
        for groups, first_row, count in _runs(metadata, max(1, SPLIT_BYTES // row_bytes)):
            if count * row_bytes <= _MOST_GROUP_BYTES:
                yield Split(partial(_read, self.file, groups, first_row, selection), int(count * file_bytes_a_row))
                continue
            with self.file.fs.open(self.file.path, "rb") as stream:
                reader = pq.ParquetFile(stream, metadata=metadata, buffer_size=1 << 16, pre_buffer=False)
                for batch in reader.iter_batches(SPLIT_BYTES // row_bytes, groups, _columns(selection)):
                    read = partial(_to_block, self.file, pa.Table.from_batches([batch]), first_row, selection)
                    yield Split(read, int(batch.num_rows * file_bytes_a_row), holds_data=True)
                    first_row += batch.num_rows


def columns_without_numbers(schema: pa.Schema) -> dict[str, str]:
    """What each of them holds."""
    others = (field for field in schema if not any(is_kind(field.type) for is_kind in _NUMERIC))
    index = (schema.pandas_metadata or {}).get("index_columns", [])
    return {field.name: f"values of type {field.type}" for field in others} | {
        name: "the data frame's index" for name in index if isinstance(name, str)
    }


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
    return [*selection.labels, *selection.features]


def _read(file: File, groups: list[int], first_row: int, selection: Selection) -> Block:
    with file.fs.open(file.path, "rb") as stream:
        reader = pq.ParquetFile(stream, metadata=_metadata(file), pre_buffer=True)
        table = reader.read_row_groups(groups, _columns(selection), use_threads=False)
    return _to_block(file, table, first_row, selection)


def _to_block(file: File, table: pa.Table, first_row: int, selection: Selection) -> Block:
    return block_from_table(table, selection, lambda row: f"{file.label}, row {first_row + row}")
