"""What a windowed job learns, validated once for the streamz nodes and the command line."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

from hybridpca.core.hashing import hashing_model
from hybridpca.core.model import Model
from hybridpca.core.rows import Names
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
        _check_init(self.init, self.spec)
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
        most = max(self.spec.most_components(features), self.init.n_components if self.init else 0)
        return 2 if self.spec.method == "tsne" else most


@dataclass(frozen=True)
class HashingPlan:
    """A job that learns nothing, and so has no windows."""

    spec: PCASpec
    init: Model | None = None

    def __post_init__(self) -> None:
        _check_init(self.init, self.spec)
        if self.init is not None and self.init.n_outputs != self.spec.fixed_count:
            raise SettingError(
                f"init hashes to {self.init.n_outputs} columns, but {self.spec.fixed_count} were asked for. "
                "Ask for as many, or leave init out."
            )

    def output_width(self, features: int) -> int:
        return self.spec.most_components(features)

    def model(self, width: int, names: Names | None) -> Model:
        return self.init or hashing_model(self.spec, width, names)


def make_plan(
    spec: PCASpec, window: Any, decay: float, refresh_every: int | None, init: Model | None
) -> Plan | HashingPlan:
    if spec.method != "hashing":
        return Plan(spec, window, decay, refresh_every, init)
    spec.refuse_learning(decay=decay, refresh_every=refresh_every)
    return HashingPlan(spec, init)


def _check_init(init: object, spec: PCASpec) -> None:
    if init is None:
        return
    if not isinstance(init, Model):
        raise SettingError(f"init is a {type(init).__name__}, but must be a Model, such as `pca.model_`.")
    if init.method != spec.method:
        raise SettingError(f"init is of method {init.method!r}, but the job's is {spec.method!r}. Use one for both.")
