"""Reduced rows by entity, in Redis and through Feast."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import streamz

from hybridpca import Batch, HybridPCAError, Window, load_model
from hybridpca.sinks.online import Online
from hybridpca.sinks.vectors import Vectors
from tests.jobs import Job
from tests.servers import eventually
from tests.support import command, correlated, models_in, pipeline, seconds
from tests.topics import Rows

pytestmark = pytest.mark.usefixtures("in_folder")
X = correlated(600, 5)
FRAME = pd.DataFrame(X).add_prefix("f").assign(time=seconds(range(600)), pump=["a", "b é", "7"] * 200)
WINDOW = ["--window", "100s", "--components", 2, "--store", "store"]


def stored(redis):
    """As docs/features.md has it."""
    found = {key.decode().removeprefix("pca:features:"): redis.client.hgetall(key) for key in redis.client.keys("*:f*")}
    return {
        entity: (
            np.datetime64(int(row[b"event_time"]), "us"),
            int(row[b"model_version"]),
            np.frombuffer(row[b"components"], "<f4"),
        )
        for entity, row in found.items()
    }


def assert_newest_rows(found, keyed=False):
    assert set(found) == set(FRAME.pump)
    for row, entity in FRAME.pump[-3:].items():
        time, version, vector = found[entity]
        model = load_model("store", version, key=entity if keyed else None)
        assert time == seconds(row) and model.rotation.size
        np.testing.assert_allclose(vector, model.transform(X[row]), rtol=1e-5)


def test_each_entity_keeps_its_newest_row_in_any_order(redis):
    rng, store = np.random.default_rng(0), Online(redis.url()).open()
    entities, times = rng.integers(0, 12_000, 40_000), seconds(0) + rng.integers(0, 9, 40_000).astype("m8[us]")
    components = rng.normal(size=(40_000, 3))
    components[::2, 2] = np.nan
    for part in np.split(np.arange(40_000), [5, 900, 35_000]):
        store.put(Vectors.of(pa.array(entities[part]), times[part], components[part], part))
    newest = (
        pd.DataFrame({"entity": entities, "time": times}).sort_values("time", kind="stable").groupby("entity").tail(1)
    )
    found = stored(redis)
    assert {entity: row for entity, (_, row, _) in found.items()} == {str(e): row for row, e in newest.entity.items()}
    for time, row, vector in found.values():
        assert time == times[row] and vector.tolist() == components[row, : 2 + row % 2].astype("f4").tolist()


def test_rows_without_entity_or_model_or_from_the_future_are_left_out(redis):
    times = np.array(["2026-01-01"] * 4 + ["2200-01-01"], "M8[s]")
    components = np.array([[1.0], [2], [3], [np.nan], [5]])
    Online(redis.url()).open().put(Vectors.of(pa.array(["a", None, "", "a", "a"]), times, components, np.arange(5)))
    assert {entity: version for entity, (_, version, _) in stored(redis).items()} == {"a": 0}


@pytest.mark.parametrize(
    "options", [["--entity", "pump"], ["--model-per", "pump"], ["--id-column", "pump", "--follow"]]
)
def test_the_commands(redis, options):
    Path("in").mkdir()
    FRAME.to_parquet("in/rows.parquet")
    more = ["--until-caught-up", "--init", "store"] if "--follow" in options else ["--out", "out.csv"]
    if "--follow" in options:
        command("fit", "in", "--store", "store", "--components", 2, "--ignore", "pump")
    command("run", "in", *WINDOW, "--online", redis.url(), *options, *more)
    found = stored(redis)
    if "--follow" in options:
        assert all(model.rotation.size for model in models_in("store")[1:])
        assert {entity: time for entity, (time, _, _) in found.items()} == dict(
            zip(FRAME.pump, FRAME.time, strict=True)
        )
    else:
        assert_newest_rows(found, keyed="--model-per" in options)
        assert len(pd.read_csv("out.csv")) == 600


@pytest.mark.parametrize("keyed", [False, True])
def test_a_pushed_stream(redis, keyed):
    source, node, _ = pipeline(2, Window("100s"), model_per_key=keyed)
    node.sink_to_snapshots("store")
    node.sink_to_features(redis.url())
    for _, part in FRAME.groupby(FRAME.index // 50):
        source.emit(Batch(X[part.index], part.time, **{"keys" if keyed else "ids": part.pump}))
        if part.index[0] == 400:
            eventually(lambda: node.counts.models >= (9 if keyed else 3))
    node.flush()
    assert_newest_rows(stored(redis), keyed)


def test_vectors_stay_comparable_when_components_change_places(redis):
    """Two directions of nearly equal variance."""
    rows, probe = np.random.default_rng(0).normal(size=(4000, 4)) * [1, 1, 0.01, 0.01], np.array([5.0, 0, 0, 0])
    spreads = {}
    for align in (None, False):
        source, node, models = pipeline(2, Window("400rows"), align=align)
        node.sink_to_features(redis.url())
        source.emit(Batch(rows, seconds(range(4000)), ids=np.arange(4000) % 5))
        node.flush()
        spreads[align] = np.ptp([model.transform(probe) for model in models], axis=0).max()
    assert spreads[None] < 0.4 and spreads[False] > 2


def test_a_kafka_job_waits_for_redis_and_loses_no_entity(tmp_path, kafka, redis):
    rows, topic = Rows.made(1000), kafka.topic()
    keys = [b"k%d" % row for row in range(1000)]
    rows.send(kafka, topic, slice(500), keys=keys)
    words = ["run", kafka.url(topic), "--time-column", "time", "--ignore", "id", *WINDOW, "--workers", 0]
    with Job(tmp_path, *words, "--online", redis.url()) as job:
        eventually(lambda: len(stored(redis)) == 500)
        redis.kill()
        rows.send(kafka, topic, slice(500, None), keys=keys[500:])
        job.says("Trying again after: Cannot use redis://")
        redis.start()
        eventually(lambda: set(stored(redis)) >= {key.decode() for key in keys[500:]})
        assert job.stop() == 0


def test_refusals(redis):
    FRAME.to_parquet("rows.parquet")
    FRAME.drop(columns="time").to_parquet("untimed.parquet")
    for file, options, message in [
        ("rows", ["--online", redis.url()], "Name its column with --entity"),
        ("rows", ["--online", "out.csv", "--entity", "pump"], "must be redis://"),
        ("rows", ["--entity", "pump"], "Add --online"),
        ("rows", ["--online", redis.url(), "--entity", "pump", "--id-column", "f0"], "Leave out --id-column"),
        ("untimed", ["--online", redis.url(), "--entity", "pump"], "need times"),
    ]:
        with pytest.raises(HybridPCAError, match=message):
            command("run", f"{file}.parquet", "--window", "100rows", "--store", "store", *options)
    with pytest.raises(HybridPCAError, match="needs checkpoints"):
        streamz.Stream().windowed_pca(2, Window("1s")).sink_to_features(offline="table")


THROUGH_FEAST = """
import json, os, sys, feast, pandas
from click.testing import CliRunner
from feast.cli.cli import cli as feast_command
from tests.support import command

here = os.getcwd()
applied = CliRunner().invoke(feast_command, ["--chdir", "repository", "apply"], catch_exceptions=False)
assert applied.exit_code == 0 and pandas.__version__ < "3", applied.output
os.chdir(here)
command(*sys.argv[1:], "rows.parquet")
command(*sys.argv[1:], "older.parquet", "--store", "older")
wanted = ["pumps:components", "pumps:model_version"], [{"pump": name} for name in ("a", "b é", "7")]
print(json.dumps(feast.FeatureStore("repository").get_online_features(*wanted).to_dict()))
"""


def test_feast_returns_the_pushed_vectors(redis, feast_python):
    FRAME.to_parquet("rows.parquet")
    FRAME[:300].to_parquet("older.parquet")
    command("fit", "rows.parquet", "--store", "fitted", "--components", 2, "--ignore", "pump")
    command("feast", "fitted", "--entity", "pump", "--view", "pumps", "--out", "repository/pumps.py")
    online = {"type": "redis", "connection_string": f"127.0.0.1:{redis.port}"}
    settings = {"project": "plant", "provider": "local", "registry": "registry.db", "online_store": online}
    Path("repository/feature_store.yaml").write_text(json.dumps(settings | {"entity_key_serialization_version": 3}))
    words = ["run", *WINDOW, "--online", "feast://repository/pumps", "--entity", "pump"]
    prelude = f"import sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r})"
    done = subprocess.run(
        [feast_python, "-c", prelude + THROUGH_FEAST, *map(str, words)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    got = json.loads(done.stdout.splitlines()[-1])
    rows = zip(got["pump"], seconds([597, 598, 599]), got["model_version"], got["components"], strict=True)
    assert_newest_rows({entity: rest for entity, *rest in rows})
    with pytest.raises(HybridPCAError, match="must be a letter and then"):
        command("feast", "fitted", "--entity", "pump", "--view", 'x"); import os #')
