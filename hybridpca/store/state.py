"""The bytes of one file of a checkpoint: a zip of JSON and compressed arrays. See docs/recovery.md."""

import base64
import io
import json
import zipfile
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from hybridpca.core.calibration import Scored
from hybridpca.core.devices import to_host
from hybridpca.core.factor import Factor, Piece
from hybridpca.core.gaps import Gaps
from hybridpca.core.model import Model
from hybridpca.core.moments import Moments
from hybridpca.core.rows import Array
from hybridpca.core.sample import Run
from hybridpca.core.triangle import Layout
from hybridpca.errors import CheckpointError, DamagedError
from hybridpca.store import format as snapshots

# Dictionaries by name, lists, JSON values, arrays, models, parts, and the records below. Futures are waited for.
type State = dict[str, Any]

FORMAT_VERSION = 2
CODECS = ("zstd", "lz4", "snappy", "none")
DEFAULT_CODEC = "zstd"

_RECORDS: dict[str, Any] = {kind.__name__: kind for kind in (Moments, Gaps, Layout, Factor, Piece, Run, Scored)}
_LEAST_MEMBER_BYTES = 1024
_UNDATED = np.datetime64(0, "us")


class Part:
    """A value in a file of its own, which is written once however many checkpoints hold it."""

    def __init__(self, load: Callable[[], Any], name: str | None = None) -> None:
        self.load = load
        self.name = name


def part_of(value: object) -> Part:
    return Part(lambda: value)


def fields_of(owner: object, *names: str) -> State:
    """Attributes, which must be replaced rather than changed from now on."""
    return {name.lstrip("_"): getattr(owner, name) for name in names}


def set_fields(owner: object, state: State, *names: str) -> None:
    for name in names:
        setattr(owner, name, state[name.lstrip("_")])


def no_part(_: object) -> Any:
    raise ValueError("this file can refer to no other")


def pack(value: object, codec: str, name_of: Callable[[Part], str] | None) -> bytes:
    """Without `name_of`, parts are stored within."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        tree = _Packer(archive, codec, name_of).tree(value)
        head = {"format_version": FORMAT_VERSION, "codec": codec, "value": tree}
        archive.writestr("state.json", json.dumps(head), zipfile.ZIP_DEFLATED, 1)
    return buffer.getvalue()


def unpack(data: bytes | None, label: str, part_named: Callable[[str], Part]) -> Any:
    if data is None:
        raise DamagedError(f"{label} is missing")
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            head = json.loads(archive.read("state.json"))
            if head["format_version"] > FORMAT_VERSION:
                raise CheckpointError(
                    f"{label} has format version {head['format_version']}, but this release reads up to "
                    f"{FORMAT_VERSION}. Upgrade hybridpca."
                )
            return _Unpacker(archive, head["codec"], part_named).value(head["value"])
    except snapshots.DAMAGE as error:
        raise DamagedError(f"{label} is damaged ({error})") from error


class _Packer:
    def __init__(self, archive: zipfile.ZipFile, codec: str, name_of: Callable[[Part], str] | None) -> None:
        self._archive = archive
        self._codec = codec
        self._name_of = name_of
        self._models: dict[Model, Any] = {}

    def tree(self, value: Any) -> Any:
        """JSON, in which an object of one key says what kind of value it holds."""
        match value:
            case np.datetime64():
                return {"time": str(value)}
            case np.generic():
                return value.item()
            case None | bool() | int() | float() | str():
                return value
            case Future():
                return self.tree(value.result())
            case Part():
                return {"part": self._name_of(value)} if self._name_of else {"inner": self.tree(value.load())}
            case Model():
                if value not in self._models:
                    self._models[value] = {"model": self.tree(snapshots.Snapshot(value, _UNDATED, 0).data)}
                return self._models[value]
            case bytes() | pa.Buffer():
                return {"bytes": self._array(np.frombuffer(value, np.uint8))}
            case dict():
                return {"dict": {name: self.tree(item) for name, item in value.items()}}
            case _ if (kind := type(value).__name__) in _RECORDS:
                names = [field.name for field in fields(value)] if is_dataclass(value) else value._fields
                return {kind: {name: self.tree(getattr(value, name)) for name in names}}
            case list() | tuple():
                return [self.tree(item) for item in value]
        return {"array": self._array(to_host(value))}

    def _array(self, array: Array) -> State:
        head = {"dtype": array.dtype.str, "shape": array.shape}
        values = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        if array.nbytes < _LEAST_MEMBER_BYTES:
            return head | {"base64": base64.b64encode(values.data).decode()}
        data: Any = values.data
        if self._codec != "none":
            # The first bytes of all values, then the second bytes, and so on: only so do floats compress.
            data = pa.compress(values.reshape(-1, array.itemsize).T.ravel(), self._codec)
        member = str(len(self._archive.filelist))
        self._archive.writestr(member, data)
        return head | {"member": member}


class _Unpacker:
    def __init__(self, archive: zipfile.ZipFile, codec: str, part_named: Callable[[str], Part]) -> None:
        self._archive = archive
        self._codec = codec
        self._part_named = part_named

    def value(self, tree: Any) -> Any:
        if not isinstance(tree, dict):
            return tuple(map(self.value, tree)) if isinstance(tree, list) else tree
        ((kind, content),) = tree.items()
        match kind:
            case "time":
                return np.datetime64(content)
            case "part":
                return self._part_named(content)
            case "inner":
                return part_of(self.value(content))
            case "model":
                return snapshots.decode(self.value(content), "A checkpoint's model").model
            case "bytes":
                return self._array(content).tobytes()
            case "array":
                return self._array(content)
        return (dict if kind == "dict" else _RECORDS[kind])(**{name: self.value(v) for name, v in content.items()})

    def _array(self, head: State) -> Array:
        array = np.empty(head["shape"], head["dtype"])
        if array.dtype.hasobject:
            raise ValueError("it names an array of objects")
        values = array.reshape(-1).view(np.uint8)
        data = base64.b64decode(head["base64"]) if "base64" in head else self._archive.read(head["member"])
        if "base64" in head or self._codec == "none":
            values[:] = np.frombuffer(data, np.uint8)
            return array
        planes = np.frombuffer(pa.decompress(data, array.nbytes, self._codec), np.uint8).reshape(array.itemsize, -1)
        for index, plane in enumerate(planes):
            values[index :: array.itemsize] = plane
        return array
