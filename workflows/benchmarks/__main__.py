import argparse
import os
import platform

import numpy as np
from threadpoolctl import threadpool_info

from workflows.benchmarks import (
    checkpoints,
    detection,
    exports,
    gpu,
    hosts,
    kafka,
    latency,
    learning,
    methods,
    observing,
    serving,
    sketching,
    steps,
    untuned,
    wide,
)

BENCHMARKS = {
    job.__name__: job
    for job in (
        learning.exact_stream,
        learning.memory,
        sketching.sketch,
        steps.exact_fit,
        steps.narrow_stream,
        steps.scoring,
        steps.warm_solve,
        methods.hashing,
        methods.tsne,
        methods.methods,
        detection.detection,
        gpu.gpu,
        untuned.shapes,
        untuned.commands,
        untuned.processes,
        exports.large_csv,
        exports.keys,
        exports.gaps,
        observing.metrics,
        observing.report,
        serving.distribution,
        serving.online_store,
        serving.grpc_calls,
        wide.very_wide,
        kafka.kafka_rate,
        latency.latency,
        kafka.driver_costs,
        checkpoints.checkpoints,
        hosts.two_hosts,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Time hybridpca and its peers side by side.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"by default all of: {', '.join(BENCHMARKS)}")
    jobs = [BENCHMARKS.get(name) or parser.error(f"no benchmark {name!r}") for name in parser.parse_args().names]
    blas = max(threadpool_info(), key=lambda library: (library["user_api"] == "blas", "numpy" in library["filepath"]))
    print(
        f"{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}, NumPy {np.__version__}, "
        f"{blas['internal_api']} {blas['version']} ({blas.get('architecture')})"
    )
    for job in jobs or BENCHMARKS.values():
        job()
