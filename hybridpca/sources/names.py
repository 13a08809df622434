"""Finds a column by its name, in any letter case."""

import unicodedata
from collections.abc import Sequence

from hybridpca.core.rows import Names


def folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold()


class Spellings:
    def __init__(self, names: Sequence[str]) -> None:
        self._exact = set(names)
        self._alike: dict[str, list[str]] = {}
        for name in names:
            self._alike.setdefault(folded(name), []).append(name)

    def of(self, name: str) -> str | None:
        """The column that `name` stands for, if just one does."""
        if name in self._exact:
            return name
        alike = self._alike.get(folded(name), ())
        return alike[0] if len(alike) == 1 else None

    def split(self, given: Sequence[str]) -> Names:
        """A comma separates names, unless a column is really called that."""
        return tuple(name for text in given for name in ([text] if self.of(text) else text.split(",")))
