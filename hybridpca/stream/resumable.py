"""A live job that can be saved, restored, and steered by a source that knows its own backlog."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from hybridpca.core.encoding import Encoding
from hybridpca.core.features import Features
from hybridpca.store.state import State
from hybridpca.stream.lanes import done
from hybridpca.stream.live import LiveJob
from hybridpca.stream.outputs import Counts
from hybridpca.windows.watermark import AFTER_ALL

# Panes that partitions may open ahead of a slow one, and the share of the workers' memory that these may take.
_MOST_PANES_AHEAD, _AHEAD_SHARE = 1000, 0.25


class ResumableJob(LiveJob):
    def expect(self, width: int, features: Features) -> None:
        """Settle the features before any batch has come."""
        self._intake.features = features
        self._start(width)

    def hear(self, caught_up: Mapping[int, bool]) -> None:
        """Such a source knows which partitions have a backlog, so the clock need not stop while the job works."""
        with self._lock:
            self._heard_at = time.monotonic()
            for partition, is_caught_up in caught_up.items():
                self._watermark.observe(partition, None, self._heard_at, is_caught_up)

    def keep_open_from(self, tick: int | None) -> None:
        """Rows from this tick on may be still to come, whatever the watermark says."""
        with self._lock:
            self._to_come = AFTER_ALL if tick is None or self._plan.window.by_count else tick

    @property
    def hold_from(self) -> int:
        """Once too many panes are open, the window end that no partition should go beyond."""
        if not self._intake.settled:
            return AFTER_ALL
        panes, window = self._learner.panes, self._plan.window
        fitting = int(_AHEAD_SHARE * self.crew.workers.room.bytes_each / self._learner.pane_bytes)
        due = (window.size + window.out_of_order) // window.pane + 2
        return panes.next_end if len(panes) > due + min(fitting, _MOST_PANES_AHEAD) else AFTER_ALL

    def awaits_idleness(self) -> bool:
        """Whether a window would close if the silent partitions were idle."""
        if not self._intake.settled or self._plan.window.by_count:
            return False
        with self._lock, self._working():
            self._feeder.send()
        contents = self._learner.panes.oldest()
        return contents is not None and contents.end <= self._watermark.furthest + 1

    def release(self, force: bool) -> bool:
        """Send all rows on their way to the outputs, if that takes no model that is not there yet."""
        with self._lock, self._working():
            if self._intake.settled:
                self._feeder.score_waiting({})
                self._scores.release(force)
            return not (self._intake.settled and self._scores.waiting)

    def after_scores(self, action: Callable[[], object]) -> Future[Any]:
        """Call `action` when the rows that have been released have gone out."""
        with self._lock:
            return self._scores.scorer.afterwards(action) if self._intake.settled else done(action())

    def after_models(self, action: Callable[[], Any]) -> Future[Any]:
        """Call `action` when the models that have been asked for have gone out."""
        with self._lock:
            return self._learner.lane.submit(action) if self._intake.settled else done(action())

    @property
    def watermark(self) -> int:
        return self._watermark.value

    def advance_to(self, watermark: int) -> None:
        with self._lock, self._working():
            if watermark > self._watermark.value:
                self._watermark.value = watermark
                self._advance(watermark + 1)

    @property
    def row_bytes(self) -> int:
        """At most."""
        return 8 * (self._intake.width or 0)

    @property
    def pane_bytes(self) -> int:
        return self._learner.pane_bytes if self._intake.settled else 0

    def saved(self) -> State | None:
        with self._lock, self._working():
            if not self._intake.settled:
                return None
            self._feeder.send()
            counts, starting = dict(vars(self.counts)), self._scores.starting
            return {
                "width": self._intake.width,
                "names": self._intake.features.names,
                "encoding": self._intake.features.encoding.saved(),
                "counts": self.after_models(lambda: counts | {"models": self.counts.models}),
                "reached": self._reached,
                "watermark": self._watermark.saved(),
                "learner": self._learner.saved(),
                "starting": starting if self._learner.newest is None else None,
                "lags": self._lagger.saved(),
                "monitor": self._monitor and self._monitor.saved(),
            }

    def restore(self, state: State) -> None:
        self.expect(state["width"], Features(state["names"], Encoding.restored(state.get("encoding"))))
        self.counts, self._reached = Counts(**state["counts"]), state["reached"]
        self._watermark.restore(state["watermark"], time.monotonic())
        self._learner.restore(state["learner"], self._versions.adopt)
        self._scores.starting = state["starting"] and done(state["starting"])
        self._lagger.restore(state["lags"])
        if self._monitor is not None:
            self._monitor.restore(state["monitor"])
