"""A store's current models in Redis. See docs/serving.md for the layout."""

from collections.abc import Iterator
from contextlib import closing

import numpy as np

from hybridpca.errors import SettingError, SnapshotNotFoundError
from hybridpca.store.format import Snapshot, decode
from hybridpca.store.redis_place import RedisPlace

_LOOK_SECONDS = 1

# By the time of storing, which rises with the version, and also when a store is deleted and begun again.
_SWAP_IF_NEWER = """
local created, version = unpack(redis.call('HMGET', KEYS[2], 'created', 'version'))
if tonumber(redis.call('HGET', KEYS[1], 'created') or 0) < tonumber(created) then
    redis.call('RENAME', KEYS[2], KEYS[1])
    redis.call('PUBLISH', KEYS[1], version)
    return 1
end
redis.call('DEL', KEYS[2])
return 0
"""


class RedisModels:
    def __init__(self, url: str) -> None:
        self._place = RedisPlace(url)
        self.label = self._place.label
        self._last: tuple[str, int] | None = None

    def claim(self, store: str) -> None:
        """Reserve the name for the store at that place."""
        name = f"{self._place.name}:store"
        with self._place.asking() as client:
            _, owner = client.pipeline().set(name, store, nx=True).get(name).execute()
        if owner.decode() != store:
            raise SettingError(
                f"{self.label} has the models of {owner.decode()}, and its consumers must not get those of {store}. "
                f"End the address with another name or, if the store has moved, delete the Redis key {name}."
            )

    def has_forgotten(self) -> bool:
        """Whether Redis has lost the last `put`, as after a restart from nothing or from a dump."""
        if self._last is None:
            return False
        name, created = self._last
        with self._place.asking() as client:
            return int(client.hget(name, "created") or 0) < created

    def put(self, snapshot: Snapshot) -> bool:
        """Whether it was newer than what Redis had."""
        created, staged = int(snapshot.created.astype("datetime64[us]").astype(np.int64)), f"{self._place.name}:staged"
        with self._place.asking() as client:
            # Staged in the same transaction, since a script is slow to copy a large argument.
            both = client.pipeline()
            both.hset(
                staged, mapping={"created": created, "version": snapshot.model.version, "snapshot": snapshot.data}
            )
            newer = both.eval(_SWAP_IF_NEWER, 2, name := self._name(snapshot.model.key), staged).execute()[1]
        if self._last is None or created > self._last[1]:
            self._last = name, created
        return bool(newer)

    def watch(self, key: str | None) -> Iterator[Snapshot | None]:
        """Each model as it comes, and None about every second in between."""
        name, had = self._name(key), None
        with self._place.asking() as client, closing(client.pubsub()) as news:
            news.subscribe(name)
            while True:
                # Redis drops notifications while a subscriber is away, so they only cut the wait short.
                if not news.get_message(timeout=_LOOK_SECONDS) and had and client.hget(name, "created") == had:
                    yield None
                    continue
                had, data = client.hmget(name, "created", "snapshot")
                if data is None:
                    raise SnapshotNotFoundError(
                        f"{self.label} has no model{f' for the key {key!r}' * (key is not None)}. "
                        "Check the name and the key, or start a job with --redis."
                    )
                yield decode(data, f"The model in {self.label}")

    def _name(self, key: str | None) -> str:
        return f"{self._place.name}:model" + ("" if key is None else f":{key}")
