"""Which columns are features, and how each file's columns are matched to them."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from difflib import get_close_matches

from hybridpca.core.encoding import MOST_LEVELS, Category, Encoding, label_of
from hybridpca.core.features import Features
from hybridpca.core.model import Model
from hybridpca.core.rows import Names, listed, require_unique
from hybridpca.errors import InputError
from hybridpca.sources.cells import number_of
from hybridpca.sources.choices import Choices
from hybridpca.sources.header import Header
from hybridpca.sources.kinds import Kind, mostly_numbers
from hybridpca.sources.names import Spellings
from hybridpca.sources.splits import Selection
from hybridpca.store.state import State

# For some columns, the labels that the input has in each, and whether those are all.
type Levels = Callable[[Names], tuple[dict[str, Collection[str]], bool]]

_NUMBERS = (Kind.NUMBERS, Kind.NUMBERED_IDS)
# What --include makes of a column.
_NUMBERS_IF_NAMED = (Kind.COUNTER, Kind.INDEX, Kind.ELAPSED, Kind.EMPTY, Kind.RARE)
_MAY_BE_INCLUDED = (Kind.COUNTER, Kind.ELAPSED, Kind.FREE_TEXT, Kind.RARE)


@dataclass(frozen=True)
class Columns:
    selection: Selection
    # The features' names for a model. None if they are all the columns of a file without names.
    names: Names | None
    left_out: dict[str, str]
    # Features that look like ids.
    doubtful: Names = ()
    # The selection's, with the columns as the model spells them.
    encoding: Encoding = field(default_factory=Encoding)

    @property
    def features(self) -> Features:
        return Features(self.names, self.encoding)

    def saved(self) -> State:
        selection = vars(self.selection) | {"encoding": self.selection.encoding.saved()}
        return vars(self) | {"selection": selection, "encoding": self.encoding.saved()}

    @classmethod
    def restored(cls, state: State) -> Columns:
        selection = state["selection"] | {"encoding": Encoding.restored(state["selection"].get("encoding"))}
        parts: State = {"selection": Selection(**selection), "encoding": Encoding.restored(state.get("encoding"))}
        return cls(**state | parts)

    def with_time_format(self, format: str | None) -> Columns:
        return replace(self, selection=replace(self.selection, time_format=format))


def choose_columns(table: Header, choices: Choices, levels: Levels | None = None) -> Columns:
    """Without `levels`, categories are those of the header's values."""
    if not table.has_rows:
        raise InputError(f"{table.label} has a header but no rows. Give a file with rows.")
    kinds, model, named = table.kinds(choices.missing), choices.model, _Named(table, choices)
    taken = {*named.time, *named.id, *named.key, *named.ignore, *named.include, *named.categories}
    taken |= set(filter(None, map(named.spellings.of, model.columns if model and model.feature_names else ())))
    times = named.time or _clear_time({n: kind for n, kind in kinds.items() if n not in taken}, table.label, choices)
    time, clock, *_ = (*times, None, None)
    labels = Selection((), time, named.id[0] if named.id else None, clock, choices.time_format)
    labels = replace(labels, key=named.key[0] if named.key else None)
    others = {name: kind for name, kind in kinds.items() if name not in {*labels.texts, *named.ignore}}
    if model is not None and model.feature_names and (table.named or set(model.columns) <= set(others)):
        encoding = replace(model.encoding, missing=tuple(dict.fromkeys(model.encoding.missing + choices.missing)))
        wanted = Selection(encoding.numbers(model.feature_names), encoding=encoding)
        if table.encoded is not None and set(model.feature_names) <= set(others):
            wanted = Selection(model.feature_names)
        own = _spelled(wanted, table.label, Spellings(list(others)))
        selection = replace(labels, features=own.features, encoding=own.encoding)
        return Columns(selection, model.feature_names, _left_out(others, selection, True), (), encoding)
    texts = () if model else tuple(name for name, kind in others.items() if named.is_category(name, kind))
    found, complete = (levels or _sampled_levels(table))(texts)
    # A sensor may have said nothing but a word in all the first rows.
    late = {name for name in texts if name not in taken and _are_numbers(found[name], table.decimal)}
    others |= dict.fromkeys(late, Kind.NUMBERS)
    numbers = _numbers(table, others, named, model)
    categories = [Category.of(name, found[name], complete) for name in texts if name not in late]
    constant = {one.column for one in categories if complete and len(one.levels) == 1 and one.column not in taken}
    missing = tuple(dict.fromkeys((model.encoding.missing if model else ()) + choices.missing))
    encoding = Encoding(tuple(category for category in categories if category.column not in constant), missing)
    selection = replace(labels, features=numbers, encoding=encoding)
    left_out = _left_out(others, selection, model is not None) | dict.fromkeys(
        sorted(constant), "it has only one value"
    )
    if not selection.width:
        reason = "".join(f" As for {name[:60]!r}, {why}." for name, why in list(left_out.items())[:1])
        raise InputError(f"{table.label} has no columns to use as features.{reason} Check its separator.")
    names = encoding.feature_names(numbers)
    require_unique(names)
    if table.encoded is not None:
        kept = tuple(one for one in table.encoded.categories if set(one.names) <= set(names))
        encoding = Encoding(kept, tuple(dict.fromkeys(table.encoded.missing + missing)))
    own_names = names if table.named or names != table.names else None
    doubtful = tuple(name for name in numbers if others[name] is Kind.NUMBERED_IDS and name not in taken)
    return Columns(selection, (model and model.feature_names) or own_names, left_out, doubtful, encoding)


def match_columns(table: Header, first: Header, columns: Columns) -> Selection:
    """The first file's selection, as it applies to a later file."""
    if not (table.named and first.named) and len(table.names) != len(first.names):
        raise InputError(
            f"{table.label} has {len(table.names)} columns, but {first.label} has {len(first.names)}. "
            "Files without column names must have the same columns."
        )
    if table.encoded and first.encoded and table.encoded.categories != first.encoded.categories:
        raise InputError(f"{table.label} and {first.label} have different categories. Read each table by itself.")
    if table.named != first.named:
        return columns.selection.renamed(dict(zip(first.names, table.names, strict=True)).__getitem__)
    return _spelled(columns.selection, table.label, Spellings(table.names))


class _Named:
    """The columns that the options name, as the table spells them."""

    def __init__(self, table: Header, choices: Choices) -> None:
        self.spellings, self._table = Spellings(table.names), table
        self.time = self._found("--time-column", self.spellings.split(list(filter(None, [choices.time_column]))))
        self.id = self._found("--id-column", list(filter(None, [choices.id_column])))
        self.key = self._found("--model-per", list(filter(None, [choices.model_per])))
        self.ignore, self.include, self.categories = (
            set(self._found(f"--{option}", self._still_meant(option, self.spellings.split(getattr(choices, option)))))
            for option in ("ignore", "include", "categories")
        )
        if len(self.time) > 2:
            raise InputError(f"--time-column names {listed(self.time)}, but takes a time, or a date and a time of day.")
        if both := (self.include | self.categories) & {*self.time, *self.id, *self.key, *self.ignore}:
            raise InputError(f"{min(both)!r} is named as a feature, and also as a time, an id, a key or to be ignored.")

    def is_category(self, name: str, kind: Kind) -> bool:
        by_choice = name in self.include and not self.is_number(name, kind)
        return name in self.categories or kind is Kind.CATEGORIES or by_choice

    def is_number(self, name: str, kind: Kind) -> bool:
        return name not in self.categories and (
            kind in _NUMBERS or (name in self.include and kind in _NUMBERS_IF_NAMED)
        )

    def _still_meant(self, option: str, names: Collection[str]) -> Collection[str]:
        """An offline store may be read with the options that wrote it, which it has applied already."""
        if (encoded := self._table.encoded) is None:
            return names
        flags = [flag for one in encoded.categories if option == "ignore" and one.column in names for flag in one.names]
        return [*filter(self.spellings.of, names), *flags]

    def _found(self, option: str, names: Collection[str]) -> Names:
        table = self._table
        for name in names:
            if self.spellings.of(name) is None:
                close = get_close_matches(name, table.names)
                hint = f"Did you mean {close[0]!r}?" if close else f"Its columns are {listed(table.names, 12)}."
                raise InputError(f"{option} names {name!r}, but {table.label} has no such column. {hint}")
        return tuple(self.spellings.of(name) or name for name in names)


def _clear_time(kinds: dict[str, Kind], label: str, choices: Choices) -> Names:
    """The one column of times, or the one of dates with the one of times of day."""
    times, dates, clocks, elapsed = (
        [name for name, found in kinds.items() if found is kind]
        for kind in (Kind.TIMES, Kind.DATES, Kind.CLOCKS, Kind.ELAPSED)
    )
    if choices.times != "unused" and len(times) == 1:
        return (times[0],)
    if choices.times != "unused" and not times and len(dates) == 1 and len(clocks) <= 1:
        return (*dates, *clocks)
    if choices.times == "needed":
        found = times + dates + clocks + elapsed
        has = f"it is not clear that they are in {listed(found)}" if found else f"{label} has no column of them"
        raise InputError(
            f"The window is a duration, so rows need times, but {has}. "
            "Name their column with --time-column, or count rows, as in --window 500rows."
        )
    return ()


def _numbers(table: Header, kinds: dict[str, Kind], named: _Named, model: Model | None) -> Names:
    for name in (name for name, kind in kinds.items() if kind is Kind.OTHER_MARK and name not in named.categories):
        raise InputError(
            f"In {table.label}, {name!r} {Kind.OTHER_MARK.value}, which have {table.decimal!r}. "
            "Write all its numbers alike, or leave the column out with --ignore."
        )
    numbers = tuple(name for name, kind in kinds.items() if named.is_number(name, kind))
    if model is None or model.n_features == len(numbers):
        return numbers
    with_counters = tuple(name for name, kind in kinds.items() if name in numbers or kind is Kind.COUNTER)
    if model.n_features != len(with_counters):
        raise InputError(
            f"{table.label} has {len(numbers)} features, but the model has {model.n_features}, and without names "
            "they are matched by position. Give the same columns, or drop some with --ignore."
        )
    return with_counters


def _are_numbers(labels: Collection[str], decimal: str) -> bool:
    numbers = {label for label in labels if number_of(label, decimal) is not None}
    return len(labels) > MOST_LEVELS and mostly_numbers(list(numbers), list(set(labels) - numbers))


def _sampled_levels(table: Header) -> Levels:
    return lambda names: ({name: set(map(label_of, table.values.get(name, ()))) for name in names}, table.whole)


def _left_out(kinds: dict[str, Kind], selection: Selection, has_model: bool) -> dict[str, str]:
    def reason(kind: Kind) -> str:
        if has_model and kind in (*_NUMBERS, Kind.CATEGORIES):
            return "the model does not use it"
        return f"it {kind.value}{' (--include takes it)' * (kind in _MAY_BE_INCLUDED and not has_model)}"

    used = {*selection.features, *selection.texts}
    return {name: reason(kind) for name, kind in kinds.items() if name not in used and kind is not Kind.LABEL}


def _spelled(selection: Selection, label: str, spellings: Spellings) -> Selection:
    if missing := [name for name in (*selection.texts, *selection.features) if spellings.of(name) is None]:
        raise InputError(
            f"{label} lacks the column {listed(missing)}, or an option leaves it out. "
            "Columns are matched by name: add or rename it."
        )
    return selection.renamed(lambda name: spellings.of(name) or name)
