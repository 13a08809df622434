"""Has the workers read splits, a few ahead of their use."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from operator import getitem
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hybridpca.cluster.routing import Router
from hybridpca.cluster.workers import Ref, Workers
from hybridpca.core.lags import lagged, last_rows
from hybridpca.core.rows import Array
from hybridpca.errors import InputError
from hybridpca.sources.splits import Block, Flaws, Split
from hybridpca.windows.window import to_ticks


class Loaded(NamedTuple):
    """A split's rows, which stay on their worker, and its labels, which come to the driver."""

    worker: int
    rows: Ref
    n_rows: int
    labels: pa.Table
    file_bytes: int
    # How many of its first rows lack some lags.
    unready: int = 0
    splits_before: int = 0
    bytes_before: int = 0
    flaws: Flaws = Flaws()
    arrived: float = 0  # when its reading began, by the monotonic clock

    def cut(self, workers: Workers, start: int, stop: int | None) -> Loaded:
        """Some of its rows."""
        if (count := len(range(self.n_rows)[start:stop])) == self.n_rows:
            return self
        rows = workers.submit(getitem, self.rows, slice(start, stop), worker=self.worker)
        unready = min(max(self.unready - start, 0), count)
        return self._replace(rows=rows, n_rows=count, labels=self.labels[start:stop], unready=unready)


def ticks_of(labels: pa.Table) -> Array:
    """The time column, which comes first, as ticks."""
    return to_ticks(np.asarray(labels.column(0).to_numpy()))


def read_ahead(splits: Iterable[Split], workers: Workers, router: Router) -> Iterator[Loaded]:
    """The splits in order. Files are one source partition, since they are replayed one after another."""
    ahead = 0 if workers.inline else len(workers.hosts)
    reading: deque[tuple[int, Ref, Ref, int, float]] = deque()

    schema, splits_before, bytes_before = None, 0, 0

    def finish() -> Loaded:
        nonlocal schema, splits_before, bytes_before
        worker, rows, head, file_bytes, arrived = reading.popleft()
        count, labels, flaws = workers.fetch(head)
        if count:
            schema = schema or labels.schema
            labels = _conformed(labels, schema)
        loaded = Loaded(worker, rows, count, labels, file_bytes, 0, splits_before, bytes_before, flaws, arrived)
        splits_before, bytes_before = splits_before + 1, bytes_before + file_bytes
        return loaded

    for split in splits:
        worker, arrived = int(router.deal(0, None)), time.monotonic()
        block = workers.submit(
            read_split, workers.put(split.read, worker) if split.holds_data else split.read, worker=worker
        )
        rows, head = workers.submit(_rows, block, worker=worker), workers.submit(_head, block, worker=worker)
        reading.append((worker, rows, head, split.file_bytes, arrived))
        del block, rows, head
        if len(reading) > ahead:
            yield finish()
    while reading:
        yield finish()


def with_lags(blocks: Iterable[Loaded], workers: Workers, lags: int) -> Iterator[Loaded]:
    """Only each block's last rows travel, to the worker that has the next."""
    tail, seen = None, 0
    for block in blocks:
        rows, tail = (workers.submit(task, block.rows, tail, lags, worker=block.worker) for task in (lagged, last_rows))
        yield block._replace(rows=rows, unready=min(max(lags - seen, 0), block.n_rows))
        seen += block.n_rows


def _conformed(labels: pa.Table, schema: pa.Schema) -> pa.Table:
    if labels.schema == schema:
        return labels
    try:
        if any(
            pa.types.is_integer(kind) and not pa.types.is_integer(other)
            for kind, other in zip(schema.types, labels.schema.types, strict=True)
        ):
            raise TypeError("whole numbers, and then other values")
        return labels.rename_columns(schema.names).cast(schema)
    except (pa.ArrowException, TypeError) as error:
        raise InputError(f"The inputs' time or id columns differ in type ({error}). Make them alike.") from None


def read_split(read: Callable[[], Block]) -> Block:
    return read()


def _rows(block: Block) -> Array:
    return block.rows


def _head(block: Block) -> tuple[int, pa.Table, Flaws]:
    return len(block.rows), block.labels, block.flaws
