"""Paths, globs and URLs as one table."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from glob import has_magic
from itertools import repeat
from typing import Any

from hybridpca.core.rows import Array
from hybridpca.errors import InputError
from hybridpca.redaction import shown
from hybridpca.sources.blocks import block_of
from hybridpca.sources.choices import Choices
from hybridpca.sources.columns import Columns, choose_columns, match_columns
from hybridpca.sources.formats import STANDARD_INPUT, is_table, open_table, standard_input
from hybridpca.sources.header import Header
from hybridpca.sources.hudi import PROPERTIES, current_files
from hybridpca.sources.splits import Block, File, Raw, Selection, Split, TableFile
from hybridpca.sources.survey import levels_in, time_format_of
from hybridpca.sources.zones import in_utc, second_passes
from hybridpca.store.folder import StorageOptions, filesystem, reaching

# As S3, local folders, and other file systems name it.
_CHANGE_MARKS = ("ETag", "etag", "mtime", "last_modified")


class FileSource:
    """The rows of all the files, in the order given. The first file decides the features."""

    def __init__(self, inputs: Sequence[str], choices: Choices, storage_options: StorageOptions = None) -> None:
        self.files: list[File] = []
        for url in inputs:
            if not (found := [standard_input()] if url == STANDARD_INPUT else files_at(url, storage_options)):
                raise InputError(f"No file is at {shown(url)}. Check the path.")
            self.files += found
        tables, first = open_tables(self.files, choices)
        self.notes = [note for table in tables for note in table.notes]
        self.columns = columns_of(tables, first, choices, more_to_come=False)
        self._tables = Tables(tables, first, self.columns, choices.time_zone)
        self.has_names = first.named
        self.least_rows = sum(table.least_rows for table in tables)
        self.size = sum(table.file.size for table in tables)

    @property
    def width(self) -> int:
        return self.columns.selection.width

    def splits(self, only_times: bool = False) -> Iterator[Split]:
        return self._tables.splits(only_times)


def open_tables(files: Sequence[File], choices: Choices) -> tuple[list[TableFile], Header]:
    """And the header that decides the columns."""
    tables, first, marks = list[TableFile](), None, set[str]()
    for file in files:
        tables.append(table := open_table(file, choices))
        first = first.with_values_of(table.header) if first else table.header if table.header.has_rows else None
        if table.header.decimal_shown:
            marks.add(table.header.decimal)
            choices = choices._replace(decimal_of_others=table.header.decimal)
        # Many files' values would fill the memory.
        table.header = replace(table.header, values={})
    if len(marks) == 1 and any(t.header.decimal_shown is False and t.header.decimal not in marks for t in tables):
        # An earlier file has taken 2.950 for a fraction.
        return open_tables(files, choices)
    return tables, replace(first or tables[0].header, whole=len(tables) == 1 and tables[0].header.whole)


def columns_of(tables: Sequence[TableFile], first: Header, choices: Choices, more_to_come: bool) -> Columns:
    columns = choose_columns(first, choices, partial(levels_in, tables, first, more_to_come))
    if columns.selection.time is None or choices.time_format is not None:
        return columns
    try:
        selections = [match_columns(table.header, first, columns) for table in tables]
        return columns.with_time_format(time_format_of(tables, selections))
    except InputError as error:
        if choices.time_column is not None or choices.time_zone is not None or choices.times == "needed":
            raise
        # Nobody has asked for these times, so they must not stop the job.
        untimed = columns_of(tables, first, choices._replace(times="unused"), more_to_come)
        reason = f"its times are unclear. {str(error).removesuffix('.')}"
        return replace(untimed, left_out=untimed.left_out | {columns.selection.time: reason})


class Tables:
    """Files that are read as one table, with the columns of the `first`."""

    def __init__(self, tables: Sequence[TableFile], first: Header, columns: Columns, zone: str | None) -> None:
        self._parts = [(table, match_columns(table.header, first, columns)) for table in tables]
        self._zone = zone if columns.selection.time else None

    def splits(self, only_times: bool = False) -> Iterator[Split]:
        seconds = self._second_passes if self._zone else repeat(None)
        for split, second in zip(self._as_written(only_times), seconds, strict=False):
            yield split if second is None else split._replace(read=partial(_in_utc, split.read, self._zone, second))

    @cached_property
    def _second_passes(self) -> list[Array]:
        return second_passes((split.read().labels.column(0) for split in self._as_written(False)), str(self._zone))

    def _as_written(self, only_times: bool) -> Iterator[Split]:
        for table, selection in self._parts:
            # With a zone, every pass must be cut alike.
            chosen, file = selection.only_times if only_times and not self._zone else selection, table.file
            with reaching(file.url, InputError):
                for read, file_bytes, holds_data in table.splits(chosen):
                    block = partial(_read, file.url, read, chosen)
                    if file.private and not holds_data:
                        block, holds_data = partial(Block, *block()), True
                    yield Split(block, file_bytes, holds_data, file.identity)


def _read(url: str, read: Callable[[], Raw], selection: Selection) -> Block:
    with reaching(url, InputError):
        return block_of(read(), selection)


def _in_utc(read: Callable[[], Block], zone: Any, second: Array) -> Block:
    rows, labels, flaws = read()
    return Block(rows, labels.set_column(0, labels.column_names[0], in_utc(labels.column(0), zone, second)), flaws)


def files_at(url: str, options: StorageOptions) -> list[File]:
    """The files that a path, a folder or a glob stands for. Numbers in names sort as numbers."""
    fs, path = filesystem(url, options)
    with reaching(url, InputError):
        try:
            info = fs.info(path)
        except FileNotFoundError:
            found = _by_name(fs.glob(path, detail=True)) if has_magic(path) else {}
        else:
            found = {path: info} if info["type"] != "directory" else _data_files(fs, path.rstrip("/"), url)
    return [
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


def _by_name(found: dict[str, Any]) -> dict[str, Any]:
    return dict(sorted(found.items(), key=lambda item: re.sub(r"\d+", lambda digits: digits[0].zfill(20), item[0])))


def _data_files(fs: Any, folder: str, url: str) -> dict[str, Any]:
    found = _by_name(fs.find(folder or "/", detail=True))
    if f"{folder}/{PROPERTIES}" in found:
        return {name: found[name] for name in current_files(fs, found, folder, shown(url))}
    # Writers keep their own records under names that begin with a dot or an underscore, and Excel under ~$.
    return {
        name: info
        for name, info in found.items()
        if is_table(name) and not re.search(r"/([._]|~\$|README|LICENSE)", name[len(folder) :])
    }


def _address(fs: Any, path: str, url: str) -> str:
    return str(fs.unstrip_protocol(path)) if "://" in url else path
