"""Exact windowed PCA for wide data that never stops arriving."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hybridpca.cluster.routing import rescale_groups
    from hybridpca.core.model import Model
    from hybridpca.core.scoring import Scores
    from hybridpca.errors import HybridPCAError
    from hybridpca.estimator import HybridPCA
    from hybridpca.observe.metrics import Metrics
    from hybridpca.store.snapshots import load_model, save_model
    from hybridpca.stream.incidents import Incident, NewNormal
    from hybridpca.stream.nodes import Batch, ScoredBatch
    from hybridpca.windows.window import Window

# Names load on first use, so that a snapshot consumer never pays for Dask or scikit-learn.
_HOMES = {
    "Batch": "stream.nodes",
    "HybridPCA": "estimator",
    "HybridPCAError": "errors",
    "Incident": "stream.incidents",
    "NewNormal": "stream.incidents",
    "Metrics": "observe.metrics",
    "Model": "core.model",
    "ScoredBatch": "stream.nodes",
    "Scores": "core.scoring",
    "Window": "windows.window",
    "load_model": "store.snapshots",
    "rescale_groups": "cluster.routing",
    "save_model": "store.snapshots",
}

__all__ = [
    "Batch",
    "HybridPCA",
    "HybridPCAError",
    "Incident",
    "Metrics",
    "Model",
    "NewNormal",
    "ScoredBatch",
    "Scores",
    "Window",
    "load_model",
    "rescale_groups",
    "save_model",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hybridpca' has no attribute {name!r}")
    return getattr(import_module(f"hybridpca.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
