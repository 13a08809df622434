"""The report's charts, as images that a page can hold."""

import base64
import io
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter, PercentFormatter

from hybridpca.core.model import NO_LIMIT, Model
from hybridpca.core.summary import largest_loadings
from hybridpca.observe.report_data import STATISTICS, Digest

_BLUE, _PALE, _RED, _ORANGE, _GREY = "#1f5fa8", "#a9c6e8", "#c62828", "#d97b12", "#666666"
_STYLE = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": f"cycler(color={[_BLUE, _ORANGE, _GREY]})",
    "date.converter": "concise",
    "legend.frameon": False,
    # The browser then sets the text, in any script, and a name between dollar signs is no formula.
    "svg.fonttype": "none",
    "text.parse_math": False,
}
_WIDTH, _MARKED_INCIDENTS = 11, 5
_SCREE_COMPONENTS, _LOADED_COMPONENTS, _LOADINGS, _LONGEST_NAME = 50, 6, 8, 28
_TITLES = {
    "score": "Score: how many times its limit a row is",
    "spe": "SPE: the residual",
    "t2": "T²: within the components",
}


def image(height: float, draw: Callable[..., None], *subjects: Any) -> str:
    """A data URL. As an image, nothing in it can act on the page."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure, buffer = Figure((_WIDTH, height), layout="constrained"), io.BytesIO()
        draw(figure, *subjects)
        figure.savefig(buffer, format="svg", dpi=130, metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def scree(figure: Figure, model: Model) -> None:
    ratios = model.explained_variance_ratio[:_SCREE_COMPONENTS]
    numbers, axes = np.arange(1, len(ratios) + 1), figure.subplots()
    axes.bar(numbers, ratios, label="Share of the variance")
    axes.plot(numbers, ratios.cumsum(), "o-", color=_ORANGE, markersize=3, label="Running share")
    axes.set(xlabel="Component", ylim=(0, 1.02))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside upper right", ncols=2)


def loading_rows(model: Model) -> int:
    return -(-min(model.n_components, _LOADED_COMPONENTS) // 3)


def loadings(figure: Figure, model: Model) -> None:
    for index in range(min(model.n_components, _LOADED_COMPONENTS)):
        names, values = zip(*largest_loadings(model, index, _LOADINGS)[::-1], strict=True)
        axes = figure.add_subplot(loading_rows(model), 3, index + 1)
        axes.barh(range(len(values)), values, color=[_BLUE if value > 0 else _ORANGE for value in values])
        axes.set_yticks(range(len(values)), list(map(_label, names)))
        axes.axvline(0, color=_GREY, linewidth=0.6)
        axes.set_title(f"pc{index + 1}, {model.explained_variance_ratio[index]:.1%}")


def statistics_in(digest: Digest) -> list[str]:
    return [name for name in STATISTICS if name in digest and (digest[f"{name} peak"] > 0).any()]


def control(figure: Figure, digest: Digest, limits: dict[str, Any]) -> None:
    """`limits` has each statistic's limit in each bin."""
    names, timed = statistics_in(digest), digest.in_time_order and digest["stamp"].dtype.kind == "M"
    across = digest["stamp" if timed else "row"]
    for axes, name in zip(figure.subplots(len(names), sharex=True, squeeze=False)[:, 0], names, strict=True):
        if digest.step > 1:
            axes.plot(
                across, digest[f"{name} peak"], color=_PALE, linewidth=0.7, label=f"Highest of {digest.step:,} rows"
            )
        axes.plot(across, digest[name], linewidth=0.7, label="Median" if digest.step > 1 else "Row")
        axes.plot(
            across,
            np.where(limits[name] < NO_LIMIT, limits[name], np.nan),
            "--",
            color=_RED,
            drawstyle="steps-post",
            linewidth=1,
            label="Limit",
        )
        for number, run in enumerate(digest.incidents[:_MARKED_INCIDENTS], 1):
            ends = (run.start, run.end) if timed else (run.first, run.first + run.rows - 1)
            axes.axvspan(*ends, color=_RED, alpha=0.15, label="Incident" if number == 1 else None)
            if name == names[0]:
                axes.text(
                    ends[0], 1, str(number), color=_RED, ha="right", va="top", transform=axes.get_xaxis_transform()
                )
        _logarithmic(axes).set_title(_TITLES[name])
        axes.margins(x=0.005)
    axes.set_xlabel("Time, UTC" if timed else "Row")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper right", ncols=4)


def plane(figure: Figure, digest: Digest) -> None:
    axes, normal, alarmed = (
        figure.subplots(),
        digest["normal"],
        digest["alarmed"][:: len(digest["alarmed"]) // 5000 + 1],
    )
    axes.scatter(normal[:, 0], normal[:, 1], s=5, alpha=0.35, linewidths=0, rasterized=True, label="Rows")
    if len(alarmed):
        axes.scatter(
            alarmed[:, 0], alarmed[:, 1], s=7, color=_RED, alpha=0.6, linewidths=0, rasterized=True, label="Alarms"
        )
    axes.set(xlabel="pc1", ylabel="pc2")
    figure.legend(loc="outside upper right", ncols=2, markerscale=2.5)


def history(figure: Figure, versions: Sequence[dict[str, Any]]) -> None:
    """`versions` has some figures of each."""
    shown = {
        "Condition number": {"condition": "Whole", "kept_condition": "Kept part"},
        "Dimensions": {"n_components": "Components", "rank": "Rank"},
        "Drift, degrees": {"drift": "From the model before"},
    }
    numbers = [version["version"] for version in versions]
    for axes, (title, lines) in zip(figure.subplots(1, 3), shown.items(), strict=True):
        for name, label in lines.items():
            if not np.isnan(values := np.array([version[name] for version in versions], float)).all():
                axes.plot(numbers, values, "o-" if len(numbers) < 40 else "-", markersize=3, linewidth=1, label=label)
        _logarithmic(axes) if "condition" in lines and axes.lines else axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
        axes.set(title=title, xlabel="Version")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        if axes.lines:
            axes.legend()


def _logarithmic(axes: Any) -> Any:
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    low = min(max(low, high * 1e-9), high / 5)
    axes.set_ylim(low, high)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,), numticks=8))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    return axes


def _label(name: str) -> str:
    """XML cannot hold control characters."""
    name = "".join(letter if letter.isprintable() else " " for letter in name)
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 9]}…{name[-8:]}"
