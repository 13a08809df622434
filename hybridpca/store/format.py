"""The bytes of one snapshot: an npz file with the model's arrays and JSON metadata. See docs/snapshots.md."""

import hashlib
import io
import json
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from hybridpca.core.encoding import Encoding
from hybridpca.core.hashing import HashingModel
from hybridpca.core.model import ABSENT, Bound, Convergence, Limits, Model
from hybridpca.core.rows import Array
from hybridpca.core.tsne_map import MapModel
from hybridpca.errors import SnapshotError

FORMAT_VERSION = 3
_KINDS = {kind.method: kind for kind in (Model, HashingModel, MapModel)}
_PLAIN = ("version", "n_samples", "total_variance", "whiten", "accuracy")
# Older formats lack some of these.
_DEFAULTED = ("limit_rule", "false_alarm_rate", "spe_noise", "lags", "drift", "empty_rows", "key", "condition", "rank")
_BOUNDS = ("window_start", "window_end", "refreshed_at")
# What zipfile, NumPy and json raise on altered bytes.
DAMAGE = (zipfile.BadZipFile, zlib.error, ValueError, KeyError, TypeError, EOFError, OSError, RuntimeError)


@dataclass(frozen=True)
class Snapshot:
    model: Model
    created: np.datetime64
    # Versions from this one up to the snapshot's own never go back in `valid_from`, so they can be bisected.
    ordered_since: int
    # For a rollback, the version that it brings back.
    copy_of: int | None = None

    @cached_property
    def data(self) -> bytes:
        return _encode(self)

    @property
    def valid_from(self) -> np.datetime64:
        """When the model took over: in event time if it has one and is no rollback, or else when it was stored."""
        reached = self.model.window_end if self.model.refreshed_at is None else self.model.refreshed_at
        return reached if isinstance(reached, np.datetime64) and self.copy_of is None else self.created


def describe(snapshot: Snapshot) -> dict[str, Any]:
    """Everything but the arrays, as JSON values."""
    model = snapshot.model
    return {
        "format_version": FORMAT_VERSION,
        "method": model.method,
        **{name: getattr(model, name) for name in (*_PLAIN, *_DEFAULTED)},
        **{name: _bound_to_json(getattr(model, name)) for name in _BOUNDS},
        "feature_names": model.feature_names,
        "encoding": model.encoding.saved(),
        "limits": model.limits._asdict(),
        "convergence": model.convergence._asdict(),
        "created": _bound_to_json(snapshot.created),
        "ordered_since": snapshot.ordered_since,
        "copy_of": snapshot.copy_of,
    }


def _encode(snapshot: Snapshot) -> bytes:
    arrays = {name: getattr(snapshot.model, name) for name in snapshot.model.array_names}
    arrays = {name: array for name, array in arrays.items() if array.shape != ABSENT.shape}
    metadata = describe(snapshot)
    metadata["sha256"] = _checksum(arrays, metadata)
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, metadata=np.array(json.dumps(metadata)), **arrays)
    return buffer.getvalue()


def decode(data: bytes, label: str) -> Snapshot:
    try:
        with np.lib.npyio.NpzFile(io.BytesIO(data), allow_pickle=False) as archive:
            metadata = json.loads(str(archive["metadata"]))
            if metadata["format_version"] > FORMAT_VERSION:
                raise SnapshotError(
                    f"{label} has format version {metadata['format_version']}, but this release reads up to "
                    f"{FORMAT_VERSION}. Upgrade hybridpca."
                )
            # Format 1 holds only PCA models, and lacks what the model has defaults for.
            kind = _KINDS[metadata.get("method", "pca")]
            arrays = {name: archive[name] for name in kind.array_names if name in archive}
        if metadata.pop("sha256") != _checksum(arrays, metadata):
            raise ValueError("its checksum does not match")
        snapshot = _restore(kind, arrays, metadata)
        # So that it is passed on as it came.
        vars(snapshot)["data"] = data
        return snapshot
    except DAMAGE as error:
        raise SnapshotError(
            f"{label} is damaged ({error}). Restore it from a copy, or load another version."
        ) from error


def _restore(kind: type[Model], arrays: Mapping[str, Any], metadata: Mapping[str, Any]) -> Snapshot:
    names = metadata["feature_names"]
    bounds: dict[str, Any] = {name: _bound_from_json(metadata[name]) for name in _BOUNDS}
    model = kind(
        **arrays,
        **bounds,
        **{name: metadata[name] for name in (*_PLAIN, *_DEFAULTED) if name in metadata},
        feature_names=None if names is None else tuple(names),
        encoding=Encoding.restored(metadata.get("encoding")),
        limits=Limits(**metadata["limits"]),
        convergence=Convergence(**metadata["convergence"]),
    )
    created = np.datetime64(metadata["created"].removesuffix("Z"))
    return Snapshot(model, created, metadata["ordered_since"], metadata.get("copy_of"))


def _checksum(arrays: Mapping[str, Array], metadata: Mapping[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(metadata, sort_keys=True).encode())
    for array in arrays.values():
        digest.update(np.ascontiguousarray(array, "<f8").ravel().data)
    return digest.hexdigest()


def _bound_to_json(bound: Bound) -> str | int | None:
    return f"{bound.astype('datetime64[us]')}Z" if isinstance(bound, np.datetime64) else bound


def _bound_from_json(value: str | int | None) -> Bound:
    return np.datetime64(value.removesuffix("Z"), "us") if isinstance(value, str) else value
