"""`demo`: generated sensors through streamz and Dask to a store, with one fault planted."""

import time

import numpy as np
import pyarrow as pa
import streamz

from hybridpca.cli.display import counted, results
from hybridpca.cli.reporting import write_report
from hybridpca.core.model import Model
from hybridpca.redaction import shown
from hybridpca.sinks.files import FileSink
from hybridpca.store.snapshots import load_model
from hybridpca.stream.nodes import Batch, ScoredBatch
from hybridpca.stream.output_rows import OutputRows
from hybridpca.windows.window import Window

_SENSORS, _CAUSES, _PARTITIONS = 200, 8, 2
_ROWS_A_SECOND, _SECONDS = 200, 600
_FAULT_SECONDS, _FAULTY_SENSOR, _FAULT_SIZE = range(425, 435), 17, 4.0
_START = np.datetime64("2026-05-01T10:00:00", "ms")


def run_demo(store: str) -> None:
    results.print(
        f"Ten minutes of {_SENSORS} generated sensors, driven by {_CAUSES} hidden causes, arrive in {_PARTITIONS} "
        f"partitions.\nSensor {_FAULTY_SENSOR} reads too high for {len(_FAULT_SECONDS)} s from 10:07:05.\n"
    )
    began = time.monotonic()
    scored: list[ScoredBatch] = []
    source = streamz.Stream()
    with source.rescale(_PARTITIONS).windowed_pca(
        _CAUSES, Window("2min", "1min"), standardize=True, monitor=True
    ) as node:
        node.sink_to_snapshots(store)
        node.sink(_show)
        node.scores.sink(scored.append)
        rng = np.random.default_rng(0)
        mixing, levels = rng.normal(size=(_CAUSES, _SENSORS)), rng.uniform(10, 100, _SENSORS)
        for second in range(_SECONDS):
            causes, noise = (
                rng.normal(size=(_ROWS_A_SECOND, _CAUSES)),
                rng.normal(size=(_ROWS_A_SECOND, _SENSORS)),
            )
            rows = levels + causes @ mixing + 0.2 * noise
            rows[:, _FAULTY_SENSOR] += _FAULT_SIZE * (second in _FAULT_SECONDS)
            times = _START + (1000 * (second + np.arange(_ROWS_A_SECOND) / _ROWS_A_SECOND)).astype("timedelta64[ms]")
            source.emit(Batch(rows, times, partition=second % _PARTITIONS, ids=np.full(_ROWS_A_SECOND, second)))
            # Real sensors leave time for the solves. At full speed, one model would score many minutes.
            time.sleep(0.003)

    alarms = np.concatenate([batch.alarm for batch in scored])
    faulty = np.isin(np.concatenate([np.asarray(batch.ids) for batch in scored]), _FAULT_SECONDS)
    results.print(f"\nScored {counted(len(alarms), 'row')} in {time.monotonic() - began:.1f} s.")
    results.print(
        f"Alarms: {alarms[faulty].mean():.1%} of the faulty rows, {alarms[~faulty].mean():.1%} of the others."
    )
    results.print(f"A consumer loads {load_model(store)!r}.")
    results.print(f"Next: hybridpca inspect {shown(store)}\n")
    _report(scored, store)


def _report(scored: list[ScoredBatch], store: str) -> None:
    scores, output = f"{store.rstrip('/')}/scores.parquet", OutputRows(_CAUSES, alarms=True)
    with FileSink(scores) as sink:
        sink.write(pa.concat_tables(output.table(pa.table({"time": batch.times}), batch) for batch in scored))
    write_report(store, scores, f"{store.rstrip('/')}/report.html", None, None, None)


def _show(model: Model) -> None:
    start, end = (str(bound)[11:16] for bound in (model.window_start, model.window_end))
    results.print(
        f"{start} to {end}  version {model.version:<3} {model.n_samples:>6,} rows  "
        f"{model.n_components} components keep {model.explained_variance_ratio.sum():.1%}"
    )
