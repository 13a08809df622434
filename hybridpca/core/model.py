"""A fitted model: what snapshots store and consumers apply."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from hybridpca.core.rows import Array, Names, as_rows, by_name, dense, working_dtype
from hybridpca.core.scoring import Projector, Scores
from hybridpca.errors import SettingError

# A time for windows by time, a row number for windows by count.
Bound: TypeAlias = np.datetime64 | int | None

# The squares of values in this range, and of a million times more or less, fit float32.
_FLOAT32_SAFE = (1e-12, 1e12)


class Limits(NamedTuple):
    """A row alarms if either statistic is above its limit."""

    t2: float
    spe: float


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
        accuracy: for a sketch, the estimated share that it captures of what the exact components would.
        version: its number in a store or a stream; 0 if it has none.
        window_start, window_end: the half-open window that it was fitted on; None for a batch fit.
        refreshed_at: for a refresh between window ends, the time or row number up to which it has seen rows.
    """

    method: ClassVar[str] = "pca"
    array_names: ClassVar[tuple[str, ...]] = ("mean", "scale", "components", "explained_variance")

    mean: Array
    scale: Array
    components: Array
    explained_variance: Array
    total_variance: float
    n_samples: int
    limits: Limits
    convergence: Convergence
    accuracy: float = 1.0
    whiten: bool = False
    feature_names: Names | None = None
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
        return {**self.__dict__, "_projectors": {}}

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
        return len(self.mean)

    @property
    def n_components(self) -> int:
        return len(self.components)

    @property
    def n_outputs(self) -> int:
        """The width of what `transform` returns."""
        return self.n_components

    @property
    def explained_variance_ratio(self) -> Array:
        total = max(self.total_variance, float(self.explained_variance.sum()))
        ratios = self.explained_variance / (total or 1)
        # Rounding must not carry the sum past 1.
        return ratios if ratios.sum() <= 1 else ratios * (1 - 8 * np.finfo(float).eps)

    def transform(self, X: Any) -> Array:
        """(rows, features) to (rows, components), or one row to one. Data frames are matched by name."""
        return self._apply(X, statistics=False)[0]

    def score(self, X: Any) -> Scores:
        """Components, SPE, T2 and alarm of each row of `X` (rows, features), or of one row."""
        components, spe, t2 = self._apply(X, statistics=True)
        return Scores(components, spe, t2, (spe > self.limits.spe) | (t2 > self.limits.t2))

    def inverse_transform(self, Z: Any) -> Array:
        """(rows, components) back to (rows, features), in the original units."""
        if self.method != "pca":
            raise SettingError(f"The output of method {self.method!r} cannot be turned back into rows. Use PCA.")
        single = np.ndim(Z) == 1
        reduced = dense(as_rows(np.asarray(Z)[None] if single else Z, self.n_components))
        basis = self.components * self.scale
        if self.whiten:
            basis *= np.sqrt(self.explained_variance)[:, None]
        rows: Array = reduced @ basis.astype(working_dtype(reduced.dtype))
        rows += self.mean
        return rows[0] if single else rows

    @cached_property
    def _fits_float32(self) -> bool:
        sizes = np.append(self.scale, np.sqrt(self.total_variance) or 1)
        return bool(_FLOAT32_SAFE[0] < sizes.min() and sizes.max() < _FLOAT32_SAFE[1])

    @cached_property
    def _whitening(self) -> Array:
        deviations = np.sqrt(self.explained_variance)
        return np.asarray(np.divide(1, deviations, out=np.zeros_like(deviations), where=deviations > 0))

    def _apply(self, X: Any, statistics: bool) -> tuple[Array, Array, Array]:
        single = np.ndim(X) == 1
        rows = as_rows(self._one_row(X) if single else by_name(X, self.feature_names), self.n_features)
        components, spe, t2 = self._reduce(rows, statistics)
        return (components[0], spe.sum(), t2.sum()) if single else (components, spe, t2)

    def _reduce(self, rows: Any, statistics: bool) -> tuple[Array, Array, Array]:
        dtype = working_dtype(rows.dtype)
        with np.errstate(all="ignore"):
            projector = self._projector(dtype if self._fits_float32 else np.dtype(np.float64))
            components, spe, t2 = projector.project(rows, statistics)
            if dtype == np.float32 and not math.isfinite(spe.sum() + t2.sum()):
                components, spe, t2 = self._projector(np.dtype(np.float64)).project(rows, statistics)
            if self.whiten:
                components *= self._whitening
            return components.astype(dtype, copy=False), spe, t2

    def _one_row(self, row: Any) -> Any:
        # A pandas Series carries its feature names in its index.
        return by_name(row.to_frame().T, self.feature_names) if hasattr(row, "to_frame") else np.asarray(row)[None]

    def _projector(self, dtype: np.dtype[Any]) -> Projector:
        if dtype not in self._projectors:
            self._projectors[dtype] = Projector(self.mean, self.scale, self.components, self.explained_variance, dtype)
        return self._projectors[dtype]
