"""Numbered records that only one writer can add to: the one that took over last."""

import re
import threading
import uuid

from hybridpca.errors import FencedError
from hybridpca.store.folder import Folder

_TAKEOVER = b"taken over by "


class Ledger:
    """A writer may only create the number after its own last one. So whoever takes that number fences it off."""

    def __init__(self, folder: Folder, subfolder: str) -> None:
        self._folder = folder
        self._subfolder = subfolder
        self._lock = threading.RLock()
        self.last = 0

    def numbers(self) -> list[int]:
        return sorted(int(name) for name in self._folder.names(self._subfolder) if re.fullmatch(r"\d{10}", name))

    def read(self, number: int) -> bytes | None:
        """None if it is gone, and empty for the record of a takeover."""
        data = self._folder.read(self._name(number))
        return b"" if data is not None and data.startswith(_TAKEOVER) else data

    def take_over(self) -> None:
        while True:
            self.last = max(self.numbers(), default=0) + 1
            if self._folder.create(self._name(self.last), _TAKEOVER + uuid.uuid4().hex.encode()):
                return

    def append(self, data: bytes) -> int:
        with self._lock:
            if not self._folder.create(self._name(self.last + 1), data):
                raise self._fenced()
            self.last += 1
            # A successor may have used this number and cleaned it up again.
            self.check()
            return self.last

    def check(self) -> None:
        with self._lock:
            if max(self.numbers(), default=0) > self.last:
                raise self._fenced()

    def remove(self, number: int) -> None:
        self._folder.tidy_away(self._name(number))

    def _name(self, number: int) -> str:
        return f"{self._subfolder}/{number:010d}"

    def _fenced(self) -> FencedError:
        return FencedError(
            f"A newer job has taken over {self._folder.label}, so this one stops. "
            "To run both, give each its own store and outputs."
        )
