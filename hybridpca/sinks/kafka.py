"""Rows to a Kafka topic as JSON objects: in transactions, or for alarms, at once."""

import base64
import threading
import zlib
from collections import deque
from concurrent.futures import Future, wait
from contextlib import closing, suppress
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa

from hybridpca.errors import BrokerOutageError, SettingError
from hybridpca.sinks.tables import json_objects
from hybridpca.sources.feeds import Positions, furthest
from hybridpca.sources.ids import id_values
from hybridpca.sources.kafka_topic import ANSWER_SECONDS, Brokers, Group, Topic

# The positions must fit the 4,096 bytes that a broker keeps beside an offset.
MOST_PARTITIONS = 400

_PATIENCE = 2 * ANSWER_SECONDS
_ANY_PARTITION = -1
# After bootstrapping again, librdkafka 2.16 waits for a coordinator that it has dropped. A new attempt starts afresh.
_TRANSACTIONAL = {"linger.ms": 20, "metadata.recovery.strategy": "none"}


class _Sender:
    """A producer whose queue is bounded, and whose failures are heard."""

    def __init__(self, topic: Topic, key: str | None, settings: dict[str, object]) -> None:
        from confluent_kafka import Producer

        self.brokers = Brokers(topic)
        self.partitions = self.brokers.describe().partitions
        self._topic = topic
        self._key = key
        failed = self._failed = deque[Any](maxlen=1)
        common = {
            "enable.idempotence": True,
            "queue.buffering.max.kbytes": 65_536,
            # As Java's clients do it, so that a key has the same partition in topics of the same size.
            "partitioner": "murmur2_random",
            "delivery.report.only.error": True,
            "on_delivery": lambda error, _: failed.append(error),
        }
        self.producer = topic.client(Producer, common | settings)

    def send(self, table: pa.Table) -> None:
        names = table.column_names
        keys = id_values(table[self._key]).tolist() if self._key in names else repeat(None)
        # Rows without a key keep the order that they had in their partition.
        sources = table["kafka_partition"].to_numpy() if "kafka_partition" in names else np.zeros(len(table), int)
        produce, name = self.producer.produce, self._topic.name
        with self._topic.asking():
            for value, key, partition in zip(
                json_objects(table), keys, (sources % self.partitions).tolist(), strict=False
            ):
                arguments = name, value, key, partition if key is None else _ANY_PARTITION
                try:
                    produce(*arguments)
                except BufferError:
                    self.flush()
                    produce(*arguments)
            self.producer.poll(0)
        self._raise_failure()

    def flush(self) -> None:
        with self._topic.asking():
            left = self.producer.flush(_PATIENCE)
        self._raise_failure()
        if left:
            raise BrokerOutageError(f"{self._topic.url} has taken no messages for {_PATIENCE} s. Check the brokers.")

    def close(self) -> None:
        self.producer.purge(blocking=False)
        self.producer.poll(0)

    def _raise_failure(self) -> None:
        if self._failed:
            raise self._topic.failure(self._failed[0])


class AlarmTopic(_Sender):
    def __init__(self, topic: Topic, key: str | None) -> None:
        super().__init__(topic, key, {"linger.ms": 0})
        with topic.asking():
            # The first alarm must not wait for the topic's metadata.
            self.producer.list_topics(topic.name, ANSWER_SECONDS)

    write = _Sender.send


class TopicOutlet:
    """Each transaction also commits the source's positions, as the metadata of an offset of a group of its own.

    A crashed transaction cannot be taken up again with librdkafka, so none waits for a checkpoint.
    """

    def __init__(self, topic: Topic, name: str, key: str | None, partitions: int) -> None:
        if partitions > MOST_PARTITIONS:
            raise SettingError(
                f"The input has {partitions:,} partitions, but with an output to Kafka the limit is {MOST_PARTITIONS}. "
                "Write to files."
            )
        self._topic = topic
        self._sender = _Sender(topic, key, {"transactional.id": name, **_TRANSACTIONAL})
        self._under_way, self._end = False, 0
        with topic.asking(), closing(Group(topic, name)) as group:
            # This fences off any other writer, and ends its transaction. Only then are the positions final.
            self._sender.producer.init_transactions(_PATIENCE)
            self._group, note = group.for_transactions, group.note()
        self.done: Positions = dict(enumerate(_decoded(note))) if note else {}

    def write(self, table: pa.Table) -> None:
        if not self._under_way:
            with self._topic.asking():
                self._sender.producer.begin_transaction()
            self._under_way = True
        self._sender.send(table)

    def commit(self, positions: Positions, at_checkpoint: bool) -> None:
        if not self._under_way:
            return
        done = furthest(self.done, positions)
        self._sender.flush()
        if at_checkpoint or not self._end:
            self._find_end()
        with self._topic.asking():
            self._send_note(_encoded([done.get(partition, 0) for partition in range(max(done) + 1)]))
            self._sender.producer.commit_transaction(_PATIENCE)
        self.done, self._under_way = done, False

    def close(self) -> None:
        from confluent_kafka import KafkaException

        self._sender.close()
        if self._under_way:
            # Left open, it would hold up the topic's readers until it timed out.
            with suppress(KafkaException):
                self._sender.producer.abort_transaction(1)

    def _find_end(self) -> None:
        """The note's offset stays near the topic's end, only so that lag tools have little to report of its group."""
        with suppress(BrokerOutageError):
            # The first question renews what the second needs to know of leaders.
            self._sender.brokers.count_partitions()
            self._end = self._sender.brokers.offsets(1, "latest", committed=False)[0]

    def _send_note(self, note: str) -> None:
        """librdkafka 2.16 ignores this call's time limit while the group's coordinator is away, so it may be left."""
        from confluent_kafka import TopicPartition

        sent, place = Future[None](), TopicPartition(self._topic.name, 0, self._end, note)

        def send() -> None:
            try:
                sent.set_result(self._sender.producer.send_offsets_to_transaction([place], self._group, _PATIENCE))
            except Exception as error:
                sent.set_exception(error)

        threading.Thread(target=send, name="hybridpca-note", daemon=True).start()
        if not wait([sent], _PATIENCE).done:
            raise BrokerOutageError(f"{self._topic.url} has taken no positions for {_PATIENCE} s. Check the brokers.")
        sent.result()


def _encoded(places: list[int]) -> str:
    return base64.b85encode(zlib.compress(np.array(places, "<i8").tobytes())).decode()


def _decoded(note: str) -> list[int]:
    return list(np.frombuffer(zlib.decompress(base64.b85decode(note)), "<i8").tolist())
