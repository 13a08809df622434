import re

import pandas as pd
import pytest

from hybridpca import load_model
from tests.support import ROOT, command, python
from tests.topics import Rows


def workflow(name, *arguments, **options):
    return python(ROOT / "workflows" / f"{name}.py", *arguments, **options).stdout


@pytest.mark.slow
def test_the_dask_cluster_job(tmp_path):
    said = workflow("dask_cluster_job", tmp_path)
    # The noise has variance 0.01, and 280 of its 300 directions are dropped.
    assert 0.009 < float(said.split()[-1]) < 0.010
    assert load_model(tmp_path).n_samples == 100_000


@pytest.mark.slow
def test_the_streamz_script_feeds_the_s3_consumer(minio, bucket, two_processes):
    said = workflow("streamz_script", bucket[0], "--scheduler", two_processes.scheduler.address, env=minio)
    assert said.endswith("Counts(rows=29850, late=0, rejected=0, models=14, refused=0, empty=0); 29850 rows scored\n")
    model, ordinary, faulty = workflow("snapshot_consumer", bucket[0], env=minio).splitlines()
    assert "version=14" in model and ordinary.endswith("False") and faulty.endswith("True")


def test_a_batch_fit_handed_to_a_stream(tmp_path):
    assert workflow("batch_to_stream", tmp_path).endswith("version 1, alarm=True\n")
    assert (load_model(tmp_path).version, load_model(tmp_path).window_end) == (4, 15_000)


def test_rescale_against_rebalance():
    assert workflow("rescale_vs_rebalance").splitlines()[1:] == [
        "rescale: evens to workers [0, 1, 0, 1], odds to [2, 3, 2, 3], over 4 channels",
        "rebalance: evens to workers [0, 1, 2, 3], odds to [2, 3, 0, 1], over 8 channels",
    ]


def test_the_pump_settings(shared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command("run", shared / "skab/anomaly-free/anomaly-free.csv", "--config", ROOT / "workflows/pump.yaml")
    assert pd.read_parquet("pump.parquet").shape == (9405, 8)


def percentages(text):
    return [float(number) for number in re.findall(r"([\d.]+)%", text)]


@pytest.mark.slow
def test_sensor_monitoring():
    said = workflow("sensor_monitoring")
    *detected, false_alarms = percentages(said)
    assert min(detected) > 75 and 0.5 < false_alarms < 2
    assert re.findall(r"(x\d+) .* blames \1\n", said) == ["x17", "x803", "x1490"]


@pytest.mark.slow
def test_fraud_scoring():
    detected, false_alarms = percentages(workflow("fraud_scoring"))
    assert detected > 80 and 0.5 < false_alarms < 2


@pytest.mark.slow
def test_the_kafka_monitor(kafka, tmp_path):
    rows, topic = Rows.made(4000), kafka.topic()
    rows.send(kafka, topic)
    arguments = kafka.url(topic), "store", "out.csv", "--alarms", "-", "--until-caught-up"
    said = python(ROOT / "workflows/kafka_monitor.py", *arguments, cwd=tmp_path).stdout
    assert "Counts(rows=4000, late=0" in said and len(list(tmp_path.glob("out.csv/part-*.csv"))) == 1
