"""A live job: micro-batches in; models, scores and late rows out."""

import logging
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from hybridpca.cluster.tally import Tally
from hybridpca.core.model import Model
from hybridpca.core.rows import Array, block_rows, has_gaps, working_dtype
from hybridpca.sources.shelves import HeldRows
from hybridpca.sources.times import horizon
from hybridpca.stream.batch import Batch, Labels, rows_of
from hybridpca.stream.clocked import ClockedJob
from hybridpca.stream.feeder import Feeder
from hybridpca.stream.incidents import Event
from hybridpca.stream.learner import Learner
from hybridpca.stream.live_scores import LiveScores
from hybridpca.stream.monitor import Monitor, Rows, Verdict
from hybridpca.stream.outputs import Channel
from hybridpca.stream.rebaseline import RebaselineRequests
from hybridpca.stream.rounds import UNLEARNED, only_pane
from hybridpca.stream.scorer import scored
from hybridpca.stream.sequences import Lagger
from hybridpca.windows.panes import Panes
from hybridpca.windows.watermark import AFTER_ALL
from hybridpca.windows.window import to_ticks

log = logging.getLogger(__name__)


_FOLDED_BYTES_SENT = 16 << 20


class LiveJob(ClockedJob):
    _monitor: Monitor | None = None

    @property
    def starting_model(self) -> Model | None:
        starting = self._scores.starting if self._intake.settled else None
        return starting.result() if starting else None

    @property
    def scoring_model(self) -> Model | None:
        scoring = self._intake.settled and (self._monitor or self._outputs.wanted("scores"))
        return self._scores.current_model() if scoring and not self._plan.spec.lags else None

    def accept(self, item: Any, receipt: Callable[[], None] | None = None) -> None:
        """Take one batch. `receipt` is called once its scores and all its windows' models have gone out."""
        arrived = time.monotonic()
        with self._lock:
            self.crew.raise_failure()
            batch, self._arrived = self._intake.check(item), arrived
            # Folding reads every value, so it serves as the check too.
            folded = None if (held := isinstance(batch.X, HeldRows)) else self._fold_whole(batch)
            incomplete = batch.X.incomplete if held else folded is None and has_gaps(batch.X)
            if len(batch.X) and not self._intake.settled:
                self._start(batch.X.shape[1])
            if incomplete:
                self._learner.expect_gaps()
            with self._working() as now:
                self._take(batch, now, receipt, folded)
            if len(batch.X) and not self._outputs.wanted("scores"):
                self.crew.meter.passed(arrived, batch.times)

    def poll_requests(self) -> None:
        if self._monitor is not None:
            self._monitor.requests.look()
        self._versions.look_for_pin()

    def tick(self) -> None:
        """Do what time alone brings about: send waiting rows to be scored, and pass over idle partitions."""
        if self._intake.settled and self.crew.failure is None and self._lock.acquire(blocking=False):
            try:
                with self._working() as now:
                    until = self._reached if self._plan.window.by_count else self._advanced_watermark(now) + 1
                    # While the workers are busy, rows are better gathered into larger blocks.
                    if self._scores.scorer.idle:
                        self._feeder.score_waiting({})
                    if self._monitor is not None:
                        self._monitor.act()
                    self._advance(until)
            finally:
                self._lock.release()

    def drain(self) -> None:
        with self._lock:
            if self._intake.settled:
                self._feeder.in_flight.drain()
                self._learner.lane.drain()
                self._scores.scorer.drain()

    def flush(self) -> None:
        """Close every window, and wait until all has gone out."""
        with self._lock, self._working():
            if self._intake.settled:
                self._feeder.send()
                self._scores.release(force=True)
                if self._monitor is not None:
                    self._monitor.close()
                self._advance(AFTER_ALL)
                self.drain()
                self._feeder.free_buffers()
            for _, receipt in self._receipts:
                receipt()

    def _panes(self) -> Panes[Any]:
        return self._learner.panes

    def _send_waiting(self) -> None:
        self._feeder.send()

    def _start(self, width: int) -> None:
        features, groups = self._intake.features, self._router.groups
        self._versions.look_for_pin()
        self._learner = Learner(self._plan, width, features, self.crew, groups, self._publish)
        self._scores = LiveScores(
            self._plan,
            width,
            self.crew,
            self._learner,
            self._versions,
            lambda s: self._outputs.send("scores", s),
        )
        self._feeder = Feeder(self.crew.workers, self._learner, self._scores, self._plan.window.pane)
        self._lagger = Lagger(self._plan.spec.lags, width)
        if self._plan.watch is not None:
            requests = RebaselineRequests(self._versions, self._plan.init, self._rebaseline)
            self._monitor = Monitor(self._plan, self._learner, requests, self._report, self._feeder.send)
        self._intake.settle(width)

    def _report(self, event: Event) -> None:
        if self._outputs.wanted("events"):
            self._scores.scorer.afterwards(self._outputs.prepare_event(event))

    def _publish(self, model: Model) -> Model:
        self._announce(published := self._versions.publish(model))
        return published

    def _ticks(self, batch: Batch) -> Array:
        if self._plan.window.by_count or not len(batch.X):
            return np.arange(self.counts.rows, self.counts.rows + len(batch.X))
        return to_ticks(batch.times)

    def _fold_whole(self, batch: Batch) -> Tally | None:
        plan = self._plan
        if plan.spec.solver != "sketch" or plan.spec.lags or plan.watch or not self._intake.settled or not len(batch.X):
            return None
        ticks = self._ticks(batch)
        if ticks.max() > horizon() or self._piece_rows(batch.X, 0, int(ticks[0])) < len(ticks):
            return None
        return self._fold(batch.X, ticks)

    def _fold(self, rows: Array, ticks: Array) -> Tally | None:
        """The pane that has taken all of `rows` into its sketch at once, if one has."""
        first = only_pane(ticks, self._plan.window.pane)
        pane = None if first is None else self._learner.panes.held(first)
        return pane.learned if pane is not None and pane.learned.fold_here(rows) else None

    def _take(self, batch: Batch, now: float, receipt: Callable[[], None] | None, folded: Tally | None) -> None:
        count, ticks = len(batch.X), self._ticks(batch)
        if self._plan.window.by_count:
            until = self._reached = self.counts.rows + count
        else:
            ticks, newest = self._ticks_to_learn(batch, ticks) if count else (ticks, None)
            until = self._observe_newest(batch, newest, now)
        self._count("rows", count)
        start, earliest_left = 0, None
        while start < count:
            stop = start + self._piece_rows(batch.X, start, int(ticks[start]))
            if self._monitor is not None:
                stop = start + self._monitor.rows_to_judge(ticks[start:stop])
            piece = batch if stop - start == count else rows_of(batch, slice(start, stop))
            self._take_piece(piece, ticks[start:stop], folded)
            start = stop
            if start < count:
                # Windows close between the pieces of a large batch, or all its panes would be held at once.
                if earliest_left is None:
                    earliest_left = np.minimum.accumulate(ticks[::-1])[::-1]
                self._advance(min(until, int(earliest_left[start])))
        if receipt is not None:
            self._receipts.append((self._reached, receipt))
        if self._intake.settled:
            self._advance(until)

    def _ticks_to_learn(self, batch: Batch, ticks: Array) -> tuple[Array, int | None]:
        """The rows' ticks, with late and rejected rows set aside, and the newest tick that can be believed."""
        newest: int | None = int(ticks.max())
        latest, earliest = horizon(), self._learner.panes.earliest_open
        if newest is not None and newest <= latest and ticks.min() >= earliest:
            return ticks, newest
        late, rejected = ticks < earliest, ticks > latest
        if rejected.any() and not self.counts.rejected:
            log.warning("Rows stamped over an hour ahead of the clock are not learned. Are the times in UTC?")
        self._count("late", int(late.sum()))
        self._count("rejected", int(rejected.sum()))
        aside: dict[Channel, Array] = {"late": late, "rejected": rejected}
        for channel, chosen in aside.items():
            if chosen.any() and self._outputs.wanted(channel):
                self._outputs.send(channel, rows_of(batch, chosen))
        newest = None if rejected.all() else int(ticks[~rejected].max())
        return np.where(late | rejected, UNLEARNED, ticks), newest

    def _piece_rows(self, rows: Array, start: int, tick: int) -> int:
        """How many rows can be taken before a block is full or a model is due."""
        most = min(len(rows) - start, block_rows(self._learner.width, working_dtype(rows.dtype)))
        if self._plan.window.by_count:
            most = min(most, self._plan.window.first_end_after(tick) - tick)
        return min(most, self._learner.refresh.rows_left)

    def _take_piece(self, piece: Batch, ticks: Array, folded: Tally | None) -> None:
        rows, unready, doubted = piece.X, np.zeros(len(ticks), bool), None
        wanted, model = self._outputs.wanted("scores"), self.scoring_model if isinstance(rows, HeldRows) else None
        # Lags and the first model are made here.
        if isinstance(rows, HeldRows) and (self._plan.spec.lags or (wanted and model is None)):
            rows = rows.take()
        if self._plan.spec.lags:
            rows, unready = self._lagger.lag(rows, piece.partition, piece.keys)
        unlearned = unready
        labels = Labels(len(rows), piece.times, piece.ids, piece.partition, unready, self._arrived) if wanted else None
        self._learner.refresh.count(int(np.count_nonzero(ticks != UNLEARNED)))
        if self._monitor and (verdict := self._judge(self._monitor, piece, rows, ticks, unready)):
            self._feeder.score_waiting({})
            if labels is not None:
                self._scores.pass_on(verdict.scores, labels)
            else:
                self.crew.meter.scored(verdict.scores)
            labels, doubted, unlearned = None, verdict.doubted, ~(verdict.learned | verdict.doubted)
        ticks = np.where(unlearned, UNLEARNED, ticks) if unlearned.any() else ticks
        if isinstance(rows, HeldRows):
            if labels is not None and model is not None:
                self._feeder.score_waiting({})
                self._scores.score_held(rows, labels, model)
            self._feeder.stage(rows, ticks, rows.worker, None, doubted)
        else:
            self._deal(piece, rows, ticks, labels, doubted, folded)
        if self._monitor is not None:
            self._monitor.act()

    def _deal(
        self,
        piece: Batch,
        rows: Array,
        ticks: Array,
        labels: Labels | None,
        doubted: Array | None,
        folded: Tally | None,
    ) -> None:
        if folded is None and doubted is None and self._plan.spec.solver == "sketch":
            folded = self._fold(rows, ticks)
        dealt = self._router.deal(piece.partition if len(self.crew.workers.hosts) > 1 else 0, piece.keys)
        if folded is not None and (tasks := folded.send_folded(int(np.min(dealt)), _FOLDED_BYTES_SENT)):
            self._feeder.in_flight.add(tasks)
        if folded is None or labels is not None:
            self._feeder.stage(rows, ticks if folded is None else np.full(len(rows), UNLEARNED), dealt, labels, doubted)

    def _judge(self, monitor: Monitor, piece: Batch, rows: Array, ticks: Array, unready: Array) -> Verdict | None:
        """A monitor scores here and now, since the outcome decides what the workers get. None before it has a model."""
        stamps = ticks if piece.times is None else piece.times
        monitor.pinned = self._scores.pinned is not None
        monitor.begin(ticks[ticks != UNLEARNED], stamps)
        if (model := self._scores.ready_model()) is None:
            return None
        known = Rows(rows.__getitem__, ticks, stamps, unready, piece.partition, piece.keys)
        with self.crew.meter.timing("monitor"):
            return monitor.judge(model, scored(model, rows), known)

    def _advance(self, until: int) -> None:
        learner, until = self._learner, min(until, self._to_come)
        if until < learner.panes.next_end and not learner.refresh.due:
            return
        self._feeder.send(until)
        learner.close_windows(until)
        learner.refresh_if_due(min(self._reached, until) if self._plan.window.by_count else self._reached)
        ready = []
        while self._receipts and self._receipts[0][0] <= learner.panes.earliest_open:
            ready.append(self._receipts.popleft()[1])
        if ready:
            self._scores.release(force=True)
            learner.lane.submit(_acknowledge, self._scores.scorer.last, ready)


def _acknowledge(last_scores: Any, receipts: list[Callable[[], None]]) -> None:
    last_scores.result().result()
    for receipt in receipts:
        receipt()
