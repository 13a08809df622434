"""Compressed files, and private copies of input that cannot be read where it is."""

import lzma
import os
import tempfile
import weakref
import zipfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import PurePosixPath
from typing import IO

import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

from hybridpca.errors import InputError
from hybridpca.sources.splits import File

PACKINGS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".lz4": "lz4", ".zip": "zip"}


def unpacked(stored: IO[bytes], packing: str | None, label: str) -> AbstractContextManager[IO[bytes]]:
    if packing is None:
        return nullcontext(stored)
    if packing == "zip":
        archive = zipfile.ZipFile(stored)
        return archive.open(only_member(archive, label))
    stream: IO[bytes] = lzma.open(stored) if packing == "xz" else pa.CompressedInputStream(stored, packing)  # noqa: SIM115
    return stream


def only_member(archive: zipfile.ZipFile, label: str) -> str:
    # macOS adds files of its own.
    paths = (PurePosixPath(member.filename) for member in archive.infolist() if not member.is_dir())
    names = [str(path) for path in paths if not path.name.startswith(".")]
    if len(names) != 1:
        raise InputError(f"{label} holds {len(names)} files, but an archive must hold one table. Unpack it first.")
    return names[0]


def private_copy(original: File, write: Callable[[IO[bytes]], object]) -> File:
    """A temporary file that goes by the name of `original`, and is removed with the last reference to it."""
    handle, path = tempfile.mkstemp(prefix="hybridpca-")
    keeper = _Keeper()
    weakref.finalize(keeper, os.remove, path)
    with open(handle, "wb") as target:
        write(target)
    return replace(original, fs=LocalFileSystem(), path=path, size=os.path.getsize(path), private=keeper)


class _Keeper:
    def __reduce__(self) -> tuple[type, tuple[()]]:
        # A worker is sent a file's description with its bytes, and must not remove anything.
        return _Keeper, ()
