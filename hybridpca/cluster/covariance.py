"""Covariance as a Dask array, and the solve on that array."""

from collections.abc import Sequence
from functools import partial
from typing import Any
from uuid import uuid4

import dask
import dask.array as da
import numpy as np

from hybridpca.core.eigensolver import Operator
from hybridpca.core.model import Model
from hybridpca.core.moments import Marginals, Moments
from hybridpca.core.rows import Array
from hybridpca.core.solve import Covariance, solve, weighted_squares
from hybridpca.core.spec import PCASpec
from hybridpca.core.tiling import Tiling

# If iteration does not converge, a matrix up to this width (512 MiB) is gathered for LAPACK.
_MOST_GATHERED_WIDTH = 8192


class Runner:
    """Runs Dask collections, by default on whichever scheduler is current."""

    def __init__(self, **options: Any) -> None:
        self._options = options

    def compute(self, collection: Any) -> Any:
        return dask.compute(collection, **self._options)[0]

    def persist(self, collection: Any) -> Any:
        return dask.persist(collection, **self._options)[0]


def opaque(value: object) -> Any:
    """`value` as a graph input that Dask neither hashes nor takes apart."""
    return dask.delayed(value, name=f"value-{uuid4().hex}", traverse=False)


def covariance_array(tiles: Sequence[Any], tiling: Tiling) -> Any:
    """The (features, features) Dask array of moments given tile by tile, as futures or delayed values."""
    sizes = [span.stop - span.start for span in tiling.spans]
    chunks: dict[tuple[int, int], Any] = {}
    for (down, across), tile in zip(tiling.positions, tiles, strict=True):
        chunk = da.from_delayed(dask.delayed(Moments.covariance)(tile), (sizes[down], sizes[across]), np.float64)
        chunks[across, down] = chunk.T
        chunks[down, across] = chunk
    spans = range(len(sizes))
    return chunks[0, 0] if len(tiles) == 1 else da.block([[chunks[i, j] for j in spans] for i in spans])


def solve_tiles(tiles: Sequence[Any], tiling: Tiling, spec: PCASpec, previous: Model | None, runner: Runner) -> Model:
    """With one chunk the whole solve is one task. With several, the workers multiply and the caller iterates."""
    tiles = [opaque(tile) if isinstance(tile, Moments) else tile for tile in tiles]
    matrix = covariance_array(tiles, tiling)
    diagonal = [tile for tile, (down, across) in zip(tiles, tiling.positions, strict=True) if down == across]
    marginals = dask.delayed(_joined_marginals)(*(dask.delayed(Moments.marginals)(tile) for tile in diagonal))
    if len(tiles) == 1:
        task = dask.delayed(partial(_solve_chunk, spec=spec, previous=previous), name=f"solve-{uuid4().hex}")
        model: Model = runner.compute(task(marginals, matrix.to_delayed()[0, 0]))
        return model

    matrix = runner.persist(matrix)
    gather = partial(runner.compute, matrix) if tiling.width <= _MOST_GATHERED_WIDTH else None
    operator = Operator(tiling.width, partial(_multiply, runner, matrix), gather, in_memory=False)
    covariance = Covariance(runner.compute(marginals), operator, partial(_weighted_squares, runner, matrix))
    return solve(covariance, spec, previous)


def _joined_marginals(*parts: Marginals) -> Marginals:
    mean, variance = (np.concatenate([getattr(part, name) for part in parts]) for name in ("mean", "variance"))
    return Marginals(parts[0].n_rows, mean, variance, max(part.epsilon for part in parts))


def _solve_chunk(marginals: Marginals, chunk: Array, spec: PCASpec, previous: Model | None) -> Model:
    return solve(Covariance.in_memory(marginals, chunk), spec, previous)


def _multiply(runner: Runner, matrix: Any, block: Array) -> Array:
    columns = da.from_array(block, chunks=(matrix.chunks[1], -1), name=f"block-{uuid4().hex}")
    return np.asarray(runner.compute(matrix @ columns))


def _weighted_squares(runner: Runner, matrix: Any, weights: Array) -> float:
    spread = da.from_array(weights, chunks=matrix.chunks[:1], name=f"weights-{uuid4().hex}")
    by_chunk = da.blockwise(
        _chunk_squares,
        "ij",
        matrix,
        "ij",
        spread,
        "i",
        spread,
        "j",
        dtype=float,
        adjust_chunks={"i": 1, "j": 1},
    )
    return float(runner.compute(by_chunk.sum()))


def _chunk_squares(chunk: Array, down: Array, across: Array) -> Array:
    return np.array([[weighted_squares(chunk, down, across)]])
