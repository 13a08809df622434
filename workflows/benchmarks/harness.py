"""Data, timing and tables that the benchmarks share."""

import gc
import logging
import threading
import time
from collections.abc import Callable
from contextlib import contextmanager, suppress

import numpy as np
import psutil
import streamz

from hybridpca import Batch
from tests import support

BARE = "bare `X.T @ X`"
COMPONENTS = 50
START = np.datetime64("2026-01-01T00:00", "us")


def generated(rows: int, width: int, dtype=np.float32, seed: int = 0) -> np.ndarray:
    """Gaussian rows around a mean of 5, whose variances fall as 1/i along random directions."""
    rng = np.random.default_rng(seed)
    mixing = np.linalg.qr(rng.standard_normal((width, width)))[0] / np.sqrt(np.arange(1, width + 1))[:, None]
    mixing, X = mixing.astype(dtype), np.empty((rows, width), dtype)
    for start in range(0, rows, 10_000):
        block = X[start : start + 10_000]
        np.matmul(rng.standard_normal(block.shape, dtype), mixing, out=block)
        block += 5
    return X


def covariance_of(X: np.ndarray) -> np.ndarray:
    mean = X.mean(axis=0, dtype=float)
    return sum((block := rows - mean).T @ block for rows in np.array_split(X, 50)) / len(X)


def captured(model, covariance: np.ndarray) -> float:
    """The variance along a model's components, as a share of that along the exact ones."""
    best = np.linalg.eigvalsh(covariance)[-model.n_components :].sum()
    return np.trace(model.components @ covariance @ model.components.T) / best


def bare(X: np.ndarray) -> tuple[int, Callable[[], object]]:
    return len(X), lambda: X.T @ X


def seconds(job: Callable[[], object]) -> float:
    gc.collect()
    # Idle BLAS threads spin for a while, and would slow the next contender.
    time.sleep(0.2)
    began = time.perf_counter()
    job()
    return time.perf_counter() - began


def race(jobs: dict[str, tuple[int, Callable[[], object]]], rounds: int = 3) -> dict[str, float]:
    """Rows a second of each (rows, job): the best of several rounds, in which the jobs take turns."""
    rates = dict.fromkeys(jobs, 0.0)
    for _ in range(rounds):
        for name, (rows, job) in jobs.items():
            rates[name] = max(rates[name], rows / seconds(job))
    return rates


def stream(X, window, batch_rows=256, rows_a_minute=50_000, embedded=True, scored=False, passes=1, **options):
    """Send `X` through streamz in two partitions, from building the pipeline to its flush. Returns the models."""
    source = streamz.Stream()
    node = (source.rescale(2) if embedded else source).windowed_pca(min(COMPONENTS, X.shape[1] // 2), window, **options)
    models = []
    sinks = [node.sink(models.append), *([node.scores.sink(len)] if scored else [])]
    offsets = np.arange(len(X)) * (60_000_000 / rows_a_minute)
    for lap in range(passes):
        times = START + (offsets + lap * len(X) * 60_000_000 / rows_a_minute).astype("timedelta64[us]")
        for turn, start in enumerate(range(0, len(X), batch_rows)):
            source.emit(Batch(X[start : start + batch_rows], times[start : start + batch_rows], turn % 2))
    node.flush()
    # Otherwise streamz keeps the pipeline, and through its last batch all of X.
    for sink in sinks:
        sink.destroy()
    return models


@contextmanager
def peak_growth(pid: int | None = None):
    """Yields a list whose one entry ends as the peak growth of a process's resident memory, in bytes."""
    gc.collect()
    process, finished, peak = psutil.Process(pid), threading.Event(), [0]
    before = process.memory_info().rss

    def watch():
        with suppress(psutil.NoSuchProcess):
            while not finished.wait(0.01):
                peak[0] = max(peak[0], process.memory_info().rss - before)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peak
    finally:
        finished.set()
        watcher.join()


def table(title: str, rates: dict[str, float], against: str, unit: str = "Rows a second") -> None:
    print(f"\n### {title}\n\n| | {unit} | Ratio to {against} |\n| --- | ---: | ---: |")
    for name, rate in rates.items():
        print(f"| {name} | {rate:,.{0 if rate >= 100 else 2}f} | {rate / rates[against]:.2f} |", flush=True)
    print()


def verdict(what: str, measured: float, target: float, most: bool = False) -> None:
    met = measured <= target if most else measured >= target
    print(f"- {what}: {measured:.2f}, target {target:g}: {'met' if met else 'MISSED'}", flush=True)


def process_cluster(workers: int, memory_limit: str = "8GB"):
    return support.process_cluster(workers, default=True, memory_limit=memory_limit, silence_logs=logging.ERROR)
