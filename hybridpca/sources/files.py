"""Paths, globs and URLs as one table."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from glob import has_magic
from pathlib import PurePosixPath
from typing import Any

from fsspec.utils import infer_compression

from hybridpca.errors import InputError
from hybridpca.sources.columns import Choices, Header, choose_columns, match_columns
from hybridpca.sources.csv_file import CsvFile
from hybridpca.sources.npy import NpyFile
from hybridpca.sources.parquet import ParquetFile
from hybridpca.sources.splits import Block, File, Selection, Split, TableFile
from hybridpca.store.folder import StorageOptions, filesystem, reaching, shown

# As S3, local folders, and other file systems name it.
_CHANGE_MARKS = ("ETag", "etag", "mtime", "last_modified")
_TEXT = (".csv", ".tsv", ".txt", ".dat")
_BINARY: dict[str, Callable[[File], TableFile]] = {
    ".parquet": ParquetFile,
    ".pq": ParquetFile,
    ".npy": NpyFile,
}


class FileSource:
    """The rows of all the files, in the order given. The first file decides the features."""

    def __init__(self, inputs: Sequence[str], choices: Choices, storage_options: StorageOptions = None) -> None:
        self.files: list[File] = []
        for url in inputs:
            if not (found := files_at(url, storage_options)):
                raise InputError(f"No file is at {shown(url)}. Check the path.")
            self.files += found
        self._tables = [open_table(file, choices) for file in self.files]
        first = Header.of(next((table for table in self._tables if table.has_rows), self._tables[0]))
        self.notes = [note for table in self._tables for note in table.notes]
        self.columns = choose_columns(first, choices)
        self._selections = [match_columns(Header.of(table), first, self.columns) for table in self._tables]
        self.has_names = first.named
        self.least_rows = sum(table.least_rows for table in self._tables)

    @property
    def width(self) -> int:
        return len(self.columns.selection.features)

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def splits(self, only_times: bool = False) -> Iterator[Split]:
        for table, selection in zip(self._tables, self._selections, strict=True):
            yield from splits_of(table, replace(selection, features=(), id=None) if only_times else selection)


def splits_of(table: TableFile, selection: Selection) -> Iterator[Split]:
    with reaching(table.file.url, InputError):
        for split in table.splits(selection):
            yield split._replace(read=partial(_read, table.file.url, split.read))


def _read(url: str, read: Callable[[], Block]) -> Block:
    with reaching(url, InputError):
        return read()


def _suffix(path: str) -> str:
    name = PurePosixPath(path.lower())
    return (name.with_suffix("") if infer_compression(path) else name).suffix


def open_table(file: File, choices: Choices) -> TableFile:
    suffix, compression = _suffix(file.path), infer_compression(file.path)
    with reaching(file.url, InputError):
        if suffix in _TEXT:
            return CsvFile(file, compression, choices.header, _names_given(choices))
        if suffix in _BINARY and not compression:
            return _BINARY[suffix](file)
    raise InputError(f"{file.label} is not named as a file that can be read. Give .csv, .csv.gz, .parquet or .npy.")


def _names_given(choices: Choices) -> list[str]:
    return [name for name in (choices.time, choices.id, *choices.ignore) if name]


def files_at(url: str, options: StorageOptions) -> list[File]:
    """The files that a path, a folder or a glob stands for. Numbers in names sort as numbers."""
    fs, path = filesystem(url, options)
    with reaching(url, InputError):
        try:
            info = fs.info(path)
        except FileNotFoundError:
            found = fs.glob(path, detail=True) if has_magic(path) else {}
        else:
            found = {path: info} if info["type"] != "directory" else _data_files(fs.find(path, detail=True), path)
    files = [
        File(
            fs,
            name,
            info["size"],
            url if name == path else _address(fs, name, url),
            str(sorted(info.items())),
            f"{info['size']} {next((info[key] for key in _CHANGE_MARKS if key in info), '')}",
        )
        for name, info in found.items()
        if info["type"] != "directory"
    ]
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.path))


def _data_files(found: dict[str, dict[str, object]], folder: str) -> dict[str, dict[str, object]]:
    # Writers keep their own records under names that begin with a dot or an underscore.
    return {
        name: info
        for name, info in found.items()
        if _suffix(name) in (*_TEXT, *_BINARY)
        and not re.search(r"/([._]|README|LICENSE)", name[len(folder.rstrip("/")) :])
    }


def _address(fs: Any, path: str, url: str) -> str:
    return str(fs.unstrip_protocol(path)) if "://" in url else path
