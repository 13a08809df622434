"""Every window's model equals float64 batch PCA of its rows."""

from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hybridpca import Batch, Window
from tests.support import EPOCH, assert_is_pca_of, correlated, pipeline, seconds

SHAPES = st.sampled_from([(10, 10), (12, 4), (10, 4), (15, 5)])


def by_the_book(batches, times, partitions, size, slide, bound):
    """The rows of each window and the late rows, one row and one window at a time."""
    times = times + EPOCH.astype(int)
    windows, late, newest, watermark = defaultdict(list), [], [-np.inf] * partitions, -np.inf
    for partition, rows in batches:
        for row in rows:
            starts = [start for start in range(times[row] - size + 1, times[row] + 1) if start % slide == 0]
            still_open = [start for start in starts if watermark < start + size - 1]
            late += [row] * (not still_open)
            for start in still_open:
                windows[start].append(row)
        newest[partition] = max([newest[partition], *times[rows]])
        watermark = max(watermark, min(newest) - bound - 1)
    return dict(sorted(windows.items())), late


def check_a_random_stream(client, seed, shape, partitions, routing, dtype, offset, standardize, chunk_size):
    rng, (size, slide) = np.random.default_rng(seed), shape
    count, width = rng.integers(60, 500), rng.integers(4, 40)
    k, bound, disorder = rng.integers(1, 5), rng.choice([0, 3, 100]), rng.choice([0, 4, 40])
    X = correlated(count, width, seed, dtype, offset)
    times = np.sort(rng.integers(0, 25, count))
    arrival = np.argsort(times + rng.uniform(0, disorder, count))
    batches = [(rng.integers(partitions), rows) for rows in np.split(arrival, np.sort(rng.integers(0, count, 12)))]

    window = Window(f"{size}s", f"{slide}s", out_of_order=f"{bound}s")
    options = {"standardize": standardize, "chunk_size": chunk_size}
    source, node, models = pipeline(k, window, client, partitions, routing, **options)
    late, scored = node.late.sink_to_list(), node.scores.sink_to_list()
    for partition, rows in batches:
        source.emit(Batch(X[rows], seconds(times[rows]), partition, ids=rows, keys=rows % 7))
    node.flush()

    windows, late_rows = by_the_book(batches, times, partitions, size, slide, bound)
    windows = {start: rows for start, rows in windows.items() if len(rows) > k}
    assert [model.window_start for model in models] == [np.datetime64(start, "s") for start in windows]
    for model, rows in zip(models, windows.values(), strict=True):
        assert_is_pca_of(model, X[rows], standardize)
    assert [row for batch in late for row in batch.ids] == late_rows and node.counts.late == len(late_rows)
    assert [row for batch in scored for row in batch.ids] == arrival.tolist()
    by_version = {0: node.starting_model} | {model.version: model for model in models}
    for batch in scored:
        expected = by_version[batch.model_version[0]].transform(X[batch.ids])
        np.testing.assert_allclose(batch.components, expected, atol=1e-4)


STREAMS = {
    "seed": st.integers(0, 10**6),
    "shape": SHAPES,
    "partitions": st.integers(1, 5),
    "routing": st.sampled_from(["rescale", "rescale", "rebalance", "shuffle", "key"]),
    "dtype": st.sampled_from([np.float32, np.float64]),
    "offset": st.sampled_from([0, 1e4]),
    "standardize": st.booleans(),
}


@settings(max_examples=150)
@given(**STREAMS)
def test_in_this_process(**stream):
    check_a_random_stream(None, chunk_size=None, **stream)


@pytest.mark.parametrize(("chunk_size", "examples"), [(None, 12), (20, 2), pytest.param(20, 8, marks=pytest.mark.slow)])
def test_on_workers(clients, chunk_size, examples):
    @settings(max_examples=examples)
    @given(workers=st.integers(1, 4), **STREAMS)
    def check(workers, **stream):
        check_a_random_stream(clients(workers), chunk_size=chunk_size, **stream)

    check()


@pytest.mark.parametrize("chunk_size", [None, 260])
@pytest.mark.parametrize(("dtype", "offset"), [(np.float32, 1e3), (np.float64, 1e9)])
@pytest.mark.slow
def test_wide_rows_on_worker_processes_use_the_warm_solver(two_processes, dtype, offset, chunk_size):
    X = correlated(3000, 500, dtype=dtype, offset=offset)
    source, node, models = pipeline(6, Window("2000rows", "1000rows"), two_processes, 2, chunk_size=chunk_size)
    for index, batch in enumerate(np.array_split(X, 17)):
        source.emit(Batch(batch, partition=index % 2))
    node.flush()
    assert [model.convergence.method for model in models] == ["iteration"] * 4
    for model in models:
        assert_is_pca_of(model, X[model.window_start : model.window_end])


@settings(max_examples=40)
@given(st.integers(0, 10**6), SHAPES)
def test_windows_by_count(seed, shape):
    rng, (size, slide) = np.random.default_rng(seed), shape
    X = correlated(rng.integers(5, 90), 4, seed)
    source, node, models = pipeline(2, Window(f"{size}rows", f"{slide}rows"))
    for batch in np.split(X, np.sort(rng.integers(0, len(X), 6))):
        source.emit(batch)
    node.flush()
    bounds = [(max(start, 0), start + size) for start in range(-size * slide, len(X), slide) if start + size > 0]
    assert [(m.window_start, m.window_end) for m in models] == [(a, b) for a, b in bounds if len(X[a:b]) > 2]
    for model in models:
        assert_is_pca_of(model, X[model.window_start : model.window_end])


@pytest.mark.parametrize("others", [0, 40])
@pytest.mark.parametrize("share", [0.02, 0.3, 0.5])
def test_float32_rows_of_two_values_round_no_worse(share, others):
    flags = np.random.default_rng(0).random((60_000, 1)) < share
    X = np.hstack([flags * 1.1, flags * 3.7, ~flags * 0.3, correlated(60_000, 40)[:, :others] / 10]).astype(np.float32)
    source, node, models = pipeline(2, Window("60000rows"))
    source.emit(X)
    node.flush()
    assert_is_pca_of(models[0], X)
