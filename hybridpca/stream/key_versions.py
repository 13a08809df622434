"""Stores the models that workers make for each key. Workers only count them, since they may not reach the store."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from hybridpca.core.model import Model
from hybridpca.core.rows import Array
from hybridpca.errors import SettingError, SnapshotNotFoundError
from hybridpca.store.snapshots import Store
from hybridpca.stream.rebaseline import RebaselineRequests
from hybridpca.stream.versions import Versions

# They mostly wait for the store.
_THREADS = 16


def side_by_side[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    with ThreadPoolExecutor(_THREADS, "hybridpca-keys") as threads:
        return list(threads.map(function, items))


class Start(NamedTuple):
    """What a worker needs to begin on a key."""

    init: Model | None = None
    rebaseline: bool = False


class Counted(Versions):
    """On a worker: keeps the models that it numbers."""

    def __init__(self, init: Model | None) -> None:
        super().__init__(init)
        self.models: list[Model] = []

    def publish(self, model: Model) -> Model:
        self.models.append(super().publish(model))
        return self.models[-1]


class KeyVersions:
    """One key's versions, on the driver."""

    def __init__(self, key: str, root: Versions, after: int | None = None) -> None:
        """`after` is the version that a checkpoint has reached."""
        self.key, self._root = key, root
        self.versions = Versions(None, store := root.store and root.store.of_key(key))
        self._began_at = store.begin(root.job) if store and after is None else after or 0
        if store is not None:
            self.versions.resume(self._began_at, lambda: None)
        # The stored version for each number that the key's worker may yet score with.
        self.stored: dict[int, int] = {}
        self.requests = RebaselineRequests(self.versions, None)

    def start(self, init: Model | None, inits: Store | None) -> Start:
        """From the key's own model in `inits`, which has features like `init`; or else from `init`."""
        if inits is not None and init is not None:
            own, store = inits.of_key(self.key), self.versions.store
            # Not a version of this job's, if it has started over.
            same = store is not None and store.folder.place == own.folder.place
            init = model_like(init, own, self._began_at if same else None)
        if init is None:
            return Start()
        self.requests = RebaselineRequests(self.versions, init)
        init = self.versions.adopt(replace(init, key=self.key))
        self.stored = {init.version: init.version}
        return Start(init, self.requests.take())

    def publish(self, models: Sequence[Model]) -> list[Model]:
        published = [self.versions.publish(replace(model, key=self.key)) for model in models]
        self.stored |= {model.version: stored.version for model, stored in zip(models, published, strict=True)}
        return published

    def pin_for_worker(self) -> Model | None:
        """Its version is negated, since a worker's own numbers are not the store's."""
        return (model := self.versions.pinned) and replace(model, version=-model.version)

    def renumbered(self, numbers: Array) -> Array:
        if all(number == version for number, version in self.stored.items()):
            return np.asarray(np.abs(numbers))
        distinct, places = np.unique(numbers, return_inverse=True)
        return np.array([self.stored.get(n, max(-n, 0)) for n in distinct.tolist()], numbers.dtype)[places]

    def forget_older(self) -> None:
        self.stored = dict(list(self.stored.items())[-1:])


def model_like(like: Model, store: Store, version: int | None = None, at: str | None = None) -> Model | None:
    """A key's model, if it has one."""
    with suppress(SnapshotNotFoundError):
        model = (store.read(version) if at is None else store.read_at(at)).model
        if (model.features, model.n_features, model.method) != (like.features, like.n_features, like.method):
            raise SettingError(
                f"The models of the keys {store.key!r} and {like.key!r} differ in their features or method. "
                "Fit all the keys in one command."
            )
        return model
    return None


def opened(
    keys: Iterable[str], root: Versions, init: Model | None, inits: Store | None
) -> list[tuple[KeyVersions, Start]]:
    return side_by_side(partial(_open, root, init, inits), keys)


def _open(root: Versions, init: Model | None, inits: Store | None, key: str) -> tuple[KeyVersions, Start]:
    versions = KeyVersions(key, root)
    return versions, versions.start(init, inits)
