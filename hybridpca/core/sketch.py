"""Keeps a sketch within its budget of rows as more are folded."""

import heapq
from dataclasses import replace

import numpy as np

from hybridpca.core.factor import Factor, Piece, join
from hybridpca.core.folding import Seed, random_signs

# A sketch may outgrow its budget by this much before it is thinned.
_SLACK = 1.5


def absorb(earlier: Factor | None, part: Factor, budget: int | None, seed: Seed) -> Factor:
    """Both factors together, thinned if they have far more rows than `budget`."""
    whole = part if earlier is None else join(earlier, part)
    return thin(whole, budget, seed) if budget and whole.n_rows > _SLACK * budget else whole


def thin(factor: Factor, budget: int | None, seed: Seed) -> Factor:
    """At most `budget` rows. Those that stand for the least are folded in pairs."""
    excess = factor.n_rows - budget if budget else 0
    if excess <= 0:
        return factor
    rng, totals = np.random.default_rng(seed), np.array([factor.count, factor.squares.sum() or 1])
    pieces, collisions = list(factor.pieces), factor.collisions.copy()

    def entry(index: int) -> tuple[float, int]:
        weights = pieces[index].weights
        return (float((weights.mean(axis=1) / totals).max()) if weights.shape[1] > 1 else np.inf), index

    lightest = sorted(map(entry, range(len(pieces))))
    while excess > 0 and lightest[0][0] < np.inf:
        index = lightest[0][1]
        rows, weights = pieces[index]
        pairs = min(excess, len(rows) // 2)
        # The last rows go onto the first, turned by a random offset so that periodic rows do not meet.
        moved = len(rows) - pairs + np.roll(np.arange(pairs), rng.integers(pairs))
        folded, summed = np.empty_like(rows[:-pairs]), weights[:, :-pairs].copy()
        np.take(rows, moved, axis=0, out=folded[:pairs], mode="clip")
        folded[:pairs] *= random_signs(rng, (pairs, 1), rows.dtype)
        folded[:pairs] += rows[:pairs]
        folded[pairs:] = rows[pairs:-pairs]
        collisions += 2 * (summed[:, :pairs] * weights[:, moved]).sum(axis=1)
        summed[:, :pairs] += weights[:, moved]
        pieces[index], excess = Piece(folded, summed), excess - pairs
        heapq.heapreplace(lightest, entry(index))
    return replace(factor, pieces=tuple(pieces), collisions=collisions)
