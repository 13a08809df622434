"""A Kafka topic as a source. The driver deals out ranges of offsets, and the workers fetch them."""

import logging
import sys
import threading
import time
from collections import Counter, deque
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import ClassVar, NamedTuple

from hybridpca.cluster.routing import make_router
from hybridpca.core.model import Model
from hybridpca.core.rows import BLOCK_BYTES
from hybridpca.errors import BrokerError, BrokerOutageError, InputError, require_choice
from hybridpca.sources.columns import Choices, Columns
from hybridpca.sources.feeds import Chunk, Partition, Positions, Reading
from hybridpca.sources.kafka_reader import Fetcher, KafkaReader, Range
from hybridpca.sources.kafka_topic import Brokers, Topic
from hybridpca.sources.message_kinds import count_rows, layout_of
from hybridpca.sources.messages import FORMATS, ROW_BITS, MessageLayout
from hybridpca.sources.shelves import Shelves
from hybridpca.store.snapshots import Moment, utc
from hybridpca.store.state import State

log = logging.getLogger(__name__)

_SAMPLED_MESSAGES, _SAMPLED_BYTES = 100, 4 << 20
_LEAST_SAMPLED_ROWS = 10
_SURVEY_SECONDS, _STALE_SECONDS = 0.25, 2
_ENDLESS = sys.maxsize >> ROW_BITS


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
                ends = brokers.offsets(brokers.describe().partitions, "latest")
                places = {partition: places.get(partition, 0) for partition in ends}
                for fetched in fetcher.fetch({p: Range(place, _ENDLESS) for p, place in places.items()}):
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

    def open(self, reading: Reading) -> "KafkaFeed":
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


class _Survey(NamedTuple):
    asked_at: float
    readable: dict[int, int]  # up to the first open transaction
    written: dict[int, int]


@dataclass
class _Stint:
    """A range of offsets for one worker. Its chunks wait here until the ranges before it are finished."""

    worker: int
    first: int
    place: int
    stop: int
    chunks: list[Chunk] = field(default_factory=list)
    nbytes: int = 0

    @property
    def finished(self) -> bool:
        return self.place >> ROW_BITS >= self.stop


class KafkaFeed:
    earliest_to_come = None
    interleaved = True

    def __init__(self, topic: Topic, brokers: Brokers, group: str, reading: Reading) -> None:
        places, workers, saved = reading.positions, reading.workers, reading.layout
        layout = MessageLayout(saved["format"], Columns.restored(saved["columns"]), saved["length"])
        self.partitions = {partition: Partition(place) for partition, place in places.items()}
        self._brokers = brokers
        self._group = group
        self._router = make_router(reading.routing, len(places), workers.hosts)
        # How many offsets make about a block of rows.
        self._stint_offsets = max(BLOCK_BYTES // (4 * len(layout.features)), 1) if layout.format == "float32" else 64
        self._stints: dict[int, deque[_Stint]] = {partition: deque() for partition in places}
        for partition, place in places.items():
            self._add_stint(partition, place)
        self._reads: dict[Future[list[Chunk]], tuple[int, dict[int, _Stint]]] = {}
        self._survey = self._first_survey = self._look()
        self._failure: BaseException | None = None
        self._shelves = Shelves(workers, partial(KafkaReader, topic, layout))
        self._closed = threading.Event()
        threading.Thread(target=self._keep_looking, name="hybridpca-survey", daemon=True).start()

    @property
    def grown(self) -> bool:
        return len(self._survey.readable) > len(self.partitions)

    @property
    def reached_end(self) -> bool:
        ends = self._first_survey.readable
        return all(state.position >> ROW_BITS >= ends[p] for p, state in self.partitions.items())

    def poll(self, seconds: float, model: Model | None) -> None:
        if self._failure is not None:
            raise self._failure
        if not self._reads:
            time.sleep(seconds)
        for read in wait(self._reads, seconds, FIRST_COMPLETED).done:
            _, stints = self._reads.pop(read)
            for chunk in read.result():
                stint = stints[chunk.partition]
                stint.chunks.append(chunk)
                stint.place, stint.nbytes = chunk.end, stint.nbytes + chunk.nbytes
        survey = self._survey
        for partition, state in self.partitions.items():
            offset = self._pass_on(partition, survey.readable[partition])
            state.unread = offset < survey.readable[partition]
            state.drained = offset >= survey.written[partition] and time.monotonic() - survey.asked_at < _STALE_SECONDS
        for worker, stints in self._wanted().items():
            ranges = {partition: Range(stint.place, stint.stop) for partition, stint in stints.items()}
            self._reads[self._shelves.read(worker, ranges, model)] = worker, stints

    def acknowledge(self, positions: Positions) -> None:
        try:
            self._brokers.commit(self._group, {p: place >> ROW_BITS for p, place in positions.items()})
        except BrokerError as error:
            # Only lag tools read them.
            log.warning("The offsets of group %s were not committed. %s", self._group, error)

    def close(self) -> None:
        self._closed.set()
        self._shelves.close()

    def _add_stint(self, partition: int, place: int) -> None:
        first = place >> ROW_BITS
        stop = first + self._stint_offsets if self._router.reach(partition) > 1 else _ENDLESS
        self._stints[partition].append(_Stint(int(self._router.deal(partition, None)), first, place, stop))

    def _pass_on(self, partition: int, readable: int) -> int:
        """Queue the chunks that are next in order, and deal more ranges. Returns the offset that has been reached."""
        stints = self._stints[partition]
        while True:
            # A range cannot be asked for before the partition has reached it.
            while len(stints) < self._router.reach(partition) and stints[-1].stop <= readable:
                self._add_stint(partition, stints[-1].stop << ROW_BITS)
            head = stints[0]
            while head.chunks:
                self.partitions[partition].add(head.chunks.pop(0))
            if not head.finished:
                return head.place >> ROW_BITS
            fitting = BLOCK_BYTES * (head.stop - head.first) // max(head.nbytes, 1)
            self._stint_offsets = min(max(fitting, 1), 16 * (head.stop - head.first), _ENDLESS >> 8)
            if len(stints) == 1:
                self._add_stint(partition, head.place)
            stints.popleft()

    def _wanted(self) -> dict[int, dict[int, _Stint]]:
        """For each worker that is free, the ranges that it has room to read."""
        waiting, held = {}, Counter[int]()
        for partition, stints in self._stints.items():
            for stint in stints:
                nbytes = self.partitions[partition].nbytes if stint is stints[0] else stint.nbytes
                waiting[id(stint)], held[stint.worker] = nbytes, held[stint.worker] + nbytes
        busy = {worker for worker, _ in self._reads.values()}
        wanted: dict[int, dict[int, _Stint]] = {}
        for partition, stints in self._stints.items():
            for stint in stints:
                # A partition that the job waits for is always read, or the others' rows could never be taken.
                awaited = stint is stints[0] and not waiting[id(stint)]
                room = waiting[id(stint)] < BLOCK_BYTES and held[stint.worker] < 2 * BLOCK_BYTES
                if stint.worker not in busy and not stint.finished and (awaited or room):
                    wanted.setdefault(stint.worker, {}).setdefault(partition, stint)
        return wanted

    def _look(self) -> _Survey:
        asked_at, count = time.monotonic(), max(self._brokers.describe().partitions, len(self.partitions))
        return _Survey(asked_at, *(self._brokers.offsets(count, "latest", committed) for committed in (True, False)))

    def _keep_looking(self) -> None:
        out = False
        while not self._closed.wait(_SURVEY_SECONDS):
            try:
                self._survey, out = self._look(), False
            except BrokerOutageError as error:
                if not (out or self._closed.is_set()):
                    log.warning("Waiting for Kafka. %s", error)
                out = True
            except Exception as error:
                self._failure = error
                return
