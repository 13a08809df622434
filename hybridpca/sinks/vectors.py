"""Reduced rows by entity, as an online feature store takes them."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hybridpca.core.rows import Array
from hybridpca.sources.ids import as_ids
from hybridpca.sources.times import horizon
from hybridpca.windows.window import to_ticks


class Vectors(NamedTuple):
    entities: pa.Array  # bytes
    microseconds: Array
    components: Array  # (rows, width), padded with NaN
    versions: Array

    @classmethod
    def of(cls, entities: Any, times: Array, components: Array, versions: Array) -> Vectors:
        return cls(as_ids(entities).cast(pa.binary()), to_ticks(times), components, versions)

    @classmethod
    def of_output(cls, table: pa.Table, entity: str) -> Vectors:
        """From output rows, whose first column is their time."""
        names = table.column_names
        used = [name for name in names[names.index("pc1") : names.index("spe")] if table[name].null_count < len(table)]
        components = table.select(used or ["pc1"]).to_tensor(null_to_nan=True).to_numpy()
        columns = table.column(0).to_numpy(), components, table["model_version"].to_numpy()
        return cls.of(table[entity].combine_chunks(), *columns)

    def newest(self) -> Vectors:
        """Each entity's newest row that a model has scored, and of equally new ones the last."""
        codes = self.entities.dictionary_encode().indices.fill_null(-1).to_numpy()
        named = pc.binary_length(self.entities).fill_null(0).to_numpy() > 0
        # A row from the far future would keep all real ones out.
        usable = np.flatnonzero(named & np.isfinite(self.components[:, 0]) & (self.microseconds <= horizon()))
        order = usable[np.lexsort((self.microseconds[usable], codes[usable]))]
        chosen = order[np.diff(codes[order], append=-1) != 0]
        return Vectors(self.entities.take(chosen), *(column[chosen] for column in self[1:]))

    def as_lists(self) -> pa.LargeListArray:
        """float32, without the padding."""
        present = ~np.isnan(self.components)
        ends = np.cumsum(np.append(0, np.count_nonzero(present, axis=1)))
        return pa.LargeListArray.from_arrays(ends, self.components[present].astype("<f4"))
