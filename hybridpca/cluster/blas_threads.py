"""Share a host's cores among its workers, so that each one's BLAS does not take them all."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from uuid import uuid4

import scipy.linalg  # noqa: F401  # SciPy brings its own BLAS, which must be loaded to be limited
from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
# The limit is one for the process, and jobs can overlap: the last one out restores it.
_holders: set[str] = set()
_original: list[Any] = []


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


def current() -> int:
    return max((library.num_threads for library in _blas().lib_controllers), default=1)


def hold(holder: str, threads: int) -> None:
    with _lock:
        limit = _blas().limit(limits=threads)
        if not _holders:
            _original.append(limit)
        _holders.add(holder)


def release(holder: str) -> None:
    with _lock:
        _holders.discard(holder)
        if _original and not _holders:
            _original.pop().restore_original_limits()


@contextmanager
def limited(threads: int) -> Iterator[None]:
    holder = uuid4().hex
    hold(holder, threads)
    try:
        yield
    finally:
        release(holder)
