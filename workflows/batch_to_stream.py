"""Fit history as a batch, and hand the model to a stream, which can then alarm from its first row.

python workflows/batch_to_stream.py STORE
"""

import argparse

import numpy as np
import streamz

from hybridpca import Batch, HybridPCA, Window, save_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", help="a folder, or a URL such as s3://bucket/pca")
    store = parser.parse_args().store
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(5, 60))

    def readings(count: int) -> np.ndarray:
        return rng.normal(size=(count, 5)) @ mixing + 0.1 * rng.normal(size=(count, 60))

    history = save_model(HybridPCA(5, standardize=True).fit(readings(50_000)).model_, store)
    print(history)

    source = streamz.Stream()
    with source.rescale().windowed_pca(5, Window("5000rows"), standardize=True, init=history) as node:
        node.sink_to_snapshots(store)
        node.sink(print)
        scored = node.scores.sink_to_list()
        for index in range(60):
            rows = readings(250)
            rows[0, 7] += 3 * (index == 0)
            source.emit(Batch(rows))
    print(f"The faulty first row: version {scored[0].model_version[0]}, alarm={scored[0].alarm[0]}")


if __name__ == "__main__":
    main()
