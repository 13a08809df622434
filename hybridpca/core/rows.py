"""What counts as a matrix of rows, and how its columns are matched to features."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hybridpca.errors import InputError

Array: TypeAlias = NDArray[Any]
Names: TypeAlias = tuple[str, ...]

BLOCK_BYTES = 64 << 20
_BLOCK_ROWS = (1024, 1 << 16)
LARGEST = 1e140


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


def as_rows(table: Any, width: int | None = None) -> Any:
    """A numeric (rows, features) array or CSR matrix, without a copy where possible."""
    if type(table) is np.ndarray and table.dtype.kind == "f" and table.shape[1:] == (width,):
        return table
    if np.ma.is_masked(table):
        raise InputError("The rows have masked values, but every value must be present. Fill them first.")
    # A pandas frame gives its values several times faster than NumPy can ask for them.
    rows = table.tocsr() if is_sparse(table) else np.asarray(table.to_numpy() if hasattr(table, "iloc") else table)
    if rows.dtype.kind == "O":
        try:
            rows = rows.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise InputError(f"Features must be numbers ({error}). Drop or encode that column.") from None
    if rows.dtype.kind not in "fiub":
        raise InputError(f"The rows have type {rows.dtype}, but features must be real numbers. Convert them.")
    if rows.ndim != 2 or rows.shape[1] == 0:
        raise InputError(f"The rows have shape {rows.shape}, but must be (rows, features). Reshape them.")
    if width is not None and rows.shape[1] != width:
        raise InputError(f"The rows have {rows.shape[1]} features, but {width} are expected. Send the same columns.")
    return rows


def first_gap(rows: Array) -> tuple[int, int] | None:
    """Row and column of the first value that is NaN, infinite, or too large to square."""
    if rows.dtype.kind != "f" or not rows.size:
        return None
    with np.errstate(all="ignore"):
        # One product clears nearly all rows, and faster than a test of each value.
        if rows.dtype.itemsize >= 4 and _sum_of_squares(rows) < LARGEST**2:
            return None
        usable = np.abs(rows) < np.float64(LARGEST)
    if usable.all():
        return None
    row, column = np.argwhere(~usable)[0]
    return int(row), int(column)


def _sum_of_squares(rows: Array) -> float:
    if rows.flags.forc:
        # Unlike vecdot on a few rows, dot frees the GIL.
        values = rows.ravel("K")
        return float(values.dot(values))
    return float(np.einsum("ij,ij->", rows, rows))


def require_finite(rows: Array, first_row: int = 0) -> None:
    if gap := first_gap(rows):
        raise InputError(
            f"Row {first_row + gap[0]}, column {gap[1]} is {rows[gap]}, but features cannot be NaN, infinity, "
            f"or so large that their squares overflow ({LARGEST}). Fill or drop such values first."
        )
