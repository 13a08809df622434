"""The jobs over files that have no windows: fit one model, hash, and score with a stored model."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

import numpy as np
import pyarrow as pa

from hybridpca.cluster.routing import make_router
from hybridpca.cluster.site import Site
from hybridpca.cluster.tally import Tally
from hybridpca.core.accuracy import next_budget
from hybridpca.core.model import Model
from hybridpca.core.rows import Array
from hybridpca.core.spec import PCASpec
from hybridpca.errors import InputError, TooFewRowsError
from hybridpca.sinks.outlets import Sink
from hybridpca.sources.columns import Columns
from hybridpca.sources.key_piles import ROW
from hybridpca.sources.reading import Loaded, read_ahead, ticks_of, with_lags
from hybridpca.sources.splits import Flaws, Split
from hybridpca.store.snapshots import Store
from hybridpca.stream.incidents import Alarms, Event
from hybridpca.stream.lanes import Crew, InFlight, done
from hybridpca.stream.output_rows import OutputRows
from hybridpca.stream.plan import HashingPlan
from hybridpca.stream.scorer import Scorer, Stretch, VersionedScores, Work
from hybridpca.stream.versions import Versions

# In the others, the input is only looked through, or read once more.
_TAKING_STAGES = ("Fitting", "Running", "Scoring", "Sorting by key")


class Progress(Protocol):
    def __call__(self, stage: str, file_bytes: int) -> None: ...


class RowSource(Protocol):
    @property
    def columns(self) -> Columns: ...

    @property
    def width(self) -> int: ...

    @property
    def least_rows(self) -> int: ...

    @property
    def size(self) -> int: ...

    def splits(self, only_times: bool = False) -> Iterator[Split]: ...


@dataclass
class Outcome:
    """Filled in as a job goes, so that it is also true of one that was stopped."""

    rows: int = 0
    # Those of them that a checkpoint had when the command started.
    rows_before: int = 0
    thin_windows: int = 0
    flaws: Flaws = field(default_factory=Flaws)
    versions: set[int] = field(default_factory=set)
    model: Model | None = None
    # With a model for each key.
    keys: int = 0
    key_models: int = 0
    keys_without_model: list[str] = field(default_factory=list)


class FileJob:
    def __init__(
        self, source: RowSource, crew: Crew, progress: Progress, outcome: Outcome, report: Callable[[Event], None]
    ) -> None:
        self._source = source
        self._report = report
        self.crew = crew
        self._progress = progress
        self._outcome = outcome
        self._has_output = False
        self._router = make_router("rescale", 1, crew.workers.hosts)
        self._scorer = Scorer(crew, depth=len(crew.workers.hosts))

    def fit(self, spec: PCASpec, publish: Callable[[Model], Model]) -> None:
        source = self._source
        site = Site(
            self.crew.workers,
            self._router.groups,
            spec.lagged_width(source.width),
            spec,
            0,
            source.least_rows,
            self.crew.meter,
        )
        model = self._fit_once(site, "Fitting")
        while site.budget and model.accuracy < spec.accuracy:
            site.budget = next_budget(spec, site.budget, model.accuracy)
            model = self._fit_once(site, f"Refining to {site.budget:,} rows")
        self._record(publish(model))

    def hash(self, plan: HashingPlan, store: Store, sink: Sink | None) -> None:
        """Store the model, which needs only the columns, and write the rows through it."""
        output = self._output(plan.output_width(self._source.width), alarms=False)
        model = Versions(plan.init, store).number(plan.model(self._source.width, self._source.columns.features))
        self._record(model)
        if sink is not None:
            self._apply(model, output, sink, Alarms(1, self._report))

    def _fit_once(self, site: Site, stage: str) -> Model:
        tally, in_flight = Tally(site, self._source.least_rows), InFlight(site.workers, 1)
        for block in self._blocks(self._source.splits(), stage, site.spec.lags):
            site.expects_gaps |= block.flaws.missing > 0
            if count := block.n_rows - block.unready:
                in_flight.add(tally.add(block.worker, block.rows, slice(block.unready, None), count))
        self._outcome.rows = tally.count + min(tally.count, site.spec.lags)
        if tally.count < (fewest := max(2, site.spec.fixed_count or 0)):
            raise TooFewRowsError(
                f"The input has {tally.count} rows, but this model takes at least {fewest}. "
                "Give more rows, or ask for fewer components."
            )
        (summary,), samples = site.gather([tally]), tally.sample
        model = site.solve(summary, self._source.columns.features, None, samples)
        if tally.count - model.empty_rows < fewest:
            raise TooFewRowsError(f"{model.empty_rows:,} of the {tally.count:,} rows have no value. Check --missing.")
        return site.folds(summary, model, samples).applied_to(model) if model.limit_rule == "calibrated" else model

    def score(self, model: Model, sink: Sink, smooth: int) -> None:
        self._outcome.model = model
        self._apply(model, self._output(model.n_outputs, alarms=True), sink, Alarms(smooth, self._report))

    def _output(self, width: int, alarms: bool) -> OutputRows:
        output, self._has_output = OutputRows(width, alarms), True
        output.check_labels(self._source.columns.selection.labels)
        return output

    def _apply(self, model: Model, output: OutputRows, sink: Sink, alarms: Alarms) -> None:
        for block in self._blocks(self._source.splits(), "Scoring", model.lags):
            follow = partial(alarms.follow, stamps=self._stamps(block, self._outcome.rows))
            self._score(output, sink.write, block, [Stretch(slice(None), done(model), block.unready)], follow)
            self._outcome.rows += block.n_rows
        self._scorer.drain()
        alarms.close()
        if not self._outcome.rows:
            raise InputError("The input has no rows to score. Give a file with rows below its header.")

    def _stamps(self, block: Loaded, rows_before: int) -> Array:
        if self._source.columns.selection.time is not None:
            return ticks_of(block.labels).view("datetime64[us]")
        if ROW in block.labels.column_names:
            return np.asarray(block.labels[ROW])
        return np.arange(rows_before, rows_before + block.n_rows)

    def _blocks(self, splits: Iterable[Split], stage: str | None, lags: int = 0) -> Iterator[Loaded]:
        blocks = self._read(splits, stage)
        return with_lags(blocks, self.crew.workers, lags) if lags else blocks

    def _read(self, splits: Iterable[Split], stage: str | None) -> Iterator[Loaded]:
        flaws, meter = Flaws(), self.crew.meter
        for block in read_ahead(splits, self.crew.workers, self._router):
            self.crew.raise_failure()
            # The input may be read more than once, and not always whole.
            flaws = flaws.plus(block.flaws)
            self._outcome.flaws = max(self._outcome.flaws, flaws)
            began, taken = time.monotonic(), stage in _TAKING_STAGES and block.n_rows
            meter.add("rows_in", block.n_rows * bool(taken))
            if block.n_rows:
                yield block
            meter.add("backpressure_seconds", time.monotonic() - began)
            if taken and not self._has_output:
                meter.passed(block.arrived)
            if stage is not None:
                self._progress(stage, block.file_bytes)

    def _score(
        self,
        output: OutputRows,
        write: Callable[[pa.Table], None],
        block: Loaded,
        stretches: list[Stretch],
        follow: Callable[[VersionedScores], VersionedScores] | None = None,
    ) -> None:
        labels, arrived, meter = block.labels, block.arrived, self.crew.meter

        def deliver(parts: list[VersionedScores]) -> None:
            scores = follow(parts[0]) if follow else parts[0]
            with meter.timing("output"):
                write(output.table(labels, scores))
            meter.scored(scores)
            meter.passed(arrived)

        self._scorer.submit([Work(block.worker, block.rows, stretches)], deliver)

    def _record(self, model: Model) -> Model:
        self._outcome.model = model
        self._outcome.versions.add(model.version)
        self.crew.meter.published(model)
        return model
