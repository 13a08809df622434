"""Fetches ranges of offsets and decodes them, on a worker."""

import base64
import sys
import time
from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import compress, filterfalse, groupby
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from hybridpca.core.rows import Array, is_plain
from hybridpca.sources.feeds import Chunk
from hybridpca.sources.ids import MESSAGE_KEY, PLACE, Ids
from hybridpca.sources.kafka_topic import Topic
from hybridpca.sources.messages import ROW_BITS, MessageLayout, decode

# As the stop of a range.
ENDLESS = sys.maxsize >> ROW_BITS

_READ_BYTES, _READ_MESSAGES = 15 << 20, 1 << 16
_FIRST_BATCH, _BATCH = 16, 512
# Gathering for a moment spreads the cost of a read over many messages.
_GATHER_SECONDS, _WAIT_SECONDS = 0.01, 0.05
_KEPT_VALUE_BYTES = 512 << 10
_CONSUMER = {
    # Partitions are assigned by hand, so no group is joined; librdkafka only insists on a name.
    "group.id": "hybridpca",
    "enable.auto.commit": False,
    "auto.offset.reset": "error",
    "isolation.level": "read_committed",
    "enable.partition.eof": True,
    # A newly assigned partition waits for the fetch that is under way.
    "fetch.wait.max.ms": 20,
    # What is fetched beyond the end of a range is wasted, so little is fetched ahead, but it is topped up at once.
    "queued.max.messages.kbytes": 8192,
    "fetch.queue.backoff.ms": 2,
    "max.partition.fetch.bytes": 4 << 20,
}
_DEAD_LETTER = pa.schema(
    dict.fromkeys((PLACE, "kafka_partition", "kafka_offset"), pa.int64())
    | {"kafka_key": pa.binary(), "reason": pa.string(), "value_base64": pa.string(), "bytes": pa.int64()}
)


class Range(NamedTuple):
    place: int  # the offset to start at, and the row within that message
    stop: int  # the first offset beyond it


class Fetched(NamedTuple):
    """Messages of one partition."""

    partition: int
    end: int  # the offset to go on from
    offsets: Array
    stamps: Array
    values: list[Any]
    keys: list[Any]


class _Columns:
    """Of one partition. Messages are taken apart in small batches, while they are in cache."""

    def __init__(self) -> None:
        self.offsets, self.stamps = array("q"), array("q")
        self.values: list[Any] = []
        self.keys: list[Any] = []
        # Only the end-of-partition event tells of offsets without a message, as after a transaction.
        self.reached = 0

    def add(self, messages: list[Any]) -> None:
        kind, first, self.reached = type(messages[0]), messages[0].offset(), messages[-1].offset() + 1
        gapless = self.reached - first == len(messages)
        offsets = np.arange(first, self.reached) if gapless else np.array(list(map(kind.offset, messages)))
        self.offsets.frombytes(offsets.tobytes())
        self.stamps.fromlist(list(map(itemgetter(1), map(kind.timestamp, messages))))
        self.values += map(kind.value, messages)
        self.keys += map(kind.key, messages)


class Fetcher:
    def __init__(self, topic: Topic) -> None:
        from confluent_kafka import Consumer

        self._topic = topic
        self._consumer = topic.client(Consumer, _CONSUMER)
        # The offset that each assigned partition will deliver next.
        self._assigned: dict[int, int] = {}

    def fetch(self, ranges: Mapping[int, Range]) -> Iterator[Fetched]:
        """Some of what the ranges hold. Partitions with nothing new are left out."""
        self._assign({partition: wanted.place >> ROW_BITS for partition, wanted in ranges.items()})
        for partition, columns in self._consume(ranges).items():
            self._assigned[partition], end = columns.reached, min(columns.reached, ranges[partition].stop)
            count = bisect_left(columns.offsets, end)
            del columns.values[count:], columns.keys[count:]
            offsets, stamps = (np.array(column)[:count] for column in (columns.offsets, columns.stamps))
            yield Fetched(partition, end, offsets, stamps, columns.values, columns.keys)

    def close(self) -> None:
        self._consumer.close()

    def _assign(self, offsets: Mapping[int, int]) -> None:
        from confluent_kafka import TopicPartition

        name, had = self._topic.name, self._assigned
        with self._topic.asking():
            if stale := [TopicPartition(name, p) for p, offset in had.items() if offsets.get(p) != offset]:
                self._consumer.incremental_unassign(stale)
            if fresh := [TopicPartition(name, p, offset) for p, offset in offsets.items() if had.get(p) != offset]:
                self._consumer.incremental_assign(fresh)
        self._assigned = dict(offsets)

    def _consume(self, ranges: Mapping[int, Range]) -> dict[int, _Columns]:
        found, size, count, began = defaultdict[int, _Columns](_Columns), 0, 0, time.monotonic()
        gathered_at = began + _GATHER_SECONDS
        while size < _READ_BYTES and count < _READ_MESSAGES:
            most = min(_BATCH, (_READ_BYTES - size) * count // size + 1) if size else _FIRST_BATCH
            with self._topic.asking():
                events = self._consumer.consume(most, max(gathered_at - time.monotonic(), 0))
            self._sort(events, found)
            size, count = size + sum(map(len, events)), count + len(events)
            if any(columns.reached >= ranges[partition].stop for partition, columns in found.items()):
                break
            if len(events) < most:
                if found or time.monotonic() > began + _WAIT_SECONDS:
                    break
                gathered_at = time.monotonic() + _GATHER_SECONDS
        return found

    def _sort(self, events: list[Any], found: dict[int, _Columns]) -> None:
        from confluent_kafka import KafkaError, Message

        notices = list(filter(Message.error, events))
        for partition, run in groupby(filterfalse(Message.error, events) if notices else events, Message.partition):
            found[partition].add(list(run))
        for notice in notices:
            if notice.error().code() != KafkaError._PARTITION_EOF:
                raise self._topic.failure(notice.error())
            columns = found[notice.partition()]
            columns.reached = max(columns.reached, notice.offset())


class KafkaReader:
    def __init__(self, topic: Topic, layout: MessageLayout) -> None:
        self._fetcher = Fetcher(topic)
        # A copy, since workers in one process must not share its memory.
        self._layout = replace(layout)

    def read(self, ranges: Mapping[int, Range]) -> list[Chunk]:
        return [self._chunk(fetched, ranges[fetched.partition].place) for fetched in self._fetcher.fetch(ranges)]

    def _chunk(self, fetched: Fetched, first_place: int) -> Chunk:
        (partition, end, offsets, stamps, values, keys), selection = fetched, self._layout.columns.selection
        if not all(values):
            filled = list(map(bool, values))
            offsets, stamps, keys, values = (
                offsets[filled],
                stamps[filled],
                list(compress(keys, filled)),
                list(filter(None, values)),
            )
        (rows, counts, times, labels), reasons = decode(self._layout, values, None if selection.time else stamps)
        source = np.repeat(np.arange(len(counts)), counts)
        within = np.arange(len(source)) - (np.cumsum(counts) - counts)[source]
        ids = Ids(
            {PLACE: offsets[source] << ROW_BITS | within}
            | dict(zip(selection.ids, labels.T, strict=True))
            | {"kafka_partition": partition, "kafka_offset": offsets[source], "kafka_row": within}
            | {MESSAGE_KEY: np.array(keys, object)[source] if any(keys) else None}
        )
        refused = [_dead_letter(partition, int(offsets[at]), keys[at], values[at], why) for at, why in reasons.items()]
        letters = pa.Table.from_pylist(refused, _DEAD_LETTER) if refused else None
        # A checkpoint may lie within a message of several rows.
        new, end = slice(int(np.searchsorted(ids.places, first_place)), None), max(end << ROW_BITS, first_place)
        empty = len(fetched.values) - len(values)
        return Chunk(partition, rows[new], times[new], ids[new], end, letters, empty, not is_plain(rows))


def _dead_letter(partition: int, offset: int, key: bytes | None, value: bytes, reason: str) -> dict[str, object]:
    kept = base64.b64encode(value[:_KEPT_VALUE_BYTES]).decode()
    cells = offset << ROW_BITS, partition, offset, key, reason, kept, len(value)
    return dict(zip(_DEAD_LETTER.names, cells, strict=True))
