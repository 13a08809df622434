"""Moments that build up on the workers."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from hybridpca.cluster.site import Here, Placed, SamplePart, Site
from hybridpca.cluster.workers import Ref, Workers
from hybridpca.core.factor import Factor, condense
from hybridpca.core.folding import BatchFolder, Seed, fold
from hybridpca.core.moments import Moments, merge_onto
from hybridpca.core.rows import Array, Incomplete, by_completeness
from hybridpca.core.sample import Sample, Sampling
from hybridpca.core.sketch import absorb, thin
from hybridpca.core.summarise import accumulate
from hybridpca.core.tiling import Tile
from hybridpca.store.state import Part, State, fields_of, set_fields

type Selection = slice | Array


class Tally:
    """The summary of a growing set of rows.

    Each worker keeps its own moments until they are needed together. Rows that are too few for a d x d matrix, and
    the rows of a sketch, go into one factor in the order of their blocks, whatever the number of workers.
    """

    _SAVED = ("count", "_rows", "_first_place", "_seen", "_sampling")

    def __init__(self, site: Site, expected_rows: float = 0, sample_share: float = 1) -> None:
        self._site = site
        self._expected_rows = expected_rows
        self._moments: dict[int, Placed] = {}
        self._factor: Placed | None = None
        self._rows = 0.0
        self._samples: dict[int, Ref] = {}
        self._here = BatchFolder(site.spec.precision, site.seed)
        self._sample_here: Sample = ()
        size, run_rows = site.sampling
        self._sampling = Sampling(min(size, max(int(size * sample_share), 2 * run_rows)), run_rows)
        self._first_place, self._seen = site.first_place(), 0
        self._saved: tuple[object, State] = None, {}
        self.count = 0

    @property
    def sample(self) -> list[SamplePart]:
        """The parts of a sample of the rows, if the model needs one."""
        if len(self._samples) > 1:
            # Unpooled, there would be more rows the more workers there are.
            home, parts = min(self._samples), self._samples.values()
            self._samples = {home: self._site.workers.submit(self._sampling.pool, *parts, worker=home)}
        return [*self._samples.values(), *([Here(self._sample_here)] if self._sample_here else [])]

    @property
    def factor_rows(self) -> float:
        """About how many rows the tally has as a factor; infinity once it has moments."""
        return math.inf if self._moments else min(self._rows, self._budget or math.inf)

    @property
    def _every(self) -> float:
        """How many rows a sketch folds into one."""
        return max(self.count, self._expected_rows) / self._site.budget if self._site.budget else 0

    @property
    def _budget(self) -> int | None:
        """The rows to thin a sketch to. A budget too large to hold is met by condensing as it goes."""
        budget = self._site.budget
        return budget if budget and budget <= self._site.most_factor_rows else None

    def saved(self) -> State:
        """Its parts are the same ones for as long as no rows are added."""
        self.send_folded(0)
        site, stage = self._site, (self.count, self._rows)
        if stage != self._saved[0]:
            factor, sample = self._factor, self.sample
            parts = {
                "moments": site.saved_summary(self._merged()) if self._moments else [],
                "factor": site.saved_summary(factor) if factor else [],
                "sample": Part(partial(_pooled, site.workers, self._sampling, sample)) if sample else None,
            }
            self._saved = stage, parts
        return fields_of(self, *self._SAVED) | {"parts": self._saved[1]}

    def restore(self, state: State) -> Tally:
        set_fields(self, state, *self._SAVED)
        site, parts, self._sampling = self._site, state["parts"], Sampling(*self._sampling)
        self._saved = (self.count, self._rows), parts
        if parts["moments"]:
            site.require_room()
            whole = site.restored_summary(parts["moments"], thin=False)
            self._moments = {whole.worker: whole}
        if parts["factor"]:
            self._factor = site.restored_summary(parts["factor"], thin=True)
        if parts["sample"]:
            self._samples = {0: site.workers.put(parts["sample"].load(), 0)}
        return self

    def mark_seen(self) -> int | None:
        """A model is to see all the rows. Returns the place of the first that none has seen before, if any."""
        seen, self._seen = self._seen, self.count
        return self._first_place + seen if seen < self.count else None

    def add(self, worker: int, block: Ref, selection: Selection, count: int, here: Array | None = None) -> list[Ref]:
        """Add `count` selected rows of a block that `worker` holds, and perhaps is `here` too. Returns the tasks."""
        site, submit = self._site, self._site.workers.submit
        place, self.count = self._first_place + self.count, self.count + count
        site.meter.dealt(worker, count)
        if self._budget is None and self._every <= 1 and self.count >= site.thin_rows:
            tasks = self._add_moments(worker, summarise_block, block, selection, site.spec.precision)
        else:
            tasks = self._add_rows(worker, block, selection, count, here)
        if here is not None and isinstance(selection, slice):
            self._draw_here(here[selection])
        elif self._sampling.wants(place, count, self.count):
            arguments = self._samples.get(worker), block, selection, place, self.count, *self._sampling
            self._samples[worker] = submit(sample_block, *arguments, worker=worker)
            tasks = [*tasks, self._samples[worker]]
        return tasks

    def _add_rows(self, worker: int, block: Ref, selection: Selection, count: int, here: Array | None) -> list[Ref]:
        """To the factor, but for rows with gaps, which only moments can hold."""
        site, workers, tasks = self._site, self._site.workers, []
        if site.expects_gaps:
            complete, incomplete = (
                workers.fetch(workers.submit(split_by_gaps, block, selection, worker=worker))
                if here is None
                else split_by_gaps(here, selection)
            )
            if len(incomplete):
                tasks = self._add_moments(worker, summarise_block, block, incomplete, site.spec.precision)
                selection, count = complete, len(complete)
        if not count:
            return tasks
        part = workers.submit(
            fold_block, block, selection, self._every, site.spec.precision, site.seed(), worker=worker
        )
        return [*tasks, *self._absorb(worker, part, count / max(self._every, 1))]

    def fold_here(self, rows: Array) -> bool:
        """Add rows that are in this process, if folding them here costs less than copying them for a worker would."""
        try:
            if not self._here.add(rows, self._every):
                return False
        except Incomplete:
            return False
        self.count += len(rows)
        # The fold will go to the first worker.
        self._site.meter.dealt(0, len(rows))
        self._draw_here(rows)
        return True

    def _draw_here(self, last_rows: Array) -> None:
        if drawn := self._sampling.draw(last_rows, self._first_place + self.count - len(last_rows), self.count):
            self._sample_here = self._sampling.pool(self._sample_here, drawn)

    def send_folded(self, worker: int, least_bytes: int = 0) -> list[Ref]:
        """Hand what was folded here to the workers. Returns the tasks."""
        if self._here.nbytes <= least_bytes:
            return []
        part, home = self._here.take(), self._factor.worker if self._factor else worker
        return self._absorb(home, self._site.workers.put(part, home), part.n_rows)

    def _absorb(self, worker: int, part: Ref, rows: float) -> list[Ref]:
        site = self._site
        home, earlier = (self._factor.worker, self._factor.parts[0]) if self._factor else (worker, None)
        self._factor = Placed(
            home, [site.workers.submit(absorb, earlier, part, self._budget, site.seed(), worker=home)], True
        )
        self._rows += rows
        return self._condense() if self._budget is None and self._rows > site.most_factor_rows else self._factor.parts

    def as_factor(self) -> Placed:
        assert self._factor is not None
        if self._budget and self._rows > self._budget:
            home, (factor,), _ = self._factor
            thinned = self._site.workers.submit(thin, factor, self._budget, self._site.seed(), worker=home)
            self._factor, self._rows = Placed(home, [thinned], True), self._budget
        return self._factor

    def as_moments(self) -> Placed:
        if self._factor is not None:
            self._condense()
        return self._merged()

    def _merged(self) -> Placed:
        """Merge within each group, then across groups, so that a group sends out one matrix."""
        members = ([self._moments[w] for w in group if w in self._moments] for group in self._site.groups)
        whole = self._site.merge([self._site.merge(parts) for parts in members if parts])
        self._moments = {whole.worker: whole}
        return whole

    def _condense(self) -> list[Ref]:
        home, (factor,), _ = self.as_factor()
        self._factor, self._rows = None, 0
        return self._add_moments(home, condense_onto, factor)

    def _add_moments(self, worker: int, task: Callable[..., Moments], *args: object) -> list[Ref]:
        site, worker = self._site, 0 if self._site.spread else worker
        if not self._moments:
            site.require_room()
        homes = site.homes(worker)
        earlier = self._moments[worker].parts if worker in self._moments else [None] * len(homes)
        parts = [
            site.workers.submit(task, moments, tile, *args, worker=home)
            for moments, tile, home in zip(earlier, site.tiling.tiles, homes, strict=True)
        ]
        self._moments[worker] = Placed(worker, parts)
        return parts


def _pooled(workers: Workers, sampling: Sampling, parts: Sequence[SamplePart]) -> Sample:
    return sampling.pool(*(part.sample if isinstance(part, Here) else workers.fetch(part) for part in parts))


def summarise_block(earlier: Moments | None, tile: Tile, rows: Array, selection: Selection, precision: str) -> Moments:
    return accumulate(earlier, rows[selection], tile, precision)


def split_by_gaps(rows: Array, selection: Selection) -> list[Array]:
    return [np.arange(len(rows))[selection][part] for part in by_completeness(rows[selection])]


def fold_block(rows: Array, selection: Selection, every: float, precision: str, seed: Seed) -> Factor:
    return fold(rows[selection], every, precision, seed)


def sample_block(
    earlier: Sample | None, rows: Array, selection: Selection, place: int, total: int, *how: int
) -> Sample:
    sampling = Sampling(*how)
    return sampling.pool(earlier or (), sampling.draw(rows[selection], place, total))


def condense_onto(earlier: Moments | None, tile: Tile, factor: Factor) -> Moments:
    return merge_onto(earlier, condense(factor, tile))
