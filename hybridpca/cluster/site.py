"""Where a job's summaries live, and how they are merged and solved there."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import count as counter
from typing import TYPE_CHECKING, Any, NamedTuple

from hybridpca.cluster import memory
from hybridpca.cluster.workers import Ref, Workers, on_whole
from hybridpca.core import conditioning
from hybridpca.core.accuracy import first_budget
from hybridpca.core.calibration import Calibration
from hybridpca.core.devices import require_device, to_device
from hybridpca.core.embedding import with_map
from hybridpca.core.factor import join
from hybridpca.core.features import Features
from hybridpca.core.folding import Seed
from hybridpca.core.folds import calibration_by_folds
from hybridpca.core.meter import NO_METER, Meter
from hybridpca.core.model import Model
from hybridpca.core.moments import Moments, merge
from hybridpca.core.rows import Array
from hybridpca.core.sample import PLACES_APART, Sample
from hybridpca.core.solve import solve
from hybridpca.core.spec import PCASpec
from hybridpca.store.state import Part

if TYPE_CHECKING:
    from hybridpca.cluster.tally import Tally

# Up to this width a d x d matrix costs less than keeping rows would.
_ALWAYS_DENSE_WIDTH = 64
# Of the time, for the condition number of a wide matrix.
_SPECTRUM_SHARE = 0.005


class Placed(NamedTuple):
    """One summary and the worker that holds it: moments tile by tile or, if `thin`, a single factor."""

    worker: int
    parts: list[Ref]
    thin: bool = False


class Here(NamedTuple):
    """A sample in this process, which goes to a worker only if one needs it."""

    sample: Sample


type SamplePart = Ref | Here


class Site:
    """Where and how a job summarises. It refuses a job that its workers cannot hold."""

    SAVED = ("budget", "_seeds", "_tallies", "expects_gaps")

    def __init__(
        self,
        workers: Workers,
        groups: list[list[int]],
        width: int,
        spec: PCASpec,
        panes: int,
        rows: float = math.inf,
        meter: Meter = NO_METER,
    ) -> None:
        """`panes` make a window (0 for a batch fit), which is expected to hold at most `rows` rows."""
        self.workers = workers
        self.groups = groups
        self.spec = spec
        self.meter = meter
        self._spectrum_at = time.monotonic()
        meter.regrouped(groups)
        self.tiling = spec.tiling(width)
        # How many rows a sketch may keep; None for exact moments.
        self.budget = first_budget(spec)
        self.panes = panes
        self.spread = memory.needs(self.tiling, panes, workers.room).spread
        self.thin_rows = memory.thin_rows(width, self.spread) if width > _ALWAYS_DENSE_WIDTH else 0
        self.most_factor_rows = max(memory.most_factor_rows(width), self.thin_rows)
        # Until a job says that rows may have gaps, nothing looks for them before they are folded.
        self.expects_gaps = False
        self._seeds = self._tallies = 0
        self._turn = counter()
        self.sampling = spec.sampling(width)
        if spec.device != "cpu":
            for worker in range(len(workers.hosts)):
                workers.wait(workers.submit(require_device, spec.device, worker=worker))
        self.require_room(min(rows, (self.budget or math.inf) * max(panes, 1)))

    def require_room(self, rows: float = math.inf) -> None:
        memory.require_room(self.tiling, self.panes, self.workers.room, rows)

    def seed(self) -> Seed:
        """A new one each time. Jobs ask in an order that follows from their input alone."""
        self._seeds += 1
        return self.spec.seed, self._seeds - 1

    def first_place(self) -> int:
        """For the rows of a new tally."""
        self._tallies += 1
        return (self._tallies - 1) * PLACES_APART

    def saved_summary(self, summary: Placed) -> list[Part]:
        return [Part(partial(self.workers.fetch, part)) for part in summary.parts]

    def restored_summary(self, parts: Sequence[Part], thin: bool) -> Placed:
        """One part at a time, since together they may not fit in this process."""
        workers, worker = self.workers, 0 if self.spread else next(self._turn) % len(self.workers.hosts)
        homes = [worker] if thin else self.homes(worker)
        refs = [workers.put(part.load(), home) for part, home in zip(parts, homes, strict=True)]
        if not thin and self.spec.device != "cpu":
            refs = [workers.submit(onto_device, ref, worker=home) for ref, home in zip(refs, homes, strict=True)]
        return Placed(worker, refs, thin)

    def homes(self, worker: int) -> list[int]:
        """Where each tile of `worker`'s moments lives."""
        count = len(self.workers.hosts)
        return [index % count if self.spread else worker for index in range(len(self.tiling.tiles))]

    def merge(self, summaries: Sequence[Placed]) -> Placed:
        """Merge where the first one is."""
        first = summaries[0]
        if len(summaries) == 1:
            return first
        task, homes = (join, [first.worker]) if first.thin else (merge, self.homes(first.worker))
        by_tile = zip(homes, *(summary.parts for summary in summaries), strict=True)
        return first._replace(parts=[self.workers.submit(task, *parts, worker=home) for home, *parts in by_tile])

    def gather(self, tallies: Sequence[Tally], dense: bool = False) -> list[Placed]:
        """Summaries of one kind, ready to merge: rows if together they are few, and otherwise moments."""
        for tally in tallies:
            tally.send_folded(0)
        few = not dense and sum(tally.factor_rows for tally in tallies) < self.thin_rows
        return [tally.as_factor() if few else tally.as_moments() for tally in tallies]

    def solve(
        self,
        summary: Placed,
        features: Features,
        previous: Model | None,
        samples: Sequence[SamplePart],
        strays: Array | float = 0,
    ) -> Model:
        """The model, with limits that are not yet calibrated."""
        # Rows are dealt evenly, so solves take turns too.
        workers, worker = self.workers, next(self._turn) % len(self.workers.hosts)
        task = partial(
            solve, spec=self.spec, previous=previous, strays=strays, features=features, spectrum=self._spectrum_due()
        )
        needed = samples if self.expects_gaps and self.spec.may_weigh(self.tiling.width) else ()
        with self.meter.timing("solve"):
            model: Model = self._on_covariance(task, summary, worker, *self._placed(needed, worker))
        if self.spec.method == "tsne":
            pca, before = workers.put(model, worker), previous and workers.put(previous, worker)
            model = workers.fetch(
                workers.submit(with_map, pca, self.spec, before, *self._placed(samples, worker), worker=worker)
            )
        return model

    def folds(self, summary: Placed, model: Model, samples: Sequence[SamplePart], weight: float = 1) -> Calibration:
        """From the sampled rows of a summary, in which each row has `weight`."""
        task = partial(calibration_by_folds, spec=self.spec, weight=weight)
        refs = self.workers.put(model, summary.worker), *self._placed(samples, summary.worker)
        with self.meter.timing("calibrate"):
            calibration: Calibration = self._on_covariance(task, summary, summary.worker, *refs)
        return calibration

    def _spectrum_due(self) -> bool:
        waited, cost = time.monotonic() - self._spectrum_at, conditioning.seconds_for(self.tiling.width)
        due = bool(self.meter) and len(self.tiling.tiles) == 1 and waited * _SPECTRUM_SHARE >= cost
        self._spectrum_at += waited * due
        return due

    def _placed(self, samples: Sequence[SamplePart], worker: int) -> list[Ref]:
        return [self.workers.put(part.sample, worker) if isinstance(part, Here) else part for part in samples]

    def _on_covariance(self, task: Callable[..., Any], summary: Placed, worker: int, *refs: Ref) -> Any:
        workers, home = self.workers, summary.worker
        if summary.thin:
            return workers.fetch(workers.submit(on_whole, workers.put(task, home), *summary.parts, *refs, worker=home))
        return workers.on_covariance(task, summary.parts, self.tiling, *refs, worker=worker)


def onto_device(moments: Moments) -> Moments:
    return replace(moments, scatter=to_device(moments.layout.device, moments.scatter))
