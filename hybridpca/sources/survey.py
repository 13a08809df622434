"""What takes more than a file's first rows to know: the levels of categories, and how dates are to be read."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice

import pyarrow as pa

from hybridpca.core.encoding import MOST_LEVELS, Category, Encoding, label_of
from hybridpca.core.rows import Names
from hybridpca.errors import InputError
from hybridpca.sources.blocks import decoded, raw_times
from hybridpca.sources.columns import Columns, match_columns
from hybridpca.sources.header import Header
from hybridpca.sources.splits import Raw, Selection, TableFile
from hybridpca.sources.times import settled_format, unsettled
from hybridpca.store.folder import reaching

# The driver reads these alone, so a large input is only sampled.
_SURVEYED_BYTES = 256 << 20
_MOST_SURVEYED_FILES = 200


def levels_in(
    tables: Sequence[TableFile], first: Header, more_to_come: bool, names: Names
) -> tuple[dict[str, Collection[str]], bool]:
    """The labels in some columns, up to just past the limit, and whether all rows were looked at."""
    found: dict[str, set[str]] = {name: set() for name in names}
    wanted = Columns(Selection((), encoding=Encoding(tuple(Category(name, (), 1) for name in names))), None, {})
    chosen = tables[:: -(-len(tables) // _MOST_SURVEYED_FILES)] if names else []
    complete, total = len(chosen) == len(tables) and not more_to_come, sum(table.file.size for table in chosen)
    for table in chosen:
        selection, due = match_columns(table.header, first, wanted), 0.0
        with reaching(table.file.url, InputError):
            for split in table.splits(selection):
                # Each file's first split, and others evenly spread.
                if due >= 0:
                    _note_levels(split.read().table.select(selection.texts), found.values())
                    due -= split.file_bytes
                else:
                    complete = False
                due += split.file_bytes * min(_SURVEYED_BYTES / total, 1)
    return dict(found), complete


def _note_levels(table: pa.Table, found: Iterable[set[str]]) -> None:
    for column, labels in zip(table.columns, found, strict=True):
        if len(labels) <= MOST_LEVELS:
            labels.update(islice(dict.fromkeys(map(label_of, decoded(column).unique().to_pylist())), MOST_LEVELS + 1))


def time_format_of(tables: Sequence[TableFile], selections: Sequence[Selection]) -> str | None:
    """Reads on until the values allow just one. None if the first ones leave no doubt."""
    formats, example = None, ("", None)
    for raw, selection in _raw_times(tables, selections):
        column = raw_times(raw, selection)
        if (allowed := settled_format(column)) is not None and formats is None:
            formats, example = (
                allowed,
                (f"In {tables[0].file.label}, {selection.time!r}", column.drop_null()[-1].as_py()),
            )
        elif allowed is not None and formats is not None:
            formats = {"s"} if "epoch" in allowed and "s" in formats else formats & allowed
        elif len(column) and formats is None and not _all_alike(column):
            return None
        if formats is not None and len(formats) <= 1:
            break
    if formats is not None and len(formats) != 1:
        raise unsettled(formats, *example)
    return None if formats in (None, {"epoch"}) else min(formats or ())


def _all_alike(column: pa.ChunkedArray) -> bool:
    """Whether the dates are such as 01/01/2026, which say nothing of those to come."""
    return bool(re.match(r"(\d\d?)\D\1\D", str(column[0].as_py())))


def _raw_times(tables: Sequence[TableFile], selections: Sequence[Selection]) -> Iterator[tuple[Raw, Selection]]:
    for table, selection in zip(tables, selections, strict=True):
        with reaching(table.file.url, InputError):
            for split in table.splits(selection.only_times):
                yield split.read(), selection
