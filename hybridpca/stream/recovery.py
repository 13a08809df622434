"""A job's hold on its store: it takes over, starts or resumes, checkpoints, and comes back after a failure."""

import logging
import signal
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

from hybridpca.core.model import Model
from hybridpca.errors import CheckpointError, ClusterError, FencedError, HybridPCAError, require_choice
from hybridpca.store.checkpoints import Checkpoints, Record
from hybridpca.store.outages import patiently
from hybridpca.store.snapshots import Store
from hybridpca.store.state import CODECS, DEFAULT_CODEC, State
from hybridpca.stream.lanes import Crew
from hybridpca.stream.plan import HashingPlan, Plan
from hybridpca.stream.versions import Versions
from hybridpca.windows.window import Span, seconds_of

log = logging.getLogger(__name__)

# Workers that keep dying, as for lack of memory, would otherwise be given the same work for ever.
_MOST_LOSSES_IN_A_ROW = 10
_WATCH_SECONDS = 1
# The first two count only at the start.
_MAY_CHANGE = ("init", "start", "align")
_ANEW = "or start a new job with --no-resume (resume=False)."


@dataclass(frozen=True)
class RecoveryOptions:
    checkpoint_every: Span = "1min"
    checkpoint_codec: str = DEFAULT_CODEC
    resume: bool = True

    def __post_init__(self) -> None:
        seconds_of("checkpoint_every", self.checkpoint_every)
        require_choice("checkpoint_codec", self.checkpoint_codec, CODECS)


class Attempts:
    """Tries a job again after the loss of a worker or an outage."""

    def __init__(self, stop: threading.Event) -> None:
        self.stop = stop
        # Until the job has been under way, a server that does not answer is more likely a mistake.
        self.under_way = False
        self.losses = 0

    def run[Result](self, attempt: Callable[[], Result]) -> Result:
        def judged() -> Result:
            try:
                return attempt()
            except HybridPCAError as error:
                self.losses += isinstance(error, ClusterError)
                error.passing |= isinstance(error, FencedError) and self._fenced_by_mistake()
                error.passing &= self.under_way and self.losses < _MOST_LOSSES_IN_A_ROW
                raise

        return patiently(judged, self.stop)

    def _fenced_by_mistake(self) -> bool:
        return False


class Recovery(Attempts):
    def __init__(self, store: Store, options: RecoveryOptions, stop: threading.Event) -> None:
        super().__init__(stop)
        self.store = store
        self.checkpoints = Checkpoints(store.folder.for_checkpoints(), options.checkpoint_codec)
        self.every = seconds_of("checkpoint_every", options.checkpoint_every)
        self.start: State = {}
        self._resume = options.resume
        self._excused = False

    def expect_checkpoints(self) -> None:
        self.store.folder.meter.expect("checkpoint", self.every)

    def claim(self, plan: Plan | HashingPlan | None, settings: State, begin: Callable[[], State]) -> None:
        """Take the store over, to go on with the job that it holds, or else with a new one that `begin` starts."""
        settings, init = (_plan_settings(plan) | settings, plan.init) if plan else (settings, None)
        found = self.checkpoints.newest() if self._resume else None
        if found and found.state is not None:
            _require_same(found.start["settings"], settings, self.store.folder.label)
        elif found and not _may_start_over(found.start, settings, init, self.store.latest()):
            found = None
        source = found.start["source"] if found else begin()
        self.store.folder.give_up = self.checkpoints.folder.give_up = self.stop
        self.checkpoints.take_over()
        if found:
            self.start, self.under_way = found.start, found.state is not None
        else:
            job = {"job": uuid.uuid4().hex[:16], "settings": settings, "init": init, "source": source}
            self.amend(**job, after_version=self.store.latest(), last_version=None)

    def amend(self, **more: object) -> None:
        """Store the start record with more in it. The checkpoints go."""
        self.start = self.start | more
        self.checkpoints.begin(self.start)

    def finish(self) -> None:
        """The input has ended. The same job, run again, finds its models and adds none."""
        self.amend(last_version=self.store.latest())

    def resume[Result](self, restore: Callable[[Versions, State | None], Result]) -> Result:
        """`restore` builds the job from a checkpoint's state, or from None to start it over."""

        def restored(record: Record) -> Result:
            versions = Versions(self.start["init"], self.store, self.start["job"])
            versions.resume(self.start["after_version"], self.checkpoints.check)
            return restore(versions, record.state)

        self.checkpoints.check()
        return self.checkpoints.resume(restored)

    def _fenced_by_mistake(self) -> bool:
        """An older job that had stalled can take an output once, before it finds that it has lost the store."""
        self.checkpoints.check()
        excused, self._excused = self._excused, True
        return not excused


class Keeper:
    """For one attempt: writes its checkpoints, and watches the cluster and the store, each in the background."""

    def __init__(self, recovery: Recovery, crew: Crew, poll: Callable[[], None] = lambda: None) -> None:
        self.regroup = False
        self._recovery = recovery
        self._crew = crew
        self._poll = poll
        self._writer = crew.lane("checkpoints", 1, always_behind=True)
        self._watchers = {
            crew.lane("cluster", 1, always_behind=True): self._watch_cluster,
            crew.lane("store", 1, always_behind=True): self._watch_store,
        }
        self._saved_at = self._watched_at = time.monotonic()
        recovery.under_way = True

    @property
    def ending(self) -> bool:
        """Whether the attempt is to take a checkpoint and end."""
        return self.regroup or self._recovery.stop.is_set()

    @property
    def due(self) -> bool:
        return time.monotonic() - self._saved_at >= self._recovery.every and self._writer.idle

    def require_not_stopped(self) -> None:
        """For a job that has no checkpoint to take."""
        if self._recovery.stop.is_set():
            raise KeyboardInterrupt

    def watch(self) -> None:
        self._crew.raise_failure()
        if time.monotonic() - self._watched_at >= _WATCH_SECONDS:
            self._watched_at = time.monotonic()
            for lane, job in self._watchers.items():
                if lane.idle:
                    lane.submit(job)

    def save(
        self, state: State, before: Callable[[], None] = lambda: None, after: Callable[[], None] = lambda: None
    ) -> None:
        self._saved_at = time.monotonic()
        self._writer.submit(self._write, state, before, after)

    def drain(self) -> None:
        self._writer.drain()

    def _write(self, state: State, before: Callable[[], None], after: Callable[[], None]) -> None:
        before()
        self._recovery.checkpoints.write(state)
        self._recovery.losses = 0
        after()

    def _watch_cluster(self) -> None:
        if self._crew.workers.newcomers() and not self.regroup:
            log.warning("Workers have joined the cluster, so the groups form again.")
            self.regroup = True

    def _watch_store(self) -> None:
        self._recovery.checkpoints.check()
        self._poll()


class Unkept:
    """In place of a keeper, for work that takes no checkpoints."""

    due = ending = False

    def watch(self) -> None:
        pass

    def save(self, state: State) -> None:
        pass

    def drain(self) -> None:
        pass


@contextmanager
def stopped_by_signals(stop: threading.Event) -> Iterator[threading.Event]:
    """Ctrl-C or SIGTERM sets `stop`, and a second one interrupts."""

    def ask(number: int, frame: object) -> None:
        if stop.is_set():
            raise KeyboardInterrupt
        stop.set()

    main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, ask) for number in (signal.SIGINT, signal.SIGTERM) if main}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _plan_settings(plan: Plan | HashingPlan) -> State:
    """By the names that users give them."""
    spec = asdict(plan.spec)
    settings = {"components": spec.pop("n_components"), **spec}
    if isinstance(plan, Plan):
        window, watch = plan.window, plan.watch
        settings |= {"window": window.span(window.size), "slide": window.span(window.slide), "decay": plan.decay}
        settings |= {"refresh_every": plan.refresh_every, "monitor": watch is not None}
        settings["a model for each key"] = plan.keyed is not None
        settings |= {"accept_after": window.span(watch.accept_after), "smooth": watch.smooth} if watch else {}
    return settings


def _may_start_over(start: State, settings: State, init: Model | None, latest: int) -> bool:
    """Whether a job that has no checkpoint, because it was killed early or has finished, is the same as this one."""
    same = start["settings"] == settings and (start["init"] is None) == (init is None)
    return same if start["last_version"] is None else same and init is None and start["last_version"] == latest


def _require_same(before: State, now: State, store: str) -> None:
    changed = [name for name in now if name in before and name not in _MAY_CHANGE and before[name] != now[name]]
    if "files" in changed:
        change = _change_of_files(dict(before["files"]), dict(now["files"]))
        raise CheckpointError(f"Since the checkpoint in {store} was made, the input {change}. Put that back, {_ANEW}")
    if changed:
        differences = "; ".join(f"{name} was {before[name]!r} and is {now[name]!r}" for name in changed)
        raise CheckpointError(
            f"The settings contradict the checkpoint in {store}: {differences}. Give the old ones, {_ANEW}"
        )


def _change_of_files(old: State, new: State) -> str:
    for path in {**old, **new}:
        if path not in old:
            return f"{path} is new"
        if old[path] != new.get(path):
            return f"{path} has changed" if path in new else f"{path} is gone"
    return "files have another order"


def result_of(nested: Any) -> Any:
    """Of work that has passed through several lanes."""
    return result_of(nested.result()) if isinstance(nested, Future) else nested
