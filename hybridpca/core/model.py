"""A fitted model: what snapshots store and consumers apply."""

import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from hybridpca.core.contributions import contributions, moved_constants, top_features
from hybridpca.core.encoding import Encoding
from hybridpca.core.features import Features
from hybridpca.core.gaps import FEWEST_VALUES
from hybridpca.core.lags import lagged, last_rows
from hybridpca.core.rows import Array, Names, as_rows, dense, is_sparse, numbered_names, working_dtype
from hybridpca.core.scoring import Projector, Reduced, Scores
from hybridpca.core.summary import notebook_html
from hybridpca.errors import InputError, SettingError

# A time for windows by time, a row number for windows by count.
type Bound = np.datetime64 | int | None

NO_LIMIT = sys.float_info.max
# In place of a matrix that a model does not have.
ABSENT = np.empty((0, 0))

# The squares of values in this range, and of a million times more or less, fit float32.
_FLOAT32_SAFE = (1e-12, 1e12)


class Limits(NamedTuple):
    """A row alarms if its distance is above the limit or, for a model without one, if its T2 or its SPE is."""

    t2: float
    spe: float
    distance: float = NO_LIMIT

    def in_force(self, weighs_residual: bool) -> tuple[float, ...]:
        return (self.distance,) if weighs_residual else (self.t2, self.spe)


class Convergence(NamedTuple):
    method: str  # "iteration", "lapack" or "unconverged"
    iterations: int
    residual: float  # the largest |C v - value v|, over the largest eigenvalue


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Model:
    """An immutable PCA model. All its arrays are float64.

    Attributes:
        mean: (features,)
        scale: (features,) divisors; ones unless the model standardises.
        components: (components, features), orthonormal, in scaled units.
        explained_variance: (components,), largest first. Zero where there is only rounding noise.
        whitener: (features, features); a centred row times this has the squared norm `distance`. It may be empty.
        centre: (features,) what the distance is measured from. It is empty if that is `mean`, as without gaps.
        constants: (2, some features), those that were constant and how far each may move. It may be empty.
        rotation: (components, components), which aligns the output with the previous model's. It may be empty.
        present: (features,) how many of its rows had each feature. It is empty if none had a gap.
        empty_rows: how many of `n_samples` had no value at all.
        lags: how many earlier rows stand beside each row. The arrays then have `lags + 1` times the features.
        drift: the largest angle between the components' subspace and the previous model's, in degrees.
        condition, rank: the largest variance of the whole covariance over the smallest that is above rounding noise,
            and how many are. They are None for a wide model, unless a job with metrics has found time for them.
        spe_noise: the SPE that rounding alone can make.
        accuracy: for a sketch, the estimated share that it captures of what the exact components would.
        encoding: the columns of categories, whose flags are the last features, and what stands for a missing value.
        key: the entity that it is of, in a job with a model for each.
        version: its number in a store or a stream; 0 if it has none.
        window_start, window_end: the half-open window that it was fitted on; None for a batch fit.
        refreshed_at: for a refresh between window ends, the time or row number up to which it has seen rows.
    """

    method: ClassVar[str] = "pca"
    array_names: ClassVar[tuple[str, ...]] = (
        "mean",
        "scale",
        "components",
        "explained_variance",
        "whitener",
        "constants",
        "rotation",
        "present",
        "centre",
    )

    mean: Array
    scale: Array
    components: Array
    explained_variance: Array
    total_variance: float
    n_samples: int
    limits: Limits
    convergence: Convergence
    limit_rule: str = "textbook"
    false_alarm_rate: float = 0.005
    spe_noise: float = 0.0
    whitener: Array = field(default_factory=lambda: ABSENT)
    constants: Array = field(default_factory=lambda: ABSENT)
    rotation: Array = field(default_factory=lambda: ABSENT)
    present: Array = field(default_factory=lambda: ABSENT)
    centre: Array = field(default_factory=lambda: ABSENT)
    empty_rows: int = 0
    lags: int = 0
    drift: float | None = None
    condition: float | None = None
    rank: int | None = None
    accuracy: float = 1.0
    whiten: bool = False
    feature_names: Names | None = None
    encoding: Encoding = field(default_factory=Encoding)
    key: str | None = None
    version: int = 0
    window_start: Bound = None
    window_end: Bound = None
    refreshed_at: Bound = None
    _projectors: dict[np.dtype[Any], Projector] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        for name in self.array_names:
            view = np.ascontiguousarray(getattr(self, name), np.float64).view()
            view.flags.writeable = False
            object.__setattr__(self, name, view)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "names"} | {"_projectors": {}}

    def _repr_html_(self) -> str:
        return notebook_html(self)

    def __repr__(self) -> str:
        window = "" if self.window_end is None else f", window=[{self.window_start}, {self.window_end})"
        return f"Model(version={self.version}, {self._outline()}{window})"

    def _outline(self) -> str:
        return (
            f"{self.n_features} features -> {self.n_components} components, "
            f"variance kept={self.explained_variance_ratio.sum():.1%}, n_samples={self.n_samples}"
        )

    @property
    def n_features(self) -> int:
        return len(self.mean) // (self.lags + 1)

    @property
    def features(self) -> Features:
        return Features(self.feature_names, self.encoding)

    @property
    def columns(self) -> Names:
        """Of the input, in the order of `contributions`. A column of categories makes several features."""
        return self.features.columns or numbered_names(self.n_features)

    @property
    def n_components(self) -> int:
        return len(self.components)

    @property
    def n_outputs(self) -> int:
        """The width of what `transform` returns."""
        return self.n_components

    @property
    def weighs_residual(self) -> bool:
        """Whether alarms go by the distance, in which each direction counts by the inverse of its variance."""
        return self.whitener.size > 0

    @property
    def missing_values(self) -> int:
        """In the rows that it was fitted on."""
        if not self.present.size:
            return 0
        lacking = np.stack([self.n_samples - self.present[: self.n_features], np.ones(self.n_features)])
        return round(float(np.divide(*self.encoding.by_column(lacking)).sum()))

    @property
    def origin_of_distance(self) -> Array:
        return self.centre if self.centre.size else self.mean

    @property
    def kept_condition(self) -> float | None:
        """As `condition`, for the components."""
        variances = self.explained_variance[self.explained_variance > 0]
        return float(variances[0] / variances[-1]) if len(variances) else None

    @property
    def residual_variance(self) -> float:
        return max(self.total_variance - float(self.explained_variance.sum()), 0)

    @property
    def explained_variance_ratio(self) -> Array:
        total = max(self.total_variance, float(self.explained_variance.sum()))
        ratios = self.explained_variance / (total or 1)
        # Rounding must not carry the sum past 1.
        return ratios if ratios.sum() <= 1 else ratios * (1 - 8 * np.finfo(float).eps)

    @np.errstate(all="ignore")
    def transform(self, X: Any, before: Any = None) -> Array:
        """(rows, features) to (rows, components), or one row to one. Data frames and records go by name.

        With lags, the rows must be in order, and `before` has those that came before them.
        """
        rows, single, _ = self._prepared(X, before)
        components = self.reduce(rows, statistics=False).components
        return np.asarray(components[0]) if single else components

    def score(self, X: Any, before: Any = None) -> Scores:
        """Components, statistics and alarm of each row of `X` (rows, features), or of one row."""
        rows, single, unready = self._prepared(X, before)
        scores = self.score_rows(rows, unready)
        return Scores(*(column[0] for column in vars(scores).values())) if single else scores

    def contributions(self, X: Any, before: Any = None) -> Array:
        """(rows, columns): each column's share of each row's score."""
        self._require("has no scores to share out", self.method != "hashing")
        rows, single, _ = self._prepared(X, before)
        shares = contributions(self, self._judged(rows))
        return np.asarray(shares[0]) if single else shares

    @np.errstate(all="ignore")
    def score_rows(self, rows: Any, unready: int = 0) -> Scores:
        """For checked rows that have their lags beside them. The first `unready` lack some, and cannot alarm."""
        rows = self._judged(rows)
        components, spe, t2, distance = self.reduce(rows, statistics=True)
        limits = self.limits
        score = distance / limits.distance if self.weighs_residual else np.fmax(t2 / limits.t2, spe / limits.spe)
        if self.constants.size:
            score = np.fmax(score, np.square(moved_constants(self, rows)[1]).sum(axis=1))
        # A limit can be 0, if nothing varied.
        alarm = np.minimum(score, NO_LIMIT, out=score) > 1
        if unready:
            alarm[:unready] = False
        return Scores(components, spe, t2, alarm, score, top_features(self, rows, alarm))

    def filled(self, rows: Any) -> Array:
        """Checked rows as they are scored, with the likeliest values in their gaps."""
        return self.projector(rows.dtype).filler.filled(self._judged(rows))

    def statistics(self, scores: Scores) -> Array:
        """(rows, statistics): the ones that have limits in force."""
        columns = [scores.score * self.limits.distance] if self.weighs_residual else [scores.t2, scores.spe]
        return np.column_stack(columns)

    def inverse_transform(self, Z: Any) -> Array:
        """(rows, components) back to (rows, features), in the original units."""
        self._require("cannot be turned back into rows", self.method == "pca")
        single = np.ndim(Z) == 1
        reduced = dense(as_rows(np.asarray(Z)[None] if single else Z, self.n_components))
        basis = self.components * self.scale
        if self.whiten:
            basis *= np.sqrt(self.explained_variance)[:, None]
        if self.rotation.size:
            basis = self.rotation.T @ basis
        rows: Array = reduced @ basis[:, : self.n_features].astype(working_dtype(reduced.dtype))
        rows += self.mean[: self.n_features]
        return rows[0] if single else rows

    @cached_property
    def names(self) -> Array:
        """Of the columns, as alarms give them."""
        return np.array(self.columns, object)

    @cached_property
    def _takes_arrays_as_given(self) -> bool:
        return not self.encoding.sentinels

    @cached_property
    def _unknown(self) -> Array:
        return np.flatnonzero(self.present < FEWEST_VALUES)

    def _judged(self, rows: Any) -> Any:
        """A feature of which the model has seen too little cannot be out of the ordinary."""
        if not len(self._unknown):
            return rows
        rows = np.array(dense(rows), working_dtype(rows.dtype))
        rows[:, self._unknown] = self.mean[self._unknown]
        return rows

    @cached_property
    def _fits_float32(self) -> bool:
        weights = self.whitener.diagonal()
        sizes = np.append(self.scale, [np.sqrt(self.total_variance) or 1, *(1 / weights[weights != 0])])
        return bool(_FLOAT32_SAFE[0] < sizes.min() and sizes.max() < _FLOAT32_SAFE[1])

    @cached_property
    def whitening(self) -> Array:
        """(components,) factors that give each unit variance, or 0 if it has none."""
        deviations = np.sqrt(self.explained_variance)
        return np.asarray(np.divide(1, deviations, out=np.zeros_like(deviations), where=deviations > 0))

    def reduce(self, rows: Any, statistics: bool) -> Reduced:
        """For checked rows that have their lags beside them."""
        dtype = working_dtype(rows.dtype)
        components, spe, t2, distance = self.projector(dtype).project(rows, statistics)
        # One product tells whether float32 overflowed.
        if statistics and not math.isfinite(spe.dot(distance if len(distance) else t2)) and dtype == np.float32:
            components, spe, t2, distance = self.projector(np.dtype(np.float64)).project(rows, statistics)
        if self.whiten:
            components *= self.whitening
        if self.rotation.size:
            components = components @ self.rotation
        return Reduced(components.astype(dtype, copy=False), spe, t2, distance)

    def _require(self, lack: str, able: bool) -> None:
        if not able:
            raise SettingError(f"The output of method {self.method!r} {lack}. Use PCA.")

    def _prepared(self, X: Any, before: Any) -> tuple[Any, bool, int]:
        """Checked rows with their lags, whether `X` is a single row, and how many rows lack some lags."""
        if type(X) is np.ndarray and self._takes_arrays_as_given:
            rows = as_rows(X[None] if (single := X.ndim == 1) else X, self.n_features)
        else:
            rows = self.features.rows(_as_table(X) if (single := _is_one_row(X)) else X, self.n_features)
        if not self.lags:
            return rows, single, 0
        if before is not None:
            before = last_rows(self.features.rows(before, self.n_features), None, self.lags)
        unready = self.lags - (0 if before is None else len(before))
        if 0 < rows.shape[0] <= unready:
            raise InputError(
                f"The model has {self.lags} lags, so a row needs the {self.lags} before it. Give more rows in order, "
                "or the earlier ones as `before`."
            )
        return lagged(rows, before, self.lags), single, unready

    def projector(self, row_type: np.dtype[Any]) -> Projector:
        if row_type not in self._projectors:
            dtype = working_dtype(row_type) if self._fits_float32 else np.dtype(np.float64)
            self._projectors[row_type] = Projector(self, dtype)
        return self._projectors[row_type]


def _is_one_row(X: Any) -> bool:
    if is_sparse(X) or hasattr(X, "to_pydict"):
        return len(X.shape) == 1
    if isinstance(X, Mapping):
        return not any(map(np.ndim, X.values()))
    return not (isinstance(X, list) and X and isinstance(X[0], Mapping)) and np.ndim(X) == 1


def _as_table(row: Any) -> Any:
    if is_sparse(row):
        return row.reshape(1, -1)
    # A pandas Series carries its names in its index.
    return (
        row.to_frame().T if hasattr(row, "to_frame") else [row] if isinstance(row, Mapping) else np.asarray(row)[None]
    )
