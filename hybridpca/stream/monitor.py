"""Decides which scored rows a model may learn, and when a change has become the new normal."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, Literal, NamedTuple

import numpy as np

from hybridpca.cluster.tally import Selection
from hybridpca.core.model import Model
from hybridpca.core.rows import Array
from hybridpca.store.state import State, fields_of, set_fields
from hybridpca.stream.incidents import Alarms, Event, NewNormal, as_bound, silenced
from hybridpca.stream.learner import Handover, Learner
from hybridpca.stream.pane import Pane
from hybridpca.stream.plan import Plan
from hybridpca.stream.rebaseline import RebaselineRequests
from hybridpca.stream.rounds import UNLEARNED
from hybridpca.stream.scorer import VersionedScores, assemble
from hybridpca.stream.sequences import Sequences
from hybridpca.stream.stream_limits import Watched
from hybridpca.windows.changes import Change, Spell, run_at_end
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
    _SAVED = (
        *("_guarding", "_first_tick", "_reached", "_reached_before", "_stamp", "_last_rows"),
        *("_relearning", "_on_trial", "_trial_end"),
    )

    def __init__(
        self,
        plan: Plan,
        learner: Learner,
        requests: RebaselineRequests,
        report: Callable[[Event], None],
        send_waiting: Callable[[], None] = lambda: None,
    ) -> None:
        """`send_waiting` must bring all the rows that have been judged into the panes."""
        self._send_waiting = send_waiting
        assert plan.watch is not None
        self._plan, self._watch = plan, plan.watch
        self._learner = learner
        self._report = report
        self._alarms = Sequences(lambda *sequence: Alarms(self._watch.smooth, report, *sequence), Alarms.close)
        gap = int(_GAP_SHARE * self._watch.accept_after)
        self._changes = Sequences(lambda *_: Change(plan.spec.false_alarm_rate, gap))
        # The changes that are under way, with the tick that the stream had reached at their last rows.
        self._lasting: dict[Change, int] = {}
        self._spell, self._longest_gap = Spell(gap), gap
        self._watched = Watched()
        # A model keeps no rows out until it has seen half a window.
        self._guarding = plan.init is not None
        self._first_tick: int | None = None
        self._reached = self._reached_before = BEFORE_ALL
        self._stamp: Any = 0
        self._last_rows = plan.init.n_samples if plan.init else 0
        # After a new normal there are no alarms until a model of it has been asked for, and is ready.
        self._relearning = False
        self._relearned: Future[Model] | None = None
        # The change may only have shown that the limits were too tight. So for a whole slide after it, all rows are
        # learned, and their scores set the limits.
        self._on_trial, self._trial_end = False, BEFORE_ALL
        # A pinned model says what is normal: it is trusted, no change replaces it, and its scores set no limits.
        self.pinned = False
        self.requests = requests
        learner.guard = self

    def saved(self) -> State:
        def saved_change(change: Change) -> State:
            return fields_of(change, *Change.SAVED) | {"heard": self._lasting.get(change)}

        return fields_of(self, *self._SAVED) | {
            "alarms": self._alarms.saved(Alarms.saved),
            "changes": self._changes.saved(saved_change),
            "spell": fields_of(self._spell, *Spell.SAVED),
            "watched": self._watched.saved(),
            "request": self.requests.saved(),
        }

    def restore(self, state: State) -> None:
        def restore_change(change: Change, saved: State) -> None:
            set_fields(change, saved, *Change.SAVED)
            if saved["heard"] is not None:
                self._lasting[change] = saved["heard"]

        set_fields(self, state, *self._SAVED)
        self._alarms.restore(state["alarms"], Alarms.restore)
        self._changes.restore(state["changes"], restore_change)
        set_fields(self._spell, state["spell"], *Spell.SAVED)
        self._watched.restore(state["watched"])
        self.requests.restore(state["request"])

    def rows_to_judge(self, ticks: Array) -> int:
        """How many of the next rows may be judged together: up to where a window ends or a change may be accepted."""
        if not (timely := ticks != UNLEARNED).any():
            return len(ticks)
        first = int(ticks[timely.argmax()])
        starts = (since for since in (self._spell.since, *(c.since for c in self._lasting)) if since is not None)
        deadlines = [since + self._watch.accept_after for since in (first, *starts)]
        end = min(
            self._plan.window.first_end_after(max(first, self._reached - 1)), *(d for d in deadlines if d > first)
        )
        return int(np.argmax(np.append(timely & (ticks >= end), True)))

    @property
    def _changing(self) -> bool:
        return len(self._lasting) >= max(_CHANGING_SHARE * len(self._changes.states), 1)

    def trusts(self, model: Model) -> bool:
        awaited = self._relearned
        return not self._relearning and (
            awaited is None or (awaited.done() and model.version >= awaited.result().version)
        )

    def begin(self, ticks: Array, stamps: Array) -> None:
        """Call before rows are scored, with the ticks of those that are in time to be learned."""
        self._stamp = stamps[0]
        self.act()
        self._stamp, self._reached_before, pane = stamps[-1], self._reached, self._plan.window.pane
        if len(ticks):
            self._first_tick = int(ticks.min()) if self._first_tick is None else self._first_tick
            self._reached = max(self._reached, int(ticks.max()) + 1)
        for number, rows in zip(*np.unique(ticks // pane, return_counts=True), strict=True):
            self._learner.panes.at(int(number) * pane).seen += int(rows)

    def judge(self, model: Model, scores: VersionedScores, rows: Rows) -> Verdict:
        trusted, count = self.pinned or self.trusts(model), len(rows.ticks)
        scores = silenced(scores, rows.unready if trusted else np.ones(count, bool))
        alone = scores
        statistics, keys = model.statistics(scores), rows.keys if self._watch.by_key(self._plan.spec) else None
        parts = [
            (alarms.follow(scores.of(own), rows.stamps[own]), own)
            for alarms, own in self._alarms.split(rows.partition, keys)
        ]
        scores = assemble([part for part, _ in parts], [own for _, own in parts])
        guarding, (changed, doubted) = trusted and self._guarding, np.zeros((2, count), bool)
        if guarding and len(timely := np.flatnonzero(rows.ticks != UNLEARNED)):
            sequences = self._changes.split(rows.partition, None if keys is None else keys[timely])
            changed[timely], doubted[timely] = self._follow(sequences, scores.alarm[timely], rows.ticks[timely])
        if trusted and not self.pinned:
            self._watched.add(model, statistics[~(changed | rows.unready)])
        self._note_strays(model, guarding & alone.alarm & ~changed, alone.score, rows)
        # Smoothing may hide a spike, but the model must not learn it.
        kept_out = rows.unready | changed | ((scores.alarm | alone.alarm) & guarding)
        return Verdict(scores, ~kept_out, doubted & ~rows.unready)

    def _follow(
        self, sequences: Iterable[tuple[Change, Selection]], alarms: Array, ticks: Array
    ) -> tuple[Array, Array]:
        """Which rows are within a change, and which within one that is still under way."""
        changed, lasting = np.zeros((2, len(ticks)), bool)
        for change, own in sequences:
            within = changed[own] = change.follow(alarms[own], ticks[own])
            lasting[own] = np.arange(len(within)) >= len(within) - run_at_end(within)
            if self._lasting.pop(change, None) is not None and not within.all():
                self._drop_doubted()
            if change.since is not None:
                self._lasting[change] = self._reached
        self._spell.follow(changed, np.maximum(ticks, self._reached_before))
        return changed, lasting

    def _drop_doubted(self) -> None:
        """When a change has ended. Its rows are summarised with those of any others, which have to go too."""
        self._send_waiting()
        for _, pane in self._learner.panes.items():
            pane.drop_doubted()

    def _note_strays(self, model: Model, strays: Array, score: Array, rows: Rows) -> None:
        """Let stray alarms count for the weights of the distance, each shrunk to a distance of 1 / rate.

        A direction's variance then keeps growing only if it alarms more often than the rate allows. Otherwise a flag
        that is set now and then would lose its variance by being kept out, and alarm for ever.
        """
        # A run of alarms may be the onset of a fault.
        beside = np.convolve(strays, [1, 0, 1])[1:-1]
        chosen = np.flatnonzero(strays & (beside == 0) & (rows.ticks != UNLEARNED))
        if model.weighs_residual and len(chosen):
            excess = score[chosen, None] * (model.limits.distance * self._plan.spec.false_alarm_rate)
            shrunk = (model.filled(rows.values(chosen)) - model.mean) / np.sqrt(np.maximum(excess, 1))
            pane = self._learner.panes.at(int(rows.ticks[chosen[-1]]))
            pane.strays = pane.strays + shrunk.T @ shrunk

    def act(self) -> None:
        """Call after each judged set of rows."""
        panes, oldest = self._learner.panes, self._reached - self._longest_gap
        if min(self._lasting.values(), default=oldest) < oldest:
            # A sequence that has fallen silent must not hold up the others.
            self._lasting = {change: heard for change, heard in self._lasting.items() if heard >= oldest}
            self._drop_doubted()
        spell = 0 if self._spell.since is None else self._reached - self._spell.since
        if self.requests.take():
            self._accept("rebaseline")
        elif not self.pinned and any(max(c.age, spell) >= self._watch.accept_after for c in self._lasting):
            self._accept("accept_after")
        if self._relearning and (contents := panes.oldest()):
            enough = min(self._last_rows // 2, max(_ROWS_A_FEATURE * self._learner.width, _LEAST_ROWS))
            if sum(pane.seen for pane in contents.panes) >= enough:
                self._send_waiting()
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
        self._send_waiting()
        for _, pane in self._learner.panes.items():
            pane.accept_doubted(only=cause == "rebaseline")
        if cause == "rebaseline":
            self._first_tick = min((c.since for c in self._lasting if c.since is not None), default=None)
        self.close()
        self._changes.states.clear()
        self._spell.since = None
        self._lasting, self._watched, self._guarding, self._relearning = {}, Watched(), False, True
        self._on_trial, self._trial_end = True, self._reached + self._plan.window.slide
        self._report(NewNormal(as_bound(self._stamp), cause))
