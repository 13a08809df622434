"""The columns of an output file."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from hybridpca.errors import InputError
from hybridpca.stream.scorer import VersionedScores


@dataclass(frozen=True)
class OutputRows:
    """The time and id columns, `pc1` to `pc<width>`, `spe`, `t2`, `model_version`, and perhaps those of alarms."""

    width: int
    alarms: bool

    @property
    def names(self) -> list[str]:
        components = [f"pc{index + 1}" for index in range(self.width)]
        return [*components, "spe", "t2", "model_version", *(["alarm", "score", "top_features"] if self.alarms else [])]

    def check_labels(self, labels: Sequence[str]) -> None:
        if clash := set(labels) & set(self.names):
            raise InputError(f"The column {min(clash)!r} has the name of an output column. Rename it.")

    def table(self, labels: pa.Table, scores: VersionedScores) -> pa.Table:
        by_column = np.ascontiguousarray(scores.components.T)
        # NaN pads the rows whose model has fewer components.
        components = [pa.array(column, from_pandas=True) for column in by_column]
        components += [pa.nulls(len(scores.spe), components[0].type)] * (self.width - len(components))
        spe, t2, score = (pa.array(values, from_pandas=True) for values in (scores.spe, scores.t2, scores.score))
        statistics = [spe, t2, scores.model_version]
        if self.alarms:
            named = pa.array(map(", ".join, scores.top_features[scores.alarm]), pa.string())
            statistics += [scores.alarm, score, named.take(pa.array(np.cumsum(scores.alarm) - 1, mask=~scores.alarm))]
        return pa.table([*labels.columns, *components, *statistics], [*labels.column_names, *self.names])
