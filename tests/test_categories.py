"""Text columns, against pandas' dummies."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from hybridpca import Batch, HybridPCA, HybridPCAError, Window, load_model
from tests.support import command, correlated, pipeline, python, svd_pca

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(correlated(2000, 2), columns=["a", "b"]).assign(
    shift=RNG.choice(["early", "late", "night"], 2000), site=RNG.choice(["north", "south", "west"], 2000)
)
FRAME["a"] += 5 * (FRAME["shift"] == "night")
DUMMIES = pd.get_dummies(FRAME).to_numpy(float)


@pytest.fixture
def stored(tmp_path):
    FRAME.to_csv(tmp_path / "rows.csv", index=False)
    command("fit", tmp_path / "rows.csv", "--store", tmp_path, "--components", 3, "--missing", -200)
    return load_model(tmp_path)


@pytest.mark.parametrize("form", [pd.DataFrame, lambda frame: frame.astype({"shift": "category"})])
def test_a_frame_with_text_is_fitted_as_its_dummies(form):
    pca = HybridPCA(4).fit(form(FRAME))
    np.testing.assert_allclose(pca.explained_variance_, svd_pca(DUMMIES)[0][:4])
    assert pca.model_.columns == tuple(FRAME) and pca.transform(FRAME[:3]).shape == (3, 4)


def test_a_no_break_space_is_a_space():
    spelled = np.where(FRAME.index % 2, " site", "\N{NO-BREAK SPACE}site")
    pca = HybridPCA(4).fit(FRAME.assign(site=FRAME["site"] + spelled))
    np.testing.assert_allclose(pca.explained_variance_, svd_pca(DUMMIES)[0][:4])


def test_dask_frames_and_streams_take_text():
    source, node, models = pipeline(4, Window("2000rows"))
    for start in range(0, 2000, 500):
        source.emit(Batch(FRAME[start : start + 500]))
    node.flush()
    for model in (*models, HybridPCA(4).fit(dd.from_pandas(FRAME, npartitions=3)).model_):
        np.testing.assert_allclose(model.explained_variance, svd_pca(DUMMIES)[0][:4])


def test_a_consumer_passes_raw_records(stored, tmp_path):
    np.testing.assert_allclose(stored.explained_variance, svd_pca(DUMMIES, standardize=True)[0][:3])
    command("score", tmp_path / "rows.csv", "--store", tmp_path, "--out", tmp_path / "out.parquet")
    expected, records = pd.read_parquet(tmp_path / "out.parquet").score, FRAME.to_dict("records")
    for rows in (FRAME.iloc[:, ::-1], records, FRAME.to_dict("list")):
        np.testing.assert_allclose(stored.score(rows).score, expected)
    for row in (records[5], FRAME.iloc[5]):
        np.testing.assert_allclose(stored.score(row).score, expected[5])
    assert stored.score(records[5] | {"a": -200}).score == stored.score(records[5] | {"a": None}).score
    with pytest.raises(HybridPCAError, match="lacks the feature 'site'"):
        stored.score({"a": 1, "b": 2, "shift": "late"})


def test_an_unseen_or_misplaced_value_is_blamed_on_its_column(stored):
    record = {"a": 0.0, "b": 0.0, "shift": "late", "site": "north"}
    assert not stored.score(record).alarm
    unseen = stored.score(record | {"site": "east"})
    assert unseen.alarm and unseen.top_features[0] == "site" and np.isfinite(unseen.score)
    shares = stored.contributions(record | {"shift": "night"})
    assert shares.shape == (4,) and shares[[0, 2]].sum() > 0.8


def test_an_empty_value_is_missing(stored):
    assert not stored.score({"a": 0.0, "b": 0.0, "shift": None, "site": ""}).alarm
    model = HybridPCA(2).fit(FRAME.assign(site=FRAME.site.where(FRAME.index >= 100))).model_
    assert model.missing_values == 100 and model.score(FRAME).alarm.mean() < 0.02


def test_rare_values_neither_alarm_nor_blind_the_monitor():
    frame = FRAME.assign(shop=[f"shop {number}" for number in np.minimum(RNG.zipf(1.5, 2000), 50)])
    frame.loc[1900:, "b"] += 7
    source, node, _ = pipeline(2, Window("500rows"), monitor=True)
    scores = node.scores.sink_to_list()
    source.emit(Batch(frame))
    node.flush()
    alarms = np.concatenate([batch.alarm for batch in scores])
    assert alarms[500:1900].mean() < 0.03 and alarms[1900:].mean() > 0.9


def test_a_column_of_times_is_refused():
    with pytest.raises(HybridPCAError, match="'when' holds times"):
        HybridPCA(2).fit(FRAME.assign(when=pd.Timestamp("2026-01-01")))


def test_very_many_values_are_hashed_alike_in_every_process(tmp_path):
    frame = FRAME.assign(shop=[f"shop {at % 500}" for at in range(2000)])
    frame.to_parquet(tmp_path / "rows.parquet")
    assert "hashed (1): 'shop'" in command("fit", tmp_path / "rows.parquet", "--store", tmp_path)
    model, record = load_model(tmp_path), {"a": 1, "b": 2, "shift": "late", "site": "", "shop": "a new one"}
    assert model.n_features < 80
    script = f"from hybridpca import load_model; print(load_model({str(tmp_path)!r}).score({record}).spe)"
    assert float(python("-c", script).stdout) == pytest.approx(model.score(record).spe)


def test_codes_are_categories_when_named(tmp_path):
    FRAME.assign(shift=FRAME["shift"].factorize()[0] * 10).to_csv(tmp_path / "rows.csv", index=False)
    command("fit", tmp_path / "rows.csv", "--store", tmp_path, "--components", 3, "--categories", "shift")
    np.testing.assert_allclose(load_model(tmp_path).explained_variance, svd_pca(DUMMIES, standardize=True)[0][:3])
