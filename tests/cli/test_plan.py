import re

import pytest

from hybridpca import Window
from hybridpca.cluster.sizing import Costs, advise
from hybridpca.core.spec import PCASpec
from tests.support import ROOT, command, python

COSTS = Costs(summarise_a_row=1e-4, fold_a_row=1e-6, take_a_row=1e-6, solve=0.6)


@pytest.mark.parametrize(("solver", "partitions", "workers"), [("exact", 1, 16), ("exact", 6, 18), ("sketch", 6, 6)])
def test_workers_cover_the_load_in_even_groups(solver, partitions, workers):
    advice = advise(COSTS, 3000, PCASpec(50, solver=solver), partitions, Window("5min", "1min"), rate=100_000)
    assert advice.workers == workers


def test_a_slide_shorter_than_a_solve_is_pointed_out():
    said = command("plan", "--features", 600, "--window", "10ms", "--slide", "1ms", "--rate", 1e9)
    assert "Slide less often" in said and "Split the stream" in said


REAL_RUN = """
import numpy as np, streamz
from hybridpca import Window
from workflows.benchmarks.harness import peak_growth
X = np.random.default_rng(0).standard_normal((2000, 1200), np.float32) / np.arange(1, 1201, dtype=np.float32)
source = streamz.Stream()
node = source.rescale(1, workers=2).windowed_pca(20, Window("200000rows", "40000rows"))
with peak_growth() as peak, node:
    for _ in range(140):
        source.emit(X)
print(peak[0])
"""


@pytest.mark.slow
def test_the_memory_figure_is_that_of_a_real_run():
    window = ["--window", "200000rows", "--slide", "40000rows"]
    said = command("plan", "--features", 1200, "--components", 20, "--partitions", 2, *window, "--rate", 1000)
    workers, gigabytes = re.search(r"exact: (\d+) workers of one core and ([\d.]+) GB", said).groups()
    used = int(python("-c", REAL_RUN, cwd=ROOT).stdout)
    assert workers == "2" and 0.5 < used / (2e9 * float(gigabytes)) < 1.1
