"""From a followed job's scores, events and refused messages to its outputs, each row once."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hybridpca.core.rows import Array
from hybridpca.sinks.outlets import Destination, Outlet, not_yet_in
from hybridpca.sinks.tables import readable
from hybridpca.sources.feeds import Chunk, Positions
from hybridpca.sources.ids import MESSAGE_KEY, PLACE, Ids
from hybridpca.sources.splits import Selection
from hybridpca.store.snapshots import Store
from hybridpca.stream.batch import ScoredBatch
from hybridpca.stream.incidents import Event
from hybridpca.stream.lanes import Crew
from hybridpca.stream.output_rows import OutputRows, alarm_table, event_table
from hybridpca.stream.scorer import VersionedScores

# Rows are gathered, since a table costs as much for each column as for hundreds of rows.
_GATHERED_VALUES = 1 << 18
_LABEL_VALUES = 16
_QUEUED_TABLES = 8
_TIME = pa.timestamp("us", "UTC")


@dataclass
class Destinations:
    rows: Destination | None = None
    alarms: Destination | None = None
    events: Destination | None = None
    dead_letters: Destination | None = None

    @property
    def urls(self) -> list[str]:
        return [destination.url for destination in vars(self).values() if destination]


def default_dead_letters(store: Store) -> Destination:
    return Destination(f"{os.fspath(store.url).rstrip('/')}/dead-letters.parquet", store.storage_options)


class Labelling(NamedTuple):
    """What the outputs say of each row."""

    source: str
    origin: tuple[str, ...]
    selection: Selection
    alarms: bool
    timed: bool
    keyed: bool


class Outbox:
    """Called in the order in which scores go out. Alarms leave at once, and all else from a lane of its own."""

    def __init__(
        self, to: Destinations, labelling: Labelling, crew: Crew, job: str, partitions: int, give_up: threading.Event
    ) -> None:
        self._labelling, self._meter = labelling, crew.meter
        self._lane = crew.lane("outputs", _QUEUED_TABLES, always_behind=True)
        self._gathered: list[tuple[ScoredBatch, slice]] = []
        self._values = 0
        self._events: list[Event] = []
        key = (*labelling.selection.ids, MESSAGE_KEY)[0]
        with ExitStack() as stack:
            roles = {"rows": to.rows, "events": to.events, "dead-letters": to.dead_letters}
            self._outlets: dict[str, Outlet] = {
                role: stack.enter_context(closing(where.outlet(job, role, key, partitions, give_up)))
                for role, where in roles.items()
                if where is not None
            }
            self._alarms = stack.enter_context(closing(to.alarms.alarm_outlet(key))) if to.alarms else None
            self._opened = stack.pop_all()

    def close(self) -> None:
        self._opened.close()

    def add_scores(self, batch: ScoredBatch) -> None:
        if self._alarms is not None and batch.alarm.any():
            bare = replace(batch, components=batch.components[:, :0]).of(batch.alarm)
            labels, (source, origin, *_) = self._labels(batch, batch.alarm), self._labelling
            places = zip(*(readable(labels[name]).to_pylist() for name in origin), strict=True)
            names = ["/".join(map(str, (source, *place))) for place in places]
            self._alarms.write(alarm_table(names, OutputRows(0, alarms=True).table(labels, bare)))
        if outlet := self._outlets.get("rows"):
            new = not_yet_in(outlet, batch.partition, Ids.of(batch.ids).places)
            self._gathered += [(batch, new)] if new.start < len(batch) else []
            self._values += batch.components.size + _LABEL_VALUES * len(batch)
            if self._values >= _GATHERED_VALUES:
                self._send_gathered()

    def rows_with_events_out(self, chunk: Chunk) -> int:
        outlet = self._outlets.get("events")
        return int(not_yet_in(outlet, chunk.partition, chunk.ids.places).start) if outlet else 0

    def add_event(self, event: Event) -> None:
        if "events" in self._outlets:
            self._events.append(event)

    def add_refused(self, partition: int, letters: pa.Table) -> None:
        outlet = self._outlets.get("dead-letters")
        if outlet and len(new := letters[not_yet_in(outlet, partition, letters[PLACE].to_numpy())]):
            self._lane.submit(outlet.write, new.drop_columns(PLACE))

    def commit(self, positions: Positions, at_checkpoint: bool) -> Future[list[Callable[[], None]]]:
        """All before `positions` has been added. The result must be called before a checkpoint of them is stored."""
        self._send_gathered()
        if self._events:
            table = event_table(self._events, self._labelling.timed, self._labelling.keyed)
            self._lane.submit(self._outlets["events"].write, table)
            self._events = []
        return self._lane.submit(self._commit, positions, at_checkpoint)

    def _commit(self, positions: Positions, at_checkpoint: bool) -> list[Callable[[], None]]:
        # First, since a replay need not raise the same alarms.
        if self._alarms is not None:
            self._alarms.flush()
        return list(filter(None, [outlet.commit(positions, at_checkpoint) for outlet in self._outlets.values()]))

    def _send_gathered(self) -> None:
        if self._gathered:
            self._lane.submit(self._write_rows, self._gathered)
        self._gathered, self._values = [], 0

    def _write_rows(self, batches: list[tuple[ScoredBatch, slice]]) -> None:
        labels = pa.concat_tables([self._labels(batch, new) for batch, new in batches])
        columns = zip(*(vars(batch.of(new)).values() for batch, new in batches), strict=True)
        scores = VersionedScores(*map(np.concatenate, columns))
        output = OutputRows(scores.components.shape[1], self._labelling.alarms)
        with self._meter.timing("output"):
            self._outlets["rows"].write(output.table(labels.combine_chunks(), scores))

    def _labels(self, batch: ScoredBatch, chosen: slice | Array) -> pa.Table:
        columns = Ids.of(batch.ids)[chosen].arrow_columns()
        if batch.times is not None:
            times = {self._labelling.selection.time or "kafka_time": pa.array(batch.times[chosen]).cast(_TIME)}
            # The time comes first, and stays a time if it is the id too.
            columns = times | columns | times
        return pa.table(columns)
