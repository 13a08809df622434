"""Endless output as a folder of CSV or Parquet files, with one more at each checkpoint.

A part is uploaded aside, then recorded in a ledger with its positions, and then moved into view. The record is
the commit: whoever comes next finishes the move.
"""

import json
import tempfile
import uuid
from collections.abc import Callable
from functools import partial
from typing import IO, Any

import pyarrow as pa

from hybridpca.errors import CheckpointError, SettingError
from hybridpca.sinks.tables import TableWriter, readable
from hybridpca.sources.feeds import Positions, furthest
from hybridpca.store.folder import Folder, reaching
from hybridpca.store.ledger import Ledger

# Readers of tables pass over names that begin with an underscore.
_LEDGER, _STAGED = "_commits", "_staged"


class PartsOutlet:
    def __init__(self, folder: Folder, suffix: str, job: str) -> None:
        self.done: Positions = {}
        # The positions of the jobs that have written here before, any of which may come back.
        self._others: dict[str, Any] = {}
        self._folder = folder
        self._suffix = suffix
        self._job = job
        self._ledger = Ledger(folder, _LEDGER)
        self._open: tuple[IO[bytes], TableWriter] | None = None
        with reaching(folder.url, SettingError):
            if not self._ledger.numbers() and any(name.startswith("part-") for name in folder.names("")):
                raise SettingError(
                    f"{folder.label} has parts but no {_LEDGER}, so new parts could replace them. Choose another name."
                )
            self._ledger.take_over()
            self._recover()

    def write(self, table: pa.Table) -> None:
        if self._open is None:
            self._begin_part()
            file = tempfile.TemporaryFile()  # noqa: SIM115  # it lives until the part is stored
            self._open = file, TableWriter(file, self._suffix)
        columns = list(map(readable, table.columns))
        self._open[1].write(self._prepared(pa.table(columns, table.column_names, metadata=table.schema.metadata)))

    def commit(self, positions: Positions, at_checkpoint: bool) -> Callable[[], None] | None:
        if not at_checkpoint or self._open is None:
            return None
        (file, writer), self._open = self._open, None
        writer.close()
        self.done = furthest(self.done, positions)
        record = {"job": self._job, "positions": list(self.done.items()), "staged": uuid.uuid4().hex}
        return partial(self._store, file, record | {"others": self._others} | self._facts(file.tell()))

    def close(self) -> None:
        if self._open is not None:
            self._open[1].close()
            self._open[0].close()

    def _begin_part(self) -> None:
        pass

    def _prepared(self, table: pa.Table) -> pa.Table:
        return table

    def _facts(self, size: int) -> dict[str, Any]:
        """What `_reveal` needs to know of the part that has just been closed."""
        return {}

    def _reveal(self, staged: str, number: int, record: dict[str, Any]) -> None:
        """May be repeated."""
        self._folder.move(staged, f"part-{number:010d}{self._suffix}")

    def _store(self, file: IO[bytes], record: dict[str, Any]) -> None:
        with file, reaching(self._folder.url, SettingError):
            self._folder.upload(f"{_STAGED}/{record['staged']}", file)
            self._publish(self._ledger.append(json.dumps(record).encode()), record)

    def _recover(self) -> None:
        for number in reversed(self._ledger.numbers()):
            if data := self._ledger.read(number):
                try:
                    record = json.loads(data)
                except ValueError:
                    raise CheckpointError(
                        f"{self._folder.label}/{_LEDGER}/{number:010d} is damaged, so the job cannot tell which rows "
                        "it has output. Restore it, or choose another output."
                    ) from None
                self._others = record.get("others", {}) | {record["job"]: record["positions"]}
                self.done = dict(self._others.pop(self._job, ()))
                self._publish(number, record)
                break
        abandoned = self._folder.names(_STAGED)
        # Only now is it certain that none of them is a newer job's.
        self._ledger.check()
        for name in abandoned:
            self._folder.tidy_away(f"{_STAGED}/{name}")

    def _publish(self, number: int, record: dict[str, Any]) -> None:
        self._reveal(f"{_STAGED}/{record['staged']}", number, record)
        for earlier in self._ledger.numbers():
            if earlier < self._ledger.last and earlier != number:
                self._ledger.remove(earlier)
