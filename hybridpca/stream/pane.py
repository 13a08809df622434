"""What one pane of a window holds."""

from collections.abc import Callable

from hybridpca.cluster.tally import Tally
from hybridpca.core.rows import Array
from hybridpca.store.state import Part, State


class Pane:
    """The rows of one pane that are learned, and those that a monitor holds in doubt."""

    def __init__(self, new_tally: Callable[[], Tally]) -> None:
        self._new_tally = new_tally
        self.learned = new_tally()
        self._doubted: Tally | None = None
        self._accepted: list[Tally] = []
        # Counted by a monitor: all the rows that it has met, learned or not.
        self.seen = 0
        self.strays: Array | float = 0
        self._saved_strays: tuple[object, Part | None] = self.strays, None

    @property
    def tallies(self) -> list[Tally]:
        return [tally for tally in (*self._accepted, self.learned) if tally.count]

    @property
    def count(self) -> int:
        return sum(tally.count for tally in self.tallies)

    @property
    def doubted(self) -> Tally:
        self._doubted = self._doubted or self._new_tally()
        return self._doubted

    def saved(self) -> State:
        if (strays := self.strays) is not self._saved_strays[0]:
            self._saved_strays = strays, Part(lambda: strays)
        return {
            "learned": self.learned.saved(),
            "doubted": self._doubted and self._doubted.saved(),
            "accepted": [tally.saved() for tally in self._accepted],
            "seen": self.seen,
            "strays": self._saved_strays[1],
        }

    def restore(self, state: State) -> None:
        self.learned.restore(state["learned"])
        self._doubted = state["doubted"] and self._new_tally().restore(state["doubted"])
        self._accepted = [self._new_tally().restore(tally) for tally in state["accepted"]]
        self.seen, self.strays = state["seen"], state["strays"].load() if state["strays"] else 0
        self._saved_strays = self.strays, state["strays"]

    def drop_doubted(self) -> None:
        self._doubted = None

    def accept_doubted(self, only: bool) -> None:
        """With `only`, all the other rows go."""
        if only:
            self.learned, self._accepted, self.strays = self._new_tally(), [], 0
        self._accepted += [self._doubted] if self._doubted else []
        self._doubted, self.seen = None, self.count
