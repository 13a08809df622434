"""Large arrays whose memory is used again. Fresh pages cost as much to get as to fill."""

import math
import weakref
from collections import deque
from typing import Any

import numpy as np

from hybridpca.core.rows import Array

_SIZES = [1 << power for power in range(19, 25)]


class Recycler:
    def __init__(self, most_spare: int) -> None:
        self._spare: deque[Array] = deque(maxlen=most_spare)

    def empty(self, shape: tuple[int, int], dtype: np.dtype[Any]) -> Array:
        """An array whose memory comes back here when it and all its views are gone."""
        size = math.prod(shape) * dtype.itemsize
        memory = self._spare.pop() if self._spare else None
        if memory is None or len(memory) != size:
            memory = np.empty(size, np.uint8)
        # Through a memoryview, so that views keep this array alive rather than `memory` itself.
        flat = np.frombuffer(memory.data, dtype)
        weakref.finalize(flat, self._spare.append, memory)
        return flat.reshape(shape)


class SizedRecycler:
    """For arrays of many sizes. Each takes the least of some fixed sizes that holds it, unless it is tiny or huge."""

    def __init__(self, spare_bytes: int) -> None:
        self._by_size = {size: Recycler(spare_bytes // size) for size in _SIZES}

    def empty(self, shape: tuple[int, int], dtype: np.dtype[Any]) -> Array:
        wanted = math.prod(shape) * dtype.itemsize
        for size, recycler in self._by_size.items():
            if size // 2 < wanted <= size:
                return recycler.empty((1, size), np.dtype(np.uint8))[0, :wanted].view(dtype).reshape(shape)
        return np.empty(shape, dtype)
