"""Large CSV files, gaps, and a model for each key."""

import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import scipy.sparse
import streamz
from sklearn.decomposition import PCA

from hybridpca import Batch, HybridPCA, Window
from tests.support import python
from workflows.benchmarks.harness import START, generated, peak_growth, race, seconds, table, verdict

WIDTH, KEYS = 50, 1000


def rows_table(X, order=None, **more):
    """A hundred rows a second."""
    times = START + (np.arange(len(X)) if order is None else order).astype("timedelta64[ms]") * 10
    return pa.table({"time": times.astype("datetime64[ms]"), **more, **{f"f{n}": x for n, x in enumerate(X.T)}})


def timed_python(*words):
    """Seconds, start-up included, and the peak memory in bytes."""
    began, job = time.perf_counter(), [sys.executable, *map(str, words)]
    with subprocess.Popen(job, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        with peak_growth(process.pid) as peak:
            said = process.stderr.read()
        assert process.wait() == 0, said
    return time.perf_counter() - began, peak[0]


def timed_command(*words):
    with tempfile.TemporaryDirectory() as store:
        return timed_python("-m", "hybridpca", *words, "--store", store)


def large_csv():
    print("\n### A CSV file of 50 features: seconds, start-up included, and peak memory\n")
    jobs = {"`fit`": ["fit"], "`run`": ["run", "--window", "30min"]}
    print("| | pyarrow reads it | `fit` | `run` | `run --out` |\n| --- |" + " ---: |" * 4)
    with tempfile.TemporaryDirectory() as folder:
        path, took = Path(folder, "rows.csv"), {}
        jobs["`run --out`"] = [*jobs["`run`"], "--out", Path(folder, "out.parquet")]
        for count, shuffled in ((420_000, False), (4_200_000, False), (420_000, True), (4_200_000, True)):
            order = np.random.default_rng(0).permutation(count) if shuffled else None
            pyarrow.csv.write_csv(rows_table(generated(count, WIDTH), order), path)
            read = partial(python, "-c", f"from pyarrow import csv; csv.read_csv({str(path)!r})")
            alone = min(seconds(read) for _ in range(2))
            own = {
                name: min(timed_command(*job, path, "--components", 10) for _ in range(2)) for name, job in jobs.items()
            }
            cells = " | ".join(f"{spent:.1f} ({peak / 1e6:,.0f} MB)" for spent, peak in own.values())
            print(
                f"| {path.stat().st_size / 1e6:,.0f} MB{', shuffled' * shuffled} | {alone:.1f} | {cells} |", flush=True
            )
            took[count, shuffled] = {"alone": alone} | {name: spent for name, (spent, _) in own.items()}
    print()
    for name in jobs:
        verdict(f"{name} to reading alone", took[4_200_000, False]["alone"] / took[4_200_000, False][name], 0.5)
    growth = took[4_200_000, True]["`run --out`"] / took[420_000, True]["`run --out`"]
    verdict("Ten times the shuffled rows take this many times as long", growth, 11, most=True)


def keyed_stream(X, keys, window, keyed, embedded):
    source = streamz.Stream()
    node = (source.rescale(1) if embedded else source).windowed_pca(10, window, model_per_key=keyed)
    sink, times = node.scores.sink(len), START + np.arange(len(X)).astype("timedelta64[ms]") * 10
    for start in range(0, len(X), 4096):
        rows = slice(start, start + 4096)
        source.emit(Batch(X[rows], times[rows], keys=keys[rows] if keyed else None))
    node.flush()
    sink.destroy()


def keys():
    count = 8_000_000
    X, machines = generated(count, WIDTH), np.random.default_rng(0).integers(KEYS, size=count)
    print(f"\n### Rows a second with {KEYS:,} keys of {WIDTH} features\n")
    print("| Job | Window | One model | A model for each key | Ratio |\n| --- | --- |" + " ---: |" * 3)

    def compare(name, window, one, each):
        one, each = count / one, count / each
        print(f"| {name} | {window} | {one:,.0f} | {each:,.0f} | {each / one:.2f} |", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        path, out = Path(folder, "rows.parquet"), ["--out", Path(folder, "out.parquet")]
        pq.write_table(rows_table(X, machine=machines), path, row_group_size=100_000, use_dictionary=["machine"])
        for job, window in (("run", "4000rows"), ("monitor", "4000rows"), ("run", "12h"), ("fit", None)):
            words = [job, path, "--components", 10, *(["--window", window, *out] if window else [])]
            spent = [timed_command(*words, option, "machine")[0] for option in ("--id-column", "--model-per")]
            compare(f"`{job}`", window or "", *spent)
    for window in ("4000rows", "12h"):
        # One narrow model is fastest without Dask.
        spent = [seconds(partial(keyed_stream, X, machines, Window(window), keyed, keyed)) for keyed in (False, True)]
        compare("streamz, scored", window, *spent)


def gaps():
    X = generated(200_000, 300)
    model, inputs = HybridPCA(20).fit(X).model_, {"complete": X}
    for share in (0.0001, 0.01, 0.1):
        inputs[f"{share:.2%} missing"] = np.where(np.random.default_rng(0).random(X.shape) < share, np.nan, X)
    fits = {name: (len(X), partial(HybridPCA(20).fit, rows)) for name, rows in inputs.items()}
    fits["pandas `cov`, 10% missing"] = 20_000, pd.DataFrame(inputs["10.00% missing"][:20_000]).cov
    table("Fitting 300 features", race(fits), "complete")
    table(
        "Scoring them", race({name: (len(X), partial(model.score, rows)) for name, rows in inputs.items()}), "complete"
    )
    for width, density in ((2000, 0.005), (100_000, 0.0002)):
        rows = scipy.sparse.random_array((200_000, width), density=density, format="csr", rng=0)
        rows = rows.multiply(1 / np.sqrt(np.arange(1, width + 1))).tocsr()
        solvers = ["arpack", *["covariance_eigh"] * (width < 10_000)]
        fits = {
            f"scikit-learn, {solver}": (200_000, partial(PCA(20, svd_solver=solver).fit, rows)) for solver in solvers
        }
        fits["hybridpca"] = 200_000, partial(HybridPCA(20).fit, rows)
        table(f"Sparse rows of {width:,} features, {density:.2%} stored", race(fits), "scikit-learn, arpack")
