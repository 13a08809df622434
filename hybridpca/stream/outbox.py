"""From a followed job's scores, events and refused messages to its outputs, each row once."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from hybridpca.core.rows import Array
from hybridpca.errors import InputError
from hybridpca.sinks.outlets import Destination, Outlet, not_yet_in
from hybridpca.sources.feeds import PLACE, Positions
from hybridpca.sources.splits import Selection
from hybridpca.store.snapshots import Store
from hybridpca.stream.batch import ScoredBatch
from hybridpca.stream.incidents import Event
from hybridpca.stream.lanes import Crew
from hybridpca.stream.output_rows import OutputRows, alarm_table, event_table
from hybridpca.stream.scorer import VersionedScores

# Rows are gathered, since a table costs as much for each column as for hundreds of rows.
_GATHERED_VALUES = 1 << 18
_QUEUED_TABLES = 8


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


class Outbox:
    """Called in the order in which scores go out. Alarms leave at once, and all else from a lane of its own."""

    def __init__(
        self, to: Destinations, labelling: Labelling, crew: Crew, job: str, partitions: int, give_up: threading.Event
    ) -> None:
        self._labelling = labelling
        self._lane = crew.lane("outputs", _QUEUED_TABLES, always_behind=True)
        self._gathered: list[ScoredBatch] = []
        self._values = 0
        self._events: list[Event] = []
        key = labelling.selection.id or "kafka_key"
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
            alarmed, (source, origin, *_) = (
                _rows_of(replace(batch, components=batch.components[:, :0]), batch.alarm),
                self._labelling,
            )
            names = ["/".join(map(str, (source, *row))) for row in _ids_of(alarmed)[list(origin)].tolist()]
            labels = self._labels(alarmed.times, _ids_of(alarmed))
            self._alarms.write(alarm_table(names, OutputRows(0, alarms=True).table(labels, alarmed)))
        if outlet := self._outlets.get("rows"):
            new = not_yet_in(outlet, batch.partition, _ids_of(batch)[PLACE])
            self._gathered += [_rows_of(batch, new) if new.start else batch] if new.start < len(batch) else []
            self._values += batch.components.size + 16 * len(batch)
            if self._values >= _GATHERED_VALUES:
                self._send_gathered()

    def add_event(self, event: Event, positions: Positions | None) -> None:
        """`positions` are those after the rows that raised the event, if rows did."""
        outlet = self._outlets.get("events")
        if outlet and (
            positions is None or any(place > outlet.done.get(partition, 0) for partition, place in positions.items())
        ):
            self._events.append(event)

    def add_refused(self, partition: int, letters: pa.Table) -> None:
        outlet = self._outlets.get("dead-letters")
        if outlet and len(new := letters[not_yet_in(outlet, partition, letters[PLACE].to_numpy())]):
            self._lane.submit(outlet.write, new.drop_columns(PLACE))

    def commit(self, positions: Positions, at_checkpoint: bool) -> Future[list[Callable[[], None]]]:
        """All before `positions` has been added. The result must be called before a checkpoint of them is stored."""
        self._send_gathered()
        if self._events:
            self._lane.submit(self._outlets["events"].write, event_table(self._events, self._labelling.timed))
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

    def _write_rows(self, batches: list[ScoredBatch]) -> None:
        for _, alike in groupby(batches, lambda batch: batch.components.dtype):
            columns = [[getattr(batch, name) for name in _BY_ROW] for batch in alike]
            *scores, times, ids = map(_joined, zip(*columns, strict=True))
            scored = VersionedScores(*scores)
            output = OutputRows(scored.components.shape[1], self._labelling.alarms)
            self._outlets["rows"].write(output.table(self._labels(times, ids), scored))

    def _labels(self, times: Array | None, ids: Array) -> pa.Table:
        columns = (
            {}
            if times is None
            else {self._labelling.selection.time or "kafka_time": pa.array(times, pa.timestamp("us", "UTC"))}
        )
        for name in ids.dtype.names or ():
            if name not in (PLACE, *columns):
                columns[name] = pa.array(ids[name], pa.string() if ids[name].dtype == object else None)
        return pa.table(columns)


_BY_ROW = (*VersionedScores.__dataclass_fields__, "times", "ids")


def _joined(parts: tuple[Array | None, ...]) -> Any:
    return None if parts[0] is None else np.concatenate([part for part in parts if part is not None])


def _ids_of(batch: ScoredBatch) -> Array:
    if batch.ids is None or PLACE not in (batch.ids.dtype.names or ()):
        raise InputError(
            "A batch has lost the ids that its source gave it, which the outputs need to repeat no row. "
            "Pass them on, as dataclasses.replace(batch, X=...) does."
        )
    return batch.ids


def _rows_of(batch: ScoredBatch, chosen: slice | Array) -> ScoredBatch:
    return replace(batch, **{name: column[chosen] for name in _BY_ROW if (column := getattr(batch, name)) is not None})
