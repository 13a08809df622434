"""Transform and Score, from the bytes of a request to those of its reply."""

from typing import Any

import numpy as np
import orjson
from google.protobuf.message import DecodeError

from hybridpca.core.model import Model
from hybridpca.core.rows import Array
from hybridpca.errors import InputError
from hybridpca.serving.rpc import messages

# A short record stands for a whole row, so a request's size does not bound this.
_MOST_RECORD_VALUES = 1 << 24


def transform(model: Model, request: bytes) -> bytes:
    reply = messages().Reduced(version=model.version, components=_matrix(model.transform(_rows(request, model))))
    return bytes(reply.SerializeToString())


def score(model: Model, request: bytes) -> bytes:
    scores = model.score(_rows(request, model))
    reply = messages().Scores(
        version=model.version,
        components=_matrix(scores.components),
        top_features={row: {"names": scores.top_features[row]} for row in np.flatnonzero(scores.alarm).tolist()},
        **{name: getattr(scores, name).tolist() for name in ("spe", "t2", "score", "alarm")},
    )
    return bytes(reply.SerializeToString())


def _rows(request: bytes, model: Model) -> Any:
    try:
        rows = messages().Rows.FromString(request)
    except DecodeError:
        raise InputError("The request is no Rows message. Build it from hybridpca.proto.") from None
    if rows.HasField("json"):
        return _records(rows.json, model)
    if (kind := rows.matrix.WhichOneof("values")) is None:
        raise InputError("The request has no rows. Give a matrix with float32 or float64 values, or JSON.")
    data, dtype, columns = getattr(rows.matrix, kind), np.dtype(kind).newbyteorder("<"), rows.matrix.columns
    if not columns or len(data) % (columns * dtype.itemsize):
        raise InputError(f"{len(data):,} bytes are no whole rows of {columns:,} {kind} values. Check `columns`.")
    return np.frombuffer(data, dtype).reshape(-1, columns)


def _records(text: str, model: Model) -> list[Any]:
    if model.feature_names is None:
        raise InputError("The model's features have no names to match JSON by. Give a matrix.")
    try:
        records = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise InputError(f"The rows are not valid JSON ({error}). Write null for a missing value.") from None
    if not (records and isinstance(records, list) and all(isinstance(record, dict) for record in records)):
        raise InputError('The JSON must be an array of objects, such as [{"pressure": 1.5}].')
    if len(records) > (most := _MOST_RECORD_VALUES // len(model.mean)):
        raise InputError(f"There are {len(records):,} records, but the limit is {most:,}. Send fewer at a time.")
    return records


def _matrix(values: Array) -> dict[str, Any]:
    return {"columns": values.shape[1], values.dtype.name: values.astype(values.dtype.newbyteorder("<")).tobytes()}
