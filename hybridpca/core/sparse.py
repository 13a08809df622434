"""CSR matrices, summarised and solved without being made dense."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hybridpca.core.rows import Array, is_plain, is_sparse

# Above this share of stored values, BLAS on dense slabs is faster.
_MOST_DENSITY = 0.03


def stays_sparse(rows: Any) -> bool:
    return is_sparse(rows) and rows.nnz <= _MOST_DENSITY * rows.shape[0] * rows.shape[1] and is_plain(rows.data)


def shifted(rows: Any, centre: Callable[[Array], Array]) -> tuple[Any, Array]:
    """float64 rows less an origin, and that origin. It is 0 but in columns that are mostly stored.

    Only in those can a mean outweigh the deviation, and cancel digits. `centre` gives their origin, from their numbers.
    """
    from scipy.sparse import csr_array

    (count, width), rows = rows.shape, csr_array(rows, dtype=np.float64)
    origin, full = np.zeros(width), np.flatnonzero(2 * np.bincount(rows.indices, minlength=width) > count)
    if not len(full):
        return rows, origin
    origin[full] = centre(full)
    return rows - csr_array(np.ones((count, 1))) @ csr_array(origin[None]), origin
