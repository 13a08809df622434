"""Flat storage for a tile of a symmetric matrix.

A tile is stored as bands of whole rows. On the diagonal each band stops at its last row's column, so only
one triangle is kept. A band is small enough to stay in cache while several operations visit it. On a GPU, where
each operation has a fixed cost, the whole tile is one band.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np

from hybridpca.core.devices import array_module, beside, to_host
from hybridpca.core.rows import Array

_BAND_VALUES = 1 << 16
_LEAST_BAND_ROWS = 32


@dataclass(frozen=True)
class Layout:
    height: int
    width: int
    symmetric: bool
    device: str

    def zeros(self) -> Array:
        packed: Array = array_module(self.device).zeros(self.size)
        return packed

    @property
    def size(self) -> int:
        return int(_bands(self)[-1][2].stop)

    def places(self) -> list[tuple[slice, slice, slice]]:
        """Each band's rows and columns in the tile, and where it is stored."""
        return _bands(self)

    def bands(self, packed: Array) -> Iterator[tuple[slice, slice, Array]]:
        """Each band's rows and columns in the tile, and a view of its values."""
        for rows, columns, stored in _bands(self):
            yield rows, columns, packed[stored].reshape(-1, columns.stop)

    def add(self, packed: Array, matrix: Array) -> None:
        for rows, columns, band in self.bands(packed):
            band += matrix[rows, columns]

    def add_outer(self, packed: Array, vectors: Array, weights: Array) -> None:
        """Add the weighted outer products of `vectors` (count, features) with themselves."""
        down = beside(packed, vectors[:, : self.height].T * weights)
        across = beside(packed, vectors[:, -self.width :])
        for rows, columns, band in self.bands(packed):
            band += down[rows].dot(across[:, columns])

    def diagonal(self, packed: Array) -> Array:
        return np.concatenate([to_host(band[:, rows].diagonal()) for rows, _, band in self.bands(packed)])

    def unpack(self, packed: Array) -> Array:
        """The tile as an ordinary matrix. If both its triangles are stored, that is a view."""
        if packed.size == self.height * self.width:
            return packed.reshape(self.height, self.width)
        matrix = np.empty((self.height, self.width))
        for rows, columns, band in self.bands(packed):
            matrix[rows, columns] = band
            matrix[: rows.start, rows] = band[:, : rows.start].T
        return matrix


@cache
def _bands(layout: Layout) -> list[tuple[slice, slice, slice]]:
    step = max(_LEAST_BAND_ROWS, _BAND_VALUES // layout.width) if layout.device == "cpu" else layout.height
    bands, offset = [], 0
    for top in range(0, layout.height, step):
        bottom = min(top + step, layout.height)
        right = bottom if layout.symmetric else layout.width
        size = (bottom - top) * right
        bands.append((slice(top, bottom), slice(0, right), slice(offset, offset + size)))
        offset += size
    return bands
