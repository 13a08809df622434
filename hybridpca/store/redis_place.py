"""A name on a Redis server: redis://HOST:PORT/DB/NAME."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hybridpca.errors import RedisError, SettingError, require_extra

PASSWORD_VARIABLE = "HYBRIDPCA_REDIS_PASSWORD"

_ANSWER_SECONDS = 5
_URL = re.compile(
    r"(?P<scheme>rediss?)://(?P<login>[^/?#]*@)?(?P<server>[^/?#@]+)"
    r"(?P<db>/\d+)?(?:/(?P<name>[\w.:-]+))?/?(?P<query>\?[^#]*)?"
)


def is_redis(url: str) -> bool:
    return url.startswith(("redis://", "rediss://"))


class RedisPlace:
    def __init__(self, url: str) -> None:
        require_extra("Redis", "redis", "redis")
        import redis
        from redis.backoff import NoBackoff
        from redis.retry import Retry

        if (found := _URL.fullmatch(url)) is None:
            # Without the URL, since one that cannot be taken apart may have a password anywhere.
            raise SettingError(
                "A Redis address must be redis://HOST:PORT/DB/NAME, or rediss:// for TLS. The port, database and name "
                f"are optional. Percent-encode a password, or put it in ${PASSWORD_VARIABLE}."
            )
        part = found.groupdict("")
        self.name = part["name"] or "hybridpca"
        self.label = "{scheme}://{server}{db}/".format(**part) + self.name
        try:
            self.client: Any = redis.Redis.from_url(
                "{scheme}://{login}{server}{db}{query}".format(**part),
                password=os.environ.get(PASSWORD_VARIABLE),
                socket_timeout=_ANSWER_SECONDS,
                socket_connect_timeout=_ANSWER_SECONDS,
                # For a connection that the server has closed. Callers wait out anything longer.
                retry=Retry(NoBackoff(), 1, (redis.ConnectionError,)),
            )
            pool = self.client.connection_pool
            pool.connection_kwargs["decode_responses"] = False
            # Not yet connected, but it checks the options.
            pool.connection_class(**pool.connection_kwargs)
        except ValueError, TypeError:
            raise SettingError(
                "A Redis address has a port or an option that redis-py does not take. Correct it."
            ) from None

    @contextmanager
    def asking(self) -> Iterator[Any]:
        from redis import exceptions as errors

        try:
            yield self.client
        except errors.RedisError as error:
            failure = RedisError(
                f"Cannot use {self.label}: {str(error).rstrip('.')}. Check the server, the address and the password."
            )
            unwell = errors.ConnectionError, errors.TimeoutError, errors.ReadOnlyError, errors.OutOfMemoryError
            failure.passing = isinstance(error, unwell) and not isinstance(error, errors.AuthenticationError)
            raise failure from None
