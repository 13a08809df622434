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
    from hybridpca.serving.live_model import LiveModel
    from hybridpca.serving.onnx_export import to_onnx
    from hybridpca.store.rollback import release_pin, roll_back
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
    "LiveModel": "serving.live_model",
    "NewNormal": "stream.incidents",
    "Metrics": "observe.metrics",
    "Model": "core.model",
    "ScoredBatch": "stream.nodes",
    "Scores": "core.scoring",
    "Window": "windows.window",
    "load_model": "store.snapshots",
    "release_pin": "store.rollback",
    "rescale_groups": "cluster.routing",
    "roll_back": "store.rollback",
    "save_model": "store.snapshots",
    "to_onnx": "serving.onnx_export",
}

__all__ = [
    "Batch",
    "HybridPCA",
    "HybridPCAError",
    "Incident",
    "LiveModel",
    "Metrics",
    "Model",
    "NewNormal",
    "ScoredBatch",
    "Scores",
    "Window",
    "load_model",
    "release_pin",
    "rescale_groups",
    "roll_back",
    "save_model",
    "to_onnx",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hybridpca' has no attribute {name!r}")
    return getattr(import_module(f"hybridpca.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
