"""What the user says about the input."""

import codecs
from typing import Literal, NamedTuple

from hybridpca.core.model import Model
from hybridpca.core.rows import Names
from hybridpca.errors import SettingError, require_choice
from hybridpca.sources.times import check_time_format
from hybridpca.sources.zones import check_zone
from hybridpca.store.state import State


class Choices(NamedTuple):
    time_column: str | None = None
    id_column: str | None = None
    ignore: Names = ()
    include: Names = ()
    categories: Names = ()
    missing: Names = ()
    time_format: str | None = None
    time_zone: str | None = None
    header: bool | None = None
    decimal: str | None = None
    encoding: str = "utf-8"
    sheet: str | None = None
    model_per: str | None = None
    # The model whose features the columns must supply.
    model: Model | None = None
    # For a file whose own numbers do not show their decimal mark.
    decimal_of_others: str | None = None
    # What becomes of a column of times that is not named.
    times: Literal["unused", "used", "needed"] = "unused"

    @property
    def settings(self) -> State:
        return {
            name: value for name, value in self._asdict().items() if name not in ("model", "decimal_of_others", "times")
        }

    @property
    def names(self) -> list[str]:
        """Those that a header is expected to have."""
        given = [self.time_column, self.id_column, self.model_per, *self.ignore, *self.include, *self.categories]
        return [name for text in given if text for name in (text, *text.split(","))]

    def checked(self) -> Choices:
        check_time_format(self.time_format)
        check_zone(self.time_zone)
        if self.decimal is not None:
            require_choice("decimal", self.decimal, ".,")
        try:
            codecs.lookup(self.encoding)
        except LookupError:
            raise SettingError(f"The encoding {self.encoding!r} is unknown. Give one such as cp1252.") from None
        return self._replace(missing=tuple(word.strip() for text in self.missing for word in text.split(",")))
