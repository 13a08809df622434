"""How soon a model reaches a consumer in another process, and the speed of the online store and of gRPC calls."""

import multiprocessing
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import grpc
import numpy as np
import pandas as pd
import pyarrow as pa

from hybridpca import HybridPCA, LiveModel, save_model
from hybridpca.serving.rpc import SERVICE, messages
from hybridpca.sinks.online import Online
from hybridpca.sinks.vectors import Vectors
from hybridpca.store.snapshots import Store
from tests.servers import Minio, Redis
from tests.serving.support import served
from tests.support import command
from workflows.benchmarks.harness import COMPONENTS, START, generated, race, table, verdict

SWAPS, PAUSE_SECONDS = 500, 0.03
BARE_LOOP = "bare pipelined HSET loop"


@contextmanager
def servers():
    with tempfile.TemporaryDirectory() as name, Redis(Path(name)) as redis:
        yield Path(name), redis


def consume(url, pipe):
    """Answers each version with the time at which that model has scored a row."""
    with LiveModel(url) as live:
        row = live.model.mean.astype(np.float32)
        pipe.send(None)
        while version := pipe.recv():
            live.wait_for(version, 30).score(row)
            pipe.send(time.monotonic())


def delays(store, model, url):
    """Milliseconds to the first score, from the call that publishes and from when the store has the whole model."""
    create, stored = store.folder.create, []
    store.folder.create = lambda *file: (create(*file), stored.append(time.monotonic()))[0]
    ours, theirs = multiprocessing.Pipe()
    consumer = multiprocessing.get_context("spawn").Process(target=consume, args=(url, theirs))
    consumer.start()
    ours.recv()
    found = []
    for _ in range(SWAPS):
        ours.send(store.latest() + 1)
        time.sleep(PAUSE_SECONDS)
        began = time.monotonic()
        store.publish(model)
        found.append(ours.recv() - np.array([began, stored[-1]]))
    ours.send(0)
    consumer.join()
    return 1000 * np.array(found).T


def distribution():
    model = HybridPCA(COMPONENTS, standardize=True).fit(generated(4000, 3000)).model_
    print(f"\n### From publishing a 3,000 x 50 model to its first score, over {SWAPS} models\n")
    print("| Store | Consumer follows | From the call: median, ms | 99% | Once stored: median | 99% |")
    print("| --- | --- |" + " ---: |" * 4)
    with servers() as (folder, redis), Minio(folder) as minio:
        ways = ["Redis", "gRPC, from Redis", "gRPC, from the folder", "the folder"]
        for number, (kind, way) in enumerate([*(("folder", way) for way in ways), *(("MinIO", w) for w in ways[:2])]):
            place = str(folder / str(number)) if kind == "folder" else minio.bucket()
            url = redis.url(f"n{number}") if "Redis" in way else place
            store = Store(place, minio.options if kind == "MinIO" else None, 5, url if "Redis" in way else None)
            store.publish(model)
            with ExitStack() as stack:
                url = stack.enter_context(served(folder, url)).url if "gRPC" in way else url
                figures = np.percentile(delays(store, model, url), [50, 99], axis=1).T.ravel()
            print(f"| {kind} | {way} | {' | '.join(f'{figure:.1f}' for figure in figures)} |")
            verdict("The 99th percentile from the call, in ms", figures[1], 20, most=True)
            verdict("Once stored", figures[3], 20, most=True)


def online_store():
    with servers() as (folder, redis):
        for rows, batch in ((200_000, 5000), (50_000, 250)):
            Z, times = generated(rows, COMPONENTS), START + np.arange(rows).astype("timedelta64[us]")
            names, store = [f"card{row}" for row in range(rows)], Online(redis.url()).open()
            jobs = {
                BARE_LOOP: partial(bare_loop, redis.client, names, times, Z, batch),
                "the sink": partial(sink_loop, store, pa.array(names), times, Z, batch),
            }
            rates = race({name: (rows, job) for name, job in jobs.items()})
            table(f"50 components to Redis, {batch:,} rows at a time, each of its own entity", rates, BARE_LOOP)
            verdict("The sink", rates["the sink"] / rates[BARE_LOOP], 0.7)
        frame = pd.DataFrame(generated(200_000, 200)).add_prefix("f")
        frame["time"], frame["card"] = START + frame.index.to_numpy("timedelta64[ms]"), frame.index.astype(str)
        frame.to_parquet(folder / "rows.parquet")
        run = ["run", folder / "rows.parquet", "--window", "50s", "--components", COMPONENTS, "--id-column", "card"]
        run += ["--store", folder / "store", "--no-resume"]
        outputs = {
            "`--out`": ["--out", folder / "out.parquet"],
            "`--online`": ["--online", redis.url()],
            "`--out --offline`": ["--out", folder / "out.parquet", "--offline", folder / "table"],
        }
        rates = race({name: (len(frame), partial(command, *run, *more)) for name, more in outputs.items()}, rounds=1)
        table("`run` on 200 features", rates, "`--out`")


def bare_loop(client, names, times, Z, batch):
    microseconds = times.view(np.int64).tolist()
    for start in range(0, len(Z), batch):
        pipeline = client.pipeline(transaction=False)
        for row in range(start, start + batch):
            fields = "event_time", microseconds[row], "model_version", 1, "components", Z[row].tobytes()
            pipeline.execute_command("HSET", "bare:features:" + names[row], *fields)
        pipeline.execute()


def sink_loop(store, names, times, Z, batch):
    for start in range(0, len(Z), batch):
        rows = slice(start, start + batch)
        store.put(Vectors.of(names[rows], times[rows], Z[rows], np.ones(batch, np.int64)))


def grpc_calls():
    X = generated(4000, 3000)
    with servers() as (folder, _):
        model = save_model(HybridPCA(COMPONENTS).fit(X).model_, folder / "store")
        with served(folder, folder / "store") as job, grpc.insecure_channel(job.url[7:]) as channel:
            score = channel.unary_unary(f"/{SERVICE}/Score", None, messages().Scores.FromString)
            for rows, calls in ((1, 2000), (256, 200)):
                request = messages().Rows(matrix={"columns": 3000, "float32": X[:rows].tobytes()}).SerializeToString()
                jobs = {"in process": partial(model.score, X[:rows]), "by gRPC": partial(score, request)}
                rates = race({name: (rows * calls, partial(repeat, job, calls)) for name, job in jobs.items()})
                table(f"Scoring {rows} x 3,000 values a call, from one thread", rates, "in process")


def repeat(job, times):
    for _ in range(times):
        job()
