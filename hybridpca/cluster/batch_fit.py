"""A fit over arrays that are handed in one by one, in memory or as Dask collections."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from hybridpca.cluster import blas_threads
from hybridpca.cluster.workers import LocalWorkers
from hybridpca.core.model import Model
from hybridpca.core.moments import Moments, merge
from hybridpca.core.rows import Array, Names, require_finite, slabs, working_dtype
from hybridpca.core.spec import PCASpec
from hybridpca.core.summarise import slab_rows, summarise
from hybridpca.core.tiling import Tiling
from hybridpca.errors import InputError

# Below this many multiplications, starting threads costs more than it saves.
_THREADED_WORK = 1e8


class BatchFit:
    """Small batches are gathered before they are summarised, and the solve waits until a model is asked for."""

    def __init__(self, spec: PCASpec, width: int, names: Names | None) -> None:
        spec.most_components(width)
        self.spec = spec
        self.count = 0
        self._names = names
        self._tiling = Tiling(width, spec.chunk_size)
        # Moments, or for a Dask fit in several chunks, delayed moments that stay on the cluster.
        self._tiles: list[Any] | None = None
        self._waiting: list[Array] = []
        self._waiting_rows = 0
        self._model: Model | None = None

    def __getstate__(self) -> dict[str, Any]:
        tiles = self._tiles
        if self._on_dask:
            import dask

            tiles = dask.compute(tiles)[0]
        return {**self.__dict__, "_tiles": tiles}

    def add_rows(self, rows: Any) -> None:
        """A NumPy array or CSR matrix. If it is refused, the fit is as before."""
        count = rows.shape[0]
        if isinstance(rows, np.ndarray) and count < slab_rows(self._tiling.width) // 2:
            require_finite(rows)
            if count:
                self._waiting.append(np.array(rows, working_dtype(rows.dtype)))
                self._waiting_rows += count
            if self._waiting_rows >= slab_rows(self._tiling.width):
                self._summarise_waiting()
        elif count:
            self._summarise(rows)
        self.count += count

    def add_collection(self, array: Any) -> None:
        """A Dask array of whole rows, read once."""
        self._summarise_waiting()
        self.count = self._reduce(array)

    def model(self) -> Model:
        if self._model is None or self._model.n_samples != self.count:
            self._summarise_waiting()
            if self._tiles is None:
                raise InputError("No rows have been seen, so there is no model. Fit some first.")
            if self._on_dask:
                from hybridpca.cluster.covariance import Runner, solve_tiles

                model = solve_tiles(self._tiles, self._tiling, self.spec, self._model, Runner())
            else:
                model = LocalWorkers().solve(self._tiles, self._tiling, self.spec, self._model)
            self._model = replace(model, feature_names=self._names)
        return self._model

    @property
    def _on_dask(self) -> bool:
        return self._tiles is not None and not isinstance(self._tiles[0], Moments)

    def _summarise_waiting(self) -> None:
        if self._waiting:
            self._summarise(np.concatenate(self._waiting) if len(self._waiting) > 1 else self._waiting[0])
            self._waiting, self._waiting_rows = [], 0

    def _summarise(self, rows: Any) -> None:
        if self._on_dask:
            import dask.array as da

            self._reduce(da.from_array(rows, chunks=("auto", -1), name=False, asarray=False))
            return
        count, width = rows.shape
        threads = min(blas_threads.current(), count // 256) if count * width**2 > _THREADED_WORK else 1
        tiles = []
        for index, tile in enumerate(self._tiling.tiles):
            earlier = [] if self._tiles is None else [self._tiles[index]]
            task = partial(summarise, tile=tile, precision=self.spec.precision)
            tiles.append(merge(*earlier, *(_in_threads(task, rows, threads) if threads > 1 else [task(rows)])))
        self._tiles = tiles

    def _reduce(self, array: Any) -> int:
        """Add a Dask array, and return the number of rows in all."""
        import dask

        from hybridpca.cluster.dask_input import summarise_collection

        tiles = summarise_collection(array, self._tiling, self.spec.precision, self._tiles)
        with _cores_shared_by_tasks(array):
            if len(tiles) == 1:
                tiles = list(dask.compute(*tiles))
                count = _count(tiles[0])
            else:
                tiles = list(dask.persist(*tiles))
                count = max(dask.compute(*map(dask.delayed(_count), tiles)))
        self._tiles = tiles if count else None
        return count


def _count(moments: Moments | None) -> int:
    return 0 if moments is None else moments.count


def _in_threads(task: Any, rows: Any, threads: int) -> list[Moments]:
    """Threads that each run a whole summary beat one threaded BLAS: centring is then parallel too."""
    shares = list(slabs(rows.shape[0], -(-rows.shape[0] // threads)))
    with blas_threads.shared_among(threads) as pool:
        return list(pool.map(lambda share: task(rows[share], first_row=share.start), shares))


@contextmanager
def _cores_shared_by_tasks(array: Any) -> Iterator[None]:
    """On Dask's threaded scheduler, unless the user has sized it."""
    import dask.base
    import dask.threaded

    with ExitStack() as stack:
        on_threads = dask.base.get_scheduler(collections=[array]) is dask.threaded.get
        if on_threads and not (dask.config.get("pool", None) or dask.config.get("num_workers", None)):
            size = min(array.npartitions, dask.system.CPU_COUNT)
            stack.enter_context(dask.config.set(pool=stack.enter_context(blas_threads.shared_among(size))))
        yield
