"""What is known of a file's or a topic's columns before its rows are read."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from hybridpca.core.encoding import Encoding
from hybridpca.core.rows import Names, numbered_names, require_unique
from hybridpca.errors import InputError
from hybridpca.sources.kinds import Kind, kind_of, kind_of_type, needs_values

MOST_COLUMNS = 1_000_000
SAMPLED_ROWS = 2000
# The key under which an offline store's files say what their columns are.
OWN_METADATA = b"hybridpca"

_ENOUGH_VALUES = 50


@dataclass(frozen=True)
class Header:
    label: str
    names: Names
    named: bool  # False if the names are made up, as x0, x1, ...
    has_rows: bool = True
    # The first values of the columns whose kind they decide, and whether those are all that there are.
    values: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    whole: bool = False
    types: Mapping[str, pa.DataType] = field(default_factory=dict)
    index: Names = ()
    rare: Names = ()
    decimal: str = "."
    # Whether its own numbers show that. None for a format without decimal marks.
    decimal_shown: bool | None = None
    # Set if its columns are features as a model gets them, but for the `labels`.
    encoded: Encoding | None = None
    labels: Names = ()

    def __post_init__(self) -> None:
        require_few_columns(len(self.names), self.label)
        require_unique(self.names)

    @classmethod
    def of_table(cls, label: str, schema: pa.Schema, first_rows: Any) -> Header:
        index = tuple(name for name in (schema.pandas_metadata or {}).get("index_columns", []) if isinstance(name, str))
        require_unique(schema.names)
        values = {name: first_rows[name].to_pylist() for name in sampled_columns(schema)} if first_rows else {}
        types = dict(zip(schema.names, schema.types, strict=True))
        own = json.loads((schema.metadata or {}).get(OWN_METADATA, "{}"))
        labels = (*own.get("labels", ()), *(name for name in schema.names if name.startswith("_hoodie_")))
        header = cls(label, tuple(schema.names), True, values=values, types=types, index=index, labels=labels)
        return replace(header, encoded=Encoding.restored(own["encoding"])) if own else header

    @classmethod
    def of_records(cls, label: str, records: Sequence[Any], whole: bool = False) -> Header:
        """From JSON objects or arrays."""
        rows = list(map(fields_of, records))
        names = tuple(dict.fromkeys(name for row in rows for name in row))
        require_few_columns(len(names), label)
        values = {name: [row.get(name) for row in rows] for name in names}
        return cls(label, names, isinstance(records[0], dict), values=values, whole=whole)

    def with_values_of(self, later: Header) -> Header:
        """A few rows do not show what repeats."""
        few = {name for name, values in self.values.items() if len(values) < _ENOUGH_VALUES}
        more = {name: [*self.values[name], *later.values[name]] for name in few & set(later.values)}
        return replace(self, values={**self.values, **more}) if later.decimal == self.decimal else self

    def kinds(self, missing: Names) -> dict[str, Kind]:
        return {name: self._kind(name, missing) for name in self.names}

    def _kind(self, name: str, missing: Names) -> Kind:
        if name in self.rare:
            return Kind.RARE
        if name in self.labels and not pa.types.is_timestamp(self.types[name]):
            return Kind.LABEL
        if self.encoded is not None and name not in self.labels:
            return Kind.NUMBERS
        if name in self.values:
            kind = kind_of(name, self.values[name], self.decimal, missing)
        else:
            kind = kind_of_type(self.types[name]) if name in self.types else Kind.NUMBERS
        if kind is Kind.EMPTY and name in self.values and not self.whole and not name.startswith("(column "):
            # A sensor may come on later.
            return Kind.NUMBERS
        return Kind.INDEX if name in self.index and kind not in (Kind.TIMES, Kind.DATES, Kind.EMPTY) else kind


def sampled_columns(schema: pa.Schema) -> list[str]:
    return [column.name for column in schema if needs_values(column.name, column.type)]


def require_few_columns(count: int, label: str) -> None:
    if count > MOST_COLUMNS:
        raise InputError(
            f"{label} has {count:,} columns, but the limit is {MOST_COLUMNS:,}. Transpose it, or drop some."
        )


def fields_of(record: Any, prefix: str = "") -> dict[str, Any]:
    """Of a JSON object or array, by name."""
    if isinstance(record, list):
        return dict(zip(numbered_names(len(record)), record, strict=True))
    if not prefix and dict not in map(type, record.values()):
        return dict(record)
    fields: dict[str, Any] = {}
    for name, value in record.items():
        fields |= fields_of(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return fields


def text_column(values: Sequence[Any]) -> pa.ChunkedArray:
    """JSON values of any types as text."""
    texts = [value if value is None or isinstance(value, str) else json.dumps(value) for value in values]
    return pa.chunked_array([texts], pa.string())
