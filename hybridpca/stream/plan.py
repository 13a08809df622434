"""What a windowed job learns, validated once for the streamz nodes and the command line."""

from dataclasses import dataclass
from numbers import Real

from hybridpca.core.model import Model
from hybridpca.core.spec import PCASpec
from hybridpca.errors import SettingError, require_count
from hybridpca.windows.window import Window


@dataclass(frozen=True)
class Plan:
    spec: PCASpec
    window: Window
    decay: float = 0.0
    refresh_every: int | None = None
    init: Model | None = None

    def __post_init__(self) -> None:
        if self.spec.n_components is None:
            raise SettingError("A stream needs a number of components, such as 50, or a share, such as 0.95.")
        if not isinstance(self.window, Window):
            raise SettingError(f"The window is {self.window!r}, but must be a Window, such as Window('5min').")
        if not isinstance(self.decay, Real) or not 0 <= self.decay < 1:
            raise SettingError(f"decay is {self.decay!r}, but must be at least 0 and below 1, such as 0.7.")
        if self.refresh_every is not None:
            require_count("refresh_every", self.refresh_every)
        if self.init is not None and not isinstance(self.init, Model):
            raise SettingError(f"init is a {type(self.init).__name__}, but must be a Model, such as `pca.model_`.")
        if self.window.by_count and self.window.size < self.fewest_rows:
            raise SettingError(
                f"A window of {self.window.size} rows would never give a model, which takes at least "
                f"{self.fewest_rows}. Choose a longer window or fewer components."
            )

    @property
    def fewest_rows(self) -> int:
        """A window with no more rows than components gives no model."""
        return (self.spec.fixed_count or 1) + 1

    def output_width(self, features: int) -> int:
        return max(self.spec.most_components(features), self.init.n_components if self.init else 0)
