"""Passes over many rows, divided among threads."""

from collections.abc import Callable
from functools import partial

from hybridpca.core.rows import slabs

_THREADED_VALUES = 1 << 22


def in_shares[Result](count: int, values_each: int, job: Callable[[slice], Result]) -> list[Result]:
    """`job` of each of some slices that cover `count` rows. They run at once if there is enough to do."""
    if count * values_each < _THREADED_VALUES:
        return [job(slice(0, count))]
    from hybridpca.core import blas_threads

    return blas_threads.in_threads([partial(job, share) for share in slabs(count, -(-count // blas_threads.current()))])
