"""`serve` and `rollback`."""

import asyncio
import signal
from typing import TYPE_CHECKING

from hybridpca.cli.display import model_line, notices, results
from hybridpca.cli.settings import Publishing
from hybridpca.redaction import shown
from hybridpca.serving.live_model import LiveModel
from hybridpca.store.folder import StorageOptions
from hybridpca.store.rollback import release_pin, roll_back

if TYPE_CHECKING:
    from hybridpca.serving.grpc_server import Door

# More often than a consumer would, since it looks for all its subscribers and has a process of its own.
_FOLDER_POLL_SECONDS = 0.001


def serve(url: str, key: str | None, door: Door, storage_options: StorageOptions) -> None:
    from hybridpca.serving.grpc_server import serving

    async def until_stopped() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        async with serving(live, door) as address:
            notices.print(f"Serving {shown(url)} at grpc://{address}, from version {live.model.version}.")
            await stop.wait()

    poll_every = None if "://" in url else _FOLDER_POLL_SECONDS
    with LiveModel(url, key=key, poll_every=poll_every, storage_options=storage_options) as live:
        asyncio.run(until_stopped())


def rollback(url: str, to: int | None, key: str | None, settings: Publishing) -> None:
    redis, options = settings.redis, settings.storage_options
    if to is None:
        results.print(f"Released. {model_line(release_pin(url, key=key, redis=redis, storage_options=options))}")
    else:
        model = roll_back(url, to, key=key, redis=redis, storage_options=options)
        results.print(f"Version {to} is back, as version {model.version}. It stays until `rollback --release`.")
    if redis is None:
        notices.print("If consumers read Redis, and no job or bucket event keeps it current, repeat this with --redis.")
