"""Outputs that know how far they have come. Each commits its rows together with the source's positions.

So it does not matter which checkpoint a job goes back to: rows before those positions are learned, but not output.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Protocol, Self

import numpy as np
import pyarrow as pa

from hybridpca.core.rows import Array, slabs
from hybridpca.errors import SettingError
from hybridpca.redaction import shown
from hybridpca.sinks.alarm_lines import AlarmLines
from hybridpca.sinks.files import FileSink
from hybridpca.sinks.hudi import HudiOutlet
from hybridpca.sinks.kafka import AlarmTopic, TopicOutlet
from hybridpca.sinks.parts import PartsOutlet
from hybridpca.sinks.raw_rows import claim_columns
from hybridpca.sinks.tables import table_suffix
from hybridpca.sources.columns import Columns
from hybridpca.sources.feeds import Positions
from hybridpca.sources.kafka_topic import KafkaOptions, Topic, is_kafka
from hybridpca.store.folder import Folder, StorageOptions, filesystem, reaching

_TRANSACTION_ROWS = 50_000


class Outlet(Protocol):
    done: Positions

    def write(self, table: pa.Table) -> None: ...

    def commit(self, positions: Positions, at_checkpoint: bool) -> Callable[[], None] | None:
        """All before `positions` has been written. What is returned must be called before the checkpoint is stored."""

    def close(self) -> None:
        """Drop what is not committed."""


class Sink(Protocol):
    """The output of a job whose input ends."""

    def write(self, table: pa.Table) -> None: ...


class AlarmOutlet(Protocol):
    def write(self, table: pa.Table) -> None: ...

    def flush(self) -> None: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class Destination:
    """A URL, and what it takes to reach it."""

    url: str
    storage_options: StorageOptions = field(default=None, repr=False)
    kafka_options: KafkaOptions = field(default=None, repr=False)

    @property
    def place(self) -> str:
        """The same for two spellings of one URL."""
        return self.url.rstrip("/") if is_kafka(self.url) else filesystem(self.url, self.storage_options)[1]

    def check(self, role: str) -> Self:
        if role == "offline":
            if is_kafka(self.url) or self.url.lower().endswith(".csv"):
                raise SettingError(
                    f"The offline store is {shown(self.url)}, but must be a Hudi table's folder, or end in .parquet."
                )
        elif is_kafka(self.url):
            Topic.at(self.url, self.kafka_options)
        elif role != "alarms":
            table_suffix(self.url)
        elif self.url != "-" and ("://" in self.url or not self.url.endswith(".jsonl")):
            raise SettingError(
                f"Alarms are to go to {shown(self.url)}, but to arrive at once they need kafka://HOST:PORT/TOPIC, "
                "a local .jsonl file, or - for standard output."
            )
        return self

    def outlet(self, job: str, role: str, key: str | None, partitions: int, give_up: threading.Event | None) -> Outlet:
        """`key` is the column that keys Kafka messages."""
        if is_kafka(self.url):
            return TopicOutlet(Topic.at(self.url, self.kafka_options), f"hybridpca-{job}-{role}", key, partitions)
        return PartsOutlet(self._folder(give_up), table_suffix(self.url), job)

    def offline_outlet(self, job: str, columns: Columns, give_up: threading.Event | None) -> Outlet:
        folder = self._folder(give_up)
        claim_columns(folder, columns.features, columns.selection.width)
        plain = shown(self.url).rstrip("/").lower().endswith(".parquet")
        return PartsOutlet(folder, ".parquet", job) if plain else HudiOutlet(folder, job)

    @contextmanager
    def sink(self, job: str, role: str, key: str | None) -> Iterator[Sink]:
        if is_kafka(self.url):
            with closing(self.outlet(job, role, key, 1, None)) as outlet:
                yield _NumberedRows(outlet)
        else:
            with FileSink(self.url, self.storage_options) as sink:
                yield sink

    def alarm_outlet(self, key: str | None) -> AlarmOutlet:
        return AlarmTopic(Topic.at(self.url, self.kafka_options), key) if is_kafka(self.url) else AlarmLines(self.url)

    def _folder(self, give_up: threading.Event | None) -> Folder:
        folder = Folder(self.url, self.storage_options)
        folder.give_up = give_up
        with reaching(self.url, SettingError):
            if folder.is_file():
                raise SettingError(
                    f"{folder.label} is a file, but an output that grows is a folder. Choose another name."
                )
        return folder


class _NumberedRows:
    """Each attempt writes the same rows in the same order, so their numbers serve as places."""

    def __init__(self, outlet: Outlet) -> None:
        self._outlet = outlet
        self._rows = 0

    def write(self, table: pa.Table) -> None:
        for span in slabs(len(table), _TRANSACTION_ROWS):
            new = table[max(span.start, self._outlet.done.get(0, 0) - self._rows) : span.stop]
            if len(new):
                self._outlet.write(new)
                self._outlet.commit({0: self._rows + span.stop}, at_checkpoint=False)
        self._rows += len(table)


def not_yet_in(outlet: Outlet, partition: int, places: Array) -> slice:
    """Those of a partition's rising places that the outlet does not hold."""
    return slice(int(np.searchsorted(places, outlet.done.get(partition, 0))), None)
