"""What metrics cost a stream, and a report on ten million rows."""

import tempfile
import threading
import urllib.request
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from hybridpca import Metrics, Window
from tests.support import python
from workflows.benchmarks.exports import rows_table, timed_python
from workflows.benchmarks.harness import generated, race, stream, table, verdict


def scraped_stream(X, **options):
    """Scraped every second, fifteen times as often as usual."""
    finished = threading.Event()

    def scrape():
        while not finished.wait(1):
            urllib.request.urlopen(f"http://127.0.0.1:{served.port}/metrics").read()

    served, scraper = Metrics(0), threading.Thread(target=scrape)
    scraper.start()
    stream(X, Window("1min"), metrics=served, **options)
    finished.set()
    scraper.join()
    # The server takes up to half a second to notice.
    threading.Thread(target=served.close).start()


def metrics():
    for width, rows, passes in ((1200, 200_000, 3), (50, 2_000_000, 2)):
        X, options = generated(rows, width), {"scored": True, "passes": passes}
        jobs = {"without": partial(stream, X, Window("1min")), "with metrics": partial(scraped_stream, X)}
        rates = race({name: (rows * passes, partial(job, **options)) for name, job in jobs.items()}, rounds=7)
        table(f"A scored stream of {width:,} features, in batches of 256 rows", rates, "without")
        verdict("The cost in percent", 100 * (1 - rates["with metrics"] / rates["without"]), 2, most=True)


def report():
    with tempfile.TemporaryDirectory() as name:
        rows, store, scores, page = (Path(name, part) for part in ("rows.parquet", "store", "out.parquet", "page.html"))
        X = generated(10_000_000, 20)
        X[6_000_000:6_020_000, 3] += np.float32(3)
        pq.write_table(rows_table(X), rows)
        python(
            "-m", "hybridpca", "monitor", rows, "--window", "1h", "--components", 5, "--store", store, "--out", scores
        )
        spent, peak = timed_python("-m", "hybridpca", "report", store, "--scores", scores, "--out", page)
        size = page.stat().st_size
        print(f"\n- A report on {len(X):,} rows: {spent:.1f} s, {peak / 1e6:,.0f} MB, {size / 1e6:.1f} MB of HTML")
