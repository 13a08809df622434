"""The columns of the outputs: rows, alarms and events."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from hybridpca.errors import InputError
from hybridpca.stream.incidents import Event, NewNormal
from hybridpca.stream.scorer import VersionedScores


@dataclass(frozen=True)
class OutputRows:
    """The time and id columns, `pc1` to `pc<width>`, `spe`, `t2`, `model_version`, and perhaps those of alarms."""

    width: int
    alarms: bool

    @property
    def names(self) -> list[str]:
        components = [f"pc{index + 1}" for index in range(self.width)]
        return [*components, "spe", "t2", "model_version", *(["alarm", "score", "top_features"] if self.alarms else [])]

    def check_labels(self, labels: Sequence[str], taken: Sequence[str] = ()) -> None:
        if clash := set(labels) & {*self.names, *taken}:
            raise InputError(f"The column {min(clash)!r} has the name of an output column. Rename it.")

    def table(self, labels: pa.Table, scores: VersionedScores) -> pa.Table:
        by_column = np.ascontiguousarray(scores.components.T)
        # NaN pads the rows whose model has fewer components.
        components = [pa.array(column, from_pandas=True) for column in by_column]
        components += [pa.nulls(len(scores.spe), pa.from_numpy_dtype(by_column.dtype))] * (self.width - len(components))
        spe, t2, score = (pa.array(values, from_pandas=True) for values in (scores.spe, scores.t2, scores.score))
        statistics = [spe, t2, scores.model_version]
        if self.alarms:
            named = pa.array(map(", ".join, scores.top_features[scores.alarm]), pa.string())
            statistics += [scores.alarm, score, named.take(pa.array(np.cumsum(scores.alarm) - 1, mask=~scores.alarm))]
        return pa.table([*labels.columns, *components, *statistics], [*labels.column_names, *self.names])

    def widened(self, table: pa.Table) -> pa.Table:
        """Rows of a narrower output, with nulls for the components that they lack."""
        labels = [name for name in table.column_names if name not in self.names]
        nulls = pa.nulls(len(table), table["pc1"].type)
        names, present = [*labels, *self.names], set(table.column_names)
        return (
            table if len(names) == len(present) else pa.table({n: table[n] if n in present else nulls for n in names})
        )


def alarm_table(ids: Sequence[str], alarmed: pa.Table) -> pa.Table:
    """Output rows that alarm, without their components."""
    kept = [name for name in alarmed.column_names if not re.fullmatch(r"pc\d+|alarm", name)]
    return alarmed.select(kept).add_column(0, "alarm_id", pa.array(ids, pa.string()))


def event_table(events: Sequence[Event], timed: bool, keyed: bool) -> pa.Table:
    stamp = pa.timestamp("us", "UTC") if timed else pa.int64()
    kinds = {"event": pa.string(), "start": stamp, "end": stamp, "rows": pa.int64(), "peak": pa.float64()}
    kinds |= dict.fromkeys(["features", *["key"] * keyed], pa.string())
    return pa.Table.from_pylist([_event_row(event) | {"key": event.key} for event in events], pa.schema(kinds))


def _event_row(event: Event) -> dict[str, object]:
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
    return stamp.astype("datetime64[us]").item() if isinstance(stamp, np.datetime64) else stamp
