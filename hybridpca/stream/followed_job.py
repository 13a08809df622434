"""A job on a source that never ends, such as a Kafka topic. It runs until it is stopped, and resumes where it was."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from hybridpca.cluster.routing import make_router
from hybridpca.cluster.workers import ClusterSpec
from hybridpca.core.meter import NO_METER, Meter
from hybridpca.core.rows import Names
from hybridpca.sources.columns import Columns
from hybridpca.sources.feeds import Chunk, Log, Positions, Reading
from hybridpca.sources.ids import MESSAGE_KEY, Ids
from hybridpca.sources.times import horizon
from hybridpca.store.state import State
from hybridpca.stream.batch import Batch, ScoredBatch
from hybridpca.stream.hashing_job import HashingJob, UnwindowedJob
from hybridpca.stream.incidents import Event
from hybridpca.stream.interleave import Interleaver
from hybridpca.stream.keyed_job import KeyedJob
from hybridpca.stream.lanes import Crew
from hybridpca.stream.outbox import Destinations, Labelling, Outbox
from hybridpca.stream.output_rows import OutputRows
from hybridpca.stream.outputs import Channel
from hybridpca.stream.plan import HashingPlan, Plan
from hybridpca.stream.recovery import Keeper, Recovery, result_of
from hybridpca.stream.resumable import ResumableJob
from hybridpca.stream.versions import Versions
from hybridpca.windows.watermark import BEFORE_ALL

type Job = ResumableJob | KeyedJob | UnwindowedJob

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_COMMIT_SECONDS = 0.5
# Rows are taken for this long at most before the source, the clock and the checkpoints get their turn.
_TURN_SECONDS = 0.2
_IDLE_MARGIN_SECONDS = 5
_FEW_LETTERS = 100
_MOSTLY_REFUSED = " If the first messages were not typical, begin after them with --no-resume and --start."


class Face(Protocol):
    """The command or the streamz pipeline that a job works for."""

    # Unless the job takes rows where they were read, they come to the driver and go through this.
    relay: Callable[[Batch, Names | None], None] | None
    rebaseline: threading.Event

    def started(self, job: Job, crew: Crew, columns: Columns, resumed: bool) -> None:
        """Called for each attempt."""

    def wanted(self, channel: Channel) -> bool: ...

    def send(self, channel: Channel, item: object) -> None: ...

    def settle(self, job: Job) -> None:
        """Return when all that the job has sent out is safe with its consumers."""


@dataclass(frozen=True)
class FollowedJob:
    log: Log
    plan: Plan | HashingPlan | None
    recovery: Recovery
    face: Face
    cluster: ClusterSpec
    routing: str = "rescale"
    to: Destinations = field(default_factory=Destinations)
    until_caught_up: bool = False
    meter: Meter = NO_METER

    def run(self) -> None:
        recovery = self.recovery
        recovery.claim(self.plan, self.log.settings, self.log.begin)
        if "layout" not in recovery.start:
            waiting = None if self.until_caught_up else recovery.stop
            if (layout := recovery.run(partial(self.log.layout, recovery.start["source"], waiting))) is None:
                return
            self._check(Columns.restored(layout["columns"]))
            recovery.amend(layout=layout)
        recovery.expect_checkpoints()
        while recovery.run(self._attempt):
            pass

    def _check(self, columns: Columns) -> None:
        selection = columns.selection
        if self.plan is not None and self.face.relay is None:
            output = OutputRows(self.plan.output_width(selection.width), alarms=True)
            output.check_labels(selection.labels, taken=(*self.log.origin, MESSAGE_KEY, "kafka_time", "alarm_id"))

    def _attempt(self) -> bool:
        """Whether another is needed, on other groups."""
        with ExitStack() as stack:
            # An alarm must not wait while the cores are busy with learning.
            crew = stack.enter_context(
                closing(Crew(self.cluster.open(yielding=self.to.alarms is not None), self.meter))
            )
            return self.recovery.resume(partial(_Attempt, self, crew, stack)).run()


class _Attempt:
    """The job on one set of workers and partitions, from one checkpoint."""

    def __init__(self, of: FollowedJob, crew: Crew, stack: ExitStack, versions: Versions, state: State | None) -> None:
        start, workers = of.recovery.start, crew.workers
        self._of, self._crew = of, crew
        self._columns = columns = Columns.restored(start["layout"]["columns"])
        plan = of.plan and replace(of.plan, init=start["init"])
        self._window = plan.window if isinstance(plan, Plan) else None
        self._key = (columns.selection.key or MESSAGE_KEY) if isinstance(plan, Plan) and plan.keyed else None
        self._repeating = False
        positions = dict(state["positions"]) if state else {}
        reading = Reading(
            start["job"], of.recovery.store.folder, start["source"], start["layout"], positions, workers, of.routing
        )
        with ExitStack() as opened:
            self._feed = feed = opened.enter_context(closing(of.log.open(reading)))
            count = len(feed.partitions)
            self._order = Interleaver(self._window if feed.interleaved else None)
            monitors = isinstance(plan, Plan) and plan.watch is not None
            labelling = Labelling(
                of.log.name,
                of.log.origin,
                columns,
                monitors,
                feed.interleaved or bool(columns.selection.time),
                self._key is not None,
            )
            outbox = Outbox(of.to, labelling, crew, start["job"], count, of.recovery.stop)
            self._outbox = opened.enter_context(closing(outbox))
            self._job: Job = UnwindowedJob()
            if isinstance(plan, Plan):
                self._job = (KeyedJob if plan.keyed else ResumableJob)(
                    plan, count, crew, make_router(of.routing, count, workers.hosts), versions, self, of.face.rebaseline
                )
            elif plan is not None:
                self._job = HashingJob(plan, count, crew, versions, self)
            if state:
                self._order.restore(state["order"])
            if state and state["job"]:
                self._job.restore(state["job"])
            elif of.face.relay is None:
                self._job.expect(columns.selection.width, columns.features)
            stack.enter_context(opened.pop_all())
        # The lanes must have ended before what they write to is closed.
        stack.callback(crew.stop_lanes)
        self._keeper = Keeper(of.recovery, crew, self._job.poll_requests)
        self._committed_at, self._ended_at = time.monotonic(), float("inf")
        of.face.started(self._job, crew, columns, resumed=state is not None)

    def run(self) -> bool:
        job, feed, keeper = self._job, self._feed, self._keeper
        busy = finished = False
        while not finished:
            keeper.watch()
            feed.poll(0 if busy else _POLL_SECONDS, job.scoring_model if self._of.face.relay is None else None)
            if keeper.ending or feed.grown:
                break
            job.hear({number: state.caught_up for number, state in feed.partitions.items()})
            job.keep_open_from(feed.earliest_to_come)
            busy = self._take_turn()
            job.tick()
            if self._crew.meter and (lag := feed.lag) is not None:
                self._crew.meter.set("kafka_lag_messages", lag)
            finished = self._of.until_caught_up and self._caught_up()
            if keeper.due and not finished:
                self._checkpoint(force=False)
            elif time.monotonic() - self._committed_at >= _COMMIT_SECONDS and job.release(force=False):
                self._commit(at_checkpoint=False)
        self._checkpoint(force=finished)
        keeper.drain()
        return not (finished or self._of.recovery.stop.is_set())

    def wanted(self, channel: Channel) -> bool:
        to = self._of.to
        ours = {"scores": to.rows or to.alarms or to.online, "events": to.events}.get(channel)
        return ours is not None or self._of.face.wanted(channel)

    def send(self, channel: Channel, item: object) -> None:
        if isinstance(item, ScoredBatch):
            self._outbox.add_scores(item)
        if self._of.face.wanted(channel):
            self._of.face.send(channel, _for_users(item) if isinstance(item, Batch | ScoredBatch) else item)

    def prepare_event(self, event: Event) -> Callable[[], None]:
        repeated = self._repeating

        def send() -> None:
            if not repeated:
                self._outbox.add_event(event)
            self.send("events", event)

        return send

    def _take_turn(self) -> bool:
        """Whether rows may be left."""
        deadline = time.monotonic() + _TURN_SECONDS
        while time.monotonic() < deadline:
            chunks = self._order.next_chunks(self._feed.partitions, horizon(), self._job.hold_from)
            if not sum(map(self._take, chunks)):
                return False
        return True

    def _take(self, chunk: Chunk) -> bool:
        job = self._job
        job.counts.empty += chunk.empty
        if letters := chunk.refused:
            before, job.counts.refused = job.counts.refused, job.counts.refused + len(letters)
            self._crew.meter.add("dead_letters", len(letters))
            # Ever more seldom.
            if before.bit_length() < job.counts.refused.bit_length():
                hint = _MOSTLY_REFUSED * (job.counts.refused > max(job.counts.rows + len(chunk.rows), _FEW_LETTERS))
                log.warning("Dead letters so far: %d. The last: %s%s", job.counts.refused, letters["reason"][-1], hint)
            job.after_scores(partial(self._outbox.add_refused, chunk.partition, letters))
        if add_raw_rows := self._outbox.raw_rows_of(chunk):
            job.after_scores(add_raw_rows)
        # The events of the rows that a replay goes over again are out already.
        known = self._outbox.rows_with_events_out(chunk)
        if 0 < known < len(chunk.rows):
            job.keep_open_from(BEFORE_ALL)
            head, chunk = chunk.split(known)
            self._give(head, repeated=True)
            known = 0
        if len(chunk.rows):
            job.keep_open_from(self._feed.earliest_to_come)
            self._give(chunk, repeated=known > 0)
        return True

    def _give(self, chunk: Chunk, repeated: bool) -> None:
        job, relay = self._job, self._of.face.relay
        keys = None if self._key is None else chunk.ids.values(self._key)
        batch = Batch(chunk.rows, chunk.times, chunk.partition, chunk.ids, keys, caught_up=False)
        # A job with keys raises events only when it sends the rows that it has gathered.
        if repeated and self._key:
            job.release(force=False)
        self._repeating = repeated
        if relay is None:
            job.accept(batch)
        else:
            relay(_for_users(replace(batch, X=chunk.rows.take())), self._columns.names)
        if repeated and self._key:
            job.release(force=False)
        self._repeating = False

    def _caught_up(self) -> bool:
        if not self._feed.reached_end:
            return False
        self._ended_at = min(self._ended_at, time.monotonic())
        patience = self._window.idle_seconds + _IDLE_MARGIN_SECONDS if self._window else 0
        return not self._job.awaits_idleness() or time.monotonic() > self._ended_at + patience

    def _commit(self, at_checkpoint: bool) -> tuple[Positions, Any]:
        self._committed_at = time.monotonic()
        positions = {number: state.position for number, state in self._feed.partitions.items()}
        return positions, self._job.after_scores(partial(self._outbox.commit, positions, at_checkpoint))

    def _checkpoint(self, force: bool) -> None:
        """Unless rows still wait for a first model. The job would then start over, which takes no time."""
        if not self._job.release(force):
            return
        saved, (positions, committed) = self._job.saved(), self._commit(at_checkpoint=True)
        self._of.face.settle(self._job)

        def finish_outputs() -> None:
            for finish in result_of(committed):
                finish()

        state = {"positions": list(positions.items()), "order": self._order.saved(), "job": saved}
        self._keeper.save(state, finish_outputs, partial(self._feed.acknowledge, positions))


def _for_users(batch: Any) -> Any:
    return replace(batch, ids=np.asarray(batch.ids)) if isinstance(batch.ids, Ids) else batch
