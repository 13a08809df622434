"""What tells the rows of a followed source apart: their places, their id column if any, and where they are from."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from hybridpca.core.rows import Array
from hybridpca.errors import InputError

# A number that rises along a partition. Dead letters have one too.
PLACE = "_place"
MESSAGE_KEY = "kafka_key"


@dataclass(frozen=True)
class Ids:
    """Users get these as a structured array, which is too slow to make for every row."""

    # Whole numbers, text or bytes: an array, or one value for all the rows.
    columns: dict[str, Any]

    @classmethod
    def of(cls, ids: Any) -> Ids:
        if isinstance(ids, Ids):
            return ids
        if ids is None or PLACE not in (ids.dtype.names or ()):
            raise InputError(
                "A batch has lost the ids that its source gave it, which the outputs need to repeat no row. "
                "Pass them on, as dataclasses.replace(batch, X=...) does."
            )
        return cls({name: ids[name] for name in ids.dtype.names})

    @property
    def places(self) -> Array:
        return np.asarray(self.columns[PLACE])

    def values(self, name: str) -> Array:
        return np.broadcast_to(np.asarray(self.columns[name], object), len(self.places))

    def __getitem__(self, chosen: slice | Array) -> Ids:
        return Ids({name: v[chosen] if isinstance(v, np.ndarray) else v for name, v in self.columns.items()})

    def __array__(self, dtype: object = None, copy: object = None) -> Array:
        ids = np.empty(len(self.places), [(name, _kind(values)) for name, values in self.columns.items()])
        for name, values in self.columns.items():
            ids[name] = values
        return ids

    def arrow_columns(self) -> dict[str, pa.Array]:
        """All but the places. Text becomes bytes too, since a column may have both."""
        columns = {}
        for name, values in self.columns.items():
            kind = pa.binary() if _kind(values) is object else pa.int64()
            many = isinstance(values, np.ndarray)
            columns[name] = pa.array(values, kind) if many else pa.repeat(pa.scalar(values, kind), len(self.places))
        del columns[PLACE]
        return columns


def id_values(column: pa.ChunkedArray) -> Array:
    return np.asarray(as_ids(column).to_numpy())


def as_ids(column: Any) -> Any:
    """Bytes stay bytes, and all else becomes text."""
    kind = getattr(column.type, "storage_type", column.type)
    binary = pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_fixed_size_binary(kind)
    try:
        return column.cast(kind).cast(pa.binary() if binary else pa.string())
    except pa.ArrowNotImplementedError:
        raise InputError(
            f"The ids have type {column.type}, but must be numbers, text or bytes. Convert them."
        ) from None


def _kind(values: Any) -> type:
    return np.int64 if np.asarray(values).dtype.kind == "i" else object
