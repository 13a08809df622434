"""How a symmetric d x d matrix is cut into tiles, of which only the lower triangle is kept."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hybridpca.core.rows import Array, dense, slabs

# 4,096 x 4,096 float64 values are 128 MiB, the chunk size that Dask recommends.
DEFAULT_CHUNK_SIZE = 4096


class Tile(NamedTuple):
    """The features along a tile's two sides, and the device that it is made on."""

    down: slice
    across: slice
    device: str = "cpu"

    @property
    def symmetric(self) -> bool:
        return self.down == self.across

    @property
    def shape(self) -> tuple[int, int]:
        return self.down.stop - self.down.start, self.across.stop - self.across.start

    def columns_of(self, rows: Any) -> Array:
        """The features that the tile is made from: those down it, and then any others across it."""
        down = dense(rows[..., self.down])
        return down if self.symmetric else np.concatenate([down, dense(rows[..., self.across])], axis=-1)

    def rebased(self) -> Tile:
        """The same tile, of rows that have only its columns."""
        height, width = self.shape
        return Tile(slice(0, height), slice(0, width) if self.symmetric else slice(height, height + width), self.device)


@dataclass(frozen=True)
class Tiling:
    width: int
    chunk_size: int | None = None
    device: str = "cpu"

    @cached_property
    def spans(self) -> list[slice]:
        return list(slabs(self.width, self.chunk_size or DEFAULT_CHUNK_SIZE))

    @cached_property
    def positions(self) -> list[tuple[int, int]]:
        return [(down, across) for down in range(len(self.spans)) for across in range(down + 1)]

    @cached_property
    def tiles(self) -> list[Tile]:
        return [Tile(self.spans[down], self.spans[across], self.device) for down, across in self.positions]
