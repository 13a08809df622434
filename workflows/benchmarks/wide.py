"""20,000 features on two worker processes, neither of which could hold the 3.2 GB covariance."""

import os
import time

import dask.array as da
import numpy as np
import streamz

from hybridpca import HybridPCA, Window
from workflows.benchmarks.harness import peak_growth, process_cluster

WIDTH, CAUSES, BLOCK, BLOCKS = 20_000, 20, 1000, 21
STRENGTHS = np.linspace(40, 10, CAUSES, dtype=np.float32)


def block(index: int) -> np.ndarray:
    directions = np.linalg.qr(np.random.default_rng(0).standard_normal((WIDTH, CAUSES), np.float32))[0].T
    rng = np.random.default_rng([1, index])
    rows = rng.standard_normal((BLOCK, WIDTH), np.float32)
    rows += rng.standard_normal((BLOCK, CAUSES), np.float32) * STRENGTHS @ directions
    return rows


def fit_array(client):
    chunks = ((BLOCK,) * BLOCKS, (WIDTH,))
    X = da.map_blocks(lambda block_id: block(block_id[0]), chunks=chunks, meta=np.empty((0, 0), np.float32))
    return HybridPCA(CAUSES).fit(X).model_


def fit_stream(client):
    source = streamz.Stream()
    with source.rescale(1, client).windowed_pca(CAUSES, Window(f"{BLOCK * BLOCKS}rows"), chunk_size=2500) as node:
        models = node.sink_to_list()
        for index in range(BLOCKS):
            source.emit(block(index))
    return models[0]


def very_wide():
    print("\n### 21,000 rows of 20,000 float32 features, two workers limited to 3 GB each\n")
    print("| | Seconds | Peak growth of a worker, GB | Of the driver, GB | Residual |\n| --- |" + " ---: |" * 4)
    for name, job in (("`fit`, Dask array", fit_array), ("streamz", fit_stream)):
        with process_cluster(2, "3GB") as client:
            first, second = client.run(os.getpid).values()
            with peak_growth(first) as one, peak_growth(second) as other, peak_growth() as driver:
                began = time.perf_counter()
                model = job(client)
                seconds = time.perf_counter() - began
        np.testing.assert_allclose(model.explained_variance, STRENGTHS**2 + 1, rtol=0.06)
        peaks = f"{max(one + other) / 1e9:.1f} | {driver[0] / 1e9:.1f}"
        print(f"| {name} | {seconds:.0f} | {peaks} | {model.convergence.residual:.0e} |", flush=True)
