"""Gathers micro-batches into one block for each worker, since a Dask task for each would cost more than its work."""

from collections.abc import Iterator

import numpy as np

from hybridpca.cluster.tally import Selection
from hybridpca.core.rows import Array
from hybridpca.stream.batch import Labels
from hybridpca.windows.watermark import AFTER_ALL

# The tick of a row that is scored but not learned.
UNLEARNED = AFTER_ALL

_BLOCK_BYTES = 64 << 20
_BLOCK_ROWS = (512, 1 << 17)


def block_rows(width: int, dtype: np.dtype[np.generic]) -> int:
    return min(max(_BLOCK_BYTES // (width * dtype.itemsize), _BLOCK_ROWS[0]), _BLOCK_ROWS[1])


class Block:
    """Copies of the rows that were dealt to one worker, with their ticks and their places in the round."""

    def __init__(self, capacity: int, width: int, dtype: np.dtype[np.generic]) -> None:
        self._rows = np.empty((capacity, width), dtype)
        self._ticks = np.empty(capacity, np.int64)
        self._places = np.empty(capacity, np.intp)
        self.count = 0

    @property
    def rows(self) -> Array:
        return self._rows[: self.count]

    @property
    def places(self) -> Array:
        return self._places[: self.count]

    def add(self, rows: Array, ticks: Array, places: Array) -> None:
        room = slice(self.count, self.count + len(rows))
        self._rows[room], self._ticks[room], self._places[room] = rows, ticks, places
        self.count = room.stop

    def by_pane(self, pane: int) -> Iterator[tuple[int, Selection, int]]:
        """The first tick of each pane that the block has rows to teach, those rows, and their number."""
        ticks = self._ticks[: self.count]
        first, last = int(ticks.min()), int(ticks.max())
        if first // pane == last // pane and last != UNLEARNED:
            yield first - first % pane, slice(None), self.count
            return
        order = np.argsort(ticks // pane, kind="stable")[: np.count_nonzero(ticks != UNLEARNED)]
        for chosen in np.split(order, np.flatnonzero(np.diff(ticks[order] // pane)) + 1) if len(order) else ():
            low, high, tick = int(chosen[0]), int(chosen[-1]) + 1, int(ticks[chosen[0]])
            yield tick - tick % pane, slice(low, high) if high - low == len(chosen) else chosen, len(chosen)


class Round:
    """The blocks that go to the workers together, so that their scores can be put back in input order."""

    def __init__(self, width: int, dtype: np.dtype[np.generic]) -> None:
        self.dtype = dtype
        self.capacity = block_rows(width, dtype)
        self.blocks: dict[int, Block] = {}
        self.labels: list[Labels] = []
        self.count = 0
        self._width = width

    def has_room(self, dealt: int | Array, count: int) -> bool:
        workers = [dealt] if isinstance(dealt, int) else self.blocks
        return all(self.blocks[w].count + count <= self.capacity for w in workers if w in self.blocks)

    def add(self, rows: Array, ticks: Array, dealt: int | Array) -> None:
        places = np.arange(self.count, self.count + len(rows))
        if isinstance(dealt, int):
            self._block(dealt).add(rows, ticks, places)
        else:
            for worker in np.unique(dealt).tolist():
                chosen = dealt == worker
                self._block(worker).add(rows[chosen], ticks[chosen], places[chosen])
        self.count += len(rows)

    def _block(self, worker: int) -> Block:
        if worker not in self.blocks:
            self.blocks[worker] = Block(self.capacity, self._width, self.dtype)
        return self.blocks[worker]
