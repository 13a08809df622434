"""The panels as Grafana's JSON, in the classic schema, which /api/dashboards/db takes."""

import json
import re
from typing import Any

from grafana_foundation_sdk.builders import common, dashboard, prometheus, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as kinds
from grafana_foundation_sdk.models import dashboard as board

from hybridpca.observe.catalogue import PREFIX
from hybridpca.observe.panels import MODEL_HEALTH, PIPELINE, Panel

DATA_SOURCE_UID = "hybridpca-prometheus"

_SOURCE = board.DataSourceRef(type_val="prometheus", uid=DATA_SOURCE_UID)
_TAG = "hybridpca"
_HALF_WIDTH, _HEIGHT = 12, 8


def dashboards() -> dict[str, dict[str, Any]]:
    """By their uids."""
    titled = {"hybridpca-pipeline": ("pipeline", PIPELINE), "hybridpca-model-health": ("model health", MODEL_HEALTH)}
    return {uid: _dashboard(uid, f"hybridpca: {title}", panels) for uid, (title, panels) in titled.items()}


def as_text(definition: dict[str, Any]) -> str:
    return json.dumps(definition, indent=2, sort_keys=True) + "\n"


def _dashboard(uid: str, title: str, panels: list[Panel]) -> dict[str, Any]:
    jobs = (
        dashboard.QueryVariable("job")
        .label("Job")
        .datasource(_SOURCE)
        .query(f"label_values({PREFIX}rows_in_total, job)")
        .refresh(board.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .multi(True)
        .include_all(True)
    )
    others = dashboard.DashboardLink("hybridpca").type(board.DashboardLinkType.DASHBOARDS).tags([_TAG])
    builder = (
        dashboard.Dashboard(title)
        .uid(uid)
        .tags([_TAG])
        .refresh("30s")
        .time("now-1h", "now")
        .tooltip(board.DashboardCursorSync.CROSSHAIR)
        .link(others.include_vars(True).keep_time(True))
        .with_variable(jobs)
    )
    for number, panel in enumerate(panels, 1):
        builder.with_panel(_panel(number, panel))
    definition: dict[str, Any] = json.loads(JSONEncoder().encode(builder.build()))
    return definition


def _panel(number: int, panel: Panel) -> timeseries.Panel:
    legend = common.VizLegendOptions().show_legend(True).placement(kinds.LegendPlacement.BOTTOM)
    builder = (
        timeseries.Panel()
        .id(number)
        .title(panel.title)
        .description(panel.description)
        .unit(panel.unit)
        .datasource(_SOURCE)
        .span(_HALF_WIDTH)
        .height(_HEIGHT)
        .legend(legend.display_mode(kinds.LegendDisplayMode.LIST))
    )
    for letter, (label, query) in zip("ABCD", panel.queries.items(), strict=False):
        target = prometheus.Dataquery().ref_id(letter).datasource(_SOURCE).range()
        builder.with_target(target.expr(_of_chosen_jobs(query)).legend_format(f"{{{{job}}}} {label}"))
    if panel.logarithmic:
        builder.scale_distribution(common.ScaleDistributionConfig().type(kinds.ScaleDistribution.LOG).log(10))
    if panel.threshold is not None:
        steps = [board.Threshold(color="green"), board.Threshold(panel.threshold, "red")]
        builder.thresholds(dashboard.ThresholdsConfig().mode(board.ThresholdsMode.ABSOLUTE).steps(steps))
        builder.thresholds_style(common.GraphThresholdsStyleConfig().mode(kinds.GraphThresholdsStyleMode.DASHED))
    return builder


def _of_chosen_jobs(query: str) -> str:
    def selector(found: re.Match[str]) -> str:
        return PREFIX + found[1] + "{" + ", ".join(filter(None, ['job=~"$job"', found[2]])) + "}"

    return re.sub(r"@(\w+)(?:\{(.*?)\})?", selector, query)
