"""Jobs on a real broker, which shares the machine with them."""

import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import streamz
from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition

from hybridpca import HybridPCA, Window, save_model
from tests.jobs import Job
from tests.servers import Kafka, Scheduler
from workflows.benchmarks.harness import COMPONENTS, START, generated, race, stream, table, verdict

START_MS = int(START.astype("datetime64[ms]").astype(int))


@contextmanager
def broker(where=None):
    if lack := Kafka.lack():
        raise SystemExit(lack)
    with tempfile.TemporaryDirectory(dir=where) as folder, Kafka(Path(folder), fast=True) as kafka:
        yield kafka, Path(folder)


def filled(kafka, X, passes=1, partitions=2, rows_a_minute=50_000, leaders=None, encode=np.ndarray.tobytes):
    """A topic of one message for each row, dealt to the partitions in runs of 256."""
    topic, values = kafka.topic(partitions, leaders), list(map(encode, X))
    producer = kafka.producer(linger_ms=50)
    for lap in range(passes):
        numbers = lap * len(X) + np.arange(len(X))
        stamps = START_MS + numbers * 60_000 // rows_a_minute
        kafka.send(topic, values, numbers // 256 % partitions, milliseconds=stamps, producer=producer)
    return topic


def bare_loop(kafka, topic, count, partitions):
    # By default, librdkafka rests for a second whenever its queue is full.
    tuned = {"fetch_queue_backoff_ms": 2, "queued_max_messages_kbytes": 16_384}
    consumer = Consumer(kafka.config(group_id="bare", enable_auto_commit=False, **tuned))
    consumer.assign([TopicPartition(topic, partition, OFFSET_BEGINNING) for partition in range(partitions)])
    while count > 0:
        count -= len([message.value() for message in consumer.consume(min(count, 1000), 1)])
    consumer.close()


def followed(kafka, topic, window, components=COMPONENTS, out=None, **options):
    """Read all of the topic, from building the pipeline to its last checkpoint."""
    with tempfile.TemporaryDirectory() as folder:
        source = streamz.Stream.follow(kafka.url(topic), until_caught_up=True, **options)
        node = source.rescale().windowed_pca(components, window)
        sinks = [node.sink_to_snapshots(folder), node.sink_to_rows(out and out.format(folder))]
        source.run()
        for sink in sinks:
            sink.destroy()
        return node.counts.rows


def kafka_rate():
    with broker() as (kafka, _):
        for width, rows, passes, partitions, a_minute in (
            (1200, 200_000, 6, 6, 50_000),
            (3000, 100_000, 3, 1, 50_000),
            (128, 500_000, 12, 4, 500_000),
        ):
            X, window, count = generated(rows, width), Window("1min"), rows * passes
            topic = filled(kafka, X, passes, partitions, a_minute)
            jobs = {
                "bare consumer loop": partial(bare_loop, kafka, topic, count, partitions),
                "the job on arrays": partial(stream, X, window, 256 if width > 128 else 4096, a_minute, passes=passes),
                "the job on Kafka": partial(followed, kafka, topic, window),
            }
            rates = race({name: (count, job) for name, job in jobs.items()}, rounds=2)
            slower = min(list(jobs)[:2], key=rates.get)
            table(f"{count:,} messages of {width:,} float32 features in {partitions} partitions", rates, slower)
            verdict(f"To {slower}", rates["the job on Kafka"] / rates[slower], 0.7)
            kafka.admin.delete_topics([topic])[topic].result()


def rate_of(job):
    assert job.process.wait() == 0, job.said
    return int(job.said.partition(" s (")[2].partition(" ")[0].replace(",", ""))


def driver_costs(width=3000):
    """Processor time for each row, by process, with workers and a scheduler in processes of their own."""
    X = generated(100_000, width)
    with (
        broker() as (kafka, folder),
        Scheduler(folder) as scheduler,
        scheduler.worker() as one,
        scheduler.worker() as two,
    ):
        save_model(HybridPCA(COMPONENTS, standardize=True).fit(X).model_, folder / "init")
        topics = [filled(kafka, X, passes, rows_a_minute=1_000_000) for passes in (1, 4)]
        print(
            f"\n### Processor microseconds a row, {width:,} features\n\n| Job | Workers | Driver | Scheduler | Broker |"
        )
        print("| --- |" + " ---: |" * 4)
        for number, (name, *options) in enumerate(
            [
                ("run", "run"),
                ("monitor, alarms only", "monitor", "--alarms", kafka.url(kafka.topic())),
                ("run, rows to Parquet", "run", "--out", folder / "out.parquet"),
                ("run, rows to Kafka", "run", "--out", kafka.url(kafka.topic())),
            ]
        ):
            # The difference between a long and a short run leaves out what each costs once.
            spent = []
            for topic in topics:
                model = ["--window", "1min", "--components", COMPONENTS, "--init", folder / "init", "--until-caught-up"]
                where = ["--store", folder / f"{number}{topic}", "--scheduler", scheduler.address]
                before = _seconds_used(one, two, scheduler, kafka)
                with Job(folder, *options, kafka.url(topic), *model, *where) as job:
                    rate_of(job)
                spent.append(_seconds_used(one, two, scheduler, kafka) - before)
            first, second, planner, served, driver = 1e6 * (spent[1] - spent[0]) / (3 * len(X))
            print(f"| {name} | {first + second:.0f} | {driver:.2f} | {planner:.2f} | {served:.1f} |", flush=True)


def _seconds_used(*servers):
    """By each, and by this process's children that have ended."""
    ended = psutil.Process().cpu_times()
    each = [sum(psutil.Process(server.process.pid).cpu_times()[:2]) for server in servers]
    return np.array([*each, ended.children_user + ended.children_system])
