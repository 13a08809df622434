"""From a followed job's scores, events and refused messages to its outputs, each row once."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from hybridpca.core.rows import Array
from hybridpca.sinks.online import Online, require_times
from hybridpca.sinks.outlets import Destination, Outlet, not_yet_in
from hybridpca.sinks.raw_rows import RawRows
from hybridpca.sinks.tables import readable
from hybridpca.sinks.vectors import Vectors
from hybridpca.sources.columns import Columns
from hybridpca.sources.feeds import Chunk, Positions
from hybridpca.sources.ids import MESSAGE_KEY, PLACE, Ids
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
    offline: Destination | None = None
    online: Online | None = None

    @property
    def urls(self) -> list[str]:
        return [destination.url for destination in vars(self).values() if isinstance(destination, Destination)]


def default_dead_letters(store: Store) -> Destination:
    return Destination(f"{os.fspath(store.url).rstrip('/')}/dead-letters.parquet", store.storage_options)


class Labelling(NamedTuple):
    """What the outputs say of each row."""

    source: str
    origin: tuple[str, ...]
    columns: Columns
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
        self._gathered: list[ScoredBatch] = []
        self._values = 0
        self._events: list[Event] = []
        selection, from_kafka = labelling.columns.selection, "kafka_offset" in labelling.origin
        key = (*selection.ids, MESSAGE_KEY)[0]
        # A topic's rows keep one type. A folder's next file may be wider than its first.
        self._raw_type = None if from_kafka else np.float64
        self._online = to.online.open() if to.online else None
        if to.online is not None:
            require_times(labelling.timed)
            self._entity = to.online.entity(selection, MESSAGE_KEY if from_kafka else None)
        with ExitStack() as stack:
            roles = {"rows": to.rows, "events": to.events, "dead-letters": to.dead_letters}
            self._outlets: dict[str, Outlet] = {
                role: stack.enter_context(closing(where.outlet(job, role, key, partitions, give_up)))
                for role, where in roles.items()
                if where is not None
            }
            if to.offline is not None:
                offline = to.offline.offline_outlet(job, labelling.columns, give_up)
                self._outlets["offline"] = stack.enter_context(closing(offline))
                self._raw = RawRows(labelling.columns.features, offline.write, self._lane.submit)
            self._alarms = stack.enter_context(closing(to.alarms.alarm_outlet(key))) if to.alarms else None
            self._opened = stack.pop_all()

    def close(self) -> None:
        self._opened.close()

    def add_scores(self, batch: ScoredBatch) -> None:
        if self._alarms is not None and batch.alarm.any():
            bare = replace(batch, components=batch.components[:, :0]).of(batch.alarm)
            labels, (source, origin, *_) = self._labels(batch.ids, batch.times, batch.alarm), self._labelling
            places = zip(*(readable(labels[name]).to_pylist() for name in origin), strict=True)
            names = ["/".join(map(str, (source, *place))) for place in places]
            self._alarms.write(alarm_table(names, OutputRows(0, alarms=True).table(labels, bare)))
        if self._online or "rows" in self._outlets:
            self._gathered.append(batch)
            self._values += batch.components.size + _LABEL_VALUES * len(batch)
            if self._values >= _GATHERED_VALUES:
                self._send_gathered()

    def raw_rows_of(self, chunk: Chunk) -> Callable[[], None] | None:
        """Call before the job takes the rows from their worker. The result adds them."""
        if (outlet := self._outlets.get("offline")) is None:
            return None
        if not len(new := np.arange(len(chunk.rows))[not_yet_in(outlet, chunk.partition, chunk.ids.places)]):
            return None
        rows = np.asarray(chunk.rows[new], self._raw_type)
        return partial(self._raw.add, self._labels(chunk.ids, chunk.times, new), rows)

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
        if at_checkpoint and "offline" in self._outlets:
            self._raw.send()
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
            self._lane.submit(self._write_gathered, self._gathered)
        self._gathered, self._values = [], 0

    def _write_gathered(self, batches: list[ScoredBatch]) -> None:
        with self._meter.timing("output"):
            if self._online is not None:
                labels, scores = self._joined([(batch, slice(None)) for batch in batches])
                entities, times = labels[self._entity].combine_chunks(), labels.column(0).to_numpy()
                self._online.put(Vectors.of(entities, times, scores.components, scores.model_version))
            if outlet := self._outlets.get("rows"):
                parts = [(batch, not_yet_in(outlet, batch.partition, Ids.of(batch.ids).places)) for batch in batches]
                if new := [(batch, rows) for batch, rows in parts if rows.start < len(batch)]:
                    labels, scores = self._joined(new)
                    outlet.write(OutputRows(scores.components.shape[1], self._labelling.alarms).table(labels, scores))

    def _joined(self, parts: list[tuple[ScoredBatch, slice]]) -> tuple[pa.Table, VersionedScores]:
        labels = pa.concat_tables([self._labels(batch.ids, batch.times, rows) for batch, rows in parts])
        columns = zip(*(vars(batch.of(rows)).values() for batch, rows in parts), strict=True)
        return labels.combine_chunks(), VersionedScores(*map(np.concatenate, columns))

    def _labels(self, ids: Any, times: Array | None, chosen: slice | Array) -> pa.Table:
        columns = Ids.of(ids)[chosen].arrow_columns()
        if times is not None:
            timed = {self._labelling.columns.selection.time or "kafka_time": pa.array(times[chosen]).cast(_TIME)}
            # The time comes first, and stays a time if it is the id too.
            columns = timed | columns | timed
        return pa.table(columns)
