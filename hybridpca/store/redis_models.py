"""A store's current models in Redis. See docs/serving.md for the layout."""

from collections.abc import Iterator
from contextlib import closing

import numpy as np

from hybridpca.errors import SettingError, SnapshotNotFoundError
from hybridpca.store.format import Snapshot, decode
from hybridpca.store.redis_place import RedisPlace

_LOOK_SECONDS = 1

# By the time of storing, which rises with the version, and also when a store is deleted and begun again.
_PUT_IF_NEWER = """
if tonumber(redis.call('HGET', KEYS[1], 'created') or 0) < tonumber(ARGV[1]) then
    redis.call('HSET', KEYS[1], 'created', ARGV[1], 'version', ARGV[2], 'snapshot', ARGV[3])
    redis.call('PUBLISH', KEYS[1], ARGV[2])
    return 1
end
return 0
"""


class RedisModels:
    def __init__(self, url: str) -> None:
        self._place = RedisPlace(url)
        self.label = self._place.label
        self._put_if_newer = self._place.client.register_script(_PUT_IF_NEWER)

    def claim(self, store: str) -> bool:
        """Reserve the name for the store at that place. Whether it was free, as after a restart of Redis."""
        name = f"{self._place.name}:store"
        with self._place.asking() as client:
            free, owner = client.pipeline().set(name, store, nx=True).get(name).execute()
        if owner.decode() != store:
            raise SettingError(
                f"{self.label} has the models of {owner.decode()}, and its consumers must not get those of {store}. "
                f"End the address with another name or, if the store has moved, delete the Redis key {name}."
            )
        return bool(free)

    def put(self, snapshot: Snapshot) -> bool:
        """Whether it was newer than what Redis had."""
        values = int(snapshot.created.astype("datetime64[us]").astype(np.int64)), snapshot.model.version, snapshot.data
        with self._place.asking():
            return bool(self._put_if_newer([self._name(snapshot.model.key)], values))

    def watch(self, key: str | None) -> Iterator[Snapshot | None]:
        """Each model as it comes, and None about every second in between."""
        name, had = self._name(key), None
        with self._place.asking() as client, closing(client.pubsub()) as news:
            news.subscribe(name)
            while True:
                # Redis drops notifications while a subscriber is away, so they only cut the wait short.
                news.get_message(timeout=_LOOK_SECONDS)
                if (created := client.hget(name, "created")) is None:
                    raise SnapshotNotFoundError(
                        f"{self.label} has no model{f' for the key {key!r}' * (key is not None)}. "
                        "Check the name and the key, or start a job with --redis."
                    )
                if had == (had := created):
                    yield None
                else:
                    yield decode(client.hget(name, "snapshot") or b"", f"The model in {self.label}")

    def _name(self, key: str | None) -> str:
        return f"{self._place.name}:model" + ("" if key is None else f":{key}")
