"""What all windowed live jobs share: their intake, their watermark, and the clock that tells who is idle."""

import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

from hybridpca.cluster.routing import ByKey, Router
from hybridpca.core.encoding import Encoding
from hybridpca.core.features import Features
from hybridpca.core.model import Model
from hybridpca.store.state import State
from hybridpca.stream.batch import Batch, Intake
from hybridpca.stream.lanes import Crew
from hybridpca.stream.outputs import Counts, Outputs
from hybridpca.stream.plan import Plan
from hybridpca.stream.versions import Versions
from hybridpca.windows.panes import Panes
from hybridpca.windows.watermark import AFTER_ALL, BEFORE_ALL, Watermark
from hybridpca.windows.window import TICKS_PER_SECOND

# Panes that partitions may open ahead of a slow one, and the share of the workers' memory that these may take.
_MOST_PANES_AHEAD, _AHEAD_SHARE = 1000, 0.25


class ClockedJob(ABC):
    """Safe to call from several threads. Bad input is refused whole; any other failure ends the job."""

    def __init__(
        self,
        plan: Plan,
        partitions: int | None,
        crew: Crew,
        router: Router,
        versions: Versions,
        outputs: Outputs,
        rebaseline: threading.Event,
    ) -> None:
        self.counts = Counts()
        self._rebaseline = rebaseline
        self._plan = plan
        self.crew = crew
        self._router = router
        self._versions = versions
        self._outputs = outputs
        needs_keys = plan.keyed is not None or isinstance(router, ByKey)
        self._intake = Intake(not plan.window.by_count, needs_keys, partitions, plan.init)
        self._watermark = Watermark(partitions or 0, plan.window.out_of_order, plan.window.idle_seconds)
        self._lock = threading.RLock()
        self._busy_seconds = 0.0
        # From a source that the job follows: when it last told of its partitions, and the earliest tick to come.
        self._heard_at: float | None = None
        self._to_come = AFTER_ALL
        self._reached = BEFORE_ALL
        self._receipts: deque[tuple[int, Callable[[], None]]] = deque()

    def replan(self, plan: Plan) -> None:
        """Before any batch has come, and with the same window."""
        self._plan = plan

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
        panes, window = self._panes(), self._plan.window
        fitting = int(_AHEAD_SHARE * self.crew.workers.room.bytes_each / self.pane_bytes)
        due = (window.size + window.out_of_order) // window.pane + 2
        return panes.next_end if len(panes) > due + min(fitting, _MOST_PANES_AHEAD) else AFTER_ALL

    def awaits_idleness(self) -> bool:
        """Whether a window would close if the silent partitions were idle."""
        if not self._intake.settled or self._plan.window.by_count:
            return False
        with self._lock, self._working():
            self._send_waiting()
        contents = self._panes().oldest()
        return contents is not None and contents.end <= self._watermark.furthest + 1

    @property
    def pane_bytes(self) -> int:
        return self._plan.spec.pane_bytes(self._intake.width or 0) if self._intake.settled else 0

    @abstractmethod
    def _start(self, width: int) -> None: ...

    @abstractmethod
    def _panes(self) -> Panes[Any]: ...

    @abstractmethod
    def _send_waiting(self) -> None: ...

    @contextmanager
    def _working(self) -> Iterator[float]:
        """Yields the time on a clock that stops while the job works, so that backpressure makes nobody idle."""
        self.crew.raise_failure()
        began = time.monotonic()
        try:
            yield began - self._busy_seconds if self._heard_at is None else self._heard_at
        except BaseException as error:
            self.crew.fail(error)
            raise
        finally:
            self._busy_seconds += (held := time.monotonic() - began)
            self.crew.meter.add("backpressure_seconds", held)

    def _observe_newest(self, batch: Batch, newest: int | None, now: float) -> int:
        """The tick by which windows may now close."""
        self._watermark.observe(batch.partition, newest, now, batch.caught_up)
        self._reached = max(self._reached, BEFORE_ALL if newest is None else newest + 1)
        return self._advanced_watermark(now) + 1

    def _advanced_watermark(self, now: float) -> int:
        if (value := self._watermark.advance(now)) > BEFORE_ALL:
            self.crew.meter.set("watermark_timestamp_seconds", value / TICKS_PER_SECOND)
        return value

    def _count(self, name: Literal["rows", "late", "rejected"], rows: int) -> None:
        setattr(self.counts, name, getattr(self.counts, name) + rows)
        self.crew.meter.add("rows_in" if name == "rows" else f"rows_{name}", rows)

    def _announce(self, model: Model) -> None:
        self.counts.models += 1
        self.crew.meter.published(model)
        self._outputs.send("models", model)

    def _saved_intake(self) -> State:
        names, encoding = self._intake.features
        progress = {"reached": self._reached, "watermark": self._watermark.saved()}
        return {"width": self._intake.width, "names": names, "encoding": encoding.saved()} | progress

    def _restore_intake(self, state: State) -> None:
        self.expect(state["width"], Features(state["names"], Encoding.restored(state.get("encoding"))))
        self.counts, self._reached = Counts(**state["counts"]), state["reached"]
        self._watermark.restore(state["watermark"], time.monotonic())
