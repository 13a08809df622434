"""A live job that can be saved, restored, and steered by a source that knows its own backlog."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from hybridpca.store.state import State
from hybridpca.stream.lanes import done
from hybridpca.stream.live import LiveJob


class ResumableJob(LiveJob):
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
    def width(self) -> int:
        return self._intake.width or 0

    def saved(self) -> State | None:
        with self._lock, self._working():
            if not self._intake.settled:
                return None
            self._feeder.send()
            counts, starting = dict(vars(self.counts)), self._scores.starting
            return self._saved_intake() | {
                "counts": self.after_models(lambda: counts | {"models": self.counts.models}),
                "learner": self._learner.saved(),
                "starting": starting if self._learner.newest is None else None,
                "lags": self._lagger.saved(),
                "monitor": self._monitor and self._monitor.saved(),
            }

    def restore(self, state: State) -> None:
        self._restore_intake(state)
        self._learner.restore(state["learner"], self._versions.adopt)
        self._scores.starting = state["starting"] and done(state["starting"])
        self._lagger.restore(state["lags"])
        if self._monitor is not None:
            self._monitor.restore(state["monitor"])
