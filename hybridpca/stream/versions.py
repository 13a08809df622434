"""Gives each model of a job the version that its scores will name."""

import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from hybridpca.core.model import Model
from hybridpca.errors import SnapshotError
from hybridpca.store.snapshots import Store

# Two means of the same rows differ by rounding alone, which stays far below this share of their standard error.
_SAME_MEAN = 1e-5


class Versions:
    """With a store, versions are the store's, so a scored row always names a model that can be loaded."""

    def __init__(self, init: Model | None, store: Store | None = None, job: str | None = None) -> None:
        self.store = store
        self.job = job or uuid.uuid4().hex[:16]
        self._init = init
        self._last = init.version if init else 0
        self._require_turn: Callable[[], None] | None = None
        # The versions that were stored after this job's last one, by their windows; and how far it has looked.
        self._later: dict[object, int] = {}
        self._looked = 0
        # If asked for: the last models by their windows, for a job that may make them again.
        self.recent: dict[object, Model] | None = None
        # What a rollback has pinned the store to, as of the last look.
        self.pinned: Model | None = None

    def look_for_pin(self) -> bool:
        """Whether it has changed."""
        if self.store is None or (version := self.store.pinned()) == (self.pinned and self.pinned.version):
            return False
        self.pinned = None if version is None else self.store.read(version).model
        return True

    def resume(self, after: int, require_turn: Callable[[], None]) -> None:
        """From now on, a model of the same rows as a stored version above `after` is that version."""
        assert self.store is not None
        self._require_turn, self._later = require_turn, {}
        self._last = self._looked = min(after, self.store.latest())

    def require_turn(self) -> None:
        """Raise if a newer job has taken over the store."""
        if self._require_turn is not None:
            self._require_turn()

    def publish(self, model: Model) -> Model:
        if self.recent and (before := self.recent.get(_window_of(model))) and _same_rows(before, model):
            return before
        if self.store is None:
            numbered = replace(model, version=self._last + 1)
        else:
            numbered = self.store.publish(model, partial(self._stored, self.store, model))
        self._last = numbered.version
        if self.recent is not None:
            self.recent[_window_of(model)] = numbered
        return numbered

    def forget_before(self, version: int) -> None:
        for window, model in list((self.recent or {}).items()):
            if self.recent and model.version < version:
                del self.recent[window]

    def number(self, model: Model) -> Model:
        """A job's only model, which may be its starting model."""
        return self.adopt(model) if model is self._init else self.publish(model)

    def adopt(self, model: Model) -> Model:
        """A model that is about to score rows, published first if it is from elsewhere."""
        if self.store is not None and not self.store.holds(model):
            return self.publish(model)
        self._last = max(self._last, model.version)
        return model

    def _stored(self, store: Store, model: Model, latest: int) -> Model | None:
        if self._require_turn is None:
            return None
        # After `latest` was looked up: if a newer job publishes in between, this one's number is taken.
        self._require_turn()
        if max(self._looked, self._last) < latest:
            for version in store.versions():
                if version > max(self._looked, self._last):
                    with suppress(SnapshotError):
                        if (snapshot := store.read(version)).copy_of is None:
                            self._later[_window_of(snapshot.model)] = version
            self._looked = latest
        if (version := self._later.pop(_window_of(model), 0)) > self._last:
            with suppress(SnapshotError):
                return found if _same_rows(found := store.read(version).model, model) else None
        return None


def _window_of(model: Model) -> object:
    return model.method, model.window_start, model.window_end, model.refreshed_at


def _same_rows(stored: Model, model: Model) -> bool:
    # Not the number of components: under a share of the variance, that may follow from a provisional model.
    if (stored.n_samples, stored.mean.shape) != (model.n_samples, model.mean.shape):
        return False
    apart, size = (np.linalg.norm(mean / model.scale) for mean in (stored.mean - model.mean, model.mean))
    allowed = _SAME_MEAN * np.sqrt(model.total_variance / max(model.n_samples, 1)) + 4 * np.finfo(float).eps * size
    return bool(apart <= allowed) and np.allclose(stored.scale, model.scale)
