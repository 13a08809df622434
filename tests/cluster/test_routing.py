from collections import defaultdict

import numpy as np
import pytest
from distributed import WorkerPlugin

from hybridpca import Batch, Window, rescale_groups
from hybridpca.cluster.routing import make_router
from hybridpca.cluster.site import Site
from hybridpca.cluster.tally import Tally
from hybridpca.cluster.workers import LocalWorkers
from hybridpca.core.spec import PCASpec
from tests.support import assert_is_pca_of, correlated, pipeline

FLINK = {
    (2, 4): [[0, 1], [2, 3]],
    (2, 5): [[0, 1, 2], [3, 4]],
    (3, 7): [[0, 1, 2], [3, 4], [5, 6]],
    (4, 6): [[0, 1], [2], [3, 4], [5]],
    (4, 2): [[0], [0], [1], [1]],
    (5, 2): [[0], [0], [1], [1], [1]],
}


@pytest.mark.parametrize("counts", FLINK)
def test_flink_groups(counts):
    assert rescale_groups(*counts) == FLINK[counts]


def test_rescale_uses_every_worker_over_the_fewest_channels():
    for partitions in range(1, 33):
        for workers in range(1, 33):
            channels = [worker for group in rescale_groups(partitions, workers) for worker in group]
            assert len(channels) == max(partitions, workers)
            assert channels == sorted(channels) and set(channels) == set(range(workers))


def dealt(routing, partition, turns=4):
    router = make_router(routing, 2, ["host"] * 4)
    return [router.deal(partition, None) for _ in range(turns)]


def test_the_classic_demonstration():
    assert [dealt("rescale", 0), dealt("rescale", 1)] == [[0, 1, 0, 1], [2, 3, 2, 3]]
    assert sorted(dealt("rebalance", 0)) == sorted(dealt("rebalance", 1)) == [0, 1, 2, 3]
    assert np.bincount(dealt("shuffle", 0, 400)).min() > 70


def test_a_key_always_meets_the_same_worker():
    router, keys = make_router("key", 2, ["host"] * 4), np.arange(100)
    workers = router.deal(0, keys)
    assert set(workers) == {0, 1, 2, 3}
    np.testing.assert_array_equal(router.deal(1, keys[::-1].astype(np.int16)), workers[::-1])


class Recorder(WorkerPlugin):
    """Notes the first column of the rows that each worker summarises."""

    name = "recorder"

    def setup(self, worker):
        self.worker, worker.markers = worker, set()

    def transition(self, key, start, finish, **_):
        if finish == "executing" and str(key).startswith("summarise_block"):
            for dependency in self.worker.state.tasks[key].dependencies:
                if isinstance(rows := self.worker.data[dependency.key], np.ndarray):
                    self.worker.markers.update(rows[:, 0].tolist())


@pytest.mark.parametrize(
    ("routing", "expected"), [("rescale", [[0, 1], [2, 3]]), ("rebalance", [[0, 1, 2, 3], [0, 1, 2, 3]])]
)
def test_four_workers_run_the_blocks_of_their_own_partition(clients, routing, expected):
    client, X = clients(4), correlated(1600, 5)
    client.register_plugin(Recorder())
    source, node, models = pipeline(2, Window("800rows"), client, partitions=2, routing=routing)
    for index, batch in enumerate(np.split(X, 32)):
        batch[:, 0] = index % 2
        source.emit(Batch(batch, partition=index % 2))
    node.flush()
    markers = client.run(lambda dask_worker: dask_worker.markers)
    client.unregister_worker_plugin("recorder")
    ran_on = defaultdict(list)
    for worker, address in enumerate(sorted(markers)):
        for partition in markers[address]:
            ran_on[partition].append(worker)
    assert [ran_on[0], ran_on[1]] == expected
    assert_is_pca_of(models[1], X[800:])


def test_a_group_merges_at_home_before_it_meets_another():
    merges = []

    class Noting(LocalWorkers):
        def submit(self, task, *args, worker):
            if task.__name__ == "merge":
                merges.append((worker, [part.count for part in args]))
            return task(*args)

    tally = Tally(Site(Noting(), rescale_groups(2, 4), 3, PCASpec(2), panes=1))
    for worker, count in enumerate([1, 2, 4, 8]):
        tally.add(worker, correlated(count, 3), slice(None), count)
    tally.as_moments()
    assert merges == [(0, [1, 2]), (2, [4, 8]), (0, [3, 12])]
