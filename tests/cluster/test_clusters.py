import os
import signal
import time

import psutil
import pytest
import streamz
from distributed import Client, Scheduler, SpecCluster, Worker

from hybridpca import Batch, HybridPCAError, Window
from hybridpca.cluster.covariance import opaque, scatter_array
from hybridpca.cluster.workers import ClusterSpec
from hybridpca.core import blas_threads
from hybridpca.core.summarise import summarise
from hybridpca.core.tiling import Tiling
from tests.support import assert_is_pca_of, correlated, pipeline, process_cluster


def listening():
    return {port.laddr for port in psutil.Process().net_connections() if port.status == psutil.CONN_LISTEN}


def test_the_embedded_cluster_listens_on_loopback_only_and_leaves_nothing_behind():
    before, threads, X = listening(), blas_threads.current(), correlated(100, 4)
    source = streamz.Stream()
    node = source.rescale(2).windowed_pca(2, Window("100rows"))
    models = node.sink_to_list()
    assert {address.ip for address in listening() - before} == {"127.0.0.1"}
    assert blas_threads.current() == 1
    source.emit(Batch(X))
    node.flush()
    assert_is_pca_of(models[0], X)
    assert listening() == before and blas_threads.current() == threads


def test_workers_are_ordered_by_host():
    def options(host):
        return {"host": host, "dashboard": False, "dashboard_address": "127.0.0.1:0"}

    workers = {index: {"cls": Worker, "options": options(f"127.0.0.{2 - index % 2}")} for index in range(4)}
    with (
        SpecCluster(workers, {"cls": Scheduler, "options": options("127.0.0.1")}) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        opened = ClusterSpec(client).open()
        opened.close()
    assert opened.hosts == ["127.0.0.1", "127.0.0.1", "127.0.0.2", "127.0.0.2"]


def test_the_covariance_is_a_dask_array_in_chunks_of_the_chosen_size():
    X, tiling = correlated(50, 10), Tiling(10, 4)
    array = scatter_array([opaque(summarise(X, tile)) for tile in tiling.tiles], tiling)
    assert array.chunks == ((3, 3, 4), (3, 3, 4))
    assert array.compute() == pytest.approx(summarise(X).matrix())
    assert (len(Tiling(4096).tiles), len(Tiling(4097).tiles)) == (1, 3)


def test_the_schedulers_task_count_levels_off(clients):
    client, X = clients(2), correlated(40, 4)
    source, node, _ = pipeline(2, Window("120rows", "40rows"), client, decay=0.5)
    node.scores.sink(lambda _: None)
    counts = []
    for _ in range(120):
        source.emit(Batch(X))
        counts.append(len(client.cluster.scheduler.tasks))
    node.flush()
    assert max(counts) < 100


@pytest.mark.filterwarnings("ignore")
def test_a_dead_worker_is_an_error_and_not_a_hang():
    with process_cluster(2) as client:
        source, node, _ = pipeline(2, Window("1000rows", "100rows"), client)
        for _ in range(4):
            source.emit(Batch(correlated(50, 4)))
        os.kill(next(iter(client.run(os.getpid).values())), signal.SIGKILL)
        time.sleep(0.5)
        with pytest.raises(HybridPCAError, match="Check the workers' logs"):
            for _ in range(4):
                source.emit(Batch(correlated(50, 4)))
            node.flush()
        node.close()
