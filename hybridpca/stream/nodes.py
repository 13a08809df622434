"""The streamz nodes: `rescale`, `windowed_pca` and `sink_to_snapshots`."""

import copy
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self

from streamz import Sink, Stream

from hybridpca.cluster.routing import ROUTERS
from hybridpca.cluster.workers import ClusterSpec
from hybridpca.core.meter import NO_METER, Meter
from hybridpca.core.model import Model
from hybridpca.core.spec import PCASpec
from hybridpca.errors import RedisError, SettingError, require_choice, require_count
from hybridpca.store.folder import Location, StorageOptions
from hybridpca.store.mirror import mirrored
from hybridpca.store.snapshots import Store
from hybridpca.stream import loops
from hybridpca.stream.batch import Batch, ScoredBatch
from hybridpca.stream.feature_node import sink_to_features
from hybridpca.stream.follow_nodes import follow, followed_source
from hybridpca.stream.hashing_job import UnwindowedJob
from hybridpca.stream.keyed_job import KeyedJob
from hybridpca.stream.lanes import Crew
from hybridpca.stream.outputs import Counts
from hybridpca.stream.plan import Plan, WatchOptions, for_each_key, make_plan, meter_store
from hybridpca.stream.pushed import Pushed, Work
from hybridpca.stream.versions import Versions
from hybridpca.windows.window import Span, Window

__all__ = ["Batch", "ScoredBatch", "rescale", "sink_to_features", "sink_to_snapshots", "windowed_pca"]


class rescale(Stream):
    """Run the `windowed_pca` that follows on Dask workers.

    Args:
        partitions: how many source partitions feed the stream.
        client, scheduler: a `distributed.Client`, or a scheduler's address. With neither, a cluster starts
            inside this process, listens on loopback only, and stops at `flush`.
        workers: the size of that embedded cluster; by default one worker a core.
        routing: "rescale", "rebalance", "shuffle" or "key".
    """

    def __init__(
        self,
        upstream: Stream,
        partitions: int = 1,
        client: Any = None,
        *,
        scheduler: str | None = None,
        workers: int | None = None,
        routing: str = "rescale",
        stream_name: str | None = None,
    ) -> None:
        require_count("partitions", partitions)
        require_choice("routing", routing, ROUTERS)
        self.partitions = partitions
        self.routing = routing
        self.cluster = ClusterSpec(client, scheduler, workers)
        super().__init__(upstream, stream_name=stream_name)


class windowed_pca(Stream):
    """Takes `Batch` items, and emits one `Model` for each window that closes.

    Args:
        n_components: a count, or a share of the variance such as 0.95.
        window: a `Window`. Hashing needs none.
        init: a model that scores rows until the first window closes, and sets the components' signs.
        decay: the weight of the previous covariance in each new one.
        refresh_every: also emit a model after this many rows between window ends.
        max_components: the most components that a share of the variance may take.
        monitor: keep alarmed rows out of the model, and report `events`.
        accept_after: how long a change must last to become the new normal. By default, three windows.
        smooth: when monitoring, alarm by the median score of this many rows.
        lags: put this many earlier rows of its key, or else its partition, beside each row.
        align: rotate each model's output to match the previous model's. By default, only for an online store.
        model_per_key: give each of the batches' `keys` its own windows, models and alarms.
        metrics: a `Metrics`, which serves what this node does to Prometheus.
        partitions: without `rescale`, how many partitions to wait for. By default, those seen so far.
        The others are as for `HybridPCA`.

    Attributes:
        scores: a stream of `ScoredBatch`, every row once and in input order. Unless it has a sink, nothing is scored.
        late: a stream of `Batch`, with the rows that came after all their windows had closed.
        rejected: a stream of `Batch`, with the rows stamped over an hour ahead of the clock.
        events: when monitoring, a stream of `Incident` and `NewNormal`.
    """

    def __init__(
        self,
        upstream: Stream,
        n_components: int | float,
        window: Window | None = None,
        *,
        method: str = "pca",
        standardize: bool = False,
        whiten: bool = False,
        solver: str = "exact",
        accuracy: float = 0.99,
        init: Model | None = None,
        decay: float = 0.0,
        refresh_every: int | None = None,
        max_components: int | None = None,
        precision: str = "auto",
        chunk_size: int | None = None,
        device: str = "cpu",
        limits: str = "calibrated",
        false_alarm_rate: float = 0.01,
        monitor: bool = False,
        accept_after: Span | None = None,
        smooth: int = 1,
        lags: int = 0,
        align: bool | None = None,
        model_per_key: bool = False,
        metrics: Meter | None = None,
        random_state: int | None = None,
        partitions: int | None = None,
        stream_name: str | None = None,
    ) -> None:
        seed = 0 if random_state is None else random_state
        spec = PCASpec(
            n_components,
            standardize,
            whiten,
            solver,
            precision,
            chunk_size,
            max_components,
            seed,
            steady=True,
            accuracy=accuracy,
            method=method,
            device=device,
            limits=limits,
            false_alarm_rate=false_alarm_rate,
            lags=lags,
            align=False if align is None else align,
        )
        if not isinstance(metrics, Meter | None):
            raise SettingError(f"metrics is {metrics!r}, but must be a Metrics, such as hybridpca.Metrics(9464).")
        watch = WatchOptions(accept_after, smooth)
        if not monitor and watch != WatchOptions():
            raise SettingError("accept_after or smooth was given, but they only concern monitoring. Add monitor=True.")
        self._monitors = bool(monitor)
        plan = make_plan(spec, window, decay, refresh_every, init, watch if monitor else None)
        source = followed_source(upstream)
        self._keyed = bool(model_per_key or (source and source.model_per))
        plan = for_each_key(plan) if self._keyed else plan
        dealer = next((node for node in (upstream, *loops.ancestors(upstream)) if isinstance(node, rescale)), None)
        if partitions is not None:
            require_count("partitions", partitions)
            if dealer is not None:
                raise SettingError("partitions was given to both rescale and windowed_pca. Give it to rescale only.")
        cluster = dealer.cluster if dealer and method != "hashing" else ClusterSpec(workers=0)
        work = Work(plan, cluster, dealer.routing if dealer else "rescale", metrics or NO_METER)
        self.work, self._align = work, align
        # What ends with the job.
        self.resources = ExitStack()
        self._host: Pushed | follow
        if source is None:
            crew = Crew(cluster.open(), work.meter)
        else:
            source.attach(self, work)
        super().__init__(upstream, stream_name=stream_name)
        self.scores, self.late, self.rejected, self.events = (Stream(loop=self.loop) for _ in range(4))
        for stream in (self.scores, self.late, self.rejected, self.events):
            # streamz holds downstream nodes weakly, and a sink on one of these must keep this node alive.
            stream.node = self
        self.versions = Versions(init)
        self._off_loop = ThreadPoolExecutor(1, "hybridpca-intake")
        self._host = source or Pushed(self, work, dealer.partitions if dealer else partitions, crew, self._off_loop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        (self.flush if error is None else self.close)()

    @property
    def counts(self) -> Counts:
        """Rows taken in, how many of them were late or rejected, and models emitted."""
        return self._host.job.counts

    @property
    def starting_model(self) -> Model | None:
        """What scored the rows from before the first window's model: `init`, or a provisional model."""
        return self._host.job.starting_model

    def update(self, x: Any, who: Any = None, metadata: Any = None) -> Any:
        receipt = None
        if metadata:
            # Sources commit their offsets when these references are released.
            self._retain_refs(metadata)
            receipt = partial(self._release_refs, metadata)
        if self.loop is None:
            self._host.job.accept(x, receipt)
            return []
        # The caller may reuse its buffer before the other thread has read it.
        return self.loop.run_in_executor(self._off_loop, self._host.job.accept, copy.deepcopy(x), receipt)

    def prefer_alignment(self) -> None:
        if self._align is None and isinstance(plan := self.work.plan, Plan):
            if self.counts.rows:
                raise SettingError("The node has had rows, so it is too late to align them. Add its sinks first.")
            self.work = self.work._replace(plan=(plan := replace(plan, spec=replace(plan.spec, align=True))))
            if not isinstance(job := self._host.job, UnwindowedJob):
                job.replan(plan)

    def rebaseline(self, key: object = None) -> None:
        """Take the present as the new normal, from the next batch at the latest. Any thread or sink may call this."""
        if not self._monitors:
            raise SettingError("Only a node that monitors keeps a baseline. Build it with monitor=True.")
        if (key is not None) != self._keyed:
            raise SettingError(f"key is {key!r}, but a node takes one if, and only if, it has a model for each key.")
        if isinstance(job := self._host.job, KeyedJob):
            job.rebaseline(key)
        else:
            self._host.rebaseline.set()

    def flush(self) -> Any:
        """End the input: close what is open, wait, and raise what failed. In an asynchronous stream, await it.

        After `follow`, it is that source's `run`, and open windows stay in the checkpoint.
        """
        return self.loop.run_in_executor(None, self._flush) if self.asynchronous else self._flush()

    def close(self) -> None:
        """Stop without closing the open windows."""
        with suppress(RedisError), self.resources:
            self._host.stop()

    def _flush(self) -> None:
        with self.resources:
            self._host.flush()


class sink_to_snapshots(Sink):
    """Publish each model to the store at `url`. With `keep`, only that many of the newest versions stay.

    With `redis`, an address, each goes there too.
    Placed directly on `windowed_pca`, it numbers that node's models and scores with the store's versions.
    """

    def __init__(
        self,
        upstream: Stream,
        url: Location,
        *,
        keep: int | None = None,
        redis: str | None = None,
        storage_options: StorageOptions = None,
        stream_name: str | None = None,
    ) -> None:
        self._store = Store(url, storage_options, keep, redis)
        self._store.check_writable()
        self._numbers = upstream.versions if isinstance(upstream, windowed_pca) else None
        if self._numbers is not None and self._numbers.store is None:
            self._numbers.store = meter_store(self._store, upstream.work.meter, upstream.work.plan)
        self._mirroring = ExitStack()
        self._mirroring.enter_context(mirrored(self._store))
        for node in (upstream, *loops.ancestors(upstream)):
            if isinstance(node, windowed_pca):
                node.resources.push(self._mirroring)
        super().__init__(upstream, stream_name=stream_name)

    def update(self, x: Model, who: Any = None, metadata: Any = None) -> Any:
        if self._numbers is not None and self._numbers.store is self._store:
            return []
        if self.loop is not None:
            return self.loop.run_in_executor(None, self._store.of_key(x.key).publish, x)
        self._store.of_key(x.key).publish(x)
        return []

    def destroy(self) -> None:
        if self._numbers is not None and self._numbers.store is self._store:
            self._numbers.store = None
        super().destroy()
        self._mirroring.close()


for _node in (rescale, windowed_pca, sink_to_features, sink_to_snapshots):
    Stream.register_api()(_node)
