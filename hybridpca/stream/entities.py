"""On a worker: the live jobs of the keys that it has been dealt."""

import threading
import time
import zlib
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hybridpca.cluster.routing import make_router
from hybridpca.cluster.workers import LocalWorkers
from hybridpca.core.buffers import Recycler
from hybridpca.core.features import Features
from hybridpca.core.model import Model
from hybridpca.core.rows import Array
from hybridpca.store.state import DEFAULT_CODEC, no_part, pack, unpack
from hybridpca.stream.batch import Batch
from hybridpca.stream.incidents import Event
from hybridpca.stream.key_versions import Start
from hybridpca.stream.lanes import Crew
from hybridpca.stream.outputs import Channel
from hybridpca.stream.plan import Plan
from hybridpca.stream.resumable import ResumableJob
from hybridpca.stream.scorer import VersionedScores, unscored
from hybridpca.stream.versions import Versions

# Keys are dealt and checkpointed in this many groups, so that a job can resume on any number of workers.
KEY_GROUPS = 128

_LEAST_SOLVING_SECONDS = 0.05


def group_of(key: str) -> int:
    return zlib.crc32(key.encode(errors="backslashreplace")) % KEY_GROUPS


class Orders(NamedTuple):
    """The same for all workers."""

    until: int  # windows that end by this tick may close
    crossed: bool  # whether any has ended since the last orders
    hurry: bool  # whether they must all close now
    ending: bool
    scoring: bool


class Share(NamedTuple):
    """One worker's rows, key after key."""

    counts: dict[str, int]
    rows: Array
    times: Array | None
    new: dict[str, Start]
    rebaseline: list[str]
    # The keys that have been pinned or released.
    pins: list[tuple[str, Model | None]]


class Reply(NamedTuple):
    scores: VersionedScores | None
    models: dict[str, list[Model]]
    events: list[Event]
    # Places among the share's rows.
    aside: dict[Channel, list[Array]]
    # Whether some keys have windows still to close.
    behind: bool = False


class _Entity(ResumableJob):
    """One key's job. It runs in the caller's thread, so all that some rows bring about is there at once."""

    def __init__(self, key: str, plan: Plan, workers: LocalWorkers, owner: Entities) -> None:
        self.key, self.init, self.asked, self._owner = key, plan.init, threading.Event(), owner
        router = make_router("rescale", 1, workers.hosts)
        super().__init__(plan, 1, Crew(workers), router, Versions(plan.init), self, self.asked)

    def _start(self, width: int) -> None:
        super()._start(width)
        self._feeder.recycler = self._owner.recycler

    def take(self, batch: Batch, open_from: int) -> None:
        self.keep_open_from(open_from)
        self.accept(batch)
        # Rows that waited would each hold a whole block.
        self._feeder.send()
        self._scores.give_up_waiting()

    def pin(self, model: Model | None) -> None:
        self._versions.pinned = model

    def close_until(self, tick: int) -> None:
        self.keep_open_from(tick)
        self._advance(tick)

    def wanted(self, channel: Channel) -> bool:
        return channel != "scores" or self._owner.reply.scores is not None

    def send(self, channel: Channel, item: Any) -> None:
        reply = self._owner.reply
        if channel == "models":
            reply.models.setdefault(self.key, []).append(item)
        elif channel == "events":
            reply.events.append(replace(item, key=self.key))
        elif channel != "scores":
            reply.aside[channel].append(item.ids)
        else:
            for name, column in vars(reply.scores).items():
                column[item.ids[0] : item.ids[-1] + 1] = getattr(item, name)

    def prepare_event(self, event: Event) -> Callable[[], None]:
        return partial(self.send, "events", event)


class Entities:
    def __init__(self, plan: Plan, width: int, features: Features) -> None:
        self.recycler = Recycler(2)
        self._plan, self._width, self._features = plan, width, features
        self._workers = LocalWorkers()
        self._groups: dict[int, dict[str, _Entity]] = {}
        self._entities: dict[str, _Entity] = {}
        self._due: deque[_Entity] = deque()
        self._changed: set[str] = set()

    def run_round(self, share: Share, orders: Orders) -> Reply:
        began, rows, start = time.monotonic(), share.rows, 0
        scores = unscored(len(rows), self._plan.output_width(self._width), rows.dtype) if orders.scoring else None
        self.reply = Reply(scores, {}, [], {"late": [], "rejected": []})
        for key, (init, rebaseline) in share.new.items():
            self._add(key, init).expect(self._width, self._features)
            share.rebaseline.extend([key] * rebaseline)
        for key in share.rebaseline:
            self._entities[key].asked.set()
        for key, model in share.pins:
            self._entities[key].pin(model)
        # All keys' windows end together. Solving them takes turns with scoring, unless it falls a slide behind.
        overdue = orders.until - self._plan.window.slide
        for key, count in share.counts.items():
            own = slice(start, start := start + count)
            times = None if share.times is None else share.times[own]
            self._entities[key].take(Batch(rows[own], times, ids=np.arange(own.start, own.stop)), overdue)
        self._changed.update(share.counts, share.rebaseline)
        if orders.crossed:
            self._close_due(overdue, np.inf)
            self._due = deque(self._entities.values())
        now = time.monotonic()
        self._close_due(orders.until, np.inf if orders.hurry else now + max(now - began, _LEAST_SOLVING_SECONDS))
        for entity in self._entities.values() if orders.ending else ():
            entity.keep_open_from(None)
            entity.flush()
        return self.reply._replace(behind=bool(self._due))

    def saved(self) -> dict[int, bytes]:
        """Of the groups that have changed since the last time."""
        groups, self._changed = set(map(group_of, self._changed)), set()
        return {group: self._packed(group) for group in groups}

    def restore(self, packed: bytes) -> None:
        self.reply = Reply(None, {}, [], {})
        for key, init, state in unpack(packed, "A checkpoint's group of keys", no_part):
            self._add(key, init).restore(state)

    def _packed(self, group: int) -> bytes:
        entities = self._groups[group].values()
        return pack([(one.key, one.init, one.saved()) for one in entities], DEFAULT_CODEC, None)

    def _add(self, key: str, init: Model | None) -> _Entity:
        entity = _Entity(key, replace(self._plan, init=init), self._workers, self)
        self._entities[key] = self._groups.setdefault(group_of(key), {})[key] = entity
        return entity

    def _close_due(self, until: int, deadline: float) -> None:
        while self._due and time.monotonic() < deadline:
            (entity := self._due.popleft()).close_until(until)
            self._changed.add(entity.key)
