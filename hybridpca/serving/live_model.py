"""A consumer's model, which follows its store."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from numbers import Real
from typing import Any, Protocol, Self

import numpy as np

from hybridpca.core.model import Model
from hybridpca.core.rows import Array
from hybridpca.core.scoring import Scores
from hybridpca.errors import HybridPCAError, SettingError, SnapshotError, SnapshotNotFoundError
from hybridpca.redaction import redacted
from hybridpca.store.folder import Location, StorageOptions
from hybridpca.store.format import Snapshot
from hybridpca.store.keys import key_text
from hybridpca.store.redis_models import RedisModels
from hybridpca.store.redis_place import is_redis
from hybridpca.store.snapshots import Store, now

log = logging.getLogger(__name__)

_FOLDER_POLL_SECONDS, _BUCKET_POLL_SECONDS = 0.005, 1.0
# For a version whose writer died before it had pointed to it.
_THOROUGH_SECONDS = 10
_RETRY_SECONDS = 0.05, 1.0


class _Source(Protocol):
    def watch(self) -> Iterator[Snapshot | None]:
        """The current model and each later one, with None whenever there is time to stop."""

    def close(self) -> None: ...


class LiveModel:
    """The current model of a store, kept current by a background thread. Any thread may use it.

    Args:
        url: a folder, an fsspec URL such as s3://bucket/pca, a redis:// address, or grpc://HOST:PORT.
        key: for a store with a model for each key.
        wait: seconds to wait for a first model.
        poll_every: seconds between looks at a folder or bucket. By default 0.005 and 1.
        token, ca: for gRPC, the token, and a PEM file of certificates to trust.

    Attributes:
        error: why it is not following just now, or None. The last good model stays meanwhile.
    """

    def __init__(
        self,
        url: Location,
        *,
        key: object = None,
        wait: float = 10,
        poll_every: float | None = None,
        token: str | None = None,
        ca: Location | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        if poll_every is not None and not (isinstance(poll_every, Real) and poll_every > 0):
            raise SettingError(f"poll_every is {poll_every!r}, but must be a number of seconds above 0.")
        self.error: Exception | None = None
        # Called on the following thread, after each swap.
        self.on_swap: Callable[[], object] = lambda: None
        self._open = partial(_source, os.fspath(url), key, poll_every, token, ca, storage_options)
        self._snapshot: Snapshot | None = None
        self._start()
        with self._changed:
            self._changed.wait_for(lambda: self._snapshot or _is_final(self.error), wait)
        if self._snapshot is None:
            self.close()
            raise self.error or SnapshotError(f"{url} has not answered in {wait:g} s. Check it, or raise `wait`.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"LiveModel({self.model!r}, age={self.age:.1f} s)"

    @property
    def snapshot(self) -> Snapshot:
        # A thread does not outlive a fork, as in a web server that loads the application first.
        if self._process != os.getpid() and not self._stop.is_set():
            self._start()
        assert self._snapshot is not None
        return self._snapshot

    @property
    def model(self) -> Model:
        """Take it once for several calls that must agree, such as a score and its version."""
        return self.snapshot.model

    @property
    def age(self) -> float:
        """Seconds since the model was published."""
        return max(float((now() - self.snapshot.created) / np.timedelta64(1, "s")), 0)

    def transform(self, X: Any, before: Any = None) -> Array:
        return self.model.transform(X, before)

    def score(self, X: Any, before: Any = None) -> Scores:
        return self.model.score(X, before)

    def wait_for(self, version: int, timeout: float | None = None) -> Model:
        """The model, once it has that version or a higher one."""
        if self.model.version < version:
            with self._changed:
                if not self._changed.wait_for(lambda: self.model.version >= version, timeout):
                    raise TimeoutError(f"Version {version} has not come in {timeout} s. {self.error or ''}".strip())
        return self.model

    def close(self) -> None:
        """Stop following. The model stays usable."""
        self._stop.set()
        self._source.close()

    def _start(self) -> None:
        self._source, self._process = self._open(), os.getpid()
        self._stop, self._changed = threading.Event(), threading.Condition()
        threading.Thread(target=self._follow, name="hybridpca-live-model", daemon=True).start()

    def _follow(self) -> None:
        pause, longest = _RETRY_SECONDS
        while not self._stop.is_set():
            try:
                for snapshot in self._source.watch():
                    if self._stop.is_set():
                        return
                    if snapshot is not None:
                        self._take(snapshot)
                        pause = _RETRY_SECONDS[0]
            except Exception as error:
                self._fail(error)
            self._stop.wait(pause)
            pause = min(2 * pause, longest)

    def _take(self, new: Snapshot) -> None:
        old = self._snapshot
        if old and (old.model.columns, old.model.lags) != (new.model.columns, new.model.lags):
            raise SnapshotError(
                f"Version {new.model.version} has other columns or lags than version {old.model.version}, so rows "
                "that are meant for one would be misread by the other. Restart this process to take it."
            )
        with self._changed:
            self._snapshot, self.error = new if old is None or new.created > old.created else old, None
            self._changed.notify_all()
        if self._snapshot is new:
            self.on_swap()

    def _fail(self, error: Exception) -> None:
        if self._stop.is_set():
            return
        if self._snapshot is not None and self.error is None:
            log.warning("Keeping version %d for now: %s", self._snapshot.model.version, redacted(str(error)))
        with self._changed:
            self.error = error
            self._changed.notify_all()


def _is_final(error: Exception | None) -> bool:
    may_pass = isinstance(error, SnapshotNotFoundError) or (isinstance(error, HybridPCAError) and error.passing)
    return error is not None and not may_pass


class _Polled:
    def __init__(self, store: Store, seconds: float | None) -> None:
        self._store = store
        self._seconds = seconds or (_FOLDER_POLL_SECONDS if store.folder.local else _BUCKET_POLL_SECONDS)

    def watch(self) -> Iterator[Snapshot | None]:
        had, version, looked = b"", 0, time.monotonic()
        while True:
            pointer, snapshot = self._store.pointer() or b"", None
            if thorough := time.monotonic() - looked >= _THOROUGH_SECONDS:
                looked = time.monotonic()
            if not version or pointer != had or (thorough and self._store.current() != version):
                snapshot = self._store.read()
                had, version = pointer, snapshot.model.version
            yield snapshot
            time.sleep(self._seconds)

    def close(self) -> None:
        pass


class _Notified:
    def __init__(self, url: str, key: object) -> None:
        self.watch = partial(RedisModels(url).watch, None if key is None else key_text(key))

    def close(self) -> None:
        pass


def _source(
    url: str, key: object, seconds: float | None, token: str | None, ca: Location | None, options: StorageOptions
) -> _Source:
    if url.startswith("grpc://"):
        from hybridpca.serving.grpc_client import Subscription

        if key is not None:
            raise SettingError("key was given, but a server has one model. Start it with --key instead.")
        return Subscription(url, token, ca)
    return _Notified(url, key) if is_redis(url) else _Polled(Store(url, options).of_key(key), seconds)
