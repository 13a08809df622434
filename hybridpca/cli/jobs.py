"""`fit`, `run`, `monitor` and `score`: from settings to a job, and from its outcome to a summary."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from fsspec.implementations.local import LocalFileSystem

from hybridpca.cli.display import counted, model_line, notices, progress_bars, results
from hybridpca.cli.events import EventLog
from hybridpca.cli.settings import (
    AlarmSettings,
    FitSettings,
    MonitorSettings,
    RunSettings,
    ScoreSettings,
    Settings,
    missing,
)
from hybridpca.cluster.workers import ClusterSpec
from hybridpca.core.model import Model
from hybridpca.core.rows import listed
from hybridpca.core.spec import PCASpec
from hybridpca.errors import SettingError
from hybridpca.sinks.files import FileSink
from hybridpca.sources.columns import Choices
from hybridpca.sources.files import FileSource
from hybridpca.store.folder import shown
from hybridpca.store.snapshots import Store, load_model
from hybridpca.stream.file_jobs import FileJob, Outcome
from hybridpca.stream.incidents import require_smoothing
from hybridpca.stream.lanes import Crew
from hybridpca.stream.plan import HashingPlan, WatchOptions, make_plan
from hybridpca.windows.window import Window

_MOST_NOTICES = 10


def fit(settings: FitSettings) -> None:
    spec, source = _spec(settings, steady=False), _source(settings, None)
    spec.most_components(spec.lagged_width(source.width))
    store = _writable_store(settings)
    with _job(settings, source, None) as (job, _):
        job.hash(HashingPlan(spec), store, None) if spec.method == "hashing" else job.fit(spec, store)


def run(settings: RunSettings) -> None:
    window = None if settings.method == "hashing" else _window(settings)
    init = load_model(settings.init, storage_options=settings.storage_options) if settings.init else None
    watch = WatchOptions(settings.accept_after, settings.smooth) if isinstance(settings, MonitorSettings) else None
    plan = make_plan(_spec(settings, steady=True), window, settings.decay, settings.refresh_every, init, watch)
    source, sink = _source(settings, init), _sink(settings, settings.out) if settings.out else None
    width = plan.output_width(source.width)
    store = _writable_store(settings)
    with _job(settings, source, sink) as (job, outcome):
        job.hash(plan, store, sink) if isinstance(plan, HashingPlan) else job.run(plan, store, sink)
    if outcome.thin_windows:
        results.print(f"{counted(outcome.thin_windows, 'window')} had too few rows for a model.")
    if settings.out:
        results.print(f"Wrote {shown(settings.out)}, with pc1 to pc{width}.")


def score(settings: ScoreSettings) -> None:
    require_smoothing(settings.smooth)
    model = load_model(settings.store, settings.version, settings.at, storage_options=settings.storage_options)
    source, sink = _source(settings, model), _sink(settings, settings.out)
    with _job(settings, source, sink) as (job, _):
        job.score(model, sink, settings.smooth)
    results.print(f"Wrote {shown(settings.out)}.")


def _window(settings: RunSettings) -> Window:
    if settings.window is None:
        raise SettingError(missing("window"))
    window = Window(settings.window, settings.slide)
    if not window.by_count and settings.time_column is None:
        raise SettingError(
            f"The window {settings.window!r} is a duration, so rows need times. "
            "Name their column with --time-column, or count rows, as in --window 500rows."
        )
    return window


def _spec(settings: FitSettings, steady: bool) -> PCASpec:
    # Hashing cannot standardise, so there the default does not apply.
    standardize = settings.standardize and (settings.method != "hashing" or "standardize" in settings.model_fields_set)
    shared = {"method", "device", "whiten", "solver", "accuracy", "seed", "precision", "chunk_size", "max_components"}
    shared |= {"limits", "false_alarm_rate", "lags", "align"}
    return PCASpec(settings.components, standardize, steady=steady, **settings.model_dump(include=shared))


def _writable_store(settings: FitSettings) -> Store:
    store = Store(settings.store, settings.storage_options, settings.keep)
    store.check_writable()
    return store


def _sink(settings: Settings, out: str) -> FileSink:
    return FileSink(out, settings.storage_options)


def _source(settings: Settings, model: Model | None) -> FileSource:
    choices = Choices(settings.time_column, settings.id_column, tuple(settings.ignore), model, settings.header)
    source = FileSource(settings.inputs, choices, settings.storage_options)
    features = source.columns.selection.features
    notices.print(
        f"Reading {counted(len(source.files), 'file')} with {counted(source.width, 'feature')}: {listed(features)}."
    )
    for note in source.notes[:_MOST_NOTICES]:
        notices.print(note)
    if not source.has_names:
        notices.print("The input has no header, so its columns are called x0, x1 and so on.")
    left_out = list(source.columns.left_out.items())
    for name, reason in left_out[:_MOST_NOTICES]:
        notices.print(f"Leaving out {name!r}: {reason}.")
    if len(left_out) > _MOST_NOTICES:
        notices.print(f"Leaving out {len(left_out) - _MOST_NOTICES:,} more columns.")
    return source


def _refuse_overwriting_input(source: FileSource, sink: FileSink, option: str) -> None:
    resolved = os.path.realpath if isinstance(sink.fs, LocalFileSystem) else str
    for file in source.files:
        if type(file.fs) is type(sink.fs) and resolved(file.path) == resolved(sink.path):
            raise SettingError(f"{option} names the input {file.label}, which would be lost. Choose another name.")


@contextmanager
def _job(settings: Settings, source: FileSource, sink: FileSink | None) -> Iterator[tuple[FileJob, Outcome]]:
    outcome, began = Outcome(), time.monotonic()
    cluster = ClusterSpec(scheduler=settings.scheduler, workers=settings.workers)
    events = settings.events if isinstance(settings, AlarmSettings) else None
    log = EventLog(_sink(settings, events) if events else None, timed=settings.time_column is not None)
    if sink is not None and log.sink is not None and sink.path == log.sink.path:
        raise SettingError(f"--out and --events are both {shown(sink.path)}. Give each its own file.")
    try:
        with ExitStack() as stack:
            for option, output in (("--out", sink), ("--events", log.sink)):
                if output is not None:
                    _refuse_overwriting_input(source, output, option)
                    stack.enter_context(output)
            progress = stack.enter_context(progress_bars(source.size))
            crew = stack.enter_context(closing(Crew(cluster.open())))
            yield FileJob(source, crew, progress, outcome, log.add), outcome
            log.flush()
    except BaseException:
        if outcome.models:
            notices.print(f"{_stored(outcome, settings)} They are whole.{' No output was written.' if sink else ''}")
        raise
    seconds = time.monotonic() - began
    if outcome.rows:
        results.print(
            f"Read {counted(outcome.rows, 'row')} in {seconds:.1f} s ({outcome.rows / seconds:,.0f} a second)."
        )
    if outcome.models:
        results.print(_stored(outcome, settings))
    if outcome.model is not None:
        results.print(model_line(outcome.model))
    if isinstance(settings, AlarmSettings) and (outcome.model is None or outcome.model.method != "hashing"):
        log.show(outcome.rows)


def _stored(outcome: Outcome, settings: Settings) -> str:
    models = counted(outcome.models, "model")
    return f"Stored {models} in {shown(settings.store)}, from version {outcome.first_version}."
