"""One HTML page about a store, and perhaps a file of its scores, that needs nothing else to show."""

from collections import defaultdict
from contextlib import suppress
from typing import Any

import jinja2
import numpy as np

from hybridpca.core import summary
from hybridpca.core.model import NO_LIMIT, Model
from hybridpca.errors import SnapshotError
from hybridpca.observe import charts
from hybridpca.observe.report_data import Digest, Run
from hybridpca.store.snapshots import Store

_MOST_VERSIONS, _SHOWN_COMPONENTS, _BLAMED = 200, 10, 4
_FIGURES = ("version", "condition", "kept_condition", "n_components", "rank", "drift", "limits", "weighs_residual")


def report_html(store: Store, digest: Digest | None, scores_label: str | None = None) -> str:
    model, stored = store.read().model, store.versions()
    versions = _figures(
        store, [stored[at] for at in np.unique(np.linspace(0, len(stored) - 1, _MOST_VERSIONS, dtype=int))]
    )
    page: dict[str, Any] = {"store": store.folder.label, "facts": summary.facts(model), "versions": len(stored)}
    page["pinned"] = store.pinned()
    if model.n_components:
        page |= {"columns": summary.COMPONENT_COLUMNS, "components": summary.component_rows(model, _SHOWN_COMPONENTS)}
        page["scree"] = charts.image(2.8, charts.scree, model)
        page["loadings"] = charts.image(2.2 * charts.loading_rows(model), charts.loadings, model)
        learned = [figures for figures in versions if figures["copy_of"] is None]
        page["history"] = charts.image(2.8, charts.history, learned) if len(learned) > 1 else None
    if digest is not None:
        page |= {
            "digest": digest,
            "scores": scores_label,
            "judged": "score" in digest,
            "by_distance": model.weighs_residual,
        }
        page["incidents"] = [_incident(run, model) for run in digest.incidents]
        if count := len(charts.statistics_in(digest)):
            page["control"] = charts.image(0.5 + 1.7 * count, charts.control, digest, _limits(digest, versions))
        if "normal" in digest:
            page["plane"] = charts.image(4.5, charts.plane, digest)
    pages = jinja2.Environment(loader=jinja2.PackageLoader("hybridpca.observe", ""), autoescape=True, trim_blocks=True)
    return pages.get_template("report.html").render(page)


def _figures(store: Store, versions: list[int]) -> list[dict[str, Any]]:
    found = []
    for version in versions:
        # A running job's retention may take it.
        with suppress(SnapshotError):
            snapshot = store.read(version)
            figures = {name: getattr(snapshot.model, name) for name in _FIGURES}
            found.append(figures | {"copy_of": snapshot.copy_of})
    return found


def _limits(digest: Digest, versions: list[dict[str, Any]]) -> dict[str, Any]:
    """Where a bin's own version was not loaded, those of the last one before it."""
    places = np.searchsorted([version["version"] for version in versions], digest["version"], "right")
    limits = {name: [NO_LIMIT, *(getattr(version["limits"], name) for version in versions)] for name in ("spe", "t2")}
    return {"score": np.ones(len(places))} | {name: np.array(values)[places] for name, values in limits.items()}


def _incident(run: Run, model: Model) -> dict[str, Any]:
    leading, total = defaultdict[str, float](float), sum(run.blamed.values())
    for listed, score in run.blamed.items():
        # A name may have a comma in it.
        starts = (name for name in model.columns if f"{listed}, ".startswith(f"{name}, "))
        leading[max(starts, key=len, default=listed.partition(", ")[0])] += score / total
    blamed = [pair for pair in sorted(leading.items(), key=lambda pair: -pair[1])[:_BLAMED] if pair[1] >= 0.01]
    return vars(run) | {"start": summary.moment(run.start), "end": summary.moment(run.end), "blamed": blamed}
