"""The time from producing a message to receiving its alarm, at half of full load.

The broker keeps its log in memory, since its disk would halt it, and any relay, for longer than the target.
"""

import json
import multiprocessing
import time
from contextlib import contextmanager
from functools import partial

import numpy as np
from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition

from hybridpca import HybridPCA, save_model
from tests.jobs import Job
from workflows.benchmarks.harness import COMPONENTS, generated, verdict
from workflows.benchmarks.kafka import broker, filled, rate_of

SECONDS, WARM_UP_SECONDS = 50, 10
QUEUED_MESSAGES = 50_000
SHORT = {"segment_bytes": 128 << 20, "retention_bytes": 512 << 20}


def produce_steadily(config, topic, X, rate, seconds):
    producer, values = Producer(config | {"linger.ms": 2}), [row.tobytes() for row in X]
    sent, began = 0, time.monotonic()
    while (elapsed := time.monotonic() - began) < seconds:
        for row in range(sent, sent := int(elapsed * rate)):
            # The broker may fall behind.
            while len(producer) >= QUEUED_MESSAGES:
                producer.poll(0.01)
            producer.produce(topic, values[row % len(values)], partition=row % 2)
        producer.poll(0)
        time.sleep(0.002)
    producer.flush()


@contextmanager
def producing(kafka, X, rate, topic):
    arguments = kafka.config(), topic, X, rate, SECONDS
    process = multiprocessing.get_context("spawn").Process(target=produce_steadily, args=arguments)
    process.start()
    yield process
    process.kill()
    process.join()
    kafka.admin.delete_topics([topic])[topic].result()


def alarm_delays(kafka, topic, going_on):
    """Milliseconds from each alarmed message's timestamp to the arrival of its alarm here."""
    consumer, delays = Consumer(kafka.config(group_id="alarms", enable_auto_commit=False)), []
    consumer.assign([TopicPartition(topic, 0, OFFSET_BEGINNING)])
    while going_on():
        if (message := consumer.poll(0.1)) is not None:
            sent = np.datetime64(json.loads(message.value())["kafka_time"][:-1], "ms").astype(int)
            delays.append((sent, 1000 * time.time() - sent))
    consumer.close()
    sent, delays = np.array(delays).T
    return delays[sent > sent[0] + 1000 * WARM_UP_SECONDS]


def monitor(kafka, folder, with_rows, topic, alarms, *more):
    model = ["--window", "50s", "--slide", "10s", "--components", COMPONENTS, "--init", folder / "init"]
    where = ["--store", folder / alarms, "--alarms", kafka.url(alarms), "--checkpoint-every", "20s"]
    out = ["--out", kafka.url(kafka.topic(**SHORT))] if with_rows else []
    return Job(folder, "monitor", kafka.url(topic), *model, *where, *out, *more)


def full_load(kafka, X, job, backlog):
    """The rate on a backlog; and the one that is left when a producer on the same cores writes as fast."""
    with job(backlog, kafka.topic(), "--until-caught-up") as running:
        alone = rate_of(running)
    offered = 0.7 * alone
    with (
        producing(kafka, X, offered, kafka.topic(2, **SHORT)),
        job(backlog, kafka.topic(), "--until-caught-up") as running,
    ):
        shared = rate_of(running)
    return alone, alone / (1 + (alone - shared) / offered)


def latency():
    X = generated(100_000, 1200)
    with broker("/dev/shm") as (kafka, folder):
        save_model(HybridPCA(COMPONENTS, standardize=True).fit(X).model_, folder / "init")
        backlog, X = filled(kafka, X, 5, rows_a_minute=1_000_000), X[:50_000]
        print("\n### Alarms at 1,200 features\n")
        print("| Outputs | Half of | Rows a second | Alarms | Median, ms | 99% | Most |\n| --- | --- |" + " ---: |" * 5)
        for outputs in ("alarms", "alarms and rows"):
            job = partial(monitor, kafka, folder, "rows" in outputs)
            alone, sustained = full_load(kafka, X, job, backlog)
            for name, full in (("the sustained rate", sustained), ("the rate on a backlog", alone)):
                topic, alarms = kafka.topic(2, **SHORT), kafka.topic()
                with job(topic, alarms) as running:
                    running.says("Following")
                    with producing(kafka, X, full / 2, topic) as producer:
                        delays = alarm_delays(kafka, alarms, producer.is_alive)
                        assert running.stop() == 0, running.said
                figures = full / 2, len(delays), *np.percentile(delays, [50, 99, 100])
                print(f"| {outputs} | {name} | {' | '.join(f'{figure:,.0f}' for figure in figures)} |")
                verdict("The 99th percentile, in ms", figures[3], 100, most=True)
