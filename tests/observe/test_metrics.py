import json
import time
from contextlib import nullcontext

import numpy as np
import pandas as pd
import psutil
import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from hybridpca import Batch, HybridPCA, HybridPCAError, Metrics, Window, load_model, save_model
from hybridpca.cli import common
from hybridpca.cluster import site
from hybridpca.observe import catalogue
from hybridpca.observe.dashboards import dashboards
from tests.jobs import Job
from tests.servers import Prometheus, eventually, free_port
from tests.support import ROOT, command, correlated, models_in, pipeline, seconds, svd_pca
from tests.test_gaps import with_gaps
from tests.topics import Rows


def served(metrics):
    """By name, without the prefix, and labels' values."""
    text = requests.get(f"http://127.0.0.1:{metrics.port}/metrics", timeout=10).text
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return {" ".join([s.name.removeprefix("hybridpca_"), *s.labels.values()]): s.value for s in samples}


@pytest.fixture
def metrics():
    with Metrics(0) as metrics:
        yield metrics


def test_every_panel_has_data_in_a_real_prometheus(kafka, prometheus_program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows, topic, port = Rows.made(6000, 2), kafka.topic(2), free_port()
    windows = [
        "--time-column",
        "time",
        "--window",
        "60s",
        "--slide",
        "30s",
        "--components",
        2,
        "--checkpoint-every",
        "1s",
        "--workers",
        2,
    ]
    arguments = ["run", kafka.url(topic), *windows, "--store", "store", "--out", "out.parquet", "--metrics-port", port]
    with Job(tmp_path, *arguments) as job, Prometheus(prometheus_program, tmp_path, port) as prometheus:
        eventually(lambda: prometheus.query("hybridpca_rows_in_total"))
        for start in range(0, 6000, 500):
            rows.send(kafka, topic, slice(start, start + 500))
            time.sleep(0.5)
        future = json.dumps(json.loads(rows.objects(slice(1))[0]) | {"time": "2099-01-01T00:00:00Z"}).encode()
        kafka.send(topic, [*rows.objects(slice(3)), future, b"junk"])
        windows = list(rows.windows(60, 30))
        expected = {"rows_in": 6004, "rows_out": 6004, "rows_late": 3, "rows_rejected": 1, "dead_letters": 1}
        for name, count in (expected | {"models": len(windows)}).items():
            eventually(lambda name=name, count=count: prometheus.query(f"hybridpca_{name}_total") == [count], 30, name)
        variances = svd_pca(windows[-1][1], standardize=True)[0]
        figures = {
            'hybridpca_condition_number{part="whole"}': variances[0] / variances[-1],
            'hybridpca_condition_number{part="kept"}': variances[0] / variances[1],
            "hybridpca_reconstruction_error": variances[2:].sum(),
            "hybridpca_variance_kept_ratio": variances[:2].sum() / 5,
            "hybridpca_kafka_lag_messages": 0,
            "hybridpca_workers": 2,
            "count(hybridpca_worker_rows_total)": 2,
            'hybridpca_state_bytes_total{kind="snapshot"}': sum(
                p.stat().st_size for p in tmp_path.glob("store/models/*")
            ),
            "hybridpca_watermark_timestamp_seconds": rows.milliseconds[-2] / 1000 - 10,
        }
        for query, value in figures.items():
            assert prometheus.query(query) == [pytest.approx(value, rel=1e-9)], query
        targets = [t["expr"] for one in dashboards().values() for panel in one["panels"] for t in panel["targets"]]
        for query in targets:
            values = prometheus.query(query.replace("$job", "pumps").replace("$__rate_interval", "2m"))
            assert values and np.isfinite(values).any(), query
            assert not prometheus.query(query.replace("$job", "another").replace("$__rate_interval", "2m"))
        listening = [c.laddr for c in psutil.Process(job.process.pid).net_connections() if c.status == "LISTEN"]
        assert ("127.0.0.1", port) in listening and job.stop() == 0


@pytest.mark.parametrize("options", [{}, {"monitor": True}, {"model_per_key": True}], ids=str)
@pytest.mark.parametrize("workers", [0, 2])
def test_a_streamz_script(metrics, clients, tmp_path, workers, options):
    X = correlated(3000, 6)
    source, node, models = pipeline(
        2, Window("500s"), clients(workers) if workers else None, metrics=metrics, **options
    )
    node.sink_to_snapshots(tmp_path)
    scores = node.scores.sink_to_list()
    for rows in np.split(np.arange(3000), 30):
        source.emit(Batch(X[rows], seconds(rows), keys=rows % 2))
    node.flush()
    found = served(metrics)
    assert found["rows_in_total"] == found["rows_out_total"] == 3000 and found["models_total"] == len(models)
    assert found["rows_alarmed_total"] == sum(batch.alarm.sum() for batch in scores)
    assert found["scored_error_total"] == pytest.approx(sum(np.nansum(batch.spe) for batch in scores))
    assert found["latency_seconds_count"] == len(scores) and found["stage_seconds_count snapshot"] == len(models)
    assert found["state_interval_seconds snapshot"] == 500 and found["state_age_seconds snapshot"] < 30
    assert found["row_age_seconds_sum"] / len(scores) == pytest.approx(time.time() - seconds(1500).astype(int), abs=200)
    learned = sum(value for name, value in found.items() if name.startswith("worker_rows_total"))
    assert learned >= sum(model.n_samples for model in models) > 2500


def test_a_job_on_files_counts_each_row_once(metrics, tmp_path, monkeypatch):
    monkeypatch.setattr(common, "metered", lambda settings: nullcontext(metrics))
    frame = pd.DataFrame(correlated(2000, 4), columns=list("abcd")).assign(time=seconds(range(2000)))
    frame.sample(frac=1, random_state=0).to_csv(tmp_path / "rows.csv", index=False)
    command("monitor", tmp_path / "rows.csv", "--window", "500s", "--store", tmp_path, "--out", tmp_path / "out.csv")
    found = served(metrics)
    assert (found["rows_in_total"], found["rows_out_total"], found["models_total"]) == (
        2000,
        2000,
        len(models_in(tmp_path)),
    )
    assert found["rows_alarmed_total"] == pd.read_csv(tmp_path / "out.csv").alarm.sum()


def test_failures_of_the_store_are_counted(metrics, tmp_path):
    source, node, _ = pipeline(2, Window("100rows"), metrics=metrics)
    node.sink_to_snapshots(tmp_path)
    (tmp_path / "models").touch()
    with pytest.raises(HybridPCAError):
        source.emit(correlated(100, 4))
    assert served(metrics)["state_failures_total snapshot"] >= 1


def test_labels_stay_few_and_a_taken_port_is_named(metrics):
    metrics.regrouped([[worker] for worker in range(500)])
    for worker in range(500):
        metrics.dealt(worker, 1)
    assert sum(name.startswith("worker_rows_total") for name in served(metrics)) == 65
    with pytest.raises(HybridPCAError, match=f"{metrics.port}.*another port"):
        Metrics(metrics.port)


def test_the_manual_names_every_metric():
    names = [*catalogue.HISTOGRAMS, *(f"{name}_total" for name in catalogue.COUNTERS), *catalogue.GAUGES]
    manual = (ROOT / "docs/metrics.md").read_text()
    assert [name for name in (*names, *(age for age, _ in catalogue.AGES.values())) if f"`{name}" not in manual] == []


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize(("rows", "rank"), [(2000, 12), (9, 8)])
def test_constant_and_repeated_columns_leave_the_condition_number_useful(tmp_path, dtype, standardize, rows, rank):
    X = correlated(rows, 12, offset=10)
    X = np.column_stack([X, np.full(rows, 14.62), X[:, :3], X[:, 0] + X[:, 1]]).astype(dtype)
    save_model(HybridPCA(3, standardize=standardize).fit(X).model_, tmp_path)
    model, variances = load_model(tmp_path), svd_pca(X, standardize)[0]
    assert model.rank == rank and variances[rank] < 1e-9
    np.testing.assert_allclose(
        [model.condition, model.kept_condition], variances[0] / variances[[rank - 1, 2]], rtol=1e-4
    )


def test_gaps_leave_it_useful_too():
    X = correlated(3000, 8) @ np.diag([1, 1, 1, 1, 1, 1, 1, 0.02]) @ correlated(8, 8, 1)
    model, variances = HybridPCA(2).fit(with_gaps(X, 0.05)).model_, svd_pca(X)[0]
    assert model.rank == 8 and model.condition == pytest.approx(variances[0] / variances[-1], rel=0.1)


@pytest.mark.parametrize(("share", "measured"), [(1e-9, False), (1e9, True)])
def test_a_wide_matrix_gets_its_condition_number_when_there_is_time(metrics, monkeypatch, share, measured):
    monkeypatch.setattr(site, "_SPECTRUM_SHARE", share)
    source, _, models = pipeline(3, Window("1000rows"), metrics=metrics)
    source.emit(X := correlated(1000, 300))
    variances = svd_pca(X)[0]
    assert models[0].condition == (pytest.approx(variances[0] / variances[-1]) if measured else None)
    assert ("condition_number whole" in served(metrics)) == measured
