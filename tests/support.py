"""Independent answers, and helpers that several test files use."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parent.parent
EPOCH = np.datetime64("2026-01-01T00:00:00", "s")


def correlated(rows, width, seed=0, dtype=np.float64, offset=0.0):
    """Rows whose variances fall as 1/i along random directions."""
    rng = np.random.default_rng(seed)
    directions = np.linalg.qr(rng.normal(size=(width, width)))[0]
    return (rng.normal(size=(rows, width)) / np.sqrt(np.arange(1, width + 1)) @ directions + offset).astype(dtype)


def centred(X, standardize=False):
    rows = np.asarray(X, np.float64)
    # Subtracting a row first keeps the digits of data far from zero.
    rows = rows - rows[0]
    rows -= rows.mean(axis=0)
    if standardize:
        deviations = rows.std(axis=0, ddof=1)
        rows /= np.where(deviations > 0, deviations, 1)
    return rows


def svd_pca(X, standardize=False):
    """Variances and components, from a float64 SVD of the centred rows."""
    _, singular, components = np.linalg.svd(centred(X, standardize), full_matrices=False)
    return singular**2 / (len(X) - 1), components


def assert_is_pca_of(model, X, standardize=False, tolerance=None):
    tolerance = tolerance or (1e-6 if X.dtype == np.float32 else 1e-9)
    variances, _ = svd_pca(X, standardize)
    rows, k, allowed = centred(X, standardize), model.n_components, tolerance * variances[0]
    assert model.n_samples == len(X)
    np.testing.assert_allclose(model.explained_variance, variances[:k], rtol=0, atol=allowed)
    np.testing.assert_allclose(model.total_variance, variances.sum(), rtol=10 * tolerance)
    np.testing.assert_allclose(model.mean, X.mean(0, dtype=np.float64), rtol=1e-13, atol=tolerance * X.std(0).max())
    np.testing.assert_allclose(model.components @ model.components.T, np.eye(k), atol=1e-9)
    # Components of near-equal variance are not unique, so check that each is an eigenvector.
    images = (rows @ model.components.T).T @ rows / (len(X) - 1)
    assert np.linalg.norm(images - variances[:k, None] * model.components, axis=1).max() <= 3 * allowed


def models_in(store, options=None):
    from hybridpca.store.snapshots import Store

    opened = Store(store, options)
    return [opened.read(version).model for version in opened.versions()]


def assert_same_models(models, expected, limits=True):
    assert [(m.version, m.window_end, m.refreshed_at, m.n_samples) for m in models] == [
        (m.version, m.window_end, m.refreshed_at, m.n_samples) for m in expected
    ]
    for model, other in zip(models, expected, strict=True):
        for name in ("mean", "scale", "explained_variance", "components", *["limits"] * limits):
            np.testing.assert_allclose(getattr(model, name), getattr(other, name), rtol=1e-6, atol=1e-7, err_msg=name)


def assert_level(series, slack):
    """The last quarter peaks no higher than the first half, give or take a tenth and `slack`."""
    first, second, _, last = (max(part) for part in np.array_split(series, 4))
    assert last <= 1.1 * max(first, second) + slack, (first, second, last)


def seconds(values):
    return EPOCH + np.asarray(values, np.int64).astype("timedelta64[s]")


def pipeline(components, window, client=None, partitions=1, routing="rescale", **options):
    """A source, its node, and the list of the node's models; on `client`, or in this process."""
    import streamz

    from hybridpca import Batch  # noqa: F401

    source = streamz.Stream()
    if client is None:
        node = source.windowed_pca(components, window, partitions=partitions, **options)
    else:
        node = source.rescale(partitions, client, routing=routing).windowed_pca(components, window, **options)
    return source, node, node.sink_to_list()


@contextmanager
def process_cluster(workers, default=False, **options):
    from distributed import Client, LocalCluster

    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=workers, threads_per_worker=1, **loopback, **options) as cluster,
        Client(cluster, set_as_default=default) as client,
    ):
        yield client


def python(*arguments, env=None, cwd=None, check=True):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, **(env or {})},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=170,
    )
    assert not check or done.returncode == 0, done.stderr
    return done


def command(*arguments):
    """Run a command in this process, without Dask unless the arguments ask for it. Returns what it printed."""
    from click.testing import CliRunner

    from hybridpca.cli.main import cli

    words = list(map(str, arguments))
    if words[0] in ("fit", "run", "monitor", "score") and not {"--workers", "--scheduler"} & set(words):
        words += ["--workers", "0"]
    result = CliRunner().invoke(cli, words, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output
