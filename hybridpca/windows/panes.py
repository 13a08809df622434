"""Which panes are held, and which windows they make. What a pane holds is the caller's business."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from hybridpca.windows.watermark import BEFORE_ALL
from hybridpca.windows.window import Window


class Contents[State](NamedTuple):
    """A window's ticks, and its panes in order."""

    start: int
    end: int
    panes: list[State]


class Panes[State]:
    def __init__(self, window: Window, new_pane: Callable[[], State]) -> None:
        self._window = window
        self._new_pane = new_pane
        self._panes: dict[int, State] = {}
        # The end of the earliest window that is still open.
        self.next_end = window.first_end_after(BEFORE_ALL)

    def __len__(self) -> int:
        return len(self._panes)

    @property
    def earliest_open(self) -> int:
        """A row before this tick joins no open window: it is late."""
        return self.next_end - self._window.size

    def items(self) -> Iterator[tuple[int, State]]:
        """Each pane, with its first tick."""
        return iter(self._panes.items())

    def held(self, tick: int) -> State | None:
        return self._panes.get(tick - tick % self._window.pane)

    def at(self, tick: int) -> State:
        start = tick - tick % self._window.pane
        if start not in self._panes:
            self._panes[start] = self._new_pane()
        return self._panes[start]

    def oldest(self) -> Contents[State] | None:
        """The earliest open window that has rows. Empty windows are skipped, however many."""
        if not self._panes:
            return None
        starts = sorted(self._panes)
        end = max(self.next_end, self._window.first_end_after(starts[0]))
        return Contents(end - self._window.size, end, [self._panes[start] for start in starts if start < end])

    def close(self, until: int) -> Iterator[Contents[State]]:
        """Close, in order, each window that ends at or before `until`, and drop the panes that no other needs."""
        if until < self.next_end:
            return
        while (contents := self.oldest()) and contents.end <= until:
            self.next_end = contents.end + self._window.slide
            self._panes = {start: pane for start, pane in self._panes.items() if start >= self.earliest_open}
            yield contents
        self.next_end = self._window.first_end_after(until)
