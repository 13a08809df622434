"""A job's checkpoints, in its store: how they are written, found again and cleaned up."""

import io
import logging
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from hybridpca.errors import CheckpointError, DamagedError
from hybridpca.store.folder import Folder, reaching
from hybridpca.store.ledger import Ledger
from hybridpca.store.state import Part, State, no_part, pack, unpack

log = logging.getLogger(__name__)

_LEDGER, _PARTS = "checkpoints", "checkpoints/parts"


class Record(NamedTuple):
    """A job's start record, and perhaps its state at a later time."""

    start: State
    state: State | None


class Checkpoints:
    """Kept are the job's start record, from which it can do everything again, and its last two checkpoints."""

    def __init__(self, folder: Folder, codec: str) -> None:
        self.folder = folder
        self._codec = codec
        self._ledger = Ledger(folder, _LEDGER)
        self._taken_at = 0
        self._start: State = {}
        self._start_number = 0
        # The parts of each checkpoint that is to stay.
        self._kept: dict[int, set[str]] = {}
        self._damaged: set[int] = set()

    def newest(self) -> Record | None:
        """The last record that can be read, without its parts. Any number of jobs may look."""
        with self._reaching():
            number, record, _ = self._newest()
        return record if number else None

    def take_over(self) -> None:
        """Fence off any other job."""
        with self._reaching():
            self._ledger.take_over()
        self._taken_at = self._ledger.last

    def check(self) -> None:
        """Raise if a newer job has taken over."""
        with self._reaching():
            self._ledger.check()

    def begin(self, start: State) -> None:
        """Store a start record, and drop all that came before it."""
        with self._reaching():
            self._start_number, _ = self._append({"start": start, "start_number": None, "state": None})
            self._start, self._kept = start, {}
            self._clean()

    def resume[Result](self, restore: Callable[[Record], Result]) -> Result:
        """`restore` of the newest record. If that finds a part damaged, it is called again with the one before."""
        while True:
            with self._reaching():
                number, record, parts = self._newest()
            if not number:
                raise self._none_left()
            try:
                self._start, self._kept = record.start, {number: parts} if record.state else {}
                return restore(record)
            except DamagedError as error:
                self._pass_over(number, error)

    def write(self, state: State) -> None:
        with self._reaching(), self.folder.writing():
            number, parts = self._append({"start": self._start, "start_number": self._start_number, "state": state})
            self._kept = dict([*self._kept.items(), (number, parts)][-2:])
            self._clean()

    def _newest(self) -> tuple[int, Record, set[str]]:
        for number in reversed(self._ledger.numbers()):
            if number in self._damaged or (data := self._ledger.read(number)) == b"" or data is None:
                continue
            parts: set[str] = set()
            try:
                found = unpack(data, f"Checkpoint {number} in {self.folder.label}", partial(self._stored_part, parts))
            except DamagedError as error:
                self._pass_over(number, error)
                continue
            self._start_number = found["start_number"] or number
            return number, Record(found["start"], found["state"]), parts
        if self._damaged:
            raise self._none_left()
        return 0, Record({}, None), set()

    def _pass_over(self, number: int, error: DamagedError) -> None:
        log.warning("%s. Going back to the checkpoint before.", error)
        self._damaged.add(number)

    def _none_left(self) -> CheckpointError:
        return CheckpointError(
            f"No checkpoint in {self.folder.label} can be read. Restore its `checkpoints` folder from a copy, or start "
            "a new job with --no-resume (resume=False), which outputs every row again."
        )

    def _append(self, record: State) -> tuple[int, set[str]]:
        parts: set[str] = set()
        data = pack(record, self._codec, partial(self._written_part, parts))
        self.folder.note_written(len(data))
        return self._ledger.append(data), parts

    def _written_part(self, parts: set[str], part: Part) -> str:
        if part.name is None:
            name, data = f"{self._taken_at:010d}-{uuid.uuid4().hex}", pack(part.load(), self._codec, no_part)
            self.folder.upload(f"{_PARTS}/{name}", io.BytesIO(data))
            self.folder.note_written(len(data))
            # The old loader holds the value in memory.
            part.name, part.load = name, partial(self._read_part, name)
        parts.add(part.name)
        return part.name

    def _stored_part(self, parts: set[str], name: str) -> Part:
        parts.add(name)
        return Part(partial(self._read_part, name), name)

    def _read_part(self, name: str) -> Any:
        with self._reaching():
            return unpack(self.folder.read(f"{_PARTS}/{name}"), f"{self.folder.label}/{_PARTS}/{name}", no_part)

    def _clean(self) -> None:
        for number in self._ledger.numbers():
            if number < self._ledger.last and number != self._start_number and number not in self._kept:
                self._ledger.remove(number)
        needed = set().union(*self._kept.values())
        for name in self.folder.names(_PARTS):
            # A part's name begins with its writer's takeover, so that a stalled job leaves its successor's alone.
            if name not in needed and name[:10] <= f"{self._taken_at:010d}":
                self.folder.tidy_away(f"{_PARTS}/{name}")

    def _reaching(self) -> Any:
        return reaching(self.folder.url, CheckpointError)
