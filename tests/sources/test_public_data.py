"""`fit` on public files as they were published, against pandas with each file's quirks spelled out."""

import numpy as np
import pandas as pd
import pytest

from hybridpca import load_model
from tests.support import command

FILES = {
    "air_quality/AirQualityUCI.csv": (["--missing", -200], {"sep": ";", "decimal": ",", "na_values": -200}, 9357, 13),
    "secom/secom_1567x431.csv": (["--ignore", "label"], {}, 1567, 431),
    "secom/secom_392x590.csv": (["--ignore", "label"], {}, 392, 590),
    "weather_logger/campbell_scientific_tao5.dat": ([], {"skiprows": [0, 2, 3], "na_values": "NAN"}, 1272, 21),
    "insurance_claims/fraud_oracle.csv": (["--ignore", "FraudFound_P"], {}, 15_420, 31),
}


def assert_fitted_on(model, frame):
    numbers = frame[list(model.encoding.numbers(model.feature_names or model.columns))]
    own, deviations = slice(numbers.shape[1]), numbers.std()
    assert model.n_samples == len(frame)
    np.testing.assert_allclose(model.mean[own], numbers.mean().fillna(0), rtol=1e-9, atol=1e-12)
    np.testing.assert_allclose(model.scale[own][deviations > 1e-9], deviations[deviations > 1e-9], rtol=1e-9)


@pytest.mark.parametrize("name", FILES)
def test_an_export(shared, tmp_path, name):
    options, quirks, rows, columns = FILES[name]
    command("fit", shared / name, "--store", tmp_path, *options)
    model = load_model(tmp_path)
    assert (model.n_samples, len(model.columns)) == (rows, columns)
    assert_fitted_on(model, frame := pd.read_csv(shared / name, **quirks).dropna(how="all"))
    assert model.score(frame).alarm.mean() < 0.05


@pytest.mark.slow
def test_every_skab_and_tennessee_eastman_file(shared, tmp_path):
    skab, plant = sorted(shared.glob("skab/**/*.csv")), sorted(shared.glob("tennessee_eastman/*_te.dat"))
    assert (len(skab), len(plant)) == (35, 22)
    for path in skab + plant:
        command("fit", path, "--store", tmp_path, "--limits", "textbook")
        frame = (
            pd.read_csv(path, sep=";", index_col=0) if path in skab else pd.DataFrame(np.loadtxt(path)).add_prefix("x")
        )
        assert load_model(tmp_path).columns == tuple(frame)
        assert_fitted_on(load_model(tmp_path), frame)


def test_air_quality_runs_by_its_date_and_time(shared, tmp_path):
    path, out = shared / "air_quality/AirQualityUCI.csv", tmp_path / "out.parquet"
    command("monitor", path, "--missing", -200, "--window", "30d", "--store", tmp_path, "--out", out)
    output = pd.read_parquet(out)
    assert output.Date.tolist() == pd.date_range("2004-03-10 18:00", periods=9357, freq="h").tolist()
    assert output.score.notna().all()
