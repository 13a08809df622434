"""Windows over files, with checkpoints."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hybridpca.core.model import Model
from hybridpca.errors import CheckpointError
from hybridpca.sinks.outlets import AlarmOutlet, Sink
from hybridpca.sources.reading import Loaded
from hybridpca.sources.splits import Block, Split
from hybridpca.store.state import State
from hybridpca.stream.file_jobs import FileJob
from hybridpca.stream.lanes import InFlight
from hybridpca.stream.learner import Learner
from hybridpca.stream.monitor import Monitor
from hybridpca.stream.monitored_replay import MonitoredReplay
from hybridpca.stream.output_rows import alarm_table
from hybridpca.stream.plan import Plan
from hybridpca.stream.rebaseline import RebaselineRequests
from hybridpca.stream.recovery import Keeper, Unkept
from hybridpca.stream.replay import Replay
from hybridpca.stream.spool import EventSpool, TableSpool
from hybridpca.stream.time_order import TimeOrder, is_sorted, without_places
from hybridpca.stream.versions import Versions


class _Mark(NamedTuple):
    """The start of a split: how many splits, bytes and rows come before it."""

    split: int = 0
    file_bytes: int = 0
    row: int = 0


class AlarmRows:
    """Passes output rows on, and those that alarm to the outlet too."""

    def __init__(self, alarms: AlarmOutlet | None, job: str, write: Callable[[pa.Table], None] | None) -> None:
        self.count = 0
        self._alarms, self._job, self._write = alarms, job, write

    def write(self, table: pa.Table) -> None:
        if self._alarms and len(rows := np.flatnonzero(table["alarm"])):
            ids = [f"{self._job}/{self.count + row}" for row in rows.tolist()]
            self._alarms.write(alarm_table(ids, without_places(table.take(rows))))
        self.count += len(table)
        if self._write:
            self._write(table)


class FileRun(FileJob):
    # Set to take the first rows as a new normal.
    rebaseline: threading.Event | None = None

    def run(
        self,
        plan: Plan,
        keeper: Keeper | Unkept,
        versions: Versions,
        state: State | None,
        sink: Sink | None,
        alarms: AlarmOutlet | None,
    ) -> bool:
        """Whether the input has ended. Otherwise the job has been asked to stop or regroup, and has a checkpoint."""
        source, self._keeper, self._lags = self._source, keeper, plan.spec.lags
        with ExitStack() as stack:
            self._sorted = state["sorted"] if state else plan.window.by_count or self._is_sorted()
            order = None if self._sorted else stack.enter_context(closing(TimeOrder(source.size)))
            for block in self._unless_ending(source.splits() if order else (), "Sorting by time"):
                assert order is not None
                order.add(Block(self.crew.workers.fetch(block.rows), block.labels))
            if self._keeper.ending:
                return False
            stack.callback(self.crew.stop_lanes)
            self._events = EventSpool(self._report)
            write = (order.hold_output if order else sink.write) if sink else None
            self._rows = TableSpool(write) if write and isinstance(keeper, Keeper) else None
            self._out = AlarmRows(alarms, versions.job, self._rows.write if self._rows else write)
            splits = order.splits if order else source.splits
            self._build(plan, versions, alarms, bool(sink or alarms), lambda: self._blocks(splits(), None, self._lags))
            if not self._replay_from(splits(), self._restore(state, versions) if state else _Mark()):
                return False
            self._replay.finish()
            if self._monitor is not None:
                self._monitor.close()
            self._scorer.drain()
            self._keeper.drain()
            if order and sink:
                order.release_output(sink.write)
        self._outcome.rows, self._outcome.thin_windows = self._replay.rows, self._learner.thin_windows
        return True

    def _is_sorted(self) -> bool:
        return is_sorted(self._unless_ending(self._source.splits(only_times=True), "Checking"))

    def _unless_ending(self, splits: Iterable[Split], stage: str) -> Iterator[Loaded]:
        for block in self._blocks(splits, stage):
            self._keeper.watch()
            if self._keeper.ending:
                return
            yield block

    def _build(
        self,
        plan: Plan,
        versions: Versions,
        alarms: AlarmOutlet | None,
        scored: bool,
        read_again: Callable[[], Iterator[Loaded]],
    ) -> None:
        source, workers, score = self._source, self.crew.workers, None

        def publish(model: Model) -> Model:
            return self._record(versions.publish(model))

        self._learner = Learner(plan, source.width, source.columns.features, self.crew, self._router.groups, publish)
        self._alarms, self._monitor = alarms, None
        if scored:
            score = partial(
                self._score, self._output(plan.output_width(source.width), plan.watch is not None), self._out.write
            )
        parts = plan, self._learner, workers, InFlight(workers, 1), versions, score, read_again
        if plan.watch:
            self._monitor = Monitor(
                plan, self._learner, RebaselineRequests(versions, plan.init, self.rebaseline), self._events.report
            )
        self._replay = (
            MonitoredReplay(self._monitor, self._scorer, self._stamps, *parts) if self._monitor else Replay(*parts)
        )

    def _replay_from(self, splits: Iterator[Split], first: _Mark) -> bool:
        if sum(split.file_bytes for split in islice(splits, first.split)) != first.file_bytes:
            raise CheckpointError("The input is not cut as its checkpoint has it. Start a new job with --no-resume.")
        self._progress("Running", first.file_bytes)
        replay, keeper, marks, row = self._replay, self._keeper, deque([first]), first.row

        def interrupted() -> bool:
            keeper.watch()
            return keeper.due or keeper.ending

        for block in self._blocks(splits, "Running", self._lags):
            marks.append(_Mark(first.split + block.splits_before, first.file_bytes + block.bytes_before, row))
            row += block.n_rows
            while replay.rows < row:
                replay.take(block.cut(self.crew.workers, block.n_rows - (row - replay.rows), None), interrupted)
                # The rows that give the next one its lags are read again.
                while len(marks) > 1 and marks[1].row <= replay.rows - self._lags:
                    marks.popleft()
                if (ending := keeper.ending) or keeper.due:
                    keeper.save(self._saved(marks[0]))
                if ending:
                    keeper.drain()
                    return False
        return True

    def _saved(self, mark: _Mark) -> State:
        return {
            "mark": mark,
            "sorted": self._sorted,
            "replay": self._replay.saved(),
            "learner": self._learner.saved(),
            "monitor": self._monitor and self._monitor.saved(),
            "events": self._events.saved(),
            "output": self._scorer.afterwards(self._saved_output),
        }

    def _saved_output(self) -> State:
        if self._alarms:
            self._alarms.flush()
        return {"count": self._out.count, "parts": self._rows.saved() if self._rows else []}

    def _restore(self, state: State, versions: Versions) -> _Mark:
        self._learner.restore(state["learner"], versions.adopt)
        self._replay.restore(state["replay"])
        self._outcome.model, self._out.count = self._learner.newest, state["output"]["count"]
        if self._monitor is not None:
            self._monitor.restore(state["monitor"])
        self._events.restore(state["events"])
        if self._rows:
            self._rows.restore(state["output"]["parts"])
        return _Mark(*state["mark"])
