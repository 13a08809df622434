"""A bounded sample of rows that merges. Each row has a priority, and those with the lowest are kept."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from hybridpca.core.rows import Array, dense, working_dtype

# Multiples of this fall evenly over [0, 1), so a sample is spread evenly over the rows, and follows no period.
_GOLDEN = (5**0.5 - 1) / 2


class Drawn(NamedTuple):
    rows: Array
    priorities: Array


Sample: TypeAlias = tuple[Drawn, ...]


def draw(rows: Any, first_place: int, size: int, total: float, salt: float) -> Sample:
    """Those of `rows` that can be among `size` of at least `total` rows. `salt` tells sets of rows apart."""
    priorities = (np.arange(first_place, first_place + rows.shape[0]) * _GOLDEN + salt) % 1
    chosen = np.flatnonzero(priorities * total < size)
    if not len(chosen):
        return ()
    return (Drawn(dense(rows[chosen]).astype(working_dtype(rows.dtype), copy=False), priorities[chosen]),)


def pool(size: int, *samples: Sample) -> Sample:
    """The samples together. Rows are copied only once there are twice too many."""
    pieces = tuple(piece for sample in samples for piece in sample)
    crowded = sum(len(piece.rows) for piece in pieces) > 2 * size
    return (lowest(size, pieces),) if crowded else pieces


def lowest(size: int, sample: Sample) -> Drawn:
    """At most `size` rows, by priority, and so in an order that does not depend on how the sample was pooled."""
    priorities = np.concatenate([piece.priorities for piece in sample])
    kept = np.argsort(priorities, kind="stable")[:size]
    return Drawn(np.concatenate([piece.rows for piece in sample])[kept], priorities[kept])
