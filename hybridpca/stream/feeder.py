"""Gathers a live job's rows into rounds, and hands these to the workers to be scored and learned."""

import numpy as np

from hybridpca.cluster.workers import Ref, Workers
from hybridpca.core.buffers import Recycler
from hybridpca.core.rows import Array, working_dtype
from hybridpca.sources.shelves import HeldRows
from hybridpca.stream.batch import Labels
from hybridpca.stream.lanes import InFlight
from hybridpca.stream.learner import Learner
from hybridpca.stream.live_scores import LiveScores, Sent
from hybridpca.stream.rounds import Round
from hybridpca.windows.watermark import BEFORE_ALL


class Feeder:
    def __init__(self, workers: Workers, learner: Learner, scores: LiveScores, pane_ticks: int) -> None:
        self.in_flight = InFlight(workers)
        self._workers = workers
        self._learner = learner
        self._scores = scores
        self._pane_ticks = pane_ticks
        self._round: Round | None = None
        self.recycler = Recycler(2 * len(workers.hosts))

    def free_buffers(self) -> None:
        """streamz keeps a pipeline that has a sink for as long as the process lives."""
        self.recycler = Recycler(0)

    def stage(
        self, rows: Array | HeldRows, ticks: Array, dealt: int | Array, labels: Labels | None, doubted: Array | None
    ) -> None:
        """Rows that a worker holds must have been scored already."""
        dtype, held = working_dtype(rows.dtype), isinstance(rows, HeldRows)
        if self._round and (self._round.kind != (dtype, held) or not self._round.has_room(dealt, len(rows))):
            self.send()
        if labels is not None and not isinstance(rows, HeldRows):
            self._scores.note(rows)
        else:
            self.score_waiting({})
        self._round = self._round or Round(rows.shape[1], dtype, self.recycler, held)
        self._round.add(rows, ticks, dealt, labels, doubted)
        if self._workers.inline:
            self.score_waiting({})

    def score_waiting(self, on_workers: dict[int, Ref]) -> None:
        """Score the round's unscored rows. Blocks that are not yet `on_workers` go on filling, to be learned whole."""
        if self._round is None or not self._round.unscored.labels:
            return
        labels, places_by_worker = self._round.take_unscored()
        sent = []
        for worker, parts in places_by_worker.items():
            places, block = np.concatenate(parts), on_workers.get(worker)
            if block is None and (rows := self._round.blocks[worker].rows) is not None:
                block = self._workers.put(rows[-len(places) :], worker)
            sent.append(Sent(worker, block, places))
        self._scores.submit(sent, labels)

    def send(self, until: int = BEFORE_ALL) -> None:
        """Send the round to the workers, closing windows that end by `until` as soon as they have their rows."""
        if (held := self._round) is None:
            return
        sent = {worker: block.on_worker(self._workers, worker) for worker, block in held.blocks.items()}
        self.score_waiting(sent)
        self._round = None
        pieces = [
            (pane, doubted, worker, selection, count)
            for worker, block in held.blocks.items()
            for doubted in (False, True)
            for pane, selection, count in block.by_pane(self._pane_ticks, doubted)
        ]
        # Dask would drop the task that takes held rows off their shelf, if none of them were learned.
        tasks: dict[int, list[Ref]] = {w: [sent[w]] for w, block in held.blocks.items() if block.rows is None}
        for pane, doubted, worker, selection, count in sorted(pieces, key=lambda piece: piece[0]):
            self._learner.close_windows(min(until, pane))
            held_pane = self._learner.panes.at(pane)
            tasks[worker] = (held_pane.doubted if doubted else held_pane.learned).add(
                worker, sent[worker], selection, count, held.blocks[worker].rows
            )
        for last in tasks.values():
            self.in_flight.add(last)
