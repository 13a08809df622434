"""Workers whose tasks are timed, each from being submitted until its result is there."""

from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

from hybridpca.cluster.workers import Ref, Resident, Workers
from hybridpca.core.meter import Meter
from hybridpca.core.tiling import Tiling

# By the name of a task, or of a resident's method. Others only move data.
_STAGES = {
    **dict.fromkeys(["read_split", "read"], "read"),
    **dict.fromkeys(["score_block", "score"], "score"),
    **dict.fromkeys(["summarise_block", "fold_block"], "summarise"),
    **dict.fromkeys(["merge", "join"], "merge"),
    **dict.fromkeys(["on_keys", "run_round"], "keys"),
}


class MeteredWorkers:
    def __init__(self, workers: Workers, meter: Meter) -> None:
        self.hosts, self.room, self.inline = workers.hosts, workers.room, workers.inline
        self._workers: Workers = workers._workers if isinstance(workers, MeteredWorkers) else workers
        self._meter = meter
        meter.set("workers", len(self.hosts))

    def put(self, value: object, worker: int) -> Ref:
        return self._workers.put(value, worker)

    def submit(self, task: Callable[..., object], *args: object, worker: int) -> Ref:
        began, ref = monotonic(), self._workers.submit(task, *args, worker=worker)
        if stage := _STAGES.get(getattr(task, "__name__", "")):

            def note(_: object = None) -> None:
                self._meter.observe("stage_seconds", monotonic() - began, stage)

            note() if self.inline else ref.add_done_callback(note)
        return ref

    def wait(self, ref: Ref) -> None:
        self._workers.wait(ref)

    def fetch(self, ref: Ref) -> Any:
        return self._workers.fetch(ref)

    def on_covariance(
        self, task: Callable[..., Any], tiles: Sequence[Ref], tiling: Tiling, *refs: Ref, worker: int
    ) -> Any:
        return self._workers.on_covariance(task, tiles, tiling, *refs, worker=worker)

    def settle(self, make: Callable[[], object], worker: int) -> Resident:
        return _MeteredResident(self._workers.settle(make, worker), self._meter)

    def newcomers(self) -> bool:
        return self._workers.newcomers()

    def close(self) -> None:
        self._meter.set("workers", 0)
        self._workers.close()


class _MeteredResident:
    def __init__(self, resident: Resident, meter: Meter) -> None:
        self._resident, self._meter = resident, meter

    def call(self, method: str, *args: object) -> Any:
        if method not in _STAGES:
            return self._resident.call(method, *args)
        with self._meter.timing(_STAGES[method]):
            return self._resident.call(method, *args)

    def submit(self, method: str, *args: object) -> Ref:
        return self._resident.submit(method, *args)
