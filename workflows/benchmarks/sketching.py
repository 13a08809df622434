"""The sketch solver, through each interface."""

from functools import partial

import dask.array as da

from hybridpca import HybridPCA, Window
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


def sketch():
    X, passes = generated(500_000, 3000), 8
    pca, lazy = HybridPCA(COMPONENTS, solver="sketch"), da.from_array(X, chunks=(10_000, -1), name=False)
    streamed = partial(stream, X, Window("1min"), rows_a_minute=len(X), passes=passes, solver="sketch")
    rates = race(
        {
            BARE: bare(X[:40_000]),
            "`fit`, Dask array": (len(X), lambda: pca.fit(lazy).model_),
            "`fit`": (len(X), lambda: pca.fit(X).model_),
            "streamz, learning": (passes * len(X), streamed),
            "streamz, learning and scoring": (passes * len(X), partial(streamed, scored=True)),
        },
        rounds=2,
    )
    table("Sketch: 3,000 float32 features, 500,000 rows to a model", rates, BARE)
    for name, target in (("`fit`", 18), ("streamz, learning", 14), ("streamz, learning and scoring", 8)):
        verdict(name, rates[name] / rates[BARE], target)
    covariance = covariance_of(X)
    for name, model in (("`fit`", pca.model_), ("the stream", streamed(passes=1)[0])):
        verdict(
            f"Percent captured by {name} (estimated {100 * model.accuracy:.2f})", 100 * captured(model, covariance), 99
        )
