"""A monitor keeps faults out of its model, and says what it saw."""

import time

import numpy as np
import pandas as pd
import pytest

from hybridpca import Batch, HybridPCA, NewNormal, Window, load_model, save_model
from hybridpca.errors import InputError
from hybridpca.windows.changes import Change
from tests.support import assert_is_pca_of, command, correlated, pipeline, seconds


def with_fault(rows, fault, width=12):
    X = correlated(rows, width)
    X[fault, 3] += 6
    return X


def monitored(X, window=None, batch_rows=100, client=None, between=None, **options):
    source, node, models = pipeline(4, window or Window("1000rows"), client, monitor=True, **options)
    scored, events = node.scores.sink_to_list(), node.events.sink_to_list()
    for start in range(0, len(X), batch_rows):
        if between:
            between(node, start)
        rows = np.arange(start, min(start + batch_rows, len(X)))
        source.emit(Batch(X[rows], None if window is None or window.by_count else seconds(rows), ids=rows))
    node.flush()
    assert np.concatenate([scores.ids for scores in scored]).tolist() == list(range(len(X)))
    return np.concatenate([scores.alarm for scores in scored]), models, events


def new_normals(events):
    return [(event.time, event.cause) for event in events if isinstance(event, NewNormal)]


@pytest.mark.parametrize("batch_rows", [37, 9000])
@pytest.mark.parametrize("window", [Window("1000rows"), Window("1000rows", "100rows"), Window("1000s", "250s", "0s")])
def test_a_long_fault_is_one_incident_and_is_never_learned(window, batch_rows):
    alarms, models, events = monitored(with_fault(9000, slice(3050, 5550)), window, batch_rows)
    assert alarms[3050:5550].all() and alarms[5550:].mean() < 0.03
    assert max(abs(model.mean[3]) for model in models) < 0.2
    longest = max(events, key=lambda incident: incident.rows)
    bounds = (3050, 5549) if window.by_count else tuple(seconds([3050, 5549]))
    assert (longest.start, longest.end, longest.rows, longest.features[0]) == (*bounds, 2500, "x3")
    assert sum(incident.rows for incident in events) == alarms.sum()


def test_without_monitoring_the_same_fault_is_soon_taken_for_normal():
    source, node, _ = pipeline(4, Window("1000rows", "100rows"))
    scored = node.scores.sink_to_list()
    source.emit(with_fault(6000, slice(3050, 5550)))
    node.flush()
    assert np.concatenate([scores.alarm for scores in scored])[3050:5550].mean() < 0.2


def test_a_model_is_the_pca_of_the_rows_that_did_not_alarm():
    X = with_fault(4000, slice(1500, None, 90))
    alarms, models, _ = monitored(X)
    assert alarms[1500::90].all() and not alarms[:1000].any()
    for model in models:
        rows = slice(model.window_start, model.window_end)
        assert_is_pca_of(model, X[rows][~alarms[rows]])


@pytest.mark.parametrize(("accept_after", "rows"), [(None, 3000), ("400rows", 400)])
@pytest.mark.parametrize("options", [{}, {"decay": 0.5}, {"solver": "sketch"}])
def test_a_change_that_lasts_becomes_the_new_normal(accept_after, rows, options):
    X = with_fault(10_000, slice(2300, None))
    alarms, models, events = monitored(X, accept_after=accept_after, **options)
    ((when, cause),) = new_normals(events)
    assert cause == "accept_after" and abs(when - 2300 - rows) <= 100
    assert alarms[2300:when].all() and alarms[when + 1 :].mean() < 0.03
    assert models[-1].mean[3] > 5.5


def test_a_change_that_comes_and_goes_is_accepted_too():
    _, _, events = monitored(with_fault(9000, (np.arange(9000) > 2000) & (np.arange(9000) % 500 < 250)))
    assert [cause for _, cause in new_normals(events)] == ["accept_after"]


@pytest.mark.parametrize("other_partition", [0, 1])
def test_a_pause_after_a_fault_does_not_make_it_last(other_partition):
    X, times = with_fault(9000, slice(2500, 3000)), np.r_[:3000, 50_000:56_000]
    source, node, models = pipeline(4, Window("1000s", out_of_order="0s", idle_after="0s"), partitions=2, monitor=True)
    events = node.events.sink_to_list()
    for rows in np.split(np.arange(9000), 900):
        source.emit(Batch(X[rows], seconds(times[rows]), other_partition * (rows[0] >= 3000)))
    node.flush()
    assert not new_normals(events)
    assert len(models) >= 7 and max(abs(model.mean[3]) for model in models) < 0.2


def test_separate_faults_are_not():
    _, _, events = monitored(with_fault(12_000, (np.arange(12_000) > 2000) & (np.arange(12_000) % 2000 > 1400)))
    assert not new_normals(events)


@pytest.mark.parametrize("asked", [2000, 2900])
@pytest.mark.parametrize("way", ["node", "command"])
def test_rebaseline_takes_the_present_as_normal(tmp_path, way, asked):
    def between(node, start):
        if start == 0:
            node.sink_to_snapshots(tmp_path)
        elif start == asked and way == "node":
            node.rebaseline()
        elif start == asked:
            command("rebaseline", tmp_path)
            time.sleep(2)

    alarms, models, events = monitored(with_fault(6000, slice(2000, None)), between=between)
    ((when, cause),) = new_normals(events)
    assert cause == "rebaseline" and abs(when - asked) <= 1
    assert alarms[2000:asked].all() and alarms[asked:].mean() < 0.03
    assert all(model.mean[3] > 5.5 for model in models[2:])


def test_on_a_cluster_a_starting_model_guards_from_the_first_row(clients):
    X = with_fault(7000, slice(2000, 4200))
    init = HybridPCA(4).fit(X[:2000]).model_
    alarms, models, _ = monitored(X[2000:], Window("1000rows", "200rows"), client=clients(2), init=init)
    assert alarms[:2200].all() and alarms[2200:].mean() < 0.03
    assert models and max(abs(model.mean[3]) for model in models) < 0.2


def test_a_fault_in_one_partition_stays_out():
    X = correlated(8000, 12)
    source, node, models = pipeline(4, Window("1000rows"), partitions=2, monitor=True)
    events = node.events.sink_to_list()
    for index, batch in enumerate(np.split(X, 40)):
        source.emit(Batch(batch + 6 * (index % 2 and 15 < index < 28), partition=index % 2))
    node.flush()
    longest = max(events, key=lambda incident: incident.rows)
    assert longest.partition == 1 and longest.rows in (1200, 1201)
    assert max(abs(model.mean).max() for model in models) < 0.2


def test_a_flag_that_is_set_now_and_then_does_not_drive_the_limit_up():
    flags = np.random.default_rng(0).random(60_000) < np.where(np.arange(60_000) < 4000, 0.002, 0.02)
    alarms, models, _ = monitored(np.column_stack([correlated(60_000, 8), flags]), batch_rows=1000)
    assert models[-1].limits.distance < 150 and alarms[30_000:].mean() < 0.02


def test_smoothing_is_a_running_median_whatever_the_batches():
    X, scores = with_fault(3000, np.r_[2100, 2200:2260]), {}
    for smooth, batch_rows in ((1, 1000), (5, 1000), (5, 3)):
        source, node, _ = pipeline(4, Window("2000rows"), monitor=True, smooth=smooth)
        scored = node.scores.sink_to_list()
        for batch in (X[:2000], *np.array_split(X[2000:], 1000 // batch_rows)):
            source.emit(batch)
        node.flush()
        scores[smooth, batch_rows] = np.concatenate([batch.score for batch in scored])[2000:]
    expected = pd.Series(scores[1, 1000]).rolling(5).median()[4:]
    np.testing.assert_allclose([scores[5, 1000][4:], scores[5, 3][4:]], [expected, expected])
    assert np.flatnonzero(scores[5, 3] > 1).tolist() == list(range(202, 262))
    assert [named[0] for batch in scored for named in batch.top_features[batch.alarm]] == ["x3"] * 60


@pytest.mark.parametrize("monitor", [False, True])
@pytest.mark.parametrize("routing", ["rebalance", "key"])
def test_lags_follow_each_key_across_batches_and_workers(clients, routing, monitor):
    X, keys = correlated(600, 3), np.random.default_rng(0).choice(["a", "b", "c"], 600)
    source, node, models = pipeline(4, Window("600rows"), clients(2), routing=routing, lags=2, monitor=monitor)
    scored = node.scores.sink_to_list()
    for rows in np.split(np.arange(600), [1, 3, 40, 41, 300]):
        source.emit(Batch(X[rows], keys=keys[rows]))
    node.flush()
    earlier = [pd.DataFrame(X).groupby(keys).shift(lag) for lag in range(3)]
    assert_is_pca_of(models[0], pd.concat(earlier, axis=1).dropna().to_numpy())
    assert sum(map(len, scored)) == 600


def test_a_change_is_found_alike_in_any_batches():
    alarms = np.random.default_rng(0).random(3000) < np.repeat([0.01, 0.6, 0.01, 0.2, 0.01, 0.9], 500)
    ticks, whole, in_parts = np.arange(3000), Change(0.01, 750), Change(0.01, 750)
    within = whole.follow(alarms, ticks)
    parts = [in_parts.follow(alarms[part], part) for part in np.array_split(ticks, 171)]
    np.testing.assert_array_equal(np.concatenate(parts), within)
    assert within[[400, 600, 990, 1200, 2600]].tolist() == [False, True, True, False, True]
    assert whole.since == in_parts.since and 2430 < whole.since < 2505


def test_the_command_gives_the_same_on_any_workers_and_explains_its_alarms(tmp_path):
    frame = pd.DataFrame(with_fault(8000, np.r_[2500:2900, 4200:8000])).add_prefix("=s")
    frame.assign(time=seconds(np.arange(8000))).to_parquet(tmp_path / "rows.parquet", row_group_size=700)
    outputs = []
    for workers in (0, 2):
        files = ["--store", tmp_path / str(workers), "--out", tmp_path / "out.parquet", "--events", tmp_path / "e.csv"]
        options = ["--time-column", "time", "--window", "20min", "--slide", "5min", "--accept-after", "30min"]
        said = command("monitor", tmp_path / "rows.parquet", *files, *options, "--workers", workers)
        outputs.append(pd.read_parquet(tmp_path / "out.parquet"))
    pd.testing.assert_frame_equal(*outputs, rtol=1e-6)
    output, events = outputs[0], pd.read_csv(tmp_path / "e.csv", parse_dates=["start", "end"])
    assert output.alarm[2500:2900].all() and not output.alarm[:300].any() and output.alarm[6100:].mean() < 0.03
    assert output.top_features.notna().equals(output.alarm) and output.top_features[2600].startswith("=s3, ")
    fault = events[events.rows.between(400, 402)].iloc[0]
    assert fault.end.tz_localize(None) - seconds(2899) <= pd.Timedelta("1s") and fault.features.startswith("'=s3")
    assert events.rows.sum() == output.alarm.sum() and (events.event == "accept_after").sum() == 1
    assert "New normal at 2026-01-01T01:3" in said
    version = int(output.model_version[2600])
    assert load_model(tmp_path / "2", version).score(frame.iloc[2600]).score == pytest.approx(output.score[2600])


def test_a_request_waits_for_a_job_that_starts_from_that_model(tmp_path):
    np.save(tmp_path / "old.npy", correlated(2000, 12))
    np.save(tmp_path / "new.npy", with_fault(2000, slice(None)))
    store = ["--store", tmp_path / "s"]
    job = ["monitor", tmp_path / "new.npy", *store, "--init", tmp_path / "s", "--window", "1000rows"]
    command("fit", tmp_path / "old.npy", *store)
    assert "2,000 alarms" in command(*job)
    command("rebaseline", tmp_path / "s")
    assert "New normal at row 0" in command(*job)
    assert "New normal" not in command(*job)
    assert load_model(tmp_path / "s").mean[3] > 5.5


@pytest.fixture(scope="module")
def init():
    return HybridPCA(4).fit(correlated(3000, 12)).model_


def watch(batches, window, **options):
    source, node, models = pipeline(4, window, monitor=True, **options)
    scored, events = node.scores.sink_to_list(), node.events.sink_to_list()
    for batch in batches:
        source.emit(batch)
    node.flush()
    return np.concatenate([scores.alarm for scores in scored]), models, new_normals(events)


def test_a_spike_that_smoothing_hides_is_not_learned(init):
    X = with_fault(4000, slice(2300, 2700))
    X[1500, 3] += 1000
    alarms, _, _ = monitored(X, smooth=5, init=init)
    assert not alarms[1500] and alarms[2302:2700].all()


def test_an_alarm_before_a_pause_does_not_backdate_a_fault_after_it(init):
    X, times = with_fault(2400, np.r_[1190, 1205:1600]), seconds(np.r_[:1200, 36_000:37_200])
    batches = (Batch(X[rows], times[rows]) for rows in np.split(np.arange(2400), 240))
    alarms, _, accepted = watch(batches, Window("10min"), init=init)
    assert alarms[1205:1600].all() and not accepted


def test_a_partition_with_a_backlog_has_its_own_clock(init):
    X = with_fault(2600, slice(2100, 2300))
    behind = (Batch(X[2000 + rows], seconds(rows), 1) for rows in np.split(np.arange(600), 12))
    batches = [Batch(X[:2000], seconds(np.arange(2000))), *behind]
    alarms, _, accepted = watch(batches, Window("10min"), init=init, partitions=2)
    assert alarms[2100:2300].all() and not accepted


def test_a_key_that_fails_and_falls_silent_holds_up_nothing(init):
    X = with_fault(6000, np.r_[:50, 3100:3400])
    batches = (Batch(rows, keys="alive" if index else "dead") for index, rows in enumerate(np.split(X, 120)))
    alarms, models, accepted = watch(batches, Window("1000rows"), init=init, smooth=3)
    assert alarms[3101:3400].all() and not accepted and len(models) >= 5


@pytest.mark.parametrize("batch_rows", [50, 4000])
def test_a_fault_that_has_ended_is_no_part_of_a_new_normal(init, batch_rows):
    X = with_fault(4000, slice(1000, None))
    X[100:200, 7] += 50
    _, models, events = monitored(X, Window("2000rows"), batch_rows, init=init, accept_after="500rows")
    ((when, _),) = new_normals(events)
    assert 1430 < when < 1550 and max(abs(model.mean[7]) for model in models) < 0.2


def test_frequent_spikes_dull_the_monitor_only_until_their_direction_is_learned(init):
    X = with_fault(30_000, slice(28_300, 28_400))
    X[1000::50, 7] += 1000
    alarms, models, _ = monitored(X, init=init, batch_rows=1000)
    assert alarms[1000:8000:50].all() and alarms[28_300:28_400].all() and models[-1].limits.distance < 100


def test_an_input_without_rows_is_refused(tmp_path, init):
    save_model(init, tmp_path / "s")
    pd.DataFrame(np.empty((0, 12))).add_prefix("x").to_parquet(tmp_path / "none.parquet")
    with pytest.raises(InputError, match="0 rows"):
        command(
            "monitor",
            tmp_path / "none.parquet",
            "--store",
            tmp_path / "s",
            "--init",
            tmp_path / "s",
            "--window",
            "99rows",
        )
