"""Dask arrays and data frames as input."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import getitem
from typing import Any

import dask
import dask.base
import dask.threaded
import numpy as np
from dask.system import CPU_COUNT
from dask.utils import funcname

from hybridpca.cluster.covariance import opaque
from hybridpca.cluster.memory import Room
from hybridpca.core import blas_threads
from hybridpca.core.factor import Factor, join
from hybridpca.core.features import Features
from hybridpca.core.folding import Seed, fold
from hybridpca.core.moments import Moments, merge, merge_onto
from hybridpca.core.rows import Array, as_rows, working_dtype
from hybridpca.core.sample import PLACES_APART, Sample, Sampling
from hybridpca.core.spec import PCASpec
from hybridpca.core.summarise import summarise
from hybridpca.core.tiling import Tile, Tiling
from hybridpca.errors import InputError

_FAN_IN = 4
# With this many tiles there is enough to do at once without a tree, whose partial sums would fill the memory.
_TILES_FOR_CHAINS = 6


def whole_rows(collection: Any) -> Any:
    """A two-dimensional Dask array in which each chunk has all the columns."""
    array = collection.to_dask_array() if hasattr(collection, "to_dask_array") else collection
    if array.ndim != 2 or np.isnan(array.shape[1]):
        raise InputError(
            f"The Dask array has shape {array.shape}, but must be (rows, features) with a known number of "
            "features. Reshape it, or call compute_chunk_sizes()."
        )
    return array if array.numblocks[1] == 1 else array.rechunk({1: -1})


def encoded_rows(frame: Any, features: Features) -> Any:
    """A Dask data frame with categories, as a Dask array of features."""
    import dask.array as da

    width, encode = len(features.names or ()), dask.delayed(partial(Features.rows, features), name="encode")
    parts = (da.from_delayed(encode(part, width), (np.nan, width), np.float64) for part in frame.to_delayed())
    return da.concatenate(list(parts))


def map_rows(array: Any, function: Callable[[Any], Array], width: int) -> Any:
    """Lazily apply a function from (rows, any) to (rows, width)."""
    meta = np.empty((0, 0), working_dtype(array.dtype))
    return array.map_blocks(function, chunks=(array.chunks[0], (width,)), meta=meta)


def current_client(array: Any) -> Any:
    """The distributed client that would compute `array`, if any."""
    return getattr(dask.base.get_scheduler(collections=[array]), "__self__", None)


def cluster_room(client: Any) -> Room | None:
    limits = [worker["memory_limit"] for worker in client.scheduler_info(n_workers=-1)["workers"].values()]
    return Room(len(limits), min(limits)) if limits and all(limits) else None


def fold_collection(
    array: Any, budget: int | None, earlier_rows: int, spec: PCASpec, seed: Seed
) -> tuple[Factor | None, Sample]:
    """The factor of a Dask array, folded to about `budget` rows, or None without rows; and a sample."""
    chunks, precision = array.to_delayed().ravel(), spec.precision
    task = partial(_fold_chunk, rows=array.shape[0], chunks=len(chunks), earlier=earlier_rows, budget=budget)
    level = [dask.delayed(task)(chunk, precision, (*seed, index)) for index, chunk in enumerate(chunks)]
    with _cores_shared_by_tasks(array):
        factor, sample = dask.compute(_tree(join, level), _sample(array, chunks, spec, earlier_rows))
    return factor, sample


def summarise_collection(
    array: Any,
    tiling: Tiling,
    spec: PCASpec,
    earlier_rows: int,
    earlier: Sequence[Any] | None,
    homes: Sequence[str],
    weights: Array | None,
) -> tuple[list[Any], float, Sample]:
    """Moments for each tile, their count, and a sample, reading each chunk once.

    Several tiles stay where they are made. With `homes`, they are dealt to those workers.
    """
    chunks, precision = array.to_delayed().ravel(), spec.precision
    parts = [None] * len(chunks)
    if weights is not None:
        cut = np.split(weights, np.cumsum(array.chunks[0])[:-1])
        chunks = [dask.delayed(getitem)(chunk, opaque(part > 0)) for chunk, part in zip(chunks, cut, strict=True)]
        parts = [opaque(part[part > 0]) for part in cut]
    sample = _sample(array, chunks, spec, earlier_rows)
    tiles: list[Any] = []
    for index, tile in enumerate(tiling.tiles):
        total = None if earlier is None else earlier[index]
        total = opaque(total) if isinstance(total, Moments) else total
        add = dask.delayed(partial(_add_chunk, tile=tile, precision=precision), name="summarise")
        if homes or len(tiling.tiles) >= _TILES_FOR_CHAINS:
            with dask.annotate(**{"workers": [homes[index % len(homes)]]} if homes else {}):
                for chunk, part in zip(chunks, parts, strict=True):
                    total = add(total, chunk, part)
        else:
            total = _tree(merge, [*(add(None, *pair) for pair in zip(chunks, parts, strict=True)), total])
        tiles.append(total)
    with _cores_shared_by_tasks(array):
        if len(tiles) == 1:
            moments, sample = dask.compute(tiles[0], sample)
            return [moments], _count(moments), sample
        sample, *tiles = dask.persist(sample, *tiles, optimize_graph=False)
        sample, *counts = dask.compute(sample, *map(dask.delayed(_count), tiles))
        return tiles, max(counts), sample


def merge_lazily(earlier: Any, moments: Moments) -> Any:
    return dask.delayed(merge)(earlier, opaque(moments)).persist()


def _sample(array: Any, chunks: Sequence[Any], spec: PCASpec, earlier_rows: int) -> Any:
    sampling, task = spec.sampling(array.shape[1]), dask.delayed(_sample_chunk)
    if not sampling.size:
        return ()
    places = earlier_rows + np.cumsum([0, *np.nan_to_num(array.chunks[0][:-1], nan=PLACES_APART)], dtype=int)
    total = earlier_rows + array.shape[0]
    level = [task(chunk, int(place), total, *sampling) for chunk, place in zip(chunks, places, strict=True)]
    return _tree(partial(Sampling.pool, sampling), level)


def _sample_chunk(chunk: Any, place: int, total: float, *how: int) -> Sample:
    rows = as_rows(chunk)
    return Sampling(*how).draw(rows, place, np.fmax(total, rows.shape[0]))


def _tree(combine: Callable[..., Any], level: list[Any]) -> Any:
    task = dask.delayed(partial(_combine_present, combine), name=funcname(combine))
    while len(level) > 1:
        level = [task(*level[at : at + _FAN_IN]) for at in range(0, len(level), _FAN_IN)]
    return level[0]


def _combine_present(combine: Callable[..., Any], *parts: Any) -> Any:
    present = [part for part in parts if part is not None]
    return combine(*present) if present else None


def _add_chunk(
    earlier: Moments | None, chunk: Any, weights: Array | None, tile: Tile, precision: str
) -> Moments | None:
    rows = as_rows(chunk)
    return merge_onto(earlier, summarise(rows, tile, precision, 0, weights)) if rows.shape[0] else earlier


def _fold_chunk(
    chunk: Any, precision: str, seed: Seed, rows: float, chunks: int, earlier: int, budget: int | None
) -> Factor | None:
    values = as_rows(chunk)
    # Where the length is unknown, each chunk gets an even part of the budget.
    total = earlier + (values.shape[0] * chunks if np.isnan(rows) else rows)
    return fold(values, total / budget if budget else 0, precision, seed) if values.shape[0] else None


def _count(moments: Moments | None) -> float:
    return 0 if moments is None else moments.count


@contextmanager
def _cores_shared_by_tasks(array: Any) -> Iterator[None]:
    """On Dask's threaded scheduler, unless the user has sized it."""
    with ExitStack() as stack:
        on_threads = dask.base.get_scheduler(collections=[array]) is dask.threaded.get
        if on_threads and not (dask.config.get("pool", None) or dask.config.get("num_workers", None)):
            threads = stack.enter_context(blas_threads.shared_among(min(array.npartitions, CPU_COUNT)))
            stack.enter_context(dask.config.set(pool=threads))
        yield
