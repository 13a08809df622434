"""The streamz node `sink_to_features`."""

import os
from functools import partial
from typing import Any

import pyarrow as pa
from streamz import Sink

from hybridpca.errors import InputError, SettingError
from hybridpca.sinks.online import Online, OnlineStore
from hybridpca.sinks.vectors import Vectors
from hybridpca.store.folder import Location
from hybridpca.stream.batch import ScoredBatch
from hybridpca.stream.follow_nodes import followed_source


class sink_to_features(Sink):
    """On a `windowed_pca`, whose output is then aligned unless it has `align=False`.

    Args:
        online: redis://HOST:PORT/NAME or feast://FOLDER/VIEW, for each entity's newest reduced row.
        offline: after `follow`, a Hudi table or a name that ends in .parquet, for every unreduced row.
        by_id: with a model for each key, take the ids for the entities, and not the keys.
    """

    def __init__(
        self,
        upstream: Any,
        online: str | None = None,
        *,
        offline: Location | None = None,
        by_id: bool = False,
        stream_name: str | None = None,
    ) -> None:
        source = followed_source(upstream)
        if not hasattr(upstream, "prefer_alignment") or (online is None and offline is None):
            raise SettingError("sink_to_features goes directly on a windowed_pca, and takes `online` or `offline`.")
        if source is None and offline is not None:
            raise SettingError("An offline store needs checkpoints to repeat no row. Read through Stream.follow(...).")
        if online is not None:
            store = Online(online, by_id).open()
            upstream.prefer_alignment()
            if source is None:
                upstream.scores.sink(partial(_put, store, by_id))
            else:
                source.add_outputs(online=Online(online, by_id))
        if source is not None and offline is not None:
            source.add_outputs(offline=source.destination(os.fspath(offline), "offline"))
        super().__init__(upstream, stream_name=stream_name)

    def update(self, x: object, who: Any = None, metadata: Any = None) -> list[Any]:
        return []


def _put(store: OnlineStore, by_id: bool, batch: ScoredBatch) -> None:
    entities = batch.ids if by_id or batch.keys is None else batch.keys
    if entities is None or batch.times is None:
        raise InputError("An online store needs each row's time and entity. Emit Batch(X, times, ids=...).")
    store.put(Vectors.of(pa.array(entities, from_pandas=True), batch.times, batch.components, batch.model_version))
