"""A job's metrics, served to Prometheus."""

import threading
import time
from itertools import product
from typing import Any

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, start_http_server

from hybridpca.core.meter import Meter
from hybridpca.core.model import Model
from hybridpca.core.rows import Array
from hybridpca.core.scoring import Scores
from hybridpca.errors import SettingError, require_count
from hybridpca.observe.catalogue import AGES, COUNTERS, GAUGES, HISTOGRAMS, KINDS_OF_STATE, PREFIX, Metric

LOOPBACK = "127.0.0.1"

_BUCKETS = (*(step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)), 3600, 86_400)
# Further workers and groups share one label.
_MOST_LABELLED = 64


class Metrics(Meter):
    """Serves one job's metrics at http://host:port/metrics, until `close`. Port 0 takes a free one."""

    def __init__(self, port: int, host: str = LOOPBACK) -> None:
        require_count("The metrics port", port, least=0)
        self.registry = CollectorRegistry()
        self._families: dict[str, Any] = {}
        self._series: dict[tuple[str, ...], Any] = {}
        self._groups: dict[int, int] = {}
        self._lock = threading.RLock()
        self._times: dict[tuple[str, ...], float] = {}
        ProcessCollector(registry=self.registry)
        for name, metric in COUNTERS.items():
            # A rate needs the 0 before the first count.
            for labels in product(*(KINDS_OF_STATE if label == "kind" else () for label in metric.labels)):
                self.add(name, 0, *labels)
        try:
            self._server, _ = start_http_server(port, host, self.registry)
        except (OSError, OverflowError) as error:
            raise SettingError(f"Metrics cannot be served at {host}:{port} ({error}). Choose another port.") from None
        self.port: int = self._server.server_port

    def __enter__(self) -> "Metrics":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def add(self, name: str, amount: float, *labels: str) -> None:
        self._of(name, *labels).inc(amount)

    def set(self, name: str, value: float, *labels: str) -> None:
        self._of(name, *labels).set(value)
        if name in AGES:
            new, self._times[name, *labels] = (name, *labels) not in self._times, value
            if new:
                self._of(AGES[name][0], *labels).set_function(lambda: time.time() - self._times[name, *labels])

    def observe(self, name: str, seconds: float, *labels: str) -> None:
        self._of(name, *labels).observe(seconds)

    def regrouped(self, groups: list[list[int]]) -> None:
        self._groups = {worker: number for number, group in enumerate(groups) for worker in group}

    def dealt(self, worker: int, rows: int) -> None:
        numbers = self._groups.get(worker, 0), worker
        self.add("worker_rows", rows, *(str(n) if n < _MOST_LABELLED else "others" for n in numbers))

    def scored(self, scores: Scores) -> None:
        self.add("rows_out", len(scores.spe))
        if alarms := int(np.count_nonzero(scores.alarm)):
            self.add("rows_alarmed", alarms)
        error = float(scores.spe.sum())
        self.add("scored_error", error if error < np.inf else float(scores.spe[np.isfinite(scores.spe)].sum()))

    def passed(self, arrived: float, times: Array | None = None) -> None:
        self.observe("latency_seconds", time.monotonic() - arrived)
        if times is not None:
            self.observe(
                "row_age_seconds", max(time.time() - int(times[0].astype("datetime64[ms]").view(int)) / 1e3, 0)
            )

    def published(self, model: Model) -> None:
        self.add("models", 1)
        self.add("unconverged_models", model.convergence.method == "unconverged")
        self.set("features", model.n_features)
        self.set("components", model.n_components or model.n_outputs)
        figures = {
            ("condition_number", "whole"): model.condition,
            ("condition_number", "kept"): model.kept_condition,
            ("rank",): model.rank,
            ("variance_kept_ratio",): model.explained_variance_ratio.sum(),
            ("reconstruction_error",): model.residual_variance,
            ("drift_degrees",): model.drift,
            ("solver_iterations",): model.convergence.iterations,
            ("solver_residual",): model.convergence.residual,
        }
        for (name, *labels), value in figures.items() if model.n_components else ():
            if value is not None:
                self.set(name, value, *labels)

    def _of(self, *key: str) -> Any:
        """A series is made when it is first used, so that a gauge never shows a 0 that nobody measured."""
        if (series := self._series.get(key)) is None:
            with self._lock:
                name, *labels = key
                family = self._families[name] = self._families.get(name) or self._family(name)
                series = self._series[key] = family.labels(*labels) if labels else family
        return series

    def _family(self, name: str) -> Any:
        ages = {age: Metric(meaning, GAUGES[of].labels) for of, (age, meaning) in AGES.items()}
        if name in HISTOGRAMS:
            return Histogram(PREFIX + name, *HISTOGRAMS[name], registry=self.registry, buckets=_BUCKETS)
        kind, metric = (Counter, COUNTERS[name]) if name in COUNTERS else (Gauge, (GAUGES | ages)[name])
        return kind(PREFIX + name, *metric, registry=self.registry)
