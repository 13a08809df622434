"""How a symmetric d x d matrix is cut into tiles, of which only the lower triangle is kept."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from hybridpca.core.rows import slabs

# 4,096 x 4,096 float64 values are 128 MiB, the chunk size that Dask recommends.
DEFAULT_CHUNK_SIZE = 4096


class Tile(NamedTuple):
    """The features along a tile's two sides."""

    down: slice
    across: slice


@dataclass(frozen=True)
class Tiling:
    width: int
    chunk_size: int | None = None

    @cached_property
    def spans(self) -> list[slice]:
        return list(slabs(self.width, self.chunk_size or DEFAULT_CHUNK_SIZE))

    @cached_property
    def positions(self) -> list[tuple[int, int]]:
        return [(down, across) for down in range(len(self.spans)) for across in range(down + 1)]

    @cached_property
    def tiles(self) -> list[Tile]:
        return [Tile(self.spans[down], self.spans[across]) for down, across in self.positions]
