"""Objects that live on a Dask worker, and answer calls at once rather than behind its queue of tasks.

Dask's actors are not used for the calls: they go through the scheduler, on a new connection each time.
"""

import asyncio
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from distributed import get_worker
from distributed.protocol import to_serialize

from hybridpca.core import blas_threads
from hybridpca.errors import ClusterError

# One may wait for messages while the other scores.
_THREADS = 2

_homes: weakref.WeakValueDictionary[str, Home] = weakref.WeakValueDictionary()


class Home:
    """Held by Dask as an actor, so that it is never moved or spilled, and goes when its driver does."""

    def __init__(self, name: str, make: Callable[[], object]) -> None:
        self.resident = make()
        self.threads = blas_threads.thread_pool(_THREADS, blas_threads.current())
        _homes[name] = self
        get_worker().handlers["hybridpca_call"] = _answer


async def call(client: Any, address: str, name: str, method: str, args: tuple[object, ...]) -> tuple[Any, Any]:
    """The result and the error."""
    reply = await client.rpc(address).hybridpca_call(request=to_serialize(_Parcel(name, method, args)))
    result, error = reply["parcel"].contents
    return result, error


def call_here(name: str, method: str, *args: object) -> Any:
    """For a task on the resident's worker."""
    return getattr(_home(name).resident, method)(*args)


class _Parcel:
    """Dask would take tuples and lists apart on the way."""

    def __init__(self, *contents: Any) -> None:
        self.contents = contents


def _home(name: str) -> Home:
    if (home := _homes.get(name)) is None:
        raise ClusterError("A worker has lost the rows that it had read.")
    return home


async def _answer(request: _Parcel) -> dict[str, object]:
    name, method, args = request.contents
    try:
        work = partial(call_here, name, method, *args)
        reply = _Parcel(await asyncio.get_running_loop().run_in_executor(_home(name).threads, work), None)
    except Exception as error:
        reply = _Parcel(None, error)
    return {"parcel": to_serialize(reply)}
