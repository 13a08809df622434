"""How many workers a stream needs, from a few seconds of measurement on this machine."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hybridpca.cluster import memory
from hybridpca.core import blas_threads
from hybridpca.core.accuracy import first_budget
from hybridpca.core.folding import fold
from hybridpca.core.rows import has_gaps
from hybridpca.core.solve import solve_whole
from hybridpca.core.spec import PCASpec
from hybridpca.core.summarise import summarise
from hybridpca.windows.window import TICKS_PER_SECOND, Window

# Wider data is measured at this width, and its costs scaled up.
_MOST_MEASURED_WIDTH = 3000
_MEASURED_VALUES = 1 << 23
# For scheduling, uneven load, and catching up after a pause.
_HEADROOM = 1.5


class Costs(NamedTuple):
    """Seconds on one core."""

    summarise_a_row: float
    fold_a_row: float
    take_a_row: float  # for the driver to check and copy it
    solve: float


class Advice(NamedTuple):
    solver: str
    workers: int  # of one core each
    bytes_each: float
    # The share of its time for which one model keeps the solver busy. Solves run one after another.
    solver_load: float


def measure(width: int, spec: PCASpec, dtype: str) -> Costs:
    measured = min(width, _MOST_MEASURED_WIDTH)
    growth, rng = width / measured, np.random.default_rng(0)
    shape = (2, _MEASURED_VALUES // measured, measured)
    before, rows = (rng.standard_normal(shape, np.float32) / np.sqrt(np.arange(1, measured + 1))).astype(dtype)
    spec = replace(spec, n_components=min(spec.fixed_count, measured)) if spec.fixed_count else spec

    def take() -> None:
        has_gaps(rows)
        np.copyto(before, rows)

    def run() -> Costs:
        previous, moments = solve_whole(summarise(before), spec), summarise(rows)
        return Costs(
            _seconds(lambda: summarise(rows)) / len(rows) * growth**2,
            _seconds(lambda: fold(rows, 16, "auto", (0,))) / len(rows) * growth,
            _seconds(take) / len(rows) * growth,
            _seconds(lambda: solve_whole(moments, spec, previous)) * growth**2,
        )

    with blas_threads.shared_among(blas_threads.current()) as one_core:
        return one_core.submit(run).result()


def advise(costs: Costs, width: int, spec: PCASpec, partitions: int, window: Window, rate: float) -> Advice:
    """For `rate` rows a second. Workers are a multiple of the partitions, so that rescale groups are even."""
    slide_seconds = window.slide / (rate if window.by_count else TICKS_PER_SECOND)
    cores, serial = rate * costs.summarise_a_row, costs.solve
    if budget := first_budget(spec):
        pane_rows = rate * slide_seconds * window.pane / window.slide
        serial += min(budget, pane_rows) * window.slide / window.pane * costs.summarise_a_row
        cores = rate * costs.fold_a_row
    workers = partitions * max(1, math.ceil(_HEADROOM * (cores + serial / slide_seconds) / partitions))
    panes, rows = window.size // window.pane, window.size if window.by_count else math.inf
    needs = memory.needs(spec.tiling(width), panes, memory.Room(workers, math.inf), rows)
    return Advice(spec.solver, workers, needs.matrices + needs.blocks, serial / slide_seconds)


def _seconds(job: Callable[[], object]) -> float:
    times = []
    for _ in range(2):
        began = time.perf_counter()
        job()
        times.append(time.perf_counter() - began)
    return min(times)
