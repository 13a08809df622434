"""Numbers the keys of a job, in the order of their first rows."""

from typing import Any

import numpy as np
import pyarrow as pa

from hybridpca.core.rows import Array
from hybridpca.errors import InputError
from hybridpca.store.keys import key_text

MOST_KEYS = 100_000


class KeyCodes:
    def __init__(self) -> None:
        self.keys: list[str] = []
        self._codes: dict[str, int] = {}
        # By the values as they came, since making their text takes far longer than looking it up.
        self._met: dict[object, int] = {}

    def of(self, column: Any) -> Array:
        """For an array or an Arrow column. Too many keys are refused, and leave no trace."""
        try:
            values = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else pa.array(column)
        except pa.ArrowException:
            values = pa.array(map(key_text, column), pa.string())
        coded = values.dictionary_encode(null_encoding="encode")
        distinct = coded.dictionary.to_pylist()
        if None in (codes := list(map(self._met.get, distinct))):
            codes = self._added(distinct)
        return np.array(codes, np.int32).take(np.asarray(coded.indices))

    def _added(self, values: list[object]) -> list[Any]:
        texts = list(map(key_text, values))
        new = [text for text in dict.fromkeys(texts) if text not in self._codes]
        if len(self.keys) + len(new) > MOST_KEYS:
            raise InputError(
                f"With keys such as {new[-1][:60]!r} there would be over {MOST_KEYS:,}, which is the limit for a "
                "model each. Choose a column that names the machines or accounts, not the rows."
            )
        self._codes.update((text, code) for code, text in enumerate(new, len(self.keys)))
        self.keys += new
        codes = [self._codes[text] for text in texts]
        if len(self._met) < 2 * MOST_KEYS:
            self._met.update(zip(values, codes, strict=True))
        return codes


def order_by_code(codes: Array) -> Array:
    # NumPy sorts 16-bit numbers by radix, in linear time.
    return np.argsort(codes.astype(np.uint16) if codes.max(initial=0) < 1 << 16 else codes, kind="stable")
