"""Moments that build up on the workers, and how they come together."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from hybridpca.cluster.workers import Ref, Workers
from hybridpca.core.moments import Moments, merge
from hybridpca.core.rows import Array
from hybridpca.core.summarise import accumulate
from hybridpca.core.tiling import Tile, Tiling

Selection: TypeAlias = slice | Array


class Placed(NamedTuple):
    """One set of moments, tile by tile, and the worker that holds it."""

    worker: int
    tiles: list[Ref]


@dataclass(frozen=True)
class Site:
    """Where and how a job summarises."""

    workers: Workers
    groups: list[list[int]]
    tiling: Tiling
    precision: str

    def merge(self, parts: Sequence[Placed]) -> Placed:
        """Merge on the first part's worker."""
        if len(parts) == 1:
            return parts[0]
        home = parts[0].worker
        by_tile = zip(*(part.tiles for part in parts), strict=True)
        return Placed(home, [self.workers.submit(merge, *tiles, worker=home) for tiles in by_tile])


class Tally:
    """The moments of a growing set of rows. Each worker keeps its own until they are needed together."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._parts: dict[int, Placed] = {}
        self.count = 0

    def add(self, worker: int, block: Ref, selection: Selection, count: int) -> list[Ref]:
        """Add `count` selected rows of a block that `worker` holds. Returns the tasks."""
        site = self._site
        earlier = self._parts[worker].tiles if worker in self._parts else [None] * len(site.tiling.tiles)
        tiles = [
            site.workers.submit(summarise_block, moments, block, selection, tile, site.precision, worker=worker)
            for moments, tile in zip(earlier, site.tiling.tiles, strict=True)
        ]
        self._parts[worker] = Placed(worker, tiles)
        self.count += count
        return tiles

    def gather(self) -> Placed:
        """Merge within each group, then across groups, so that a group sends out one matrix."""
        members = ([self._parts[w] for w in group if w in self._parts] for group in self._site.groups)
        whole = self._site.merge([self._site.merge(parts) for parts in members if parts])
        self._parts = {whole.worker: whole}
        return whole


def summarise_block(earlier: Moments | None, rows: Array, selection: Selection, tile: Tile, precision: str) -> Moments:
    return accumulate(earlier, rows[selection], tile, precision)
