"""The commands and their flags. The work is imported only when a command runs, to keep --help quick."""

import io
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast, get_origin

import click
from click.core import ParameterSource

from hybridpca.cli.settings import (
    FitSettings,
    MonitorSettings,
    Publishing,
    RunSettings,
    ScoreSettings,
    Settings,
    flag,
    storage_options,
)
from hybridpca.errors import HybridPCAError
from hybridpca.redaction import redacted

if TYPE_CHECKING:
    from hybridpca.core.model import Model

_INTERRUPTED = 130
_COUNT = click.IntRange(1, 10**7)
_key = click.option("--key", metavar="VALUE", help="One key of a store with a model for each.")
_version = click.option("--version", type=int, metavar="N", help="The model.  [default: the current one]")
_config = click.option(
    "--config",
    type=click.Path(dir_okay=False, path_type=Path),
    help="YAML file of settings. Flags override it.",
)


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
        cli.add_command(_config(command))
        return command

    return decorate


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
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


@cli.command()
@click.argument("url")
@_key
@_config
def rebaseline(url: str, key: str | None, config: Path | None) -> None:
    """Have the job that monitors into a store take the present as normal."""
    from hybridpca.redaction import shown
    from hybridpca.store.snapshots import Store

    Store(url, storage_options(config)).request_rebaseline(key)
    click.echo(
        f"Asked. A job that monitors into {shown(url)} hears it within seconds, or else the next one that has it as "
        "both --store and --init."
    )


@_with_settings(ScoreSettings)
def score(settings: ScoreSettings) -> None:
    """Apply a stored model, unchanged."""
    from hybridpca.cli import jobs

    _metered(jobs.score, settings)


@cli.command()
@click.argument("url")
@_version
@click.option("--compare", type=int, metavar="N", help="Show how it differs from this version.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@_key
@_config
def inspect(
    url: str, key: str | None, version: int | None, compare: int | None, as_json: bool, config: Path | None
) -> None:
    """Show a store's versions, and the figures of one."""
    from hybridpca.cli.comparison import show_comparison
    from hybridpca.cli.inspection import show_store

    if compare is None:
        show_store(url, key, version, as_json, storage_options(config))
    else:
        show_comparison(_model(url, compare, key, config), _model(url, version, key, config), as_json)


def _model(url: str, version: int | None, key: str | None, config: Path | None) -> "Model":
    from hybridpca.store.snapshots import load_model

    return load_model(url, version, key=key, storage_options=storage_options(config))


@cli.command()
@click.argument("store")
@click.option("--to", type=int, metavar="VERSION", help="The version to bring back.")
@click.option("--release", is_flag=True, help="Let the newest model take over again.")
@click.option("--redis", metavar="URL", help="Update Redis too, as a running job or the bucket's events would.")
@_key
@_config
def rollback(
    store: str, to: int | None, release: bool, redis: str | None, key: str | None, config: Path | None
) -> None:
    """Publish an earlier model again, and pin the store to it."""
    from hybridpca.cli import distribution

    if release == (to is not None):
        raise click.UsageError("Give either --to VERSION or --release.")
    distribution.rollback(store, to, key, Publishing.gather(config, {"redis": redis} if redis else {}))


@cli.command()
@click.argument("store")
@click.option("--host", default="127.0.0.1", show_default=True, help="Any other needs TLS and $HYBRIDPCA_TOKEN.")
@click.option("--port", type=click.IntRange(0, 65535), default=50051, show_default=True, metavar="PORT")
@click.option("--tls-cert", type=click.Path(path_type=Path), metavar="FILE", help="The certificate chain, as PEM.")
@click.option("--tls-key", type=click.Path(path_type=Path), metavar="FILE", help="Its private key, as PEM.")
@click.option("--max-request-mb", type=click.IntRange(1, 1024), default=16, show_default=True, metavar="N")
@_key
@_config
def serve(
    store: str,
    host: str,
    port: int,
    tls_cert: Path | None,
    tls_key: Path | None,
    max_request_mb: int,
    key: str | None,
    config: Path | None,
) -> None:
    """Stream a store's models, and score rows, by gRPC. STORE may be redis://."""
    from hybridpca.serving.rpc import TOKEN_VARIABLE, messages

    # Before the imports that need the extra.
    messages()
    from hybridpca.cli import distribution
    from hybridpca.serving.grpc_server import Door

    door = Door(host, port, max_request_mb << 20, tls_cert, tls_key, os.environ.get(TOKEN_VARIABLE))
    distribution.serve(store, key, door, storage_options(config))


@cli.command()
@click.argument("store")
@click.option("--out", metavar="FILE", default="model.onnx", show_default=True, help="Where it goes.")
@click.option("--dtype", type=click.Choice(["float32", "float64"]), default="float32", show_default=True)
@_version
@_key
@_config
def export(store: str, out: str, dtype: str, version: int | None, key: str | None, config: Path | None) -> None:
    """Write a model as ONNX, for consumers in other languages."""
    from hybridpca.cli.distribution import write_file
    from hybridpca.serving.onnx_export import to_onnx

    write_file(out, to_onnx(_model(store, version, key, config), dtype), storage_options(config))


@cli.command()
@click.argument("store")
@click.option("--entity", required=True, metavar="NAME", help="What Feast is to call the entities' key.")
@click.option("--view", default="hybridpca", show_default=True, metavar="NAME", help="Of the feature view.")
@click.option("--out", metavar="FILE", default="hybridpca_view.py", show_default=True, help="In a Feast repository.")
@_key
@_config
def feast(store: str, entity: str, view: str, out: str, key: str | None, config: Path | None) -> None:
    """Write the Feast definitions for a model's output."""
    from hybridpca.cli.distribution import write_file
    from hybridpca.serving.feast_definitions import feast_definitions

    write_file(out, feast_definitions(_model(store, None, key, config), view, entity).encode(), storage_options(config))


@cli.command()
@click.argument("store")
@click.option("--scores", metavar="FILE", help="A job's --out, for control charts, incidents and a map.")
@click.option("--out", metavar="FILE", default="report.html", show_default=True, help="Where the page goes.")
@_key
@click.option("--model-per", metavar="NAME", help="With --key, the column of keys in the scores.")
@_config
def report(
    store: str, scores: str | None, out: str, key: str | None, model_per: str | None, config: Path | None
) -> None:
    """Write one HTML page about a store, which works offline."""
    from hybridpca.cli.reporting import write_report

    write_report(store, scores, out, key, model_per, storage_options(config))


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
    except (click.Abort, KeyboardInterrupt):
        click.echo("Stopped.", err=True)
        sys.exit(_INTERRUPTED)
