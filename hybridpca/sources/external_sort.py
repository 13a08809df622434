"""Sorts more rows than fit in memory, through a temporary file."""

import tempfile
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hybridpca.core.rows import slabs

_PAGE_BYTES = 256 << 10


class _Page(NamedTuple):
    first_key: int
    serial: int
    offset: int
    size: int
    schema: pa.Schema


class ExternalSort:
    """A stable sort of tables by the int64 column `key`, yielding tables of about `table_bytes`.

    Each added table is sorted and written as small pages. Read in order of their first keys, the pages leave
    at most one unfinished page of each table in memory.
    """

    def __init__(self, key: str, table_bytes: int) -> None:
        self._key = key
        self._table_bytes = table_bytes
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  # `close` closes it
        self._pages: list[_Page] = []
        self._end = 0

    def add(self, table: pa.Table) -> None:
        if not table.num_rows:
            return
        run = table.sort_by(self._key).combine_chunks().to_batches()[0]
        schema = run.schema
        self._file.seek(self._end)
        for span in slabs(run.num_rows, max(1, _PAGE_BYTES * run.num_rows // run.nbytes)):
            size = self._file.write(run[span].serialize())
            self._pages.append(_Page(run[self._key][span.start].as_py(), len(self._pages), self._end, size, schema))
            self._end += size

    def __iter__(self) -> Iterator[pa.Table]:
        pages = sorted(self._pages)
        pool: list[pa.Table] = []
        left_bytes = new_bytes = 0
        for page, following in zip(pages, [*pages[1:], None], strict=False):
            self._file.seek(page.offset)
            batch = pa.ipc.read_record_batch(self._file.read(page.size), page.schema)
            pool.append(pa.table(batch.append_column("_serial", pa.array(np.full(len(batch), page.serial)))))
            new_bytes += page.size
            if following is None or new_bytes >= max(self._table_bytes, left_bytes):
                rows = pa.concat_tables(pool, promote_options="permissive")
                rows = rows.sort_by([(self._key, "ascending"), ("_serial", "ascending")])
                ready = self._ready(rows, following)
                for span in slabs(ready, max(1, 2 * self._table_bytes * len(rows) // rows.nbytes)):
                    yield rows[span].drop_columns("_serial")
                pool = [rows[ready:]]
                left_bytes, new_bytes = pool[0].nbytes, 0

    def close(self) -> None:
        self._file.close()

    def _ready(self, rows: pa.Table, following: _Page | None) -> int:
        """How many of the sorted rows come before all that are still unread."""
        if following is None:
            return len(rows)
        keys, serials = rows[self._key].to_numpy(), rows["_serial"].to_numpy()
        tied = (keys == following.first_key) & (serials < following.serial)
        return int(np.count_nonzero((keys < following.first_key) | tied))
