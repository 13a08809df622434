"""Rows with the rows before them alongside."""

from typing import Any

import numpy as np

from hybridpca.core.rows import Array, dense, working_dtype


def lagged(rows: Any, before: Array | None, lags: int) -> Array:
    """(rows, features * (lags + 1)): each row, then the one before it, and so on.

    Where `before` does not go back far enough, the earliest row stands in.
    """
    known = _joined(before, dense(rows))
    places = np.arange(len(known) - rows.shape[0], len(known))[:, None] - np.arange(lags + 1)
    return known[np.maximum(places, 0)].reshape(len(places), known.shape[1] * (lags + 1))


def last_rows(rows: Any, before: Array | None, lags: int) -> Array:
    """What `lagged` needs as `before` for the rows that follow."""
    return _joined(before, dense(rows[-lags:]))[-lags:].copy()


def _joined(before: Array | None, rows: Array) -> Array:
    return rows if before is None else np.concatenate([before, rows], dtype=working_dtype(rows.dtype))
