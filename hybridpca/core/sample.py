"""A bounded sample of rows that merges. Each run of rows has a priority, and those with the lowest are kept."""

from bisect import bisect_left
from itertools import accumulate
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from hybridpca.core.rows import Array, dense, working_dtype

# The golden ratio in 30 bits. Its multiples fall evenly, so a sample is spread over the rows and follows no period.
_GOLDEN, _WHOLE = 663_608_943, 1 << 30
# Sets of rows whose order is known, but not their lengths, get places this far apart.
PLACES_APART = 1 << 36


class Run(NamedTuple):
    priority: int
    place: int  # of the first row, in the input
    rows: Array


type Sample = tuple[Run, ...]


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

    def wants(self, first_place: int, count: int, total: float) -> list[tuple[int, int]]:
        """The priority of each run to be drawn from `count` rows, and where among them it starts."""
        step, below = self.run_rows, self.size / total * _WHOLE if total else 0
        runs = range(first_place // step, -(-(first_place + count) // step)) if self.size else ()
        return [(priority, run * step - first_place) for run in runs if (priority := run * _GOLDEN % _WHOLE) < below]

    def pool(self, *samples: Sample) -> Sample:
        runs = sorted((run for sample in samples for run in sample), key=attrgetter("priority", "place"))
        return tuple(runs[: bisect_left(list(accumulate(len(run.rows) for run in runs)), self.size) + 1])

    def rows(self, *samples: Sample) -> Array:
        """The pooled rows, in input order."""
        return np.concatenate([run.rows for run in sorted(self.pool(*samples), key=attrgetter("place"))])
