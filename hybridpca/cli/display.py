"""What the commands show. Notices and progress go to standard error, results to standard output."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import Progress, TaskID

from hybridpca.core.model import NO_LIMIT, Model

if TYPE_CHECKING:
    from hybridpca.stream import file_jobs

# Without markup, a column named [red] stays text.
results = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
notices = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


@contextmanager
def progress_bars(total: int) -> Iterator["file_jobs.Progress"]:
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
