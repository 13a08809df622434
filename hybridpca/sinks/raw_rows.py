"""Unreduced rows as the tables of an offline store, which `fit` reads back to the same features."""

import json
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from hybridpca.core.features import Features
from hybridpca.core.rows import Array, listed, numbered_names, require_unique
from hybridpca.errors import SettingError
from hybridpca.sources.header import OWN_METADATA
from hybridpca.store.folder import Folder, reaching

# Each table becomes a row group, which costs as much for each column as for thousands of rows.
TABLE_BYTES = 32 << 20
_FEATURES = "_features"


def claim_columns(folder: Folder, features: Features, width: int) -> None:
    """The first writer settles a table's features. Others could not be read together with them."""
    names = features.names or numbered_names(width)
    with reaching(folder.url, SettingError):
        folder.create(_FEATURES, json.dumps(names).encode())
        held = json.loads(folder.read(_FEATURES) or b"")
    if differing := sorted(set(names) ^ set(held)):
        raise SettingError(
            f"{folder.label} and this job differ in the features {listed(differing)}. To give the job the table's "
            "features and categories, fit a model to the table and name its store with --init. Or use a new table."
        )


def raw_table(parts: Sequence[tuple[pa.Table, Array]], features: Features) -> pa.Table:
    """Each part has labels and rows."""
    labels = pa.concat_tables([labels for labels, _ in parts], promote_options="permissive")
    by_column = np.empty((parts[0][1].shape[1], sum(len(rows) for _, rows in parts)), parts[0][1].dtype)
    np.concatenate([rows.T for _, rows in parts], axis=1, out=by_column)
    require_unique(names := (*labels.column_names, *(features.names or numbered_names(len(by_column)))))
    facts = {"labels": labels.column_names, "encoding": features.encoding.saved()}
    columns = [*labels.columns, *(pa.array(column, from_pandas=True) for column in by_column)]
    return pa.table(columns, names, metadata={OWN_METADATA: json.dumps(facts)})
