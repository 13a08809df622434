"""The options that define a model, validated once for every interface."""

from dataclasses import dataclass
from numbers import Integral, Real

from hybridpca.core.devices import DEVICES
from hybridpca.core.sample import Sampling
from hybridpca.core.tiling import Tiling
from hybridpca.errors import SettingError, require_choice, require_count, require_extra

METHODS = ("pca", "hashing", "tsne")
SOLVERS = ("exact", "sketch")
PRECISIONS = ("auto", "float32")

LIMIT_RULES = ("calibrated", "textbook", "mean-error")
MOST_LAGS = 1000
# Up to this width, weighting every direction by its variance costs little.
WEIGHED_WIDTH = 256

_MAP_ROWS = 2000
# Rows to calibrate on. A stream needs fewer at a time, since it pools the scores of several windows.
_NARROW_ROWS, _WIDE_ROWS, _STREAM_SHARE, _MOST_SAMPLED_VALUES = 20_000, 2000, 0.1, 1 << 23
# A sampled row's neighbours are held out with it, since in a slow process they would give it away.
_RUN_ROWS = 50


@dataclass(frozen=True)
class PCASpec:
    # A count, a share of the variance, or None for all.
    n_components: int | float | None
    standardize: bool = False
    whiten: bool = False
    solver: str = "exact"
    precision: str = "auto"
    chunk_size: int | None = None
    max_components: int | None = None
    seed: int = 0
    # Under a variance target, move in steps and hold steady, as a stream of models should.
    steady: bool = False
    # For a sketch, the share to capture of the variance that the exact components would.
    accuracy: float = 0.99
    method: str = "pca"
    device: str = "cpu"
    limits: str = "calibrated"
    false_alarm_rate: float = 0.01
    lags: int = 0
    align: bool = False

    def __post_init__(self) -> None:
        wanted = self.n_components
        is_count = isinstance(wanted, Integral) and not isinstance(wanted, bool) and wanted >= 1
        if not (wanted is None or is_count or (isinstance(wanted, Real) and 0 < float(wanted) < 1)):
            raise SettingError(
                f"The number of components is {wanted!r}, but must be a whole number of at least 1, "
                "or a share of the variance between 0 and 1, such as 0.95."
            )
        require_choice("solver", self.solver, SOLVERS)
        if not isinstance(self.accuracy, Real) or not 0.5 <= self.accuracy < 1:
            raise SettingError(f"accuracy is {self.accuracy!r}, but must be from 0.5 to below 1, such as 0.99.")
        require_choice("precision", self.precision, PRECISIONS)
        require_count("random_state", self.seed, least=0)
        for name in ("standardize", "whiten", "align"):
            if getattr(self, name) not in (True, False):
                raise SettingError(f"{name} is {getattr(self, name)!r}, but must be True or False.")
        for name in ("chunk_size", "max_components"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        if self.max_components is not None and self.variance_target is None:
            raise SettingError("max_components only limits a variance target, such as 0.95. Leave it out.")
        require_choice("limits", self.limits, LIMIT_RULES)
        if not isinstance(self.false_alarm_rate, Real) or not 1e-9 <= self.false_alarm_rate <= 0.1:
            raise SettingError(
                f"false_alarm_rate is {self.false_alarm_rate!r}, but must be from 1e-9 to 0.1. For 1%, give 0.01."
            )
        require_count("lags", self.lags, least=0)
        if self.lags > MOST_LAGS:
            raise SettingError(
                f"lags is {self.lags}, but the limit is {MOST_LAGS:,}. Two or three serve most processes."
            )
        require_choice("device", self.device, DEVICES)
        if self.device == "cuda" and self.chunk_size is not None:
            raise SettingError("chunk_size was given, but a GPU holds the covariance whole. Leave it out.")
        require_choice("method", self.method, METHODS)
        if self.method == "tsne":
            require_extra("method='tsne'", "openTSNE", "tsne")
        if self.method == "hashing":
            if self.fixed_count is None:
                raise SettingError(
                    f"The number of components is {wanted!r}, but hashing needs a count. Give one, such as 128."
                )
            others = {"solver": self.solver != "exact", "device": self.device != "cpu"}
            self.refuse_learning(standardize=self.standardize, whiten=self.whiten, lags=self.lags, **others)

    @staticmethod
    def refuse_learning(**given: object) -> None:
        for name in filter(given.get, given):
            raise SettingError(f"{name} was given, but hashing learns nothing from the rows. Leave it out, or use PCA.")

    def sampling(self, width: int) -> Sampling:
        """Which rows a model needs to see whole, beside the moments."""
        if self.method == "tsne":
            return Sampling(_MAP_ROWS, 1)
        size = _NARROW_ROWS if width <= WEIGHED_WIDTH else _WIDE_ROWS
        size = max(int(size * _STREAM_SHARE), _WIDE_ROWS // 2) if self.steady else size
        size = min(size, max(_MOST_SAMPLED_VALUES // width, 2 * _RUN_ROWS))
        return Sampling(size if self.limits == "calibrated" else 0, _RUN_ROWS)

    def may_weigh(self, width: int) -> bool:
        """Whether alarms go by the distance, once there are enough rows."""
        return self.limits == "calibrated" and width <= WEIGHED_WIDTH

    def pane_bytes(self, features: int) -> int:
        """About, with its sample."""
        width = self.lagged_width(features)
        return 4 * width**2 + 8 * width * self.sampling(width).size

    def lagged_width(self, features: int) -> int:
        return features * (self.lags + 1)

    @property
    def variance_target(self) -> float | None:
        wanted = self.n_components
        return float(wanted) if wanted is not None and wanted < 1 else None

    @property
    def fixed_count(self) -> int | None:
        wanted = self.n_components
        return int(wanted) if wanted is not None and wanted >= 1 else None

    def tiling(self, width: int) -> Tiling:
        return Tiling(width, self.chunk_size if self.device == "cpu" else width, self.device)

    def most_components(self, width: int) -> int:
        """The widest output that a model of `width` features can have."""
        if self.fixed_count is not None and self.fixed_count > width:
            raise SettingError(
                f"{self.fixed_count} components were asked for, but the data has only {width} features. "
                f"Ask for at most {width}."
            )
        return self.fixed_count or min(width, self.max_components or width)
