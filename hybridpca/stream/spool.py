"""What a job on files has output so far. Its files appear only at the end, so each checkpoint holds a copy."""

import os
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import IO

import pyarrow as pa

from hybridpca.store.state import Part, State
from hybridpca.stream.incidents import Event, Incident, NewNormal

_PART_BYTES = 32 << 20


class TableSpool:
    def __init__(self, write: Callable[[pa.Table], None]) -> None:
        self._write = write
        self._parts: list[Part] = []
        self._start()

    def write(self, table: pa.Table) -> None:
        self._write(table)
        # Columns that only pad take as much room as any other, unless they are compressed.
        padded = any(column.null_count == len(table) and pa.types.is_floating(column.type) for column in table.columns)
        with pa.ipc.new_stream(
            self._file, table.schema, options=pa.ipc.IpcWriteOptions(compression="lz4" if padded else None)
        ) as out:
            out.write_table(table)
        if self._ends[-1][-1] - self._ends[-1][0] > _PART_BYTES:
            self._ends.append(self._ends[-1][-1:])
        self._ends[-1].append(self._file.tell())

    def saved(self) -> list[Part]:
        self._file.flush()
        self._parts = self._parts + [Part(partial(_read, self._file, ends)) for ends in self._ends if len(ends) > 1]
        self._start()
        return self._parts

    def restore(self, parts: Sequence[Part]) -> None:
        self._parts = list(parts)
        for part in parts:
            for data in part.load():
                self._write(pa.ipc.open_stream(data).read_all())

    def _start(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  # it lives until its parts are stored
        # For each part, the offsets between its tables.
        self._ends = [[0]]


def _read(file: IO[bytes], ends: list[int]) -> list[bytes]:
    return [os.pread(file.fileno(), stop - start, start) for start, stop in pairwise(ends)]


class EventSpool:
    def __init__(self, report: Callable[[Event], None]) -> None:
        self._report = report
        self._parts: list[Part] = []
        self._events: list[State] = []

    def report(self, event: Event) -> None:
        self._report(event)
        self._events.append(vars(event))

    def saved(self) -> list[Part]:
        if self._events:
            self._parts, self._events = [*self._parts, Part(self._events.copy)], []
        return self._parts

    def restore(self, parts: Sequence[Part]) -> None:
        self._parts = list(parts)
        for part in parts:
            for event in part.load():
                self._report(NewNormal(**event) if "cause" in event else Incident(**event))
