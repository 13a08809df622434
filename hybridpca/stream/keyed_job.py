"""A live job with a model for each key. Rows are gathered, and dealt by key to the workers that hold their jobs."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from hybridpca.cluster.memory import require_room_for_keys
from hybridpca.core.model import Model
from hybridpca.core.rows import Array, has_gaps, slabs, working_dtype
from hybridpca.errors import SettingError
from hybridpca.sources.shelves import HeldRows
from hybridpca.sources.times import horizon
from hybridpca.store.keys import key_text
from hybridpca.store.state import Part, State, part_of
from hybridpca.stream.batch import Batch, ScoredBatch, rows_of
from hybridpca.stream.clocked import ClockedJob
from hybridpca.stream.entities import Entities, Orders, Reply, Share, group_of
from hybridpca.stream.key_codes import KeyCodes, order_by_code
from hybridpca.stream.key_versions import KeyVersions, Start, opened, side_by_side
from hybridpca.stream.lanes import done
from hybridpca.stream.outputs import Channel
from hybridpca.stream.rebaseline import RebaselineRequests
from hybridpca.stream.scorer import assemble
from hybridpca.windows.panes import Panes
from hybridpca.windows.watermark import AFTER_ALL
from hybridpca.windows.window import to_ticks

# A key costs the same for one row as for hundreds, so a backlog is taken in large rounds.
_ROUND_BYTES, _ROUND_ROWS = 256 << 20, 1 << 20


def _round_rows(like: Array) -> int:
    return max(1, min(_ROUND_ROWS, _ROUND_BYTES // int(working_dtype(like.dtype).itemsize * like.shape[1])))


class KeyedJob(ClockedJob):
    """As `ResumableJob`. The keys share one watermark, so that the windows of a silent one close too."""

    starting_model: Model | None = None
    scoring_model: Model | None = None

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self._codes = KeyCodes()
        self._by_key: dict[str, KeyVersions] = {}
        self._buffer: Array = np.empty((0, 0))
        self._homes: Array = np.zeros(0, np.int64)
        self._timeline: Panes[None] = Panes(self._plan.window, lambda: None)
        self._waiting, self._filled = list[tuple[Batch, Array]](), 0
        self._arrivals: deque[float] = deque()
        self._sent_at = self._round_seconds = 0.0
        self._behind, self._asked = False, deque[str]()
        self._bell: RebaselineRequests | None = None
        self._groups: dict[int, Part] = {}
        self._ring: bytes | None = None
        self._pins: deque[KeyVersions] = deque()

    def accept(self, item: Any, receipt: Callable[[], None] | None = None) -> None:
        with self._lock:
            self.crew.raise_failure()
            batch = self._intake.check(item)
            if isinstance(batch.X, HeldRows):
                batch = replace(batch, X=batch.X.take())
            has_gaps(batch.X)
            codes = self._codes.of(batch.keys) if len(batch.X) else np.zeros(0, np.int32)
            if len(codes) and not self._intake.settled:
                self._start(batch.X.shape[1])
            with self._working() as now:
                for span in slabs(len(codes), _round_rows(batch.X)):
                    self._gather(rows_of(batch, span), codes[span])
                self._observe(batch, now)
                if receipt is not None:
                    self._receipts.append((AFTER_ALL if self._plan.window.by_count else self._reached, receipt))

    def rebaseline(self, key: object) -> None:
        if key_text(key) not in self._by_key:
            raise SettingError(f"The key {key!r} has had no rows, so it has no baseline. Check its spelling.")
        self._asked.append(key_text(key))

    def poll_requests(self) -> None:
        """A request in the root of the store says that some key has one."""
        if self._bell is not None:
            self._bell.look()
            if self._bell.take():
                self._look_for_requests()
        if (store := self._versions.store) and self._ring != (ring := store.last_ring()):
            self._ring = ring
            self._look_for_pins(list(self._by_key.values()))

    def tick(self) -> None:
        """Rows wait for as long as the last round took, so that rounds grow with the load."""
        if self._intake.settled and self.crew.failure is None and self._lock.acquire(blocking=False):
            try:
                with self._working() as now:
                    self._advanced_watermark(now)
                    work = self._waiting or self._behind or self._asked or self._timeline.next_end <= self._until
                    if work and (not self._waiting or time.monotonic() >= self._sent_at + self._round_seconds):
                        self._send()
            finally:
                self._lock.release()

    def drain(self) -> None:
        self.release(force=True)

    def flush(self) -> None:
        with self._lock, self._working():
            if self._intake.settled:
                self._send(hurry=True, ending=True)
                self._buffer = self._buffer[:0].copy()
            for _, receipt in self._receipts:
                receipt()

    def release(self, force: bool) -> bool:
        with self._lock, self._working():
            if self._intake.settled and (self._waiting or force):
                self._send(hurry=force)
            return True

    def after_scores(self, action: Callable[[], object]) -> Future[Any]:
        return done(action())

    def saved(self) -> State | None:
        with self._lock, self._working():
            if not self._intake.settled:
                return None
            self._send(hurry=True)
            for groups in side_by_side(lambda resident: resident.call("saved"), self._residents):
                self._groups = self._groups | {group: part_of(packed) for group, packed in groups.items()}
            keys = self._by_key.values()
            return self._saved_intake() | {
                "counts": dict(vars(self.counts)),
                "panes": [start for start, _ in self._timeline.items()],
                "keys": [(one.key, list(one.stored.items()), one.requests.saved()) for one in keys],
                "groups": list(self._groups.items()),
            }

    def restore(self, state: State) -> None:
        self._restore_intake(state)
        self._groups = dict(state["groups"])
        for start in state["panes"]:
            self._timeline.at(start)
        for group, part in self._groups.items():
            self._residents[group % len(self._residents)].call("restore", part.load())
        if state["keys"]:
            self._codes.of(np.array([key for key, _, _ in state["keys"]], object))
        self._adopt(side_by_side(self._restored_key, state["keys"]))
        self._look_for_requests()

    def _panes(self) -> Panes[Any]:
        return self._timeline

    def _send_waiting(self) -> None:
        self._send()

    @property
    def pane_bytes(self) -> int:
        return max(len(self._by_key), 1) * super().pane_bytes

    @property
    def _until(self) -> int:
        return min(self._watermark.value + 1, self._to_come)

    def _start(self, width: int) -> None:
        workers, plan = self.crew.workers, replace(self._plan, keyed=None)
        plan.output_width(width)
        make = partial(Entities, plan, width, self._intake.features)
        self._residents = [workers.settle(make, worker) for worker in range(len(workers.hosts))]
        self._bell = RebaselineRequests(self._versions, None) if plan.watch else None
        self._ring = self._versions.store.last_ring() if self._versions.store else None
        self._intake.settle(width)

    def _restored_key(self, saved: tuple[str, list[tuple[int, int]], str | None]) -> KeyVersions:
        key, stored, request = saved
        one = KeyVersions(key, self._versions, stored[-1][1] if stored else None)
        one.stored = dict(stored)
        one.requests.restore(request)
        return one

    def _adopt(self, keys: list[KeyVersions]) -> None:
        self._by_key = self._by_key | {one.key: one for one in keys}
        homes = [group_of(one.key) % len(self._residents) for one in keys]
        self.crew.meter.set("keys", len(self._by_key))
        self._homes = np.append(self._homes, np.array(homes, np.int64))
        if self._ring is not None:
            self._look_for_pins(keys)

    def _look_for_pins(self, keys: list[KeyVersions]) -> None:
        self._pins.extend(compress(keys, side_by_side(lambda one: one.versions.look_for_pin(), keys)))

    def _look_for_requests(self) -> None:
        keys = list(self._by_key.values()) if self._plan.watch else []
        side_by_side(lambda one: one.requests.look(), keys)
        self._asked.extend(one.key for one in keys if one.requests.take())

    def _gather(self, piece: Batch, codes: Array) -> None:
        dtype = working_dtype(piece.X.dtype)
        if self._waiting and (self._filled + len(codes) > len(self._buffer) or dtype != self._buffer.dtype):
            self._send()
        if dtype != self._buffer.dtype or not len(self._buffer):
            self._buffer = np.empty((_round_rows(piece.X), piece.X.shape[1]), dtype)
        rows = self._buffer[self._filled : self._filled + len(codes)]
        rows[:], self._filled = piece.X, self._filled + len(codes)
        self._waiting.append((replace(piece, X=rows), codes))
        self._arrivals.append(time.monotonic())

    def _observe(self, batch: Batch, now: float) -> None:
        self._count("rows", len(batch.X))
        if not self._plan.window.by_count:
            ticks = to_ticks(batch.times) if len(batch.X) else np.zeros(0, np.int64)
            ticks, pane = ticks[ticks <= horizon()], self._plan.window.pane
            self._observe_newest(batch, int(ticks.max()) if len(ticks) else None, now)
            panes = ticks // pane
            for number in np.unique(panes[np.diff(panes, prepend=AFTER_ALL) != 0]).tolist():
                # A new key's row is in time however old it is, and its window has to close.
                self._timeline.at(max(number * pane, self._timeline.earliest_open))

    def _send(self, hurry: bool = False, ending: bool = False) -> None:
        began, until = time.monotonic(), self._until
        waiting, self._waiting, self._filled = self._waiting, [], 0
        scoring = bool(waiting) and (self._outputs.wanted("scores") or self._plan.watch is not None)
        crossed = bool(list(self._timeline.close(until)))
        places, shares = self._dealt(waiting)
        orders = Orders(until, crossed, hurry, ending, scoring)
        replies: list[Reply] = side_by_side(
            lambda pair: pair[0].call("run_round", pair[1], orders), zip(self._residents, shares, strict=True)
        )
        self._publish(shares, replies)
        self._deliver([batch for batch, _ in waiting], places, replies)
        self._behind = any(reply.behind for reply in replies)
        while self._receipts and not self._behind and self._receipts[0][0] <= self._timeline.earliest_open:
            self._receipts.popleft()[1]()
        self._sent_at = time.monotonic()
        self._round_seconds = self._sent_at - began

    def _dealt(self, waiting: list[tuple[Batch, Array]]) -> tuple[list[Array], list[Share]]:
        """Each worker's rows, and their places in the round."""
        codes = np.concatenate([np.zeros(0, np.int32), *(codes for _, codes in waiting)])
        starts, keys = self._start_new_keys(int(codes.max(initial=-1))), self._codes.keys
        timed = waiting and all(batch.times is not None for batch, _ in waiting)
        times = np.concatenate([batch.times for batch, _ in waiting]) if timed else None
        order, counts = order_by_code(codes), np.bincount(codes, minlength=len(self._homes))
        asked, homes = [self._asked.popleft() for _ in range(len(self._asked))], self._homes[codes[order]]
        places, shares = [order[homes == worker] for worker in range(len(self._residents))], []
        pinned = [self._pins.popleft() for _ in range(len(self._pins))]
        for worker, own in enumerate(places):
            present = np.flatnonzero((counts > 0) & (self._homes == worker))
            sizes = dict(zip(map(keys.__getitem__, present.tolist()), counts[present].tolist(), strict=True))
            new = {key: starts[key] for key in sizes if key in starts}
            rebaseline = [key for key in asked if group_of(key) % len(places) == worker]
            pins = [(one.key, one.pin_for_worker()) for one in pinned if group_of(one.key) % len(places) == worker]
            rows = self._buffer.take(own, axis=0)
            self.crew.meter.dealt(worker, len(rows))
            shares.append(Share(sizes, rows, None if times is None else times[own], new, rebaseline, pins))
        return places, shares

    def _start_new_keys(self, last: int) -> dict[str, Start]:
        plan, workers = self._plan, self.crew.workers
        if not (new := self._codes.keys[len(self._by_key) : last + 1]):
            return {}
        width, panes = plan.spec.lagged_width(self._intake.width or 0), plan.window.size // plan.window.pane
        require_room_for_keys(last + 1, width, panes, workers.room)
        found = opened(new, self._versions, plan.init, plan.keyed.inits if plan.keyed else None)
        self._adopt([one for one, _ in found])
        return {one.key: start for one, start in found}

    def _publish(self, shares: list[Share], replies: list[Reply]) -> None:
        """Store the new models, and give the scores their versions."""
        made = {key: models for reply in replies for key, models in reply.models.items()}
        if made:
            self._versions.require_turn()
        published = side_by_side(lambda key: self._by_key[key].publish(made[key]), made)
        for share, reply in zip(shares, replies, strict=True):
            start = 0
            for key, count in share.counts.items() if reply.scores else ():
                assert reply.scores is not None
                own = reply.scores.model_version[start : (start := start + count)]
                own[:] = self._by_key[key].renumbered(own)
        for key, models in zip(made, published, strict=True):
            self._by_key[key].forget_older()
            for model in models:
                self._announce(model)

    def _deliver(self, batches: list[Batch], places: list[Array], replies: list[Reply]) -> None:
        parts = [reply.scores for reply in replies if reply.scores is not None]
        scores = assemble(parts, places, in_order=False) if parts else None
        channels: tuple[Channel, ...] = ("late", "rejected")
        aside = {channel: np.zeros(sum(map(len, places)), bool) for channel in channels}
        for own, reply in zip(places, replies, strict=True):
            for channel, found in reply.aside.items():
                aside[channel][own[np.concatenate([own[:0], *found])]] = True
        self._count("late", int(aside["late"].sum()))
        self._count("rejected", int(aside["rejected"].sum()))
        aside, start = {name: rows for name, rows in aside.items() if rows.any() and self._outputs.wanted(name)}, 0
        for batch in batches:
            span = slice(start, start := start + len(batch.X))
            for channel, chosen in aside.items():
                if chosen[span].any():
                    self._outputs.send(channel, rows_of(batch, chosen[span]))
            if scores is not None and self._outputs.wanted("scores"):
                labels = {name: getattr(batch, name) for name in ("times", "ids", "partition", "keys")}
                self._outputs.send("scores", ScoredBatch(**vars(scores.of(span)), **labels))
            self.crew.meter.passed(self._arrivals.popleft(), batch.times)
        if scores is not None:
            self.crew.meter.scored(scores)
        for event in (event for reply in replies for event in reply.events) if self._outputs.wanted("events") else ():
            self._outputs.prepare_event(event)()
