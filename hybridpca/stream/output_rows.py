"""The columns of an output file."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from hybridpca.errors import InputError
from hybridpca.stream.scorer import VersionedScores


@dataclass(frozen=True)
class OutputRows:
    """The time and id columns, `pc1` to `pc<width>`, `spe`, `t2`, `model_version`, and perhaps `alarm`."""

    width: int
    alarms: bool

    @property
    def names(self) -> list[str]:
        components = [f"pc{index + 1}" for index in range(self.width)]
        return [*components, "spe", "t2", "model_version", *(["alarm"] if self.alarms else [])]

    def check_labels(self, labels: Sequence[str]) -> None:
        if clash := set(labels) & set(self.names):
            raise InputError(f"The column {min(clash)!r} has the name of an output column. Rename it.")

    def table(self, labels: pa.Table, scores: VersionedScores) -> pa.Table:
        by_column = np.ascontiguousarray(scores.components.T)
        # NaN pads the rows whose model has fewer components.
        components = [pa.array(column, from_pandas=True) for column in by_column]
        components += [pa.nulls(len(scores.spe), components[0].type)] * (self.width - len(components))
        spe, t2 = (pa.array(values, from_pandas=True) for values in (scores.spe, scores.t2))
        statistics = [spe, t2, scores.model_version, *([scores.alarm] if self.alarms else [])]
        return pa.table([*labels.columns, *components, *statistics], [*labels.column_names, *self.names])
