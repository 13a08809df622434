"""What checkpoints write, cost and take to resume from, at 3,000 features and five panes, on MinIO."""

import time
from bisect import bisect_left
from collections import Counter

import s3fs

from tests.jobs import Job
from tests.servers import Minio
from workflows.benchmarks.harness import COMPONENTS, generated, verdict
from workflows.benchmarks.kafka import broker, filled, rate_of

# A pane is filled in about this time, as it would be in a minute in a live job.
EVERY_SECONDS = 4


def checkpoints():
    X = generated(50_000, 3000)
    with broker() as (kafka, folder):
        (folder / "minio").mkdir()
        with Minio(folder / "minio") as minio:
            files = s3fs.S3FileSystem(**minio.options, use_listings_cache=False)

            def job(topic, store, *options):
                model = ["--window", "5min", "--slide", "1min", "--components", COMPONENTS, "--until-caught-up"]
                return Job(folder, "run", kafka.url(topic), "--store", store, *model, *options, env=minio.environment)

            _cost(job, filled(kafka, X, 10), 10 * len(X), minio, files)
            _codecs(job, filled(kafka, X, rows_a_minute=8200), minio, files)


def _cost(job, topic, rows, minio, files):
    seconds, written = {"1h": [], f"{EVERY_SECONDS}s": []}, {}
    for every in 2 * list(seconds):
        store, seen = minio.bucket(), {}
        with job(topic, store, "--checkpoint-every", every) as running:
            while running.process.poll() is None:
                time.sleep(2)
                seen |= files.find(f"{store}/checkpoints", detail=True)
            seconds[every].append(rows / rate_of(running))
        written[every] = _bytes_by_checkpoint(seen)
    sizes, (without, often) = written[every], map(min, seconds.values())
    each = (often - without) / (len(sizes) - 1)
    print("\n### Checkpoints\n")
    print(f"- {rows:,} rows take {without:.1f} s with one checkpoint at the end, and {often:.1f} s with {len(sizes)}.")
    print(f"- They wrote {', '.join(f'{size / 1e6:.0f}' for size in sizes)} MB, and cost {each:.2f} s each.")
    verdict("The most MB that one wrote", max(sizes) / 1e6, 120, most=True)
    verdict("Per cent of throughput at one a minute", 100 * each / 60, 5, most=True)


def _bytes_by_checkpoint(objects):
    """Each part counts for the first record after it. The records before the first part are not checkpoints."""
    records = sorted(info["LastModified"] for name, info in objects.items() if "/parts/" not in name)
    sizes = Counter()
    for info in objects.values():
        sizes[bisect_left(records, info["LastModified"])] += info["size"]
    first = min(bisect_left(records, info["LastModified"]) for name, info in objects.items() if "/parts/" in name)
    return [size for number, size in sorted(sizes.items()) if number >= first]


def _codecs(job, topic, minio, files):
    print("\n| Codec | Whole checkpoint, MB | Seconds from the command's start to resumed |\n| --- | ---: | ---: |")
    resumed = {}
    for codec in ("zstd", "lz4", "snappy", "none"):
        store = minio.bucket()
        with job(topic, store, "--checkpoint-codec", codec) as running:
            rate_of(running)
        size, began = files.du(f"{store}/checkpoints"), time.perf_counter()
        with job(topic, store) as running:
            running.says("Going on from the checkpoint")
            resumed[codec] = time.perf_counter() - began
        print(f"| {codec} | {size / 1e6:.0f} | {resumed[codec]:.1f} |", flush=True)
    verdict("Seconds to resume", resumed["zstd"], 5, most=True)
