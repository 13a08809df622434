"""Scored rows as a CSV or Parquet file, which appears whole or not at all."""

import os
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Self

import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

from hybridpca.errors import SettingError
from hybridpca.redaction import shown
from hybridpca.sinks.tables import TableWriter, table_suffix
from hybridpca.store.folder import StorageOptions, filesystem, reaching


class FileSink:
    """Use as a context manager. After an error, whatever was at `url` before is still there."""

    def __init__(self, url: str, storage_options: StorageOptions = None) -> None:
        self._url = url
        self.fs, self.path = filesystem(url, storage_options)
        self._suffix = table_suffix(url)
        self._local = isinstance(self.fs, LocalFileSystem)

    def __enter__(self) -> Self:
        folder = Path(self.path).parent if self._local else Path(tempfile.gettempdir())
        prefix = f".{uuid.uuid5(uuid.NAMESPACE_URL, self.path).hex}."
        self._aside = folder / f"{prefix}{uuid.uuid4().hex}.tmp"
        with reaching(self._url, SettingError):
            if self.fs.isdir(self.path):
                raise SettingError(f"The output {shown(self._url)} is a folder. Give a file's name.")
            if not self._local:
                probe = f"{self.path}.{self._aside.name}"
                self.fs.pipe_file(probe, b"probe")
                with suppress(PermissionError):
                    self.fs.rm_file(probe)
            folder.mkdir(parents=True, exist_ok=True)
            # What killed jobs have left of the same output.
            for stale in folder.glob(f"{prefix}*.tmp"):
                with suppress(OSError):
                    stale.unlink()
            self._aside.touch(0o666 if self._local else 0o600)
        self._writer = TableWriter(str(self._aside), self._suffix)
        return self

    def write(self, table: pa.Table) -> None:
        with reaching(self._url, SettingError):
            self._writer.write(table)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            with reaching(self._url, SettingError):
                self._writer.close()
                if error is None and self._local:
                    os.replace(self._aside, self.path)
                elif error is None:
                    self.fs.put_file(str(self._aside), self.path)
        finally:
            self._aside.unlink(missing_ok=True)
