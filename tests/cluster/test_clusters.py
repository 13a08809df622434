import os
import signal
import time
from functools import partial

import numpy as np
import psutil
import pytest
import streamz
from distributed import Client, Scheduler, SpecCluster, Worker

from hybridpca import Batch, HybridPCAError, Window
from hybridpca.cluster import dask_workers
from hybridpca.cluster.covariance import opaque, scatter_array
from hybridpca.cluster.workers import ClusterSpec
from hybridpca.core import blas_threads
from hybridpca.core.summarise import summarise
from hybridpca.core.tiling import Tiling
from hybridpca.store.snapshots import Store
from hybridpca.stream import retaining
from tests.servers import eventually
from tests.support import assert_is_pca_of, assert_level, correlated, pipeline, process_cluster, python, seconds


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
    sides = [opaque(summarise(X, tile).marginals()) for tile in tiling.tiles if tile.symmetric]
    array = scatter_array([opaque(summarise(X, tile)) for tile in tiling.tiles], tiling, sides)
    assert array.chunks == ((3, 3, 4), (3, 3, 4))
    assert array.compute() == pytest.approx(summarise(X).matrix())
    assert (len(Tiling(4096).tiles), len(Tiling(4097).tiles)) == (1, 3)


@pytest.mark.slow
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


def test_the_scheduler_keeps_no_history_of_a_long_job(clients, monkeypatch):
    monkeypatch.setattr(dask_workers, "_TASKS_REMEMBERED", 20)
    scheduler = clients(2).cluster.scheduler
    source, node, models = pipeline(2, Window("40rows"), clients(2))
    for _ in range(40):
        source.emit(Batch(correlated(40, 4)))
    node.flush()
    span = scheduler.extensions["spans"].spans_search_by_name["hybridpca",][-1]
    assert len(models) == 40 and 0 < len(span.groups) < 40 and len(span.metadata["collections"]) <= 22


@pytest.mark.slow
def test_case_21_tasks_and_memory_level_off_over_10000_micro_batches(two_processes):
    client, X, samples = two_processes, correlated(50, 60), []
    source, node, _ = pipeline(2, Window("30000rows", "10000rows"), client, decay=0.5)
    node.scores.sink(len)
    processes = [psutil.Process(pid) for pid in (os.getpid(), *client.run(os.getpid).values())]
    for number in range(10_000):
        source.emit(Batch(X))
        if number % 20 == 0:
            samples.append([len(client.cluster.scheduler.tasks), *(p.memory_info().rss >> 20 for p in processes)])
    node.flush()
    # The rows come to 240 MB.
    for series in zip(*samples, strict=True):
        assert_level(series, slack=25)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_pushed_batches_outlive_workers_that_die_join_and_leave(monkeypatch, tmp_path):
    monkeypatch.setattr(retaining, "_KEPT_BYTES", (20_000, 20_000))
    X, times = correlated(2000, 4), seconds(range(2000))
    with process_cluster(2) as client:
        # The second partition never sends, so only the clock closes windows.
        source, node, models = pipeline(2, Window("300s", "100s", idle_after="300ms"), client, partitions=2)
        node.sink_to_snapshots(tmp_path)
        scores, late = node.scores.sink_to_list(), node.late.sink_to_list()

        def kill():
            os.kill(min(client.run(os.getpid).values()), signal.SIGKILL)

        def has_changed(before):
            return set(client.nthreads()) != before and len(client.nthreads()) == len(client.cluster.worker_spec)

        changes = {100: kill, 900: kill, 1200: lambda: client.cluster.scale(3), 1600: lambda: client.cluster.scale(1)}
        for start in range(0, 2000, 50):
            source.emit(Batch(X[start : start + 50], times[start : start + 50], ids=range(start, start + 50)))
            if start == 800:
                eventually(lambda: len(models) == 8)
                source.emit(Batch(X[:1], times[:1], ids=[-1]))
            if start in changes:
                before = set(client.nthreads())
                changes[start]()
                # Dask may lose a worker for good if it is scaled down while one restarts.
                eventually(partial(has_changed, before))
                time.sleep(1.5)
        kill()
        node.flush()
    assert [model.version for model in models] == list(range(1, 23)) == Store(tmp_path).versions()
    for model in models:
        assert_is_pca_of(model, X[(model.window_start <= times) & (times < model.window_end)])
    assert np.concatenate([batch.ids for batch in scores]).tolist() == [*range(850), -1, *range(850, 2000)]
    assert (node.counts.rows, node.counts.late, len(late)) == (2001, 1, 1)


@pytest.mark.filterwarnings("ignore")
def test_a_cluster_that_has_gone_is_an_error_and_not_a_hang():
    with process_cluster(1) as client:
        source, node, _ = pipeline(2, Window("1000rows", "100rows"), client)
        source.emit(Batch(correlated(150, 4)))
    with pytest.raises(HybridPCAError, match="has closed"):
        source.emit(Batch(correlated(150, 4)))
        node.flush()


BLAS_LIMIT = """
import numpy as np, streamz, threadpoolctl, hybridpca
limit = lambda: max(one["num_threads"] for one in threadpoolctl.threadpool_info() if one["user_api"] == "blas")
X, before = np.random.default_rng(0).normal(size=(2000, 700)), limit()
hybridpca.HybridPCA(2).fit(X).transform(X)
with streamz.Stream().rescale(1).windowed_pca(2, hybridpca.Window("1000rows")):
    during = limit()
print(before, during, limit())
"""


@pytest.mark.skipif(os.cpu_count() < 2, reason="BLAS has one thread anyway")
def test_the_programs_own_blas_limit_comes_back():
    assert python("-c", BLAS_LIMIT, env={"OPENBLAS_NUM_THREADS": "2"}).stdout == "2 1 2\n"
