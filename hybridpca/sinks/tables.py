"""Tables as the bytes of CSV, Parquet or JSON."""

from pathlib import PurePosixPath
from typing import IO, Any

import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from hybridpca.errors import SettingError
from hybridpca.redaction import shown

# Text that a spreadsheet would run as a formula. Plain numbers such as -5 are left alone.
_FORMULA, _NUMBER = r"^[=+\-@\t\r]", r"^[-+]?\d+(\.\d+)?$"


def table_suffix(url: str) -> str:
    if (suffix := PurePosixPath(shown(url)).suffix.lower()) not in (".csv", ".parquet"):
        raise SettingError(f"The output is {shown(url)}, but its name must end in .csv or .parquet.")
    return suffix


class TableWriter:
    """The first table decides the types."""

    def __init__(self, target: str | IO[bytes], suffix: str) -> None:
        self._target = target
        self._suffix = suffix
        self._writer: Any = None

    def write(self, table: pa.Table) -> None:
        if self._suffix == ".csv":
            table = pa.table(
                [_as_text(readable(column)) for column in table.columns],
                _as_text(pa.array(table.column_names)).to_pylist(),
            )
        if self._writer is None:
            self._schema = table.schema
            self._writer = self._open(table.schema)
        self._writer.write_table(table if table.schema == self._schema else table.cast(self._schema))

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()

    def _open(self, schema: pa.Schema) -> Any:
        if self._suffix == ".csv":
            return pyarrow.csv.CSVWriter(self._target, schema)
        # Components do not repeat or compress, and trying takes most of the writing time.
        repeating = [field.name for field in schema if not pa.types.is_floating(field.type)]
        codecs = {name: "snappy" if name in repeating else "none" for name in schema.names}
        return pq.ParquetWriter(
            self._target, schema, use_dictionary=repeating, compression=codecs, write_statistics=repeating
        )


def _is_bytes(kind: pa.DataType) -> bool:
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_fixed_size_binary(kind))


def readable(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Bytes as text, with escapes for those that are not UTF-8."""
    try:
        return column.cast(pa.string()) if _is_bytes(column.type) else column
    except pa.ArrowInvalid:
        values = [None if value is None else value.decode(errors="backslashreplace") for value in column.to_pylist()]
        return pa.chunked_array([values], pa.string())


def json_objects(table: pa.Table) -> list[bytes]:
    """One for each row. Columns that are null throughout are left out, and times are in UTC.

    Arrow writes and joins the numbers, since doing that in Python would keep the GIL from the alarms.
    """
    pieces: list[Any] = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        if column.null_count < len(table):
            pieces += [f"{',' if pieces else '{'}{orjson.dumps(name).decode()}:", _json_values(readable(column))]
    joined = pc.binary_join_element_wise(*pieces, "}", "", null_handling="replace", null_replacement="null")
    return list(joined.cast(pa.binary()).to_pylist())


def _json_values(column: pa.ChunkedArray) -> Any:
    if pa.types.is_timestamp(column.type):
        return pc.strftime(column.cast(pa.timestamp(column.type.unit)), '"%Y-%m-%dT%H:%M:%SZ"')
    if pa.types.is_floating(column.type):
        return pc.if_else(pc.is_finite(column), column, None).cast(pa.string())
    if pa.types.is_integer(column.type) or pa.types.is_boolean(column.type):
        return column.cast(pa.string())
    return pa.array([orjson.dumps(value, default=str) for value in column.to_pylist()], pa.string())


def _as_text(column: Any) -> Any:
    if not (pa.types.is_string(column.type) or pa.types.is_large_string(column.type)):
        return column
    formula = pc.and_not(pc.match_substring_regex(column, _FORMULA), pc.match_substring_regex(column, _NUMBER))
    return pc.if_else(formula, pc.utf8_replace_slice(column, 0, 0, "'"), column)
