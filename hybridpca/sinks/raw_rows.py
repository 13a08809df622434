"""Unreduced rows as the tables of an offline store, which `fit` reads back to the same features."""

import json
import operator
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from hybridpca.core.features import Features
from hybridpca.core.rows import Array, listed, numbered_names, require_unique
from hybridpca.errors import SettingError
from hybridpca.sources.header import OWN_METADATA
from hybridpca.store.folder import Folder, reaching

# Each table becomes a row group, which costs as much for each column as for thousands of rows.
_TABLE_BYTES = 32 << 20
# What a table of labels takes, however few rows it has.
_PART_BYTES = 4096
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


class RawRows:
    """Gathers rows into large tables. `run` may put off making and writing them."""

    def __init__(
        self,
        features: Features,
        write: Callable[[pa.Table], None],
        run: Callable[[Callable[[], None]], object] = operator.call,
    ) -> None:
        self._features, self._write, self._run = features, write, run
        self._parts: list[tuple[pa.Table, Array]] = []
        self._bytes = 0

    def add(self, labels: pa.Table, rows: Array) -> None:
        self._parts.append((labels, rows))
        self._bytes += rows.nbytes + labels.nbytes + _PART_BYTES
        if self._bytes >= _TABLE_BYTES:
            self.send()

    def send(self) -> None:
        parts, self._parts, self._bytes = self._parts, [], 0
        if parts:
            self._run(lambda: self._write(_table(parts, self._features)))


def _table(parts: Sequence[tuple[pa.Table, Array]], features: Features) -> pa.Table:
    labels = pa.concat_tables([labels for labels, _ in parts], promote_options="permissive")
    by_column = np.empty((parts[0][1].shape[1], sum(len(rows) for _, rows in parts)), parts[0][1].dtype)
    np.concatenate([rows.T for _, rows in parts], axis=1, out=by_column)
    require_unique(names := (*labels.column_names, *(features.names or numbered_names(len(by_column)))))
    facts = {"labels": labels.column_names, "encoding": features.encoding.saved()}
    columns = [*labels.columns, *(pa.array(column, from_pandas=True) for column in by_column)]
    return pa.table(columns, names, metadata={OWN_METADATA: json.dumps(facts)})
