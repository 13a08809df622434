"""Decides which scored rows a model may learn, and when a change has become the new normal."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Literal, NamedTuple

import numpy as np

from hybridpca.core.model import Model
from hybridpca.core.rows import Array
from hybridpca.stream.incidents import Alarms, Event, NewNormal, as_bound, silenced
from hybridpca.stream.learner import Handover, Learner
from hybridpca.stream.pane import Pane
from hybridpca.stream.plan import Plan
from hybridpca.stream.rebaseline import RebaselineRequests
from hybridpca.stream.rounds import UNLEARNED
from hybridpca.stream.scorer import VersionedScores, assemble
from hybridpca.stream.sequences import Sequences
from hybridpca.stream.stream_limits import Watched
from hybridpca.windows.changes import Change, Spell
from hybridpca.windows.panes import Contents
from hybridpca.windows.watermark import BEFORE_ALL

# A new normal gets its first model at this many rows for each feature, unless windows are smaller.
_ROWS_A_FEATURE, _LEAST_ROWS = 3, 300
# Changes are one spell if the gaps between them are below this share of the time to acceptance.
_GAP_SHARE = 0.25
# A model of fewer rows has wider limits, through which a fault would slip in.
_LEAST_COVERAGE, _LEAST_KEPT = 0.5, 0.5
# While this share of the sequences is changing, the model stays.
_CHANGING_SHARE = 0.1


class Rows(NamedTuple):
    """What a monitor needs to know of scored rows."""

    values: Callable[[Array], Array]  # of the rows at some places
    ticks: Array
    stamps: Array  # times, or else row numbers
    unready: Array  # those that lack some lags
    partition: int = 0
    keys: Array | None = None


class Verdict(NamedTuple):
    scores: VersionedScores
    learned: Array
    # Within a lasting change. They are summarised apart, in case it becomes the new normal.
    doubted: Array


class Monitor:
    def __init__(
        self, plan: Plan, learner: Learner, requests: RebaselineRequests, report: Callable[[Event], None]
    ) -> None:
        assert plan.watch is not None
        self._plan, self._watch = plan, plan.watch
        self._learner = learner
        self._report = report
        self._alarms = Sequences(lambda *sequence: Alarms(self._watch.smooth, report, *sequence), Alarms.close)
        self._changes = Sequences(lambda *_: Change(plan.spec.false_alarm_rate))
        # The changes that are under way, with the ticks at which they began.
        self._lasting: dict[Change, int] = {}
        self._spell = Spell(int(_GAP_SHARE * self._watch.accept_after))
        self._doubts = False
        self._watched = Watched()
        # A model keeps no rows out until it has seen half a window.
        self._guarding = plan.init is not None
        self._first_tick: int | None = None
        self._reached = BEFORE_ALL
        self._stamp: Any = 0
        self._last_rows = plan.init.n_samples if plan.init else 0
        # After a new normal there are no alarms until a model of it has been asked for, and is ready.
        self._relearning = False
        self._relearned: Future[Model] | None = None
        # The change may only have shown that the limits were too tight. So for a whole slide after it, all rows are
        # learned, and their scores set the limits.
        self._on_trial, self._trial_end = False, BEFORE_ALL
        self.requests = requests
        learner.guard = self

    @property
    def next_acceptance(self) -> int | None:
        """The tick at which the oldest change will have lasted long enough."""
        if not self._lasting:
            return None
        since = min(self._lasting.values())
        return min(since, since if self._spell.since is None else self._spell.since) + self._watch.accept_after

    @property
    def _changing(self) -> bool:
        return len(self._lasting) >= max(_CHANGING_SHARE * len(self._changes.states), 1)

    def trusts(self, model: Model) -> bool:
        awaited = self._relearned
        return not self._relearning and (
            awaited is None or (awaited.done() and model.version >= awaited.result().version)
        )

    def begin(self, ticks: Array, stamps: Array, send_waiting: Callable[[], None]) -> None:
        """Call before rows are scored, with the ticks of those that are in time to be learned."""
        self._stamp = stamps[0]
        self.act(send_waiting)
        self._stamp, pane = stamps[-1], self._plan.window.pane
        if len(ticks):
            self._first_tick = int(ticks.min()) if self._first_tick is None else self._first_tick
            self._reached = max(self._reached, int(ticks.max()) + 1)
        for number, rows in zip(*np.unique(ticks // pane, return_counts=True), strict=True):
            self._learner.panes.at(int(number) * pane).seen += int(rows)

    def judge(self, model: Model, scores: VersionedScores, rows: Rows) -> Verdict:
        trusted, count = self.trusts(model), len(rows.ticks)
        scores = silenced(scores, rows.unready if trusted else np.ones(count, bool))
        alone = scores
        statistics, keys = model.statistics(scores), rows.keys if self._watch.by_key(self._plan.spec) else None
        parts = [
            (alarms.follow(scores.of(own), rows.stamps[own]), own)
            for alarms, own in self._alarms.split(rows.partition, keys)
        ]
        scores, doubted = assemble([part for part, _ in parts], [own for _, own in parts]), np.zeros(count, bool)
        # A late row has no tick of its own.
        guarding, ticks = trusted and self._guarding, np.minimum(rows.ticks, self._reached)
        for change, own in self._changes.split(rows.partition, keys) if guarding else ():
            doubted[own] = change.follow(scores.alarm[own], ticks[own])
            self._lasting.pop(change, None)
            self._lasting |= {} if change.since is None else {change: change.since}
        self._spell.follow(doubted, ticks)
        self._doubts |= bool(doubted.any())
        if trusted:
            self._watched.add(model, statistics[~(doubted | rows.unready)])
        self._note_strays(model, guarding & scores.alarm & alone.alarm & ~doubted, alone.score, rows)
        return Verdict(scores, ~(rows.unready | doubted | (scores.alarm & guarding)), doubted & ~rows.unready)

    def _note_strays(self, model: Model, strays: Array, score: Array, rows: Rows) -> None:
        """Let stray alarms count for the weights of the distance, each shrunk to the limit.

        A flag that is set now and then would otherwise lose its variance by being kept out, and alarm ever louder
        until the limit had risen above everything else.
        """
        # A run of alarms may be the onset of a fault.
        beside = np.convolve(strays, [1, 0, 1])[1:-1]
        chosen = np.flatnonzero(strays & (beside == 0) & (rows.ticks != UNLEARNED))
        if model.weighs_residual and len(chosen):
            shrunk = (rows.values(chosen) - model.mean) / np.sqrt(score[chosen, None])
            pane = self._learner.panes.at(int(rows.ticks[chosen[-1]]))
            pane.strays = pane.strays + shrunk.T @ shrunk

    def act(self, send_waiting: Callable[[], None]) -> None:
        """Call after each judged set of rows. `send_waiting` must bring all of them into the panes."""
        panes, deadline = self._learner.panes, self.next_acceptance
        if self.requests.take():
            send_waiting()
            self._accept("rebaseline")
        elif deadline is not None and self._reached >= deadline:
            send_waiting()
            self._accept("accept_after")
        elif self._doubts and deadline is None:
            send_waiting()
            for _, pane in panes.items():
                pane.drop_doubted()
            self._doubts = False
        if self._relearning and (contents := panes.oldest()):
            enough = min(self._last_rows // 2, max(_ROWS_A_FEATURE * self._learner.width, _LEAST_ROWS))
            if sum(pane.seen for pane in contents.panes) >= enough:
                send_waiting()
                self._learner.refresh_now(self._reached)

    def close(self) -> None:
        for alarms in self._alarms.states.values():
            alarms.close()

    def allows(self, contents: Contents[Pane]) -> bool:
        """Whether a window may replace the model: not during a change, or if most of it is missing or kept out."""
        start, end = (
            max(contents.start, self._reached if self._first_tick is None else self._first_tick),
            min(contents.end, self._reached),
        )
        learned, seen = (sum(getattr(pane, name) for pane in contents.panes) for name in ("count", "seen"))
        coverage, kept = (end - start) / self._plan.window.size, learned / max(seen, 1)
        sound = coverage >= _LEAST_COVERAGE and kept >= _LEAST_KEPT
        if self._guarding and (self._changing or not sound):
            return False
        self._guarding, self._last_rows = sound and self._reached >= self._trial_end, learned
        return True

    def hand_over(self) -> Handover:
        watched, self._watched = self._watched, Watched()
        believed, self._on_trial = self._on_trial, self._reached < self._trial_end
        return Handover(watched.parts(), believed, self._relearning)

    def asked(self, model: Future[Model]) -> None:
        if self._relearning:
            self._relearning, self._relearned = False, model

    def _accept(self, cause: Literal["accept_after", "rebaseline"]) -> None:
        for _, pane in self._learner.panes.items():
            pane.accept_doubted(only=cause == "rebaseline")
        if cause == "rebaseline":
            self._first_tick = min(self._lasting.values(), default=None)
        self.close()
        self._changes.states.clear()
        self._spell.since = None
        self._lasting, self._watched, self._guarding, self._relearning = {}, Watched(), False, True
        self._on_trial, self._trial_end = True, self._reached + self._plan.window.slide
        self._report(NewNormal(as_bound(self._stamp), cause))
