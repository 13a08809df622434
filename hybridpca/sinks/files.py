"""Scored rows as a CSV or Parquet file, which appears whole or not at all."""

import os
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
from fsspec.implementations.local import LocalFileSystem

from hybridpca.errors import SettingError
from hybridpca.store.folder import StorageOptions, filesystem, reaching, shown

# Text that a spreadsheet would run as a formula. Plain numbers such as -5 are left alone.
_FORMULA, _NUMBER = r"^[=+\-@\t\r]", r"^[-+]?\d+(\.\d+)?$"


class FileSink:
    """Use as a context manager. After an error, whatever was at `url` before is still there."""

    def __init__(self, url: str, storage_options: StorageOptions = None) -> None:
        self._url = url
        self.fs, self.path = filesystem(url, storage_options)
        self._suffix = Path(self.path).suffix.lower()
        if self._suffix not in (".csv", ".parquet"):
            raise SettingError(f"The output is {shown(url)}, but its name must end in .csv or .parquet.")
        self._local = isinstance(self.fs, LocalFileSystem)
        self._writer: Any = None

    def __enter__(self) -> Self:
        folder = Path(self.path).parent if self._local else Path(tempfile.gettempdir())
        self._aside = folder / f".{uuid.uuid4().hex}.tmp"
        with reaching(self._url, SettingError):
            if self.fs.isdir(self.path):
                raise SettingError(f"The output {shown(self._url)} is a folder. Give a file's name.")
            if not self._local:
                probe = f"{self.path}.{self._aside.name}"
                self.fs.pipe_file(probe, b"probe")
                with suppress(PermissionError):
                    self.fs.rm_file(probe)
            folder.mkdir(parents=True, exist_ok=True)
            self._aside.touch(0o666 if self._local else 0o600)
        return self

    def write(self, table: pa.Table) -> None:
        if self._suffix == ".csv":
            table = pa.table(list(map(_as_text, table.columns)), _as_text(pa.array(table.column_names)).to_pylist())
        with reaching(self._url, SettingError):
            if self._writer is None:
                self._schema = table.schema
                self._writer = self._open(table.schema)
            self._writer.write_table(table if table.schema == self._schema else table.cast(self._schema))

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            with reaching(self._url, SettingError):
                if self._writer is not None:
                    self._writer.close()
                if error is None and self._local:
                    os.replace(self._aside, self.path)
                elif error is None:
                    self.fs.put_file(str(self._aside), self.path)
        finally:
            self._aside.unlink(missing_ok=True)

    def _open(self, schema: pa.Schema) -> Any:
        if self._suffix == ".csv":
            return pyarrow.csv.CSVWriter(self._aside, schema)
        # Components do not repeat or compress, and trying takes most of the writing time.
        repeating = [field.name for field in schema if not pa.types.is_floating(field.type)]
        codecs = {name: "snappy" if name in repeating else "none" for name in schema.names}
        return pq.ParquetWriter(
            self._aside, schema, use_dictionary=repeating, compression=codecs, write_statistics=repeating
        )


def _as_text(column: Any) -> Any:
    if not (pa.types.is_string(column.type) or pa.types.is_large_string(column.type)):
        return column
    formula = pc.and_not(pc.match_substring_regex(column, _FORMULA), pc.match_substring_regex(column, _NUMBER))
    return pc.if_else(formula, pc.utf8_replace_slice(column, 0, 0, "'"), column)
