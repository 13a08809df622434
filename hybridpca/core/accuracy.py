"""How accurate a sketch is, and how many rows it needs."""

import math

import numpy as np

from hybridpca.core.rows import Array
from hybridpca.core.spec import PCASpec

_LEAST_BUDGET = 4096
_USUAL_COMPONENTS = 50
# Aim to lose this part of what is allowed, since the loss is random and only estimated.
_AIM = 0.7
_MOST_GROWTH = 64
# One typical eigenvalue in place of them all understates the loss to those nearest the components.
_MARGIN = 1.15


def estimated_accuracy(variances: Array, left: float, typical: float, noise: float) -> float:
    """The variance that a sketch's components capture, as a share of what the exact ones would.

    `left` is the variance outside the components, and `typical` its weighted mean eigenvalue. Folding disturbs a
    covariance as drawing 1 / `noise` Gaussian rows would. By second-order perturbation, a component of variance v
    then loses noise * v * u / (v - u) to each direction of variance u outside it. Where components cannot be told
    from a noise floor, this errs on the low side.
    """
    kept = variances[variances > 0]
    if not noise or not len(kept) or left <= 0:
        return 1.0
    leak = _MARGIN * noise * left / np.maximum(kept - typical, math.sqrt(noise * left * typical))
    captured = kept / (1 + leak) ** 2
    # The sketch overrates its components by as much as they lose, so the exact ones lie midway.
    return float(2 * captured.sum() / (captured.sum() + kept.sum()))


def first_budget(spec: PCASpec) -> int | None:
    """Rows for a sketch of unknown data, taking the components to hold half the variance. None if exact."""
    if spec.solver == "exact":
        return None
    return max(_LEAST_BUDGET, math.ceil((spec.fixed_count or _USUAL_COMPONENTS) / (_AIM * (1 - spec.accuracy))))


def next_budget(spec: PCASpec, budget: int, accuracy: float) -> int:
    """Rows for data like that of which `budget` rows gave `accuracy`."""
    if accuracy == 1:
        return budget
    shortfall = (1 - accuracy) / (_AIM * (1 - spec.accuracy))
    # Near a noise floor, the loss falls only as the square root of the rows.
    growth = min(shortfall**1.5, _MOST_GROWTH) if shortfall > 1 else max(shortfall, 0.5)
    return max(first_budget(spec) or 0, math.ceil(budget * growth))
