"""The order in which a job takes the rows of several partitions.

While partitions have a backlog, the order follows from their rows alone. So a replay puts each row in the same
windows, and no partition runs ahead to open more panes than fit.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from hybridpca.core.rows import Array
from hybridpca.sources.feeds import Chunk, Partition
from hybridpca.store.state import State
from hybridpca.windows.watermark import AFTER_ALL, BEFORE_ALL
from hybridpca.windows.window import Window, to_ticks

_FIRST_LOOK = 256


class Interleaver:
    def __init__(self, window: Window | None) -> None:
        """Without a window, the order does not matter."""
        self._window = window
        # The newest time that each partition has given, and the rows that all have.
        self._newest: dict[int, int] = {}
        self._rows = 0

    def saved(self) -> State:
        return {"newest": list(self._newest.items()), "rows": self._rows}

    def restore(self, state: State) -> None:
        self._newest, self._rows = dict(state["newest"]), state["rows"]

    def next_chunks(self, partitions: Mapping[int, Partition], horizon: int, hold_from: int) -> Iterator[Chunk]:
        """The next step. Times beyond `horizon` are not believed. Partitions that have reached `hold_from` wait."""
        window, heads = self._window, {p: state.chunks[0] for p, state in partitions.items() if state.chunks}
        # Those that have more than their first chunk.
        more = {p for p, state in partitions.items() if state.unread or len(state.chunks) > 1}
        if window is None or not heads or not all(len(chunk.rows) for chunk in heads.values()):
            counts = {p: len(chunk.rows) for p, chunk in heads.items() if window is None or not len(chunk.rows)}
        elif window.by_count:
            counts = self._to_pane_end(window, heads, more, horizon)
        else:
            counts = self._to_window_end(window, heads, more, horizon, hold_from)
        for partition, count in counts.items():
            chunk = partitions[partition].take(count)
            if window is not None and count:
                self._newest[partition] = int(self._reached(chunk, count, horizon)[-1])
                self._rows += count
            yield chunk

    def _reached(self, chunk: Chunk, count: int, horizon: int) -> Array:
        """The partition's newest time after each of the chunk's first rows."""
        assert chunk.times is not None
        ticks, before = to_ticks(chunk.times[:count]), self._newest.get(chunk.partition, BEFORE_ALL)
        return np.maximum(np.maximum.accumulate(np.where(ticks > horizon, before, ticks)), before)

    def _to_window_end(
        self, window: Window, heads: Mapping[int, Chunk], more: set[int], horizon: int, hold_from: int
    ) -> dict[int, int]:
        """Each partition goes on until it has passed the window end that the slowest has before it."""
        slowest = min(self._newest.get(partition, BEFORE_ALL) for partition in {*heads, *more})
        goal = min(window.first_end_after(slowest - window.out_of_order), hold_from) + window.out_of_order
        counts = {}
        for partition, chunk in heads.items():
            if self._newest.get(partition, BEFORE_ALL) < goal:
                # Only as far as need be, or short windows in a long chunk would take quadratic time.
                look = _FIRST_LOOK
                while (reached := self._reached(chunk, look, horizon))[-1] < goal and look < len(chunk.rows):
                    look *= 8
                counts[partition] = min(int(np.searchsorted(reached, goal)) + 1, len(chunk.rows))
        return counts

    def _to_pane_end(self, window: Window, heads: Mapping[int, Chunk], more: set[int], horizon: int) -> dict[int, int]:
        """The earliest rows that fill the pane, as far as no unread row can come before them."""
        room = window.pane - self._rows % window.pane
        reached = {partition: self._reached(chunk, room, horizon) for partition, chunk in sorted(heads.items())}
        last = {p: int(reached[p][-1]) if p in reached else self._newest.get(p, BEFORE_ALL) for p in more}
        known, laggard = min(((tick, partition) for partition, tick in last.items()), default=(AFTER_ALL, 0))
        ticks = np.concatenate(list(reached.values()))
        owners = np.repeat(list(reached), list(map(len, reached.values())))
        safe = np.count_nonzero((ticks < known) | ((ticks == known) & (owners <= laggard)))
        chosen, counts = np.unique(owners[np.argsort(ticks, kind="stable")[: min(room, safe)]], return_counts=True)
        return dict(zip(chosen.tolist(), counts.tolist(), strict=True))
