"""How much memory a job needs, and whether the workers have it."""

import math
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from hybridpca.core.rows import BLOCK_BYTES, block_rows
from hybridpca.core.tiling import Tiling
from hybridpca.errors import SettingError

# Wider than this, a matrix is always spread over the workers.
_MOST_WHOLE_WIDTH = 8192
# The block being filled, the two that are queued, and a centred copy of one.
_BLOCKS_A_WORKER = 4


class Room(NamedTuple):
    workers: int
    bytes_each: float
    # Whether the workers are in one process, where what one of them holds can use the others' share.
    pooled: bool = False


class Needs(NamedTuple):
    """Bytes for each worker."""

    matrices: float
    # At most, and only for input that keeps every worker busy.
    blocks: float
    # Whether each tile lives on one worker only. Otherwise each worker sums whole matrices of its own.
    spread: bool


def needs(tiling: Tiling, panes: int, room: Room, rows: float = math.inf) -> Needs:
    """For a window of `panes` panes (0 for a batch fit) that holds at most `rows` rows."""
    width, side = tiling.width, tiling.tiles[-1].shape[0]
    triangle, blocks = 4 * width**2, _BLOCKS_A_WORKER * 8 * width * block_rows(width, np.dtype(np.float64))
    # Beside the closed panes are the open one and their merge. A tile is copied as it is summed or solved.
    held, copies = (panes + 2 if panes else 1) * triangle, 3 * 8 * side**2
    sharers = room.workers if room.pooled else 1
    whole = held / sharers + triangle + copies
    spread = len(tiling.tiles) > 1 and room.workers > 1 and (width > _MOST_WHOLE_WIDTH or whole > room.bytes_each)
    if rows < thin_rows(width, spread):
        return Needs(16 * rows * (width + rows) / sharers, blocks, spread)
    return Needs(held / room.workers + copies if spread else whole, blocks, spread)


def require_room(tiling: Tiling, panes: int, room: Room, rows: float = math.inf) -> None:
    needed = needs(tiling, panes, room, rows)
    if needed.matrices > room.bytes_each:
        window = f" in windows of {panes} pane{'s' * (panes > 1)}" if panes else ""
        raise SettingError(
            f"{tiling.width:,} features{window} need about {(needed.matrices + needed.blocks) / 1e9:,.1f} GB on each "
            f"of {room.workers} worker{'s' * (room.workers > 1)}, but each has {room.bytes_each / 1e9:,.1f} GB. "
            f"Use a cluster with more workers or memory, fewer features, or a smaller chunk size"
            f"{', or a longer slide' * (panes > 1)}."
        )


def require_room_for_keys(keys: int, width: int, panes: int, room: Room) -> None:
    if (needed := keys * panes * 4 * width**2) > (there := room.workers * room.bytes_each):
        raise SettingError(
            f"{keys:,} keys of {width:,} features need over {needed / 1e9:,.1f} GB for their windows, but the workers "
            f"have {there / 1e9:,.1f} GB. Use more memory, fewer keys or features, or a longer slide."
        )


def thin_rows(width: int, spread: bool) -> int:
    """Fewer rows than this are kept as rows. They gather on one worker, which limits them for a spread matrix."""
    return width // 8 if spread else width


def most_factor_rows(width: int) -> int:
    """A sketch with more rows than this is condensed as it goes."""
    return max(_BLOCKS_A_WORKER * BLOCK_BYTES // (4 * width), 1)


def machine_room(workers: int = 1) -> Room:
    """For workers that share this process. In a container, its limit counts."""
    return Room(workers, _memory_limit() / workers, pooled=True)


@cache
def _memory_limit() -> int:
    limit: int = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        limit = min(limit, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return limit
