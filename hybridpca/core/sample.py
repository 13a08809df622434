"""A bounded sample of rows that merges. Each run of rows has a priority, and those with the lowest are kept."""

from bisect import bisect_left
from itertools import accumulate
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from hybridpca.core.rows import Array, dense, working_dtype

# The golden ratio in 64 bits. Its multiples fall evenly, so a sample is spread over the rows and follows no period.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
# Sets of rows whose order is known, but not their lengths, get places this far apart.
PLACES_APART = 1 << 36


class Run(NamedTuple):
    priority: float
    place: int  # of the first row, in the input
    rows: Array


Sample: TypeAlias = tuple[Run, ...]


class Sampling(NamedTuple):
    size: int
    run_rows: int

    def draw(self, rows: Any, first_place: int, total: float) -> Sample:
        """Copies of those of `rows` that can be in a sample of at least `total` rows."""
        step, dtype = self.run_rows, working_dtype(rows.dtype)
        return tuple(
            Run(priority, first_place + max(at, 0), dense(rows[max(at, 0) : at + step]).astype(dtype, order="C"))
            for priority, at in self.wants(first_place, rows.shape[0], total)
        )

    def wants(self, first_place: int, count: int, total: float) -> list[tuple[float, int]]:
        """The priority of each run to be drawn from `count` rows, and where among them it starts."""
        runs = np.arange(first_place // self.run_rows, -(-(first_place + count) // self.run_rows))
        priorities = (runs.astype(np.uint64) * _GOLDEN) / 2.0**64
        chosen = priorities * total < self.size
        return list(
            zip(priorities[chosen].tolist(), (runs[chosen] * self.run_rows - first_place).tolist(), strict=True)
        )

    def pool(self, *samples: Sample) -> Sample:
        runs = sorted((run for sample in samples for run in sample), key=attrgetter("priority", "place"))
        return tuple(runs[: bisect_left(list(accumulate(len(run.rows) for run in runs)), self.size) + 1])

    def rows(self, *samples: Sample) -> Array:
        """The pooled rows, in input order."""
        return np.concatenate([run.rows for run in sorted(self.pool(*samples), key=attrgetter("place"))])
