"""The alarms of one sequence of rows: smoothed if asked, and gathered into incidents."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import numpy as np
from scipy.ndimage import rank_filter

from hybridpca.core.contributions import no_features
from hybridpca.core.model import Bound
from hybridpca.core.rows import Array, Names
from hybridpca.core.scoring import Scores
from hybridpca.errors import SettingError, require_count
from hybridpca.store.state import State, fields_of, set_fields

MOST_SMOOTHED_ROWS = 10_000


@dataclass(frozen=True)
class Incident:
    """Consecutive alarms. `start` and `end` are the times of its first and last rows, or else their numbers."""

    start: Bound
    end: Bound
    rows: int
    peak: float  # the highest score
    features: Names  # the top features at the peak
    partition: int = 0
    key: Any = None


@dataclass(frozen=True)
class NewNormal:
    """From `time` on, the rows of a change count as normal."""

    time: Bound
    cause: Literal["accept_after", "rebaseline"]
    key: str | None = None


type Event = Incident | NewNormal


def require_smoothing(rows: int) -> None:
    require_count("smooth", rows)
    if rows > MOST_SMOOTHED_ROWS:
        raise SettingError(f"smooth is {rows:,} rows, but the limit is {MOST_SMOOTHED_ROWS:,}. Choose fewer.")


def silenced[SomeScores: Scores](scores: SomeScores, quiet: Array) -> SomeScores:
    """With no alarm for the `quiet` rows."""
    if not (scores.alarm & quiet).any():
        return scores
    named = np.where(quiet, no_features(1), scores.top_features)
    return replace(scores, alarm=scores.alarm & ~quiet, top_features=named)


class Alarms:
    def __init__(self, smooth: int, report: Callable[[Event], None], partition: int = 0, key: Any = None) -> None:
        self._smooth = smooth
        self._report = report
        self._sequence = partition, key
        self._scores, self._named = np.zeros(smooth - 1), no_features(1)
        self._open: Incident | None = None

    def follow[SomeScores: Scores](self, scores: SomeScores, stamps: Array) -> SomeScores:
        """The next rows' scores, smoothed. Each incident is reported when it has ended."""
        if self._smooth > 1:
            scores = self._smoothed(scores)
        if not scores.alarm[0]:
            self.close()
        if scores.alarm.any():
            for first, stop in (
                np.flatnonzero(np.diff(scores.alarm, prepend=False, append=False)).reshape(-1, 2).tolist()
            ):
                self._extend(scores, stamps, first, stop)
                if stop < len(stamps):
                    self.close()
        return scores

    def saved(self) -> State:
        return fields_of(self, "_sequence", "_scores") | {
            "named": self._named[0],
            "open": self._open and asdict(self._open),
        }

    def restore(self, state: State) -> None:
        set_fields(self, state, "_sequence", "_scores")
        self._named, self._open = no_features(1), state["open"] and Incident(**state["open"])
        self._named[0] = state["named"]

    def close(self) -> None:
        incident, self._open = self._open, None
        if incident is not None:
            self._report(incident)

    def _extend(self, scores: Scores, stamps: Array, first: int, stop: int) -> None:
        peak = first + int(scores.score[first:stop].argmax())
        start, end = as_bound(stamps[first]), as_bound(stamps[stop - 1])
        new = Incident(start, end, stop - first, float(scores.score[peak]), scores.top_features[peak], *self._sequence)
        if (old := self._open) is not None:
            new = replace(new if new.peak > old.peak else old, start=old.start, end=end, rows=old.rows + new.rows)
        self._open = new

    def _smoothed[SomeScores: Scores](self, scores: SomeScores) -> SomeScores:
        """The median of each row's score and those before it. So a row alarms if most of them would alone."""
        count, size = len(scores.score), self._smooth
        # A row that may not alarm has no vote for one either.
        values = np.concatenate([self._scores, np.where(scores.alarm, scores.score, np.fmin(scores.score, 1))])
        median = rank_filter(values, (size - 1) // 2, size)[size // 2 :][:count]
        # A row that would not alarm alone gets the features of the last one that would.
        latest = np.maximum.accumulate(np.where(scores.alarm, np.arange(1, count + 1), 0))
        named = np.concatenate([self._named, scores.top_features])[latest]
        self._scores, self._named = values[count:].copy(), named[-1:].copy()
        alarm = median > 1
        return replace(scores, score=median, alarm=alarm, top_features=np.where(alarm, named, no_features(1)))


def as_bound(stamp: Any) -> Bound:
    return stamp if isinstance(stamp, np.datetime64) else int(stamp)
