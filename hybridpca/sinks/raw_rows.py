"""Unreduced rows as the tables of an offline store, which `fit` reads back to the same features."""

import json
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from hybridpca.core.features import Features
from hybridpca.core.rows import Array, numbered_names, require_unique
from hybridpca.sources.header import OWN_METADATA

# Each table becomes a row group, which costs as much for each column as for thousands of rows.
TABLE_BYTES = 32 << 20


def raw_table(parts: Sequence[tuple[pa.Table, Array]], features: Features) -> pa.Table:
    """Each part has labels and rows."""
    labels = pa.concat_tables([labels for labels, _ in parts], promote_options="permissive")
    by_column = np.empty((parts[0][1].shape[1], len(labels)), parts[0][1].dtype)
    np.concatenate([rows.T for _, rows in parts], axis=1, out=by_column)
    require_unique(names := (*labels.column_names, *(features.names or numbered_names(len(by_column)))))
    facts = {"labels": labels.column_names, "encoding": features.encoding.saved()}
    columns = [*labels.columns, *(pa.array(column, from_pandas=True) for column in by_column)]
    return pa.table(columns, names, metadata={OWN_METADATA: json.dumps(facts)})
