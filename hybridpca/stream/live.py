"""A live job: micro-batches in; models, scores and late rows out."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np

from hybridpca.cluster.routing import ByKey, Router
from hybridpca.cluster.tally import Tally
from hybridpca.cluster.workers import Ref
from hybridpca.core.buffers import Recycler
from hybridpca.core.model import Model
from hybridpca.core.rows import Array, block_rows, require_finite, working_dtype
from hybridpca.stream.batch import Batch, Intake, Labels, rows_of
from hybridpca.stream.lanes import Crew, InFlight
from hybridpca.stream.learner import Learner
from hybridpca.stream.live_scores import LiveScores, Sent
from hybridpca.stream.plan import Plan
from hybridpca.stream.rounds import UNLEARNED, Round, only_pane
from hybridpca.stream.versions import Versions
from hybridpca.windows.watermark import AFTER_ALL, BEFORE_ALL, Watermark
from hybridpca.windows.window import TICKS_PER_SECOND, to_ticks

log = logging.getLogger(__name__)

Channel: TypeAlias = Literal["models", "scores", "late", "rejected"]

_MOST_SECONDS_AHEAD = 3600
_FOLDED_BYTES_SENT = 16 << 20


class Outputs(Protocol):
    def wanted(self, channel: Channel) -> bool: ...

    def send(self, channel: Channel, item: object) -> None: ...


@dataclass
class Counts:
    rows: int = 0
    late: int = 0
    rejected: int = 0
    models: int = 0


class LiveJob:
    """Safe to call from several threads. Bad input is refused whole; any other failure ends the job."""

    def __init__(
        self,
        plan: Plan,
        partitions: int | None,
        crew: Crew,
        router: Router,
        versions: Versions,
        outputs: Outputs,
    ) -> None:
        self.counts = Counts()
        self._plan = plan
        self._crew = crew
        self._router = router
        self._versions = versions
        self._outputs = outputs
        self._intake = Intake(not plan.window.by_count, isinstance(router, ByKey), partitions, plan.init)
        self._watermark = Watermark(partitions or 0, plan.window.out_of_order, plan.window.idle_seconds)
        self._in_flight = InFlight(crew.workers)
        self._lock = threading.RLock()
        self._busy_seconds = 0.0
        self._round: Round | None = None
        self._recycler = Recycler(2 * len(crew.workers.hosts))
        self._reached = BEFORE_ALL
        self._receipts: deque[tuple[int, Callable[[], None]]] = deque()

    @property
    def starting_model(self) -> Model | None:
        starting = self._scores.starting if self._intake.settled else None
        return starting.result() if starting else None

    def accept(self, item: Any, receipt: Callable[[], None] | None = None) -> None:
        """Take one batch. `receipt` is called once its scores and all its windows' models have gone out."""
        with self._lock:
            self._crew.raise_failure()
            batch = self._intake.check(item)
            # Folding reads every value, so it serves as the check too.
            folded = self._fold_whole(batch)
            if folded is None:
                require_finite(batch.X)
            if len(batch.X) and not self._intake.settled:
                self._start(batch.X.shape[1])
            with self._working() as now:
                self._take(batch, now, receipt, folded)

    def tick(self) -> None:
        """Do what time alone brings about: send waiting rows to be scored, and pass over idle partitions."""
        if self._intake.settled and self._crew.failure is None and self._lock.acquire(blocking=False):
            try:
                with self._working() as now:
                    until = self._reached if self._plan.window.by_count else self._watermark.advance(now) + 1
                    # While the workers are busy, rows are better gathered into larger blocks.
                    if self._scores.scorer.idle:
                        self._score_waiting({})
                    self._advance(until)
            finally:
                self._lock.release()

    def flush(self) -> None:
        """Close every window, and wait until all has gone out."""
        with self._lock, self._working():
            if self._intake.settled:
                self._send()
                self._scores.release(force=True)
                self._advance(AFTER_ALL)
                self._in_flight.drain()
                self._learner.lane.drain()
                self._scores.scorer.drain()
            for _, receipt in self._receipts:
                receipt()

    @contextmanager
    def _working(self) -> Iterator[float]:
        """Yields the time on a clock that stops while the job works, so that backpressure makes nobody idle."""
        self._crew.raise_failure()
        began = time.monotonic()
        try:
            yield began - self._busy_seconds
        except BaseException as error:
            self._crew.fail(error)
            raise
        finally:
            self._busy_seconds += time.monotonic() - began

    def _start(self, width: int) -> None:
        names, groups = self._intake.names, self._router.groups
        self._learner = Learner(self._plan, width, names, self._crew, groups, self._publish)
        self._scores = LiveScores(
            self._plan,
            width,
            self._crew,
            self._learner,
            self._versions,
            lambda s: self._outputs.send("scores", s),
        )
        self._intake.settle(width)

    def _publish(self, model: Model) -> Model:
        published = self._versions.publish(model)
        self.counts.models += 1
        self._outputs.send("models", published)
        return published

    def _ticks(self, batch: Batch) -> Array:
        if self._plan.window.by_count or not len(batch.X):
            return np.arange(self.counts.rows, self.counts.rows + len(batch.X))
        return to_ticks(batch.times)

    def _fold_whole(self, batch: Batch) -> Tally | None:
        if self._plan.spec.solver != "sketch" or not self._intake.settled or not len(batch.X):
            return None
        ticks = self._ticks(batch)
        if ticks.max() > _horizon() or self._piece_rows(batch.X, 0, int(ticks[0])) < len(ticks):
            return None
        return self._fold(batch.X, ticks)

    def _fold(self, rows: Array, ticks: Array) -> Tally | None:
        """The pane that has taken all of `rows` into its sketch at once, if one has."""
        first = only_pane(ticks, self._plan.window.pane)
        pane = None if first is None else self._learner.panes.held(first)
        return pane if pane is not None and pane.fold_here(rows) else None

    def _take(self, batch: Batch, now: float, receipt: Callable[[], None] | None, folded: Tally | None) -> None:
        count, ticks = len(batch.X), self._ticks(batch)
        if self._plan.window.by_count:
            until = self._reached = self.counts.rows + count
        else:
            ticks, newest = self._ticks_to_learn(batch, ticks) if count else (ticks, None)
            self._watermark.observe(batch.partition, newest, now, batch.caught_up)
            self._reached = max(self._reached, BEFORE_ALL if newest is None else newest + 1)
            until = self._watermark.advance(now) + 1
        self.counts.rows += count
        start, earliest_left = 0, None
        while start < count:
            stop = start + self._piece_rows(batch.X, start, int(ticks[start]))
            piece = batch if stop - start == count else rows_of(batch, slice(start, stop))
            if piece is not batch and self._plan.spec.solver == "sketch":
                folded = self._fold(piece.X, ticks[start:stop])
            self._stage(piece, ticks[start:stop], folded)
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
        horizon, earliest = _horizon(), self._learner.panes.earliest_open
        if newest is not None and newest <= horizon and ticks.min() >= earliest:
            return ticks, newest
        late, rejected = ticks < earliest, ticks > horizon
        if rejected.any() and not self.counts.rejected:
            log.warning("Rows stamped over an hour ahead of the clock are not learned. Are the times in UTC?")
        self.counts.late += int(late.sum())
        self.counts.rejected += int(rejected.sum())
        aside: dict[Channel, Array] = {"late": late, "rejected": rejected}
        for channel, chosen in aside.items():
            if chosen.any() and self._outputs.wanted(channel):
                self._outputs.send(channel, rows_of(batch, chosen))
        newest = None if rejected.all() else int(ticks[~rejected].max())
        return np.where(late | rejected, UNLEARNED, ticks), newest

    def _piece_rows(self, rows: Array, start: int, tick: int) -> int:
        """How many rows can be taken before a block is full or a model is due."""
        most = min(len(rows) - start, block_rows(rows.shape[1], working_dtype(rows.dtype)))
        if self._plan.window.by_count:
            most = min(most, self._plan.window.first_end_after(tick) - tick)
        return min(most, self._learner.refresh.rows_left)

    def _stage(self, piece: Batch, ticks: Array, folded: Tally | None) -> None:
        rows, dtype, workers = piece.X, working_dtype(piece.X.dtype), self._crew.workers
        dealt = self._router.deal(piece.partition if len(workers.hosts) > 1 else 0, piece.keys)
        scored = self._outputs.wanted("scores")
        self._learner.refresh.count(int(np.count_nonzero(ticks != UNLEARNED)))
        if folded is not None:
            if tasks := folded.send_folded(int(np.min(dealt)), _FOLDED_BYTES_SENT):
                self._in_flight.add(tasks)
            if not scored:
                return
            ticks = np.full(len(rows), UNLEARNED)
        if self._round and (self._round.dtype != dtype or not self._round.has_room(dealt, len(rows))):
            self._send()
        labels = None
        if scored:
            labels = Labels(len(rows), piece.times, piece.ids, piece.partition)
            self._scores.note(rows)
        else:
            self._score_waiting({})
        self._round = self._round or Round(rows.shape[1], dtype, self._recycler)
        self._round.add(rows, ticks, dealt, labels)
        if workers.inline:
            self._score_waiting({})

    def _score_waiting(self, on_workers: dict[int, Ref]) -> None:
        """Score the round's unscored rows. Blocks that are not yet `on_workers` go on filling, to be learned whole."""
        if self._round is None or not self._round.unscored.labels:
            return
        labels, places_by_worker = self._round.take_unscored()
        sent = []
        for worker, parts in places_by_worker.items():
            places, block = np.concatenate(parts), on_workers.get(worker)
            if block is None:
                block = self._crew.workers.put(self._round.blocks[worker].rows[-len(places) :], worker)
            sent.append(Sent(worker, block, places))
        self._scores.submit(sent, labels)

    def _advance(self, until: int) -> None:
        learner = self._learner
        if until < learner.panes.next_end and not learner.refresh.due:
            return
        self._send(until)
        learner.close_windows(until)
        learner.refresh_if_due(min(self._reached, until) if self._plan.window.by_count else self._reached)
        ready = []
        while self._receipts and self._receipts[0][0] <= learner.panes.earliest_open:
            ready.append(self._receipts.popleft()[1])
        if ready:
            self._scores.release(force=True)
            learner.lane.submit(_acknowledge, self._scores.scorer.last, ready)

    def _send(self, until: int = BEFORE_ALL) -> None:
        """Send the round to the workers, closing windows that end by `until` as soon as they have their rows."""
        if (held := self._round) is None:
            return
        sent = {worker: self._crew.workers.put(block.rows, worker) for worker, block in held.blocks.items()}
        self._score_waiting(sent)
        self._round = None
        pieces = [
            (pane, worker, selection, count)
            for worker, block in held.blocks.items()
            for pane, selection, count in block.by_pane(self._plan.window.pane)
        ]
        tasks: dict[int, list[Ref]] = {}
        for pane, worker, selection, count in sorted(pieces, key=lambda piece: piece[0]):
            self._learner.close_windows(min(until, pane))
            tasks[worker] = self._learner.panes.at(pane).add(worker, sent[worker], selection, count)
        for last in tasks.values():
            self._in_flight.add(last)


def _horizon() -> int:
    return int((time.time() + _MOST_SECONDS_AHEAD) * TICKS_PER_SECOND)


def _acknowledge(last_scores: Any, receipts: list[Callable[[], None]]) -> None:
    last_scores.result().result()
    for receipt in receipts:
        receipt()
