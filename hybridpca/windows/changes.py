"""Tells a lasting change from stray alarms."""

import numpy as np

from hybridpca.core.rows import Array

_RECENT_ROWS = 100
_SPELL_SHARE = 0.25


def run_at_end(flags: Array) -> int:
    """How many of the last `flags` are set."""
    return int(np.argmin(np.append(flags[::-1], False)))


class Change:
    """One begins when many of a sequence's last 100 rows have alarmed, and ends when few have.

    A pause in the rows longer than `longest_gap` does not count towards its age.
    """

    SAVED = ("_alarms", "_ticks", "since")

    def __init__(self, false_alarm_rate: float, longest_gap: int) -> None:
        self._longest_gap = longest_gap
        self._begins, self._ends = _RECENT_ROWS * np.maximum([0.3, 0.1], np.array([5, 2]) * false_alarm_rate)
        self._alarms, self._ticks = np.zeros(_RECENT_ROWS, bool), np.zeros(_RECENT_ROWS, np.int64)
        # The tick of the first alarm of the change that is under way.
        self.since: int | None = None

    @property
    def age(self) -> int:
        """By its own rows, which may lag those of other sequences."""
        return 0 if self.since is None else int(self._ticks[-1]) + 1 - self.since

    def follow(self, alarms: Array, ticks: Array) -> Array:
        """Which of the next rows are within a change."""
        alarms, ticks = np.concatenate([self._alarms, alarms]), np.concatenate([self._ticks, ticks])
        self._alarms, self._ticks = alarms[-_RECENT_ROWS:].copy(), ticks[-_RECENT_ROWS:].copy()
        totals = np.cumsum(alarms)
        recent = totals[_RECENT_ROWS:] - totals[:-_RECENT_ROWS]
        if self.since is None and recent.max(initial=0) < self._begins:
            return np.zeros(len(recent), bool)
        decided = np.where((recent >= self._begins) | (recent <= self._ends), np.arange(len(recent)), -1)
        last = np.maximum.accumulate(decided)
        within = np.where(last < 0, self.since is not None, recent[last] >= self._begins)
        counted = _RECENT_ROWS - 1
        if not within[-1]:
            self.since = None
            return within
        if self.since is None or not within.all():
            began = len(within) - run_at_end(within) + 1
            counted = began + int(alarms[began:].argmax())
            self.since = int(ticks[counted])
        gaps = np.diff(np.maximum.accumulate(ticks[counted:]))
        self.since += int(gaps[gaps > self._longest_gap].sum())
        return within


class Spell:
    """Changes that follow each other closely. One that comes and goes must be accepted in the end too."""

    SAVED = ("_last", "_within", "_rows", "since")

    def __init__(self, longest_gap: int) -> None:
        self._longest_gap = longest_gap
        self._last = self._within = self._rows = 0
        self.since: int | None = None

    def follow(self, within: Array, ticks: Array) -> None:
        """`within` tells which of the next rows are within a change."""
        if len(inside := np.flatnonzero(within)):
            gaps = np.flatnonzero(np.diff(ticks[inside], prepend=self._last) > self._longest_gap)
            if len(gaps) or self.since is None:
                first = inside[gaps[-1] if len(gaps) else 0]
                self.since, self._within, self._rows, within = int(ticks[first]), 0, 0, within[first:]
            self._last = int(ticks[inside[-1]])
        self._within, self._rows = self._within + int(within.sum()), self._rows + len(within)
        if self._within < _SPELL_SHARE * self._rows or ticks.max() - self._last > self._longest_gap:
            self.since = None
