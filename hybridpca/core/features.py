"""What a model's features are called, and how tables and records are turned into them."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from hybridpca.core.encoding import Category, Encoding, label_of
from hybridpca.core.rows import Names, as_rows, by_name, column_names, is_sparse, require_unique
from hybridpca.errors import InputError


class Features(NamedTuple):
    names: Names | None = None
    encoding: Encoding = Encoding()

    @classmethod
    def of_table(cls, table: Any, complete: bool) -> Features:
        """A data frame's text and pandas categories are encoded. `complete` if no other rows will be learned."""
        if (columns := column_names(table)) is None or not hasattr(table, "iloc"):
            return cls(columns)
        for name, kind in zip(columns, table.dtypes, strict=True):
            if kind.kind in "mM":
                raise InputError(
                    f"The column {name!r} holds times, which are no features. Drop it, or make it the index."
                )
        texts = (name for name, kind in zip(columns, table.dtypes, strict=True) if kind.kind in "OU")
        encoding = Encoding(tuple(filter(None, (_category(name, table[name], complete) for name in texts))))
        names = encoding.feature_names(tuple(name for name in columns if name not in encoding.columns))
        require_unique(names)
        return cls(names, encoding)

    @property
    def columns(self) -> Names:
        """As the input has them."""
        return (*self.encoding.numbers(self.names or ()), *self.encoding.columns)

    def rows(self, table: Any, width: int | None) -> Any:
        """From features, or from raw records: a data frame, a list of dictionaries, or a dictionary of columns."""
        names, encoding = self
        table = table.to_pydict() if names and hasattr(table, "to_pydict") else table
        if names and isinstance(table, list) and table and isinstance(table[0], Mapping):
            # A field that only some records lack is missing there.
            given = set().union(*table)
            table = {name: [record.get(name) for record in table] for name in self.columns if name in given}
        raw = encoding != Encoding() and column_names(table) is not None
        if names and (
            (isinstance(table, Mapping) and not is_sparse(table))
            or (raw and not (encoding.categories and names[-1] in table))
        ):
            return encoding.of_records(table, names)
        rows = as_rows(by_name(table, names), width)
        return rows if encoding.categories or is_sparse(rows) else encoding.without_sentinels(rows)


def _category(name: str, column: Any, complete: bool) -> Category | None:
    """None for numbers that are stored as text or objects."""
    declared = column.dtype.name == "category"
    labels = set(map(label_of, column.cat.categories if declared else column.unique()))
    if not len(column) and not declared and column.dtype.name != "object":
        # As in a Dask data frame, whose values are not known.
        return Category.hashed(name)
    numbers = 0
    for label in labels:
        with suppress(ValueError):
            float(label)
            numbers += 1
    words = len(labels - {""}) - numbers
    return Category.of(name, labels, complete) if declared or 2 * words > numbers else None
