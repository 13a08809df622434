"""Kills drivers, workers, MinIO and the broker at random moments under three jobs, and checks all that they output.

python -m tests.faults --rounds 50
"""

import argparse
import json
import random
import signal
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd

from hybridpca.store.snapshots import Store
from tests.jobs import Job
from tests.servers import Kafka, Minio, Scheduler
from tests.support import assert_same_models, correlated, models_in
from tests.topics import Rows, frame_of

PARTITIONS, STEP, JUNK = 3, 30, b"not a row"
FAULTS = ["run", "worker", "minio", "replay", "broker", "monitor"]


class Supervised:
    """A driver that is started again, as a service manager would."""

    def __init__(self, rig, *arguments):
        where = ["--scheduler", rig.scheduler.address, "--components", 2, "--checkpoint-every", "2s"]
        self._new = lambda *more: rig.stack.enter_context(
            Job(rig.folder, *arguments, *where, *more, env=rig.minio.environment)
        )
        self.job = self._new()

    def restart(self):
        self.job.kill()
        self.job = self._new()

    def tend(self):
        """Whether it has succeeded. Only a server that is down as it starts may end it otherwise."""
        status = self.job.process.poll()
        if status:
            said = self.job.said
            assert status == 1 and "Traceback" not in said and "Version" not in said and "Going on" not in said, said
            self.restart()
        return status == 0

    def finish(self, *more):
        if more:
            # It may be too early for it to have set its handler, or to have got over an outage.
            status, last = self.job.stop(), self.job.said.rpartition("Error: ")[2]
            assert status in (0, 130, -signal.SIGTERM) or last.startswith(
                ("Cannot use", "Worker", "The job has lost", "The cluster")
            ), self.job.said
            self.job = self._new(*more)
        assert self.job.ended(300) == 0, self.job.said


class Rig:
    def __init__(self, stack, folder, minio, kafka):
        self.stack, self.folder, self.minio, self.kafka = stack, folder, minio, kafka
        self.bucket = minio.bucket()
        self.scheduler = stack.enter_context(Scheduler(folder))
        self.workers = [stack.enter_context(self.scheduler.worker()) for _ in range(2)]

    def models(self, store):
        return models_in(f"{self.bucket}/{store}", self.minio.options)

    def table(self, name):
        return pd.read_parquet(f"{self.bucket}/{name}", storage_options=self.minio.options)


class Replays:
    """One file, monitored again and again, each time into a new store."""

    def __init__(self, rig, rows):
        X = correlated(rows, 6)
        X[rows // 2 :, 1] += 5
        np.save(rig.folder / "rows.npy", X)
        self._rig, self.count = rig, 0
        self.driver = self._start("unbroken")
        self.driver.finish()
        self.driver = self._start("replay0")

    def _start(self, name):
        where = ["--store", f"{self._rig.bucket}/{name}", "--out", f"{self._rig.bucket}/{name}.parquet"]
        return Supervised(
            self._rig, "monitor", self._rig.folder / "rows.npy", "--window", "1500rows", "--slide", "500rows", *where
        )

    def tend(self):
        if self.driver.tend():
            self.count += 1
            self.driver = self._start(f"replay{self.count}")

    def check(self):
        self.tend()
        self.driver.finish()
        for name in (f"replay{number}" for number in range(self.count + 1)):
            assert_same_models(self._rig.models(name), self._rig.models("unbroken"))
            pd.testing.assert_frame_equal(*map(self._rig.table, (f"{name}.parquet", "unbroken.parquet")), atol=1e-7)


class Producer(threading.Thread):
    """Sends rows at a steady pace, and now and then junk, through whatever befalls the broker."""

    def __init__(self, kafka, topic, rows):
        super().__init__(daemon=True)
        self._send = kafka.producer(reconnect_backoff_max_ms=500)
        self._topic, self._rows = topic, rows
        self.sent = self.junk = 0
        self._ending = threading.Event()
        self.start()

    def run(self):
        # It stops well within a slide. A window that only some partitions had passed would close when all were idle.
        while (not self._ending.wait(0.1) or self.sent % (10 * STEP) != 8 * STEP) and self.sent < len(self._rows.X):
            for row, value in enumerate(self._rows.objects(slice(self.sent, self.sent + STEP)), self.sent):
                self._send.produce(self._topic, value, partition=row % PARTITIONS)
            self.sent += STEP
            if self.sent % (10 * STEP) == 0:
                self._send.produce(self._topic, JUNK)
                self.junk += 1
            self._send.poll(0)

    def finish(self):
        self._ending.set()
        self.join()
        assert self._send.flush(120) == 0
        return Rows(*(column[: self.sent] for column in vars(self._rows).values()))


def endure(folder, minio, kafka, rounds, seed, replayed_rows=60_000, longest_pause=8):
    rng, (topic, out, alarms) = random.Random(seed), (kafka.topic(PARTITIONS) for _ in range(3))
    with ExitStack() as stack:
        rig = Rig(stack, folder, minio, kafka)
        replays = Replays(rig, replayed_rows)
        producer = Producer(kafka, topic, Rows.made(STEP * 300 * (rounds + 2), PARTITIONS, disorder=9))
        live = [kafka.url(topic), "--time-column", "time", "--id-column", "id", "--window", "90s", "--slide", "30s"]
        run = Supervised(rig, "run", *live, "--store", f"{rig.bucket}/run", "--out", kafka.url(out))
        outputs = ["--out", f"{rig.bucket}/rows.parquet", "--alarms", kafka.url(alarms)]
        monitor = Supervised(rig, "monitor", *live, "--store", f"{rig.bucket}/monitor", *outputs)
        monitor.job.says("Version")
        faults = [fault for _ in range(0, rounds, len(FAULTS)) for fault in rng.sample(FAULTS, len(FAULTS))][:rounds]
        for fault in faults:
            time.sleep(rng.uniform(0.5, longest_pause))
            for job in (run, monitor, replays):
                job.tend()
            if driver := {"run": run, "monitor": monitor, "replay": replays.driver}.get(fault):
                driver.restart()
            else:
                server = {"minio": minio, "broker": kafka}.get(fault) or rng.choice(rig.workers)
                server.kill()
                time.sleep(rng.uniform(0, 4))
                server.start()
        rows = producer.finish()
        for job in (run, monitor):
            job.tend()
            job.finish("--until-caught-up")
        replays.check()
        rows.assert_models(rig.models("run"), 90, 30)
        rows.assert_output(frame_of(kafka.read(out)), rig.models("run"))
        rows.assert_output(watched := rig.table("rows.parquet"), rig.models("monitor"))
        assert set() < set(watched.id[watched.alarm]) <= set(frame_of(kafka.read(alarms)).id)
        for store in ("run", "monitor"):
            letters = rig.table(f"{store}/dead-letters.parquet")
            assert len(letters) == producer.junk == len(letters.drop_duplicates(["kafka_partition", "kafka_offset"]))
        windows = len(Store(f"{rig.bucket}/run", minio.options).versions())
        return {"faults": Counter(faults), "rows": len(rows.X), "windows": windows, "replays": replays.count + 1}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    if lack := Minio.lack() or Kafka.lack():
        parser.error(lack)
    logs = Path(tempfile.mkdtemp(prefix="hybridpca-faults-"))
    print(f"The logs are in {logs}.", flush=True)
    for name in ("minio", "kafka"):
        (logs / name).mkdir()
    with Minio(logs / "minio") as minio, Kafka(logs / "kafka") as kafka:
        print("Every row was output once:", json.dumps(endure(logs, minio, kafka, given.rounds, given.seed)))
