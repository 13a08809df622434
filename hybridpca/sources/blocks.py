"""Columns as a format has them, to a block of features and labels."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from hybridpca.core.encoding import Category, Encoding
from hybridpca.core.rows import TOO_LARGE_A_VALUE, Array, first_too_large, is_plain
from hybridpca.errors import InputError
from hybridpca.sources.cells import numbers_of
from hybridpca.sources.kinds import is_numeric
from hybridpca.sources.splits import Block, Flaws, Raw, Selection
from hybridpca.sources.times import Locate, as_times, is_text, time_text


def block_of(raw: Raw, selection: Selection) -> Block:
    numbers, flaws = (raw.numbers, Flaws()) if raw.numbers is not None else _numbers(raw, selection)
    rows = features_of(numbers, raw.table.column, selection, raw.locate)
    # A category has a gap in each of its flags.
    firsts = len(selection.features) + np.cumsum([0, *(one.width for one in selection.encoding.categories)])[:-1]
    gaps = gaps_in(np.hstack([rows[:, : len(selection.features)], rows[:, firsts]]) if len(firsts) else rows)
    return Block(rows, _labels(raw, selection), Flaws(notes=raw.notes).plus(flaws).plus(gaps))


def features_of(
    numbers: Array, column: Callable[[str], pa.ChunkedArray], selection: Selection, locate: Locate
) -> Array:
    """`column` gives the columns of categories."""
    encoding = selection.encoding
    # A sentinel may be one of the largest floats.
    numbers = encoding.without_sentinels(numbers)
    if not is_plain(numbers) and (place := first_too_large(numbers)):
        value = f"{selection.features[place[1]]!r} is {numbers[place]}"
        raise InputError(f"{locate(place[0])}: {value}, {TOO_LARGE_A_VALUE}")
    places = [_places(category, column(category.column)) for category in encoding.categories]
    return Encoding(encoding.categories).rows(numbers, places)


def gaps_in(rows: Array) -> Flaws:
    if is_plain(rows):
        return Flaws()
    present = np.count_nonzero(np.isfinite(rows), axis=1)
    return Flaws(int(rows.size - present.sum()), len(rows) - int(np.count_nonzero(present)))


def raw_times(raw: Raw, selection: Selection) -> pa.ChunkedArray:
    return time_text(raw.table[selection.time], raw.table[selection.clock] if selection.clock else None)


def decoded(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Arrow cannot yet sort or write views."""
    column = column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column
    return column.cast({pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}.get(column.type, column.type))


def _places(category: Category, column: pa.ChunkedArray) -> Array:
    coded = decoded(column).combine_chunks().dictionary_encode(null_encoding="encode")
    return np.asarray(category.places(coded.dictionary.to_pylist())[coded.indices.to_numpy()])


def _labels(raw: Raw, selection: Selection) -> pa.Table:
    labels = raw.table.select(selection.labels)
    # Each block would have a dictionary of its own.
    for at, name in enumerate(selection.labels):
        labels = labels.set_column(at, name, decoded(labels.column(at)))
    if selection.time is None:
        return labels
    times = as_times(raw_times(raw, selection), selection.time, raw.locate, selection.time_format)
    return labels.set_column(0, selection.time, times)


def _numbers(raw: Raw, selection: Selection) -> tuple[Array, Flaws]:
    table, flaws = raw.table.select(list(selection.features)), Flaws()
    if not table.num_columns or not table.num_rows:
        return np.empty((raw.table.num_rows, table.num_columns)), flaws
    types = set(table.schema.types)
    kind = pa.float32() if types <= {pa.float32(), pa.float16()} else pa.float64()
    if types != {kind}:
        columns = []
        for name, column in zip(selection.features, table.columns, strict=True):
            if is_text(column.type):
                column, found = _from_text(name, column, raw, selection.encoding)
                flaws = flaws.plus(found._replace(notes=found.notes * (not flaws.notes)))
            elif not (is_numeric(decoded(column).type) or pa.types.is_null(column.type)):
                raise InputError(
                    f"{raw.locate(0)}: {name!r} has type {column.type}, but it is a feature and must hold numbers. "
                    "Convert that column."
                )
            columns.append(decoded(column).cast(kind, safe=False))
        table = pa.table(columns, selection.features)
    return table.to_tensor(null_to_nan=True, row_major=False).to_numpy(), flaws


def _from_text(name: str, text: pa.ChunkedArray, raw: Raw, encoding: Encoding) -> tuple[pa.ChunkedArray, Flaws]:
    values, strays, first, foreign = numbers_of(text, raw.decimal, encoding.missing)
    if foreign is not None:
        raise InputError(
            f"{raw.locate(foreign)}: {name!r} is {text[foreign].as_py()!r}, but the file's decimals are marked by "
            f"{raw.decimal!r}. Write all its numbers alike, or name their mark with --decimal."
        )
    if not strays:
        return values, Flaws()
    return values, Flaws(strays=strays, notes=(f"{name!r} has {text[first].as_py()[:40]!r}, which counts as missing.",))
