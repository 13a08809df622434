"""The trigger for a new model between window ends."""

import sys


class Refresh:
    """Due once `every` rows have been learned since the last model. Never, if `every` is None."""

    def __init__(self, every: int | None) -> None:
        self._every = every or sys.maxsize
        self.rows_left = self._every

    @property
    def due(self) -> bool:
        return self.rows_left <= 0

    def count(self, rows: int) -> None:
        self.rows_left -= rows

    def reset(self) -> None:
        self.rows_left = self._every
