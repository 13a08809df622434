"""Living with streamz's event loops. A loop must never block, and must never be left with a dead queue."""

import asyncio
from collections.abc import Callable, Iterator
from typing import Any

import streamz

from hybridpca.errors import HybridPCAError

# These pass items on from a task of their own, which an exception would end without a word.
_DETACHING = (
    streamz.Source,
    streamz.core.buffer,
    streamz.core.delay,
    streamz.core.latest,
    streamz.core.timed_window,
)
_POLL_SECONDS = 0.01
_STUCK_SECONDS = 30


def ancestors(node: Any) -> Iterator[Any]:
    """Every node upstream, nearest first."""
    level = list(node.upstreams)
    while level:
        yield from level
        level = [upstream for parent in level for upstream in parent.upstreams]


def is_detached(node: Any) -> bool:
    """Whether an exception in `node` would miss the caller of `emit`."""
    return any(isinstance(ancestor, _DETACHING) for ancestor in ancestors(node))


def run_on(loop: Any, coroutine: Any) -> None:
    asyncio.run_coroutine_threadsafe(coroutine, loop.asyncio_loop).result()


def emit_and_wait(stream: Any, item: object) -> None:
    """Emit from a thread that is not the loop's, and feel the backpressure of what follows."""

    async def emit() -> None:
        await asyncio.gather(*stream._emit(item))

    if stream.loop is None:
        stream._emit(item)
    else:
        run_on(stream.loop, emit())


async def drain_buffers(node: Any, busy: Callable[[], bool]) -> None:
    """Wait until the `buffer` nodes upstream have passed on what they hold."""
    queues = [ancestor.queue for ancestor in ancestors(node) if isinstance(ancestor, streamz.core.buffer)]
    waiting, still_seconds = 0, 0.0
    while queues:
        before, waiting = waiting, sum(queue.qsize() for queue in queues)
        await asyncio.sleep(_POLL_SECONDS)
        if not waiting and not busy():
            return
        still_seconds = 0 if busy() or waiting != before else still_seconds + _POLL_SECONDS
        if still_seconds > _STUCK_SECONDS:
            raise HybridPCAError(f"{waiting} batches are stuck in a buffer upstream. Look for an error after it.")
