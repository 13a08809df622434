"""Two sources send 2, 4, 6, 8 and 1, 3, 5, 7 to four Dask workers. Who gets what?

python workflows/rescale_vs_rebalance.py
"""

import numpy as np
import streamz
from distributed import Client, LocalCluster, WorkerPlugin

from hybridpca import Batch, Window, rescale_groups

SOURCES = [[2, 4, 6, 8], [1, 3, 5, 7]]


class Inbox(WorkerPlugin):
    """Notes the numbers that reach a worker."""

    name = "inbox"

    def setup(self, worker):
        self.worker, worker.inbox = worker, []

    def transition(self, key, start, finish, **_):
        if finish == "memory" and isinstance(rows := self.worker.data.get(key), np.ndarray) and rows.shape[1] == 2:
            self.worker.inbox += [int(number) for number, marker in rows if marker == -1]


def receivers(client: Client, routing: str) -> dict[int, int]:
    client.register_plugin(Inbox())
    source = streamz.Stream()
    with source.rescale(len(SOURCES), client, routing=routing).windowed_pca(1, Window("8rows")):
        for turn in zip(*SOURCES, strict=True):
            for partition, number in enumerate(turn):
                source.emit(Batch([[number, -1]], partition=partition))
    inboxes = client.run(lambda dask_worker: dask_worker.inbox)
    return {number: worker for worker, address in enumerate(sorted(inboxes)) for number in inboxes[address]}


def main() -> None:
    print(f"rescale_groups(2, 4) = {rescale_groups(2, 4)}")
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=4, processes=False, protocol="tcp", **loopback) as cluster, Client(cluster) as client:
        for routing in ("rescale", "rebalance"):
            worker_of = receivers(client, routing)
            routes = [[worker_of[number] for number in numbers] for numbers in SOURCES]
            channels = sum(len(set(route)) for route in routes)
            print(f"{routing}: evens to workers {routes[0]}, odds to {routes[1]}, over {channels} channels")


if __name__ == "__main__":
    main()
