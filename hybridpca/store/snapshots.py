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
from typing import NamedTuple, TypeAlias

import numpy as np

from hybridpca.core.model import Model
from hybridpca.core.rows import listed
from hybridpca.errors import SettingError, SnapshotError, SnapshotNotFoundError, require_count
from hybridpca.store.folder import Folder, Location, StorageOptions, reaching
from hybridpca.store.format import FORMAT_VERSION, Snapshot, decode, encode
from hybridpca.store.keys import KEYS, key_folder, key_named, key_text

Moment: TypeAlias = str | datetime | np.datetime64

_LATEST = "latest.json"
_BEGUN = "key.json"
_REBASELINE = "rebaseline.json"


class RebaselineRequest(NamedTuple):
    id: str
    version: int  # the latest when it was made


def save_model(
    model: Model, url: Location, *, key: object = None, keep: int | None = None, storage_options: StorageOptions = None
) -> Model:
    """Publish `model` as the store's next version, and return it with that version.

    With `key`, it is that key's next version. With `keep`, only that many of the newest versions stay.
    """
    return Store(url, storage_options, keep).of_key(key).publish(model)


def load_model(
    url: Location,
    version: int | None = None,
    at: Moment | None = None,
    *,
    key: object = None,
    storage_options: StorageOptions = None,
) -> Model:
    """The latest model of the store or of one `key`; or one `version`; or the one that was in force `at` a time."""
    if version is not None and at is not None:
        raise SettingError(f"Both version={version!r} and at={at!r} were given. Give one of them.")
    store = Store(url, storage_options).of_key(key)
    return (store.read(version) if at is None else store.read_at(at)).model


class Store:
    def __init__(self, url: Location, storage_options: StorageOptions = None, keep: int | None = None) -> None:
        if keep is not None:
            require_count("keep", keep)
        self.url = url
        self.storage_options = storage_options
        self._keep = keep
        self.folder = Folder(url, storage_options)
        self.key: str | None = None
        self._written: Snapshot | None = None

    def of_key(self, key: object) -> "Store":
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
        if version is not None:
            require_count("version", version, least=0)
        with reaching(self.url, SnapshotError):
            wanted = self._latest() if version is None else version
            while (data := self.folder.read(_name(wanted))) is None:
                # Retention may have removed the latest version since it was looked up.
                if version is not None or wanted == (wanted := self._latest()):
                    raise self._not_found(f"version {version}")
        label = f"Version {wanted} in {self.folder.label}"
        snapshot = decode(data, label)
        if snapshot.model.version != wanted:
            raise SnapshotError(f"{label} says that it is version {snapshot.model.version}. Restore its name.")
        return snapshot

    def read_at(self, at: Moment) -> Snapshot:
        """The highest version that had taken over by `at`."""
        moment, versions = utc(at), self.versions()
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

    def publish(self, model: Model, stored: Callable[[int], Model | None] = lambda latest: None) -> Model:
        """`stored` is asked before each try for the next number. It may raise, or give a version that will do."""
        if not isinstance(model, Model):
            raise SettingError(f"A {type(model).__name__} cannot be stored. Pass a Model, such as `pca.model_`.")
        with reaching(self.url, SnapshotError), self.folder.writing():
            while True:
                if (found := stored(latest := self._latest())) is not None:
                    # Its writer may have died before pointing to it.
                    self._point_to_latest(latest)
                    return found
                snapshot = self._after(latest, model)
                if self._claim(snapshot):
                    break
            self._written = snapshot
            self._point_to_latest(snapshot.model.version)
            if self._keep is not None:
                for version in self.versions()[: -self._keep]:
                    self.folder.remove(_name(version))
        return snapshot.model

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
        if not self.folder.create(_name(version), data := encode(snapshot)):
            return False
        self.folder.note_written(len(data))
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
            version = int(json.loads(self.folder.read(_LATEST) or b"")["version"])
        except (ValueError, KeyError, TypeError):
            version = 0
        if not version or not self.folder.exists(_name(version)):
            version = max(self.versions(), default=0)
        return self._last_from(version)

    def _last_from(self, version: int) -> int:
        while self.folder.exists(_name(version + 1)):
            version += 1
        return version

    def _point_to_latest(self, version: int) -> None:
        # A slow writer can overwrite a newer pointer, so each looks again after writing.
        while True:
            pointer = {"format_version": FORMAT_VERSION, "version": version, "path": _name(version)}
            self.folder.replace(_LATEST, json.dumps(pointer).encode(), durable=False)
            if version == (version := self._last_from(version)):
                return

    def _after(self, latest: int, model: Model) -> Snapshot:
        snapshot = Snapshot(replace(model, version=latest + 1, key=self.key), utc(datetime.now(UTC)), latest + 1)
        before = self._written
        if before is None or before.model.version != latest:
            try:
                before = self.read(latest) if latest else None
            except SnapshotError:
                # A damaged version must not stop a good one from replacing it.
                before = None
        if before is not None and before.valid_from <= snapshot.valid_from:
            return replace(snapshot, ordered_since=before.ordered_since)
        return snapshot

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
                f"{self.folder.label} holds a model for each key: {listed(keys)}. Name their column with --model-per, "
                "or one key with key= or, for rebaseline, --key."
            )
        return SnapshotNotFoundError(f"{self.folder.label} holds no models. Check the address, or fit a model first.")


def _name(version: int) -> str:
    return f"models/{version:010d}.npz"


def utc(at: Moment, name: str = "at", others: str = "") -> np.datetime64:
    """A time without a zone is taken as UTC."""
    try:
        moment = datetime.fromisoformat(at) if isinstance(at, str) else at
        if isinstance(moment, datetime) and moment.tzinfo is not None:
            moment = moment.astimezone(UTC).replace(tzinfo=None)
        if isinstance(moment, datetime | np.datetime64):
            return np.datetime64(np.datetime64(moment).astype("datetime64[us]"))
    except (ValueError, OverflowError):
        pass
    raise SettingError(f"{name} is {at!r}, but must be {others}a time such as '2026-05-01T10:00Z'.")
