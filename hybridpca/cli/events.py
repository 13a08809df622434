"""A job's incidents and new normals: all of them in a file, and the main ones on the screen."""

import heapq
from operator import attrgetter

from hybridpca.cli.display import counted, of_key, results
from hybridpca.sinks.outlets import Sink
from hybridpca.stream.incidents import Event, Incident, NewNormal
from hybridpca.stream.output_rows import event_table

_SHOWN_INCIDENTS = 5
_SUSPECT_SHARE = 0.25
_HELD_EVENTS = 10_000
_CAUSES = {"accept_after": "a change has outlasted --accept-after", "rebaseline": "a rebaseline was asked for"}


class EventLog:
    def __init__(self, sink: Sink | None, timed: bool, keyed: bool) -> None:
        self.sink = sink
        self._timed, self._keyed = timed, keyed
        self._held: list[Event] = []
        self._longest: list[Incident] = []
        self._alarms = self._incidents = 0

    def add(self, event: Event) -> None:
        if isinstance(event, NewNormal):
            results.print(new_normal_line(event))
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
            self.sink.write(event_table(held, self._timed, self._keyed))

    def show(self, rows: int) -> None:
        alarms = f"{counted(self._alarms, 'alarm')} ({self._alarms / rows:.1%})"
        results.print(f"{alarms} in {counted(self._incidents, 'incident')}.{' The longest:' * bool(self._longest)}")
        for incident in self._longest:
            results.print(
                f"  {of_key(incident.key)}{_shown(incident.start)} to {_shown(incident.end)}: "
                f"{counted(incident.rows, 'row')}, "
                f"up to {incident.peak:.3g} times the limit, from {', '.join(incident.features)}"
            )
        if self._alarms > _SUSPECT_SHARE * rows:
            results.print("If that many rows are not faulty, the model has seen too little of how the process wanders.")
            results.print("Fit it to a longer spell of normal rows, and monitor from --init with a window as long.")


def new_normal_line(event: NewNormal) -> str:
    return f"{of_key(event.key)}New normal at {_shown(event.time)}: {_CAUSES[event.cause]}."


def _shown(stamp: object) -> str:
    return f"row {stamp}" if isinstance(stamp, int) else f"{str(stamp).removesuffix('.000000')}Z"
