"""Windowed learning over rows in time order, each scored by the last model from before it."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future

import numpy as np

from hybridpca.cluster.workers import Ref, Workers
from hybridpca.core.model import Model
from hybridpca.core.rows import Array
from hybridpca.errors import TooFewRowsError
from hybridpca.sources.reading import Loaded, ticks_of
from hybridpca.store.state import State, fields_of, set_fields
from hybridpca.stream.lanes import InFlight, done
from hybridpca.stream.learner import Learner
from hybridpca.stream.plan import Plan
from hybridpca.stream.scorer import Stretch, VersionedScores
from hybridpca.stream.versions import Versions
from hybridpca.windows.watermark import AFTER_ALL

Score = Callable[[Loaded, list[Stretch]], None]


class Replay:
    """Which model scores a row follows from the rows alone, so the output does not depend on the workers."""

    _SAVED = ("rows", "_unscored_rows")

    def __init__(
        self,
        plan: Plan,
        learner: Learner,
        workers: Workers,
        in_flight: InFlight,
        versions: Versions,
        score: Score | None,
        read_again: Callable[[], Iterator[Loaded]],
    ) -> None:
        """`read_again` gives the blocks from the start: those before the first model are not kept."""
        self.rows = 0
        self._plan = plan
        self._learner = learner
        self._workers = workers
        self._in_flight = in_flight
        self._score = score
        self._read_again = read_again
        self._first = done(versions.adopt(plan.init)) if plan.init and (score or plan.watch) else None
        self._unscored_rows = 0

    def saved(self) -> State:
        return fields_of(self, *self._SAVED)

    def restore(self, state: State) -> None:
        """After the learner."""
        set_fields(self, state, *self._SAVED)
        self._first = self._first or self._learner.first

    def take(self, block: Loaded, interrupted: Callable[[], bool]) -> None:
        """All of the block or, if `interrupted`, some of its first rows."""
        count, stretches = self._learn(block, interrupted)
        if self._score is not None and self._first is None:
            self._unscored_rows += count
        elif self._score is not None:
            self._score_earlier()
            self._score(block.cut(self._workers, 0, count), stretches)

    def finish(self) -> None:
        self._close_windows(AFTER_ALL)
        self._in_flight.drain()
        self._learner.lane.drain()
        if self._learner.promised is None and not (self._plan.watch and self._first and self.rows):
            raise TooFewRowsError(
                f"No window of the {self.rows:,} rows has the {self._plan.fewest_rows} that a model takes. "
                "Choose a longer window or fewer components."
            )
        self._score_earlier()

    def _learn(self, block: Loaded, interrupted: Callable[[], bool]) -> tuple[int, list[Stretch]]:
        learner, window = self._learner, self._plan.window
        ticks: Array = np.arange(self.rows, self.rows + block.n_rows) if window.by_count else ticks_of(block.labels)
        if block.flaws.missing:
            learner.expect_gaps()
        models, start = [], 0
        tasks: list[Ref] = []
        while start < block.n_rows and not (start and interrupted()):
            tick = int(ticks[start])
            self._close_windows(tick)
            pane_end = int(np.searchsorted(ticks, tick - tick % window.pane + window.pane))
            stop = min(pane_end, start + learner.refresh.rows_left)
            stop = start + self._most_rows(ticks[start:stop])
            model, quiet = learner.promised or self._first, min(max(block.unready, start), stop) - start
            scores, added = self._teach(block, slice(start, stop), ticks[start:stop], model, quiet)
            # A model has seen the rows from before it, so they raise no alarm.
            models.append((slice(start, stop), model, quiet if model else stop - start, scores))
            tasks = added or tasks
            learner.refresh.count(stop - start)
            reached = int(ticks[stop - 1]) + 1
            if window.by_count:
                self._close_windows(reached)
            learner.refresh_if_due(reached)
            self._first = self._first or learner.first
            start = stop
        self._in_flight.add(tasks)
        self.rows, first = self.rows + start, self._first
        return start, [Stretch(rows, model or first, quiet, made) for rows, model, quiet, made in models if first]

    def _most_rows(self, ticks: Array) -> int:
        """How many of the next rows of a pane may be taken together."""
        return len(ticks)

    def _teach(
        self, block: Loaded, rows: slice, ticks: Array, model: Future[Model] | None, quiet: int
    ) -> tuple[VersionedScores | None, list[Ref]]:
        """Add rows of one pane to it. Returns their scores, if that took scoring them, and the tasks."""
        tally, count = self._learner.panes.at(int(ticks[0])).learned, len(ticks) - quiet
        return None, tally.add(block.worker, block.rows, slice(rows.start + quiet, rows.stop), count) if count else []

    def _close_windows(self, until: int) -> None:
        self._learner.close_windows(until)
        self._first = self._first or self._learner.first

    def _score_earlier(self) -> None:
        blocks = self._read_again() if self._unscored_rows else iter(())
        while self._unscored_rows and self._score is not None and self._first is not None:
            block = next(blocks).cut(self._workers, 0, self._unscored_rows)
            self._score(block, [Stretch(slice(None), self._first, block.n_rows)])
            self._unscored_rows -= block.n_rows
