"""The job of one key of some files. It runs as if that key's rows were the whole input."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import starmap
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hybridpca.cluster.workers import LocalWorkers
from hybridpca.core.model import Model
from hybridpca.core.rows import Array
from hybridpca.core.spec import PCASpec
from hybridpca.errors import TooFewRowsError
from hybridpca.sinks.outlets import Sink
from hybridpca.sources.columns import Columns
from hybridpca.sources.key_piles import CODE, split_of
from hybridpca.sources.splits import Split
from hybridpca.stream.file_jobs import Outcome
from hybridpca.stream.file_run import FileRun
from hybridpca.stream.incidents import Event
from hybridpca.stream.key_codes import order_by_code
from hybridpca.stream.key_versions import Counted, Start
from hybridpca.stream.lanes import Crew
from hybridpca.stream.output_rows import OutputRows
from hybridpca.stream.plan import Plan
from hybridpca.stream.recovery import Unkept
from hybridpca.stream.scorer import unscored
from hybridpca.stream.versions import Versions

# The job of one key, from its versions, its starting model and its output.
type KeyWork = Callable[[FileRun, Versions, Model | None, Sink | None], object]


@dataclass(frozen=True)
class Pile:
    """One key's rows, as a job's source."""

    columns: Columns
    least_rows: int
    size: int
    blocks: Callable[[], Iterator[tuple[Array, pa.Table]]]

    @property
    def width(self) -> int:
        return self.columns.selection.width

    def splits(self, only_times: bool = False) -> Iterator[Split]:
        return starmap(split_of, self.blocks())


class KeyTask(NamedTuple):
    work: KeyWork
    columns: Columns
    output: OutputRows | None

    def on_one(
        self,
        pile: Pile,
        crew: Crew,
        versions: Versions,
        start: Start,
        write: Write,
        watch: Callable[[], None] = lambda: None,
    ) -> KeyResult:
        done = KeyResult(Outcome(), [], [], [], start.init is not None)
        job, sink = (
            FileRun(pile, crew, lambda stage, file_bytes: watch(), done.outcome, done.events.append),
            _Sink(write),
        )
        job.rebaseline = threading.Event()
        if start.rebaseline:
            job.rebaseline.set()
        try:
            self.work(job, versions, start.init, sink if self.output else None)
        except TooFewRowsError:
            for rows, labels in pile.blocks() if self.output and start.init is None else ():
                assert self.output is not None
                write(self.output.table(labels, unscored(len(rows), 1, rows.dtype)))
        finally:
            crew.stop_lanes()
        return done


class KeyResult(NamedTuple):
    outcome: Outcome
    events: list[Event]
    # From a worker, with its own numbers for the versions.
    models: list[Model]
    tables: list[pa.Table]
    had_init: bool


type Write = Callable[[pa.Table], None]


class _Sink(NamedTuple):
    write: Write


def on_keys(task: KeyTask, rows: Array, labels: pa.Table, starts: list[Start]) -> list[KeyResult]:
    """On a worker, for rows of consecutive codes."""
    codes, workers, results = labels[CODE].to_numpy(), LocalWorkers(), []
    order = order_by_code(codes)
    for start, own in zip(starts, np.split(order, np.cumsum(np.bincount(codes - codes.min()))), strict=False):
        block, versions, tables = (rows.take(own, axis=0), labels.take(own)), Counted(start.init), list[pa.Table]()
        pile = Pile(task.columns, len(own), block[0].nbytes, partial(iter, [block]))
        done = task.on_one(pile, Crew(workers), versions, start, tables.append)
        results.append(done._replace(models=versions.models, tables=tables))
    return results


def fit_key(spec: PCASpec, job: FileRun, versions: Versions, init: Model | None, sink: Sink | None) -> None:
    job.fit(spec, versions.publish)


def run_key(plan: Plan, job: FileRun, versions: Versions, init: Model | None, sink: Sink | None) -> None:
    job.run(replace(plan, init=init, keyed=None), Unkept(), versions, None, sink, None)


def score_key(smooth: int, job: FileRun, versions: Versions, model: Model | None, sink: Sink | None) -> None:
    if model is None or sink is None:
        raise TooFewRowsError("No model is stored.")
    job.score(model, sink, smooth)
