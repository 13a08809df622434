"""Where a job notes what it does. This meter notes nothing; `observe.metrics` has the one that is exported."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic, time

from hybridpca.core.model import Model
from hybridpca.core.rows import Array
from hybridpca.core.scoring import Scores


class Meter:
    """Names are those of the metrics, without their prefix. Labels are in the metric's order."""

    def __bool__(self) -> bool:
        return type(self) is not Meter

    def add(self, name: str, amount: float, *labels: str) -> None:
        """To a counter."""

    def set(self, name: str, value: float, *labels: str) -> None:
        """A gauge."""

    def observe(self, name: str, seconds: float, *labels: str) -> None:
        """In a histogram."""

    def dealt(self, worker: int, rows: int) -> None:
        """Rows that a worker has been given to learn."""

    def regrouped(self, groups: list[list[int]]) -> None:
        """The workers of each rescale group, from now on."""

    def scored(self, scores: Scores) -> None:
        """Rows that have gone out."""

    def passed(self, arrived: float, times: Array | None = None) -> None:
        """A batch is through the job. It `arrived` at that `monotonic` time."""

    def published(self, model: Model) -> None:
        """The newest model."""

    def expect(self, kind: str, seconds: float | None) -> None:
        """A snapshot or a checkpoint, every so many seconds if that is known."""
        self.set("state_timestamp_seconds", time(), kind)
        if seconds is not None:
            self.set("state_interval_seconds", seconds, kind)

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        began = monotonic()
        yield
        self.observe("stage_seconds", monotonic() - began, stage)


NO_METER = Meter()
