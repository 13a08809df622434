"""A file of scores, boiled down in one pass to what a page can show."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.dataset

from hybridpca.core.rows import Array, listed
from hybridpca.errors import InputError
from hybridpca.redaction import shown
from hybridpca.sinks.tables import readable, table_suffix
from hybridpca.store.folder import StorageOptions, filesystem, reaching
from hybridpca.store.keys import key_text

STATISTICS = ("score", "spe", "t2")

_BINS, _MAPPED_ROWS, _INCIDENTS = 1000, 20_000, 15
# Alarms are rare, so they are sampled this many times as densely.
_ALARM_SHARE = 5
_TABLE_ROWS = 1 << 18
# So that sums stay finite.
_MOST_SCORE = 1e100
_TYPES = {"alarm": pa.bool_(), "top_features": pa.string(), "model_version": pa.int64()}


@dataclass
class Run:
    """Consecutive alarms."""

    first: int
    start: Any
    end: Any = None
    rows: int = 0
    peak: float = 0
    # The sum of its rows' scores for each list of top features, so that a long, mild drift does not hide a fault.
    blamed: dict[str, float] = field(default_factory=dict)


def _stands_out(rows: Any, peak: Any) -> Any:
    """Normal rows alarm too, but briefly and barely."""
    return (rows >= 4) | (peak >= 2)


class Digest:
    """For each of some bins of rows, its time, median and peak; a sample; and the longest incidents."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.step = -(-total // _BINS)
        self.rows = self.alarms = self.n_incidents = 0
        self.incidents: list[Run] = []
        self.in_time_order = True
        self._parts: dict[str, list[Array]] = {}
        self._open: Run | None = None
        self._last_time: Any = None

    def __contains__(self, name: str) -> bool:
        return name in self._parts

    def __getitem__(self, name: str) -> Array:
        return np.concatenate(self._parts[name])

    def add(self, table: pa.Table, time: str | None) -> None:
        """All but the last table must have whole bins."""
        count, numbers = len(table), np.arange(self.rows, self.rows + len(table))
        stamps = numbers if time is None else np.asarray(table[time].to_numpy())
        last = stamps[0] if self._last_time is None else self._last_time
        self.in_time_order &= bool((np.diff(stamps[:: self.step], prepend=last).astype(np.int64) >= 0).all())
        self._last_time = stamps[:: self.step][-1]
        self._keep(row=numbers[:: self.step], stamp=stamps[:: self.step])
        self._keep(version=np.asarray(table["model_version"])[:: self.step])
        for name in (name for name in STATISTICS if name in table.column_names):
            values = np.pad(np.asarray(table[name], float), (0, -count % self.step), "edge").reshape(-1, self.step)
            self._keep(**{name: np.median(values, axis=1), f"{name} peak": np.fmax.reduce(values, axis=1)})
        alarms = np.asarray(table["alarm"]) if "alarm" in table.column_names else np.zeros(count, bool)
        if "pc2" in table.column_names:
            places = np.column_stack([np.asarray(table[name], float) for name in ("pc1", "pc2")])
            chosen = np.random.default_rng(self.rows).random(count) * self.total
            self._keep(normal=places[~alarms & (chosen < _MAPPED_ROWS)])
            self._keep(alarmed=places[alarms & (chosen < _ALARM_SHARE * _MAPPED_ROWS)])
        if "alarm" in table.column_names:
            self._follow(table, alarms, stamps)
        self.rows += count

    def finish(self) -> None:
        self._rank([self._open] if self._open else [])

    def _keep(self, **arrays: Array) -> None:
        for name, values in arrays.items():
            self._parts.setdefault(name, []).append(values.copy())

    def _follow(self, table: pa.Table, alarms: Array, stamps: Array) -> None:
        spans = np.flatnonzero(np.diff(alarms, prepend=False, append=False)).reshape(-1, 2)
        going_on, self._open, score = self._open, None, np.asarray(table["score"], float)
        ended = [going_on] if going_on and not alarms[0] else []
        self.alarms += int(alarms.sum())
        self.n_incidents += len(spans) - bool(going_on and alarms[0])
        # Only the longest can be shown, and the first and last may be parts of longer ones.
        peaks = np.fmax.reduceat(score, spans[:, 0]) if len(spans) else np.empty(0)
        lengths = spans[:, 1] - spans[:, 0]
        longest = np.lexsort((peaks, lengths, _stands_out(lengths, peaks)))[-_INCIDENTS:].tolist()
        for first, stop in spans[sorted({0, *longest, len(spans) - 1})].tolist() if len(spans) else ():
            run = going_on if going_on and first == 0 else Run(self.rows + first, stamps[first])
            run.end, run.rows, run.peak = (
                stamps[stop - 1],
                run.rows + stop - first,
                max(run.peak, score[first:stop].max()),
            )
            own = pa.table(
                {"named": table["top_features"][first:stop], "score": np.fmin(score[first:stop], _MOST_SCORE)}
            )
            for named in own.drop_null().group_by("named", use_threads=False).aggregate([("score", "sum")]).to_pylist():
                run.blamed[named["named"]] = run.blamed.get(named["named"], 0) + named["score_sum"]
            if stop == len(alarms):
                self._open = run
            else:
                ended.append(run)
        self._rank(ended)

    def _rank(self, runs: list[Run]) -> None:
        runs = [run for run in runs if _stands_out(run.rows, run.peak)]
        self.incidents = heapq.nlargest(_INCIDENTS, self.incidents + runs, key=lambda run: (run.rows, run.peak))


def digest_of(url: str, options: StorageOptions, key: tuple[str, str] | None) -> Digest:
    """With `key`, a column and a value, only of the rows that have that value there."""
    with reaching(url, InputError):
        scores = _Scores(url, options, key)
        total = sum(map(len, scores.tables(["model_version"]))) if key else scores.dataset.count_rows()
        if not total:
            raise InputError(f"{shown(url)} has no rows{f' of the key {key[1]!r}' if key else ''}. Give another file.")
        digest, held = Digest(total), list[pa.Table]()
        wanted = [scores.time, *STATISTICS, "pc1", "pc2", *_TYPES]
        for table in scores.tables([name for name in wanted if name in scores.dataset.schema.names]):
            held.append(table)
            if (count := sum(map(len, held))) >= max(digest.step, _TABLE_ROWS):
                rows, whole = pa.concat_tables(held), count - count % digest.step
                digest.add(rows[:whole], scores.time)
                held = [rows[whole:]]
        if sum(map(len, held)):
            digest.add(pa.concat_tables(held), scores.time)
        digest.finish()
    return digest


class _Scores:
    def __init__(self, url: str, options: StorageOptions, key: tuple[str, str] | None) -> None:
        fs, path = filesystem(url, options)
        types = (
            _TYPES | dict.fromkeys([*STATISTICS, "pc1", "pc2"], pa.float64()) | ({key[0]: pa.string()} if key else {})
        )
        as_csv = pyarrow.dataset.CsvFileFormat(
            pyarrow.csv.ParseOptions(newlines_in_values=True),
            convert_options=pyarrow.csv.ConvertOptions(column_types=types),
        )
        self.dataset = pyarrow.dataset.dataset(path, None, as_csv if table_suffix(url) == ".csv" else "parquet", fs)
        schema, self._key = self.dataset.schema, key
        if lacking := [name for name in ("spe", "model_version", *(key or ())[:1]) if name not in schema.names]:
            raise InputError(f"{shown(url)} lacks {listed(lacking)}. Give the --out of `run`, `monitor` or `score`.")
        self.time: str | None = next((column.name for column in schema if pa.types.is_timestamp(column.type)), None)

    def tables(self, columns: list[Any]) -> Iterator[pa.Table]:
        for batch in self.dataset.to_batches(
            [*columns, *(self._key or ())[:1]], batch_readahead=2, fragment_readahead=1
        ):
            table = pa.table(batch)
            if self._key is not None:
                keys = readable(table[self._key[0]])
                own = [value for value in keys.unique().to_pylist() if key_text(value) == key_text(self._key[1])]
                table = table.filter(pc.is_in(keys, pa.array(own, keys.type)))
            yield table
