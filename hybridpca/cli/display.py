"""What the commands show. Notices and progress go to standard error, results to standard output."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import Progress, TaskID

from hybridpca.core.model import NO_LIMIT, Model
from hybridpca.core.rows import listed

if TYPE_CHECKING:
    from hybridpca.sources.columns import Columns
    from hybridpca.stream import file_jobs

MOST_NOTICES = 10
_MOST_NAMES = 40

# Without markup, a column named [red] stays text.
results = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
notices = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


@contextmanager
def progress_bars(total: int) -> Iterator[file_jobs.Progress]:
    """One bar for each stage, on a terminal."""
    with Progress(console=notices, transient=True, disable=not notices.is_terminal) as bars:
        stages: dict[str, TaskID] = {}

        def advance(stage: str, file_bytes: int) -> None:
            if stage not in stages:
                stages[stage] = bars.add_task(stage, total=total)
            bars.advance(stages[stage], file_bytes)

        yield advance


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def of_key(key: str | None) -> str:
    return "" if key is None else f"Key {key!r}: "


def model_line(model: Model) -> str:
    if model.method == "hashing":
        return (
            f"Version {model.version}: hashes {counted(model.n_features, 'feature')}, each in its own units, "
            f"to {counted(model.n_outputs, 'column')}. It raises no alarms."
        )
    sketch = f" Its sketch has an estimated accuracy of {model.accuracy:.2%}." if model.accuracy < 1 else ""
    few = " They are too few for alarms." * (model.limit_rule == "calibrated" and model.limits.spe == NO_LIMIT)
    drawn = " Its output is a place on a t-SNE map." if model.method == "tsne" else ""
    return (
        f"{of_key(model.key)}Version {model.version}: {counted(model.n_components, 'component')} of "
        f"{counted(model.n_features, 'feature')} keep {model.explained_variance_ratio.sum():.1%} of the variance "
        f"of {counted(model.n_samples, 'row')}.{sketch}{drawn}{few}"
    )


def show_columns(columns: Columns, source: str) -> None:
    selection = columns.selection
    numbers, categories = selection.features, selection.encoding.categories
    notices.print(f"Reading {source} with {counted(selection.width, 'feature')}.")
    roles = {
        "Numbers": numbers,
        "Categories": [category.column for category in categories if category.levels],
        "Categories, hashed": [category.column for category in categories if not category.levels],
    }
    for role, names in roles.items():
        if names:
            notices.print(f"{role} ({len(names):,}): {listed(names, _MOST_NAMES)}.")
    if selection.time:
        written = f", {selection.time_format}" if selection.time_format else ""
        notices.print(f"Time: {listed(list(filter(None, [selection.time, selection.clock])))}{written}.")
    if selection.id:
        notices.print(f"Id: {selection.id!r}.")
    if selection.key:
        notices.print(f"A model for each {selection.key!r}.")
    by_reason: dict[str, list[str]] = {}
    for name, reason in columns.left_out.items():
        by_reason.setdefault(reason, []).append(name)
    for reason, left in by_reason.items():
        for name in left[:MOST_NOTICES]:
            notices.print(f"Leaving out {name!r}: {reason}.")
        if len(left) > MOST_NOTICES:
            notices.print(f"Leaving out {counted(len(left) - MOST_NOTICES, 'more column')} for that reason.")
    for name in columns.doubtful[:MOST_NOTICES]:
        notices.print(f"{name!r} looks like an id. If it is one, name it with --ignore, --id-column or --categories.")
