"""Deals a topic's ranges of offsets to the workers, and puts what they have fetched in order."""

import logging
import threading
import time
from collections import Counter, deque
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from hybridpca.cluster.routing import make_router
from hybridpca.core.model import Model
from hybridpca.core.rows import BLOCK_BYTES
from hybridpca.errors import BrokerError, BrokerOutageError
from hybridpca.sources.columns import Columns
from hybridpca.sources.feeds import Chunk, Partition, Positions, Reading
from hybridpca.sources.kafka_reader import ENDLESS, KafkaReader, Range
from hybridpca.sources.kafka_topic import Brokers, Group, Topic
from hybridpca.sources.messages import ROW_BITS, MessageLayout
from hybridpca.sources.shelves import Shelves

log = logging.getLogger(__name__)

_SURVEY_SECONDS, _STALE_SECONDS = 0.25, 2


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
        self._router = make_router(reading.routing, len(places), workers.hosts)
        # How many offsets make about a block of rows.
        self._stint_offsets = (
            max(BLOCK_BYTES // (4 * layout.columns.selection.width), 1) if layout.format == "float32" else 64
        )
        self._stints: dict[int, deque[_Stint]] = {partition: deque() for partition in places}
        for partition, place in places.items():
            self._add_stint(partition, place)
        self._reads: dict[Future[list[Chunk]], tuple[int, dict[int, _Stint]]] = {}
        self._survey = self._first_survey = self._look()
        self._failure: BaseException | None = None
        self._shelves = Shelves(workers, partial(KafkaReader, topic, layout))
        self._group = Group(topic, group)
        self._closed = threading.Event()
        threading.Thread(target=self._keep_looking, name="hybridpca-survey", daemon=True).start()

    @property
    def grown(self) -> bool:
        return len(self._survey.readable) > len(self.partitions)

    @property
    def lag(self) -> int:
        ends = self._survey.readable
        return sum(max(ends[p] - (state.position >> ROW_BITS), 0) for p, state in self.partitions.items())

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
            self._group.commit({p: place >> ROW_BITS for p, place in positions.items()})
        except BrokerError as error:
            # Only lag tools read them.
            log.warning("The offsets of group %s were not committed. %s", self._group.name, error)

    def close(self) -> None:
        self._closed.set()
        self._shelves.close()
        self._group.close()

    def _add_stint(self, partition: int, place: int) -> None:
        first = place >> ROW_BITS
        stop = first + self._stint_offsets if self._router.reach(partition) > 1 else ENDLESS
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
            self._stint_offsets = min(max(fitting, 1), 16 * (head.stop - head.first), ENDLESS >> 8)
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
        asked_at, count = time.monotonic(), max(self._brokers.count_partitions(), len(self.partitions))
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
