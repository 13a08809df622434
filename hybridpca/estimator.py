"""HybridPCA, the scikit-learn face of the engine."""

from collections.abc import Callable
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from hybridpca.cluster.batch_fit import BatchFit
from hybridpca.core.accuracy import first_budget, next_budget
from hybridpca.core.features import Features
from hybridpca.core.model import Model
from hybridpca.core.rows import Array, by_name, unmasked
from hybridpca.core.spec import PCASpec
from hybridpca.errors import InputError, SettingError


class HybridPCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """PCA of NumPy arrays, data frames, sparse matrices, Dask arrays and Dask data frames.

    NaN and infinities are missing values. A data frame's text columns are categories, which become several features.

    Args:
        n_components: a count, a share of the variance such as 0.95, or None for all.
        method: "pca"; "hashing", a random projection to `n_components` columns that reads no rows to fit; or
            "tsne", which places the PCA output on a two-dimensional map.
        standardize: divide each feature by its standard deviation.
        whiten: give each output column unit variance.
        solver: "exact", or "sketch" for many rows of wide data.
        accuracy: the share that a sketch must capture of the variance that the exact components would.
        random_state: seeds a sketch, hashing or t-SNE. An exact PCA does not depend on it.
        precision: "float32" multiplies float64 input in float32: twice as fast, and right to about 1e-6.
        device: "cuda" makes and keeps the covariance on a GPU, through CuPy.
        chunk_size: the most features along one side of a chunk of the covariance matrix.
        limits: how `model_` gets its alarm limits: "calibrated" on held-out rows, "textbook" or "mean-error".
        false_alarm_rate: the share of normal rows that may alarm.
        batch_size, copy: taken so that it can stand in for `IncrementalPCA`. They have no effect.

    Attributes:
        model_: the fitted `Model`. It is calibrated, and after `partial_fit` also solved, when first used.
        components_: (components, features), float64 like all fitted statistics.
        explained_variance_, explained_variance_ratio_, singular_values_: (components,)
        mean_, scale_, var_: (features,)
        noise_variance_: the mean variance of the directions that are dropped.

    >>> X = np.array([[1.0, 1.0], [2.0, 2.0], [3.0, 3.0]])
    >>> HybridPCA(1).fit(X).explained_variance_
    array([2.])
    """

    def __init__(
        self,
        n_components: int | float | None = None,
        *,
        method: str = "pca",
        standardize: bool = False,
        whiten: bool = False,
        solver: str = "exact",
        accuracy: float = 0.99,
        random_state: int | np.random.RandomState | None = None,
        precision: str = "auto",
        chunk_size: int | None = None,
        device: str = "cpu",
        limits: str = "calibrated",
        false_alarm_rate: float = 0.01,
        batch_size: int | None = None,
        copy: bool = True,
    ) -> None:
        self.n_components = n_components
        self.method = method
        self.standardize = standardize
        self.whiten = whiten
        self.solver = solver
        self.accuracy = accuracy
        self.random_state = random_state
        self.precision = precision
        self.chunk_size = chunk_size
        self.device = device
        self.limits = limits
        self.false_alarm_rate = false_alarm_rate
        self.batch_size = batch_size
        self.copy = copy

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit to `X` (rows, features), forgetting any earlier rows. If `X` is refused, nothing changes.

        A row counts as many times as its `sample_weight` says.
        """
        before = dict(self.__dict__)
        try:
            fit = self._start(X, sample_weight, whole=True)
            fit.require_weight()
            if fit.learns and fit.weight < max(2, fit.spec.fixed_count or 0):
                raise SettingError(
                    f"n_components={self.n_components!r} needs at least {max(2, fit.spec.fixed_count or 0)} "
                    f"rows, but X has {fit.weight:g}. Ask for fewer components, or give more rows."
                )
            while fit.budget and fit.model().accuracy < self.accuracy:
                fit = self._start(
                    X, sample_weight, whole=True, budget=next_budget(fit.spec, fit.budget, fit.model().accuracy)
                )
            fit.model()
        except BaseException:
            self.__dict__ = before
            raise
        self._fit = fit
        return self

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Add any number of rows. The result equals one `fit` on all the rows so far."""
        if not hasattr(self, "_fit"):
            self._fit = self._start(X, sample_weight, whole=False)
        else:
            for name in ("method", "device", "limits"):
                if (now := getattr(self, name)) != (before := getattr(self._fit.spec, name)):
                    raise SettingError(f"{name} is {now!r}, but was {before!r} for the rows so far. Call fit.")
            self._fit.spec = self._spec(self._fit.spec.seed)
            _add(self._fit, self._checked(X, self._fit.features), sample_weight)
        return self

    def transform(self, X: Any) -> Any:
        """(rows, features) to (rows, components). Lazy for Dask input."""
        model = self._solved
        return _map(model.transform, self._checked(X, model.features), model.n_outputs)

    def inverse_transform(self, X: Any) -> Any:
        """(rows, components) back to (rows, features). Lazy for Dask input."""
        model = self._solved
        return _map(model.inverse_transform, _dask_input().whole_rows(X) if _is_dask(X) else X, model.n_features)

    def get_covariance(self) -> Array:
        """(features, features) in scaled units: the components' variances, and `noise_variance_` in all others."""
        basis, noise = self.components_, self.noise_variance_
        excess = np.maximum(self.explained_variance_ - noise, 0)
        return np.asarray(basis.T * excess @ basis + noise * np.eye(basis.shape[1]))

    def get_precision(self) -> Array:
        return np.linalg.pinv(self.get_covariance(), hermitian=True)

    @property
    def model_(self) -> Model:
        check_is_fitted(self)
        return self._fit.calibrated_model()

    @property
    def _solved(self) -> Model:
        check_is_fitted(self)
        return self._fit.model()

    @property
    def components_(self) -> Array:
        return self._solved.components

    @property
    def explained_variance_(self) -> Array:
        return self._solved.explained_variance

    @property
    def explained_variance_ratio_(self) -> Array:
        return self._solved.explained_variance_ratio

    @property
    def singular_values_(self) -> Array:
        return np.asarray(np.sqrt(self.explained_variance_ * (self.n_samples_seen_ - 1)))

    @property
    def mean_(self) -> Array:
        return self._solved.mean

    @property
    def scale_(self) -> Array:
        return self._solved.scale

    @property
    def var_(self) -> Array:
        """Divided by the number of rows, as `IncrementalPCA` has it."""
        check_is_fitted(self)
        return self._fit.variances() * (1 - 1 / self.n_samples_seen_) if self._fit.learns else np.empty(0)

    @property
    def noise_variance_(self) -> float:
        model = self._solved
        dropped = min(model.n_features, model.n_samples) - model.n_components
        return model.residual_variance / dropped if dropped > 0 else 0.0

    @property
    def n_components_(self) -> int:
        return self._solved.n_components

    @property
    def n_samples_seen_(self) -> float:
        return self._fit.weight

    @property
    def _n_features_out(self) -> int:
        return self._solved.n_outputs

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_fit") and (self._fit.count > 0 or not self._fit.learns)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _spec(self, seed: int) -> PCASpec:
        return PCASpec(
            self.n_components,
            self.standardize,
            self.whiten,
            self.solver,
            self.precision,
            self.chunk_size,
            seed=seed,
            accuracy=self.accuracy,
            method=self.method,
            device=self.device,
            limits=self.limits,
            false_alarm_rate=self.false_alarm_rate,
        )

    def _start(self, X: Any, weights: Any, whole: bool, budget: int | None = None) -> BatchFit:
        """`whole` if no more rows will follow."""
        state = self.random_state
        seed = state or 0 if state is None or isinstance(state, Integral) else check_random_state(state).randint(2**31)
        spec = self._spec(int(seed))
        table = X._meta if _is_dask(X) else X
        features = Features.of_table(table, whole) if hasattr(table, "iloc") else Features()
        rows = self._checked(X, features, reset=True, least_rows=2 * whole)
        features = features if features.encoding.categories else Features(self._names)
        fit = BatchFit(spec, rows.shape[1], features, budget or first_budget(spec))
        _add(fit, rows, weights)
        return fit

    @property
    def _names(self) -> tuple[str, ...] | None:
        return tuple(self.feature_names_in_) if hasattr(self, "feature_names_in_") else None

    def _checked(self, X: Any, features: Features, reset: bool = False, least_rows: int = 0) -> Any:
        """`X` as rows, with scikit-learn's record of its width and names made or checked."""
        X = X if reset else by_name(X, self._names)
        if features.encoding.categories:
            validate_data(self, getattr(X, "_meta", X), reset=reset, skip_check_array=True)
            return (
                _dask_input().encoded_rows(X, features) if _is_dask(X) else features.rows(X, len(features.names or ()))
            )
        if _is_dask(X):
            rows = _dask_input().whole_rows(X)
            validate_data(self, X._meta if hasattr(X, "columns") else rows, reset=reset, skip_check_array=True)
            return rows
        X = unmasked(X) if np.ma.is_masked(X) else X
        # The engine finds NaN in its own pass, and converts types a block at a time.
        checks = {"accept_sparse": "csr", "ensure_all_finite": False, "ensure_min_samples": least_rows}
        return validate_data(self, X, reset=reset, **checks)


def _is_dask(X: Any) -> bool:
    return hasattr(X, "__dask_graph__") and X.__dask_graph__() is not None


def _dask_input() -> Any:
    # Loading it takes Dask.
    from hybridpca.cluster import dask_input

    return dask_input


def _add(fit: BatchFit, rows: Any, weights: Any) -> None:
    if fit.learns:
        checked = None if weights is None else _weights(weights, rows.shape[0])
        (fit.add_collection if _is_dask(rows) else fit.add_rows)(rows, checked)


def _weights(given: Any, rows: float) -> Array:
    if np.isnan(rows):
        raise InputError("sample_weight needs the length of each Dask chunk. Use to_dask_array(lengths=True).")
    weights = np.asarray(given, np.float64)
    if weights.shape not in ((), (rows,)):
        raise InputError(f"sample_weight has shape {weights.shape}, but X has {rows} rows. Give one weight a row.")
    if len(bad := weights[~(np.isfinite(weights) & (weights >= 0))]):
        raise InputError(f"sample_weight has {bad[0]}, but weights must be finite and not negative. Correct it.")
    return np.broadcast_to(weights, int(rows))


def _map(function: Callable[[Any], Array], rows: Any, width: int) -> Any:
    return _dask_input().map_rows(rows, function, width) if _is_dask(rows) else function(rows)
