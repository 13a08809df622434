"""Share a host's cores among its workers, so that each one's BLAS does not take them all."""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any
from uuid import uuid4

from threadpoolctl import ThreadpoolController

_YIELDING_NICENESS = 5

_lock = threading.Lock()
# The limit is one for the process, and jobs can overlap: the last one out restores it.
_holders: set[str] = set()
_original: list[Any] = []


def _blas() -> Any:
    # SciPy brings a BLAS of its own, and may be loaded later.
    return _libraries("scipy.linalg" in sys.modules)


@cache
def _libraries(with_scipy: bool) -> Any:
    return ThreadpoolController().select(user_api="blas")


def current() -> int:
    return max((library.num_threads for library in _blas().lib_controllers), default=1)


def hold(holder: str, threads: int) -> None:
    with _lock:
        limit = _from_passing_thread(lambda: _blas().limit(limits=threads))
        if not _holders:
            _original.append(limit)
        _holders.add(holder)


def release(holder: str) -> None:
    with _lock:
        _holders.discard(holder)
        if _original and not _holders:
            _from_passing_thread(_original.pop().restore_original_limits)


def thread_pool(size: int, threads: int, yielding: bool = False) -> ThreadPoolExecutor:
    """Threads that are `yielding` give way to the process's others."""

    def prepare() -> None:
        # A BLAS built on OpenMP has a limit for each thread, which `hold` does not reach.
        _blas().select(threading_layer="openmp").limit(limits=threads)
        # Only on Linux has each thread a priority of its own.
        if yielding and sys.platform == "linux":
            os.nice(_YIELDING_NICENESS)

    return ThreadPoolExecutor(size, initializer=prepare)


@contextmanager
def shared_among(size: int) -> Iterator[ThreadPoolExecutor]:
    """A pool of `size` threads that divide the BLAS threads among them."""
    holder, share = uuid4().hex, max(1, current() // size)
    hold(holder, share)
    try:
        with thread_pool(size, share) as pool:
            yield pool
    finally:
        release(holder)


def in_threads[Result](jobs: Sequence[Callable[[], Result]]) -> list[Result]:
    """Threads that each run whole jobs beat one threaded BLAS, since the work between products is parallel too."""
    threads = min(len(jobs), current()) if len(jobs) > 1 else 1
    if threads == 1:
        return [job() for job in jobs]
    with shared_among(threads) as pool:
        return list(pool.map(lambda job: job(), jobs))


def _from_passing_thread(change: Callable[[], Any]) -> Any:
    # Once a thread has set OpenBLAS's limit, threadpoolctl ignores all others for as long as that thread lives.
    results = []
    thread = threading.Thread(target=lambda: results.append(change()))
    thread.start()
    thread.join()
    return results[0]
