"""The detection benchmark's figures that must not slip."""

import pytest

from workflows.benchmarks import detection


def test_the_published_tennessee_eastman_counts(shared, tmp_path):
    assert detection.textbook_counts(tmp_path) == detection.PUBLISHED


def test_tennessee_eastman_with_the_defaults(shared, tmp_path):
    detected, false_alarms = detection.plant_defaults(tmp_path)
    assert detected >= 0.8 and false_alarms <= 0.03


def test_a_monitor_does_not_learn_the_plants_faults(shared, tmp_path):
    assert detection.plant_monitored(tmp_path, "--slide", "100rows") >= 0.99


@pytest.mark.parametrize("kind", ["Gaussian", "heavy-tailed", "autocorrelated"])
@pytest.mark.parametrize(("width", "options"), [(30, {}), (30, {"monitor": False}), (270, {"windows": 50})])
@pytest.mark.slow
def test_false_alarms_stay_at_their_rate(kind, width, options):
    first, last = detection.steady_rates(kind, width, 1000, **options)
    assert 0.005 <= first <= 0.02 and 0.005 <= last <= 0.02
