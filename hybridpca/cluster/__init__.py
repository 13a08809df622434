"""Where the work runs: routing, workers, and covariance on Dask arrays."""
