"""Where the table is among the lines of an export: below any titles, with its names and units, and above any footer."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from hybridpca.core.rows import Names, numbered_names
from hybridpca.errors import InputError
from hybridpca.sources.cells import MISSING, is_number, number_of
from hybridpca.sources.dates import looks_like_clock, looks_written
from hybridpca.sources.kinds import mostly_numbers
from hybridpca.sources.names import folded

# The trimmed cells of a line, of which some are filled.
type Cells = Sequence[str]

_TYPED_ROWS, _FEWEST_TO_SUM = 30, 10
_SUMMARY = re.compile(
    r"(?i)((grand|sub) ?)?(totals?|sums?|summe|gesamt|totale|totaal|somme|suma|average|avg|mean|median|min(imum)?"
    r"|max(imum)?|count|st(d|dev))\b.{0,20}|.*:"
)


@dataclass(frozen=True)
class Shape:
    """The places of the columns that tell a row from other lines."""

    width: int
    numbers: frozenset[int]
    times: frozenset[int]
    # The last row, if it only adds up the others.
    total: tuple[str, ...] = ()

    @classmethod
    def of(cls, lines: Sequence[Cells]) -> Shape:
        with_numbers = [cells for cells in lines if any(map(is_number, cells))]
        weights = Counter[int]()
        for cells in reversed(with_numbers or lines):
            weights[len(cells)] += len(cells)
        width = weights.most_common(1)[0][0]
        rows = [cells for cells in with_numbers if len(cells) == width]
        numbers, times = set(), set()
        for at, column in enumerate(zip(*rows[:: max(1, len(rows) // _TYPED_ROWS)], strict=True)):
            cells = [cell for cell in column if cell not in MISSING]
            words = [cell for cell in cells if not is_number(cell)]
            if mostly_numbers([cell for cell in cells if cell not in words], words):
                numbers.add(at)
            elif 2 * sum(map(_is_time, words)) > len(cells):
                times.add(at)
        return cls(width, frozenset(numbers), frozenset(times))

    def with_total(self, rows: Sequence[Cells], decimal: str) -> Shape:
        """For all the rows of a table, of which the last may be a spreadsheet's sums without a label."""
        rows = [cells for cells in rows if len(cells) == self.width]
        if len(rows) < _FEWEST_TO_SUM:
            return self
        summed = 0
        for at in self.numbers:
            if last := number_of(rows[-1][at], decimal):
                others = [number_of(cells[at], decimal) or 0 for cells in rows[:-1]]
                if not math.isclose(sum(others), last, rel_tol=1e-4):
                    return self
                summed += len(set(others)) > 2
        return replace(self, total=tuple(rows[-1])) if summed else self

    def tally(self, cells: Cells) -> tuple[int, int]:
        """How many of a line's cells in those columns are values, and how many are other words."""
        fits = [
            is_number(cell) if at in self.numbers else _is_time(cell)
            for at, cell in enumerate(cells)
            if cell not in MISSING and (at in self.numbers or at in self.times)
        ]
        return sum(fits), len(fits) - sum(fits)

    def is_row(self, cells: Cells) -> bool:
        """Beyond doubt."""
        values, words = self.tally(cells)
        timed = any(_is_time(cells[at]) for at in self.times if at < len(cells))
        return 2 * values > len(self.numbers) + len(self.times) or (timed and len(cells) == self.width and not words)

    def is_wordy(self, cells: Cells) -> bool:
        values, words = self.tally(cells)
        return words > values and not any(_is_time(cells[at]) for at in self.times if at < len(cells))

    def is_units(self, cells: Cells) -> bool:
        """For a line below the names. A dash is the unit of a plain number."""
        return self.is_wordy(cells) or (set(cells) <= {"", "-"})

    def is_footer(self, cells: Cells, unique: bool) -> bool:
        """`unique` if no other line has this one's first word."""
        untimed = len(cells) == self.width and self.times and not any(cells[: max(self.times) + 1])
        if untimed or tuple(cells) == self.total:
            return True
        at, label = next((at, cell) for at, cell in enumerate(cells) if cell)
        if label in MISSING or is_number(label) or _is_time(label):
            return False
        values, words = self.tally(cells)
        if at in self.times:
            return not (values and len(cells) == self.width and re.search(r"\d", label))
        remark = not values and (len(cells) != self.width or sum(map(bool, cells)) == 1)
        return unique and (remark or bool(_SUMMARY.fullmatch(label)) or (words > 0 and len(cells) != self.width))


class Table(NamedTuple):
    shape: Shape
    names: Names
    # Among the lines: the names, if there are any, and the first row.
    header: int | None
    start: int
    indexed: bool  # whether the first column has no name


def find_table(lines: Sequence[Cells], label: str, header: bool | None, known: Collection[str]) -> Table:
    """If `header` is None, the first lines are judged. `known` are names that the user expects."""
    shape, known = Shape.of(lines), set(map(folded, known))
    first_row = next((at for at, cells in enumerate(lines) if shape.is_row(cells)), len(lines))
    at = None if header is False else _names_above(lines[:first_row], shape, known)
    if at is None:
        at = next((at for at, cells in enumerate(lines) if not _is_title(cells, shape.width)), 0)
        if header is None:
            header = not known.isdisjoint(map(folded, lines[at])) or _is_header(
                lines[at], lines[at + 1 :], shape, label
            )
        if not header:
            return Table(shape, numbered_names(shape.width), None, at, False)
    # Units and the like may follow.
    start = next((row for row in range(at + 1, len(lines)) if not shape.is_units(lines[row])), len(lines))
    names = _fitted(list(lines[at]), lines[start:], shape.width)
    return Table(shape, tuple(name or f"(column {n + 1})" for n, name in enumerate(names)), at, start, not names[0])


def _is_time(cell: str) -> bool:
    return bool(looks_written(cell) or (looks_like_clock(cell) and not is_number(cell)))


def _names_above(lines: Sequence[Cells], shape: Shape, known: set[str]) -> int | None:
    """Of the last run of wordy lines, the first that could name every column."""
    typed, run, last = shape.numbers | shape.times, list[int](), -2
    for at, cells in enumerate(lines):
        if shape.is_wordy(cells) and (2 * shape.tally(cells)[1] >= len(typed) or len(cells) == shape.width - 1):
            run, last = [*run, at] if at == last + 1 else [at], at

    def merit(at: int) -> tuple[object, ...]:
        cells = lines[at]
        names = {cell for place, cell in enumerate(cells) if cell and (place or len(cells) < shape.width)}
        whole = len(names) >= len({place for place in typed if place}) and len(names) >= sum(map(bool, cells[1:]))
        setting = cells[0].startswith("#") or cells[0].endswith(":")
        return len(known & set(map(folded, cells))), abs(len(cells) - shape.width) <= 1, whole, not setting, -at

    return max(run, key=merit, default=None)


def _fitted(names: list[str], rows: Sequence[Cells], width: int) -> list[str]:
    """One for each column, where the header's own length has an innocent cause."""
    if names[0].startswith("#") and (names[0] != "#" or len(names) > width):
        # As NumPy writes a header.
        names = [names[0].lstrip("# "), *names[1:]] if names[0] != "#" else names[1:]
    rows = rows[:_TYPED_ROWS]
    if len(names) > width and not any(names[width:]):
        return names[:width]
    if len(names) < width and all(len(cells) == width for cells in rows[:1]):
        if not any(any(cells[len(names) :]) for cells in rows):
            return names + [""] * (width - len(names))
        if len(names) == width - 1 and len({cells[0] for cells in rows}) == len(rows):
            # R gives its row names no name.
            return ["", *names]
    return names


def _is_title(cells: Cells, width: int) -> bool:
    """A few words above the table. A line of numbers is never one, so that no row is passed over."""
    filled = [cell for cell in cells if cell]
    if 2 * sum(map(is_number, filled)) > len(filled):
        return False
    return len(cells) != width or (len(filled) == 1 and width > 2 and not _is_time(filled[0]))


def _is_header(first: Cells, body: Sequence[Cells], shape: Shape, label: str) -> bool:
    """For a first line that is no mere row of words."""
    above = [cell for at, cell in enumerate(first) if at in shape.numbers and cell not in MISSING]
    numbers = sum(map(is_number, above))
    # pandas numbers the columns that have no names.
    counting = len(above) > 1 and above == [str(at) for at in range(len(above))]
    if counting or not shape.numbers or any(not _is_time(first[at]) for at in shape.times if at < len(first)):
        return True

    def regularity(cells: Cells) -> int:
        """1 if the line's numbers rise from column to column, and 2 if they do so in even steps."""
        values = (number_of(cell.replace(",", "."), ".") for cell in cells)
        steps = [high - low for low, high in pairwise(value for value in values if value is not None)]
        return 0 if len(steps) < 2 or min(steps) <= 0 else 1 + (max(steps) < 1.000001 * min(steps))

    # Names such as wavelengths or years are more regular than the rows below them.
    names_like = all(re.fullmatch(r"\d+([.,]\d{1,3})?", cell) for cell in above)
    rising = regularity(first) if names_like and body else 0
    if not shape.times and (numbers < len(above) or (rising and all(regularity(cells) < rising for cells in body))):
        raise InputError(
            f"The first row of {label} begins {', '.join(first[:4])}, and could be names or values. "
            "Say which with --header or --no-header."
        )
    return False
