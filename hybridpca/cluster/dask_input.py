"""Dask arrays and data frames as input."""

from collections.abc import Callable, Sequence
from typing import Any

import dask
import numpy as np

from hybridpca.cluster.covariance import opaque
from hybridpca.core.moments import Moments, merge
from hybridpca.core.rows import Array, as_rows, working_dtype
from hybridpca.core.summarise import summarise
from hybridpca.core.tiling import Tile, Tiling
from hybridpca.errors import InputError

_FAN_IN = 4


def whole_rows(collection: Any) -> Any:
    """A two-dimensional Dask array in which each chunk has all the columns."""
    array = collection.to_dask_array() if hasattr(collection, "to_dask_array") else collection
    if array.ndim != 2 or np.isnan(array.shape[1]):
        raise InputError(
            f"The Dask array has shape {array.shape}, but must be (rows, features) with a known number of "
            "features. Reshape it, or call compute_chunk_sizes()."
        )
    return array if array.numblocks[1] == 1 else array.rechunk({1: -1})


def summarise_collection(array: Any, tiling: Tiling, precision: str, earlier: Sequence[Any] | None) -> list[Any]:
    """Delayed moments for each tile, or None without rows. Computed together, they read each chunk once."""
    chunks = array.to_delayed().ravel()
    tiles = []
    for index, tile in enumerate(tiling.tiles):
        level = [dask.delayed(_summarise_chunk)(chunk, opaque(tile), precision) for chunk in chunks]
        if earlier is not None:
            level.append(opaque(earlier[index]) if isinstance(earlier[index], Moments) else earlier[index])
        while len(level) > 1:
            level = [dask.delayed(_merge_some)(*level[at : at + _FAN_IN]) for at in range(0, len(level), _FAN_IN)]
        tiles.append(level[0])
    return tiles


def map_rows(array: Any, function: Callable[[Any], Array], width: int) -> Any:
    """Lazily apply a function from (rows, any) to (rows, width)."""
    meta = np.empty((0, 0), working_dtype(array.dtype))
    return array.map_blocks(function, chunks=(array.chunks[0], (width,)), meta=meta)


def _summarise_chunk(chunk: Any, tile: Tile, precision: str) -> Moments | None:
    rows = as_rows(chunk)
    return summarise(rows, tile, precision) if rows.shape[0] else None


def _merge_some(*parts: Moments | None) -> Moments | None:
    present = [part for part in parts if part is not None]
    return merge(*present) if present else None
