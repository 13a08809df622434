"""Which worker gets which rows. Workers are numbered from 0, in order of their hosts."""

from collections.abc import Callable, Sequence
from itertools import count, cycle, groupby
from typing import Protocol

import numpy as np

from hybridpca.core.rows import Array
from hybridpca.errors import InputError, require_choice, require_count


def rescale_groups(partitions: int, workers: int) -> list[list[int]]:
    """The workers that each source partition feeds, as in Flink's `rescale()`.

    >>> rescale_groups(2, 4)
    [[0, 1], [2, 3]]
    >>> rescale_groups(4, 2)
    [[0], [0], [1], [1]]
    """
    require_count("partitions", partitions)
    require_count("workers", workers)
    if partitions < workers:
        starts = [-(-index * workers // partitions) for index in range(partitions + 1)]
        return [list(range(starts[index], starts[index + 1])) for index in range(partitions)]
    starts = [index * partitions // workers for index in range(workers + 1)]
    return [[worker] for worker in range(workers) for _ in range(starts[worker], starts[worker + 1])]


class Router(Protocol):
    # Sets of workers that merge among themselves before the sets are merged.
    groups: list[list[int]]

    def deal(self, partition: int, keys: Array | None) -> int | Array:
        """The worker for a micro-batch, or one for each of its rows."""

    def reach(self, partition: int) -> int:
        """How many workers a partition feeds."""


class Rescale:
    """Each partition deals in turn to its own group."""

    def __init__(self, partitions: int, hosts: Sequence[str]) -> None:
        feeds = self._feeds = rescale_groups(partitions, len(hosts))
        self.groups = [group for group, _ in groupby(feeds)]
        self._turns = [cycle(group) for group in feeds]

    def deal(self, partition: int, keys: Array | None) -> int:
        return next(self._turns[partition])

    def reach(self, partition: int) -> int:
        return len(self._feeds[partition])


class _ToAll:
    def __init__(self, hosts: Sequence[str]) -> None:
        self.groups = host_groups(hosts)
        self._workers = len(hosts)

    def reach(self, partition: int) -> int:
        return self._workers


class Rebalance(_ToAll):
    """Each partition deals in turn to all workers."""

    def __init__(self, partitions: int, hosts: Sequence[str]) -> None:
        super().__init__(hosts)
        self._turns = [count(group[0]) for group in rescale_groups(partitions, len(hosts))]

    def deal(self, partition: int, keys: Array | None) -> int:
        return next(self._turns[partition]) % self._workers


class Shuffle(_ToAll):
    """Each micro-batch goes to a random worker."""

    def __init__(self, partitions: int, hosts: Sequence[str]) -> None:
        super().__init__(hosts)
        self._rng = np.random.default_rng(0)

    def deal(self, partition: int, keys: Array | None) -> int:
        return int(self._rng.integers(self._workers))


class ByKey(_ToAll):
    """Rows with the same key go to the same worker."""

    def __init__(self, partitions: int, hosts: Sequence[str]) -> None:
        from pandas.util import hash_array

        super().__init__(hosts)
        self._hash = hash_array

    def deal(self, partition: int, keys: Array | None) -> Array:
        if keys is None:
            raise InputError("The batch has no keys, but routing is by key. Emit Batch(X, times, keys=...).")
        # As text, so that a key hashes the same whatever integer type it comes in.
        return np.asarray(self._hash(keys.astype(str).astype(object)) % self._workers, np.intp)


ROUTERS: dict[str, Callable[[int, Sequence[str]], Router]] = {
    "rescale": Rescale,
    "rebalance": Rebalance,
    "shuffle": Shuffle,
    "key": ByKey,
}


def make_router(routing: str, partitions: int, hosts: Sequence[str]) -> Router:
    require_choice("routing", routing, ROUTERS)
    return ROUTERS[routing](partitions, hosts)


def host_groups(hosts: Sequence[str]) -> list[list[int]]:
    return [list(workers) for _, workers in groupby(range(len(hosts)), key=hosts.__getitem__)]
