"""The commands that take a store and no rows, and their flags."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import click

from hybridpca.cli.settings import Publishing, storage_options
from hybridpca.redaction import shown

if TYPE_CHECKING:
    from hybridpca.core.model import Model

_key = click.option("--key", metavar="VALUE", help="One key of a store with a model for each.")
_version = click.option("--version", type=int, metavar="N", help="The model.  [default: the current one]")
config_option = click.option(
    "--config",
    type=click.Path(dir_okay=False, path_type=Path),
    help="YAML file of settings. Flags override it.",
)


@click.command()
@click.argument("url")
@_version
@click.option("--compare", type=int, metavar="N", help="Show how it differs from this version.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@_key
@config_option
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


@click.command()
@click.argument("store")
@click.option("--to", type=int, metavar="VERSION", help="The version to bring back.")
@click.option("--release", is_flag=True, help="Let the newest model take over again.")
@click.option("--redis", metavar="URL", help="Update Redis too, as a running job or the bucket's events would.")
@_key
@config_option
def rollback(
    store: str, to: int | None, release: bool, redis: str | None, key: str | None, config: Path | None
) -> None:
    """Publish an earlier model again, and pin the store to it."""
    from hybridpca.cli import distribution

    if release == (to is not None):
        raise click.UsageError("Give either --to VERSION or --release.")
    distribution.rollback(store, to, key, Publishing.gather(config, {"redis": redis} if redis else {}))


@click.command()
@click.argument("store")
@click.option("--host", default="127.0.0.1", show_default=True, help="Any other needs TLS and $HYBRIDPCA_TOKEN.")
@click.option("--port", type=click.IntRange(0, 65535), default=50051, show_default=True, metavar="PORT")
@click.option("--tls-cert", type=click.Path(path_type=Path), metavar="FILE", help="The certificate chain, as PEM.")
@click.option("--tls-key", type=click.Path(path_type=Path), metavar="FILE", help="Its private key, as PEM.")
@click.option("--max-request-mb", type=click.IntRange(1, 1024), default=16, show_default=True, metavar="N")
@_key
@config_option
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


@click.command()
@click.argument("store")
@click.option("--out", metavar="FILE", default="model.onnx", show_default=True, help="Where it goes.")
@click.option("--dtype", type=click.Choice(["float32", "float64"]), default="float32", show_default=True)
@_version
@_key
@config_option
def export(store: str, out: str, dtype: str, version: int | None, key: str | None, config: Path | None) -> None:
    """Write a model as ONNX, for consumers in other languages."""
    from hybridpca.serving.onnx_export import to_onnx

    _write(out, to_onnx(_model(store, version, key, config), dtype), config)


@click.command()
@click.argument("store")
@click.option("--entity", required=True, metavar="NAME", help="What Feast is to call the entities' key.")
@click.option("--view", default="hybridpca", show_default=True, metavar="NAME", help="Of the feature view.")
@click.option("--out", metavar="FILE", default="hybridpca_view.py", show_default=True, help="In a Feast repository.")
@_key
@config_option
def feast(store: str, entity: str, view: str, out: str, key: str | None, config: Path | None) -> None:
    """Write the Feast definitions for a model's output."""
    from hybridpca.serving.feast_definitions import feast_definitions

    _write(out, feast_definitions(_model(store, None, key, config), view, entity).encode(), config)


@click.command()
@click.argument("store")
@click.option("--scores", metavar="FILE", help="A job's output files, for control charts, incidents and a map.")
@click.option("--out", metavar="FILE", default="report.html", show_default=True, help="Where the page goes.")
@_key
@click.option("--model-per", metavar="NAME", help="With --key, the column of keys in the scores.")
@config_option
def report(
    store: str, scores: str | None, out: str, key: str | None, model_per: str | None, config: Path | None
) -> None:
    """Write one HTML page about a store, which works offline."""
    from hybridpca.cli.reporting import write_report

    write_report(store, scores, out, key, model_per, storage_options(config))


@click.command()
@click.argument("url")
@_key
@config_option
def rebaseline(url: str, key: str | None, config: Path | None) -> None:
    """Have the job that monitors into a store take the present as normal."""
    from hybridpca.store.snapshots import Store

    Store(url, storage_options(config)).request_rebaseline(key)
    click.echo(
        f"Asked. A job that monitors into {shown(url)} hears it within seconds, or else the next one that has it as "
        "both --store and --init."
    )


def _model(url: str, version: int | None, key: str | None, config: Path | None) -> Model:
    from hybridpca.store.snapshots import load_model

    return load_model(url, version, key=key, storage_options=storage_options(config))


def _write(url: str, data: bytes, config: Path | None) -> None:
    from hybridpca.store.folder import write_whole

    write_whole(url, data, storage_options(config))
    click.echo(f"Wrote {shown(url)}.")


COMMANDS = inspect, rollback, serve, export, feast, report, rebaseline
