"""What a source that never ends provides: partitions of rows, each row at a place that it can be read from again."""

import threading
from collections import deque
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Protocol

import pyarrow as pa
import pyarrow.compute as pc

from hybridpca.cluster.workers import Workers
from hybridpca.core.model import Model
from hybridpca.core.rows import Array
from hybridpca.sources.ids import PLACE, Ids
from hybridpca.store.folder import Folder
from hybridpca.store.state import State

# For each partition, the place from which nothing has been taken yet.
type Positions = Mapping[int, int]

_LABEL_BYTES = 64


def furthest(one: Positions, other: Positions) -> Positions:
    return {partition: max(one.get(partition, 0), other.get(partition, 0)) for partition in {*one, *other}}


class Chunk(NamedTuple):
    """All that a partition has before the place `end`, since the chunk before."""

    partition: int
    rows: Any  # an array where it is read, and `HeldRows` on the driver
    times: Array | None
    ids: Ids
    end: int
    refused: pa.Table | None = None
    empty: int = 0
    incomplete: bool = False  # whether the rows may have gaps

    @property
    def nbytes(self) -> int:
        """About what it holds, here and on its worker."""
        refused = self.refused.nbytes if self.refused else 0
        return int(len(self.rows) * (self.rows.shape[1] * self.rows.dtype.itemsize + _LABEL_BYTES) + refused)

    def split(self, count: int) -> tuple[Chunk, Chunk]:
        """Its first `count` rows, and the others, of which there must be some."""
        end, refused = int(self.ids.places[count]), self.refused
        head, rest = (
            self._replace(
                rows=self.rows[rows], times=None if self.times is None else self.times[rows], ids=self.ids[rows]
            )
            for rows in (slice(count), slice(count, None))
        )
        cut = 0 if refused is None else pc.sum(pc.less(refused[PLACE], end), min_count=0).as_py()
        before, after = (None, None) if refused is None else (refused[:cut], refused[cut:])
        return head._replace(end=end, refused=before, empty=0), rest._replace(refused=after)


class Partition:
    """The chunks that have been read but not yet taken, and what is known of the rest."""

    def __init__(self, position: int) -> None:
        self.position = position
        self.chunks: deque[Chunk] = deque()
        self.nbytes = 0
        # Whether more can be read now; and whether the source has just confirmed that it has no more at all.
        self.unread, self.drained = True, False

    @property
    def caught_up(self) -> bool:
        return self.drained and not self.chunks

    def add(self, chunk: Chunk) -> None:
        self.chunks.append(chunk)
        self.nbytes += chunk.nbytes

    def take(self, count: int) -> Chunk:
        """At most `count` rows of the first chunk."""
        chunk = self.chunks.popleft()
        self.nbytes -= chunk.nbytes
        if count < len(chunk.rows):
            chunk, rest = chunk.split(count)
            self.chunks.appendleft(rest)
            self.nbytes += rest.nbytes
        self.position = chunk.end
        return chunk


class Feed(Protocol):
    """A source, as one set of workers reads it."""

    partitions: dict[int, Partition]
    # Whether all rows have times, by which the partitions are to be kept in step.
    interleaved: bool

    def poll(self, seconds: float, model: Model | None) -> None:
        """Wait that long at most for chunks, and ask for more, to be scored with `model`."""

    @property
    def earliest_to_come(self) -> int | None:
        """A tick that no row still to be taken lies before, if the source knows one."""

    @property
    def lag(self) -> int | None:
        """The messages that have not been taken, if the source has messages."""

    @property
    def grown(self) -> bool:
        """Whether the source has new partitions, which takes a new feed."""

    @property
    def reached_end(self) -> bool:
        """Whether all that was there at the start has been taken."""

    def acknowledge(self, positions: Positions) -> None:
        """Called from another thread, once a checkpoint holds these."""

    def close(self) -> None: ...


class Reading(NamedTuple):
    """Who reads a source, and from where. Partitions without a position are read from where the job started."""

    job: str
    store: Folder
    start: State
    layout: State
    positions: Positions
    workers: Workers
    routing: str


class Log(Protocol):
    """A source that can be read again from any position."""

    # The fields of the ids that tell a row from all others.
    origin: ClassVar[tuple[str, ...]]

    @property
    def name(self) -> str:
        """What the ids of its alarms begin with."""

    @property
    def label(self) -> str: ...

    @property
    def settings(self) -> State:
        """Those that decide which rows it gives. `input` names the source."""

    def begin(self) -> State:
        """Where a new job starts."""

    def layout(self, start: State, stop: threading.Event | None) -> State | None:
        """How the rows are laid out, from the first of them, with their saved `columns`.

        It waits for rows until `stop` is set or, without one, not at all.
        """

    def open(self, reading: Reading) -> Feed: ...
