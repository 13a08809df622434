"""From settings to the parts that the commands on files and on endless sources both need."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Literal

from hybridpca.cli.display import notices
from hybridpca.cli.settings import FitSettings, MonitorSettings, RunSettings, Settings, flag, missing
from hybridpca.cluster.workers import ClusterSpec
from hybridpca.core.meter import NO_METER, Meter
from hybridpca.core.model import Model
from hybridpca.core.spec import PCASpec
from hybridpca.errors import SettingError
from hybridpca.redaction import shown
from hybridpca.sinks.online import Online
from hybridpca.sinks.outlets import Destination
from hybridpca.sources.choices import Choices
from hybridpca.sources.files import FileSource
from hybridpca.sources.kafka_topic import is_kafka
from hybridpca.store.mirror import mirrored
from hybridpca.store.snapshots import Store
from hybridpca.stream.plan import HashingPlan, Plan, WatchOptions, for_each_key, make_plan, meter_store
from hybridpca.stream.recovery import Recovery, RecoveryOptions
from hybridpca.windows.window import Window

_LEAST_CLUSTER_BYTES, _LEAST_CLUSTER_PANE_VALUES, _MOST_LOCAL_WIDTH = 100 << 20, 1 << 20, 1000


def spec_of(settings: FitSettings, steady: bool) -> PCASpec:
    # Hashing cannot standardise, so there the default does not apply.
    standardize = settings.standardize and (settings.method != "hashing" or "standardize" in settings.model_fields_set)
    shared = {"method", "device", "whiten", "solver", "accuracy", "seed", "precision", "chunk_size", "max_components"}
    shared |= {"limits", "false_alarm_rate", "lags"}
    align = isinstance(settings, RunSettings) and (bool(settings.online) if settings.align is None else settings.align)
    return PCASpec(settings.components, standardize, steady=steady, align=align, **settings.model_dump(include=shared))


def plan_of(settings: RunSettings) -> Plan | HashingPlan:
    window = None if settings.method == "hashing" else _window(settings)
    inits = Store(settings.init, settings.storage_options) if settings.init else None
    of_some_key = inits.any_keys_model() if inits and settings.model_per else None
    init = of_some_key or (inits.read().model if inits else None)
    if init is not None and init.n_components and "components" not in settings.model_fields_set:
        notices.print(f"New models keep 95% of the variance. To keep --init's, give --components {init.n_components}.")
    watch = WatchOptions(settings.accept_after, settings.smooth) if isinstance(settings, MonitorSettings) else None
    plan = make_plan(spec_of(settings, steady=True), window, settings.decay, settings.refresh_every, init, watch)
    return for_each_key(plan, inits if of_some_key else None) if settings.model_per else plan


def choices_of(settings: Settings, model: Model | None, times: Literal["unused", "used", "needed"]) -> Choices:
    given = settings.model_dump(include=set(Choices._fields))
    given |= {name: tuple(value) for name, value in given.items() if isinstance(value, list)}
    if isinstance(settings, RunSettings) and settings.entity not in (None, settings.model_per, settings.id_column):
        if settings.id_column is not None:
            raise SettingError(
                f"--entity is {settings.entity!r}, but must be the column of --id-column or --model-per. "
                "Leave out --id-column."
            )
        given["id_column"] = settings.entity
    return Choices(**given, model=model, times=times).checked()


def cluster_of(settings: Settings) -> ClusterSpec:
    return ClusterSpec(scheduler=settings.scheduler, workers=settings.workers)


def cluster_for_files(settings: Settings, source: FileSource, plan: Plan | HashingPlan | None) -> ClusterSpec:
    """By default none, where Dask would take longer over its tasks than they take."""
    asked, small = cluster_of(settings), source.size < _LEAST_CLUSTER_BYTES
    if isinstance(plan, Plan) and plan.window.by_count and not plan.keyed:
        small |= plan.window.pane * source.width < _LEAST_CLUSTER_PANE_VALUES
    return ClusterSpec(workers=0) if asked == ClusterSpec() and small and source.width <= _MOST_LOCAL_WIDTH else asked


@contextmanager
def metered(settings: Settings) -> Iterator[Meter]:
    if settings.metrics_port is None:
        yield NO_METER
        return
    from hybridpca.observe.metrics import Metrics

    with Metrics(settings.metrics_port, settings.metrics_host) as metrics:
        notices.print(f"Metrics are at http://{settings.metrics_host}:{metrics.port}/metrics.")
        yield metrics


def writable_store(
    settings: FitSettings, meter: Meter, plan: Plan | HashingPlan | None = None
) -> AbstractContextManager[Store]:
    store = meter_store(Store(settings.store, settings.storage_options, settings.keep, settings.redis), meter, plan)
    store.check_writable()
    if pinned := store.pinned():
        notices.print(f"The store is pinned to version {pinned}, so new models wait for `rollback --release`.")
    return mirrored(store)


def online_of(settings: Settings) -> Online | None:
    if not isinstance(settings, RunSettings) or not (settings.online or settings.entity):
        return None
    if not settings.online:
        raise SettingError("--entity was given, but it concerns only an online store. Add --online, or leave it out.")
    return Online(settings.online, by_id=settings.entity not in (None, settings.model_per))


def recovery_of(settings: RunSettings, store: Store, stop: threading.Event) -> Recovery:
    options = RecoveryOptions(settings.checkpoint_every, settings.checkpoint_codec, settings.resume)
    return Recovery(store, options, stop)


def destinations(settings: Settings) -> dict[str, Destination]:
    """The outputs that are asked for, by their settings' names."""
    names = "out", "events", "alarms", "dead_letters", "offline"
    urls = {name: url for name in names if (url := getattr(settings, name, None))}
    found = {
        name: Destination(url, settings.storage_options, settings.kafka_options).check(name)
        for name, url in urls.items()
    }
    seen = {Destination(url).place: "INPUT" for url in settings.inputs if is_kafka(url)}
    for name, destination in found.items():
        if (other := seen.setdefault(destination.place, flag(name))) != flag(name):
            raise SettingError(f"{other} and {flag(name)} are both {shown(destination.url)}. Give each its own.")
    return found


def _window(settings: RunSettings) -> Window:
    if settings.window is None:
        raise SettingError(missing("window"))
    return Window(settings.window, settings.slide, settings.out_of_order, settings.idle_after)
