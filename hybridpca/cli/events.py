"""A job's incidents and new normals: all of them in a file, and the main ones on the screen."""

import heapq
from operator import attrgetter

import pyarrow as pa

from hybridpca.cli.display import counted, results
from hybridpca.sinks.files import FileSink
from hybridpca.stream.incidents import Event, Incident, NewNormal

_SHOWN_INCIDENTS = 5
_HELD_EVENTS = 10_000
_CAUSES = {"accept_after": "a change has outlasted --accept-after", "rebaseline": "a rebaseline was asked for"}


class EventLog:
    def __init__(self, sink: FileSink | None, timed: bool) -> None:
        self.sink = sink
        self._timed = timed
        self._held: list[Event] = []
        self._longest: list[Incident] = []
        self._alarms = self._incidents = 0

    def add(self, event: Event) -> None:
        if isinstance(event, NewNormal):
            results.print(f"New normal at {self._shown(event.time)}: {_CAUSES[event.cause]}.")
        self._held.append(event)
        if len(self._held) >= _HELD_EVENTS:
            self.flush()

    def flush(self) -> None:
        held, self._held = self._held, []
        incidents = [event for event in held if isinstance(event, Incident)]
        self._incidents += len(incidents)
        self._alarms += sum(incident.rows for incident in incidents)
        self._longest = heapq.nlargest(_SHOWN_INCIDENTS, self._longest + incidents, attrgetter("rows", "peak"))
        if self.sink is not None:
            stamp = pa.timestamp("us", "UTC") if self._timed else pa.int64()
            kinds = {"event": pa.string(), "start": stamp, "end": stamp, "rows": pa.int64(), "peak": pa.float64()}
            self.sink.write(pa.Table.from_pylist(list(map(_row, held)), pa.schema(kinds | {"features": pa.string()})))

    def show(self, rows: int) -> None:
        alarms = f"{counted(self._alarms, 'alarm')} ({self._alarms / rows:.1%})"
        results.print(f"{alarms} in {counted(self._incidents, 'incident')}.{' The longest:' * bool(self._longest)}")
        for incident in self._longest:
            results.print(
                f"  {self._shown(incident.start)} to {self._shown(incident.end)}: {counted(incident.rows, 'row')}, "
                f"up to {incident.peak:.3g} times the limit, from {', '.join(incident.features)}"
            )

    def _shown(self, stamp: object) -> str:
        return f"{str(stamp).removesuffix('.000000')}Z" if self._timed else f"row {stamp}"


def _row(event: Event) -> dict[str, object]:
    if isinstance(event, NewNormal):
        return {"event": event.cause, "start": _plain(event.time), "end": _plain(event.time)}
    bounds = {"start": _plain(event.start), "end": _plain(event.end)}
    return {
        "event": "incident",
        **bounds,
        "rows": event.rows,
        "peak": event.peak,
        "features": ", ".join(event.features),
    }


def _plain(stamp: object) -> object:
    return stamp.item() if hasattr(stamp, "item") else stamp
