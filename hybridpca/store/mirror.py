"""Keeps Redis level with a store. The store is the record, so an outage of Redis stops no job."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from hybridpca.errors import HybridPCAError, RedisError, SnapshotNotFoundError
from hybridpca.store.format import Snapshot
from hybridpca.store.redis_models import RedisModels

if TYPE_CHECKING:
    from hybridpca.store.snapshots import Store

log = logging.getLogger(__name__)

_LOOK_SECONDS = 1


@contextmanager
def mirrored(store: Store) -> Iterator[Store]:
    """Around a job. If the job succeeds but Redis lacks a model at its end, that is raised."""
    if store.mirror is None:
        yield store
        return
    store.mirror.keep_level()
    try:
        yield store
    finally:
        store.mirror.stop()
    store.mirror.settle()


class Mirror:
    def __init__(self, root: Store, url: str) -> None:
        self._root = root
        self._models = RedisModels(url)
        self._behind: set[str | None] = set()
        self._stop, self._catching_up = threading.Event(), threading.Lock()
        self._warned = False
        self._models.claim(root.folder.place)

    def offer(self, snapshot: Snapshot) -> None:
        """Once Redis has failed, models do not wait for it."""
        if not self._behind:
            with suppress(RedisError):
                self._models.put(snapshot)
                return
        self._behind.add(snapshot.model.key)

    def keep_level(self) -> None:
        """Until `stop`, make up for outages and restarts of Redis, and pass rollbacks on."""
        threading.Thread(target=self._keep_level, name="hybridpca-mirror", daemon=True).start()

    def stop(self) -> None:
        self._stop.set()

    def settle(self) -> None:
        """Raise if Redis lacks a model."""
        try:
            self._catch_up()
        except RedisError as error:
            raise RedisError(f"The store is up to date, but Redis is not. {error}") from None

    def _keep_level(self) -> None:
        heard: object = "nothing"
        while not self._stop.is_set():
            try:
                ring = self._root.last_ring()
                if self._models.has_forgotten() or ring != heard:
                    heard = "nothing"
                    self._models.claim(self._root.folder.place)
                    self._behind.update([None, *self._root.keys()])
                self._catch_up()
                heard, self._warned = ring, False
            except HybridPCAError as error:
                self._root.folder.meter.add("state_failures", 1, "snapshot")
                if not self._warned:
                    log.warning("Redis gets the newest model when this has passed: %s", error)
                self._warned = True
            self._stop.wait(_LOOK_SECONDS)

    def _catch_up(self) -> None:
        with self._catching_up:
            while self._behind:
                key = self._behind.pop()
                try:
                    with suppress(SnapshotNotFoundError):
                        self._models.put(self._root.of_key(key).read())
                except BaseException:
                    self._behind.add(key)
                    raise
