"""Gathers micro-batches into one block for each worker, since a Dask task for each would cost more than its work."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from hybridpca.cluster.tally import Selection
from hybridpca.cluster.workers import Ref, Workers
from hybridpca.core.buffers import Recycler
from hybridpca.core.rows import Array, block_rows
from hybridpca.sources.shelves import HeldRows
from hybridpca.stream.batch import Labels
from hybridpca.windows.watermark import AFTER_ALL

# The tick of a row that is scored but not learned.
UNLEARNED = AFTER_ALL


def only_pane(ticks: Array, pane: int) -> int | None:
    """The first tick of the pane that learns all these rows, if one does."""
    first, last = int(ticks.min()), int(ticks.max())
    return first - first % pane if first // pane == last // pane and last != UNLEARNED else None


class Block:
    """The rows of one worker, with their ticks: copied into a buffer here or, without one, held by that worker."""

    def __init__(self, most_rows: int, buffer: Array | None) -> None:
        self._buffer = buffer
        self._held: list[HeldRows] = []
        self._ticks = np.empty(most_rows, np.int64)
        self._doubted = np.zeros(most_rows, bool)
        self.count = 0

    @property
    def rows(self) -> Array | None:
        """If they are here. They never change once added."""
        return None if self._buffer is None else self._buffer[: self.count]

    def add(self, rows: Any, ticks: Array, doubted: Array | bool) -> None:
        room = slice(self.count, self.count + len(rows))
        self._ticks[room], self._doubted[room], self.count = ticks, doubted, room.stop
        if self._buffer is None:
            self._held.append(rows)
        else:
            self._buffer[room] = rows

    def on_worker(self, workers: Workers, worker: int) -> Ref:
        return HeldRows.joined(self._held) if self._held else workers.put(self.rows, worker)

    def by_pane(self, pane: int, doubted: bool) -> Iterator[tuple[int, Selection, int]]:
        """The first tick of each pane that the block has rows to teach, those rows, and their number."""
        ticks, others = self._ticks[: self.count], self._doubted[: self.count] != doubted
        if others.all():
            return
        ticks = np.where(others, UNLEARNED, ticks) if others.any() else ticks
        if (first := only_pane(ticks, pane)) is not None:
            yield first, slice(None), self.count
            return
        order = np.argsort(ticks // pane, kind="stable")[: np.count_nonzero(ticks != UNLEARNED)]
        for chosen in np.split(order, np.flatnonzero(np.diff(ticks[order] // pane)) + 1) if len(order) else ():
            low, high, tick = int(chosen[0]), int(chosen[-1]) + 1, int(ticks[chosen[0]])
            yield tick - tick % pane, slice(low, high) if high - low == len(chosen) else chosen, len(chosen)


class Unscored(NamedTuple):
    """The batches that wait to be scored. For each worker they are the last rows of its block, at these places."""

    labels: list[Labels]
    places: dict[int, list[Array]]


class Round:
    """The blocks that go to the workers together."""

    def __init__(self, width: int, dtype: np.dtype[np.generic], recycler: Recycler, held: bool) -> None:
        self.kind = dtype, held
        self.blocks: dict[int, Block] = {}
        self.unscored = Unscored([], {})
        self._unscored_rows = 0
        self._shape = block_rows(width, dtype), width
        self._recycler = recycler

    def has_room(self, dealt: int | Array, count: int) -> bool:
        workers = [dealt] if isinstance(dealt, int) else self.blocks
        return all(self.blocks[w].count + count <= self._shape[0] for w in workers if w in self.blocks)

    def add(self, rows: Any, ticks: Array, dealt: int | Array, labels: Labels | None, doubted: Array | None) -> None:
        """Without `labels`, the rows are only learned. `doubted` ones are summarised apart."""
        shares: dict[int, slice | Array] = (
            {dealt: slice(None)} if isinstance(dealt, int) else {w: dealt == w for w in np.unique(dealt).tolist()}
        )
        for worker, chosen in shares.items():
            if worker not in self.blocks:
                dtype, held = self.kind
                self.blocks[worker] = Block(self._shape[0], None if held else self._recycler.empty(self._shape, dtype))
            self.blocks[worker].add(rows[chosen], ticks[chosen], doubted is not None and doubted[chosen])
            if labels is not None:
                places = np.arange(self._unscored_rows, self._unscored_rows + len(rows))
                self.unscored.places.setdefault(worker, []).append(places[chosen])
        if labels is not None:
            self.unscored.labels.append(labels)
            self._unscored_rows += len(rows)

    def take_unscored(self) -> Unscored:
        taken, self.unscored, self._unscored_rows = self.unscored, Unscored([], {}), 0
        return taken
