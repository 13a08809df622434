"""What counts as a matrix of rows, and how its columns are matched to features."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hybridpca.errors import InputError

type Array = NDArray[Any]
type Names = tuple[str, ...]

BLOCK_BYTES = 64 << 20
_BLOCK_ROWS = (1024, 1 << 16)
LARGEST = 1e140
TOO_LARGE_A_VALUE = (
    f"but a value must be below {LARGEST}, or squares would overflow. Rescale it, or mark it as missing."
)


class Incomplete(Exception):
    """Rows have gaps, which the fast path that met them leaves to another."""


def is_sparse(rows: Any) -> bool:
    return hasattr(rows, "tocsr")


def dense(rows: Any) -> Array:
    return np.asarray(rows.toarray() if is_sparse(rows) else rows)


def working_dtype(dtype: Any) -> np.dtype[Any]:
    """The type in which rows of `dtype` are multiplied."""
    kind = np.dtype(dtype)
    return np.dtype(np.float32 if kind.kind == "f" and kind.itemsize <= 4 else np.float64)


def block_rows(width: int, dtype: np.dtype[Any]) -> int:
    """Rows for one task: enough that scheduling it costs little."""
    return min(max(BLOCK_BYTES // (width * dtype.itemsize), _BLOCK_ROWS[0]), _BLOCK_ROWS[1])


def slabs(count: int, size: int) -> Iterator[slice]:
    """Cut `count` rows into even slices of at most `size`."""
    parts = -(-count // size)
    return (slice(count * part // parts, count * (part + 1) // parts) for part in range(parts))


def scratch_like(rows: Any, shape: tuple[int, int], dtype: np.dtype[Any]) -> Array:
    """An empty array laid out as `rows` are, so that filling it from them transposes nothing."""
    by_column = isinstance(rows, np.ndarray) and abs(rows.strides[0]) < abs(rows.strides[1])
    return np.empty(shape, dtype, order="F" if by_column else "C")


def listed(names: Sequence[object], most: int = 6) -> str:
    shown = ", ".join(repr(name) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def numbered_names(count: int) -> Names:
    return tuple(f"x{index}" for index in range(count))


def require_unique(names: Sequence[str]) -> None:
    if repeated := [name for name, times in Counter(names).items() if times > 1]:
        raise InputError(f"Column {listed(repeated)} appears more than once. Give each column its own name.")


def _labels(table: Any) -> tuple[Any, ...]:
    return tuple(np.asarray(table.columns, dtype=object).tolist())


def column_names(table: Any) -> Names | None:
    """The column names of a data frame, or None for an array or a frame with numbered columns."""
    if not hasattr(table, "columns"):
        return None
    names = _labels(table)
    others = [name for name in names if not isinstance(name, str)]
    if len(others) == len(names):
        return None
    if others:
        raise InputError(
            f"The column {others[0]!r} has a name that is not text, unlike others. Use rename(columns=str)."
        )
    require_unique(names)
    return names


def by_name(table: Any, features: Names | None) -> Any:
    """A data frame's columns in the order of `features`. Unnamed input is taken by position."""
    if not features or not hasattr(table, "columns") or _labels(table) == features:
        return table
    if (names := column_names(table)) is None:
        return table
    present = set(names)
    if missing := [name for name in features if name not in present]:
        raise InputError(f"The input lacks the feature {listed(missing)}. Add or rename that column.")
    return table[list(features)]


def unmasked(table: Any) -> Array:
    """A masked array with NaN for its masked values."""
    return np.asarray(table.astype(working_dtype(table.dtype)).filled(np.nan))


def as_rows(table: Any, width: int | None = None) -> Any:
    """A numeric (rows, features) array or CSR matrix, without a copy where possible."""
    if type(table) is np.ndarray and table.dtype.kind == "f" and table.shape[1:] == (width,):
        return table
    if np.ma.is_masked(table):
        table = unmasked(table)
    # A pandas frame gives its values several times faster than NumPy can ask for them.
    rows = table.tocsr() if is_sparse(table) else np.asarray(table.to_numpy() if hasattr(table, "iloc") else table)
    if rows.dtype.kind == "O":
        try:
            # pandas.NA is no number.
            rows = table.to_numpy(np.float64, na_value=np.nan) if hasattr(table, "iloc") else rows.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise InputError(f"Features must be numbers ({error}). Drop or encode that column.") from None
    if rows.dtype.kind not in "fiub":
        raise InputError(f"The rows have type {rows.dtype}, but features must be real numbers. Convert them.")
    if rows.ndim != 2 or rows.shape[1] == 0:
        raise InputError(f"The rows have shape {rows.shape}, but must be (rows, features). Reshape them.")
    if width is not None and rows.shape[1] != width:
        raise InputError(f"The rows have {rows.shape[1]} features, but {width} are expected. Send the same columns.")
    return rows


def is_plain(rows: Array) -> bool:
    """True for nearly all rows that have no gap and no value too large, and faster than a test of each value."""
    with np.errstate(all="ignore"):
        return rows.dtype.kind != "f" or (rows.dtype.itemsize >= 4 and _sum_of_squares(rows) < LARGEST**2)


def first_too_large(rows: Array) -> tuple[int, int] | None:
    """Row and column of the first finite value whose square could overflow."""
    if rows.dtype.itemsize <= 4:
        return None
    sizes = np.abs(rows)
    if not (large := (sizes >= LARGEST) & (sizes < np.inf)).any():
        return None
    row, column = np.argwhere(large)[0]
    return int(row), int(column)


def _sum_of_squares(rows: Array) -> float:
    if rows.flags.forc:
        # Unlike vecdot on a few rows, dot frees the GIL.
        values = rows.ravel("K")
        return float(values.dot(values))
    return float(np.einsum("ij,ij->", rows, rows))


def has_gaps(rows: Array, first_row: int = 0) -> bool:
    """Whether any value is NaN or infinite, and so missing. One that is too large is refused."""
    if is_plain(rows):
        return False
    if place := first_too_large(rows):
        raise InputError(f"Row {first_row + place[0]}, column {place[1]} is {rows[place]}, {TOO_LARGE_A_VALUE}")
    return not np.isfinite(rows).all()


def require_complete(rows: Array, first_row: int = 0) -> None:
    if has_gaps(rows, first_row):
        raise Incomplete


def by_completeness(rows: Array) -> tuple[Array, Array]:
    """The numbers of the rows without gaps, and of those with some."""
    complete = np.ones(len(rows), bool) if is_plain(rows) else np.isfinite(rows).all(axis=1)
    return np.flatnonzero(complete), np.flatnonzero(~complete)
