"""Hears requests to take the present as the new normal."""

import threading
import time

from hybridpca.core.model import Model
from hybridpca.stream.versions import Versions

_POLL_SECONDS = 1


class RebaselineRequests:
    """From the program itself, or through the job's store."""

    def __init__(self, versions: Versions, init: Model | None, asked: threading.Event | None = None) -> None:
        """The program sets `asked`."""
        self._versions = versions
        self._asked = asked or threading.Event()
        self._stored = False
        self._polled = time.monotonic()
        request = versions.store.rebaseline_request() if versions.store else None
        self._last = self._taken = request and request.id
        # A request that no job has heard yet concerns the model that this one starts from.
        if versions.store and request and init and request.version == init.version and versions.store.holds(init):
            self._stored = True

    def poll(self) -> None:
        if time.monotonic() - self._polled >= _POLL_SECONDS:
            self.look()

    def look(self) -> None:
        if self._versions.store is not None:
            self._polled, request = time.monotonic(), self._versions.store.rebaseline_request()
            if request is not None and request.id != self._last:
                self._last, self._stored = request.id, True

    def take(self) -> bool:
        if asked := self._asked.is_set() or self._stored:
            self._asked.clear()
            self._taken, self._stored = self._last, False
        return asked

    def saved(self) -> str | None:
        return self._taken

    def restore(self, taken: str | None) -> None:
        """A request that has been made since the checkpoint is still to be followed."""
        self._taken, self._stored = taken, self._last not in (taken, None)
