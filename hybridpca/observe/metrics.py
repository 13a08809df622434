"""A job's metrics, served to Prometheus."""

import time
from functools import cache
from typing import Any

import numpy as np
from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server

from hybridpca.core.model import Model
from hybridpca.core.rows import Array
from hybridpca.core.scoring import Scores
from hybridpca.errors import SettingError, require_count
from hybridpca.observe.series import Series

# Further workers and groups share one label.
_MOST_LABELLED = 64


@cache
def _seconds_a_tick(dtype: np.dtype[Any]) -> float:
    return float(np.ones((), np.int64).view(dtype).astype("datetime64[ns]").view(np.int64)) / 1e9


class Metrics(Series):
    """Serves one job's metrics at http://host:port/metrics, until `close`. Port 0 takes a free one."""

    def __init__(self, port: int, host: str = "127.0.0.1") -> None:
        require_count("The metrics port", port, least=0)
        super().__init__()
        self._groups: dict[int, int] = {}
        registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        try:
            self._server, _ = start_http_server(port, host, registry)
        except (OSError, OverflowError) as error:
            raise SettingError(f"Metrics cannot be served at {host}:{port} ({error}). Choose another port.") from None
        self.port: int = self._server.server_port

    def __enter__(self) -> Metrics:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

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
            seconds = times[:1].view(np.int64).item() * _seconds_a_tick(times.dtype)
            self.observe("row_age_seconds", max(time.time() - seconds, 0))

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
