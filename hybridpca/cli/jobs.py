"""`fit`, `run`, `monitor` and `score` on files: from settings to a job, and from its outcome to a summary."""

import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple, cast

from fsspec.implementations.local import LocalFileSystem

from hybridpca.cli import common
from hybridpca.cli.display import MOST_NOTICES, counted, model_line, notices, progress_bars, results, show_columns
from hybridpca.cli.events import EventLog
from hybridpca.cli.settings import AlarmSettings, FitSettings, RunSettings, ScoreSettings, Settings, flag
from hybridpca.core.meter import Meter
from hybridpca.core.rows import listed
from hybridpca.errors import SettingError
from hybridpca.redaction import shown
from hybridpca.sinks.online import OnlineRows, require_times
from hybridpca.sinks.outlets import AlarmOutlet, Sink
from hybridpca.sources.choices import Choices
from hybridpca.sources.files import FileSource
from hybridpca.sources.kafka_topic import is_kafka
from hybridpca.sources.splits import Flaws
from hybridpca.store.folder import filesystem
from hybridpca.store.snapshots import Store, load_model
from hybridpca.store.state import State
from hybridpca.stream.file_jobs import Outcome
from hybridpca.stream.file_run import FileRun
from hybridpca.stream.incidents import require_smoothing
from hybridpca.stream.keyed_files import KeyedFiles
from hybridpca.stream.lanes import Crew
from hybridpca.stream.offline_copy import copy_rows
from hybridpca.stream.plan import HASHING_HAS_NO_KEYS, HashingPlan, Plan, use_of_times
from hybridpca.stream.recovery import Attempts, Keeper, stopped_by_signals
from hybridpca.stream.versions import Versions
from hybridpca.windows.window import seconds_of


def fit(settings: FitSettings, meter: Meter) -> None:
    spec = common.spec_of(settings, steady=False)
    if spec.method == "hashing" and settings.model_per:
        raise SettingError(HASHING_HAS_NO_KEYS)
    command = _Command(settings, meter, common.choices_of(settings, None, "unused"))
    spec.most_components(spec.lagged_width(command.source.width))
    with common.writable_store(settings, meter) as store:
        if spec.method == "hashing":
            command.carry_out(lambda job, _: job.hash(HashingPlan(spec), store, None))
        elif settings.model_per:
            command.carry_out(lambda job, _: KeyedFiles.like(job).fit_each(spec, Versions(None, store)))
        else:
            command.carry_out(lambda job, _: job.fit(spec, store.publish))


def run(settings: RunSettings, meter: Meter) -> None:
    plan = common.plan_of(settings)
    command = _Command(settings, meter, common.choices_of(settings, plan.init, use_of_times(plan)), plan)
    width = plan.output_width(command.source.width)
    with common.writable_store(settings, meter, plan) as store:
        if settings.offline:
            command.copy_offline(seconds_of("checkpoint_every", settings.checkpoint_every))
        if isinstance(plan, HashingPlan):
            command.carry_out(lambda job, outputs: job.hash(plan, store, outputs.rows))
        else:
            _run_windows(settings, plan, store, command)
    if command.outcome.thin_windows:
        results.print(f"{counted(command.outcome.thin_windows, 'window')} had too few rows for a model.")
    if settings.out:
        results.print(f"Wrote {shown(settings.out)}, with pc1 to pc{width}.")


def score(settings: ScoreSettings, meter: Meter) -> None:
    require_smoothing(settings.smooth)
    store, version, at = Store(settings.store, settings.storage_options), settings.version, settings.at
    if settings.model_per is None:
        model = load_model(settings.store, version, at, storage_options=settings.storage_options)
    elif (found := store.any_keys_model()) is None:
        raise SettingError(f"{store.folder.label} has no models by key. Fit with --model-per, or score without it.")
    else:
        model = found

    def work(job: FileRun, outputs: _Outputs) -> None:
        sink = cast(Sink, outputs.rows)
        if settings.model_per:
            KeyedFiles.like(job).score_each(model, store, version, at, sink, settings.smooth)
        else:
            job.score(model, sink, settings.smooth)

    _Command(settings, meter, common.choices_of(settings, model, "used")).carry_out(work)
    results.print(f"Wrote {shown(settings.out)}.")


def _run_windows(settings: RunSettings, plan: Plan, store: Store, command: _Command) -> None:
    class Unfinished(Exception):
        """Keeps the outputs from appearing."""

    resumed_at: list[int] = []

    def attempt(versions: Versions, state: State | None) -> bool:
        resumed_at.append(state["replay"]["rows"] if state else 0)
        command.outcome.rows_before = min(resumed_at)
        if state is not None:
            notices.print(f"Going on from the checkpoint, after {counted(resumed_at[-1], 'row')}.")
        with suppress(Unfinished):
            with command.attempt(recovery.start["job"]) as (job, outputs):
                begun, keeper = replace(plan, init=recovery.start["init"]), Keeper(recovery, job.crew)
                if plan.keyed:
                    KeyedFiles.like(job).run_each(begun, keeper, versions, *outputs)
                elif not job.run(begun, keeper, versions, state, *outputs):
                    raise Unfinished
                recovery.checkpoints.check()
            return True
        return False

    with stopped_by_signals(threading.Event()) as stop, command.summarised():
        recovery, source = common.recovery_of(settings, store, stop), command.source
        own = {
            "input": "files",
            "files": tuple(file.identity for file in source.files),
            "features": source.columns.features.columns or source.columns.selection.features,
            "out": bool(settings.out or settings.online),
        }
        recovery.claim(plan, command.choices.settings | own | {"init": shown(settings.init or "")}, dict)
        if not plan.keyed:
            recovery.expect_checkpoints()
        while not recovery.run(lambda: recovery.resume(attempt)):
            if stop.is_set():
                notices.print("The same command goes on from where this one has stopped.")
                raise KeyboardInterrupt
        recovery.finish()


class _Outputs(NamedTuple):
    rows: Sink | None
    alarms: AlarmOutlet | None


class _Command:
    def __init__(
        self, settings: Settings, meter: Meter, choices: Choices, plan: Plan | HashingPlan | None = None
    ) -> None:
        self.outcome = Outcome()
        self.choices, self.meter = choices, meter
        self.source = _source(settings, choices)
        self._settings = settings
        self._to = common.destinations(settings)
        self._online = common.online_of(settings)
        if self._online is not None:
            require_times(self.source.columns.selection.time is not None)
            self._entity, self._features = self._online.entity(self.source.columns.selection), self._online.open()
        self._cluster = common.cluster_for_files(settings, self.source, plan)
        for name, destination in self._to.items():
            _refuse_overwriting_input(self.source, destination.url, settings, flag(name))

    def carry_out(self, work: Callable[[FileRun, _Outputs], None]) -> None:
        """For a job without checkpoints, which starts over if it loses a worker."""
        attempts, name = Attempts(threading.Event()), uuid.uuid4().hex[:16]

        def attempt() -> None:
            with self.attempt(name) as opened:
                attempts.under_way = True
                work(*opened)

        with self.summarised():
            attempts.run(attempt)

    def copy_offline(self, commit_seconds: float) -> None:
        source, to = self.source, self._to["offline"]
        with closing(to.offline_outlet("files", source.columns, None)) as outlet:
            added = copy_rows(source.splits(), source.columns.features, outlet, commit_seconds)
        results.print(f"Added {counted(added, 'row')} that {shown(to.url)} did not have yet.")

    @contextmanager
    def attempt(self, job: str) -> Iterator[tuple[FileRun, _Outputs]]:
        selection = self.source.columns.selection
        to, key, self.outcome.rows = self._to, selection.id or selection.key, 0
        with ExitStack() as stack:
            sinks = {
                name: stack.enter_context(to[name].sink(job, name, key)) for name in ("out", "events") if name in to
            }
            alarms = stack.enter_context(closing(to["alarms"].alarm_outlet(key))) if "alarms" in to else None
            self._log = EventLog(sinks.get("events"), selection.time is not None, selection.key is not None)
            progress = stack.enter_context(progress_bars(self.source.size))
            crew = stack.enter_context(closing(Crew(self._cluster.open(), self.meter)))
            rows = OnlineRows(self._features, self._entity, sinks.get("out")) if self._online else sinks.get("out")
            yield FileRun(self.source, crew, progress, self.outcome, self._log.add), _Outputs(rows, alarms)
            self._log.flush()
            if alarms is not None:
                alarms.flush()

    @contextmanager
    def summarised(self) -> Iterator[None]:
        outcome, began = self.outcome, time.monotonic()
        try:
            yield
        except BaseException:
            unwritten = " No output was written." * ("out" in self._to and not is_kafka(self._to["out"].url))
            if outcome.versions:
                notices.print(f"{self._stored()} They are whole.{unwritten}")
            raise
        seconds = time.monotonic() - began
        if outcome.rows:
            read = outcome.rows - outcome.rows_before
            results.print(f"Read {counted(read, 'row')} in {seconds:.1f} s ({read / seconds:,.0f} a second).")
        _show_flaws(outcome.flaws)
        if outcome.versions:
            results.print(self._stored())
        if outcome.key_models:
            stored, keys = counted(outcome.key_models, "model"), outcome.keys - len(outcome.keys_without_model)
            results.print(f"Stored {stored} of {counted(keys, 'key')} in {shown(self._settings.store)}.")
        if bare := outcome.keys_without_model:
            results.print(f"No model, and so no scores, for {counted(len(bare), 'key')}: {listed(bare)}.")
        if outcome.model is not None:
            results.print(model_line(outcome.model))
        if isinstance(self._settings, AlarmSettings) and (outcome.model is None or outcome.model.method != "hashing"):
            self._log.show(outcome.rows)

    def _stored(self) -> str:
        versions = self.outcome.versions
        return (
            f"Stored {counted(len(versions), 'model')} in {shown(self._settings.store)}, from version {min(versions)}."
        )


def _source(settings: Settings, choices: Choices) -> FileSource:
    for url in filter(is_kafka, settings.inputs):
        raise SettingError(f"{shown(url)} never ends, but this command reads to the end. Use `run` or `monitor`.")
    source = FileSource(settings.inputs, choices, settings.storage_options)
    show_columns(source.columns, counted(len(source.files), "file"))
    for note in source.notes[:MOST_NOTICES]:
        notices.print(note)
    if not source.has_names:
        notices.print("The input has no header, so its columns are called x0, x1 and so on.")
    return source


def _show_flaws(flaws: Flaws) -> None:
    for note in dict.fromkeys(flaws.notes):
        results.print(note)
    if flaws.missing:
        words = f" {flaws.strays:,} of them were stray words." * (flaws.strays > 1)
        empty = f" {counted(flaws.empty_rows, 'row')} had no value at all." * bool(flaws.empty_rows)
        results.print(f"Missing: {counted(flaws.missing, 'value')}.{words}{empty}")


def _refuse_overwriting_input(source: FileSource, url: str, settings: Settings, option: str) -> None:
    if is_kafka(url):
        return
    fs, path = filesystem(url, settings.storage_options)
    resolved = os.path.realpath if isinstance(fs, LocalFileSystem) else str
    for file in source.files:
        if option == "--offline" and type(file.fs) is type(fs) and resolved(file.path).startswith(f"{resolved(path)}/"):
            raise SettingError(f"--offline holds the input {file.label}, whose rows would repeat. Leave it out.")
        if type(file.fs) is type(fs) and resolved(file.path) == resolved(path):
            raise SettingError(f"{option} names the input {file.label}, which would be lost. Choose another name.")
