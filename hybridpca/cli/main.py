"""The commands and their flags. The work is imported only when a command runs, to keep --help quick."""

import io
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast, get_origin

import click
from click.core import ParameterSource

from hybridpca.cli import store_commands
from hybridpca.cli.settings import (
    FitSettings,
    MonitorSettings,
    RunSettings,
    ScoreSettings,
    Settings,
    flag,
)
from hybridpca.errors import HybridPCAError
from hybridpca.redaction import redacted

_INTERRUPTED = 130
_COUNT = click.IntRange(1, 10**7)


def _with_settings(kind: type[Settings]) -> Callable[[Callable[[Any], None]], click.Command]:
    """Make a command whose flags are the fields of `kind`."""

    def decorate(job: Callable[[Any], None]) -> click.Command:
        @click.pass_context
        def callback(context: click.Context, /, config: Path | None, **values: object) -> None:
            given = {k: v for k, v in values.items() if context.get_parameter_source(k) is ParameterSource.COMMANDLINE}
            job(kind.gather(config, {name: value for name, value in given.items() if value != ()}))

        params: list[click.Parameter] = [click.Argument(["inputs"], nargs=-1, metavar="INPUT...")]
        for name, field in sorted(kind.model_fields.items(), key=lambda item: not item[1].is_required()):
            if field.description is None or not isinstance(field.json_schema_extra, dict):
                continue
            switch = field.annotation in (bool, bool | None)
            note = "  [required]" if field.is_required() else f"  [default: {field.default}]" if field.default else ""
            option = click.Option(
                [f"{flag(name)}/--no-{flag(name)[2:]}" if switch else flag(name)],
                metavar=None if switch else str(field.json_schema_extra["metavar"]),
                multiple=get_origin(field.annotation) is list,
                help=field.description + note,
            )
            params.append(option)
        command = click.Command(job.__name__, callback=callback, params=params, help=job.__doc__)
        cli.add_command(store_commands.config_option(command))
        return command

    return decorate


@click.group(
    commands=store_commands.COMMANDS, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(package_name="hybridpca")
def cli() -> None:
    """Exact PCA for wide data that never stops arriving.

    An INPUT is a CSV, JSON Lines, Excel, Parquet, Arrow or .npy file, a folder, a glob, a URL such as
    s3://bucket/rows/*.parquet, or - for standard input. `run` and `monitor` also follow kafka://host:port/topic.
    """


@cli.command()
@click.option("--store", metavar="URL", default="hybridpca-demo", show_default=True, help="Where the models go.")
def demo(store: str) -> None:
    """Watch a generated sensor stream, with nothing to set up."""
    from hybridpca.cli.demo import run_demo

    run_demo(store)


@_with_settings(FitSettings)
def fit(settings: FitSettings) -> None:
    """Fit one model to all the rows."""
    from hybridpca.cli import jobs

    _metered(jobs.fit, settings)


@_with_settings(RunSettings)
def run(settings: RunSettings) -> None:
    """Reduce a stream, with one model for each window."""
    _run(settings)


@_with_settings(MonitorSettings)
def monitor(settings: MonitorSettings) -> None:
    """Raise alarms on a stream, and keep alarmed rows out of the model."""
    _run(settings)


def _run(settings: RunSettings) -> None:
    from hybridpca.cli import following, jobs
    from hybridpca.sources.kafka_topic import is_kafka

    _metered(following.follow if settings.follow or any(map(is_kafka, settings.inputs)) else jobs.run, settings)


def _metered(job: Callable[..., None], settings: Settings) -> None:
    from hybridpca.cli.common import metered

    with metered(settings) as meter:
        job(settings, meter)


@_with_settings(ScoreSettings)
def score(settings: ScoreSettings) -> None:
    """Apply a stored model, unchanged."""
    from hybridpca.cli import jobs

    _metered(jobs.score, settings)


@cli.group()
def dashboards() -> None:
    """The Grafana dashboards."""


@dashboards.command()
@click.option("--url", required=True, help="Grafana's address. The token is taken from $GRAFANA_TOKEN.")
@click.option(
    "--prometheus", metavar="URL", help="As Grafana reaches it.  [default: as before, or http://localhost:9090]"
)
def push(url: str, prometheus: str | None) -> None:
    """Create or update the folder, the data source and the dashboards."""
    from hybridpca.observe.grafana import TOKEN_VARIABLE, Grafana

    for address in Grafana(url, os.environ.get(TOKEN_VARIABLE, "")).provision(prometheus):
        click.echo(f"Pushed {address}")


@dashboards.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
def write(folder: Path) -> None:
    """Write their JSON into a folder, for Grafana's file provisioning."""
    from hybridpca.observe.dashboards import as_text, dashboards

    folder.mkdir(parents=True, exist_ok=True)
    for uid, definition in dashboards().items():
        (path := folder / f"{uid}.json").write_text(as_text(definition))
        click.echo(f"Wrote {path}")


@cli.command()
@click.option("--features", type=_COUNT, required=True, metavar="N", help="Columns in a row.")
@click.option("--rate", type=click.FloatRange(1e-6, 1e15), required=True, metavar="N", help="Rows a second.")
@click.option("--window", required=True, metavar="SPAN", help="Window size, such as 5min or 500rows.")
@click.option("--slide", metavar="SPAN", help="Step between windows.  [default: the size]")
@click.option("--components", type=_COUNT, metavar="K", help="How many to keep.  [default: 50, or all if fewer]")
@click.option("--partitions", type=_COUNT, default=1, metavar="N", help="Source partitions.  [default: 1]")
@click.option("--dtype", type=click.Choice(["float32", "float64"]), default="float32", show_default=True)
def plan(
    features: int, rate: float, window: str, slide: str | None, components: int | None, partitions: int, dtype: str
) -> None:
    """Advise on workers, memory and solver, after measuring this machine."""
    from hybridpca.cli.planning import show_plan
    from hybridpca.windows.window import Window

    show_plan(features, components or min(50, features), partitions, Window(window, slide), rate, dtype)


def main() -> None:
    # A column's name must not fail a job in a locale that cannot spell it.
    cast(io.TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        cli.main(prog_name="hybridpca", standalone_mode=False)
    except click.ClickException as error:
        error.show(said := io.StringIO())
        click.echo(redacted(said.getvalue()), err=True, nl=False)
        sys.exit(error.exit_code)
    except (HybridPCAError, OSError, MemoryError) as error:
        click.echo(redacted(f"Error: {error}"), err=True)
        sys.exit(1)
    except click.Abort, KeyboardInterrupt:
        click.echo("Stopped.", err=True)
        sys.exit(_INTERRUPTED)
