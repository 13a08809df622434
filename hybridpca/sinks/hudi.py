"""Endless output as an insert-only, copy-on-write Hudi table of version 6, without partitions."""

import json
import re
import uuid
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hybridpca.errors import SettingError
from hybridpca.sinks.parts import PartsOutlet
from hybridpca.sources.hudi import PROPERTIES, TIMELINE
from hybridpca.store.folder import Folder, reaching

_OURS = "#Written by hybridpca\n"
_SETTINGS = {
    "table.type": "COPY_ON_WRITE",
    "table.version": 6,
    "timeline.layout.version": 1,
    "table.timeline.timezone": "UTC",
    "table.base.file.format": "PARQUET",
    "table.keygenerator.class": "org.apache.hudi.keygen.NonpartitionedKeyGenerator",
    "populate.meta.fields": "true",
    "archivelog.folder": "archived",
}
_INSTANT = "%Y%m%d%H%M%S%f"


class HudiOutlet(PartsOutlet):
    def __init__(self, folder: Folder, job: str) -> None:
        self._instant, self._rows = "", 0
        name = re.sub(r"\W", "_", folder.place.rpartition("/")[2], flags=re.ASCII)
        lines = "".join(f"hoodie.{key}={value}\n" for key, value in ({"table.name": name} | _SETTINGS).items())
        with reaching(folder.url, SettingError):
            folder.create(PROPERTIES, (_OURS + lines).encode())
            if not (folder.read(PROPERTIES) or b"").startswith(_OURS.encode()):
                raise SettingError(f"{folder.label} is a Hudi table of another writer. Choose a new name.")
        super().__init__(folder, ".parquet", job)

    def _begin_part(self) -> None:
        moment = datetime.now(UTC).replace(tzinfo=None)
        if self._instant:
            moment = max(moment, datetime.strptime(self._instant, _INSTANT) + timedelta(milliseconds=1))
        self._instant, self._file_id, self._rows = moment.strftime(_INSTANT)[:-3], f"{uuid.uuid4()}-0", 0

    def _prepared(self, table: pa.Table) -> pa.Table:
        numbers = pa.array(np.arange(self._rows, self._rows + len(table))).cast(pa.string())
        self._rows += len(table)
        keys = pc.binary_join_element_wise(f"{self._instant}_0", numbers, "_")
        meta = {
            "commit_time": pa.repeat(self._instant, len(table)),
            "commit_seqno": keys,
            "record_key": keys,
            "partition_path": pa.repeat("", len(table)),
            "file_name": pa.repeat(_file_name(self._file_id, self._instant), len(table)),
        }
        names = [*(f"_hoodie_{name}" for name in meta), *table.column_names]
        return pa.table([*meta.values(), *table.columns], names, metadata=table.schema.metadata)

    def _facts(self, size: int) -> dict[str, Any]:
        return {"instant": self._instant, "file_id": self._file_id, "rows": self._rows, "size": size}

    def _reveal(self, staged: str, number: int, record: dict[str, Any]) -> None:
        instant, folder = record["instant"], self._folder
        self._instant = self._instant or instant
        written = {"fileId": record["file_id"], "path": _file_name(record["file_id"], instant), "partitionPath": ""}
        written |= {"prevCommit": "null", "numWrites": record["rows"], "numInserts": record["rows"]}
        written |= dict.fromkeys(("totalWriteBytes", "fileSizeInBytes"), record["size"])
        commit = {"partitionToWriteStats": {"": [written]}, "compacted": False, "operationType": "INSERT"}
        folder.create(".hoodie_partition_metadata", f"commitTime={instant}\npartitionDepth=0\n".encode())
        for state in ("commit.requested", "inflight"):
            folder.replace(f"{TIMELINE}/{instant}.{state}", b"")
        folder.move(staged, written["path"])
        folder.replace(f"{TIMELINE}/{instant}.commit", json.dumps(commit).encode())


def _file_name(file_id: str, instant: str) -> str:
    return f"{file_id}_0-0-0_{instant}.parquet"
