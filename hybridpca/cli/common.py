"""From settings to the parts that the commands on files and on endless sources both need."""

import threading

from hybridpca.cli.display import counted, notices
from hybridpca.cli.settings import FitSettings, MonitorSettings, RunSettings, Settings, flag, missing
from hybridpca.cluster.workers import ClusterSpec
from hybridpca.core.model import Model
from hybridpca.core.spec import PCASpec
from hybridpca.errors import SettingError
from hybridpca.sinks.outlets import Destination
from hybridpca.sources.columns import Choices, Columns
from hybridpca.sources.kafka_topic import is_kafka
from hybridpca.store.folder import shown
from hybridpca.store.snapshots import Store, load_model
from hybridpca.stream.plan import HashingPlan, Plan, WatchOptions, make_plan
from hybridpca.stream.recovery import Recovery, RecoveryOptions
from hybridpca.windows.window import Window

MOST_NOTICES = 10


def spec_of(settings: FitSettings, steady: bool) -> PCASpec:
    # Hashing cannot standardise, so there the default does not apply.
    standardize = settings.standardize and (settings.method != "hashing" or "standardize" in settings.model_fields_set)
    shared = {"method", "device", "whiten", "solver", "accuracy", "seed", "precision", "chunk_size", "max_components"}
    shared |= {"limits", "false_alarm_rate", "lags", "align"}
    return PCASpec(settings.components, standardize, steady=steady, **settings.model_dump(include=shared))


def plan_of(settings: RunSettings) -> Plan | HashingPlan:
    window = None if settings.method == "hashing" else _window(settings)
    init = load_model(settings.init, storage_options=settings.storage_options) if settings.init else None
    watch = WatchOptions(settings.accept_after, settings.smooth) if isinstance(settings, MonitorSettings) else None
    return make_plan(spec_of(settings, steady=True), window, settings.decay, settings.refresh_every, init, watch)


def choices_of(settings: Settings, model: Model | None) -> Choices:
    return Choices(settings.time_column, settings.id_column, tuple(settings.ignore), model, settings.header)


def cluster_of(settings: Settings) -> ClusterSpec:
    return ClusterSpec(scheduler=settings.scheduler, workers=settings.workers)


def writable_store(settings: FitSettings) -> Store:
    store = Store(settings.store, settings.storage_options, settings.keep)
    store.check_writable()
    return store


def recovery_of(settings: RunSettings, store: Store, stop: threading.Event) -> Recovery:
    options = RecoveryOptions(settings.checkpoint_every, settings.checkpoint_codec, settings.resume)
    return Recovery(store, options, stop)


def destinations(settings: Settings) -> dict[str, Destination]:
    """The outputs that are asked for, by their settings' names."""
    urls = {name: url for name in ("out", "events", "alarms", "dead_letters") if (url := getattr(settings, name, None))}
    found = {
        name: Destination(url, settings.storage_options, settings.kafka_options).check(alarms=name == "alarms")
        for name, url in urls.items()
    }
    seen = {Destination(url).place: "INPUT" for url in settings.inputs if is_kafka(url)}
    for name, destination in found.items():
        if (other := seen.setdefault(destination.place, flag(name))) != flag(name):
            raise SettingError(f"{other} and {flag(name)} are both {shown(destination.url)}. Give each its own.")
    return found


def show_left_out(columns: Columns) -> None:
    left_out = list(columns.left_out.items())
    for name, reason in left_out[:MOST_NOTICES]:
        notices.print(f"Leaving out {name!r}: {reason}.")
    if len(left_out) > MOST_NOTICES:
        notices.print(f"Leaving out {counted(len(left_out) - MOST_NOTICES, 'more column')}.")


def _window(settings: RunSettings) -> Window:
    if settings.window is None:
        raise SettingError(missing("window"))
    window = Window(settings.window, settings.slide, settings.out_of_order, settings.idle_after)
    if not window.by_count and settings.time_column is None and not is_kafka(settings.inputs[0]):
        raise SettingError(
            f"The window {settings.window!r} is a duration, so rows need times. "
            "Name their column with --time-column, or count rows, as in --window 500rows."
        )
    return window
