"""A t-SNE map as a model: rows are reduced by PCA, and placed among their nearest neighbours on the map."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np

from hybridpca.core.model import Model
from hybridpca.core.rows import Array, slabs
from hybridpca.core.scoring import Reduced
from hybridpca.core.shares import in_shares

_NEIGHBOURS = 10
_SLAB_ROWS = 128


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MapModel(Model):
    """Its output is two coordinates. Its components, SPE, T2 and alarms are those of the PCA.

    Attributes:
        anchors: (sampled rows, components), the PCA output of the rows that were embedded.
        positions: (sampled rows, 2), where they lie on the map.
    """

    method: ClassVar[str] = "tsne"
    array_names: ClassVar[tuple[str, ...]] = (*Model.array_names, "anchors", "positions")

    anchors: Array
    positions: Array

    @property
    def n_outputs(self) -> int:
        return 2

    def _outline(self) -> str:
        return f"{super()._outline()}, on a t-SNE map of {len(self.anchors)} rows"

    @cached_property
    def _distance_terms(self) -> Array:
        """A row and a 1 times this are its squared distances to the anchors, less its own squared norm."""
        return np.vstack([-2 * self.anchors.T, np.vecdot(self.anchors, self.anchors)])

    def reduce(self, rows: Any, statistics: bool) -> Reduced:
        reduced, *others = super().reduce(rows, statistics)
        placed = np.empty((len(reduced), 2), reduced.dtype)
        in_shares(len(reduced), len(self.anchors), partial(self._place, reduced, placed))
        return Reduced(placed, *others)

    def _place(self, reduced: Array, placed: Array, share: slice) -> None:
        reduced, placed = reduced[share], placed[share]
        for slab in slabs(len(reduced), _SLAB_ROWS):
            block = reduced[slab]
            distances = np.column_stack([block, np.ones(len(block))]) @ self._distance_terms
            nearest = np.empty((len(block), min(_NEIGHBOURS, len(self.anchors))), np.intp)
            # For so few neighbours, repeated minima beat a partition.
            for column in nearest.T:
                distances.argmin(axis=1, out=column)
                distances[np.arange(len(block)), column] = np.inf
            placed[slab] = _where_most_are(self.positions[nearest])


def _where_most_are(around: Array) -> Array:
    """(rows, 2) from neighbours' positions (rows, neighbours, 2), nearest first.

    A mean could fall in the empty space between clusters. So start at the neighbour where t-SNE's own pull
    towards the others is best satisfied, and take one step along that pull.
    """
    weights = 1 / np.sqrt(np.arange(1, around.shape[1] + 1))
    spans: Any = 1 + sum(np.square(axis[:, :, None] - axis[:, None]) for axis in around.transpose(2, 0, 1))
    pulls = weights / spans[np.arange(len(around)), (np.log(spans) @ weights).argmin(axis=1)]
    return np.asarray(np.einsum("rn,rnc->rc", pulls / pulls.sum(axis=1, keepdims=True), around))
