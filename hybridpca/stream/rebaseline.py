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
        self._polled = time.monotonic()
        self._last = versions.store.rebaseline_request() if versions.store else None
        # A request that no job has heard yet concerns the model that this one starts from.
        if versions.store and self._last and init and self._last.version == init.version and versions.store.holds(init):
            self._asked.set()

    def poll(self) -> None:
        if self._versions.store is not None and time.monotonic() - self._polled >= _POLL_SECONDS:
            self._polled, request = time.monotonic(), self._versions.store.rebaseline_request()
            if request is not None and request != self._last:
                self._last = request
                self._asked.set()

    def take(self) -> bool:
        if asked := self._asked.is_set():
            self._asked.clear()
        return asked
