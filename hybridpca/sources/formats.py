"""Opens a file as a table, by its name or, for standard input, by its first bytes."""

import hashlib
import shutil
import sys
import zipfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath
from typing import IO

from hybridpca.errors import InputError
from hybridpca.sources.arrow_file import ArrowFile
from hybridpca.sources.choices import Choices
from hybridpca.sources.csv_file import CsvFile
from hybridpca.sources.json_file import JsonFile
from hybridpca.sources.npy import NpyFile
from hybridpca.sources.packing import PACKINGS, only_member, private_copy, unpacked
from hybridpca.sources.parquet import ParquetFile
from hybridpca.sources.splits import File, TableFile
from hybridpca.sources.text_file import TextFile
from hybridpca.sources.workbook import open_workbook
from hybridpca.store.folder import reaching

STANDARD_INPUT = "-"

_CSV, _JSON = (".csv", ".tsv", ".tab", ".txt", ".dat"), (".jsonl", ".ndjson")
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_BINARY: dict[str, Callable[[File], TableFile]] = {
    **dict.fromkeys((".parquet", ".pq"), ParquetFile),
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), ArrowFile),
    ".npy": NpyFile,
}
_FIRST_BYTES = {
    b"PAR1": ".parquet",
    b"ARROW1": ".arrow",
    b"\xff\xff\xff\xff": ".arrow",
    b"\x93NUMPY": ".npy",
    b"PK\x03\x04": ".xlsx",
    b"{": ".jsonl",
    b"[": ".jsonl",
    b"\x1f\x8b": ".gz",
    b"BZh": ".bz2",
    b"\xfd7zXZ": ".xz",
    b"\x28\xb5\x2f\xfd": ".zst",
    b"\x04\x22\x4d\x18": ".lz4",
}


def is_table(path: str) -> bool:
    """For the files of a folder, where .json is more often something else."""
    return _suffixes(path)[0] in (*_CSV, *_JSON, *_WORKBOOKS, *_BINARY)


def standard_input() -> File:
    """All of it, since a job may read its input more than once."""
    label = "standard input"
    if sys.stdin.isatty():
        raise InputError("The input is -, but nothing is piped to standard input. Pipe a table in, or name a file.")
    file = private_copy(File(None, "", 0, label, "", ""), partial(shutil.copyfileobj, sys.stdin.buffer))
    with open(file.path, "rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    return replace(file, stamp=digest, version=digest)


def open_table(file: File, choices: Choices) -> TableFile:
    with reaching(file.url, InputError):
        suffix, packing = _format_of(file)
        text = TextFile(file, packing, choices.encoding)
        if suffix in _CSV:
            return CsvFile(text, choices)
        if suffix in (*_JSON, ".json"):
            return JsonFile(text, choices.include)
        if suffix not in (*_WORKBOOKS, *_BINARY):
            raise InputError(
                f"{file.label} is not named as a file that can be read. "
                "Give .csv, .tsv, .txt, .jsonl, .xlsx, .parquet, .arrow or .npy, or pipe it in."
            )
        whole = private_copy(file, partial(_unpack, file, packing)) if packing else file
        return open_workbook(whole, choices) if suffix in _WORKBOOKS else _BINARY[suffix](whole)


def _suffixes(path: str) -> tuple[str, str | None]:
    name = PurePosixPath(path.lower())
    packing = PACKINGS.get(name.suffix)
    return (name.with_suffix("") if packing else name).suffix, packing


def _format_of(file: File) -> tuple[str, str | None]:
    # A pipe's copy has no name to go by.
    suffix, packing = _suffixes("x" + _by_first_bytes(file.read(0, 64)) if file.private else file.path)
    if packing is None or suffix:
        return suffix, packing
    with file.fs.open(file.path, "rb") as stored:
        if packing == "zip":
            return _suffixes(only_member(zipfile.ZipFile(stored), file.label))[0], packing
        with unpacked(stored, packing, file.label) as stream:
            return _by_first_bytes(stream.read(64)), packing


def _by_first_bytes(start: bytes) -> str:
    start = start.removeprefix(b"\xef\xbb\xbf").lstrip()
    return next((suffix for mark, suffix in _FIRST_BYTES.items() if start.startswith(mark)), ".csv")


def _unpack(file: File, packing: str, target: IO[bytes]) -> None:
    with file.fs.open(file.path, "rb") as stored, unpacked(stored, packing, file.label) as stream:
        shutil.copyfileobj(stream, target)
