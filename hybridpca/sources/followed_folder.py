"""A folder or prefix as a source, whose files are taken as they arrive. It is one partition."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np
import pyarrow as pa

from hybridpca.cluster.routing import make_router
from hybridpca.core.model import Model
from hybridpca.core.rows import Array
from hybridpca.errors import CheckpointError, InputError
from hybridpca.redaction import shown
from hybridpca.sources.arrivals import Arrival, Arrivals
from hybridpca.sources.choices import Choices
from hybridpca.sources.columns import Columns
from hybridpca.sources.feeds import Chunk, Partition, Positions, Reading
from hybridpca.sources.files import Tables, columns_of, files_at, open_tables
from hybridpca.sources.formats import open_table
from hybridpca.sources.header import Header
from hybridpca.sources.ids import PLACE, Ids, id_values
from hybridpca.sources.reading import read_ahead, ticks_of
from hybridpca.sources.shelves import Shelves
from hybridpca.sources.splits import Block, File, Selection, Split
from hybridpca.store.folder import StorageOptions, filesystem
from hybridpca.store.state import State
from hybridpca.windows.watermark import AFTER_ALL

log = logging.getLogger(__name__)

_MOST_JUDGED_FILES = 50
_LIST_SECONDS = 1
# A long listing is repeated more seldom.
_LISTING_SHARE = 0.1


@dataclass(frozen=True)
class FolderLog:
    url: str
    choices: Choices
    storage_options: StorageOptions
    # The job's own files, which may lie in the folder.
    own: tuple[str, ...] = ()

    origin: ClassVar[tuple[str, ...]] = ("source_file", "source_row")

    @property
    def settings(self) -> State:
        return {"input": f"the folder {self.root}"} | self.choices.settings

    @property
    def root(self) -> str:
        return shown(filesystem(self.url, self.storage_options)[1]).rstrip("/")

    @property
    def name(self) -> str:
        return self.root.rpartition("/")[2]

    @property
    def label(self) -> str:
        return shown(self.url)

    def files(self) -> dict[str, File]:
        own = tuple(filesystem(url, self.storage_options)[1].rstrip("/") + "/" for url in self.own)
        return {
            shown(file.path): file for file in files_at(self.url, self.storage_options) if not file.path.startswith(own)
        }

    def begin(self) -> State:
        return {}

    def layout(self, start: State, stop: threading.Event | None) -> State | None:
        before: dict[str, File] = {}
        if not self.files():
            log.warning("No file is in %s yet.", self.label)
        while True:
            files = self.files()
            ready = _settled(files, before) if stop else list(files.values())
            for file in ready:
                with suppress(InputError):
                    if open_table(file, self.choices).header.has_rows:
                        break
            else:
                if stop is None or stop.wait(_LIST_SECONDS):
                    return None
                before = files
                continue
            # A bad file among the others must only become a dead letter.
            with suppress(InputError):
                return self._layout_of(ready[ready.index(file) :][:_MOST_JUDGED_FILES])
            return self._layout_of([file])

    def _layout_of(self, files: list[File]) -> State:
        tables, header = open_tables(files, self.choices)
        first = {"label": header.label, "names": header.names, "named": header.named}
        marks = [table.header.decimal for table in tables if table.header.decimal_shown]
        first |= {"decimal": marks[0], "decimal_shown": True} if marks else {}
        columns = columns_of(tables, replace(header, whole=False), self.choices, more_to_come=True)
        return {"first": first, "columns": columns.saved()}

    def open(self, reading: Reading) -> FolderFeed:
        return FolderFeed(self, reading)


def _settled(files: dict[str, File], before: dict[str, File]) -> list[File]:
    """Those that have not grown since the listing before."""
    return [file for path, file in files.items() if path in before and before[path].version == file.version]


class _Request(NamedTuple):
    read: Callable[[], Block] | None
    selection: Selection
    file: str
    first_row: int
    place: int
    # How many of its rows the job has had; or why the file is refused.
    taken: int = 0
    refusal: str | None = None


def _ids_in(labels: pa.Table, selection: Selection) -> dict[str, Array]:
    """By their places, since a later file may spell their names in another case."""
    return {name: id_values(labels.column(selection.labels.index(name))) for name in selection.ids}


class _SplitReader:
    def read(self, request: _Request) -> list[Chunk]:
        selection = request.selection
        if request.read is None:
            letter = pa.table({PLACE: [request.place], "source_file": [request.file], "reason": [request.refusal]})
            return [
                Chunk(
                    0,
                    np.empty((0, selection.width)),
                    None,
                    Ids({PLACE: np.arange(0)}),
                    request.place + 1,
                    letter,
                )
            ]
        rows, labels, flaws = request.read()
        numbers, named = np.arange(len(rows)), _ids_in(labels, selection)
        origin = {"source_file": request.file, "source_row": request.first_row + numbers}
        ids = Ids({PLACE: request.place + numbers} | named | origin)
        times = ticks_of(labels).view("datetime64[us]") if selection.time else None
        chunk = Chunk(0, rows, times, ids, request.place + len(rows), incomplete=flaws.missing > 0)
        return [chunk.split(request.taken)[1] if request.taken else chunk]


class FolderFeed:
    grown = interleaved = False
    lag = None

    def __init__(self, source: FolderLog, reading: Reading) -> None:
        position, workers, arrivals = reading.positions.get(0, 0), reading.workers, Arrivals(reading.store, reading.job)
        self.partitions = {0: Partition(position)}
        self._source = source
        self._arrivals = arrivals
        self._first = Header(**reading.layout["first"])
        self._columns = Columns.restored(reading.layout["columns"])
        self._workers = workers
        self._router = make_router("rescale", 1, workers.hosts)
        self._files = source.files()
        # The positions of the last two checkpoints. Files before both may go.
        self._acknowledged = deque([0, position], maxlen=2)
        # From the thread that lists: groups of files to read, and until when its word holds that there are no more.
        self._found = deque([[arrival for arrival in arrivals.known if arrival.end > position]])
        self._quiet_until: float | None = None
        self._first_end: int | None = None
        self._failure: BaseException | None = None
        self._require_whole(self._found[0], position)
        self._requests: deque[Iterator[_Request]] = deque()
        self._reads: deque[Future[list[Chunk]]] = deque()
        # The end of each split that is still to be taken, and its earliest tick if no later split has an earlier one.
        self._earliest: deque[tuple[int, int]] = deque()
        self._shelves = Shelves(workers, _SplitReader)
        self._closed = threading.Event()
        threading.Thread(target=self._keep_listing, name="hybridpca-listing", daemon=True).start()

    @property
    def earliest_to_come(self) -> int | None:
        while self._earliest and self._earliest[0][0] <= self.partitions[0].position:
            self._earliest.popleft()
        return self._earliest[0][1] if self._earliest else None

    @property
    def reached_end(self) -> bool:
        return self._first_end is not None and self.partitions[0].position >= self._first_end

    def poll(self, seconds: float, model: Model | None) -> None:
        if self._failure is not None:
            raise self._failure
        state, quiet_until = self.partitions[0], self._quiet_until
        while self._found:
            self._expect(self._found.popleft())
        while self._requests and len(self._reads) + len(state.chunks) <= len(self._workers.hosts):
            if (request := next(self._requests[0], None)) is None:
                self._requests.popleft()
            else:
                self._reads.append(self._shelves.read(int(self._router.deal(0, None)), request, model))
        if not self._reads:
            time.sleep(seconds)
        elif wait([self._reads[0]], seconds).done:
            state.add(*self._reads.popleft().result())
        state.unread = bool(self._reads or self._requests)
        state.drained = not state.unread and quiet_until is not None and time.monotonic() < quiet_until

    def acknowledge(self, positions: Positions) -> None:
        self._acknowledged.append(positions[0])

    def close(self) -> None:
        self._closed.set()
        self._shelves.close()

    def _require_whole(self, arrivals: list[Arrival], position: int) -> None:
        for arrival in arrivals:
            position = arrival.end if arrival.place <= position else position
        if position != self._arrivals.end:
            raise CheckpointError(
                f"The job needs files of {self._source.label} again that are gone. "
                "Start a new job with --no-resume (resume=False)."
            )

    def _expect(self, arrivals: list[Arrival]) -> None:
        for arrival in arrivals:
            end = arrival.place
            for rows, tick in arrival.splits:
                end += rows
                while self._earliest and self._earliest[-1][1] >= tick:
                    self._earliest.pop()
                self._earliest.append((end, tick))
            self._requests.append(self._requests_of(arrival, self.partitions[0].position))

    def _requests_of(self, arrival: Arrival, position: int) -> Iterator[_Request]:
        selection, name = self._columns.selection, arrival.path.removeprefix(self._source.root + "/")
        if arrival.refusal:
            yield _Request(None, selection, name, 0, arrival.place, refusal=arrival.refusal)
            return
        if (file := self._files.get(arrival.path)) is None or file.version != arrival.version:
            raise self._changed(arrival)
        place = arrival.place
        for split, (rows, _) in zip(self._splits(file), arrival.splits, strict=True):
            if rows and place + rows > position:
                yield _Request(split.read, selection, name, place - arrival.place, place, max(position - place, 0))
            place += rows

    def _splits(self, file: File) -> Iterator[Split]:
        choices = self._source.choices._replace(
            decimal_of_others=self._first.decimal if self._first.decimal_shown else None
        )
        return Tables([open_table(file, choices)], self._first, self._columns, choices.time_zone).splits()

    def _changed(self, arrival: Arrival) -> InputError:
        return InputError(
            f"{arrival.path} has changed or gone since the job took it. Put it back, or if its rows have been output, "
            "move it out of the folder. New rows belong in new files, written under a name that begins with a dot."
        )

    def _keep_listing(self) -> None:
        pause = _LIST_SECONDS
        try:
            while not self._closed.wait(pause):
                began, before = time.monotonic(), self._files
                self._files = self._source.files()
                pause = max(_LIST_SECONDS, int((time.monotonic() - began) / _LISTING_SHARE))
                self._take_new(_settled(self._files, before), pause)
        except Exception as error:
            self._failure = error

    def _take_new(self, settled: list[File], pause: float) -> None:
        files, arrivals = self._files, self._arrivals
        # A name may be used again once its file has gone.
        for arrival in {arrival.path: arrival for arrival in arrivals.known}.values():
            if not arrival.refusal and arrival.path in files and files[arrival.path].version != arrival.version:
                raise self._changed(arrival)
        # A refused file that has changed is tried again.
        known = {(arrival.path, arrival.version) for arrival in arrivals.known}
        present = {(path, file.version) for path, file in files.items()}
        arrivals.forget(
            a for a in arrivals.known if (a.path, a.version) not in present and a.end <= self._acknowledged[0]
        )
        found: list[Arrival] = []
        for file in settled:
            if (shown(file.path), file.version) not in known and not self._closed.is_set():
                self._quiet_until = None
                found.append(self._surveyed(file, found[-1].end if found else arrivals.end))
        if found and not self._closed.is_set():
            arrivals.add(found)
            self._found.append(found)
        self._quiet_until = time.monotonic() + 3 * pause if present <= known else None
        self._first_end = arrivals.end if self._first_end is None else self._first_end

    def _surveyed(self, file: File, place: int) -> Arrival:
        """The whole file is read once beforehand, so that it is taken whole or not at all, and none of it is late."""
        selection, splits = self._columns.selection, []
        try:
            for block in read_ahead(self._splits(file), self._workers, make_router("rescale", 1, self._workers.hosts)):
                timed = selection.time is not None and block.n_rows
                splits.append((block.n_rows, int(ticks_of(block.labels).min()) if timed else AFTER_ALL))
                _ids_in(block.labels, selection)
        except InputError as error:
            if error.passing:
                raise
            return Arrival(shown(file.path), file.version, place, (), str(error))
        return Arrival(shown(file.path), file.version, place, tuple(splits))
