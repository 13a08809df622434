"""Rows that follow one another: those of one key, or else of one partition."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from hybridpca.cluster.tally import Selection
from hybridpca.core.lags import lagged, last_rows
from hybridpca.core.rows import Array, working_dtype
from hybridpca.store import state as stored

# Beyond this many, the sequence that has been silent longest is forgotten, and starts afresh if it returns.
MOST_SEQUENCES = 100_000


class Sequences[State]:
    def __init__(self, start: Callable[[int, Any], State], forget: Callable[[State], None] | None = None) -> None:
        self._start = start
        self._forget = forget
        self.states: OrderedDict[object, State] = OrderedDict()

    def split(self, partition: int, keys: Array | None) -> Iterator[tuple[State, Selection]]:
        """Each sequence that has rows in a batch, and those rows."""
        if keys is None:
            yield self._state(partition, None), slice(None)
            return
        # As text, as for routing, so that a key is the same whatever type it comes in.
        _, kinds, counts = np.unique(keys.astype(str), return_inverse=True, return_counts=True)
        for chosen in np.split(np.argsort(kinds, kind="stable"), np.cumsum(counts)[:-1]):
            yield self._state(partition, keys[chosen[:1]].tolist()[0]), chosen

    def saved(self, save: Callable[[State], stored.State]) -> list[tuple[object, stored.State]]:
        return [(name, save(state)) for name, state in self.states.items()]

    def restore(self, saved: Any, restore: Callable[[State, stored.State], None]) -> None:
        for name, state in saved:
            restore(self._state(*((0, name) if isinstance(name, str) else (name, None))), state)

    def _state(self, partition: int, key: Any) -> State:
        name = partition if key is None else str(key)
        if name not in self.states:
            self.states[name] = self._start(partition, key)
        self.states.move_to_end(name)
        if len(self.states) > MOST_SEQUENCES:
            _, oldest = self.states.popitem(last=False)
            if self._forget is not None:
                self._forget(oldest)
        return self.states[name]


class Lagger:
    """Puts beside each row those before it in its sequence."""

    def __init__(self, lags: int, features: int) -> None:
        self._lags = lags
        self._tails = Sequences(lambda partition, key: [np.empty((0, features))])

    def saved(self) -> object:
        return self._tails.saved(lambda tail: {"rows": tail[0]})

    def restore(self, saved: object) -> None:
        self._tails.restore(saved, lambda tail, state: tail.__setitem__(0, state["rows"]))

    def lag(self, rows: Array, partition: int, keys: Array | None) -> tuple[Array, Array]:
        """The wider rows, and which of them lack some lags."""
        wide = np.empty((len(rows), rows.shape[1] * (self._lags + 1)), working_dtype(rows.dtype))
        unready = np.empty(len(rows), bool)
        for tail, chosen in self._tails.split(partition, keys):
            own = rows[chosen]
            wide[chosen] = lagged(own, tail[0], self._lags)
            unready[chosen] = np.arange(len(own)) < self._lags - len(tail[0])
            tail[0] = last_rows(own, tail[0], self._lags)
        return wide, unready
