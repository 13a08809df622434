import numpy as np
import pandas as pd
import pytest

from hybridpca import HybridPCAError
from tests.sources.test_files import X, read, small_splits  # noqa: F401

# Only after the first splits does a day pass the twelfth.
TIMES = pd.Series(pd.date_range("2026-03-01 13:05:09", periods=300, freq="67min"))
NUMBERS = pd.DataFrame(X, columns=list("abc"))
EPOCH_SECONDS = TIMES.astype("datetime64[s]").astype(int)


def times_in(folder, columns, **choices):
    NUMBERS[: len(pd.DataFrame(columns))].assign(**columns).to_csv(folder / "rows.csv", index=False)
    rows, labels, _ = read(folder / "rows.csv", times="needed", **choices)
    np.testing.assert_array_equal(rows, X[: len(rows)])
    return labels.column(0).to_numpy()


@pytest.mark.parametrize(
    "pattern",
    [
        *("%Y-%m-%dT%H:%M:%SZ", "%Y/%m/%d %H:%M:%S.%f", "%d.%m.%Y %H:%M:%S", "%d/%m/%y %H:%M:%S", "%Y%m%dT%H%M%S"),
        *("%m/%d/%Y %I:%M:%S %p", "%d-%b-%Y %H:%M:%S", "%B %d, %Y %H:%M:%S", "%a, %d %b %Y %H:%M:%S GMT"),
    ],
)
def test_written_times_are_found_and_read(tmp_path, pattern):
    np.testing.assert_array_equal(times_in(tmp_path, {"when": TIMES.dt.strftime(pattern)}), TIMES)


@pytest.mark.parametrize("factor", [1, 1.0, 10**3, 10**6, 10**9])
def test_epoch_numbers(tmp_path, factor):
    np.testing.assert_array_equal(times_in(tmp_path, {"timestamp": EPOCH_SECONDS * factor}), TIMES)


@pytest.mark.parametrize("named", [None, "date,time"])
def test_a_date_and_a_time_in_two_columns(tmp_path, named):
    columns = {"Date": TIMES.dt.strftime("%d/%m/%Y"), "Time": TIMES.dt.strftime("%H.%M.%S")}
    np.testing.assert_array_equal(times_in(tmp_path, columns, time_column=named), TIMES)


@pytest.mark.parametrize(
    ("column", "format", "count"),
    [(TIMES.dt.strftime("%d/%m/%Y %H:%M:%S"), "day-first", 200), (EPOCH_SECONDS / 86_400 + 25_569, "excel", 300)],
)
def test_what_could_be_read_two_ways_is_never_guessed(tmp_path, column, format, count):
    with pytest.raises(HybridPCAError, match=f"--time-format {format}"):
        times_in(tmp_path, {"time": column[:count]})
    np.testing.assert_array_equal(times_in(tmp_path, {"time": column[:count]}, time_format=format), TIMES[:count])


def test_two_columns_of_times_need_a_name(tmp_path):
    columns = {"start": TIMES, "end": TIMES + pd.Timedelta("1h")}
    with pytest.raises(HybridPCAError, match=r"'start', 'end'.*--time-column"):
        times_in(tmp_path, columns)
    np.testing.assert_array_equal(times_in(tmp_path, columns, time_column="start"), TIMES)


@pytest.mark.parametrize("start", ["2026-03-28 22:00", "2026-10-24 22:00"])
@pytest.mark.parametrize("step", ["1min", "1h"])
def test_daylight_saving(tmp_path, start, step):
    utc = pd.Series(pd.date_range(start, periods=300, freq=step))
    local = utc.dt.tz_localize("UTC").dt.tz_convert("Europe/Berlin")
    np.testing.assert_array_equal(times_in(tmp_path, {"time": local}), utc)
    np.testing.assert_array_equal(
        times_in(tmp_path, {"time": local.dt.tz_localize(None)}, time_zone="Europe/Berlin"), utc
    )


@pytest.mark.parametrize(("time", "message"), [("2026-03-29 02:30", "does not exist"), ("2026-10-25 02:30", "twice")])
def test_a_local_time_that_is_not_one_moment(tmp_path, time, message):
    with pytest.raises(HybridPCAError, match=message):
        times_in(tmp_path, {"time": ["2026-01-01 00:00", time]}, time_zone="Europe/Berlin")
