"""How many components a variance target needs."""

import numpy as np

from hybridpca.core.rows import Array

_WIDE, _WIDE_STEP = 100, 5
# A count is kept until fewer components would also cover this part of the variance beyond the target.
_DEAD_BAND = 0.25


def needed(variances: Array, total: float, target: float) -> int | None:
    """The fewest leading components that reach `target`, or None if `variances` are too few to tell."""
    reached = np.cumsum(variances) >= target * total * (1 - 1e-12)
    return int(reached.argmax()) + 1 if reached.any() else None


def in_steps(count: int, width: int) -> int:
    step = _WIDE_STEP if width >= _WIDE else 1
    return -(-count // step) * step


def steady_count(variances: Array, total: float, target: float, width: int, previous: int | None) -> int | None:
    """Like `needed`, in steps: it grows as soon as the target is missed, and shrinks only with room to spare."""
    least = needed(variances, total, target)
    if least is None:
        return None
    if previous is None or previous <= in_steps(least, width):
        return in_steps(least, width)
    ample = needed(variances, total, target + _DEAD_BAND * (1 - target))
    return previous if ample is None else min(previous, in_steps(ample, width))
