"""One consistent mean and covariance for rows with gaps, by expectation-maximisation.

Covariances of pairs come from different rows. That is harmless to the large variances, but swamps the small ones, which
are those that reveal a fault.
"""

from typing import NamedTuple

import numpy as np

from hybridpca.core.filling import alike_in_gaps
from hybridpca.core.rows import Array

# It converges by about the share that is missing in each step, so it is slow below this share of values present.
_WELL_COVERED = 0.8
_MOST_STEPS, _TOLERANCE = 20, 1e-3
_RIDGE = 1e-7
_MOST_WORK = 3e8
# Imagined rows in which each feature strays by itself, for each gap in a row.
_PRIOR = 2


class Gaussian(NamedTuple):
    mean: Array
    covariance: Array

    @classmethod
    def of(cls, rows: Array, uncertainty: Array | float = 0) -> Gaussian:
        centred = rows - (mean := rows.mean(axis=0))
        return cls(mean, (centred.T @ centred + uncertainty) / (len(rows) - 1))

    def slopes(self, known: int) -> Array:
        """Of the regression of the other features on the first `known`."""
        covariance = self.covariance
        return np.asarray(
            np.linalg.solve(covariance[:known, :known] + _RIDGE * np.eye(known), covariance[:known, known:])
        )

    def extended(self, other: Gaussian) -> Gaussian:
        """With the further features of `other`, which depend on these as they do there."""
        slopes = other.slopes(known := len(self.mean))
        residual = other.covariance[known:, known:] - other.covariance[known:, :known] @ slopes
        across, mean = self.covariance @ slopes, other.mean[known:] + (self.mean - other.mean[:known]) @ slopes
        covariance = np.block([[self.covariance, across], [across.T, slopes.T @ across + residual]])
        return Gaussian(np.append(self.mean, mean), covariance)


def is_tractable(missing: Array) -> bool:
    """Many scattered gaps in wide rows would take long, and leave the small variances to chance."""
    return sum(len(places) * places.shape[1] ** 3 for _, places in alike_in_gaps(missing)) <= _MOST_WORK


def likeliest(rows: Array, exact: Gaussian) -> Gaussian:
    """For standardised `rows`, with the best covered features first. The `exact` ones have no gaps in any row."""
    missing = ~np.isfinite(rows)
    rows, covered = np.where(missing, 0, rows), int(np.count_nonzero(missing.mean(axis=0) <= 1 - _WELL_COVERED))
    start = Gaussian.of(rows[:, :covered], np.diag(missing[:, :covered].sum(axis=0)))
    found = _maximised(start, rows[:, :covered], missing[:, :covered])
    if covered < rows.shape[1]:
        changes = np.flatnonzero((missing[:, covered:-1] != missing[:, covered + 1 :]).any(axis=0))
        for stop in (*(covered + 1 + changes), rows.shape[1]):
            # Features that come and go together are regressed on all before them, in the rows that have them.
            known = len(found.mean)
            found = found.extended(own := Gaussian.of(rows[~missing[:, known], :stop]))
            guesses = own.mean[known:] + (rows[:, :known] - own.mean[:known]) @ own.slopes(known)
            np.copyto(rows[:, known:stop], guesses, where=missing[:, known:stop])
        found = _maximised(found, rows, missing)
    return exact.extended(found)


def _maximised(found: Gaussian, rows: Array, missing: Array) -> Gaussian:
    """It leaves its guesses in the gaps of `rows`."""
    width, groups, volume = rows.shape[1], list(alike_in_gaps(missing)), np.inf
    prior = _PRIOR * missing.sum() / len(rows)
    for _ in range(_MOST_STEPS if groups else 0):
        matrix = found.covariance + _RIDGE * np.eye(width)
        before, volume = volume, np.linalg.slogdet(matrix)[1]
        if abs(before - volume) < _TOLERANCE * width:
            break
        precision, uncertainty = np.linalg.inv(matrix), np.zeros(width * width)
        pulls = np.where(missing, 0, rows - found.mean) @ precision
        for chosen, places in groups:
            spread = np.linalg.inv(precision[places[:, :, None], places[:, None]])
            rows[chosen[:, None], places] = found.mean[places] - np.matvec(spread, pulls[chosen[:, None], places])
            cells = width * places[:, :, None] + places[:, None]
            uncertainty += np.bincount(cells.ravel(), spread.ravel(), width * width) * (len(chosen) / len(places))
        # Each gap takes a row from some regression, which must not come to fit those that are left exactly.
        uncertainty[:: width + 1] += prior / precision.diagonal()
        found = Gaussian.of(rows, uncertainty.reshape(width, width))
    return found
