"""The record of when a store was held at a version by a rollback."""

import json
import uuid
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hybridpca.errors import SnapshotError
from hybridpca.store.folder import Folder

_PINS = "pins.json"
# In the root, where it also stands for the pins of keys. It is all that a running job has to watch.
_BELL = "pins-changed"


class Pin(NamedTuple):
    version: int
    since: str
    until: str | None = None

    def held_at(self, moment: np.datetime64) -> bool:
        since, until = (time and np.datetime64(time.removesuffix("Z")) for time in (self.since, self.until))
        return bool(since and since <= moment and not (until and until <= moment))


def read_pins(folder: Folder) -> list[Pin]:
    """Oldest first. Only the last can still hold."""
    try:
        return [Pin(**pin) for pin in json.loads(folder.read(_PINS) or "[]")]
    except (json.JSONDecodeError, UnicodeError, TypeError) as error:
        raise SnapshotError(f"{_PINS} in {folder.label} is damaged ({error}). Restore it, or delete it.") from None


def write_pins(folder: Folder, pins: Sequence[Pin]) -> None:
    folder.replace(_PINS, json.dumps([pin._asdict() for pin in pins]).encode())


def ring(root: Folder) -> None:
    root.replace(_BELL, uuid.uuid4().hex.encode())


def last_ring(root: Folder) -> bytes | None:
    return root.read(_BELL)
