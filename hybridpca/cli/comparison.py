"""`inspect --compare`: how one version differs from another."""

import json
from typing import Any

import click
import numpy as np

from hybridpca.cli.display import model_line, results
from hybridpca.core.continuity import drift
from hybridpca.core.model import NO_LIMIT, Model
from hybridpca.core.rows import listed, numbered_names

_SHOWN_FEATURES = 5


def show_comparison(before: Model, after: Model, as_json: bool) -> None:
    found = _differences(before, after)
    if as_json:
        click.echo(json.dumps(found, indent=2))
        return
    results.print(f"{model_line(before)}\n{model_line(after)}")
    for change in ("added", "removed"):
        if found[change]:
            results.print(f"Features {change}: {listed(found[change])}.")
    if found["drift"] is not None:
        results.print(f"Their subspaces are up to {found['drift']:.1f} degrees apart.")
    for name, (old, new) in found["limits"].items():
        results.print(f"The limit of {name} goes from {old:.4g} to {new:.4g}.")
    if found["mean_shifts"]:
        shifts = ", ".join(f"{name!r} {shift:+.3g}" for name, shift in found["mean_shifts"].items())
        results.print(f"The means that moved most, in version {before.version}'s scaled units: {shifts}.")


def _differences(before: Model, after: Model) -> dict[str, Any]:
    old, new = ({name: at for at, name in enumerate(_names(model))} for model in (before, after))
    shared = [name for name in old if name in new]
    at_old, at_new = ([places[name] for name in shared] for places in (old, new))
    shifts = (after.mean[at_new] - before.mean[at_old]) / before.scale[at_old]
    learned = before.n_components and after.n_components
    moved = [at for at in np.argsort(-np.abs(shifts), kind="stable")[:_SHOWN_FEATURES] if shifts[at] and learned]
    alike = old == new and before.lags == after.lags and learned
    limits = zip(before.limits._fields, before.limits, after.limits, strict=True)
    return {
        "versions": [before.version, after.version],
        "n_samples": [before.n_samples, after.n_samples],
        "n_components": [before.n_components, after.n_components],
        "variance_kept": [float(model.explained_variance_ratio.sum()) for model in (before, after)],
        "added": [name for name in new if name not in old],
        "removed": [name for name in old if name not in new],
        "drift": drift(after.components, after.explained_variance, before) if alike else None,
        "limits": {name: [one, other] for name, one, other in limits if max(one, other) < NO_LIMIT},
        "mean_shifts": {shared[at]: float(shifts[at]) for at in moved},
    }


def _names(model: Model) -> tuple[str, ...]:
    return model.feature_names or numbered_names(model.n_features)
