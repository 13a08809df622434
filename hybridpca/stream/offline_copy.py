"""Copies the rows of files to an offline store, which notes how many rows of each file it has."""

import hashlib
import time
from collections import Counter
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from hybridpca.core.features import Features
from hybridpca.core.rows import Array
from hybridpca.sinks.outlets import Outlet
from hybridpca.sinks.raw_rows import TABLE_BYTES, raw_table
from hybridpca.sources.splits import Split


def copy_rows(splits: Iterable[Split], features: Features, outlet: Outlet, commit_seconds: float) -> int:
    """Returns how many were new."""
    parts: list[tuple[pa.Table, Array]] = []
    read, added, size, committed_at = Counter[int](), 0, 0, time.monotonic()

    def write(commit: bool) -> None:
        if parts:
            outlet.write(raw_table(parts, features))
            parts.clear()
        if commit and (finish := outlet.commit(read, at_checkpoint=True)):
            finish()

    for split in splits:
        rows, labels, _ = split.read()
        # Each file counts as a partition.
        file = int.from_bytes(hashlib.sha256(ascii(split.origin).encode()).digest()[:7])
        if (first := max(outlet.done.get(file, 0) - read[file], 0)) < len(rows):
            parts.append((labels[first:], np.asarray(rows[first:], np.float64)))
            size, added = size + parts[-1][1].nbytes, added + len(rows) - first
        read[file] += len(rows)
        if (due := time.monotonic() - committed_at >= commit_seconds) or size >= TABLE_BYTES:
            write(due)
            size, committed_at = 0, time.monotonic() if due else committed_at
    write(commit=True)
    return added
