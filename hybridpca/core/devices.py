"""Where d x d matrices are made and kept: in this process's memory, or on a GPU through CuPy."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import import_module
from typing import Any

import numpy as np

from hybridpca.core.rows import Array
from hybridpca.errors import SettingError, require_extra

DEVICES = ("cpu", "cuda")


def require_device(device: str) -> None:
    if device == "cuda":
        require_extra("device='cuda'", "cupy", "cuda")
        if not import_module("cupy").is_available():
            raise SettingError("device is 'cuda', but CuPy finds no GPU where the rows are summarised. Use 'cpu'.")


def array_module(device: str) -> Any:
    require_device(device)
    return np if device == "cpu" else import_module("cupy")


def device_of(array: Any) -> str:
    return "cpu" if isinstance(array, np.ndarray | np.generic) else "cuda"


def beside(other: Array, array: Array) -> Array:
    """`array`, on the device that `other` is on."""
    return to_device(device_of(other), array)


def to_device(device: str, array: Array) -> Array:
    moved: Array = array if device == "cpu" else array_module(device).asarray(array, blocking=True)
    return moved


def to_host(array: Any) -> Array:
    moved: Array = array if device_of(array) == "cpu" else array.get()
    return moved


def moved_to(device: str, blocks: Iterable[Array], most_values: int, dtype: np.dtype[Any]) -> Iterator[Array]:
    """Each block on `device`. The next one is on its way while the caller works on one."""
    return iter(blocks) if device == "cpu" else _uploaded(blocks, most_values, dtype)


def _uploaded(blocks: Iterable[Array], most_values: int, dtype: np.dtype[Any]) -> Iterator[Array]:
    cupy = array_module("cuda")
    gpu, copies = cupy.cuda.Device(), cupy.cuda.Stream(non_blocking=True)
    # Only from page-locked memory can a copy run beside the GPU's other work.
    pinned = import_module("cupyx").empty_pinned(most_values, dtype)

    def upload(block: Array, target: Any, free: Any) -> Any:
        staged = pinned[: block.size].reshape(block.shape)
        staged[:] = block
        gpu.use()
        # CuPy hands out memory that queued work may still be reading.
        copies.wait_event(free)
        target.set(staged, copies)
        copies.synchronize()
        return target

    with ThreadPoolExecutor(1, "hybridpca-upload") as copier:
        arriving: deque[Future[Array]] = deque()
        for block in blocks:
            target = cupy.empty(block.shape, dtype)
            arriving.append(copier.submit(upload, block, target, cupy.cuda.get_current_stream().record()))
            if len(arriving) > 1:
                yield arriving.popleft().result()
        yield from (last.result() for last in arriving)
