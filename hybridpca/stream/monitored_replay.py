"""A replay in which each stretch of rows is scored first, and learned only as far as the monitor allows."""

from collections.abc import Callable
from concurrent.futures import Future
from operator import getitem
from typing import Any

import numpy as np

from hybridpca.cluster.workers import Ref
from hybridpca.core.model import Model
from hybridpca.core.rows import Array
from hybridpca.sources.reading import Loaded
from hybridpca.stream.monitor import Monitor, Rows
from hybridpca.stream.replay import Replay
from hybridpca.stream.scorer import Scorer, Stretch, VersionedScores


class MonitoredReplay(Replay):
    def __init__(self, monitor: Monitor, scorer: Scorer, stamps: Callable[[Loaded, int], Array], *replay: Any) -> None:
        """`stamps` gives the times or numbers of a block's rows, from the number of rows before it."""
        super().__init__(*replay)
        self._monitor = monitor
        self._scorer = scorer
        self._stamps = stamps

    def _most_rows(self, ticks: Array) -> int:
        return self._monitor.rows_to_judge(ticks)

    def _teach(
        self, block: Loaded, rows: slice, ticks: Array, model: Future[Model] | None, quiet: int
    ) -> tuple[VersionedScores | None, list[Ref]]:
        own = block._replace(labels=block.labels[rows], n_rows=len(ticks))
        monitor, stamps = self._monitor, self._stamps(own, self.rows + rows.start)
        monitor.requests.poll()
        monitor.begin(ticks, stamps)
        if (model := self._learner.promised or model) is None:
            return super()._teach(block, rows, ticks, model, quiet)
        scores = self._scorer.score_now(block.worker, block.rows, Stretch(rows, model, quiet))

        def values(chosen: Array) -> Array:
            workers = self._workers
            return np.asarray(
                workers.fetch(workers.submit(getitem, block.rows, rows.start + chosen, worker=block.worker))
            )

        verdict = monitor.judge(model.result(), scores, Rows(values, ticks, stamps, np.arange(len(ticks)) < quiet))
        if self._score is None:
            self._learner.meter.scored(verdict.scores)
        pane, tasks = self._learner.panes.at(int(ticks[0])), []
        if len(chosen := np.flatnonzero(verdict.learned)):
            tasks += pane.learned.add(block.worker, block.rows, rows.start + chosen, len(chosen))
        if len(chosen := np.flatnonzero(verdict.doubted)):
            tasks += pane.doubted.add(block.worker, block.rows, rows.start + chosen, len(chosen))
        monitor.act()
        return verdict.scores, tasks
