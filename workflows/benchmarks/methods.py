"""Hashing and t-SNE against their peers, and the four ways to reduce rows against each other."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from openTSNE import TSNE
from scipy.spatial.distance import pdist
from sklearn.datasets import load_digits
from sklearn.manifold import trustworthiness
from sklearn.random_projection import GaussianRandomProjection

from hybridpca import HybridPCA, Window, save_model
from workflows.benchmarks.harness import COMPONENTS, generated, race, stream, table, verdict


def distance_error(rows, reduced) -> float:
    return float(np.sqrt(np.mean((pdist(reduced) / pdist(rows) - 1) ** 2)))


def hashing():
    X = generated(100_000, 3000)
    ours, peer = HybridPCA(128, method="hashing").fit(X), GaussianRandomProjection(128, random_state=0).fit(X)
    rates = race({"hybridpca": (len(X), partial(ours.transform, X)), "Gaussian": (len(X), partial(peer.transform, X))})
    table("Random projection of 3,000 float32 features to 128 columns", rates, "Gaussian")
    verdict("To scikit-learn", rates["hybridpca"] / rates["Gaussian"], 5)
    errors = (distance_error(X[:1000], reducer.transform(X[:1000])) for reducer in (ours, peer))
    print("- Error of distances: {:.1%}, and {:.1%} for scikit-learn".format(*errors))


def tsne():
    digits = load_digits().data
    for name, (seen, unseen) in {
        "3,000 Gaussian features": np.split(generated(4000, 3000), 2),
        "handwritten digits": (digits[::2], digits[1::2]),
    }.items():
        model = HybridPCA(COMPONENTS, method="tsne").fit(seen).model_
        reduced, peer = (unseen - model.mean) @ model.components.T, TSNE(n_jobs=-1, random_state=0).fit(model.anchors)
        # openTSNE is given the rows already reduced.
        jobs = {"hybridpca": partial(model.transform, unseen), "openTSNE": partial(peer.transform, reduced)}
        rates = race({label: (len(unseen), job) for label, job in jobs.items()})
        table(f"Placing rows on a t-SNE map of {len(seen):,}: {name}", rates, "openTSNE")
        verdict("To openTSNE", rates["hybridpca"] / rates["openTSNE"], 10)
        ours, theirs = (trustworthiness(reduced, job(), n_neighbors=10) for job in jobs.values())
        verdict(f"Trustworthiness ({ours:.3f}) less openTSNE's ({theirs:.3f})", ours - theirs, -0.02)


def methods():
    X = generated(300_000, 3000)
    print("\n### A scored stream of 3,000 float32 features, 300,000 rows to a model\n")
    print("| Method | Rows a second | Error of distances | Trustworthiness | Snapshot, kB |\n| --- |" + " ---: |" * 4)
    for name, options in {
        "PCA": {},
        "PCA, sketch": {"solver": "sketch"},
        "t-SNE, sketch": {"method": "tsne", "solver": "sketch"},
        "Hashing": {"method": "hashing"},
    }.items():
        models, passes = [], 4 if options else 1
        job = partial(stream, X, Window("1min"), 256, len(X), scored=True, passes=passes, **options)
        rate = race({name: (passes * len(X), lambda job=job, models=models: models.extend(job()))}, 1)[name]
        rows, reduced = X[:2000], models[-1].transform(X[:2000])
        error = "" if "t-SNE" in name else f"{distance_error(rows, reduced):.0%}"
        with tempfile.TemporaryDirectory() as folder:
            save_model(models[-1], folder)
            size = next(Path(folder).glob("models/*")).stat().st_size
        trust = trustworthiness(rows, reduced, n_neighbors=10)
        print(f"| {name} | {rate:,.0f} | {error} | {trust:.2f} | {size / 1000:,.0f} |", flush=True)
