"""Compiled loops, for passes that must run at the speed of memory. Importing this loads Numba."""

from collections.abc import Callable
from typing import Any, cast

import numba

from hybridpca.core.rows import Array


def _compiled[Kernel: Callable[..., Any]](kernel: Kernel) -> Kernel:
    return cast(Kernel, numba.njit(nogil=True, cache=True, fastmath={"contract"})(kernel))


@_compiled
def fold_rows(
    rows: Array, origin: Array, members: Array, signs: Array, before: Array, folded: Array, sums: Array, squares: Array
) -> None:
    """Set `folded` to `before` plus its centred members times their signs. Add each member to `sums` and `squares`.

    `members` and `signs` are (folded rows, a multiple of 4). A member of -1 is no row.
    """
    for bucket in range(len(members)):
        total, earlier = folded[bucket], before[bucket]
        for column in range(len(origin)):
            total[column] = earlier[column]
        # Four rows at a time, so that the running totals cost less to update than the rows to read.
        for at in range(0, members.shape[1], 4):
            picks, sign = members[bucket, at : at + 4], signs[bucket, at : at + 4]
            row_a = rows[picks[0]] if picks[0] >= 0 else origin
            row_b = rows[picks[1]] if picks[1] >= 0 else origin
            row_c = rows[picks[2]] if picks[2] >= 0 else origin
            row_d = rows[picks[3]] if picks[3] >= 0 else origin
            sign_a, sign_b, sign_c, sign_d = sign[0], sign[1], sign[2], sign[3]
            for column in range(len(origin)):
                centre = origin[column]
                a, b = row_a[column] - centre, row_b[column] - centre
                c, d = row_c[column] - centre, row_d[column] - centre
                total[column] += sign_a * a + sign_b * b + sign_c * c + sign_d * d
                sums[column] += a + b + c + d
                squares[column] += a * a + b * b + c * c + d * d


@_compiled
def subtract_outer(rows: Array, down: Array, across: Array) -> None:
    for row in range(len(down)):
        for column in range(len(across)):
            rows[row, column] -= down[row] * across[column]
