"""Copies the rows of files to an offline store, which notes how many rows of each file it has."""

import hashlib
import time
from collections import Counter
from collections.abc import Iterable

import numpy as np

from hybridpca.core.features import Features
from hybridpca.sinks.outlets import Outlet
from hybridpca.sinks.raw_rows import RawRows
from hybridpca.sources.splits import Split


def copy_rows(splits: Iterable[Split], features: Features, outlet: Outlet, commit_seconds: float) -> int:
    """Returns how many were new."""
    raw, read, added, committed_at = RawRows(features, outlet.write), Counter[int](), 0, time.monotonic()

    def commit() -> None:
        raw.send()
        if finish := outlet.commit(read, at_checkpoint=True):
            finish()

    for split in splits:
        rows, labels, _ = split.read()
        # Each file counts as a partition.
        file = int.from_bytes(hashlib.sha256(ascii(split.origin).encode()).digest()[:7])
        if (first := max(outlet.done.get(file, 0) - read[file], 0)) < len(rows):
            raw.add(labels[first:], np.asarray(rows[first:], np.float64))
            added += len(rows) - first
        read[file] += len(rows)
        if time.monotonic() - committed_at >= commit_seconds:
            commit()
            committed_at = time.monotonic()
    commit()
    return added
