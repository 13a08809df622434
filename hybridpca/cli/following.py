"""`run` and `monitor` on a Kafka topic or a followed folder."""

import gc
import threading
import time
from collections.abc import Callable

from hybridpca.cli import common
from hybridpca.cli.display import MOST_NOTICES, counted, model_line, notices, show_columns
from hybridpca.cli.events import new_normal_line
from hybridpca.cli.settings import RunSettings
from hybridpca.core.meter import Meter
from hybridpca.core.model import Model
from hybridpca.core.rows import Names
from hybridpca.errors import SettingError
from hybridpca.redaction import shown
from hybridpca.sources.columns import Columns
from hybridpca.sources.logs import LogOptions, open_log
from hybridpca.stream.batch import Batch
from hybridpca.stream.followed_job import FollowedJob, Job
from hybridpca.stream.incidents import NewNormal
from hybridpca.stream.lanes import Crew
from hybridpca.stream.outbox import Destinations, default_dead_letters
from hybridpca.stream.outputs import Channel
from hybridpca.stream.plan import use_of_times
from hybridpca.stream.recovery import stopped_by_signals


def follow(settings: RunSettings, meter: Meter) -> None:
    if len(settings.inputs) > 1:
        raise SettingError(f"There are {len(settings.inputs)} inputs, but a job follows one topic or folder. Give one.")
    plan, found, online = common.plan_of(settings), common.destinations(settings), common.online_of(settings)
    if online is not None:
        # A mistake must not wait for the first row.
        online.open()
    with common.writable_store(settings, meter, plan) as store, stopped_by_signals(threading.Event()) as stop:
        letters = found.get("dead_letters") or default_dead_letters(store)
        rows, alarms, events, offline = map(found.get, ("out", "alarms", "events", "offline"))
        to = Destinations(rows, alarms, events, letters, offline, online)
        options = LogOptions(**settings.model_dump(include=set(LogOptions._fields)))
        log = open_log(settings.inputs[0], common.choices_of(settings, plan.init, use_of_times(plan)), options, to.urls)
        screen, cluster = _Screen(log.label), common.cluster_of(settings)
        recovery = common.recovery_of(settings, store, stop)
        notices.print(f"Following {log.label}.{' Ctrl-C stops with a checkpoint.' * (not settings.until_caught_up)}")
        FollowedJob(log, plan, recovery, screen, cluster, settings.routing, to, settings.until_caught_up, meter).run()
        screen.summarise(shown(letters.url))


class _Screen:
    """All goes to standard error, since standard output may carry the alarms."""

    def __init__(self, label: str) -> None:
        self.relay: Callable[[Batch, Names | None], None] | None = None
        self.rebaseline = threading.Event()
        self._label = label
        self._job: Job | None = None

    def started(self, job: Job, crew: Crew, columns: Columns, resumed: bool) -> None:
        if self._job is None:
            show_columns(columns, self._label)
            # Looking through all that has been imported would halt the job for 0.1 s now and then.
            gc.freeze()
            self._began, self._rows_before = time.monotonic(), job.counts.rows
        if resumed:
            workers = counted(len(crew.workers.hosts), "worker")
            notices.print(f"Going on from the checkpoint, after {counted(job.counts.rows, 'row')}, on {workers}.")
        self._job = job

    def wanted(self, channel: Channel) -> bool:
        return channel in ("models", "events")

    def send(self, channel: Channel, item: object) -> None:
        # The models of many keys would flood the screen.
        if isinstance(item, Model) and (item.key is None or (self._job and self._job.counts.models <= MOST_NOTICES)):
            notices.print(model_line(item))
        elif isinstance(item, NewNormal):
            notices.print(new_normal_line(item))

    def settle(self, job: Job) -> None:
        pass

    def summarise(self, dead_letters: str) -> None:
        if self._job is None:
            notices.print(f"{self._label} has had no rows.")
            return
        counts, seconds = self._job.counts, time.monotonic() - self._began
        rows = counts.rows - self._rows_before
        notices.print(f"Read {counted(rows, 'row')} in {seconds:.1f} s ({rows / seconds:,.0f} a second).")
        notices.print(
            f"In all: {counted(counts.rows, 'row')} ({counts.late:,} late, {counts.rejected:,} from the future), "
            f"{counted(counts.empty, 'empty message')}, {counted(counts.refused, 'dead letter')} "
            f"and {counted(counts.models, 'model')}."
        )
        if counts.refused:
            notices.print(f"The dead letters are in {dead_letters}.")
