"""A model for each key of some files. Their rows are gathered by key, and the output put back in order."""

from collections import deque
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from hybridpca.cluster.workers import Ref
from hybridpca.core.model import Model
from hybridpca.core.rows import listed
from hybridpca.core.spec import PCASpec
from hybridpca.errors import InputError
from hybridpca.sinks.outlets import AlarmOutlet, Sink
from hybridpca.sources.external_sort import ExternalSort
from hybridpca.sources.key_piles import CODE, ROW, KeyPiles, in_order
from hybridpca.sources.splits import SPLIT_BYTES
from hybridpca.store.snapshots import Store
from hybridpca.stream.file_jobs import FileJob
from hybridpca.stream.file_run import AlarmRows
from hybridpca.stream.key_codes import KeyCodes, order_by_code
from hybridpca.stream.key_tasks import KeyResult, KeyTask, KeyWork, Pile, Write, fit_key, on_keys, run_key, score_key
from hybridpca.stream.key_versions import KeyVersions, Start, model_like, opened, side_by_side
from hybridpca.stream.lanes import Crew
from hybridpca.stream.output_rows import OutputRows
from hybridpca.stream.plan import Plan
from hybridpca.stream.recovery import Keeper
from hybridpca.stream.versions import Versions

type _Opened = list[tuple[KeyVersions | None, Start]]

_TASK_BYTES, _TASK_KEYS = SPLIT_BYTES // 2, 64


class KeyedFiles(FileJob):
    _keeper: Keeper | None = None

    @classmethod
    def like(cls, job: FileJob) -> KeyedFiles:
        return cls(job._source, job.crew, job._progress, job._outcome, job._report)

    def fit_each(self, spec: PCASpec, versions: Versions) -> None:
        with closing(self._piles()) as piles:
            self._on_all(piles, partial(fit_key, spec), None, lambda keys: list(opened(keys, versions, None, None)))
        self._require_models("Give more rows, or ask for fewer components.")

    def run_each(
        self, plan: Plan, keeper: Keeper, versions: Versions, sink: Sink | None, alarms: AlarmOutlet | None
    ) -> None:
        """It takes no checkpoints. A job that starts over finds the models that it has stored."""
        assert plan.keyed is not None
        init, inits, self._keeper = plan.init, plan.keyed.inits, keeper
        output = self._output(plan.output_width(self._source.width), plan.watch is not None) if sink or alarms else None
        with closing(self._piles()) as piles:
            work, write = (
                partial(run_key, replace(plan, keyed=None)),
                AlarmRows(alarms, versions.job, sink.write if sink else None),
            )
            self._on_all(piles, work, output, lambda keys: list(opened(keys, versions, init, inits)), write.write)
        self._require_models("Choose a longer window or fewer components.")

    def score_each(
        self, like: Model, store: Store, version: int | None, at: str | None, sink: Sink, smooth: int
    ) -> None:
        def starts(keys: list[str]) -> _Opened:
            return side_by_side(lambda key: (None, Start(model_like(like, store.of_key(key), version, at))), keys)

        with closing(self._piles()) as piles:
            keys = self._codes.keys
            chunks = (starts(keys[at : at + _TASK_KEYS]) for at in range(0, len(keys), _TASK_KEYS))
            width = max((start.init.n_outputs for chunk in chunks for _, start in chunk if start.init), default=1)
            self._on_all(piles, partial(score_key, smooth), self._output(width, alarms=True), starts, sink.write)
        self._require_models("Check the column and the store.")

    def _require_models(self, remedy: str) -> None:
        if len(bare := self._outcome.keys_without_model) == self._outcome.keys:
            raise InputError(f"None of the keys ({listed(bare)}) has a model, or enough rows for one. {remedy}")

    def _watch(self) -> None:
        if self._keeper is not None:
            self._keeper.watch()
            self._keeper.require_not_stopped()

    def _piles(self) -> KeyPiles:
        workers, piles, key = self.crew.workers, KeyPiles(self._source.width), self._source.columns.selection.key
        self._codes, ordering = KeyCodes(), deque[tuple[Ref, pa.Table]]()
        for block in self._blocks(self._source.splits(), "Sorting by key"):
            self._watch()
            order = order_by_code(codes := self._codes.of(block.labels[key]))
            numbers = np.arange(self._outcome.rows, self._outcome.rows + block.n_rows)
            labels = block.labels.append_column(ROW, [numbers]).append_column(CODE, [codes]).take(order)
            ordering.append((workers.submit(in_order, block.rows, order, worker=block.worker), labels))
            self._outcome.rows += block.n_rows
            while len(ordering) > 1:
                piles.add(workers.fetch(ordering[0][0]), ordering.popleft()[1])
        for rows, labels in ordering:
            piles.add(workers.fetch(rows), labels)
        if not self._outcome.rows:
            raise InputError("The input has no rows. Give a file with rows below its header.")
        self._outcome.keys, self._outcome.key_models, self._outcome.keys_without_model = len(self._codes.keys), 0, []
        self.crew.meter.set("keys", self._outcome.keys)
        return piles

    def _on_all(
        self,
        piles: KeyPiles,
        work: KeyWork,
        output: OutputRows | None,
        open_keys: Callable[[list[str]], _Opened],
        write: Write | None = None,
    ) -> None:
        workers, task = self.crew.workers, KeyTask(work, self._source.columns, output)
        lane = self.crew.lane("keys", len(workers.hosts) + 1)
        with closing(ExternalSort(ROW, SPLIT_BYTES // 2)) as by_row:

            def hold(table: pa.Table) -> None:
                by_row.add(output.widened(table) if output else table)

            def finish(codes: range, keys: _Opened, result: Ref) -> None:
                results: list[KeyResult] = workers.fetch(result)
                stored = side_by_side(lambda pair: _stored(*pair), zip((own for own, _ in keys), results, strict=True))
                for code, done in zip(codes, stored, strict=True):
                    self._note(self._codes.keys[code], done)
                if output is not None:
                    by_row.add(
                        pa.concat_tables(
                            [output.widened(t) for done in stored for t in done.tables], promote_options="permissive"
                        )
                    )
                self._progress("Running", self._source.size * int(piles.counts[codes].sum()) // self._outcome.rows)

            for codes in piles.spans(_TASK_BYTES, _TASK_KEYS):
                self._watch()
                keys, worker = open_keys(self._codes.keys[codes.start : codes.stop]), int(self._router.deal(0, None))
                if (size := piles.nbytes(codes)) <= _TASK_BYTES:
                    parts = (task, *next(piles.blocks(codes)), [start for _, start in keys])
                    result = workers.submit(on_keys, *(workers.put(part, worker) for part in parts), worker=worker)
                else:
                    # A large key has all the workers, and stores its own models.
                    lane.drain()
                    ((own, start),) = keys
                    pile = Pile(task.columns, int(piles.counts[codes.start]), size, partial(piles.blocks, codes))
                    done = task.on_one(
                        pile, Crew(workers), own.versions if own else Versions(None), start, hold, self._watch
                    )
                    self._note(self._codes.keys[codes.start], done)
                    continue
                lane.submit(finish, codes, keys, result)
            lane.drain()
            for table in by_row if write and output else ():
                assert write is not None
                write(table.drop_columns([ROW, CODE]))
                self.crew.meter.add("rows_out", len(table))
                self.crew.meter.add(
                    "rows_alarmed", int(np.count_nonzero(table["alarm"])) if output and output.alarms else 0
                )

    def _note(self, key: str, done: KeyResult) -> None:
        for event in done.events:
            self._report(replace(event, key=key))
        self._outcome.thin_windows += done.outcome.thin_windows
        for model in done.models or filter(None, [done.outcome.model] * bool(done.outcome.versions)):
            self.crew.meter.published(model)
        self._outcome.key_models += len(done.outcome.versions)
        if done.outcome.model is None and not done.had_init:
            self._outcome.keys_without_model.append(key)


def _stored(versions: KeyVersions | None, done: KeyResult) -> KeyResult:
    if versions is None:
        return done
    versions.publish(done.models)
    tables = []
    for table in done.tables:
        at = table.schema.get_field_index("model_version")
        tables.append(table.set_column(at, "model_version", [versions.renumbered(table.column(at).to_numpy())]))
    return done._replace(tables=tables)
