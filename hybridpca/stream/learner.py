"""From blocks of rows to one model for each window."""

import math
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import NamedTuple

from hybridpca.cluster.tally import Placed, Site, Tally
from hybridpca.cluster.workers import Ref
from hybridpca.core.accuracy import next_budget
from hybridpca.core.model import Model
from hybridpca.core.moments import blend
from hybridpca.core.rows import Array, Names
from hybridpca.stream.lanes import Crew
from hybridpca.stream.plan import Plan
from hybridpca.windows.panes import Contents, Panes
from hybridpca.windows.refresh import Refresh

_QUEUED_WINDOWS = 4


class _Request(NamedTuple):
    start: int
    end: int
    refreshed_at: int | None
    n_rows: int
    panes: list[Placed]
    samples: list[Ref]


class Learner:
    """Keeps the panes, and solves windows in order in the background.

    `publish` gives a model its version and hands it on. Only then does the model score rows.
    """

    def __init__(
        self,
        plan: Plan,
        width: int,
        names: Names | None,
        crew: Crew,
        groups: list[list[int]],
        publish: Callable[[Model], Model],
    ) -> None:
        plan.spec.most_components(width)
        self._plan = plan
        self._names = names
        self._workers = crew.workers
        self._publish = publish
        window = plan.window
        most_rows = window.size if window.by_count and not plan.decay else math.inf
        site = self._site = Site(crew.workers, groups, width, plan.spec, window.size // window.pane, most_rows)
        self.lane = crew.lane("models", _QUEUED_WINDOWS)
        self.panes = Panes(plan.window, lambda: Tally(site))
        self.refresh = Refresh(plan.refresh_every)
        self.thin_windows = 0
        # The first and the last model that were asked for, and the last that is ready.
        self.first: Future[Model] | None = None
        self.promised: Future[Model] | None = None
        self.newest: Model | None = None
        self._last_refresh: tuple[int, int] | None = None
        self._budget_before: int | None = None
        # Only the lane touches these.
        self._previous = plan.init
        self._decayed: Placed | None = None

    def close_windows(self, until: int) -> None:
        """Ask for the model of each window that ends at or before the tick `until`."""
        for contents in self.panes.close(until):
            if self._request(contents, None):
                self.refresh.reset()
            else:
                self.thin_windows += 1

    def refresh_if_due(self, reached: int) -> None:
        """Ask for a model of the oldest open window as it stands, with rows seen up to the tick `reached`."""
        if self.refresh.due:
            self.refresh.reset()
            if contents := self.panes.oldest():
                state = (contents.end, sum(pane.count for pane in contents.panes))
                if state != self._last_refresh:
                    self._request(contents, min(reached, contents.end))
                self._last_refresh = state

    def provisional(self, rows: Array) -> Future[Model]:
        """A model of the stream's first rows, which is not published."""
        # Exact and apart, so that it takes no turn from a sketch's seeds.
        site = Site(self._workers, [[0]], rows.shape[1], replace(self._plan.spec, solver="exact"), 0, len(rows))
        tally = Tally(site)
        tally.add(0, self._workers.put(rows, 0), slice(None), len(rows))
        return self.lane.submit(self._solve, site.gather([tally])[0], tally.sample)

    def _request(self, contents: Contents[Tally], refreshed_at: int | None) -> bool:
        count = sum(pane.count for pane in contents.panes)
        if count < self._plan.fewest_rows:
            return False
        panes = self._site.gather(contents.panes, dense=bool(self._plan.decay))
        samples = [part for pane in contents.panes for part in pane.sample]
        self._adapt_sketch()
        self.promised = self.lane.submit(
            self._learn, _Request(contents.start, contents.end, refreshed_at, count, panes, samples)
        )
        self.first = self.first or self.promised
        return True

    def _adapt_sketch(self) -> None:
        """Size the sketch by the last model but one. Taking whichever is ready would make the result vary."""
        site, before = self._site, self._budget_before
        self._budget_before = site.budget
        if before is not None and self.promised is not None:
            site.budget = next_budget(site.spec, before, self.promised.result().accuracy)

    def _learn(self, request: _Request) -> Model:
        if self.newest is not None and request.n_rows <= self.newest.n_components:
            self.thin_windows += 1
            return self.newest
        moments = self._with_decay(self._site.merge(request.panes))
        if self._plan.decay and request.refreshed_at is None:
            self._decayed = moments
        bound = self._plan.window.bound
        model = replace(
            self._solve(moments, request.samples),
            window_start=bound(request.start),
            window_end=bound(request.end),
            refreshed_at=None if request.refreshed_at is None else bound(request.refreshed_at),
        )
        self.newest = self._publish(model)
        return self.newest

    def _with_decay(self, window: Placed) -> Placed:
        if self._decayed is None:
            return window
        home = self._decayed.worker
        # Dask forgets the history of a task that has scattered input. This chain would otherwise grow for ever.
        decay = self._workers.put(self._plan.decay, home)
        tiles = zip(self._decayed.parts, window.parts, self._site.homes(home), strict=True)
        return Placed(home, [self._workers.submit(blend, old, new, decay, worker=at) for old, new, at in tiles])

    def _solve(self, summary: Placed, samples: list[Ref]) -> Model:
        self._previous = replace(self._site.solve(summary, self._previous, samples), feature_names=self._names)
        return self._previous
