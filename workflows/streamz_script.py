"""Two partitions of sensor rows through rescale groups to snapshots.

python workflows/streamz_script.py STORE [--scheduler tcp://host:8786]
"""

import argparse

import numpy as np
import streamz

from hybridpca import Batch, Window


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", help="a folder, or a URL such as s3://bucket/pca")
    parser.add_argument("--scheduler", help="by default, an embedded cluster starts in this process")
    options = parser.parse_args()

    source = streamz.Stream()
    window = Window("5min", "1min", out_of_order="5s")
    node = source.rescale(partitions=2, scheduler=options.scheduler).windowed_pca(10, window, standardize=True)
    node.sink_to_snapshots(options.store)
    node.sink(print)
    scored = node.scores.map(len).sink_to_list()

    # Put your own source here. This one sends 50 rows a second, up to 3 s out of order, for ten minutes.
    rng = np.random.default_rng(0)
    mixing, start = rng.normal(size=(10, 100)), np.datetime64("2026-05-01T10:00:03", "ms")
    for second in range(597):
        rows = rng.normal(size=(50, 10)) @ mixing + 0.1 * rng.normal(size=(50, 100))
        times = start + (1000 * second - rng.integers(0, 3000, 50)).astype("timedelta64[ms]")
        source.emit(Batch(rows, times, partition=second % 2))
    node.flush()
    print(f"{node.counts}; {sum(scored)} rows scored")


if __name__ == "__main__":
    main()
