"""The options that define a model, validated once for every interface."""

from dataclasses import dataclass
from numbers import Integral, Real

from hybridpca.errors import SettingError, require_choice, require_count

SOLVERS = ("exact", "sketch")
PRECISIONS = ("auto", "float32")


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
        for name in ("standardize", "whiten"):
            if getattr(self, name) not in (True, False):
                raise SettingError(f"{name} is {getattr(self, name)!r}, but must be True or False.")
        for name in ("chunk_size", "max_components"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        if self.max_components is not None and self.variance_target is None:
            raise SettingError("max_components only limits a variance target, such as 0.95. Leave it out.")

    @property
    def variance_target(self) -> float | None:
        wanted = self.n_components
        return float(wanted) if wanted is not None and wanted < 1 else None

    @property
    def fixed_count(self) -> int | None:
        wanted = self.n_components
        return int(wanted) if wanted is not None and wanted >= 1 else None

    def most_components(self, width: int) -> int:
        """The widest output that a model of `width` features can have."""
        if self.fixed_count is not None and self.fixed_count > width:
            raise SettingError(
                f"{self.fixed_count} components were asked for, but the data has only {width} features. "
                f"Ask for at most {width}."
            )
        return self.fixed_count or min(width, self.max_components or width)
