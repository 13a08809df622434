import re
from contextlib import contextmanager
from functools import cache

from hybridpca import HybridPCA
from tests.jobs import Job
from tests.support import correlated

X = correlated(200, 6)


@cache
def fitted(seed, width=6):
    return HybridPCA(2).fit(correlated(300, width, seed, offset=seed)).model_


@contextmanager
def served(folder, store, *options, port=0, env=None):
    """A `hybridpca serve`, with its `url`."""
    with Job(folder, "serve", store, "--port", port, *options, env=env) as job:
        job.says("Serving")
        job.url = re.search(r"grpc://[\d.:]+", job.said)[0]
        yield job
