"""Which columns are features, and how each file's columns are matched to them."""

from dataclasses import dataclass, field, replace
from difflib import get_close_matches

from hybridpca.core.model import Model
from hybridpca.core.rows import Names, listed, require_unique
from hybridpca.errors import InputError
from hybridpca.sources.splits import Selection, TableFile
from hybridpca.store.state import State


@dataclass(frozen=True)
class Choices:
    """What the user said about the columns, and the model whose features they must supply, if any."""

    time: str | None = None
    id: str | None = None
    ignore: Names = ()
    model: Model | None = None
    header: bool | None = None

    @property
    def settings(self) -> State:
        return {"time_column": self.time, "id_column": self.id, "ignore": self.ignore, "header": self.header}


@dataclass(frozen=True)
class Columns:
    selection: Selection
    # The features' names for a model. None if they are all the columns of a file without names.
    names: Names | None
    left_out: dict[str, str]

    def saved(self) -> State:
        return {"selection": vars(self.selection), "names": self.names, "left_out": self.left_out}

    @classmethod
    def restored(cls, state: State) -> "Columns":
        return cls(Selection(**state["selection"]), state["names"], state["left_out"])


@dataclass(frozen=True)
class Header:
    """What is known of a file's or a topic's columns. The fields are as in `TableFile`."""

    label: str
    names: Names
    named: bool
    not_numeric: dict[str, str] = field(default_factory=dict)
    number_like: set[str] = field(default_factory=set)
    has_rows: bool = True

    @classmethod
    def of(cls, table: TableFile) -> "Header":
        return cls(table.file.label, table.names, table.named, table.not_numeric, table.number_like, table.has_rows)


def choose_columns(table: Header, choices: Choices) -> Columns:
    require_unique(table.names)
    label = table.label
    if not table.has_rows:
        raise InputError(f"{label} has a header but no rows. Give a file with rows.")
    # A comma separates names, unless a column is really called that.
    ignored = [name for given in choices.ignore for name in ([given] if given in table.names else given.split(","))]
    named = [
        ("--time-column", choices.time),
        ("--id-column", choices.id),
        *(("--ignore", name) for name in ignored),
    ]
    for option, name in named:
        if name is not None and name not in table.names:
            close = [other for other in table.names if other.lower() == name.lower()] or get_close_matches(
                name, table.names
            )
            hint = f"Did you mean {close[0]!r}?" if close else f"Its columns are {listed(table.names, 12)}."
            raise InputError(f"{option} names {name!r}, but {label} has no such column. {hint}")
    selection = Selection((), choices.time, choices.id)
    taken = {*selection.labels, *ignored}
    others = [name for name in table.names if name not in taken]
    features = tuple(name for name in others if name not in table.not_numeric)
    model = choices.model
    if model is not None and model.feature_names and (table.named or set(model.feature_names) <= set(others)):
        features = model.feature_names
        _require_features(table, features, set(others))
    elif suspect := [name for name in others if name in table.number_like]:
        raise InputError(
            f"In {label}, {suspect[0]!r} holds {table.not_numeric[suspect[0]]}, but a feature must be a plain "
            "number such as -1234.5. Save it so, or leave the column out with --ignore."
        )
    if not features:
        reason = f" {others[0]!r} holds {table.not_numeric[others[0]][:120]}." if others else ""
        raise InputError(f"{label} has no columns of numbers to use as features.{reason} Check its separator.")
    if model is not None and model.n_features != len(features):
        raise InputError(
            f"{label} has {len(features)} features, but the model has {model.n_features}, and without names "
            "they are matched by position. Give the same columns, or drop some with --ignore."
        )
    used = set(features)
    left_out = {
        name: f"it holds {table.not_numeric[name]}" if name in table.not_numeric else "the model does not use it"
        for name in others
        if name not in used
    }
    names = features if table.named or features != table.names else None
    return Columns(replace(selection, features=features), model.feature_names or names if model else names, left_out)


def match_columns(table: Header, first: Header, columns: Columns) -> Selection:
    """The first file's selection, as it applies to a later file."""
    require_unique(table.names)
    selection = columns.selection
    if not (table.named and first.named) and len(table.names) != len(first.names):
        raise InputError(
            f"{table.label} has {len(table.names)} columns, but {first.label} has {len(first.names)}. "
            "Files without column names must have the same columns."
        )
    if table.named != first.named:
        name = dict(zip(first.names, table.names, strict=True))
        time, id_ = (label and name[label] for label in (selection.time, selection.id))
        selection = Selection(tuple(name[feature] for feature in selection.features), time, id_)
    _require_features(table, (*selection.labels, *selection.features), set(table.names))
    return selection


def _require_features(table: Header, wanted: Names, available: set[str]) -> None:
    if missing := [name for name in wanted if name not in available]:
        raise InputError(
            f"{table.label} lacks the column {listed(missing)}, or an option leaves it out. "
            "Columns are matched by name: add or rename it."
        )
