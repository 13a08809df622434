"""What people are shown of a model, on a terminal, in a notebook and in the report."""

from html import escape
from typing import TYPE_CHECKING

import numpy as np

from hybridpca.core.rows import numbered_names

if TYPE_CHECKING:
    from hybridpca.core.model import Model

COMPONENT_COLUMNS = ("Component", "Variance", "Share", "Running share", "Largest loadings")

_NOTEBOOK_COMPONENTS = 10


def largest_loadings(model: Model, component: int, count: int) -> list[tuple[str, float]]:
    names, loadings = model.feature_names or numbered_names(model.n_features), model.components[component]
    places = (divmod(at, len(names)) for at in np.argsort(-abs(loadings), kind="stable")[:count].tolist())
    return [(names[at] + f"[-{lag}]" * bool(lag), float(loadings[lag * len(names) + at])) for lag, at in places]


def component_rows(model: Model, count: int) -> list[tuple[str, ...]]:
    ratios = model.explained_variance_ratio
    return [
        (
            f"pc{index + 1}",
            f"{variance:.4g}",
            f"{ratios[index]:.1%}",
            f"{ratios[: index + 1].sum():.1%}",
            ", ".join(f"{name} {loading:+.2f}" for name, loading in largest_loadings(model, index, 3)),
        )
        for index, variance in enumerate(model.explained_variance[:count])
    ]


def _span(model: Model) -> str:
    start, end = moment(model.window_start), moment(model.window_end)
    return f"{start} to {end.removeprefix(start.partition(' ')[0]).strip()}"


def facts(model: Model) -> dict[str, str]:
    window = None if model.window_end is None else _span(model)
    found = {
        "Key": model.key,
        "Version": model.version or None,
        "Window": window,
        "Rows": f"{model.n_samples:,}",
        "Features": f"{model.n_features:,}",
        "Components" if model.n_components else "Outputs": f"{model.n_components or model.n_outputs:,}",
        "Variance kept": f"{model.explained_variance_ratio.sum():.1%}" if model.n_components else None,
        "Condition number": model.condition and _figure(model.condition),
        "Of the kept part": model.kept_condition and _figure(model.kept_condition),
        "Missing values": f"{model.missing_values:,}" if model.missing_values else None,
    }
    return {name: str(value) for name, value in found.items() if value is not None}


def _figure(value: float) -> str:
    return f"{float(f'{value:.3g}'):,g}"


def moment(stamp: object) -> str:
    if isinstance(stamp, np.datetime64):
        return str(stamp.astype("datetime64[s]")).replace("T", " ")
    return f"row {stamp:,}"


def notebook_html(model: Model) -> str:
    def row(cells: tuple[str, ...], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    about = " · ".join(f"{escape(name)}: <b>{escape(value)}</b>" for name, value in facts(model).items())
    rows = [row(cells, "td") for cells in component_rows(model, _NOTEBOOK_COMPONENTS)]
    table = f"<table>{row(COMPONENT_COLUMNS, 'th')}{''.join(rows)}</table>" if rows else ""
    # Notebooks would set text between dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore"><p>{about}</p>{table}</div>'
