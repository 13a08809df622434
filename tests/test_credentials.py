"""Passwords in URLs and settings reach no message, traceback, metric, report or stored file."""

import traceback
import urllib.request
import zipfile
from pathlib import Path

import pandas as pd
import pytest
import s3fs

from hybridpca import HybridPCAError, LiveModel, load_model
from hybridpca.redaction import redacted, shown
from tests.conftest import started
from tests.jobs import Job
from tests.servers import Redis, eventually, free_port
from tests.support import command, correlated, seconds

pytestmark = pytest.mark.usefixtures("in_folder")
SECRET = "hunter2"
FRAME = pd.DataFrame(correlated(300, 4)).add_prefix("f").assign(time=seconds(range(300)), id=range(300))


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("redis://:hunter2@host:6379/0", "redis://host:6379/0"),
        ("redis://:12/hun@ter2@host/0", "redis://host/0"),
        ("sftp://me:hun/ter?2@host/a", "sftp://host/a"),
        ("https://hunter2@host/a.csv?sig=hunter2", "https://host/a.csv"),
        ("zip://a.csv::ftp://me:hunter2@host/a.zip", "zip://a.csv::ftp://host/a.zip"),
        ("s3://bucket/icons@2x/a:b", "s3://bucket/icons@2x/a:b"),
        ("http://host:80/a@b", "http://host:80/a@b"),
    ],
)
def test_urls(url, expected):
    assert shown(url) == expected
    assert redacted(f"Cannot use '{url}': down.") == f"Cannot use '{expected}': down."


def test_failures_and_their_causes_keep_them(redis):
    FRAME.to_parquet("rows.parquet")
    nobody, login = f"127.0.0.1:{free_port()}", f"me:{SECRET}@"
    once = {"config_kwargs": {"retries": {"max_attempts": 0}}, "key": "k", "secret": SECRET}
    run = ["run", "rows.parquet", "--window", "100rows", "--store", "store"]
    Path("typo.yaml").write_text(f"redis: [redis://{login}{nobody}]")
    for attempt in (
        lambda: command(*run, "--redis", f"redis://{login}127.0.0.1:{redis.port}"),
        lambda: command(*run, "--redis", f"redis://me:1/{SECRET}@{nobody}"),
        lambda: command(*run, "--redis", f"redis://{nobody}?password={SECRET}"),
        lambda: command(*run, "--online", f"redis://{login}{nobody}", "--entity", "id"),
        lambda: command(*run, "--online", f"rdis://{login}{nobody}", "--entity", "id"),
        lambda: command(*run, "--out", f"kafka://{login}{nobody}/topic"),
        lambda: command(*run, "--offline", f"nothing://{login}{nobody}/table"),
        lambda: command(*run, "--offline", f"kafka://me:123/{SECRET}@{nobody}/topic"),
        lambda: command(*run, "--online", f"redis:/:{SECRET}@{nobody}", "--entity", "id"),
        lambda: command(*run, "--scheduler", f"tcp://{login}127.0.0.1"),
        lambda: command(*run, "--config", "typo.yaml"),
        lambda: command("fit", f"http://{login}{nobody}/a.csv?sig={SECRET}", "--store", "store"),
        lambda: command("dashboards", "push", "--url", f"http://{login}{nobody}"),
        lambda: LiveModel(f"grpc://{login}{nobody}"),
        lambda: LiveModel(f"grpc://{nobody}", token=f"{SECRET}\n"),
        lambda: LiveModel(f"grpc://{nobody}", token=SECRET, wait=0.2),
        lambda: load_model(f"http://{login}{nobody}/store"),
        lambda: load_model(f"ftp://{login}{nobody}/store"),
        lambda: load_model("s3://bucket/pca", storage_options={"endpoint_url": f"http://{login}{nobody}", **once}),
    ):
        with pytest.raises(HybridPCAError) as failure:
            attempt()
        assert SECRET not in "".join(traceback.format_exception(failure.value)), failure.value


def test_a_job_through_an_outage_keeps_them(tmp_path, minio_server):
    Path("in").mkdir()
    FRAME.to_parquet("in/rows.parquet")
    root, port = minio_server.bucket(), free_port()
    Path("job.yaml").write_text(f"storage_options: {minio_server.options}\nkafka_options: {{sasl.password: {SECRET}}}")
    with started(Redis, tmp_path, password=SECRET) as redis:
        url = f"redis://:{SECRET}@127.0.0.1:{redis.port}/pca"
        words = ["monitor", "in", "--follow", "--window", "50s", "--store", f"{root}/store", "--id-column", "id"]
        words += ["--redis", url, "--online", url, "--offline", f"{root}/raw", "--metrics-port", port, "--workers", 0]
        with Job(tmp_path, *words, "--config", "job.yaml") as job:
            eventually(lambda: len(redis.client.keys("pca:features:*")) == 300)
            with LiveModel(url) as live:
                live.wait_for(5, 20)
            texts = [repr(live).encode(), *redis.client.hvals("pca:model"), redis.client.get("pca:store")]
            redis.kill()
            job.says("Redis gets the newest model when")
            texts.append(urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read())
            assert job.stop() == 0, job.said
    command("report", f"{root}/store", "--config", "job.yaml")
    s3fs.S3FileSystem(**minio_server.options).get(root, "copy", recursive=True)
    for path in (path for path in Path("copy").rglob("*") if path.is_file()):
        texts.append(path.read_bytes())
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                texts += map(archive.read, archive.namelist())
    everything = b"".join([*texts, job.said.encode(), Path("report.html").read_bytes()]).replace(b"\0", b"")
    assert b"hybridpca_rows_in" in everything and b"limit_rule" in everything
    assert SECRET.encode() not in everything and minio_server.options["secret"].encode() not in everything
