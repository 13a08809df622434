"""Rescale against rebalance on two hosts, which are private network namespaces joined by one link. Linux only.

Each host has two workers, and a broker that leads one of the topic's two partitions.
"""

import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil

from tests.jobs import Job
from tests.servers import Kafka, Scheduler, Server
from workflows.benchmarks.harness import COMPONENTS, generated
from workflows.benchmarks.kafka import filled, rate_of

HOSTS = ("10.0.0.1", "10.0.0.2")
# A connection that has carried less has only asked for metadata.
LEAST_CHANNEL_BYTES = 1 << 20


def two_hosts():
    if lack := Kafka.lack():
        raise SystemExit(lack)
    subprocess.run(["unshare", "--user", "--map-root-user", "--net", sys.executable, "-m", __name__], check=True)


def _second_host(stack, folder):
    """The prefixes that run a command on each host."""
    holder = stack.enter_context(Server(["unshare", "--net", "sleep", "infinity"], folder / "host.log"))
    time.sleep(0.5)
    prefixes = (), ("nsenter", "--target", str(holder.process.pid), "--net")
    subprocess.run(f"ip link add link0 type veth peer name link1 netns {holder.process.pid}".split(), check=True)
    for number, prefix in enumerate(prefixes):
        for words in (
            f"address add {HOSTS[number]}/24 dev link{number}",
            f"link set link{number} up",
            "link set lo up",
        ):
            subprocess.run([*prefix, "ip", *words.split()], check=True)
    return prefixes


def _crossed():
    link = psutil.net_io_counters(pernic=True)["link0"]
    return link.bytes_sent + link.bytes_recv


def _channels(prefixes, brokers, workers):
    """The pairs of a partition and a worker that rows are flowing between."""
    table = "".join(subprocess.run([*p, "ss", "-HOtinp"], capture_output=True, text=True).stdout for p in prefixes)
    found = re.findall(r"(\S+)\s+users:\S+?pid=(\d+).*bytes_received:(\d+)", table)
    return {
        (brokers.index(peer), workers.index(int(pid)))
        for peer, pid, received in found
        if peer in brokers and int(pid) in workers and int(received) > LEAST_CHANNEL_BYTES
    }


def _compare(stack, folder):
    prefixes, brokers = _second_host(stack, folder), []
    for node, (host, prefix) in enumerate(zip(HOSTS, prefixes, strict=True), 1):
        (folder / host).mkdir()
        controller = brokers[0].controller if brokers else None
        brokers.append(stack.enter_context(Kafka(folder / host, host, node, controller, prefix)))
    scheduler = stack.enter_context(Scheduler(folder, HOSTS[0]))
    workers = [stack.enter_context(scheduler.worker(*place)) for place in 2 * list(zip(HOSTS, prefixes, strict=True))]
    X, passes = generated(100_000, 1200), 4
    topic = filled(brokers[0], X, passes, rows_a_minute=100_000, leaders=[1, 2])
    print(f"\n### Two hosts, {passes * X.nbytes / 1e6:,.0f} MB of rows\n")
    print("| Routing | Channels | MB between the hosts | Share of the rows' bytes |\n| --- | ---: | ---: | ---: |")
    for routing in ("rescale", "rebalance"):
        model = ["--window", "1min", "--components", COMPONENTS, "--until-caught-up", "--routing", routing]
        where = ["--store", folder / routing, "--scheduler", scheduler.address]
        before, channels = _crossed(), set()
        with Job(folder, "run", brokers[0].url(topic), *model, *where) as job:
            while job.process.poll() is None:
                channels |= _channels(prefixes, [b.address for b in brokers], [w.process.pid for w in workers])
                time.sleep(0.2)
            rate_of(job)
        crossed = _crossed() - before
        print(
            f"| {routing} | {len(channels)} | {crossed / 1e6:,.0f} | {crossed / (passes * X.nbytes):.1%} |", flush=True
        )


if __name__ == "__main__":
    with ExitStack() as everything:
        _compare(everything, Path(everything.enter_context(tempfile.TemporaryDirectory())))
