"""Shapes, layouts and interfaces that nothing was tuned for."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from sklearn.decomposition import PCA

from hybridpca import HybridPCA, Window
from workflows.benchmarks.harness import START, generated, process_cluster, race, seconds, stream, table, verdict


def shapes():
    print("\n### Rows a second by shape\n")
    print("| Input | bare `X.T @ X` | scikit-learn `fit` | `fit` | `score` | streamz, batches of 1 | 37 | 100,000 |")
    print("| --- |" + " ---: |" * 7)
    inputs = {f"{width} features": partial(generated, rows, width) for width, rows in ((8, 4_000_000), (52, 2_000_000))}
    medium = partial(generated, 200_000, 590)
    inputs |= {
        "590 features": medium,
        "590, float64": partial(medium, np.float64),
        "590, Fortran order": lambda: np.asfortranarray(medium()),
        "590, data frame": lambda: pd.DataFrame(medium()).add_prefix("f"),
        "8,000 features": partial(generated, 30_000, 8000),
    }
    for name, make in inputs.items():
        X = make()
        values, count = np.asarray(X), min(50, X.shape[1] // 2)
        pca = HybridPCA(count).fit(X[:1000])
        whole = [
            partial(np.matmul, values.T, values),
            partial(PCA(count).fit, X),
            partial(pca.fit, X),
            partial(pca.model_.score, X),
        ]
        jobs = [(len(X), job) for job in whole]
        for batch_rows in (1, 37, 100_000):
            part = X[: 3000 * batch_rows]
            jobs.append((len(part), partial(stream, part, Window("1min"), batch_rows, 500_000)))
        rates = race(dict(enumerate(jobs)), rounds=1)
        print(f"| {name} | {' | '.join(f'{rate:,.0f}' for rate in rates.values())} |", flush=True)


def python(*arguments):
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)


def write_files(folder: Path, rows: int, width: int, suffixes: list[str]) -> None:
    columns = dict(zip((f"f{index}" for index in range(width)), generated(rows, width).T, strict=True))
    whole = pa.table({"time": START + np.arange(rows) * np.timedelta64(600_000_000 // rows, "us"), **columns})
    for suffix in suffixes:
        write = pyarrow.csv.write_csv if suffix == "csv" else partial(pq.write_table, row_group_size=10_000)
        write(whole, folder / f"rows.{suffix}")


def commands():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_files(folder, 500_000, 200, ["csv", "parquet"])
        shared = ["--time-column", "time", "--store", folder / "store"]
        out, count = ["--out", folder / "out.parquet"], ["--components", 20]
        print("\n### Seconds for a command on 500,000 rows of 200 features, start-up included\n")
        print("| | pyarrow reads it | `fit` | `run`, 10 windows | `score` |\n| --- | ---: | ---: | ---: | ---: |")
        for suffix, read in (("csv", "csv.read_csv"), ("parquet", "parquet.read_table")):
            path = folder / f"rows.{suffix}"
            times = [seconds(partial(python, "-c", f"from pyarrow import {suffix}; {read}({str(path)!r})"))]
            for words in (["fit", *count], ["run", "--window", "1min", *count, *out], ["score", *out]):
                times.append(seconds(partial(python, "-m", "hybridpca", *words, path, *shared)))
            print(
                f"| {suffix}, {path.stat().st_size / 1e6:,.0f} MB | {' | '.join(f'{t:.1f}' for t in times)} |",
                flush=True,
            )
        consumer = f"import hybridpca; m = hybridpca.load_model({str(folder / 'store')!r}); m.score(m.mean)"
        for label, words in (
            ("`hybridpca --help`", ["-m", "hybridpca", "--help"]),
            ("A consumer's first score", ["-c", consumer]),
        ):
            print(f"\n- {label}: {min(seconds(partial(python, *words)) for _ in range(3)):.2f} s", end="")
        print()


def processes():
    with tempfile.TemporaryDirectory() as name:
        write_files(Path(name), 300_000, 3000, ["parquet"])
        fit, rates = (
            ["-m", "hybridpca", "fit", f"{name}/rows.parquet", "--components", 50, "--store", f"{name}/store"],
            {},
        )
        for label, workers in (("one process", 1), ("two processes", 2)):
            with process_cluster(workers) as client:
                rates |= race({label: (300_000, partial(python, *fit, "--scheduler", client.scheduler.address))}, 2)
    table("`hybridpca fit` on Parquet, 3,000 float32 features, start-up included", rates, "one process")
    verdict("Two to one", rates["two processes"] / rates["one process"], 1.7)
