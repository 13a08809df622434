"""A monitor that never catches up with its topic. Its memory and its tasks must level off.

python -m tests.soak --minutes 20
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from confluent_kafka import ConsumerGroupTopicPartitions, KafkaError, TopicPartition
from distributed import Client

from tests.jobs import Job
from tests.servers import Kafka, Scheduler
from tests.support import assert_level, correlated
from tests.topics import EPOCH_MS

PARTITIONS, BACKLOG, CHECKPOINT_SECONDS = 3, 1_500_000, 10


def committed(kafka, group):
    (asked,) = kafka.admin.list_consumer_group_offsets([ConsumerGroupTopicPartitions(group)]).values()
    # A new broker is still loading its groups.
    if (error := asked.exception()) and error.args[0].code() == KafkaError.COORDINATOR_LOAD_IN_PROGRESS:
        return []
    return asked.result().topic_partitions


def soak(folder, kafka, minutes):
    values = [row.tobytes() for row in correlated(60_000, 300, dtype=np.float32)]
    topic, producer, sent, samples = (
        kafka.topic(PARTITIONS, segment_bytes=64 << 20),
        kafka.producer(linger_ms=50),
        0,
        [],
    )
    out, alarms = (kafka.url(kafka.topic(retention_bytes=64 << 20, segment_bytes=64 << 20)) for _ in range(2))

    def top_up(read):
        nonlocal sent
        while sent < read + BACKLOG:
            numbers = sent + np.arange(len(values))
            kafka.send(topic, values, numbers // 100 % PARTITIONS, milliseconds=EPOCH_MS + numbers, producer=producer)
            sent += len(values)

    top_up(0)
    model = ["--window", "5min", "--slide", "1min", "--components", 20, "--out", out, "--alarms", alarms]
    with Scheduler(folder) as scheduler, scheduler.worker() as one, scheduler.worker() as two:
        where = ["--store", folder / "store", "--scheduler", scheduler.address, "--group", topic]
        job = Job(folder, "monitor", kafka.url(topic), *model, *where, "--checkpoint-every", f"{CHECKPOINT_SECONDS}s")
        with job, Client(scheduler.address) as client:
            processes = [psutil.Process(server.process.pid) for server in (job, scheduler, one, two)]
            ends, read = time.monotonic() + 60 * minutes, 0
            while time.monotonic() < ends:
                time.sleep(2)
                assert job.process.poll() is None, job.said[-3000:]
                if places := committed(kafka, topic):
                    read = sum(place.offset for place in places)
                    kafka.admin.delete_records(
                        [TopicPartition(topic, place.partition, place.offset) for place in places]
                    )
                tasks = client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))
                samples.append([*(process.memory_info().rss / 1e6 for process in processes), tasks, sent - read])
                top_up(read)
            assert job.stop() == 0 and "Trying again" not in job.said, job.said[-3000:]
    *memory, tasks, backlog = np.array(samples).T
    print(f"{read:,} rows. The backlog beyond the last checkpoint was never below {backlog.min():,.0f} rows.")
    print("\n| The most in each quarter | 1 | 2 | 3 | 4 |\n| --- | ---: | ---: | ---: | ---: |")
    names = ["Driver, MB", "Scheduler, MB", "First worker, MB", "Second worker, MB", "Tasks"]
    for name, series in zip(names, [*memory, tasks], strict=True):
        print(f"| {name} | {' | '.join(f'{part.max():,.0f}' for part in np.array_split(series, 4))} |")
    assert backlog.min() > 0, "the job has caught up"
    for series in (*memory, tasks):
        assert_level(series, slack=30)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=20)
    minutes = parser.parse_args().minutes
    if lack := Kafka.lack():
        parser.error(lack)
    with tempfile.TemporaryDirectory() as logs, Kafka(Path(logs), fast=True) as broker:
        soak(Path(logs), broker, minutes)
