"""What a windowed job learns, validated once for the streamz nodes and the command line."""

from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Literal, NamedTuple

from hybridpca.core.features import Features
from hybridpca.core.hashing import hashing_model
from hybridpca.core.meter import Meter
from hybridpca.core.model import Model
from hybridpca.core.spec import PCASpec
from hybridpca.errors import SettingError, require_count
from hybridpca.store.snapshots import Store
from hybridpca.stream.incidents import require_smoothing
from hybridpca.windows.window import TICKS_PER_SECOND, Span, Window

HASHING_HAS_NO_KEYS = "Hashing learns nothing, so it has no model for each key. Use the method pca, or one model."

_WINDOWS_TO_ACCEPT = 3


class Watch(NamedTuple):
    """How a job monitors."""

    accept_after: int  # in ticks
    smooth: int

    def by_key(self, spec: PCASpec) -> bool:
        """Keys may be only for routing, and very many. Lags or smoothing say that each is a sequence."""
        return spec.lags > 0 or self.smooth > 1


class WatchOptions(NamedTuple):
    accept_after: Span | None = None
    smooth: int = 1


class Keyed(NamedTuple):
    """A model for each key. Each starts from its own in `inits`, or else from the plan's `init`."""

    inits: Store | None = None


@dataclass(frozen=True)
class Plan:
    spec: PCASpec
    window: Window
    decay: float = 0.0
    refresh_every: int | None = None
    init: Model | None = None
    watch: Watch | None = None
    keyed: Keyed | None = None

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
        most = max(
            self.spec.most_components(self.spec.lagged_width(features)), self.init.n_components if self.init else 0
        )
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

    def model(self, width: int, features: Features) -> Model:
        return self.init or hashing_model(self.spec, width, features)


def make_plan(
    spec: PCASpec, window: Any, decay: float, refresh_every: int | None, init: Model | None, watch: WatchOptions | None
) -> Plan | HashingPlan:
    if spec.method == "hashing":
        spec.refuse_learning(decay=decay, refresh_every=refresh_every, monitor=watch is not None)
        return HashingPlan(spec, init)
    plan = Plan(spec, window, decay, refresh_every, init)
    if watch is None:
        return plan
    require_smoothing(watch.smooth)
    span = watch.accept_after
    accept_after = _WINDOWS_TO_ACCEPT * window.size if span is None else window.ticks("accept_after", span)
    return replace(plan, watch=Watch(accept_after, watch.smooth))


def for_each_key(plan: Plan | HashingPlan, inits: Store | None = None) -> Plan:
    if isinstance(plan, HashingPlan):
        raise SettingError(HASHING_HAS_NO_KEYS)
    return replace(plan, keyed=Keyed(inits))


def meter_store(store: Store, meter: Meter, plan: Plan | HashingPlan | None) -> Store:
    store.folder.meter = meter
    if isinstance(plan, Plan):
        meter.expect("snapshot", None if plan.window.by_count else plan.window.slide / TICKS_PER_SECOND)
    return store


def use_of_times(plan: Plan | HashingPlan | None) -> Literal["used", "needed"]:
    return "needed" if isinstance(plan, Plan) and not plan.window.by_count else "used"


def _check_init(init: object, spec: PCASpec) -> None:
    if init is None:
        return
    if not isinstance(init, Model):
        raise SettingError(f"init is a {type(init).__name__}, but must be a Model, such as `pca.model_`.")
    if init.method != spec.method:
        raise SettingError(f"init is of method {init.method!r}, but the job's is {spec.method!r}. Use one for both.")
    if init.lags != spec.lags:
        raise SettingError(f"init has {init.lags} lags, but the job has {spec.lags}. Give both the same.")
