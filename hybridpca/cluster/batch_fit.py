"""A fit over arrays that are handed in one by one, in memory or as Dask collections."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from hybridpca.cluster import memory
from hybridpca.cluster.workers import LocalWorkers, on_whole
from hybridpca.core import blas_threads
from hybridpca.core.calibration import Calibration, Scored
from hybridpca.core.devices import require_device
from hybridpca.core.embedding import with_map
from hybridpca.core.factor import Factor, centre, condense, join
from hybridpca.core.features import Features
from hybridpca.core.folding import Seed, fold
from hybridpca.core.folds import calibration_by_folds
from hybridpca.core.hashing import hashing_model
from hybridpca.core.model import Model
from hybridpca.core.moments import Moments, merge
from hybridpca.core.rows import Array, Incomplete, block_rows, by_completeness, dense, has_gaps, slabs, working_dtype
from hybridpca.core.sample import Sample
from hybridpca.core.sketch import absorb, thin
from hybridpca.core.solve import solve
from hybridpca.core.sparse import stays_sparse
from hybridpca.core.sparse_covariance import SparseCovariance
from hybridpca.core.spec import PCASpec
from hybridpca.core.summarise import part_of, slab_rows, summarise
from hybridpca.errors import InputError

# Below this many multiplications, starting threads costs more than it saves.
_THREADED_WORK = 1e8


class BatchFit:
    """Small batches are gathered before they are summarised, and the solve waits until a model is asked for."""

    def __init__(self, spec: PCASpec, width: int, features: Features, budget: int | None) -> None:
        spec.most_components(width)
        self.spec = spec
        # How many rows a sketch may keep. None for exact moments, which also replace a sketch too large to hold.
        self.budget = budget if budget and budget <= 4 * memory.most_factor_rows(width) else None
        self.count = 0
        self.features = features
        # What weights have added to the count.
        self._extra, self._weighted = 0.0, False
        self._solved_at = 0
        self._tiling = spec.tiling(width)
        # Moments, or for a Dask fit in several chunks, delayed moments that stay on the cluster.
        self._tiles: list[Any] | None = None
        self._factor: Factor | None = None
        self._waiting: list[Array] = []
        self._waiting_rows = 0
        # Sparse rows that are too wide for one tile, for as long as there are no others.
        self._sparse: list[Any] = []
        self._sampling = spec.sampling(width)
        self._sample: Sample = ()
        self._calibrated = True
        self._calibration = Calibration(spec.false_alarm_rate)
        self._earlier_scores: tuple[Scored, ...] = ()
        self.learns = spec.method != "hashing"
        self._model: Model | None = None if self.learns else hashing_model(spec, width, features)

    def __getstate__(self) -> dict[str, Any]:
        # A stored estimator must not give away input rows, so the scores that they gave stand in for the sample.
        without_rows: dict[str, Any] = {}
        if self._sample and self.spec.method == "pca":
            self.calibrated_model()
            without_rows = {"_sample": (), "_earlier_scores": self._calibration.parts}
        return {
            **self.__dict__,
            **without_rows,
            "_tiles": [tile.compute() for tile in self._tiles or ()] if self._on_dask else self._tiles,
        }

    @property
    def weight(self) -> float:
        """Of all the rows."""
        return self.count + self._extra if self._extra else self.count

    def add_rows(self, rows: Any, weights: Array | None = None) -> None:
        """A NumPy array or CSR matrix. If it is refused, the fit is as before."""
        require_device(self.spec.device)
        count, self._weighted = rows.shape[0], self._weighted or weights is not None
        if weights is None and self._stays_sparse(rows):
            self._sparse.append(rows.copy())
            self._keep(self._sampling.draw(rows, self.count, self.count + count))
            self.count += count
            return
        self._summarise_sparse()
        if weights is not None:
            self._add_weighted(rows[weights > 0] if weights.min(initial=1) == 0 else rows, weights[weights > 0])
        elif isinstance(rows, np.ndarray) and count < slab_rows(self._tiling.width) // 2:
            has_gaps(rows)
            self._require_room(self.count + count)
            self.count += count
            if count:
                self._waiting.append(np.array(rows, working_dtype(rows.dtype)))
                self._waiting_rows += count
            if self._waiting_rows >= slab_rows(self._tiling.width):
                self._summarise_waiting()
        elif count:
            self._require_room(self.count + count)
            self._summarise(rows, self.count + count)
            self.count += count

    def add_collection(self, array: Any, weights: Array | None = None) -> None:
        """A Dask array of whole rows, read once, or twice if gaps turn up in rows that were to be folded."""
        from hybridpca.cluster import dask_input

        self._summarise_waiting()
        self._summarise_sparse()
        if weights is not None:
            self._weighted = True
            if weights.any():
                self._reduce(array, weights)
                self._count(weights[weights > 0])
            return
        total = self.count + array.shape[0]
        if self._as_factor(total, np.nan_to_num(array.shape[0])):
            with suppress(Incomplete):
                part, sample = dask_input.fold_collection(array, self.budget, self.count, self.spec, self._seed())
                if part is not None:
                    self._absorb(part)
                    self._keep(sample)
                    self.count += int(part.count)
                return
        self.count += self._reduce(array)

    def model(self) -> Model:
        """Its limits are not calibrated, which a user who only reduces rows need not wait for."""
        if self._model is None or self._solved_at != self.count:
            self._summarise_waiting()
            self.require_weight()
            task = partial(solve, spec=self.spec, previous=self._model, features=self.features)
            model, self._solved_at = self._on_covariance(task, self._sample), self.count
            self._model = with_map(model, self.spec, self._model, self._sample) if self.spec.method == "tsne" else model
            self._calibrated = self.spec.limits != "calibrated"
        return self._model

    def variances(self) -> Array:
        """Of the features."""
        self._summarise_waiting()
        return np.asarray(self._on_covariance(attrgetter("marginals.variance")))

    def require_weight(self) -> None:
        if self._weighted and self.weight < 2:
            raise InputError(
                f"The weights add up to {self.weight:g}, but each counts rows, and a model takes 2. They must not "
                "all be zero; multiply them, so that their mean is 1."
            )

    def calibrated_model(self) -> Model:
        model = self.model()
        if not self._calibrated:
            by_folds = partial(calibration_by_folds, spec=self.spec, weight=self.weight / self.count)
            folds = self._on_covariance(by_folds, model, self._sample)
            self._calibration = replace(folds, parts=self._earlier_scores).like(model).plus(*folds.parts)
            model = self._model = self._calibration.applied_to(model)
            self._calibrated = True
        return model

    @property
    def _on_dask(self) -> bool:
        return self._tiles is not None and not isinstance(self._tiles[0], Moments)

    def _seed(self) -> Seed:
        return self.spec.seed, self.count, self._waiting_rows

    def _as_factor(self, total: float, new: float) -> bool:
        """Whether `new` rows, which make `total` (NaN if unknown), are kept as rows."""
        width = self._tiling.width
        if self.budget is None:
            return total < width
        # Rows within the budget are kept too, if they are few, in case more follow and they can be folded.
        return not total <= self.budget or new <= memory.most_factor_rows(width)

    def _require_room(self, rows: float) -> None:
        memory.require_room(self._tiling, 0, memory.machine_room(), min(rows, self.budget or math.inf))

    def _on_covariance(self, task: Callable[..., Any], *others: object) -> Any:
        if self._sparse:
            from scipy.sparse import vstack

            self._sparse = [vstack(self._sparse, "csr")] if len(self._sparse) > 1 else self._sparse
            return task(SparseCovariance(self._sparse[0]), *others)
        if self._factor is not None:
            self._factor = thin(self._factor, self.budget, (*self._seed(), 1))
            if self._tiles is None and min(self.count, self._factor.n_rows) < self._tiling.width:
                return on_whole(task, self._factor, *others)
            self._condense()
        if self._tiles is None:
            raise InputError("No rows have been seen, so there is no model. Fit some first.")
        if not self._on_dask:
            return LocalWorkers().on_covariance(task, self._tiles, self._tiling, *others, worker=0)
        from hybridpca.cluster.covariance import on_tiles

        return on_tiles(
            lambda covariance: task(covariance, *others), self._tiles, self._tiling, [], lambda lazy: lazy.compute()
        )

    def _stays_sparse(self, rows: Any) -> bool:
        alone = bool(self._sparse) or not self.count
        wide = len(self._tiling.tiles) > 1 and self.spec.n_components is not None
        return wide and alone and rows.shape[0] > 0 and stays_sparse(rows)

    def _summarise_sparse(self) -> None:
        if self._sparse:
            self._require_room(math.inf)
        while self._sparse:
            self._sum(self._sparse.pop())

    def _add_weighted(self, rows: Any, weights: Array) -> None:
        """Always exactly."""
        if not (count := len(weights)):
            return
        factor = None
        if self.budget is None and self.count + count < self._tiling.width:
            with suppress(Incomplete):
                factor = centre(rows, self.spec.precision, 0, weights)
        if factor is None:
            memory.require_room(self._tiling, 0, memory.machine_room())
            self._sum(rows, weights)
        else:
            self._absorb(factor)
        self._keep(self._sampling.draw(rows, self.count, self.count + count))
        self._count(weights)

    def _count(self, weights: Array) -> None:
        self.count, self._extra = self.count + len(weights), self._extra + float(weights.sum()) - len(weights)

    def _summarise_waiting(self) -> None:
        if self._waiting:
            self._summarise(np.concatenate(self._waiting) if len(self._waiting) > 1 else self._waiting[0], self.count)
            self._waiting, self._waiting_rows = [], 0

    def _summarise(self, rows: Any, total: int) -> None:
        count = rows.shape[0]
        if self._as_factor(total, count):
            self._fold(rows, total / self.budget if self.budget else 0)
        elif self._on_dask:
            import dask.array as da

            self._reduce(da.from_array(rows, chunks=("auto", -1), name=False, asarray=False))
            return
        else:
            self._sum(rows)
        self._keep(self._sampling.draw(rows, total - count, total))

    def _fold(self, rows: Any, every: float) -> None:
        seed = self._seed()

        def folded(span: slice) -> tuple[Factor | None, Array]:
            """The complete rows, and the numbers of the others, which only moments can hold."""
            how = every, self.spec.precision, (*seed, span.start), span.start
            try:
                return fold(rows[span], *how), np.arange(0)
            except Incomplete:
                complete, incomplete = by_completeness(block := dense(rows[span]))
                has_gaps(block, span.start)
                return fold(block[complete], *how) if len(complete) else None, span.start + incomplete

        # Blocks of a fixed size, so that the sketch does not depend on the number of threads.
        size = block_rows(rows.shape[1], working_dtype(rows.dtype))
        parts, left = zip(
            *blas_threads.in_threads([partial(folded, s) for s in slabs(rows.shape[0], size)]), strict=True
        )
        incomplete = np.concatenate(left)
        for span in slabs(len(incomplete), size):
            memory.require_room(self._tiling, 0, memory.machine_room())
            self._sum(rows[incomplete[span]])
        if any(parts):
            self._absorb(join(*filter(None, parts)))

    def _sum(self, rows: Any, weights: Array | None = None) -> None:
        count, width = rows.shape
        divided = self.spec.device == "cpu" and count * width**2 > _THREADED_WORK
        threads = max(1, min(blas_threads.current(), count // 256)) if divided else 1
        shares = list(slabs(count, -(-count // threads)))
        self._add_moments(
            lambda tile: merge(
                *blas_threads.in_threads(
                    [
                        partial(summarise, rows[s], tile, self.spec.precision, s.start, part_of(weights, s))
                        for s in shares
                    ]
                )
            )
        )

    def _keep(self, sample: Sample) -> None:
        self._sample = self._sampling.pool(self._sample, sample)

    def _absorb(self, part: Factor) -> None:
        self._factor = absorb(self._factor, part, self.budget, (*self._seed(), 0))
        width = self._tiling.width
        if self._factor.count >= width and self._factor.n_rows > max(memory.most_factor_rows(width), width):
            self._condense()

    def _condense(self) -> None:
        assert self._factor is not None
        self._add_moments(partial(condense, self._factor))
        self._factor = None

    def _add_moments(self, of_tile: Callable[[Any], Moments]) -> None:
        combine: Callable[..., Any] = merge
        if self._on_dask:
            from hybridpca.cluster.dask_input import merge_lazily as combine
        new = map(of_tile, self._tiling.tiles)
        self._tiles = list(new) if self._tiles is None else list(map(combine, self._tiles, new, strict=True))

    def _reduce(self, array: Any, weights: Array | None = None) -> int:
        """Add a Dask array to the moments, and return its number of rows."""
        from hybridpca.cluster import dask_input

        client = dask_input.current_client(array)
        room = (client and dask_input.cluster_room(client)) or memory.machine_room()
        memory.require_room(self._tiling, 0, room)
        homes = sorted(client.nthreads()) if memory.needs(self._tiling, 0, room).spread else []
        before = self.weight - self._waiting_rows - (self._factor.count if self._factor else 0)
        tiles, count, sample = dask_input.summarise_collection(
            array, self._tiling, self.spec, self.count, self._tiles, homes, weights
        )
        self._keep(sample)
        self._tiles = tiles if count else None
        return round(count - before)
