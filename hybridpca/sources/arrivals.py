"""The files that a followed folder has been found to hold, in the order in which a job takes them.

The order is stored before any of their rows is used, so that after a crash each row has the same place again.
"""

from collections.abc import Iterable
from typing import NamedTuple

from hybridpca.errors import CheckpointError
from hybridpca.store.folder import Folder, reaching
from hybridpca.store.ledger import Ledger
from hybridpca.store.state import no_part, pack, unpack

_RECORDS_BETWEEN_WHOLE_LISTS = 100


class Arrival(NamedTuple):
    path: str
    version: str
    place: int  # of its first row
    # The rows and the earliest tick of each split.
    splits: tuple[tuple[int, int], ...]
    # Why the file cannot be used. It then takes one place.
    refusal: str | None = None

    @property
    def end(self) -> int:
        return self.place + (1 if self.refusal else sum(rows for rows, _ in self.splits))


class Arrivals:
    def __init__(self, folder: Folder, job: str) -> None:
        self.known: list[Arrival] = []
        self.end = 0
        self._folder = folder
        self._job = job
        self._ledger = Ledger(folder, "checkpoints/files")
        self._since_whole = _RECORDS_BETWEEN_WHOLE_LISTS
        with reaching(self._folder.url, CheckpointError):
            self._ledger.take_over()
            for number in reversed(self._ledger.numbers()):
                if data := self._ledger.read(number):
                    record = unpack(data, f"The list of files {number} in {folder.label}", no_part)
                    if record["job"] != job:
                        break
                    self.known[:0] = (Arrival(*arrival) for arrival in record["files"])
                    self.end = max(self.end, record["end"])
                    if record["whole"]:
                        break

    def add(self, found: list[Arrival]) -> None:
        whole, end = self._since_whole >= _RECORDS_BETWEEN_WHOLE_LISTS, found[-1].end
        record = {"job": self._job, "whole": whole, "end": end, "files": self.known + found if whole else found}
        with reaching(self._folder.url, CheckpointError):
            last = self._ledger.append(pack(record, "none", no_part))
            for number in self._ledger.numbers() if whole else ():
                if number < last:
                    self._ledger.remove(number)
        self.known, self.end, self._since_whole = self.known + found, end, 0 if whole else self._since_whole + 1

    def forget(self, gone: Iterable[Arrival]) -> None:
        places = {(arrival.place, arrival.path) for arrival in gone}
        if places:
            self.known = [arrival for arrival in self.known if (arrival.place, arrival.path) not in places]
            self._since_whole = _RECORDS_BETWEEN_WHOLE_LISTS
