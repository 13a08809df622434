"""Living with streamz's event loops, on which a node must never block and a queue dies with its first error."""

import asyncio
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import streamz
from streamz import core

_POLL_SECONDS = 0.01


def ancestors(node: Any) -> Iterator[Any]:
    """Every node upstream, nearest first."""
    return _reachable(node, "upstreams")


def descendants(node: Any) -> Iterator[Any]:
    return _reachable(node, "downstreams")


def _reachable(node: Any, way: str) -> Iterator[Any]:
    found = [node]
    for current in found:
        for other in list(getattr(current, way)):
            if other not in found:
                found.append(other)
                yield other


def on_loop(node: Any) -> bool:
    try:
        return node.loop is not None and asyncio.get_running_loop() is node.loop.asyncio_loop
    except RuntimeError:
        return False


def run_on(loop: Any, coroutine: Any) -> None:
    asyncio.run_coroutine_threadsafe(coroutine, loop.asyncio_loop).result()


def emit_and_wait(stream: Any, item: object) -> None:
    """Emit from a thread that is not the loop's, and feel the backpressure of what follows."""

    async def emit() -> None:
        await stream.emit(item, asynchronous=True)

    if stream.loop is None:
        stream._emit(item)
    else:
        run_on(stream.loop, emit())


def _held_items(node: Any) -> int | None:
    """How many items a node will pass on from a task of its own; None if it has no such task."""
    if isinstance(node, core.buffer | core.delay):
        return int(node.queue.qsize())
    if isinstance(node, core.timed_window | core.timed_window_unique):
        return len(node._buffer)
    if isinstance(node, core.partition) and node._timeout is not None:
        return sum(map(len, node._buffer.values()))
    return 0 if isinstance(node, core.latest | streamz.Source) else None


class Queues:
    """Watches nodes that pass items on from a task of their own, so that errors after them are heard."""

    def __init__(self, report: Callable[[Exception], None]) -> None:
        self._report = report
        self._nodes: weakref.WeakSet[Any] = weakref.WeakSet()
        self._passing = 0

    def __bool__(self) -> bool:
        return len(self._nodes) > 0

    def watch(self, nodes: Iterable[Any]) -> None:
        for node in nodes:
            if node not in self._nodes and _held_items(node) is not None:
                self._nodes.add(node)
                if isinstance(node, streamz.Source):
                    node.run = partial(self._run_source, node.run, isinstance(node, streamz.sources.from_iterable))
                else:
                    node._emit = partial(self._pass_on, node._emit)

    def drain(self) -> None:
        """Wait, off the loop, until the nodes have passed on what they hold."""
        for loop in {node.loop for node in self._nodes}:
            run_on(loop, self._drained())

    async def _drained(self) -> None:
        quiet_polls = 0
        # Twice, since an item is briefly in neither a queue nor a node.
        while quiet_polls < 2:
            quiet_polls = 0 if self._passing or any(map(_held_items, self._nodes)) else quiet_polls + 1
            await asyncio.sleep(_POLL_SECONDS)

    def _pass_on(self, emit: Callable[..., list[Any]], item: object, metadata: Any = None) -> Any:
        async def watched() -> None:
            try:
                await asyncio.gather(*emit(item, metadata=metadata))
            except Exception as error:
                # The queue must live on, or whoever fills it would block for good.
                self._report(error)
            finally:
                self._passing -= 1

        self._passing += 1
        return [asyncio.ensure_future(watched())]

    async def _run_source(self, run: Callable[[], Any], ends: bool) -> None:
        # A source that ends by itself is waited for.
        self._passing += ends
        try:
            await run()
        except Exception as error:
            self._report(error)
        finally:
            self._passing -= ends


def check_before_emitting(node: Any, check: Callable[[], None]) -> None:
    """Run `check` whenever an item enters the pipeline of `node`, before anything takes the item."""

    def checked(emit: Callable[..., Any], item: object, metadata: Any = None) -> Any:
        check()
        return emit(item, metadata=metadata)

    for root in ancestors(node):
        if not root.upstreams:
            root._emit = partial(checked, root._emit)
