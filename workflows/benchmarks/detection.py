"""Detection and false alarms on public and generated data. No setting is chosen for a single file or fault."""

import os
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.signal
import streamz

from hybridpca import HybridPCA, Window
from hybridpca.cli.main import cli
from workflows.benchmarks.harness import verdict

PUBLISHED = [49, 799, 790, 103, 800, 269, 800, 800, 784, 67, 484, 631, 793, 763, 800, 113, 442, 762, 724, 337, 507, 417]
FAULT_ROW = 160
SKAB_LAGS = 20


def data(name: str) -> Path:
    return Path(os.environ["HYBRIDPCA_SHARED"]) / "data" / name


def run(command: str, rows: np.ndarray, folder: Path, *options) -> pd.DataFrame | None:
    """A command on `rows`, with its store in `folder`. Returns its output."""
    np.save(folder / "rows.npy", rows)
    out = [] if command == "fit" else ["--out", folder / "out.parquet"]
    words = [command, folder / "rows.npy", "--store", folder / "store", "--workers", 0, *out, *options]
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        cli.main(list(map(str, words)), standalone_mode=False)
    return pd.read_parquet(out[1]) if out else None


def f1_and_false_alarms(alarms: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    return 2 * (alarms & labels).sum() / (alarms.sum() + labels.sum()), alarms[~labels].mean()


def plant() -> tuple[np.ndarray, list[np.ndarray]]:
    folder = data("tennessee_eastman")
    return np.loadtxt(folder / "d00.dat").T, [np.loadtxt(folder / f"d{fault:02}_te.dat") for fault in range(22)]


def textbook_counts(folder: Path) -> list[int]:
    (normal, tests), columns = plant(), np.r_[:22, 41:52]
    run("fit", normal[:, columns], folder, "--components", 9, "--limits", "textbook")
    return [int(run("score", rows[:, columns], folder).alarm[FAULT_ROW:].sum()) for rows in tests]


def plant_defaults(folder: Path) -> tuple[float, float]:
    normal, tests = plant()
    run("fit", normal, folder)
    alarms = [run("score", rows, folder).alarm for rows in tests]
    return np.mean([alarm[FAULT_ROW:].mean() for alarm in alarms[1:]]), alarms[0].mean()


def plant_monitored(folder: Path, *slide) -> float:
    normal, tests = plant()
    outputs = (
        run("monitor", np.vstack([normal, tests[f]]), folder, "--window", "500rows", *slide) for f in (1, 2, 4, 7)
    )
    return min(output.alarm[len(normal) + FAULT_ROW :].mean() for output in outputs)


def skab(folder: Path) -> tuple[float, float]:
    alarms, labels = [], []
    for path in sorted(data("skab").glob("*/[0-9]*.csv")):
        table = pd.read_csv(path, sep=";")
        rows = table.drop(columns=["datetime", "anomaly", "changepoint"]).to_numpy()
        run("fit", rows[:400], folder, "--lags", SKAB_LAGS)
        alarms.append(run("score", rows[400:], folder).alarm)
        labels.append(table.anomaly[400:] > 0)
    return f1_and_false_alarms(np.concatenate(alarms), np.concatenate(labels))


def smd(folder: Path) -> np.ndarray:
    """F1 and false alarms of each machine."""
    results, options = [], ["--window", "10080rows", "--slide", "360rows", "--accept-after", "1440rows"]
    for machine in map(np.load, sorted(data("smd").glob("*.npz"))):
        alarms = run("monitor", np.vstack([machine["train"], machine["test"]]), folder, *options).alarm
        results.append(f1_and_false_alarms(alarms.to_numpy()[len(machine["train"]) :], machine["label"] > 0))
    return np.array(results)


def steady_rows(kind: str, count: int, width: int, seed: int = 0) -> np.ndarray:
    rng = np.random.default_rng(seed)
    values = rng.standard_normal((count, width + 5), np.float32)
    if kind == "heavy-tailed":
        values /= np.sqrt(rng.chisquare(3, (count, 1)))
    if kind == "autocorrelated":
        values = scipy.signal.lfilter([1], [1, -0.9], values, axis=0)
    return values[:, :5] @ rng.standard_normal((5, width), np.float32) + values[:, 5:] / 2


def steady_rates(kind: str, width: int, window: int, windows: int = 200, **options) -> tuple[float, float]:
    """The share of rows that alarm in the first and in the last fifth of a monitored stream."""
    source = streamz.Stream()
    with source.windowed_pca(5, Window(f"{window}rows"), standardize=True, **{"monitor": True, **options}) as node:
        alarms = node.scores.map(lambda scores: scores.alarm).sink_to_list()
        for batch in np.split(steady_rows(kind, (windows + 1) * window, width), windows + 1):
            source.emit(batch)
    first, *_, last = np.array_split(np.concatenate(alarms)[window:], 5)
    return first.mean(), last.mean()


def biased_sensor_first() -> float:
    """The share of rows, each with another of 2,000 sensors biased by three of its deviations, that rank it first."""
    normal, rows = np.split(steady_rows("Gaussian", 8000, 2000), [6000])
    model = HybridPCA(5, standardize=True).fit(normal).model_
    return (model.contributions(rows + 3 * np.diag(model.scale)).argmax(axis=1) == np.arange(2000)).mean()


def detection():
    if "HYBRIDPCA_SHARED" not in os.environ:
        print("\n### Detection was not measured\n\nSet HYBRIDPCA_SHARED to the folder that has the public data.")
        return
    print("\n### Detection, in percent\n")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        same = sum(ours == theirs for ours, theirs in zip(textbook_counts(folder), PUBLISHED, strict=True))
        verdict("Tennessee Eastman, counts equal to the published ones", same, len(PUBLISHED))
        detected, false = plant_defaults(folder)
        verdict("Tennessee Eastman, mean detection", 100 * detected, 80)
        verdict("Tennessee Eastman, false alarms", 100 * false, 3, most=True)
        for label, slide in (("tumbling", []), ("sliding by 50", ["--slide", "50rows"])):
            verdict(f"Faults 1, 2, 4 and 7 monitored, {label}, the least", 100 * plant_monitored(folder, *slide), 99)
        for label, (f1, false), least, most in (("SKAB", skab(folder), 80, 26.6), ("SMD", smd(folder).mean(0), 45, 5)):
            verdict(f"{label}, F1", 100 * f1, least)
            verdict(f"{label}, false alarms", 100 * false, most, most=True)
    for kind in ("Gaussian", "heavy-tailed", "autocorrelated"):
        for width in (30, 400):
            rates = 100 * np.array(steady_rates(kind, width, 2000))
            met = "met" if 0.5 <= rates.min() <= rates.max() <= 2 else "MISSED"
            print(f"- Steady, {kind}, {width} features, first and last fifth: {rates.round(2)}, target 0.5 to 2: {met}")
    verdict("One biased sensor among 2,000 ranked first", 100 * biased_sensor_first(), 100)
