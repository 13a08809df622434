"""Rows that stay on the worker that read them, until a block is made of them. Only their scores travel."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple, Protocol

import numpy as np

from hybridpca.cluster.workers import Ref, Resident, Workers
from hybridpca.core.buffers import Recycler
from hybridpca.core.model import Model
from hybridpca.core.rows import Array, block_rows
from hybridpca.core.scoring import Scores
from hybridpca.errors import ClusterError
from hybridpca.sources.feeds import Chunk


class Reader(Protocol):
    def read(self, request: Any) -> list[Chunk]: ...


class _Span(NamedTuple):
    key: int
    start: int
    stop: int


class _Shelved(NamedTuple):
    key: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    scores: Scores | None
    model_number: int
    incomplete: bool


class _Shelf:
    """On the worker. Each row is taken or dropped once, and an array goes with its last row."""

    def __init__(self, make_reader: Callable[[], Reader]) -> None:
        self._reader = make_reader()
        self._arrays: dict[int, Array] = {}
        self._left: dict[int, int] = {}
        self._keys = count()
        self._lock = threading.Lock()
        self._model: tuple[int, Model | None] = 0, None
        self._recycler = Recycler(4)

    def use(self, number: int, model: Model | None) -> None:
        self._model = number, model

    def read(self, request: object) -> list[Chunk]:
        return [chunk._replace(rows=self._shelved(chunk)) for chunk in self._reader.read(request)]

    def score(self, span: _Span) -> Scores:
        assert self._model[1] is not None
        return self._model[1].score_rows(self._rows(span))

    def look(self, span: _Span, chosen: Array) -> Array:
        return np.asarray(self._rows(span)[chosen])

    def take(self, spans: Sequence[_Span]) -> Array:
        parts = list(map(self._rows, spans))
        for span in spans:
            self.drop(span)
        if len(parts) == 1:
            return parts[0]
        width, dtype = parts[0].shape[1], parts[0].dtype
        with self._lock:
            block = self._recycler.empty((block_rows(width, dtype), width), dtype)
        return np.concatenate(parts, out=block[: sum(map(len, parts))])

    def drop(self, span: _Span) -> None:
        with self._lock:
            self._left[span.key] -= span.stop - span.start
            if not self._left[span.key]:
                del self._left[span.key], self._arrays[span.key]

    def _rows(self, span: _Span) -> Array:
        if (rows := self._arrays.get(span.key)) is None:
            # When another worker dies, Dask tries to make its results again from the start.
            raise ClusterError("The cluster has lost part of the job's work. Check the workers' logs and memory.")
        return rows[span.start : span.stop]

    def _shelved(self, chunk: Chunk) -> _Shelved:
        rows, key, (number, model) = chunk.rows, next(self._keys), self._model
        if len(rows):
            self._arrays[key], self._left[key] = rows, len(rows)
        scores = model.score_rows(rows) if model and len(rows) else None
        return _Shelved(key, rows.shape, rows.dtype, scores, number, chunk.incomplete)


class _Handle:
    """The driver's side of one shelf."""

    def __init__(self, resident: Resident, worker: int) -> None:
        self.resident = resident
        self.worker = worker
        self.wanted: Model | None = None
        self._sent: tuple[int, Model | None] = 0, None
        self._lock = threading.RLock()

    def read(self, request: object) -> list[Chunk]:
        self._send_model()
        return [chunk._replace(rows=self._held(chunk.rows)) for chunk in self.resident.call("read", request)]

    def score(self, span: _Span, model: Model) -> Scores:
        with self._lock:
            self.wanted = model
            self._send_model()
            scores: Scores = self.resident.call("score", span)
        return scores

    def _send_model(self) -> None:
        with self._lock:
            if self.wanted is not self._sent[1]:
                self._sent = self._sent[0] + 1, self.wanted
                self.resident.call("use", *self._sent)

    def _held(self, shelved: _Shelved) -> HeldRows:
        (rows, width), (number, model) = shelved.shape, self._sent
        scorer = model if number == shelved.model_number else None
        return HeldRows(
            self, _Span(shelved.key, 0, rows), width, shelved.dtype, shelved.incomplete, scorer, shelved.scores
        )


@dataclass(frozen=True)
class HeldRows:
    """Stands in for an array of checked rows that a worker holds. A slice of it is held too; other picks come here."""

    _handle: _Handle
    _span: _Span
    _width: int
    dtype: np.dtype[Any]
    incomplete: bool  # whether they may have gaps
    _model: Model | None
    _scores: Scores | None

    def __len__(self) -> int:
        return self._span.stop - self._span.start

    def __getitem__(self, chosen: slice | Array) -> Any:
        if not isinstance(chosen, slice):
            return self._handle.resident.call("look", self._span, chosen)
        rows = range(self._span.start, self._span.stop)[chosen]
        return replace(self, _span=_Span(self._span.key, rows.start, rows.stop))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self._width

    @property
    def worker(self) -> int:
        return self._handle.worker

    def scores(self, model: Model) -> Scores:
        """They were made as the rows were read, unless a newer model has come since."""
        if model is not self._model or self._scores is None:
            return self._handle.score(self._span, model)
        return Scores(*(column[self._span.start : self._span.stop] for column in vars(self._scores).values()))

    def take(self) -> Array:
        """Bring the rows here."""
        return np.asarray(self._handle.resident.call("take", [self._span]))

    def drop(self) -> None:
        self._handle.resident.call("drop", self._span)

    @staticmethod
    def joined(parts: Sequence[HeldRows]) -> Ref:
        """At most a block of rows of one worker, as one array there."""
        return parts[0]._handle.resident.submit("take", [part._span for part in parts])


class Shelves:
    """One on each worker, with a reader."""

    def __init__(self, workers: Workers, make_reader: Callable[[], Reader]) -> None:
        make = partial(_Shelf, make_reader)
        self._handles = [_Handle(workers.settle(make, worker), worker) for worker in range(len(workers.hosts))]
        self._threads = ThreadPoolExecutor(len(self._handles), "hybridpca-reading")

    def read(self, worker: int, request: object, model: Model | None) -> Future[list[Chunk]]:
        self._handles[worker].wanted = model
        return self._threads.submit(self._handles[worker].read, request)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
