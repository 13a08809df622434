"""Online feature stores. Writing a row twice changes nothing, so they need no positions."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Protocol

import pyarrow as pa
import pyarrow.compute as pc

from hybridpca.core.rows import slabs
from hybridpca.errors import FeastError, SettingError, require_extra
from hybridpca.redaction import shown
from hybridpca.sinks.outlets import Sink
from hybridpca.sinks.tables import readable
from hybridpca.sinks.vectors import Vectors
from hybridpca.sources.splits import Selection
from hybridpca.store.redis_place import RedisPlace, is_redis

# Redis serves nobody else while a script runs.
_SCRIPT_ROWS, _PIPELINED_ROWS = 250, 10_000
_PUT_UNLESS_OLDER = """
for row, key in ipairs(KEYS) do
    local time, held = ARGV[3 * row - 2], redis.call('HGET', key, 'event_time')
    if not held or tonumber(held) <= tonumber(time) then
        redis.call('HSET', key, 'event_time', time, 'model_version', ARGV[3 * row - 1], 'components', ARGV[3 * row])
    end
end
"""


class OnlineStore(Protocol):
    def put(self, vectors: Vectors) -> None: ...


@dataclass(frozen=True)
class Online:
    url: str = field(repr=False)
    # With a model for each key, whether the entities are the ids even so.
    by_id: bool = False

    def open(self) -> OnlineStore:
        if is_redis(self.url):
            return _RedisFeatures(self.url)
        if found := re.fullmatch(r"feast://(.+)/([\w-]+)", self.url):
            return _FeastFeatures(Path(found[1]), found[2])
        raise SettingError(
            f"The online store is {shown(self.url)}, but must be redis://HOST:PORT/NAME or feast://FOLDER/VIEW."
        )

    def entity(self, selection: Selection, otherwise: str | None = None) -> str:
        """The column that names each row's entity."""
        if column := (None if self.by_id else selection.key) or selection.id or otherwise:
            return column
        raise SettingError("An online store keeps rows by entity, but they have none. Name its column with --entity.")


class OnlineRows:
    """Takes output rows, and passes them on to `also`."""

    def __init__(self, store: OnlineStore, entity: str, also: Sink | None) -> None:
        self._store, self._entity, self._also = store, entity, also

    def write(self, table: pa.Table) -> None:
        self._store.put(Vectors.of_output(table, self._entity))
        if self._also is not None:
            self._also.write(table)


def require_times(timed: bool) -> None:
    if not timed:
        raise SettingError("An online store keeps the newest rows, so they need times. Give --time-column.")


class _RedisFeatures:
    def __init__(self, url: str) -> None:
        self._place = RedisPlace(url)
        self._prefix = f"{self._place.name}:features:".encode()
        with self._place.asking() as client:
            client.ping()

    def put(self, vectors: Vectors) -> None:
        vectors = vectors.newest()
        keys, lists = pc.binary_join_element_wise(self._prefix, vectors.entities, b""), vectors.as_lists()
        buffers = [None, pc.multiply(lists.offsets, 4).buffers()[1], lists.values.buffers()[1]]
        numbers = (pa.array(column).cast(pa.string()).cast(pa.binary()) for column in vectors[1::2])
        columns = keys, *numbers, pa.Array.from_buffers(pa.large_binary(), len(lists), buffers)
        for sent in slabs(len(keys), _PIPELINED_ROWS):
            with self._place.asking() as client:
                pipeline = client.pipeline(transaction=False)
                for run in slabs(sent.stop - sent.start, _SCRIPT_ROWS):
                    names, *values = (column[sent][run].to_pylist() for column in columns)
                    pipeline.eval(_PUT_UNLESS_OLDER, len(names), *names, *chain(*zip(*values, strict=True)))
                pipeline.execute()


class _FeastFeatures:
    def __init__(self, repository: Path, view: str) -> None:
        require_extra("Feast", "feast", "feast")
        from feast import FeatureStore

        self._label = f"the view {view} of the Feast repository {repository}"
        with self._asking():
            self._store = FeatureStore(str(repository))
            found = self._store.get_feature_view(view)
            self._source, (self._entity,) = found.stream_source.name, found.join_keys

    def put(self, vectors: Vectors) -> None:
        vectors = vectors.newest()
        columns = {
            self._entity: readable(pa.chunked_array([vectors.entities])),
            "event_timestamp": pa.array(vectors.microseconds, pa.timestamp("us", "UTC")),
            "components": vectors.as_lists(),
            "model_version": vectors.versions,
        }
        for sent in slabs(len(vectors.entities), _PIPELINED_ROWS):
            with self._asking():
                self._store.push(self._source, pa.table(columns)[sent].to_pandas())

    @contextmanager
    def _asking(self) -> Iterator[None]:
        """Each of Feast's stores has error types of its own."""
        try:
            yield
        except Exception as error:
            # An error in the settings would quote them, with their passwords.
            cause = str(error).rstrip(".") if hasattr(self, "_store") else "its feature_store.yaml cannot be used"
            failure = FeastError(
                f"Cannot use {self._label}: {type(error).__name__}: {cause}. "
                "Check its online store, and that `feast apply` has been run on what `hybridpca feast` writes."
            )
            failure.passing = type(error).__name__ in ("ConnectionError", "TimeoutError", "BusyLoadingError")
            raise failure from None
