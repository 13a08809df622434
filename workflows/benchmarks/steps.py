"""Batch fits, solves and scoring, each against its limit or its peer."""

from functools import partial

import dask.array as da
import numpy as np
import scipy.linalg
from sklearn.decomposition import PCA

from hybridpca import HybridPCA, Window
from hybridpca.core.solve import solve_whole
from hybridpca.core.spec import PCASpec
from hybridpca.core.summarise import summarise
from workflows.benchmarks.harness import (
    BARE,
    COMPONENTS,
    bare,
    captured,
    covariance_of,
    generated,
    race,
    stream,
    table,
    verdict,
)
from workflows.benchmarks.learning import intelex


def exact_fit():
    X, pca = generated(100_000, 3000), HybridPCA(COMPONENTS)
    double, lazy = X.astype(np.float64), da.from_array(X, chunks=(10_000, -1), name=False)
    peer, panes = PCA(COMPONENTS, svd_solver="covariance_eigh"), partial(stream, X, Window("5min", "1min"), 256, 20_000)
    rates = race(
        {
            BARE: bare(X[:40_000]),
            "NumPy": (len(X), lambda: pca.fit(X).model_),
            "Dask": (len(X), lambda: pca.fit(lazy).model_),
            "NumPy, float64": (len(X), lambda: HybridPCA(COMPONENTS).fit(double).model_),
            "stream of five panes, 20,000 rows a slide": (8 * len(X), partial(panes, passes=8)),
            "scikit-learn PCA refitted at each slide": (20_000, partial(peer.fit, X)),
        },
        rounds=1,
    )
    table("Exact fits of 100,000 rows, 3,000 float32 features", rates, BARE)
    _, numpy_fit, dask_fit, double_fit, window, refit = rates.values()
    verdict("NumPy", numpy_fit / rates[BARE], 0.85)
    verdict("Dask", dask_fit / rates[BARE], 0.85)
    verdict("float32 to float64", numpy_fit / double_fit, 1.8)
    print(
        f"- float32 misses {1 - captured(pca.model_, covariance_of(double)):.0e} of the variance that float64 captures"
    )
    verdict("Five panes to refitting", window / refit, 6)


def narrow_stream():
    X = generated(2_000_000, 128)
    ours = partial(stream, X, Window("1min"), 4096, 500_000, passes=5)
    rates = race(
        {
            BARE: bare(X[:400_000]),
            "hybridpca, embedded cluster": (5 * len(X), ours),
            "hybridpca, in process": (5 * len(X), partial(ours, embedded=False)),
            "scikit-learn-intelex": (5 * len(X), partial(intelex, X, 4096, passes=5)),
        }
    )
    table("Learning 128 float32 features from 4,096-row batches", rates, "scikit-learn-intelex")
    verdict("Embedded cluster", rates["hybridpca, embedded cluster"] / rates["scikit-learn-intelex"], 2)


def scoring():
    X = generated(50_000, 3000)
    model, peer = HybridPCA(COMPONENTS).fit(X[:10_000]).model_, PCA(COMPONENTS, random_state=0).fit(X[:2000])
    weights = np.ascontiguousarray(model.components.T, np.float32)

    def peer_score(rows):
        projected = peer.transform(rows)
        return ((rows - peer.inverse_transform(projected)) ** 2).sum(1), (projected**2 / peer.explained_variance_).sum(
            1
        )

    def one_by_one(score):
        return 2000, lambda: [score(X[row : row + 1]) for row in range(2000)]

    whole = {
        "bare `X @ W`": partial(np.matmul, X, weights),
        "hybridpca": partial(model.score, X),
        "scikit-learn": partial(peer_score, X),
    }
    rates = race({name: (len(X), job) for name, job in whole.items()})
    table("Projection with SPE and T2, 3,000 float32 features", rates, "bare `X @ W`")
    verdict("To the bare product", rates["hybridpca"] / rates["bare `X @ W`"], 0.7)
    verdict("To scikit-learn", rates["hybridpca"] / rates["scikit-learn"], 15)
    rates = race({"hybridpca": one_by_one(model.score), "scikit-learn": one_by_one(peer_score)})
    table("The same, one row at a time", rates, "scikit-learn")
    verdict("To scikit-learn", rates["hybridpca"] / rates["scikit-learn"], 5)


def warm_solve():
    X, spec = generated(40_000, 3000), PCASpec(COMPONENTS)
    for dtype in (np.float32, np.float64):
        before, now = (summarise(rows.astype(dtype)) for rows in np.split(X, 2))
        matrix, previous = now.matrix().astype(dtype), solve_whole(before, spec)
        top = partial(scipy.linalg.eigh, matrix, subset_by_index=(3000 - COMPONENTS, 2999))
        rates = race({"hybridpca": (1, partial(solve_whole, now, spec, previous)), "SciPy `eigh`": (1, top)})
        table(
            f"Solving the next of two windows with no rows in common, {dtype.__name__}",
            rates,
            "SciPy `eigh`",
            "Solves a second",
        )
        verdict("To SciPy", rates["hybridpca"] / rates["SciPy `eigh`"], 4)
