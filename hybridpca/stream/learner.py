"""From blocks of rows to one model for each window."""

import math
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import NamedTuple, Protocol

from hybridpca.cluster.site import Placed, SamplePart, Site
from hybridpca.cluster.tally import Tally
from hybridpca.core.accuracy import next_budget
from hybridpca.core.features import Features
from hybridpca.core.model import Model
from hybridpca.core.moments import blend
from hybridpca.core.rows import Array, has_gaps
from hybridpca.store.state import Part, State, fields_of, set_fields
from hybridpca.stream.lanes import Crew, done
from hybridpca.stream.pane import Pane
from hybridpca.stream.plan import Plan
from hybridpca.stream.stream_limits import Evidence, StreamLimits
from hybridpca.windows.panes import Contents, Panes
from hybridpca.windows.refresh import Refresh

_QUEUED_WINDOWS = 4


class Handover(NamedTuple):
    """From a monitor, for the model that is being asked for."""

    # The statistics that its models have given since the last one, and whether those rows all count as normal.
    watched: list[tuple[Model, Array]]
    believed: bool = False
    afresh: bool = False  # whether this is the first model of a new normal


class _Request(NamedTuple):
    start: int
    end: int
    refreshed_at: int | None
    n_rows: int
    panes: list[Placed]
    evidence: Evidence
    strays: Array | float
    handover: Handover


class Guard(Protocol):
    """A monitor, as the learner sees it."""

    def allows(self, contents: Contents[Pane]) -> bool: ...

    def hand_over(self) -> Handover: ...

    def asked(self, model: Future[Model]) -> None: ...


class Learner:
    """Keeps the panes, and solves windows in order in the background.

    `publish` gives a model its version and hands it on. Only then does the model score rows.
    """

    _SAVED = ("_last_refresh", "_budget_before")

    def __init__(
        self,
        plan: Plan,
        n_features: int,
        features: Features,
        crew: Crew,
        groups: list[list[int]],
        publish: Callable[[Model], Model],
    ) -> None:
        width = self.width = plan.spec.lagged_width(n_features)
        plan.spec.most_components(width)
        self._plan = plan
        self._features = features
        self._workers, self.meter = crew.workers, crew.meter
        self._publish = publish
        window = plan.window
        most_rows = window.size if window.by_count and not plan.decay else math.inf
        site = self._site = Site(
            crew.workers, groups, width, plan.spec, window.size // window.pane, most_rows, crew.meter
        )
        # A row may get its gaps from those before it.
        site.expects_gaps = plan.spec.lags > 0
        self.lane = crew.lane("models", _QUEUED_WINDOWS)
        self.panes: Panes[Pane] = Panes(plan.window, lambda: Pane(self._new_tally))
        self.guard: Guard | None = None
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
        self._saved_decayed: list[Part] = []
        self._limits = StreamLimits(site)

    def makes_the_like_of(self, model: Model) -> bool:
        own = self._plan.spec.method, self._plan.spec.lags, self.width, self._features.names
        return own == (model.method, model.lags, len(model.mean), model.feature_names)

    def expect_gaps(self) -> None:
        """Call before rows with gaps are added to a pane."""
        self._site.expects_gaps = True

    def saved(self) -> State:
        """As it will be when the models that have been asked for are ready."""
        return fields_of(self, *self._SAVED) | {
            "panes": [(start, pane.saved()) for start, pane in self.panes.items()],
            "next_end": self.panes.next_end,
            "rows_to_refresh": self.refresh.rows_left,
            "site": fields_of(self._site, *Site.SAVED),
            "models": self.lane.submit(self._saved_models),
        }

    def restore(self, state: State, adopt: Callable[[Model], Model]) -> None:
        """`adopt` sees to it that the store has the last model."""
        set_fields(self, state, *self._SAVED)
        for start, pane in state["panes"]:
            self.panes.at(start).restore(pane)
        self.panes.next_end, self.refresh.rows_left = state["next_end"], state["rows_to_refresh"]
        set_fields(self._site, {"expects_gaps": False} | state["site"], *Site.SAVED)
        models = state["models"]
        self.thin_windows, self._previous = models["thin_windows"], models["previous"]
        self._limits.calibration = replace(self._limits.calibration, parts=models["calibration"])
        if models["decayed"]:
            self._decayed = self._site.restored_summary(models["decayed"], thin=False)
            self._saved_decayed = models["decayed"]
        if models["published"]:
            self.newest = adopt(models["previous"])
            self.first = self.promised = done(self.newest)

    def _saved_models(self) -> State:
        if self._decayed is not None and not self._saved_decayed:
            self._saved_decayed = self._site.saved_summary(self._decayed)
        return fields_of(self, "thin_windows", "_previous") | {
            "published": self.newest is not None,
            "calibration": self._limits.calibration.parts,
            "decayed": self._saved_decayed,
        }

    def close_windows(self, until: int) -> None:
        """Ask for the model of each window that ends at or before the tick `until`."""
        earlier = self.promised
        for contents in self.panes.close(until):
            if self._request(contents, None, earlier):
                self.refresh.reset()
            elif (
                max(sum(pane.count for pane in contents.panes), sum(pane.seen for pane in contents.panes))
                < self._plan.fewest_rows
            ):
                self.thin_windows += 1

    def refresh_if_due(self, reached: int) -> None:
        if self.refresh.due:
            self.refresh_now(reached)

    def refresh_now(self, reached: int) -> None:
        """Ask for a model of the oldest open window as it stands, with rows seen up to the tick `reached`."""
        self.refresh.reset()
        if contents := self.panes.oldest():
            state = (contents.end, sum(pane.count for pane in contents.panes))
            if state != self._last_refresh:
                self._request(contents, min(reached, contents.end), self.promised)
            self._last_refresh = state

    def provisional(self, rows: Array) -> Future[Model]:
        """A model of the stream's first rows, which is not published."""
        # Exact and apart, so that it takes no turn from a sketch's seeds.
        site = Site(self._workers, [[0]], rows.shape[1], replace(self._plan.spec, solver="exact"), 0, len(rows))
        site.expects_gaps = has_gaps(rows)
        self._site.expects_gaps |= site.expects_gaps
        tally = Tally(site)
        tally.add(0, self._workers.put(rows, 0), slice(None), len(rows))
        return self.lane.submit(self._solve, site.gather([tally])[0], tally.sample)

    def _new_tally(self) -> Tally:
        # The panes of a window share one sample's worth of rows.
        return Tally(self._site, sample_share=1 / min(len(self.panes) + 1, self._site.panes))

    def _request(self, contents: Contents[Pane], refreshed_at: int | None, earlier: Future[Model] | None) -> bool:
        """`earlier` is the last model that was asked for before the rows that bring this one about."""
        tallies, guard = [tally for pane in contents.panes for tally in pane.tallies], self.guard
        count = sum(tally.count for tally in tallies)
        if count < self._plan.fewest_rows or (guard is not None and not guard.allows(contents)):
            return False
        if guard is not None and earlier is not None:
            # It is ready unless rows outrun the solves. A monitor would then judge them by a model from long before.
            earlier.result()
        panes = self._site.gather(tallies, dense=bool(self._plan.decay))
        handover = guard.hand_over() if guard else Handover([])
        evidence = Evidence([], [])
        for tally in tallies:
            parts, place = tally.sample, tally.mark_seen()
            evidence.samples.extend(parts)
            evidence.unseen.extend((part, place) for part in parts if place is not None and guard is None)
        strays = sum(pane.strays for pane in contents.panes)
        self._adapt_sketch()
        request = _Request(contents.start, contents.end, refreshed_at, count, panes, evidence, strays, handover)
        self.promised = self.lane.submit(self._learn, request)
        self.first = self.first or self.promised
        if guard is not None:
            guard.asked(self.promised)
        return True

    def _adapt_sketch(self) -> None:
        """Size the sketch by the last model but one. Taking whichever is ready would make the result vary."""
        site, before = self._site, self._budget_before
        self._budget_before = site.budget
        if before is not None and self.promised is not None:
            site.budget = next_budget(site.spec, before, self.promised.result().accuracy)

    def _learn(self, request: _Request) -> Model:
        if self.newest is not None and request.n_rows <= self.newest.n_components and not request.handover.afresh:
            self.thin_windows += 1
            return self.newest
        evidence, limits, before = request.evidence, self._limits, self.newest
        if request.handover.afresh:
            self._decayed, self._saved_decayed = None, []
        weight = 1 if self._decayed is None else 1 - self._plan.decay
        moments = self._with_decay(self._site.merge(request.panes))
        if self._plan.decay and request.refreshed_at is None:
            self._decayed, self._saved_decayed = moments, []
        solved, bound = self._solve(moments, evidence.samples, request.strays), self._plan.window.bound
        if before is not None and solved.empty_rows > 0 and solved.n_samples - solved.empty_rows <= before.n_components:
            self.thin_windows, self._previous = self.thin_windows + 1, before
            return before
        scored = request.handover.watched
        if before is not None and evidence.unseen:
            scored = [(before, limits.score_unseen(before, evidence, moments.worker))]
        limits.note(scored, request.handover.believed)
        model = replace(
            limits.calibrated(solved, moments, evidence.samples, weight, request.handover.afresh),
            window_start=bound(request.start),
            window_end=bound(request.end),
            refreshed_at=None if request.refreshed_at is None else bound(request.refreshed_at),
        )
        self.newest = self._previous = self._publish(model)
        return self.newest

    def _with_decay(self, window: Placed) -> Placed:
        if self._decayed is None:
            return window
        home = self._decayed.worker
        # Dask forgets the history of a task that has scattered input. This chain would otherwise grow for ever.
        decay = self._workers.put(self._plan.decay, home)
        tiles = zip(self._decayed.parts, window.parts, self._site.homes(home), strict=True)
        return Placed(home, [self._workers.submit(blend, old, new, decay, worker=at) for old, new, at in tiles])

    def _solve(self, summary: Placed, samples: list[SamplePart], strays: Array | float = 0) -> Model:
        self._previous = self._site.solve(summary, self._features, self._previous, samples, strays)
        return self._previous
