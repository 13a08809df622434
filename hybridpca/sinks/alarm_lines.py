"""Alarms as lines of JSON, in a local file or on standard output."""

import os
import sys
from pathlib import Path

import pyarrow as pa

from hybridpca.errors import SettingError
from hybridpca.sinks.tables import json_objects
from hybridpca.store.folder import reaching


class AlarmLines:
    def __init__(self, path: str) -> None:
        self._own = path != "-"
        if not self._own:
            self._file = sys.stdout.buffer
            return
        with reaching(path, SettingError):
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            self._file = Path(path).open("a+b")  # noqa: SIM115  # `close` closes it
            # A killed job may have left half a line.
            if (size := self._file.tell()) and os.pread(self._file.fileno(), 1, size - 1) != b"\n":
                self._file.write(b"\n")

    def write(self, table: pa.Table) -> None:
        self._file.write(b"\n".join(json_objects(table)) + b"\n")
        self._file.flush()

    def flush(self) -> None:
        if self._own:
            os.fsync(self._file.fileno())

    def close(self) -> None:
        if self._own:
            self._file.close()
