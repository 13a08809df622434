"""Each alert on a job that has its trouble, and on one that comes close to it. A sample is a minute."""

import re
import subprocess

import pytest
import yaml

from tests.support import ROOT

FOLDER = ROOT / "monitoring/prometheus"
RULES = {rule["alert"]: rule for rule in yaml.safe_load((FOLDER / "rules.yml").read_text())["groups"][0]["rules"]}
RISING = "0+60x120"


def latencies(fast):
    """Batches that are not `fast` take up to 5 s."""
    return {f'latency_seconds_bucket{{le="{le}"}}': RISING if le != "0.1" else fast for le in ("0.1", "5", "+Inf")}


def ages(kind, age, interval=None):
    found = {f'state_age_seconds{{kind="{kind}"}}': f"{age}x120"}
    return found | ({f'state_interval_seconds{{kind="{kind}"}}': f"{interval}x120"} if interval else {})


def conditions(kept, whole):
    return {'condition_number{part="kept"}': f"{kept}x120", 'condition_number{part="whole"}': f"{whole}x120"}


def errors(scored, own):
    return {"scored_error_total": scored, "rows_out_total": RISING, "reconstruction_error": own}


# For each alert, the series on which it fires, and those on which it stays quiet.
CASES = {
    "LatencyRising": ([latencies("0+60x100 6000x19")], [latencies(RISING), latencies("0x120")]),
    "ConsumerLag": (
        [{"kafka_lag_messages": "0+1000x120"}],
        [{"kafka_lag_messages": "900000-1000x120"}, {"kafka_lag_messages": "0+10x120"}],
    ),
    "WatermarkStalled": (
        [{"watermark_timestamp_seconds": "0+60x90 5400x29", "rows_in_total": RISING}],
        [
            {"watermark_timestamp_seconds": RISING, "rows_in_total": RISING},
            {"watermark_timestamp_seconds": "5x120", "rows_in_total": "5x120"},
        ],
    ),
    "WorkersLost": ([{"workers": "4x110 3x9"}], [{"workers": "2x110 4x9"}, {"workers": "4x118 3 4"}]),
    "SnapshotStale": (
        [ages("snapshot", 400, 60), ages("snapshot", 4000)],
        [ages("snapshot", 100, 60), ages("snapshot", 4000, 86_400), ages("snapshot", 400), ages("checkpoint", 400, 60)],
    ),
    "CheckpointStale": ([ages("checkpoint", 400, 60)], [ages("checkpoint", 100, 60), ages("snapshot", 400, 60)]),
    "IllConditioned": ([conditions(10**7, 10**8), conditions(10, 10**11)], [conditions(1000, 10**8)]),
    "SolverUnconverged": ([{"unconverged_models_total": "0x110 1x9"}], [{"unconverged_models_total": "0x20 1x99"}]),
    "ComponentsOscillating": (
        [{"components": "5x9 6x9 " * 6 + "5"}],
        [{"components": "200-1x120"}, {"components": "5x9 6x9 " * 6 + "5", "keys": "2x120"}],
    ),
    "ErrorRising": (
        [errors("0+60x95 6000+300x24", "1x120"), {"reconstruction_error": "1x95 3x24"}],
        [errors("0+70x120", "1x120")],
    ),
}


@pytest.mark.parametrize("alert", RULES)
def test_an_alert_fires_and_stays_quiet(promtool, tmp_path, alert):
    def case(series, fires):
        firing = f'count(ALERTS{{alertname="{alert}", alertstate="firing"}})'
        return {
            "interval": "1m",
            "input_series": [{"series": f"hybridpca_{name}", "values": values} for name, values in series.items()],
            "promql_expr_test": [
                {"expr": firing, "eval_time": "120m", "exp_samples": [{"labels": "{}", "value": 1}] * fires}
            ],
        }

    firing, quiet = CASES[alert.removeprefix("Hybridpca")]
    tests = [case(series, True) for series in firing] + [case(series, False) for series in quiet]
    (tmp_path / "test.yml").write_text(yaml.safe_dump({"rule_files": [str(FOLDER / "rules.yml")], "tests": tests}))
    done = subprocess.run([promtool, "test", "rules", tmp_path / "test.yml"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_configuration_is_valid(promtool):
    done = subprocess.run([promtool, "check", "config", FOLDER / "prometheus.yml"], capture_output=True, text=True)
    assert f"{len(RULES)} rules found" in done.stdout and done.returncode == 0


def test_each_alert_has_its_section():
    headings = re.findall(r"^## (.*)", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    sections = [f"docs/troubleshooting.md#{heading.lower().replace(' ', '-')}" for heading in headings]
    assert [rule["annotations"]["runbook"] for rule in RULES.values()] == sections
