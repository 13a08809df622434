"""Fit a Dask array on a cluster, reduce it lazily, and publish the model.

python workflows/dask_cluster_job.py STORE [--scheduler tcp://host:8786]
"""

import argparse
from contextlib import ExitStack

import dask.array as da
from distributed import Client, LocalCluster

from hybridpca import HybridPCA, save_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", help="a folder, or a URL such as s3://bucket/pca")
    parser.add_argument("--scheduler", help="by default, two worker processes start on this machine")
    options = parser.parse_args()

    with ExitStack() as stack:
        # Dask's own defaults open ports on every interface.
        loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
        cluster = options.scheduler or stack.enter_context(LocalCluster(n_workers=2, threads_per_worker=1, **loopback))
        stack.enter_context(Client(cluster))

        # Put your own data here, such as dask.dataframe.read_parquet(...).
        rng = da.random.default_rng(0)
        causes = rng.standard_normal((100_000, 20), chunks=(10_000, 20))
        X = causes @ rng.standard_normal((20, 300)) + 0.1 * rng.standard_normal((100_000, 300), chunks=(10_000, 300))

        pca = HybridPCA(n_components=20, standardize=True).fit(X)
        error = ((pca.inverse_transform(pca.transform(X)) - X) ** 2).mean().compute()

    print(save_model(pca.model_, options.store))
    print(f"Mean squared error after reducing {X.shape[1]} features to {pca.n_components_}: {error:.4f}")


if __name__ == "__main__":
    main()
