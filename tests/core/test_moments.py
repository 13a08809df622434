from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hybridpca.core.moments import blend, merge
from hybridpca.core.summarise import summarise
from hybridpca.core.tiling import Tiling
from hybridpca.errors import InputError
from tests.support import centred, correlated


def held(moments):
    return moments.matrix() / (moments.count - 1)


def covariance(X):
    return centred(X).T @ centred(X) / (len(X) - 1)


@given(st.integers(0, 999), st.sampled_from([1, 3, 40, 300]), st.sampled_from([0, 1e4, 1e12]), st.sampled_from("CF"))
def test_any_split_merges_to_the_covariance(seed, width, offset, order):
    rng = np.random.default_rng(seed)
    X = np.asarray(correlated(200, width, seed, offset=offset), order=order)
    parts = [part for part in np.split(X, np.sort(rng.integers(0, 200, 5))) if len(part)]
    moments = merge(*(summarise(parts[index]) for index in rng.permutation(len(parts))))
    np.testing.assert_allclose(held(moments), covariance(X), rtol=0, atol=1e-13)


def test_tiles_are_blocks_of_the_covariance():
    X = correlated(300, 700, offset=1e6)
    for tile in Tiling(700, 300).tiles:
        moments = merge(summarise(X[:100], tile), summarise(X[100:], tile))
        np.testing.assert_allclose(held(moments), covariance(X)[tile.down, tile.across], rtol=0, atol=1e-13)


def test_only_one_triangle_is_stored():
    assert summarise(correlated(10, 2000)).scatter.size < 0.52 * 2000**2


def test_float32_precision_for_float64_rows_centres_first():
    X = correlated(5000, 50, offset=1e8)
    moments = summarise(X, precision="float32")
    error = np.abs(held(moments) - covariance(X)).max()
    assert moments.scatter.dtype == np.float64
    assert 1e-12 < error < 1e-6


def test_states_of_four_billion_rows_merge():
    X = correlated(100, 3)
    huge = [replace(m, count=4_000_000_000, scatter=m.scatter * 4e7) for m in (summarise(X), summarise(X + 2))]
    merged = merge(*huge)
    assert merged.count == 8_000_000_000
    np.testing.assert_allclose(held(merged), np.cov(X.T, ddof=0) + 1, rtol=1e-9)


def test_blend_has_the_term_for_the_shift_of_the_mean():
    old, new = correlated(100, 4), correlated(37, 4, seed=1, offset=3)
    shift = new.mean(0) - old.mean(0)
    blended = blend(summarise(old), summarise(new), 0.7)
    expected = 0.7 * np.cov(old.T) + 0.3 * np.cov(new.T) + 0.21 * np.outer(shift, shift)
    np.testing.assert_allclose(held(blended), expected, rtol=1e-12)
    np.testing.assert_allclose(blended.mean, 0.7 * old.mean(0) + 0.3 * new.mean(0))


def test_too_large_a_value_is_named():
    X = correlated(20, 3)
    X[7, 2] = 1e200
    with pytest.raises(InputError, match=r"Row 7, column 2.*overflow"):
        summarise(X)
