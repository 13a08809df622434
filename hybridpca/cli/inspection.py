"""`inspect`: a store's versions, and the figures of one."""

import json

import click
from rich.table import Table
from rich.text import Text

from hybridpca.cli.display import counted, model_line, results
from hybridpca.core.model import NO_LIMIT
from hybridpca.core.rows import listed, numbered_names
from hybridpca.core.summary import COMPONENT_COLUMNS, component_rows
from hybridpca.redaction import shown
from hybridpca.store.folder import StorageOptions
from hybridpca.store.format import describe
from hybridpca.store.snapshots import Store

_SHOWN_COMPONENTS = 20
_SHOWN_KEYS = 20


def show_store(url: str, key: str | None, version: int | None, as_json: bool, storage_options: StorageOptions) -> None:
    store = Store(url, storage_options).of_key(key)
    if key is None and not store.latest() and (keys := store.keys()):
        summary = f"{shown(url)} holds {counted(len(keys), 'key')}: {listed(keys, _SHOWN_KEYS)}. See one with --key."
        click.echo(json.dumps({"keys": keys}, indent=2) if as_json else summary)
        return
    snapshot, versions, pinned = store.read(version), store.versions(), store.pinned()
    model, facts = snapshot.model, describe(snapshot)
    names = model.feature_names or numbered_names(model.n_features)
    ratios = model.explained_variance_ratio
    if as_json:
        figures = {
            "explained_variance": model.explained_variance.tolist(),
            "explained_variance_ratio": ratios.tolist(),
        }
        sizes = {"n_features": model.n_features, "n_components": model.n_components, "n_outputs": model.n_outputs}
        sizes["missing_values"], more = model.missing_values, {"kept_condition": model.kept_condition}
        click.echo(
            json.dumps(
                {
                    **facts,
                    "feature_names": names,
                    "columns": model.columns,
                    **sizes,
                    **figures,
                    **more,
                    "versions": versions,
                    "pinned": pinned,
                },
                indent=2,
            )
        )
        return

    results.print(
        f"{store.folder.label} holds {counted(len(versions), 'version')}, from {versions[0]} to {versions[-1]}."
    )
    if pinned is not None:
        results.print(f"It is pinned to version {pinned}, until `hybridpca rollback --release`.")
    results.print(model_line(model))
    if snapshot.copy_of is not None:
        results.print(f"A rollback made it from version {snapshot.copy_of}.")
    if not model.n_components:
        return
    window = "all its input" if model.window_end is None else f"[{facts['window_start']}, {facts['window_end']})"
    results.print(f"Fitted on {window}; stored at {facts['created']}.")
    if model.missing_values:
        results.print(f"Missing in its rows: {counted(model.missing_values, 'value')}.")
    named = zip(
        ("distance",) if model.weighs_residual else ("T2", "SPE"),
        model.limits.in_force(model.weighs_residual),
        strict=True,
    )
    limits = ", ".join(f"{name} {limit:.4g}" for name, limit in named if limit < NO_LIMIT)
    results.print(f"Alarm limits, {model.limit_rule}: {limits}.")
    if model.drift is not None:
        results.print(f"Drift from the model before: {model.drift:.1f} degrees.")
    method, iterations, residual = model.convergence
    results.print(f"Solver: {method}, {counted(iterations, 'iteration')}, residual {residual:.1e}.")
    if model.condition and model.kept_condition:
        results.print(
            f"Condition number: {model.condition:.3g} at rank {model.rank}, and {model.kept_condition:.3g} kept."
        )
    table = Table(*COMPONENT_COLUMNS, box=None)
    for cells in component_rows(model, _SHOWN_COMPONENTS):
        table.add_row(*map(Text, cells))
    results.print(table, soft_wrap=False)
    if model.n_components > _SHOWN_COMPONENTS:
        results.print(f"--json lists all {model.n_components} components.")
