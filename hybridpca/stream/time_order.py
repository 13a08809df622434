"""Puts an unsorted input in order of time, and its output back in order of input."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from hybridpca.core.rows import working_dtype
from hybridpca.sources.blocks import gaps_in
from hybridpca.sources.external_sort import ExternalSort
from hybridpca.sources.reading import Loaded, ticks_of
from hybridpca.sources.splits import SPLIT_BYTES, Block, Flaws, Split
from hybridpca.windows.watermark import BEFORE_ALL

_TICK, _PLACE, _ROW = "_hybridpca_tick", "_hybridpca_place", "_hybridpca_row"


def is_sorted(blocks: Iterable[Loaded]) -> bool:
    last = BEFORE_ALL
    for block in blocks:
        ticks = ticks_of(block.labels)
        if (np.diff(ticks, prepend=last) < 0).any():
            return False
        last = int(ticks[-1])
    return True


def without_places(table: pa.Table) -> pa.Table:
    return table.drop_columns([name for name in table.column_names if name == _PLACE])


class TimeOrder:
    def __init__(self, file_bytes: int) -> None:
        self._file_bytes = file_bytes
        self._by_time = ExternalSort(_TICK, SPLIT_BYTES // 2)
        self._by_place = ExternalSort(_PLACE, SPLIT_BYTES // 2)
        self._count = 0

    def add(self, block: Block) -> None:
        count, width = block.rows.shape
        values = np.ascontiguousarray(block.rows, working_dtype(block.rows.dtype)).ravel()
        table = block.labels.append_column(_PLACE, [np.arange(self._count, self._count + count)])
        table = table.append_column(_TICK, [ticks_of(block.labels)])
        table = table.append_column(_ROW, pa.FixedSizeListArray.from_arrays(values, width))
        self._by_time.add(table)
        self._count += count

    def splits(self) -> Iterator[Split]:
        """The rows by time, each labelled with its place in the input."""
        for table in self._by_time:
            values = table[_ROW].combine_chunks().flatten().to_numpy()
            rows = values.reshape(len(table), -1)
            read = partial(Block, rows, table.drop_columns([_TICK, _ROW]), Flaws(gaps_in(rows).missing))
            yield Split(read, self._file_bytes * len(table) // self._count, holds_data=True)

    def hold_output(self, table: pa.Table) -> None:
        self._by_place.add(table)

    def release_output(self, write: Callable[[pa.Table], None]) -> None:
        for table in self._by_place:
            write(without_places(table))

    def close(self) -> None:
        self._by_time.close()
        self._by_place.close()
