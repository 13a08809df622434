"""A store of numbered, immutable models, safe for several writers and readers at once."""

import json
import re
import uuid
from bisect import bisect_right
from collections.abc import Callable
from contextlib import nullcontext, suppress
from copy import copy
from dataclasses import replace
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np

from hybridpca.core.model import Model
from hybridpca.core.rows import listed
from hybridpca.errors import SettingError, SnapshotError, SnapshotNotFoundError, require_count
from hybridpca.store.folder import Folder, Location, StorageOptions, reaching
from hybridpca.store.format import FORMAT_VERSION, Snapshot, decode
from hybridpca.store.keys import KEYS, key_folder, key_named, key_text
from hybridpca.store.mirror import Mirror
from hybridpca.store.pins import last_ring, read_pins

type Moment = str | datetime | np.datetime64

_LATEST = "latest.json"
_BEGUN = "key.json"
_REBASELINE = "rebaseline.json"


class RebaselineRequest(NamedTuple):
    id: str
    version: int  # the latest when it was made


def save_model(
    model: Model,
    url: Location,
    *,
    key: object = None,
    keep: int | None = None,
    redis: str | None = None,
    storage_options: StorageOptions = None,
) -> Model:
    """Publish `model` as the store's next version, and return it with that version.

    With `key`, it is that key's next version. With `keep`, only that many of the newest versions stay.
    With `redis`, an address, it goes there too.
    """
    store = Store(url, storage_options, keep, redis)
    published = store.of_key(key).publish(model)
    if store.mirror is not None:
        store.mirror.settle()
    return published


def load_model(
    url: Location,
    version: int | None = None,
    at: Moment | None = None,
    *,
    key: object = None,
    storage_options: StorageOptions = None,
) -> Model:
    """The current model of the store or of one `key`; or one `version`; or the one that was in force `at` a time."""
    if version is not None and at is not None:
        raise SettingError(f"Both version={version!r} and at={at!r} were given. Give one of them.")
    store = Store(url, storage_options).of_key(key)
    return (store.read(version) if at is None else store.read_at(at)).model


class Store:
    def __init__(
        self, url: Location, storage_options: StorageOptions = None, keep: int | None = None, redis: str | None = None
    ) -> None:
        if keep is not None:
            require_count("keep", keep)
        self.url = url
        self.storage_options = storage_options
        self._keep = keep
        self.folder = Folder(url, storage_options)
        self.key: str | None = None
        self._written: Snapshot | None = None
        self.mirror = None if redis is None else Mirror(self, redis)

    def of_key(self, key: object) -> Store:
        """The store of one key, within this one. None stands for this one itself."""
        if key is None:
            return self
        own = copy(self)
        own.key, own.folder, own._written = key_text(key), self.folder.within(key_folder(key_text(key))), None
        return own

    def keys(self) -> list[str]:
        """Those that a job has met, whether or not they have models."""
        with reaching(self.url, SnapshotError):
            return sorted(key for name in self.folder.names(KEYS) if (key := self._key_in(name)) is not None)

    def any_keys_model(self) -> Model | None:
        for key in self.keys():
            with suppress(SnapshotNotFoundError):
                return self.of_key(key).read().model
        return None

    def begin(self, job: str) -> int:
        """The latest version of a key when `job` first came to it."""
        with reaching(self.url, SnapshotError):
            found = json.loads(self.folder.read(_BEGUN) or "{}")
            if found.get("key", self.key) != self.key:
                raise SnapshotError(
                    f"The keys {self.key!r} and {found['key']!r} would share {self.folder.label}, since its file "
                    "system ignores letter case. Spell the keys alike, or use another store."
                )
            if found.get("job") != job:
                found = {"key": self.key, "job": job, "after_version": self._latest()}
                self.folder.replace(_BEGUN, json.dumps(found).encode(), durable=False)
        return int(found["after_version"])

    def versions(self) -> list[int]:
        with reaching(self.url, SnapshotError):
            names = self.folder.names("models")
        return sorted(int(name[:-4]) for name in names if re.fullmatch(r"\d{10}\.npz", name))

    def check_writable(self) -> None:
        """Fail now, not after the first window."""
        with reaching(self.url, SnapshotError):
            name = f".{uuid.uuid4().hex}.tmp"
            self.folder.create(name, b"probe")
            # A writer needs no right to delete, unless it has a retention setting.
            with suppress(PermissionError) if self._keep is None else nullcontext():
                self.folder.remove(name)

    def read(self, version: int | None = None) -> Snapshot:
        """By default the current one: the pinned, or else the latest."""
        if version is not None:
            require_count("version", version, least=0)
        with reaching(self.url, SnapshotError):
            wanted = self.current() if version is None else version
            while (data := self.folder.read(_name(wanted))) is None:
                # Retention may have removed the latest version since it was looked up.
                if version is not None or wanted == (wanted := self.current()):
                    raise self._not_found(f"version {version}")
        label = f"Version {wanted} in {self.folder.label}"
        snapshot = decode(data, label)
        if snapshot.model.version != wanted:
            raise SnapshotError(f"{label} says that it is version {snapshot.model.version}. Restore its name.")
        return snapshot

    def read_at(self, at: Moment) -> Snapshot:
        """The version that was pinned `at` a time, or else the highest that had taken over by then."""
        moment, versions = utc(at), self.versions()
        with reaching(self.url, SnapshotError):
            for pin in read_pins(self.folder):
                if pin.held_at(moment):
                    return self.read(pin.version)
        while versions:
            first = bisect_right(versions, self.read(versions[-1]).ordered_since - 1)
            found = bisect_right(versions, moment, lo=first, key=lambda version: self.read(version).valid_from)
            if found > first:
                return self.read(versions[found - 1])
            del versions[first:]
        raise self._not_found(f"model from {at} or before")

    def latest(self) -> int:
        """The highest version, or 0."""
        with reaching(self.url, SnapshotError):
            return self._latest()

    def current(self) -> int:
        # In this order, a version from after a rollback is never taken for the current one.
        latest = self.latest()
        return self.pinned() or latest

    def pinned(self) -> int | None:
        with reaching(self.url, SnapshotError):
            return next((pin.version for pin in read_pins(self.folder) if pin.until is None), None)

    def last_ring(self) -> bytes | None:
        """Changes with each rollback or release, of the store or of any of its keys."""
        with reaching(self.url, SnapshotError):
            return last_ring(self.folder)

    def pointer(self) -> bytes | None:
        """Changes with each new version, unless its writer dies half-way."""
        with reaching(self.url, SnapshotError):
            return self.folder.read(_LATEST)

    def pointed_to_by(self, place: str) -> Store | None:
        """This store or that of one of its keys, if `place` is its pointer or one of its models."""
        own = rf"{re.escape(self.folder.place)}/(?:{KEYS}/([^/]+)/)?(?:{re.escape(_LATEST)}|models/\d+\.npz)"
        if (found := re.fullmatch(own, place)) is None:
            return None
        with reaching(self.url, SnapshotError):
            return self.of_key(found[1] and self._key_in(found[1]))

    def publish(
        self, model: Model, stored: Callable[[int], Model | None] = lambda latest: None, copy_of: int | None = None
    ) -> Model:
        """`stored` is asked before each try for the next number. It may raise, or give a version that will do."""
        if not isinstance(model, Model):
            raise SettingError(f"A {type(model).__name__} cannot be stored. Pass a Model, such as `pca.model_`.")
        with reaching(self.url, SnapshotError), self.folder.writing():
            while True:
                if (found := stored(latest := self._latest())) is not None:
                    # Its writer may have died before pointing to it.
                    self.point_to_current(latest, self.pinned())
                    return found
                snapshot = self._after(latest, model, copy_of)
                if self._claim(snapshot):
                    break
            # Without its bytes.
            self._written = replace(snapshot)
            pinned = self.pinned()
            if self.mirror is not None and pinned is None:
                self.mirror.offer(snapshot)
            current = self.point_to_current(snapshot.model.version, pinned)
            for version in self.versions()[: -self._keep] if self._keep else ():
                # Those after a pinned version stay too, since writers rely on there being no gap.
                if version < current:
                    self.folder.remove(_name(version))
        return snapshot.model

    def point_to_current(self, latest: int, pinned: int | None) -> int:
        """A slow writer can overwrite a newer pointer, so each looks again after writing."""
        while True:
            current = pinned or latest
            pointer: dict[str, object] = {"format_version": FORMAT_VERSION, "version": current, "path": _name(current)}
            # The id tells version 1 of a store from version 1 of the one that it has replaced.
            pointer |= {"id": uuid.uuid4().hex} | ({"newest": latest} if pinned else {})
            self.folder.replace(_LATEST, json.dumps(pointer).encode(), durable=False)
            if (latest, pinned) == (latest := self._last_from(latest), pinned := self.pinned()):
                return current

    def holds(self, model: Model) -> bool:
        try:
            stored = self.read(model.version).model
        except SnapshotNotFoundError:
            return False
        return all(getattr(stored, n) == getattr(model, n) for n in ("method", "limits", "whiten", "encoding")) and all(
            np.array_equal(getattr(stored, name), getattr(model, name)) for name in model.array_names
        )

    def request_rebaseline(self, key: object = None) -> None:
        """A key's request is repeated in the root, which is all that a running job watches."""
        own = self.of_key(key)
        request = RebaselineRequest(uuid.uuid4().hex, own.read().model.version)
        with reaching(self.url, SnapshotError):
            for store in dict.fromkeys([own, self]):
                store.folder.replace(_REBASELINE, json.dumps(request._asdict()).encode())

    def rebaseline_request(self) -> RebaselineRequest | None:
        """The last one that was made."""
        with reaching(self.url, SnapshotError):
            data = self.folder.read(_REBASELINE)
        try:
            return None if data is None else RebaselineRequest(**json.loads(data))
        except (ValueError, TypeError) as error:
            raise SnapshotError(f"{_REBASELINE} in {self.folder.label} is damaged ({error}). Delete it.") from None

    def _claim(self, snapshot: Snapshot) -> bool:
        version = snapshot.model.version
        if not self.folder.create(_name(version), snapshot.data):
            return False
        self.folder.note_written(len(snapshot.data))
        # While this writer stalled, others may have used the number and retention freed it again. Retention goes
        # from the oldest up, so the version before would then be gone too.
        if version > 1:
            overtaken = not self.folder.exists(_name(version - 1))
        else:
            overtaken = (versions := self.versions()) != list(range(1, len(versions) + 1))
        if overtaken and max(self.versions(), default=0) > version:
            self.folder.remove(_name(version))
            return False
        return True

    def _latest(self) -> int:
        """The highest version, or 0. latest.json is only a hint: a writer may have died before updating it."""
        try:
            pointer = json.loads(self.folder.read(_LATEST) or b"")
            version = int(pointer["newest" if "newest" in pointer else "version"])
        except ValueError, KeyError, TypeError:
            version = 0
        if not version or not self.folder.exists(_name(version)):
            version = max(self.versions(), default=0)
        return self._last_from(version)

    def _last_from(self, version: int) -> int:
        while self.folder.exists(_name(version + 1)):
            version += 1
        return version

    def _after(self, latest: int, model: Model, copy_of: int | None) -> Snapshot:
        snapshot = Snapshot(replace(model, version=latest + 1, key=self.key), now(), latest + 1, copy_of)
        before = self._written
        if before is None or before.model.version != latest:
            try:
                before = self.read(latest) if latest else None
            except SnapshotError:
                # A damaged version must not stop a good one from replacing it.
                before = None
        if before is None:
            return snapshot
        # Consumers order models by this time, and writers' clocks may differ.
        snapshot = replace(snapshot, created=max(snapshot.created, before.created + np.timedelta64(1, "us")))
        in_order = before.valid_from <= snapshot.valid_from
        return replace(snapshot, ordered_since=before.ordered_since) if in_order else snapshot

    def _key_in(self, name: str) -> str | None:
        if (key := key_named(name)) is not None:
            return key
        found: str | None = json.loads(self.folder.read(f"{KEYS}/{name}/{_BEGUN}") or "{}").get("key")
        return found

    def _not_found(self, what: str) -> SnapshotNotFoundError:
        if versions := self.versions():
            return SnapshotNotFoundError(
                f"{self.folder.label} has no {what}. It holds versions {versions[0]} to {versions[-1]}."
            )
        if self.key is None and (keys := self.keys()):
            return SnapshotNotFoundError(
                f"{self.folder.label} holds a model for each key: {listed(keys)}. Name one with --key or key=, "
                "or for rows of many, their column with --model-per."
            )
        return SnapshotNotFoundError(f"{self.folder.label} holds no models. Check the address, or fit a model first.")


def _name(version: int) -> str:
    return f"models/{version:010d}.npz"


def now() -> np.datetime64:
    return utc(datetime.now(UTC))


def utc(at: Moment, name: str = "at", others: str = "") -> np.datetime64:
    """A time without a zone is taken as UTC."""
    try:
        moment = datetime.fromisoformat(at) if isinstance(at, str) else at
        if isinstance(moment, datetime) and moment.tzinfo is not None:
            moment = moment.astimezone(UTC).replace(tzinfo=None)
        if isinstance(moment, datetime | np.datetime64):
            return np.datetime64(np.datetime64(moment).astype("datetime64[us]"))
    except ValueError, OverflowError:
        pass
    raise SettingError(f"{name} is {at!r}, but must be {others}a time such as '2026-05-01T10:00Z'.")
