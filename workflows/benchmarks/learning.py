"""Exact learning from micro-batches, against the hardware's limit and the streaming peers."""

from functools import partial

import dask.array as da
from dask_ml.decomposition import PCA as DaskPCA
from sklearn.decomposition import PCA, IncrementalPCA

from hybridpca import Window
from workflows.benchmarks.harness import BARE, COMPONENTS, bare, generated, peak_growth, race, stream, table, verdict


def incremental(kind, X, batch_rows, passes=1):
    pca = kind(COMPONENTS)
    for start in passes * list(range(0, len(X), batch_rows)):
        pca.partial_fit(X[start : start + batch_rows])
    return pca.components_


def intelex(X, batch_rows, passes=1):
    from sklearnex.preview.decomposition import IncrementalPCA

    return incremental(IncrementalPCA, X, batch_rows, passes)


def exact_stream():
    for width, rows in ((1200, 600_000), (3000, 300_000)):
        X, ours = generated(rows, width), "hybridpca, embedded cluster, tumbling"
        few, some = X[: rows // 15], X[:100_000]
        jobs = {
            BARE: bare(some),
            ours: (rows, partial(stream, X, Window("1min"))),
            "hybridpca, embedded cluster, five panes": (rows, partial(stream, X, Window("5min", "1min"))),
            "hybridpca, in process, tumbling": (rows, partial(stream, X, Window("1min"), embedded=False)),
        }
        # Small batches are slow enough that fewer rows do, and the one final solve is then a small share.
        for batch_rows, part in ((256, X[:1280]), (4096, few), (25_000, some), (100_000, X)):
            name = f"scikit-learn-intelex, batches of {batch_rows:,}"
            jobs[name] = (len(part), partial(intelex, part, batch_rows))
        jobs["scikit-learn IncrementalPCA, batches of 4,096"] = (
            8192,
            partial(incremental, IncrementalPCA, X[:8192], 4096),
        )
        jobs["scikit-learn PCA, one batch"] = (
            len(some),
            partial(PCA(COMPONENTS, svd_solver="covariance_eigh").fit, some),
        )
        lazy = da.from_array(few, chunks=(10_000, -1), name=False)
        jobs["dask-ml PCA, randomized"] = (len(few), partial(DaskPCA(COMPONENTS, svd_solver="randomized").fit, lazy))
        # The far slower contenders need no second round.
        rates = race(jobs, rounds=1)
        close = {name: jobs[name] for name in (BARE, ours, "scikit-learn-intelex, batches of 100,000")}
        rates |= {name: max(rate, rates[name]) for name, rate in race(close, rounds=1).items()}
        table(f"Learning {width:,} float32 features from 256-row micro-batches", rates, BARE)
        verdict("To the bare product", rates[ours] / rates[BARE], 0.75)
        best = max(rate for name, rate in rates.items() if "intelex" in name)
        verdict("To scikit-learn-intelex at its best batch size", rates[ours] / best, 2)


def memory():
    X = generated(50_000, 1200)
    print("\n### Peak memory, 1,200 float32 features, five panes\n\n| Rows | Peak growth, MB |\n| ---: | ---: |")
    for passes in (10, 30, 60):
        with peak_growth() as peak:
            stream(X, Window("5min", "1min"), passes=passes)
        print(f"| {passes * len(X):,} | {peak[0] / 1e6:,.0f} |", flush=True)
