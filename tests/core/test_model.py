import numpy as np
import pandas as pd
import pytest
from scipy import stats

from hybridpca import HybridPCA, HybridPCAError
from hybridpca.core.dimensions import needed, steady_count
from tests.support import correlated, svd_pca


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-9), (np.float32, 1e-4)])
def test_scores_follow_their_definitions(standardize, dtype, tolerance):
    X = (correlated(3000, 70) * np.linspace(1, 5, 70) + 1e4).astype(dtype)
    model = HybridPCA(5, standardize=standardize).fit(X).model_
    scaled = (X.astype(float) - model.mean) / model.scale
    projected = scaled @ model.components.T
    scores = model.score(X)
    assert scores.components.dtype == dtype
    np.testing.assert_allclose(scores.components, projected, atol=tolerance)
    np.testing.assert_allclose(scores.spe, ((scaled - projected @ model.components) ** 2).sum(1), rtol=tolerance)
    np.testing.assert_allclose(scores.t2, (projected**2 / svd_pca(X, standardize)[0][:5]).sum(1), rtol=tolerance)


def test_spe_survives_where_two_norms_would_cancel():
    rng = np.random.default_rng(0)
    X = (rng.normal(size=(500, 2)) @ rng.normal(size=(2, 30)) * 1e3 + rng.normal(size=(500, 30))).astype(np.float32)
    model = HybridPCA(2).fit(X).model_
    rows = X.astype(float) - model.mean
    exact = ((rows - rows @ model.components.T @ model.components) ** 2).sum(1)
    naive = (rows.astype(np.float32) ** 2).sum(1) - (model.transform(X) ** 2).sum(1)
    assert np.abs(naive / exact - 1).max() > 0.1
    np.testing.assert_allclose(model.score(X).spe, exact, rtol=5e-3)


@pytest.mark.parametrize("whiten", [False, True])
def test_inverse_restores_the_rows(whiten):
    X = correlated(100, 6, offset=50) * np.arange(1, 7)
    model = HybridPCA(6, standardize=True, whiten=whiten).fit(X).model_
    np.testing.assert_allclose(model.inverse_transform(model.transform(X)), X)
    assert np.allclose(np.cov(model.transform(X).T), np.eye(6)) == whiten


def test_one_row_scores_as_in_a_batch():
    frame = pd.DataFrame(correlated(50, 4), columns=list("abcd"))
    model = HybridPCA(2).fit(frame).model_
    whole = model.score(frame)
    for row in (frame.to_numpy()[7], frame.iloc[7][::-1], frame.iloc[7].tolist()):
        assert model.score(row).spe == pytest.approx(whole.spe[7])
        np.testing.assert_allclose(model.transform(row), whole.components[7])


def test_limits_give_about_one_percent_of_alarms_on_gaussian_rows():
    X = correlated(60_000, 30)
    model = HybridPCA(5).fit(X[:20_000]).model_
    assert model.limits.t2 == pytest.approx(stats.chi2.ppf(0.995, 5), rel=0.01)
    assert 0.007 < model.score(X[20_000:]).alarm.mean() < 0.016


@pytest.mark.parametrize("components", [2, 4])
def test_a_column_that_was_constant_alarms_when_it_moves(components):
    X = np.column_stack([correlated(200, 3), np.full(200, 14.62)])
    scores = HybridPCA(components, standardize=True).fit(X).model_.score(X[:1] + np.array([0, 0, 0, 9]))
    assert np.isfinite(scores.spe[0] + scores.t2[0]) and scores.alarm[0]


def test_a_float32_row_too_large_to_square_gets_a_finite_score():
    model = HybridPCA(2).fit(correlated(100, 5, dtype=np.float32)).model_
    scores = model.score(np.full((1, 5), 1e30, np.float32))
    assert np.isfinite(scores.spe[0] + scores.t2[0]) and scores.alarm[0]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (np.ones((2, 5)), "5 features, but 4"),
        (np.array([[1, 2, 1e308, 4]]), "Row 0, column 2"),
        (pd.DataFrame(np.ones((1, 3)), columns=list("abd")), "lacks the feature 'c'"),
        (np.array([list("wxyz")]), "real numbers"),
    ],
)
def test_bad_rows_are_refused(rows, message):
    model = HybridPCA(2).fit(pd.DataFrame(correlated(50, 4), columns=list("abcd"))).model_
    with pytest.raises(HybridPCAError, match=message):
        model.score(rows)


def test_the_count_moves_in_fives_and_holds_where_the_plain_rule_flaps():
    def spectrum(rate):
        values = rate ** np.arange(200.0)
        return values / values.sum()

    rates = [0.859, 0.863] * 4
    assert {-(-needed(spectrum(rate), 1, 0.95) // 5) * 5 for rate in rates} == {20, 25}
    counts = [None]
    for rate in [*rates, 0.7, 0.93]:
        counts.append(steady_count(spectrum(rate), 1, 0.95, 200, counts[-1]))
    assert counts[1:] == [20, *[25] * 7, 10, 45]


def test_float32_precision_keeps_the_limits_of_float64_rows_far_from_zero():
    X = correlated(3000, 40, offset=1e7)
    full, single = (HybridPCA(3, precision=precision).fit(X).model_ for precision in ("auto", "float32"))
    assert single.limits == pytest.approx(full.limits, rel=1e-5)
