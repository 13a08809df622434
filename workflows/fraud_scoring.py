"""Reduce generated payments from 1,200 features to 50, and flag the planted frauds as they pass.

python workflows/fraud_scoring.py
"""

import time

import numpy as np
import streamz

from hybridpca import Batch, HybridPCA, Window

FEATURES, HABITS, BATCH_ROWS, BATCHES, FRAUD_SHARE = 1200, 50, 500, 120, 0.002


def main() -> None:
    rng = np.random.default_rng(0)
    habits = rng.standard_normal((HABITS, FEATURES), np.float32) / np.sqrt(HABITS, dtype=np.float32)

    def payments(count: int) -> np.ndarray:
        # Customers differ in how erratic they are, which gives heavy tails.
        noise = rng.lognormal(-1.2, 0.15, (count, 1)) * rng.standard_normal((count, FEATURES))
        return (rng.standard_normal((count, HABITS)) @ habits + noise).astype(np.float32)

    history = HybridPCA(HABITS, standardize=True).fit(payments(20_000)).model_
    frauds, sent = rng.random(BATCHES * BATCH_ROWS) < FRAUD_SHARE, []
    source = streamz.Stream()
    with source.rescale().windowed_pca(
        HABITS, Window("20000rows"), standardize=True, monitor=True, init=history
    ) as node:
        # scores.components has the 50 features for a model downstream, and scores.top_features the reasons.
        heard = node.scores.map(lambda scores: (time.monotonic(), scores.ids[scores.alarm])).sink_to_list()
        for ids in np.split(np.arange(len(frauds)), BATCHES):
            rows = payments(BATCH_ROWS)
            # A fraud is ordinary but for 40 features, which fit no customer's habits.
            for row in np.flatnonzero(frauds[ids]):
                rows[row, rng.choice(FEATURES, 40, replace=False)] += rng.normal(0, 2.5, 40)
            sent.append(time.monotonic())
            source.emit(Batch(rows, ids=ids))

    alarms = np.isin(np.arange(len(frauds)), np.concatenate([ids for _, ids in heard]))
    delays = [when - sent[row // BATCH_ROWS] for when, ids in heard for row in ids]
    print(f"Detected: {alarms[frauds].mean():.1%} of {frauds.sum()} frauds")
    print(f"False alarms: {alarms[~frauds].mean():.2%}")
    print(f"Median delay from emit to alarm: {1000 * np.median(delays):.0f} ms")


if __name__ == "__main__":
    main()
