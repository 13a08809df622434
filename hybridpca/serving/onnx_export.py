"""A model as an ONNX graph. It computes in float64, whatever its input's type."""

import json
from typing import Any

import numpy as np

from hybridpca.core.filling import Allowance
from hybridpca.core.gaps import FEWEST_VALUES
from hybridpca.core.model import Model
from hybridpca.core.rows import Array, numbered_names
from hybridpca.errors import SettingError, require_choice, require_extra

_OPSET, _IR_VERSION = 17, 8


def to_onnx(model: Model, dtype: str = "float32") -> bytes:
    """From `X` (rows, features) to `components` and, for PCA, `spe`, `t2`, `score` and `alarm`."""
    require_extra("ONNX", "onnx", "onnx")
    require_choice("dtype", dtype, ("float32", "float64"))
    if model.method == "tsne":
        raise SettingError("A t-SNE map has no ONNX form. Export a PCA model, or use `hybridpca serve`.")
    from onnx import TensorProto, helper

    graph, given = _Graph(), helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    rows = graph.Cast("X", to=TensorProto.DOUBLE)
    # A value less itself is NaN if it is NaN or infinite.
    missing = graph.IsNaN(graph.Sub(rows, rows))
    for sentinel in model.encoding.sentinels:
        missing = graph.Or(missing, graph.Equal(rows, float(np.dtype(dtype).type(sentinel))))
    if model.method == "hashing":
        outputs = {"components": graph.MatMul(graph.Where(missing, 0.0, rows), _hashing_matrix(model))}
    else:
        outputs = _pca(graph, model, graph.Where(missing, np.nan, rows))
    outputs["components"] = graph.Cast(outputs["components"], to=given)
    kinds: dict[str, Any] = {"components": (given, ["rows", model.n_outputs]), "alarm": (TensorProto.BOOL, ["rows"])}
    nodes = graph.nodes + [helper.make_node("Identity", [value], [name]) for name, value in outputs.items()]
    ends = [helper.make_tensor_value_info(name, *kinds.get(name, (TensorProto.DOUBLE, ["rows"]))) for name in outputs]
    start = helper.make_tensor_value_info("X", given, ["rows", model.n_features])
    exported = helper.make_model(
        helper.make_graph(nodes, "hybridpca", [start], ends, graph.constants),
        producer_name="hybridpca",
        model_version=model.version,
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", _OPSET)],
    )
    facts = {"feature_names": model.feature_names or numbered_names(model.n_features), "lags": model.lags}
    facts["encoding"] = model.encoding.saved()
    helper.set_model_props(exported, {name: json.dumps(value) for name, value in facts.items()})
    return bytes(exported.SerializeToString())


class _Graph:
    """Each attribute adds the operator of that name. Operands are the names of results, or constants."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def __getattr__(self, operator: str) -> Any:
        from onnx import helper

        def add(*operands: Any, **attributes: Any) -> str:
            result = f"{operator}_{len(self.nodes)}"
            self.nodes.append(helper.make_node(operator, list(map(self._name, operands)), [result], **attributes))
            return result

        return add

    def squared_norms(self, rows: str) -> str:
        return str(self.ReduceSumSquare(rows, axes=[1], keepdims=0))

    def _name(self, operand: Any) -> str:
        from onnx import numpy_helper

        if isinstance(operand, str):
            return operand
        self.constants.append(numpy_helper.from_array(np.asarray(operand), name := f"constant_{len(self.constants)}"))
        return name


def _pca(graph: _Graph, model: Model, rows: str) -> dict[str, str]:
    rows = _with_lags(graph, rows, model) if model.lags else rows
    centred = graph.Div(graph.Sub(rows, model.mean), model.scale)
    variances = model.explained_variance
    if model.present.size:
        rows = graph.Where(model.present < FEWEST_VALUES, model.mean, rows)
        centred = graph.Where(model.present < FEWEST_VALUES, 0.0, centred)
    projected = graph.MatMul(centred, model.components.T)
    whitened = graph.Mul(projected, model.whitening)
    components = whitened if model.whiten else projected
    # Movement along a component without variance counts as residual.
    spe = graph.squared_norms(graph.Sub(centred, graph.MatMul(projected, model.components * (variances > 0)[:, None])))
    t2 = graph.squared_norms(whitened)
    if model.weighs_residual:
        weighed = graph.MatMul(graph.Sub(rows, model.origin_of_distance), model.whitener)
        distance = graph.Add(graph.squared_norms(weighed), float(Allowance(model).for_all))
        score = graph.Div(distance, model.limits.distance)
    else:
        # A limit is 0 if nothing varied.
        tiny = float(np.finfo(np.float64).tiny)
        score = graph.Max(graph.Div(t2, max(model.limits.t2, tiny)), graph.Div(spe, max(model.limits.spe, tiny)))
    if model.constants.size:
        places = model.constants[0].astype(np.int64)
        moved = graph.Div(graph.Sub(graph.Gather(rows, places, axis=1), model.mean[places]), model.constants[1])
        score = graph.Max(score, graph.squared_norms(moved))
    # A row with a gap cannot be judged here, and must not pass for normal.
    alarm = graph.Or(graph.IsNaN(spe), graph.Greater(score, 1.0))
    return {
        "components": graph.MatMul(components, model.rotation) if model.rotation.size else components,
        "spe": spe,
        "t2": t2,
        "score": graph.Where(graph.IsNaN(spe), np.nan, score),
        "alarm": graph.And(alarm, graph.GreaterOrEqual(_row_numbers(graph), model.lags)) if model.lags else alarm,
    }


def _row_numbers(graph: _Graph) -> str:
    return str(graph.Range(0, graph.Gather(graph.Shape("X"), 0), 1))


def _with_lags(graph: _Graph, rows: str, model: Model) -> str:
    places = graph.Max(graph.Sub(graph.Unsqueeze(_row_numbers(graph), [1]), np.arange(model.lags + 1)), 0)
    return str(graph.Flatten(graph.Gather(rows, places)))


def _hashing_matrix(model: Any) -> Array:
    matrix = np.zeros((model.n_features, model.n_outputs))
    matrix[np.arange(model.n_features), np.resize(model.buckets, model.n_features).astype(np.intp)] = model.signs
    return matrix
