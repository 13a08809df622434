"""Each pair of features works together. A few seeded jobs cover all the pairs, and pandas gives the answers."""

import random
from itertools import combinations, product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from hybridpca import HybridPCAError
from hybridpca.core import accuracy
from hybridpca.store.snapshots import Store
from hybridpca.stream.recovery import Keeper
from tests.support import command, seconds

BOTH = (False, True)
CHOICES = {
    "solver": ("exact", "sketch"),
    "window": ("tumbling", "sliding", "count"),
    "decay": (0, 0.5),
    "lags": (0, 1),
    **dict.fromkeys(("gaps", "categories", "keys", "alarms", "resume", "cluster", "followed"), BOTH),
}
WINDOWS = {"tumbling": ["1200s"], "sliding": ["1200s", "--slide", "600s"], "count": ["1200rows", "--slide", "600rows"]}
ROWS, SPIKES, SENSORS = 7200, [4000, 5501], list("abcdef")


def pairs_in(job):
    return set(combinations(job.items(), 2))


def covering_jobs(seed):
    every = [dict(zip(CHOICES, values, strict=True)) for values in product(*CHOICES.values())]
    rng, left, jobs = random.Random(seed), set().union(*map(pairs_in, every)), []
    while left:
        jobs.append(max(rng.sample(every, 200), key=lambda job: len(pairs_in(job) & left)))
        left -= pairs_in(jobs[-1])
    return jobs


def rows_for(job):
    rng, numbers = np.random.default_rng(0), np.arange(ROWS)
    X = rng.normal(size=(ROWS, 2)) * [3, 2] @ np.linalg.qr(rng.normal(size=(6, 2)))[0].T + rng.normal(0, 0.2, (ROWS, 6))
    X += 100 + 20 * (numbers[:, None] % 2) * job.keys
    if job.gaps:
        X[:, 1:][rng.random((ROWS, 5)) < 0.02] = np.nan
    X[SPIKES, 0] += 30 * job.alarms
    frame = pd.DataFrame(X, columns=SENSORS).assign(time=seconds(numbers), id=numbers)
    frame = frame.assign(mode=rng.choice(["on", "off"], ROWS)) if job.categories else frame
    return frame.assign(machine=numbers % 2) if job.keys else frame


def run(job, frame, monkeypatch):
    words = ["monitor" if job.alarms else "run", "in", "--store", "store", "--out", "out.parquet", "--id-column", "id"]
    words += ["--window", *WINDOWS[job.window], "--components", 2 * (job.lags + 1), "--no-standardize"]
    words += ["--solver", job.solver, "--accuracy", 0.9, "--decay", job.decay, "--lags", job.lags]
    words += ["--workers", 2 * job.cluster, *["--model-per", "machine"] * job.keys]
    words += ["--follow", "--until-caught-up"] * job.followed
    Path("in").mkdir()
    frame[:3300].to_parquet("in/1.parquet")
    if job.resume and job.followed:
        command(*words)
    frame[3300:].to_parquet("in/2.parquet")
    if job.resume and not job.followed:
        publish = Store.publish

        def crash_at_the_third(store, *model):
            if store.latest() == 2:
                raise OSError("planted")
            return publish(store, *model)

        with monkeypatch.context() as patch, pytest.raises((OSError, HybridPCAError), match="planted"):
            patch.setattr(Keeper, "due", True)
            patch.setattr(Store, "publish", crash_at_the_third)
            command(*words)
    said = command(*words)
    # A job with keys on files starts over.
    assert ("Going on from the checkpoint" in said) == (job.resume and (job.followed or not job.keys))


def features_of(rows, model):
    plain = pd.get_dummies(rows, columns=["mode"] * ("mode" in rows), prefix_sep="=", dtype=float)
    plain = plain.reindex(columns=model.feature_names, fill_value=0.0)
    return pd.concat([plain.shift(lag) for lag in range(model.lags + 1)], axis=1, ignore_index=True)


def check_models(job, rows, output, models):
    features, place = features_of(rows, models[0]), rows.time if job.window != "count" else np.arange(len(rows))
    learned = (np.arange(len(rows)) >= job.lags) & ~(output.alarm if job.alarms else np.zeros(len(rows), bool))
    ends, exact = [model.window_end for model in models], job.solver == "exact" and not (job.gaps or job.alarms)
    assert len(set(np.diff(ends))) == 1 and len(ends) >= 5
    mean = covariance = None
    for model in models:
        window = features[learned & (model.window_start <= place) & (place < model.window_end)]
        new_mean, new = window.mean().to_numpy(), window.cov().to_numpy()
        if job.decay and mean is not None:
            new = (covariance + new) / 2 + np.outer(new_mean - mean, new_mean - mean) / 4
            new_mean = (mean + new_mean) / 2
        mean, covariance = new_mean, new
        best = np.linalg.eigvalsh(covariance)[::-1][: model.n_components]
        assert job.decay or model.n_samples == pytest.approx(len(window), rel=0.03 * job.alarms)
        np.testing.assert_allclose(model.mean, mean, atol=0.1 if job.alarms else 0.01 if job.gaps else 1e-9)
        assert np.trace(model.components @ covariance @ model.components.T) > 0.98 * best.sum()
        if job.solver == "exact":
            np.testing.assert_allclose(model.explained_variance, best, rtol=1e-9 if exact and not job.decay else 0.06)


def check_scores(rows, output, models):
    for model in models:
        scored = (output.model_version == model.version).to_numpy()
        expected = model.score(rows)
        np.testing.assert_allclose(output.filter(regex=r"^pc\d")[scored], expected.components[scored], atol=1e-7)
        np.testing.assert_allclose(output.spe[scored], expected.spe[scored], rtol=1e-6)
    assert set(output.model_version) <= {0, *(model.version for model in models)}


@pytest.mark.parametrize(
    "job",
    covering_jobs(seed=0),
    ids=lambda job: "-".join(f"{v}" if isinstance(v, str) else n for n, v in job.items() if v),
)
def test_pairs(job, in_folder, monkeypatch):
    job = SimpleNamespace(**job)
    # So that a sketch has fewer rows than a window.
    monkeypatch.setattr(accuracy, "_LEAST_BUDGET", 300)
    run(job, frame := rows_for(job), monkeypatch)
    output = pd.read_parquet("out.parquet")
    assert output.id.astype(int).tolist() == list(range(ROWS)) and output.model_version.any()
    for key in (0, 1) if job.keys else (None,):
        store, own = Store("store").of_key(key), slice(key, None, 1 + job.keys)
        models = [store.read(version).model for version in store.versions()]
        check_models(job, frame[own], output[own], models)
        check_scores(frame[own], output[own], models)
    if job.alarms:
        assert output.top_features[SPIKES].str.startswith("a").all() and output.alarm.mean() < 0.04
