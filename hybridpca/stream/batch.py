"""What goes into a live stream, and what comes out."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from hybridpca.core.features import Features
from hybridpca.core.model import Model
from hybridpca.core.rows import Array, dense
from hybridpca.errors import InputError, require_count
from hybridpca.sources.shelves import HeldRows
from hybridpca.stream.scorer import VersionedScores


@dataclass(frozen=True, eq=False)
class Batch:
    """A micro-batch. Its arrays may be reused once `emit` returns.

    Attributes:
        X: (rows, features), an array or a data frame. NaN is missing, and text columns are categories.
        times: (rows,) datetime64, in UTC unless they carry a zone. Windows by count need none.
        partition: the source partition, from 0. Each has its own watermark and its own group of workers.
        ids: (rows,) labels, which come back with the scores.
        keys: (rows,) or one for the batch, for routing by key or a model for each.
        caught_up: False while the partition has a backlog or an outage, so that it is not taken for idle.
    """

    X: Any
    times: Any = None
    partition: int = 0
    ids: Any = None
    keys: Any = None
    caught_up: bool = True


@dataclass(frozen=True, eq=False)
class ScoredBatch(VersionedScores):
    """The scores of consecutive rows of one `Batch`, with the version of the model that scored each."""

    times: Array | None
    ids: Array | None
    partition: int
    keys: Array | None = None  # with a model for each key

    def __len__(self) -> int:
        return len(self.spe)

    def rows_from(self, start: int) -> ScoredBatch:
        columns: dict[str, Any] = {name: v[start:] for name, v in vars(self).items() if isinstance(v, np.ndarray)}
        return replace(self, **columns)


class Labels(NamedTuple):
    """What is kept of a batch while its rows are being scored."""

    n_rows: int
    times: Array | None
    ids: Array | None
    partition: int
    # The rows that lack some lags, and so raise no alarm.
    unready: Array
    arrived: float  # by the monotonic clock


def rows_of(batch: Batch, chosen: slice | Array) -> Batch:
    """Some rows of a checked batch."""
    times, ids, keys = (None if column is None else column[chosen] for column in (batch.times, batch.ids, batch.keys))
    return Batch(batch.X[chosen], times, batch.partition, ids, keys, batch.caught_up)


class Intake:
    """Checks each batch against the stream's features, before any of it is used."""

    def __init__(self, needs_times: bool, needs_keys: bool, partitions: int | None, init: Model | None) -> None:
        self._needs = {"times": needs_times, "keys": needs_keys}
        self._partitions = partitions
        self.width = init.n_features if init else None
        self._given = init.features if init and init.feature_names else None
        self.features = init.features if init else Features()
        self.settled = False

    def settle(self, width: int) -> None:
        """The batch that was last checked has started the stream, and all others must match it."""
        self.width, self.settled = width, True

    def check(self, item: Any) -> Batch:
        """`item` with NumPy arrays throughout. Only `X` may share the caller's memory; its values go unread."""
        batch = item if isinstance(item, Batch) else Batch(item)
        if isinstance(batch.X, HeldRows):
            # Its reader has checked it.
            return batch
        require_count("partition", batch.partition, least=0)
        if self._partitions is not None and batch.partition >= self._partitions:
            raise InputError(
                f"The batch is from partition {batch.partition}, but the stream has {self._partitions}, counted "
                "from 0. Raise `partitions`."
            )
        if not isinstance(batch.X, np.ndarray) and np.shape(batch.X) == (0,):
            batch = Batch(np.empty((0, self.width or 1)), None, batch.partition, caught_up=batch.caught_up)
        features = self.features
        if not (self.settled or self._given):
            features = Features.of_table(batch.X, complete=False)
            features = features._replace(encoding=replace(features.encoding, missing=self.features.encoding.missing))
        rows = dense(features.rows(batch.X, self.width))
        count = len(rows)
        for name, needed in self._needs.items():
            if needed and count and getattr(batch, name) is None:
                raise InputError(f"The batch has no {name}, which this stream needs. Emit Batch(X, {name}=...).")
        times = None if batch.times is None else _one_a_row("times", _utc_times(batch.times), count)
        ids = None if batch.ids is None else _one_a_row("ids", np.array(batch.ids), count)
        keys = batch.keys
        if keys is not None:
            keys = _one_a_row("keys", np.array(keys) if np.ndim(keys) else np.full(count, keys), count)
        if count and not self.settled:
            self.features = features
        return Batch(rows, times, int(batch.partition), ids, keys, batch.caught_up)


def _one_a_row(name: str, values: Array, count: int) -> Array:
    if values.shape != (count,):
        raise InputError(f"The batch has {count} rows, but its {name} have shape {values.shape}. Give one a row.")
    return values


def _utc_times(given: Any) -> Array:
    zoned = getattr(getattr(given, "dtype", None), "tz", None) is not None
    times = np.array(given, f"datetime64[{given.dtype.unit}]" if zoned else None)
    if times.dtype.kind == "O" or not times.size:
        import pandas

        try:
            times = pandas.to_datetime(times, utc=True, format="ISO8601").tz_localize(None).to_numpy()
        except (TypeError, ValueError) as error:
            raise InputError(f"The batch's times cannot be read ({error}). Give datetime64 values.") from None
    if times.dtype.kind != "M":
        raise InputError(
            f"The batch's times have type {times.dtype}, but must be datetime64. "
            "Convert them, as in times.astype('datetime64[s]') for epoch seconds."
        )
    if (missing := np.isnat(times)).any():
        raise InputError(f"Row {missing.argmax()} of the batch has no time (NaT). Give it one, or drop it.")
    return times
