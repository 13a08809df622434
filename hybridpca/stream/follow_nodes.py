"""The streamz nodes of a job that recovers: the source `follow`, and `sink_to_rows`."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
from streamz import Sink, Stream

from hybridpca.cluster.workers import ClusterSpec
from hybridpca.core.meter import NO_METER
from hybridpca.core.rows import Names
from hybridpca.errors import SettingError
from hybridpca.redaction import shown
from hybridpca.sinks.online import Online
from hybridpca.sinks.outlets import Destination
from hybridpca.sources.choices import Choices
from hybridpca.sources.columns import Columns
from hybridpca.sources.kafka_topic import KafkaOptions
from hybridpca.sources.logs import LogOptions, open_log
from hybridpca.store.folder import Location, StorageOptions
from hybridpca.store.snapshots import Moment, Store
from hybridpca.store.state import DEFAULT_CODEC
from hybridpca.stream import loops
from hybridpca.stream.batch import Batch
from hybridpca.stream.followed_job import FollowedJob, Job
from hybridpca.stream.hashing_job import UnwindowedJob
from hybridpca.stream.lanes import Crew, in_lane
from hybridpca.stream.node_outputs import NodeOutputs
from hybridpca.stream.outbox import Destinations, default_dead_letters
from hybridpca.stream.outputs import Channel
from hybridpca.stream.plan import Plan, use_of_times
from hybridpca.stream.pushed import Work
from hybridpca.stream.recovery import Recovery, RecoveryOptions, stopped_by_signals
from hybridpca.windows.window import Span

_NO_WORK = None, ClusterSpec(workers=0), "rescale", NO_METER


class follow(Stream):
    """Rows from a Kafka topic, or from a folder as its files arrive. `run` or `start` sets it going.

    The job checkpoints into the store of `sink_to_snapshots`, and resumes from there. The arguments are as for
    `hybridpca run`. Any node before `windowed_pca`, other than `rescale`, gets a `Batch` and must not hold it back.
    """

    def __init__(
        self,
        url: Location,
        *,
        time_column: str | None = None,
        id_column: str | None = None,
        model_per: str | None = None,
        ignore: Sequence[str] = (),
        include: Sequence[str] = (),
        categories: Sequence[str] = (),
        missing: Sequence[str | float] = (),
        time_format: str | None = None,
        time_zone: str | None = None,
        header: bool | None = None,
        decimal: str | None = None,
        encoding: str = "utf-8",
        sheet: str | None = None,
        format: str | None = None,
        start: Moment = "earliest",
        group: str | None = None,
        skip_lost: bool = False,
        until_caught_up: bool = False,
        dead_letters: Location | None = None,
        resume: bool = True,
        checkpoint_every: Span = "1min",
        checkpoint_codec: str = DEFAULT_CODEC,
        kafka_options: KafkaOptions = None,
        storage_options: StorageOptions = None,
        stream_name: str | None = None,
    ) -> None:
        self.job: Job = UnwindowedJob()
        self.model_per = model_per
        self._url = os.fspath(url)
        lists = _texts(ignore), _texts(include), _texts(categories), _texts(missing)
        self._choices = Choices(
            time_column, id_column, *lists, time_format, time_zone, header, decimal, encoding, sheet, model_per
        ).checked()
        self._options = LogOptions(format, start, group, skip_lost, kafka_options, storage_options)
        open_log(self._url, self._choices, self._options)
        self._recovery = RecoveryOptions(checkpoint_every, checkpoint_codec, resume)
        self._until_caught_up = until_caught_up
        self.to = Destinations(dead_letters=self.destination(dead_letters, "dead_letters"))
        self.node: Any = None
        self._stop, self.rebaseline = threading.Event(), threading.Event()
        self._outcome: Future[None] | None = None
        self._thread: threading.Thread | None = None
        super().__init__(stream_name=stream_name)

    def destination(self, url: Location | None, role: str) -> Destination | None:
        options = self._options.storage_options, self._options.kafka_options
        return None if url is None else Destination(os.fspath(url), *options).check(role)

    def add_outputs(self, **given: Destination | Online | None) -> None:
        for role, where in given.items():
            if where and (before := getattr(self.to, role)):
                raise SettingError(f"The job's {role} output is {shown(before.url)} already. Give only one.")
            setattr(self.to, role, where or getattr(self.to, role))

    def attach(self, node: Any, work: Work) -> None:
        if self.node is not None:
            raise SettingError(
                "A followed source feeds one windowed_pca, whose checkpoints hold its place. Add a source."
            )
        if isinstance(work.plan, Plan) and work.plan.keyed and self.model_per is None:
            raise SettingError("model_per_key was given, but the source has no keys. Give follow a model_per column.")
        if work.routing == "key":
            raise SettingError("routing is 'key', but workers fetch whole ranges of a partition. Use 'rescale'.")
        self.node = node

    def run(self) -> None:
        """Go on until Ctrl-C, SIGTERM, `stop`, or with `until_caught_up` the end; and raise what failed."""
        with stopped_by_signals(self._stop):
            self.start()
            assert self._outcome is not None
            self._outcome.result()

    flush = run

    def start(self) -> None:
        """Run in the background. `stop` and `run` raise what failed."""
        if self._thread is None:
            self._outcome = outcome = Future[None]()
            self._thread = threading.Thread(
                target=self._run_into, args=(outcome,), name="hybridpca-follow", daemon=True
            )
            self._thread.start()

    def stop(self) -> None:
        """Take a checkpoint and end. It waits for that, unless it is called from a sink."""
        self._stop.set()
        if self._outcome is not None and not (
            in_lane() or threading.current_thread() is self._thread or loops.on_loop(self)
        ):
            self._outcome.result()

    def _run_into(self, outcome: Future[None]) -> None:
        try:
            with ExitStack() as stack:
                if self.node is not None:
                    stack.push(self.node.resources)
                self._followed_job(stack).run()
        except BaseException as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(None)

    def _followed_job(self, stack: ExitStack) -> FollowedJob:
        plan, cluster, routing, meter = self.node.work if self.node else _NO_WORK
        store, to = self.node and self.node.versions.store, self.to
        if store is not None:
            to = replace(to, dead_letters=to.dead_letters or default_dead_letters(store))
        elif to.rows or to.alarms or to.events or to.offline:
            raise SettingError("Outputs need checkpoints to repeat no row. Add node.sink_to_snapshots(url).")
        else:
            # Enough to outlive a worker.
            store = Store(stack.enter_context(TemporaryDirectory(prefix="hybridpca-")), keep=2)
        direct = plan if self.feeds_directly else None
        choices = self._choices._replace(model=direct.init if direct else None, times=use_of_times(direct))
        log = open_log(self._url, choices, self._options, to.urls)
        recovery = Recovery(store, self._recovery, self._stop)
        return FollowedJob(log, plan, recovery, _Pipeline(self), cluster, routing, to, self._until_caught_up, meter)

    @property
    def feeds_directly(self) -> bool:
        """Whether only `windowed_pca` sees the rows, which then need not come to the driver."""
        before = [] if self.node is None else list(loops.ancestors(self.node))
        return bool(before) and all(len(n.downstreams) == 1 and (n is self or hasattr(n, "routing")) for n in before)


class _Pipeline:
    def __init__(self, source: follow) -> None:
        self.relay: Callable[[Batch, Names | None], None] | None = None if source.feeds_directly else self._relay
        self.rebaseline = source.rebaseline
        self._source = source
        self._outputs = source.node and NodeOutputs(source.node, self._fail)
        self._queues = loops.Queues(self._fail)
        beyond = {source.node, *loops.descendants(source.node)} if source.node else set()
        self._queues.watch(node for node in loops.descendants(source) if node not in beyond)

    def started(self, job: Job, crew: Crew, columns: Columns, resumed: bool) -> None:
        self._source.job, self._crew = job, crew

    def wanted(self, channel: Channel) -> bool:
        return bool(self._outputs.wanted(channel))

    def send(self, channel: Channel, item: object) -> None:
        self._outputs.send(channel, item)

    def settle(self, job: Job) -> None:
        node = self._source.node
        if node and any(stream.loop for stream in (node, node.scores, node.late, node.rejected, node.events)):
            job.drain()
            self._outputs.queues.drain()
            self._crew.raise_failure()

    def _relay(self, batch: Batch, names: Names | None) -> None:
        loops.emit_and_wait(self._source, replace(batch, X=pd.DataFrame(batch.X, columns=names)) if names else batch)
        self._queues.drain()
        self._crew.raise_failure()

    def _fail(self, error: Exception) -> None:
        self._crew.fail(error)


class sink_to_rows(Sink):
    """On a `windowed_pca` after `follow`: its rows to `url` and its `events`, each once, and its `alarms` at once."""

    def __init__(
        self,
        upstream: Stream,
        url: Location | None = None,
        *,
        alarms: Location | None = None,
        events: Location | None = None,
        stream_name: str | None = None,
    ) -> None:
        source = followed_source(upstream)
        if source is None or source.node is not upstream:
            raise SettingError(
                "sink_to_rows goes directly on a windowed_pca whose source is Stream.follow(...). "
                "For other sources, put a sink on node.scores."
            )
        urls = {"rows": url, "events": events, "alarms": alarms}
        source.add_outputs(**{role: source.destination(where, role) for role, where in urls.items()})
        super().__init__(upstream, stream_name=stream_name)

    def update(self, x: object, who: Any = None, metadata: Any = None) -> list[Any]:
        return []


def _texts(given: Any) -> Names:
    return tuple(map(str, [given] if isinstance(given, str | int | float) else given))


def followed_source(node: Stream) -> follow | None:
    return next((other for other in (node, *loops.ancestors(node)) if isinstance(other, follow)), None)


Stream.register_api(staticmethod)(follow)
Stream.register_api()(sink_to_rows)
