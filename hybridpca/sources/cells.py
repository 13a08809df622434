"""Numbers as people and spreadsheets write them."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hybridpca.core.encoding import BLANKS
from hybridpca.errors import InputError

# In a column of numbers. Any other word counts as missing too, but is reported.
MISSING = (*BLANKS, "Bad", "BAD", "bad", "?", "-", "--", ".", "na", "none", "missing", "#DIV/0!", "#VALUE!", "#NUM!")

_MARKS = {".": ",", ",": "."}
_PLAIN = {mark: rf"^[-+]?(?:[0-9]+[{mark}]?[0-9]*|[{mark}][0-9]+)(?:[eE][-+]?[0-9]+)?$" for mark in _MARKS}
_IS_PLAIN = {mark: re.compile(pattern).match for mark, pattern in _PLAIN.items()}
_DRESSED = {
    mark: re.compile(
        r"(?P<open>\()?(?P<sign>[-+])? ?[$€£¥]? ?(?P<inner>-)?"
        rf"(?P<whole>[1-9]\d{{0,2}}(?:[{other} '\u2019]\d\d\d?)*[{other} '\u2019]\d{{3}}|\d+|(?=[{mark}]\d))"
        rf"(?:[{mark}](?P<part>\d*))?(?:[eEdD](?P<power>[-+]\d+|(?<=[eE])\d+))?"
        r" ?(?:(?P<share>%)|[$€£¥])?(?P<trailing>-)?(?(open)\))",
        re.ASCII,
    )
    for mark, other in _MARKS.items()
}
_WORDS = {"true": 1.0, "false": 0.0} | {
    sign + word: math.nan for sign in ("", "+", "-") for word in ("inf", "infinity")
}


def number_of(cell: str, decimal: str) -> float | None:
    """None unless it is a number with that decimal mark. An infinity is NaN."""
    if _IS_PLAIN[decimal](cell):
        return float(cell.replace(",", "."))
    text = unicodedata.normalize("NFKC", cell).replace("\u2212", "-").strip().lstrip("='").strip('"')
    if (found := _DRESSED[decimal].fullmatch(text)) is None:
        return _WORDS.get(text.lower())
    sign = "-" if "-" in found.group("sign", "inner", "trailing") or found["open"] else ""
    digits, power = re.sub(r"\D", "", found["whole"]), int(found["power"] or 0) - 2 * bool(found["share"])
    return float(f"{sign}0{digits}.{found['part'] or 0}e{power}")


def is_number(cell: str) -> bool:
    """With either decimal mark."""
    return number_of(cell, ".") is not None or (("," in cell or "." in cell) and number_of(cell, ",") is not None)


class Mark(NamedTuple):
    decimal: str
    shown: bool  # whether some cells need it


def decimal_mark(cells: Iterable[str], label: str, of_others: str | None, usual: str | None = None) -> Mark:
    """The one that most cells need, or else that of the other files. `usual` settles numbers such as 1,234."""
    votes, doubtful = Counter[str](), None
    for cell in {cell for cell in cells if "," in cell or "." in cell}:
        fitting = [mark for mark in _MARKS if number_of(cell, mark) is not None]
        votes.update(fitting if len(fitting) == 1 else ())
        doubtful = cell if len(fitting) == 2 and "," in cell else doubtful
    if votes:
        return Mark("," if votes[","] > votes["."] else ".", True)
    if (mark := of_others or ("." if doubtful is None else usual)) is None:
        raise InputError(
            f"{label} has numbers such as {doubtful!r}, where the comma could mark decimals or thousands. "
            "Say which mark its decimals have, with --decimal , or --decimal ."
        )
    return Mark(mark, False)


class Numbers(NamedTuple):
    values: pa.ChunkedArray
    # How many cells were words, and the row of the first; and of the first number with the other decimal mark.
    strays: int = 0
    first_stray: int = 0
    first_foreign: int | None = None


def numbers_of(text: pa.ChunkedArray, decimal: str, missing: Collection[str]) -> Numbers:
    """Plain numbers are left to Arrow. Each other value is looked at once."""
    text = pc.utf8_trim_whitespace(text.cast(pa.string()))
    text = pc.if_else(pc.is_in(text, pa.array([*MISSING, *missing])), None, text)
    plain = pc.match_substring_regex(text, _PLAIN[decimal])
    values = pc.replace_substring(pc.if_else(plain, text, None), ",", ".").cast(pa.float64())
    others = pc.if_else(plain, None, text)
    if others.null_count == len(others):
        return Numbers(values)
    coded = others.combine_chunks().dictionary_encode()
    cells = coded.dictionary.to_pylist()
    read = [number_of(cell, decimal) for cell in cells]
    words = np.array([value is None for value in read])
    foreign = np.array([word and is_number(cell) for word, cell in zip(words, cells, strict=True)])
    stray_rows, foreign_rows = (pc.indices_nonzero(pa.array(flags).take(coded.indices)) for flags in (words, foreign))
    return Numbers(
        pc.coalesce(values, pa.array(read, pa.float64()).take(coded.indices)),
        len(stray_rows),
        stray_rows[0].as_py() if len(stray_rows) else 0,
        foreign_rows[0].as_py() if len(foreign_rows) else None,
    )
