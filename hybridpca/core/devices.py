"""Where d x d matrices are made and kept: in this process's memory, or on a GPU through CuPy."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import import_module
from typing import Any

import numpy as np

from hybridpca.core import blas_threads
from hybridpca.core.rows import Array, slabs
from hybridpca.errors import SettingError, require_extra

DEVICES = ("cpu", "cuda")

# One core fills page-locked memory several times more slowly than the bus empties it, so blocks go up in pieces.
_MOST_COPIERS = 8
_PIECE_BYTES = 8 << 20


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


def prefers_float64(device: str) -> bool:
    """GPUs that are built for float64 run its `gram` faster than that of float32. Others take 32 times as long."""
    return device == "cuda" and array_module(device).cuda.Device().attributes["SingleToDoublePrecisionPerfRatio"] <= 2


def gram(rows: Array, out: Array) -> None:
    """`rows.T @ rows`, of which BLAS's syrk computes only one triangle."""
    xp = array_module(device_of(rows))
    # NumPy chooses syrk itself and, unlike SciPy, frees the GIL. In float32, that of cuBLAS errs by over 1e-6.
    if xp is np or rows.dtype == np.float32:
        xp.matmul(rows.T, rows, out=out)
    else:
        import_module("cupy.cublas").syrk("T", rows, out=out, lower=True)
        out[:] = xp.where(xp.tri(len(out), dtype=bool), out, out.T)


def moved_to(device: str, blocks: Iterable[Array], dtype: np.dtype[Any]) -> Iterator[Array]:
    """Each block on `device`. The next one is on its way while the caller works on one."""
    return iter(blocks) if device == "cpu" else _uploaded(blocks, dtype)


def _uploaded(blocks: Iterable[Array], dtype: np.dtype[Any]) -> Iterator[Array]:
    cupy, empty_pinned = array_module("cuda"), import_module("cupyx").empty_pinned
    gpu, copies = cupy.cuda.Device(), cupy.cuda.Stream(non_blocking=True)

    def upload(piece: Array, target: Any) -> None:
        # Only from page-locked memory can a copy run beside the GPU's other work.
        staged = empty_pinned(piece.shape, dtype)
        staged[:] = piece
        target.set(staged, copies)
        copies.synchronize()

    def arrived(target: Array, pieces: list[Future[None]]) -> Array:
        for piece in pieces:
            piece.result()
        return target

    with ThreadPoolExecutor(min(blas_threads.current(), _MOST_COPIERS), "hybridpca-upload", gpu.use) as copiers:
        arriving: deque[tuple[Array, list[Future[None]]]] = deque()
        for block in blocks:
            target = cupy.empty(block.shape, dtype)
            # CuPy hands out memory that queued work may still be reading.
            copies.wait_event(cupy.cuda.get_current_stream().record())
            spans = slabs(len(block), max(1, _PIECE_BYTES // (block.shape[1] * dtype.itemsize)))
            arriving.append((target, [copiers.submit(upload, block[span], target[span]) for span in spans]))
            if len(arriving) > 1:
                yield arrived(*arriving.popleft())
        yield from (arrived(*last) for last in arriving)
