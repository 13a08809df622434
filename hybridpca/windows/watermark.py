"""How far event time has certainly come, across partitions."""

from dataclasses import dataclass
from typing import Any

BEFORE_ALL = -(1 << 62)
AFTER_ALL = 1 << 62


@dataclass
class _Partition:
    heard_at: float
    watermark: int = BEFORE_ALL
    caught_up: bool = True


class Watermark:
    """The minimum over partitions that are not idle. It never goes back.

    `now` is in seconds, on a clock that should stand still while the job itself holds its sources up.
    """

    def __init__(self, partitions: int, out_of_order: int, idle_seconds: float) -> None:
        self._declared = partitions
        self._out_of_order = out_of_order
        self._idle_seconds = idle_seconds
        self._partitions: dict[int, _Partition] = {}
        self.value = BEFORE_ALL

    def observe(self, partition: int, newest: int | None, now: float, caught_up: bool = True) -> None:
        """Record a batch whose newest tick is `newest`; None if it has no rows."""
        if not self._partitions:
            # Silence counts from the first batch: a job that starts early has seen no partition fall behind.
            self._partitions = {index: _Partition(now) for index in range(self._declared)}
        state = self._partitions.setdefault(partition, _Partition(now))
        if newest is not None or not state.caught_up:
            state.heard_at = now
        state.caught_up = caught_up
        if newest is not None:
            state.watermark = max(state.watermark, newest - self._out_of_order - 1)

    @property
    def furthest(self) -> int:
        return max((state.watermark for state in self._partitions.values()), default=BEFORE_ALL)

    def saved(self) -> dict[str, Any]:
        return {"value": self.value, "partitions": [(p, s.watermark, s.caught_up) for p, s in self._partitions.items()]}

    def restore(self, saved: dict[str, Any], now: float) -> None:
        """Silence counts anew."""
        self.value = saved["value"]
        self._partitions = {partition: _Partition(now, *state) for partition, *state in saved["partitions"]}

    def advance(self, now: float) -> int:
        states = self._partitions.values()
        active = [s.watermark for s in states if not s.caught_up or now - s.heard_at < self._idle_seconds]
        # With every partition idle, none is left to wait for.
        reached = min(active) if active else self.furthest
        self.value = max(self.value, reached)
        return self.value
