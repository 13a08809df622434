"""A local folder or a bucket prefix in which every write is all or nothing."""

import os
import shutil
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import copy
from pathlib import Path
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from hybridpca.core.meter import NO_METER
from hybridpca.errors import HybridPCAError, InputError, SettingError
from hybridpca.redaction import redacted, shown
from hybridpca.store.outages import is_outage, patiently

type Location = str | os.PathLike[str]
type StorageOptions = Mapping[str, Any] | None

_COPIED_BYTES = 8 << 20


def filesystem(url: Location, options: StorageOptions) -> tuple[Any, str]:
    """The fsspec file system of `url`, and the path within it."""
    try:
        # With the listings cache, s3fs would never see what another process writes.
        found: tuple[Any, str] = fsspec.url_to_fs(os.fspath(url), **{**(options or {}), "use_listings_cache": False})
    except (ValueError, TypeError, ImportError, OSError) as error:
        raise SettingError(
            f"Cannot open {shown(url)}: {_cause(error, url)}. "
            "Use a path or a URL such as s3://bucket/key, and check its options."
        ) from _unless_secret(error, url)
    return found


@contextmanager
def reaching(url: Location, failure: type[HybridPCAError]) -> Iterator[None]:
    """Report what a storage library raises as `failure`. Each library has error types of its own."""
    try:
        yield
    except HybridPCAError:
        raise
    except Exception as error:
        remedy = "the address, the endpoint and the credentials" if "://" in os.fspath(url) else "the path"
        if failure is InputError and not isinstance(error, FileNotFoundError | PermissionError):
            remedy = f"that the file is whole and is what its name says, and {remedy}"
        explained = failure(f"Cannot use {shown(url)}: {type(error).__name__}: {_cause(error, url)}. Check {remedy}.")
        explained.passing = "://" in os.fspath(url) and is_outage(error)
        raise explained from _unless_secret(error, url)


def _cause(error: Exception, url: Location) -> str:
    return str(error).replace(os.fspath(url), shown(url)).rstrip(".")


def _unless_secret(error: Exception, url: Location) -> Exception | None:
    """A traceback prints its causes as they are."""
    text = "".join(traceback.format_exception(error))
    return error if shown(url) == os.fspath(url) and redacted(text) == text else None


def write_whole(url: str, data: bytes, options: StorageOptions) -> None:
    """A file that appears whole or not at all, in a folder that need not exist yet."""
    folder, name = os.path.split(url)
    with reaching(url, SettingError):
        Folder(folder or ".", options).replace(name, data)


class Folder:
    def __init__(self, url: Location, options: StorageOptions, durable: bool = True) -> None:
        """Unless it is `durable`, its uploads do not wait for the disk."""
        self._durable = durable
        self._fs, root = filesystem(url, options)
        self._root = root.rstrip("/")
        self.local = isinstance(self._fs, LocalFileSystem)
        # s3fs would first ask for a file's size, to read it in parallel parts, and list the bucket if it is missing.
        self._in_one_request = {"max_concurrency": 1} if "s3" in self._fs.protocol else {}
        self.url, self.label = url, shown(url)
        self.place = self._fs.unstrip_protocol(self._root)
        self.meter, self._kind = NO_METER, "snapshot"
        # With an event here, outages are waited out until it is set.
        self.give_up: threading.Event | None = None

    def within(self, subfolder: str) -> Folder:
        inner = copy(self)
        inner._root, inner.label, inner.place = (f"{a}/{subfolder}" for a in (self._root, self.label, self.place))
        return inner

    def for_checkpoints(self) -> Folder:
        """The same one, but that its failures count as those of checkpoints."""
        other = copy(self)
        other._kind = "checkpoint"
        return other

    def note_written(self, size: int) -> None:
        self.meter.add("state_bytes", size, self._kind)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Around a whole snapshot or checkpoint."""
        with self.meter.timing(self._kind):
            yield
        self.meter.set("state_timestamp_seconds", time.time(), self._kind)

    def read(self, name: str) -> bytes | None:
        try:
            return bytes(self._ask(self._fs.cat_file, self._path(name), **self._in_one_request))
        except FileNotFoundError:
            return None

    def exists(self, name: str) -> bool:
        # Not `fs.exists`, which some file systems answer with False when they cannot be reached.
        try:
            self._ask(self._fs.info, self._path(name))
        except FileNotFoundError:
            return False
        return True

    def is_file(self) -> bool:
        return bool(self._fs.isfile(self._root))

    def names(self, subfolder: str) -> list[str]:
        try:
            return [path.rpartition("/")[2] for path in self._ask(self._fs.ls, self._path(subfolder), detail=False)]
        except FileNotFoundError:
            return []

    def create(self, name: str, data: bytes) -> bool:
        """Write a new file. False if another writer has taken the name."""
        try:
            if self.local:
                self._ask(self._write_aside, name, data, os.link)
            else:
                self._ask(self._fs.pipe_file, self._path(name), data, mode="create")
        except OSError:
            # Servers name a lost race differently, and a retried request can lose to its own first try.
            found = self.read(name)
            if found is None:
                raise
            return found == data
        return True

    def replace(self, name: str, data: bytes, durable: bool = True) -> None:
        """Unless it is `durable`, a power cut may leave it empty."""
        if self.local:
            self._ask(self._write_aside, name, data, os.replace, durable)
        else:
            self._ask(self._fs.pipe_file, self._path(name), data)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._ask(self._fs.rm_file, self._path(name))

    def tidy_away(self, name: str) -> None:
        """Remove what is no longer needed. A writer needs no right to delete."""
        with suppress(PermissionError):
            self.remove(name)

    def upload(self, name: str, file: IO[bytes]) -> None:
        """Not all or nothing, so `name` must be one that no reader looks at."""

        def copy() -> None:
            file.seek(0)
            if self.local:
                Path(self._path(name)).parent.mkdir(parents=True, exist_ok=True)
            with self._fs.open(self._path(name), "wb") as target:
                shutil.copyfileobj(file, target, _COPIED_BYTES)
                if self.local and self._durable:
                    target.flush()
                    os.fsync(target.fileno())

        self._ask(copy)

    def move(self, name: str, new_name: str) -> None:
        """Does nothing if it has been moved already."""
        with suppress(FileNotFoundError):
            self._ask(os.replace if self.local else self._fs.cp_file, self._path(name), self._path(new_name))
            self.remove(name)

    def _ask(self, request: Callable[..., Any], *args: object, **options: object) -> Any:
        def action() -> Any:
            try:
                return request(*args, **options)
            except FileNotFoundError, FileExistsError:
                raise
            except Exception:
                self.meter.add("state_failures", 1, self._kind)
                raise

        return action() if self.give_up is None or self.local else patiently(action, self.give_up)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def _write_aside(self, name: str, data: bytes, publish: Callable[[Path, Path], None], durable: bool = True) -> None:
        target = Path(self._path(name))
        target.parent.mkdir(parents=True, exist_ok=True)
        aside = Path(self._path(f".{uuid.uuid4().hex}.tmp"))
        try:
            with aside.open("xb") as file:
                file.write(data)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            publish(aside, target)
        finally:
            aside.unlink(missing_ok=True)
