"""Local times to UTC. When the clocks go back, an hour comes twice, and the order of the rows tells which is which."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hybridpca.core.rows import Array
from hybridpca.errors import InputError, SettingError

_REMEDY = "Give the times their offsets, as in 02:30+01:00, or leave out --time-zone, so that they count as UTC."


def check_zone(zone: str | None) -> None:
    try:
        pc.assume_timezone(pa.array([0], pa.timestamp("s")), zone or "UTC")
    except pa.ArrowInvalid:
        raise SettingError(
            f"The time zone is {zone!r}, but must be a name such as Europe/Berlin, or an offset such as +01:00."
        ) from None


def second_passes(splits: Iterable[pa.ChunkedArray], zone: str) -> list[Array]:
    """For each split's times: which of those in a repeated hour come after the clocks have gone back."""
    repeated = []
    for times in splits:
        earlier, later = _both_ways(times, zone)
        repeated.append(np.asarray(times, "datetime64[us]")[earlier != later])
    local = np.concatenate([np.empty(0, "datetime64[us]"), *repeated])
    second, days = np.zeros(len(local), bool), local.astype("datetime64[D]")
    for day in np.unique(days):
        rows = np.flatnonzero(days == day)
        steps = np.diff(local[rows]).astype(np.int64)
        # Hourly rows do not go back, but repeat.
        if len(back := np.flatnonzero(steps < 0 if len(rows) > 2 else steps <= 0)) != 1:
            raise InputError(
                f"{local[rows[0]].astype('datetime64[s]')} comes twice in {zone}, since the clocks go back, and the "
                f"order of the rows does not tell which is meant. {_REMEDY}"
            )
        second[rows[back[0] + 1 :]] = True
    return np.split(second, np.cumsum(list(map(len, repeated)), dtype=int)[:-1])


def in_utc(times: pa.ChunkedArray, zone: str, second: Array) -> pa.ChunkedArray:
    earlier, later = _both_ways(times, zone)
    chosen, rows = earlier.copy(), np.flatnonzero(earlier != later)[second]
    chosen[rows] = later[rows]
    return pa.chunked_array([chosen]).cast(pa.timestamp("us", "UTC"))


def _both_ways(times: pa.ChunkedArray, zone: str) -> list[Array]:
    if times.type.tz is not None:
        return [np.asarray(times.to_numpy(), "datetime64[us]")] * 2
    try:
        found = [pc.assume_timezone(times, zone, ambiguous=which) for which in ("earliest", "latest")]
    except pa.ArrowInvalid as error:
        skipped = str(error).partition("': ")[2][:19]
        raise InputError(f"{skipped} does not exist in {zone}, since the clocks go forward. {_REMEDY}") from None
    return [np.asarray(one.to_numpy(), "datetime64[us]") for one in found]
