import json
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest

from hybridpca import HybridPCA, HybridPCAError, Window, save_model, to_onnx
from hybridpca.core.encoding import Encoding
from tests.support import command, correlated, pipeline


def outputs(exported, rows):
    session = onnxruntime.InferenceSession(exported)
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, {"X": rows}), strict=True))


def streamed(rows, **options):
    source, node, models = pipeline(4, Window("400rows"), **options)
    source.emit(rows)
    node.flush()
    return models[-1]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("width", "options"),
    [
        (12, {}),
        (12, {"standardize": True, "whiten": True, "align": True}),
        (12, {"limits": "textbook"}),
        (12, {"limits": "mean-error"}),
        (12, {"lags": 2}),
        (12, {"gaps": True}),
        (300, {"standardize": True}),
        (300, {"gaps": True}),
    ],
)
def test_onnxruntime_agrees_with_the_model(width, options, dtype):
    X, options = correlated(1000, width, offset=1000), dict(options)
    X[:, 3] = 7
    learned, rows = X[:800].copy(), X[800:].astype(dtype)
    if options.pop("gaps", False):
        learned[::7, 1] = learned[1:, 2] = np.nan
    rows[[0, 50], 0] += 30
    rows[100, 3] = 8
    model = streamed(learned, **options)
    onnx.checker.check_model(exported := to_onnx(model, dtype), full_check=True)
    found, expected = outputs(exported, rows), model.score(rows.astype(np.float64))
    assert found["components"].dtype == dtype and 0 < expected.alarm.mean() < 0.5
    for name, values in found.items():
        np.testing.assert_allclose(values, getattr(expected, name), rtol=1e-6, atol=1e-6, err_msg=name)


def test_a_gap_does_not_pass_for_normal():
    rows = correlated(300, 5)
    model = replace(HybridPCA(2).fit(rows).model_, encoding=Encoding(missing=("-200.1",)))
    rows = np.tile(model.mean.astype(np.float32), (4, 1))
    rows[1:, 2] = np.nan, np.inf, -200.1
    found = outputs(to_onnx(model), rows)
    assert found["alarm"].tolist() == np.isnan(found["components"][:, 0]).tolist() == [False, True, True, True]


def test_hashing():
    rows = correlated(50, 700)
    rows[3, 4] = np.nan
    model = HybridPCA(16, method="hashing").fit(rows).model_
    np.testing.assert_allclose(
        outputs(to_onnx(model, "float64"), rows)["components"], model.transform(rows), atol=1e-12
    )
    with pytest.raises(HybridPCAError, match="dtype is 'int8'"):
        to_onnx(model, "int8")


def test_the_command_records_what_the_input_is(tmp_path):
    frame = pd.DataFrame(correlated(100, 2), columns=["a", "b"]).assign(kind=["p", "q"] * 50)
    save_model(HybridPCA(2).fit(frame).model_, tmp_path / "store")
    command("export", tmp_path / "store", "--out", tmp_path / "new/model.onnx")
    meta = onnxruntime.InferenceSession(tmp_path / "new/model.onnx").get_modelmeta()
    assert meta.version == 1
    assert json.loads(meta.custom_metadata_map["feature_names"]) == ["a", "b", "kind=p", "kind=q", "kind#0"]
