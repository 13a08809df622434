"""Fetches ranges of offsets and decodes them, on a worker."""

import base64
import time
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from itertools import compress, groupby
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from hybridpca.sources.feeds import PLACE, Chunk, row_ids
from hybridpca.sources.kafka_topic import Topic
from hybridpca.sources.messages import ROW_BITS, MessageLayout, decode

_READ_BYTES, _READ_MESSAGES = 16 << 20, 1 << 16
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
}
_DEAD_LETTER = pa.schema(
    dict.fromkeys((PLACE, "kafka_partition", "kafka_offset"), pa.int64())
    | dict.fromkeys(("kafka_key", "reason", "value_base64"), pa.string())
    | {"bytes": pa.int64()}
)


class Range(NamedTuple):
    place: int  # the offset to start at, and the row within that message
    stop: int  # the first offset beyond it


class Fetched(NamedTuple):
    partition: int
    messages: list[Any]
    end: int  # the offset to go on from


class Fetcher:
    def __init__(self, topic: Topic) -> None:
        from confluent_kafka import Consumer

        self._topic = topic
        self._consumer = topic.client(Consumer, _CONSUMER)
        # The offset that each assigned partition will deliver next.
        self._assigned: dict[int, int] = {}
        self._most = 64

    def fetch(self, ranges: Mapping[int, Range]) -> Iterator[Fetched]:
        """Some of what the ranges hold. Partitions with nothing new are left out."""
        from confluent_kafka import KafkaError, Message

        self._assign({partition: wanted.place >> ROW_BITS for partition, wanted in ranges.items()})
        for partition, group in groupby(sorted(self._consume(), key=Message.partition), Message.partition):
            events = messages = list(group)
            if any(map(Message.error, events)):
                for error in filter(None, map(Message.error, events)):
                    if error.code() != KafkaError._PARTITION_EOF:
                        raise self._topic.failure(error)
                messages = [message for message in events if message.error() is None]
            # Only the end-of-partition event tells of offsets that hold no message, as after a transaction.
            reached = self._assigned[partition] = events[-1].offset() + (events[-1].error() is None)
            stop = ranges[partition].stop
            yield Fetched(partition, messages[: bisect_left(messages, stop, key=Message.offset)], min(reached, stop))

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

    def _consume(self) -> list[Any]:
        deadline, messages = time.monotonic() + _WAIT_SECONDS, list[Any]()
        with self._topic.asking():
            while not messages and time.monotonic() < deadline:
                messages = self._consumer.consume(self._most, _GATHER_SECONDS)
        if size := sum(map(len, some := messages[:: len(messages) // 16 + 1])):
            self._most = min(max(_READ_BYTES * len(some) // size, 1), _READ_MESSAGES)
        return messages


class KafkaReader:
    def __init__(self, topic: Topic, layout: MessageLayout) -> None:
        self._fetcher = Fetcher(topic)
        self._layout = layout

    def read(self, ranges: Mapping[int, Range]) -> list[Chunk]:
        return [self._chunk(fetched, ranges[fetched.partition].place) for fetched in self._fetcher.fetch(ranges)]

    def _chunk(self, fetched: Fetched, first_place: int) -> Chunk:
        from confluent_kafka import Message

        partition, messages, selection = fetched.partition, fetched.messages, self._layout.columns.selection
        values = list(map(Message.value, messages))
        if not all(values):
            messages, values = list(compress(messages, values)), list(filter(None, values))
        stamps = (
            None if selection.time else np.array(list(map(itemgetter(1), map(Message.timestamp, messages))), np.int64)
        )
        (rows, counts, times, labels), reasons = decode(self._layout, values, stamps)
        source = np.repeat(np.arange(len(counts)), counts)
        offsets = np.array(list(map(Message.offset, messages)), np.int64)[source]
        within = np.arange(len(source)) - (np.cumsum(counts) - counts)[source]
        keys = list(map(Message.key, messages))
        ids = row_ids(
            len(rows),
            **{PLACE: offsets << ROW_BITS | within} | ({selection.id: labels} if selection.id else {}),
            kafka_partition=partition,
            kafka_offset=offsets,
            kafka_row=within,
            kafka_key=np.array(list(map(_text, keys)), object)[source] if any(keys) else None,
        )
        # A checkpoint may lie within a message of several rows.
        new = slice(int(np.searchsorted(ids[PLACE], first_place)), None)
        refused = [_dead_letter(messages[index], reason) for index, reason in reasons.items()]
        return Chunk(
            partition,
            rows[new],
            times[new],
            ids[new],
            max(fetched.end << ROW_BITS, first_place),
            pa.Table.from_pylist(refused, _DEAD_LETTER) if refused else None,
            len(fetched.messages) - len(messages),
        )


def _text(key: bytes | None) -> str | None:
    return key.decode(errors="backslashreplace") if key else None


def _dead_letter(message: Any, reason: str) -> dict[str, object]:
    value = message.value()
    origin = message.offset() << ROW_BITS, message.partition(), message.offset(), _text(message.key())
    kept = base64.b64encode(value[:_KEPT_VALUE_BYTES]).decode()
    return dict(zip(_DEAD_LETTER.names, (*origin, reason, kept, len(value)), strict=True))
