"""A Kafka topic as a source: where a job starts, what its messages hold, and whether it can go on."""

import logging
import threading
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import ClassVar

from hybridpca.errors import BrokerError, InputError, SettingError, require_choice
from hybridpca.sources.choices import Choices
from hybridpca.sources.feeds import Positions, Reading
from hybridpca.sources.kafka_feed import KafkaFeed
from hybridpca.sources.kafka_reader import ENDLESS, Fetcher, Range
from hybridpca.sources.kafka_topic import Brokers, Topic
from hybridpca.sources.message_kinds import count_rows, layout_of
from hybridpca.sources.messages import FORMATS, ROW_BITS
from hybridpca.store.snapshots import Moment, utc
from hybridpca.store.state import State

log = logging.getLogger(__name__)

_SAMPLED_MESSAGES, _SAMPLED_BYTES = 100, 4 << 20
_LEAST_SAMPLED_ROWS = 10


@dataclass(frozen=True)
class KafkaLog:
    topic: Topic
    choices: Choices
    format: str | None = None
    start: Moment = "earliest"
    group: str | None = None
    skip_lost: bool = False

    origin: ClassVar[tuple[str, ...]] = ("kafka_partition", "kafka_offset", "kafka_row")

    def __post_init__(self) -> None:
        if self.format is not None:
            require_choice("format", self.format, FORMATS)
        if self.choices.time_zone is not None:
            raise SettingError(
                "time_zone was given, but a topic's order cannot tell the two hours apart when the clocks go back. "
                "Send times with offsets, or use the messages' own."
            )
        self._where()

    @property
    def settings(self) -> State:
        return {
            "input": f"the topic {self.topic.name}",
            "format": self.format,
            "start": self._where(),
        } | self.choices.settings

    @property
    def name(self) -> str:
        return self.topic.name

    @property
    def label(self) -> str:
        return self.topic.url

    def begin(self) -> State:
        brokers = Brokers(self.topic)
        topic_id, partitions = brokers.describe()
        latest, offsets = brokers.offsets(partitions, "latest"), brokers.offsets(partitions, self._where())
        return {
            "topic_id": topic_id,
            "offsets": [offsets[p] if offsets[p] >= 0 else latest[p] for p in range(partitions)],
        }

    def layout(self, start: State, stop: threading.Event | None) -> State | None:
        brokers, values = Brokers(self.topic), list[bytes]()
        places = self._readable(brokers, start, {})
        with closing(Fetcher(self.topic)) as fetcher:
            while True:
                ends = brokers.offsets(brokers.count_partitions(), "latest")
                places = {partition: places.get(partition, 0) for partition in ends}
                for fetched in fetcher.fetch({p: Range(place, ENDLESS) for p, place in places.items()}):
                    values += islice(filter(None, fetched.values), _SAMPLED_MESSAGES)
                    places[fetched.partition] = fetched.end << ROW_BITS
                enough = len(values) >= _SAMPLED_MESSAGES or (
                    len(values) > 2 and sum(map(len, values)) > _SAMPLED_BYTES
                )
                drained = all(places[partition] >> ROW_BITS >= end for partition, end in ends.items())
                # A stray first message must not decide for all the others.
                clear = enough or (drained and (stop is None or count_rows(values) >= _LEAST_SAMPLED_ROWS))
                if clear and (found := layout_of(values, self.label, self.choices, self.format)):
                    return {"format": found.format, "length": found.length, "columns": found.columns.saved()}
                if enough or (values and drained and stop is None):
                    raise InputError(
                        f"The first {len(values):,} messages of {self.label} are not clearly JSON objects, JSON "
                        f"arrays, little-endian float32 vectors or Arrow batches; one begins {values[0][:24]!r}. "
                        "Name their --format, or --start after them."
                    )
                if drained if stop is None else stop.is_set():
                    return None

    def open(self, reading: Reading) -> KafkaFeed:
        brokers = Brokers(self.topic)
        reading = reading._replace(positions=self._readable(brokers, reading.start, reading.positions))
        return KafkaFeed(self.topic, brokers, self.group or f"hybridpca-{reading.job}", reading)

    def _where(self) -> str | int:
        if isinstance(self.start, str) and self.start in ("earliest", "latest"):
            return self.start
        return max(int(utc(self.start, "start", "earliest, latest or ").astype("datetime64[ms]").astype(int)), 0)

    def _readable(self, brokers: Brokers, start: State, positions: Positions) -> dict[int, int]:
        """A place for each partition that the topic has now, if it still holds all that follows."""
        topic_id, partitions = brokers.describe()
        anew = "Start a new job with --no-resume (resume=False)."
        if topic_id != start["topic_id"]:
            raise BrokerError(f"{self.label} is not the topic that the job has read, but one of the same name. {anew}")
        places = dict.fromkeys(range(partitions), 0) | {p: at << ROW_BITS for p, at in enumerate(start["offsets"])}
        places |= positions
        lows, highs = brokers.offsets(partitions, "earliest"), brokers.offsets(partitions, "latest", committed=False)
        for partition, place in places.items():
            offset, where = place >> ROW_BITS, f"Partition {partition} of {self.label}"
            if offset > highs[partition]:
                raise BrokerError(f"{where} ends at offset {highs[partition]}, but had reached {offset}. {anew}")
            if offset < lows[partition]:
                lost = (
                    f"{where} has lost offsets {offset} to {lows[partition] - 1} to retention before the job had them"
                )
                if not self.skip_lost:
                    raise BrokerError(f"{lost}. To go on without them, give --skip-lost (skip_lost=True).")
                log.warning("%s. Going on without them.", lost)
                places[partition] = lows[partition] << ROW_BITS
        return places
