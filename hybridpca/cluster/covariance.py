"""The scatter matrix as a Dask array, and the solve on that array."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from uuid import uuid4

import dask
import dask.array as da
import numpy as np

from hybridpca.core.covariance import DenseCovariance, Problem, weighted_squares
from hybridpca.core.eigensolver import Operator
from hybridpca.core.moments import Marginals, Moments, joined_marginals
from hybridpca.core.rows import Array
from hybridpca.core.tiling import Tiling

# Runs a Dask collection and returns its value.
type Compute = Callable[[Any], Any]

# If iteration does not converge, a matrix up to this width (512 MiB) is gathered for LAPACK.
_MOST_GATHERED_WIDTH = 8192


def opaque(value: object) -> Any:
    """`value` as a graph input that Dask neither hashes nor takes apart."""
    return dask.delayed(value, name=f"value-{uuid4().hex}", traverse=False)


def scatter_array(tiles: Sequence[Any], tiling: Tiling, sides: Sequence[Any]) -> Any:
    """The (features, features) Dask array of moments given tile by tile, as futures or delayed values.

    It is the covariance times the rows less one: unscaled, most chunks are views of the tiles and take no memory.
    `sides` are the marginals of the tiles on the diagonal.
    """
    sizes = [span.stop - span.start for span in tiling.spans]
    chunks: dict[tuple[int, int], Any] = {}
    for (down, across), tile in zip(tiling.positions, tiles, strict=True):
        matrix = dask.delayed(Moments.matrix)(tile, *([] if down == across else [sides[down], sides[across]]))
        chunk = da.from_delayed(matrix, (sizes[down], sizes[across]), np.float64)
        chunks[across, down] = chunk.T
        chunks[down, across] = chunk
    spans = range(len(sizes))
    return chunks[0, 0] if len(tiles) == 1 else da.block([[chunks[i, j] for j in spans] for i in spans])


def on_tiles(
    task: Callable[..., Any], tiles: Sequence[Any], tiling: Tiling, others: Sequence[Any], compute: Compute
) -> Any:
    """`task` of the covariance and the `others`, which are futures or delayed values.

    With one chunk it is one Dask task. With several, the workers multiply and the caller does the rest.
    """
    tiles = [opaque(tile) if isinstance(tile, Moments) else tile for tile in tiles]
    diagonal = [tile for tile, (down, across) in zip(tiles, tiling.positions, strict=True) if down == across]
    sides = list(map(dask.delayed(Moments.marginals), diagonal))
    scatter = scatter_array(tiles, tiling, sides)
    if len(tiles) > 1:
        marginals = dask.delayed(joined_marginals)(*sides)
        marginals, *values = compute(dask.delayed(list)([marginals, *others]))
        return task(_ChunkedCovariance(marginals, scatter, tiling, compute), *values)
    on_chunk = dask.delayed(partial(_on_chunk, task), name=f"solve-{uuid4().hex}")
    return compute(on_chunk(tiles[0], scatter.to_delayed(optimize_graph=False)[0, 0], *others))


def _on_chunk(task: Callable[..., Any], moments: Moments, chunk: Array, *others: object) -> Any:
    return task(DenseCovariance(moments.marginals(), chunk), *others)


class _ChunkedCovariance:
    """Each chunk of the lower triangle is visited where it lies, and serves for its mirror image too."""

    def __init__(self, marginals: Marginals, scatter: Any, tiling: Tiling, compute: Compute) -> None:
        self.marginals = marginals
        self._scatter = scatter
        self._tiling = tiling
        self._compute = compute
        chunks = scatter.to_delayed()
        self._chunks = [chunks[position] for position in tiling.positions]

    def weighted(self, weights: Array, most_components: int) -> Problem:
        weights = weights / np.sqrt(self.marginals.degrees)
        column, width = weights[:, None], len(weights)

        def gather() -> Array:
            return np.asarray(column * self._compute(self._scatter) * weights)

        def multiply(block: Array) -> Array:
            return np.asarray(column * self._multiply(column * block))

        squares = zip(self._tiling.tiles, self._each_chunk(weighted_squares, weights), strict=True)
        operator = Operator(width, multiply, gather if width <= _MOST_GATHERED_WIDTH else None, in_memory=False)
        return Problem(operator, sum(value * (1 if tile.symmetric else 2) for tile, value in squares))

    def _multiply(self, block: Array) -> Array:
        product = np.zeros_like(block)
        for tile, (down, across) in zip(self._tiling.tiles, self._each_chunk(_both_ways, block), strict=True):
            product[tile.down] += down
            if not tile.symmetric:
                product[tile.across] += across
        return product

    def _each_chunk(self, task: Callable[[Array, Array, Array], Any], by_feature: Array) -> list[Any]:
        """`task` of each chunk and the parts of `by_feature` down it and across it."""
        parts = [opaque(by_feature[span]) for span in self._tiling.spans]
        tasks = [
            dask.delayed(task)(chunk, parts[down], parts[across])
            for chunk, (down, across) in zip(self._chunks, self._tiling.positions, strict=True)
        ]
        return list(self._compute(dask.delayed(list)(tasks)))


def _both_ways(chunk: Array, down: Array, across: Array) -> tuple[Array, Array | None]:
    return chunk @ across, None if down is across else chunk.T @ down
