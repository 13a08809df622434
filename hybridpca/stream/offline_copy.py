"""Copies the rows of files to an offline store. Their numbers serve as places, so a second try repeats none."""

import time
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from hybridpca.core.features import Features
from hybridpca.core.rows import Array
from hybridpca.sinks.outlets import Outlet
from hybridpca.sinks.raw_rows import TABLE_BYTES, raw_table
from hybridpca.sources.splits import Block


def copy_rows(blocks: Iterable[Block], features: Features, outlet: Outlet, commit_seconds: float) -> None:
    parts: list[tuple[pa.Table, Array]] = []
    count, size, committed_at = 0, 0, time.monotonic()

    def write(commit: bool) -> None:
        if parts:
            outlet.write(raw_table(parts, features))
            parts.clear()
        if commit and (finish := outlet.commit({0: count}, at_checkpoint=True)):
            finish()

    for rows, labels, _ in blocks:
        if (first := max(outlet.done.get(0, 0) - count, 0)) < len(rows):
            parts.append((labels[first:], np.asarray(rows[first:], np.float64)))
            size += parts[-1][1].nbytes
        count += len(rows)
        if (due := time.monotonic() - committed_at >= commit_seconds) or size >= TABLE_BYTES:
            write(due)
            size, committed_at = 0, time.monotonic() if due else committed_at
    write(commit=True)
