"""A Kafka topic: its address, the settings of its clients, and what the brokers say of it."""

import logging
import re
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hybridpca.errors import BrokerError, BrokerOutageError, SettingError, require_extra
from hybridpca.redaction import shown

type KafkaOptions = Mapping[str, Any] | None

ANSWER_SECONDS = 10
_MOST_NOTICES = 1000
_PATIENCE = {"request_timeout": ANSWER_SECONDS}
# The guarantees rest on these.
_RESERVED = (
    *("bootstrap.servers", "metadata.broker.list", "group.id", "transactional.id", "isolation.level"),
    *("enable.auto.commit", "auto.offset.reset", "enable.partition.eof", "enable.idempotence", "acks"),
)
# Errors that no waiting will mend, and what does.
_REMEDIES = {
    "UNKNOWN_TOPIC_OR_PART": "Create the topic, or correct its name.",
    "TOPIC_EXCEPTION": "Correct the topic's name.",
    "MSG_SIZE_TOO_LARGE": "Raise max.message.bytes on the topic, and message.max.bytes in kafka_options.",
    "OFFSET_METADATA_TOO_LARGE": "Raise offset.metadata.max.bytes on the brokers.",
    "INVALID_RECORD": "A compacted topic needs keys: give --id-column, or use another topic.",
    "_INVALID_ARG": "Correct kafka_options.",
    **dict.fromkeys(
        (f"{what}_AUTHORIZATION_FAILED" for what in ("TOPIC", "GROUP", "CLUSTER", "TRANSACTIONAL_ID")),
        "Give the job's user the right to it.",
    ),
}


def is_kafka(url: str) -> bool:
    return url.startswith("kafka://")


@dataclass(frozen=True)
class Topic:
    servers: str
    name: str
    options: Mapping[str, Any] = field(repr=False)

    @classmethod
    def at(cls, url: str, options: KafkaOptions) -> Topic:
        require_extra("Kafka", "confluent_kafka", "kafka")
        if (found := re.fullmatch(r"kafka://([^/@?\s]+)/([\w.-]{1,249})/?", url, re.ASCII)) is None:
            raise SettingError(
                f"{shown(url)} must be kafka://HOST:PORT/TOPIC, with commas between several brokers. "
                "Credentials go in kafka_options."
            )
        for name in set(options or ()) & set(_RESERVED):
            raise SettingError(f"kafka_options has {name}, which hybridpca sets itself. Leave it out.")
        return cls(found[1], found[2], dict(options or {}))

    @property
    def url(self) -> str:
        return f"kafka://{self.servers}/{self.name}"

    def client(self, kind: Any, settings: Mapping[str, Any]) -> Any:
        """A confluent-kafka client. The user's options override those `settings` that are only tuning."""
        # librdkafka would print each failed connection. What matters of that reaches `error_cb`.
        common = {"bootstrap.servers": self.servers, "client.id": "hybridpca", "log_level": logging.NOTSET}
        with self.asking():
            return kind({**common, "reconnect.backoff.max.ms": 2000, **settings, **self.options})

    @contextmanager
    def asking(self) -> Iterator[None]:
        from confluent_kafka import KafkaException

        try:
            yield
        except KafkaException as error:
            raise self.failure(error.args[0]) from None

    def failure(self, error: Any) -> BrokerError:
        said = f"Cannot use {self.url}: {error.str().rstrip('.')}."
        if remedy := _REMEDIES.get(error.name()):
            return BrokerError(f"{said} {remedy}")
        return BrokerOutageError(f"{said} Check the address, and the security settings in kafka_options.")


class Description(NamedTuple):
    id: str
    partitions: int


class Brokers:
    """Questions about one topic."""

    def __init__(self, topic: Topic) -> None:
        from confluent_kafka.admin import AdminClient

        self._topic = topic
        self._trouble: dict[str, Any] = {}
        note = self._trouble.__setitem__
        settings = {"allow.auto.create.topics": False, "error_cb": lambda error: note(error.name(), error)}
        self._admin = topic.client(AdminClient, settings)

    def describe(self) -> Description:
        from confluent_kafka import TopicCollection

        (asked,) = self._admin.describe_topics(TopicCollection([self._topic.name]), **_PATIENCE).values()
        described = self._answer(asked)
        return Description(str(described.topic_id), len(described.partitions))

    def count_partitions(self) -> int:
        """For asking often: confluent-kafka 2.16 leaks a few hundred bytes in each `describe`."""
        with self._topic.asking():
            found = self._admin.list_topics(self._topic.name, ANSWER_SECONDS).topics[self._topic.name]
        if found.error is not None:
            raise self._topic.failure(found.error)
        return len(found.partitions)

    def offsets(self, partitions: int, where: str | int, committed: bool = True) -> dict[int, int]:
        """The "earliest" or "latest" of each partition, or the first at a time in milliseconds, or else -1."""
        from confluent_kafka import IsolationLevel, TopicPartition
        from confluent_kafka.admin import OffsetSpec

        spec = getattr(OffsetSpec, where)() if isinstance(where, str) else OffsetSpec.for_timestamp(where)
        asked = self._admin.list_offsets(
            {TopicPartition(self._topic.name, partition): spec for partition in range(partitions)},
            isolation_level=IsolationLevel.READ_COMMITTED if committed else IsolationLevel.READ_UNCOMMITTED,
            **_PATIENCE,
        )
        return {place.partition: self._answer(answer).offset for place, answer in asked.items()}

    def _answer(self, asked: Future[Any]) -> Any:
        self._admin.poll(0)
        self._trouble.clear()
        # The request times out by itself, but would not say why.
        deadline = time.monotonic() + ANSWER_SECONDS - 0.5
        while not wait([asked], 0.1).done:
            self._admin.poll(0)
            refused = self._trouble.get("_AUTHENTICATION") or self._trouble.get("_SSL")
            if refused or (self._trouble and time.monotonic() > deadline):
                # A failed connection says more than the news that all brokers are down, whichever came first.
                cause = refused or self._trouble.get("_TRANSPORT") or next(iter(self._trouble.values()))
                raise self._topic.failure(cause)
        with self._topic.asking():
            return asked.result()


class Group:
    """A consumer group's offsets in one topic. It is never joined.

    AdminClient is not used for these: in librdkafka 2.16 it aborts the process if the coordinator drops out.
    """

    def __init__(self, topic: Topic, name: str) -> None:
        from confluent_kafka import Consumer

        self.name = name
        self._topic = topic
        # A commit has no time limit of its own, and waits this long for the coordinator and for its answer.
        limits = dict.fromkeys(("session.timeout.ms", "socket.timeout.ms"), 1000 * ANSWER_SECONDS)
        settings = {"group.id": name, "enable.auto.commit": False, "isolation.level": "read_committed"}
        self._consumer = topic.client(Consumer, settings | limits)

    @property
    def for_transactions(self) -> object:
        return self._consumer.consumer_group_metadata()

    def commit(self, offsets: Mapping[int, int]) -> None:
        from confluent_kafka import TopicPartition

        places = [TopicPartition(self._topic.name, partition, offset) for partition, offset in offsets.items()]
        with self._topic.asking():
            # Notices of lost connections would pile up.
            self._consumer.consume(_MOST_NOTICES, 0)
            self._checked(self._consumer.commit(offsets=places, asynchronous=False))

    def note(self) -> str | None:
        """The metadata that is committed for the first partition, once no transaction is under way."""
        from confluent_kafka import TopicPartition

        with self._topic.asking():
            (place,) = self._checked(self._consumer.committed([TopicPartition(self._topic.name, 0)], ANSWER_SECONDS))
        return str(place.metadata) if place.metadata else None

    def close(self) -> None:
        self._consumer.close()

    def _checked(self, places: list[Any]) -> list[Any]:
        for place in places:
            if place.error is not None:
                raise self._topic.failure(place.error)
        return places
