"""The commands on a real broker."""

import base64
import json
import shutil
import time
from glob import glob

import numpy as np
import pandas as pd
import pytest
from confluent_kafka import ConsumerGroupTopicPartitions, Producer, TopicPartition
from confluent_kafka.admin import NewPartitions

from hybridpca import HybridPCAError, load_model
from hybridpca.sources import kafka_feed, kafka_reader, kafka_topic
from tests.jobs import Job
from tests.servers import eventually, free_port
from tests.support import assert_is_pca_of, command, correlated, models_in
from tests.topics import EPOCH_MS, Rows, frame_of

WINDOW = ["--window", "30s", "--slide", "10s", "--components", 2]
FIELDS = ["--time-column", "time", "--id-column", "id"]


pytestmark = pytest.mark.usefixtures("in_folder")


def catch_up(url, *options, name="run"):
    return command(name, url, "--store", "store", "--until-caught-up", *options)


@pytest.mark.parametrize(
    ("partitions", "workers", "routing"),
    [
        (1, 0, "rescale"),
        (3, 2, "rescale"),
        pytest.param(1, 3, "rescale", marks=pytest.mark.slow),
        pytest.param(3, 2, "rebalance", marks=pytest.mark.slow),
    ],
)
def test_a_backlog_gives_the_same_windows_however_it_is_read(kafka, monkeypatch, partitions, workers, routing):
    monkeypatch.setattr(kafka_feed, "BLOCK_BYTES", 8000)
    monkeypatch.setattr(kafka_reader, "_READ_BYTES", 9000)
    # Many rows lag by more than the ten seconds that are allowed.
    rows, topic, out = Rows.made(3000, partitions, disorder=45), kafka.topic(partitions), kafka.topic(2)
    rows.send(kafka, topic)
    said = catch_up(
        kafka.url(topic), *WINDOW, *FIELDS, "--out", kafka.url(out), "--workers", workers, "--routing", routing
    )
    rows.assert_models(models_in("store"), 30, 10)
    messages = kafka.read(out)
    output = frame_of(messages)
    rows.assert_output(output, models_in("store"))
    assert "3,000 rows (" in said and "(0 late" not in said
    assert [message.key().decode() for message in messages] == output.id.tolist()
    numbers = output.id.str[1:].astype(int)
    assert (output.kafka_offset * partitions + output.kafka_partition == numbers).all()
    assert (pd.to_datetime(output.time).dt.tz_localize(None) == rows.times[numbers]).all()


@pytest.mark.parametrize("workers", [0, 2])
def test_windows_by_count_take_the_partitions_in_order_of_time(kafka, monkeypatch, workers):
    monkeypatch.setattr(kafka_reader, "_READ_BYTES", 3000)
    rows, topic = Rows.made(2000, 3, dtype=np.float32), kafka.topic(3)
    rows.send(kafka, topic, values=[row.tobytes() for row in rows.X], keys=[f"k{row}" for row in range(2000)])
    catch_up(
        kafka.url(topic),
        "--window",
        "300rows",
        "--slide",
        "150rows",
        "--components",
        2,
        "--out",
        "out.csv",
        "--workers",
        workers,
    )
    models, output = models_in("store"), pd.concat(map(pd.read_csv, glob("out.csv/part-*")))
    assert [model.window_end for model in models] == list(range(150, 2000, 150))
    for model in models:
        assert_is_pca_of(model, rows.X[model.window_start : model.window_end], standardize=True)
    assert sorted(output.kafka_key.str[1:].astype(int)) == list(range(2000))
    assert list(output)[:5] == ["kafka_time", "kafka_partition", "kafka_offset", "kafka_row", "kafka_key"]


def test_a_job_resumes_on_other_workers_from_its_checkpoint_alone(kafka, two_processes):
    rows, topic = Rows.made(1500, 2, disorder=5), kafka.topic(2)
    clusters = [["--workers", 0], ["--scheduler", two_processes.scheduler.address], ["--workers", 3]]
    for part, cluster in enumerate(clusters):
        rows.send(kafka, topic, slice(500 * part, 500 * part + 500))
        said = catch_up(
            kafka.url(topic), *WINDOW, *FIELDS, "--out", "out.parquet", "--group", f"{topic}-{part}", *cluster
        )
        assert "Read 500 rows" in said
        (asked,) = kafka.admin.list_consumer_group_offsets([ConsumerGroupTopicPartitions(f"{topic}-{part}")]).values()
        assert [place.offset for place in asked.result().topic_partitions] == [250 * (part + 1)] * 2
    rows.assert_models(models_in("store"), 30, 10)
    rows.assert_output(pd.read_parquet("out.parquet"), models_in("store"))


@pytest.mark.parametrize("out", ["kafka", "out.parquet"])
@pytest.mark.parametrize("damage", ["newest", "every part"])
@pytest.mark.slow
def test_an_older_checkpoint_repeats_no_row_and_no_model(kafka, tmp_path, caplog, out, damage):
    rows, topic = Rows.made(900, 2), kafka.topic(2)
    url = kafka.url(reduced := kafka.topic()) if out == "kafka" else out
    for part in range(3):
        rows.send(kafka, topic, slice(300 * part, 300 * part + 300))
        kafka.send(topic, [b"junk"])
        catch_up(kafka.url(topic), *WINDOW, *FIELDS, "--out", url)
        if part == 1:
            folder = tmp_path / "store/checkpoints"
            for file in [max(folder.glob("0*"))] if damage == "newest" else (folder / "parts").iterdir():
                file.write_bytes(file.read_bytes()[:-30])
    assert "Going back to the checkpoint before" in caplog.text
    rows.assert_models(models_in("store"), 30, 10)
    rows.assert_output(frame_of(kafka.read(reduced)) if out == "kafka" else pd.read_parquet(out), models_in("store"))
    assert pd.read_parquet("store/dead-letters.parquet").kafka_offset.tolist() == [150, 301, 452]


def test_a_checkpoint_within_a_message_of_many_rows(kafka, monkeypatch):
    from hybridpca.stream import followed_job

    rows, topic = Rows.made(1200), kafka.topic()
    kafka.send(topic, [b"[%b]" % b",".join(rows.objects(slice(start, start + 600))) for start in (0, 600)])
    monkeypatch.setattr(followed_job, "_TURN_SECONDS", 1e-4)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        save = followed_job.Keeper.save
        patch.setattr(
            followed_job.Keeper,
            "save",
            lambda *given: (save(*given), given[0].drain(), 1 / (given[1]["positions"][0][1] < 200)),
        )
        catch_up(kafka.url(topic), *WINDOW, *FIELDS, "--out", "out.parquet", "--checkpoint-every", "0s")
    assert 200 <= len(pd.read_parquet("out.parquet")) < 600
    catch_up(kafka.url(topic), *WINDOW, *FIELDS, "--out", "out.parquet")
    rows.assert_models(models_in("store"), 30, 10)
    rows.assert_output(output := pd.read_parquet("out.parquet"), models_in("store"))
    assert output.kafka_row.tolist() == 2 * list(range(600))


def test_dead_letters_empty_messages_and_a_row_from_2099(kafka):
    rows, topic, letters = Rows.made(900), kafka.topic(), kafka.topic()
    stray = json.dumps(json.loads(rows.objects(slice(1))[0]) | {"time": "2099-01-01T00:00:00Z"}).encode()
    values = [
        b"\xff not json",
        *rows.objects(slice(400)),
        None,
        b"",
        stray,
        b'{"f0": 1}',
        *rows.objects(slice(400, None)),
        None,
    ]
    kafka.send(topic, values)
    said = catch_up(kafka.url(topic), *WINDOW, *FIELDS, "--dead-letters", kafka.url(letters))
    assert "901 rows (0 late, 1 from the future), 3 empty messages, 2 dead letters" in said
    rows.assert_models(models_in("store"), 30, 10)
    refused = frame_of(kafka.read(letters))
    assert refused.kafka_offset.tolist() == [0, 404] and "lacks the field 'time'" in refused.reason[1]
    assert list(map(base64.b64decode, refused.value_base64)) == [values[0], values[404]]


@pytest.mark.parametrize("column", ["machine", "kafka_key"])
def test_a_model_for_each_key_resumes(kafka, column):
    X, topic, out = correlated(1200, 3) + 50 * (np.arange(1200)[:, None] % 3), kafka.topic(2), kafka.topic()
    producer = Producer(kafka.config())
    for half in np.split(np.arange(1200), 2):
        for row in half.tolist():
            fields = dict(zip("abc", X[row], strict=True)) | ({"machine": row % 3} if column == "machine" else {})
            producer.produce(topic, json.dumps(fields), str(row % 3), partition=row % 3 % 2)
        producer.flush()
        catch_up(kafka.url(topic), "--window", "160rows", "--model-per", column, "--out", kafka.url(out))
    assert (
        len(frame_of(kafka.read(out)).drop_duplicates(["kafka_partition", "kafka_offset"]))
        == len(kafka.read(out))
        == 1200
    )
    for key in range(3):
        assert_is_pca_of(load_model("store", key=key), X[key::3][160:320], standardize=True)


def test_a_gap_of_a_year_takes_no_time(kafka):
    rows, topic = Rows.made(1200, 2), kafka.topic(2)
    rows.milliseconds[600:] += 365 * 86_400_000
    rows.send(kafka, topic)
    catch_up(kafka.url(topic), "--window", "2s", "--slide", "1s", "--components", 2, "--keep", 200)
    assert [model.n_samples for model in models_in("store")] == [10, *[20] * 59, 10, 10, *[20] * 48]


def test_only_committed_transactions_count(kafka):
    rows, topic = Rows.made(900), kafka.topic()
    producer = kafka.producer(transactional_id=topic)
    producer.init_transactions(30)
    for start in range(0, 900, 300):
        for end in (producer.commit_transaction, producer.abort_transaction):
            producer.begin_transaction()
            rows.send(kafka, topic, slice(start, start + 300), producer=producer)
            end()
    producer.begin_transaction()
    rows.send(kafka, topic, slice(50), producer=producer)
    catch_up(kafka.url(topic), *WINDOW, *FIELDS, "--out", "out.parquet", "--workers", 2)
    rows.assert_models(models_in("store"), 30, 10)
    rows.assert_output(pd.read_parquet("out.parquet"), models_in("store"))


def test_a_compacted_topic(kafka):
    rows, topic = Rows.made(3000), kafka.topic(cleanup_policy="compact", segment_ms=100, min_cleanable_dirty_ratio=0)
    kafka.send(topic, rows.objects(slice(2900)), keys=[str(row if row % 10 == 0 else -1) for row in range(2900)])
    time.sleep(0.2)
    kafka.send(topic, rows.objects(slice(2900, None)), keys=list(map(str, range(2900, 3000))))
    left = eventually(lambda: len(held := kafka.read(topic)) == 391 and held, what="compaction")
    catch_up(kafka.url(topic), *WINDOW, *FIELDS, "--out", "out.parquet", "--workers", 2)
    assert pd.read_parquet("out.parquet").kafka_offset.tolist() == [message.offset() for message in left]


def test_offsets_lost_to_retention_stop_the_job(kafka):
    rows, topic = Rows.made(600), kafka.topic()
    rows.send(kafka, topic, slice(200))
    catch_up(kafka.url(topic), *WINDOW)
    rows.send(kafka, topic, slice(200, None))
    next(iter(kafka.admin.delete_records([TopicPartition(topic, 0, 250)]).values())).result()
    with pytest.raises(HybridPCAError, match=r"lost offsets 200 to 249 to retention.*--skip-lost"):
        catch_up(kafka.url(topic), *WINDOW)
    assert "Read 350 rows" in catch_up(kafka.url(topic), *WINDOW, "--skip-lost")


def test_a_new_topic_of_the_same_name_is_refused(kafka):
    rows, topic = Rows.made(100), kafka.topic()
    rows.send(kafka, topic)
    catch_up(kafka.url(topic), *WINDOW)
    kafka.admin.delete_topics([topic])[topic].result()
    kafka.topic(name=topic)
    rows.send(kafka, topic)
    with pytest.raises(HybridPCAError, match="one of the same name"):
        catch_up(kafka.url(topic), *WINDOW)
    assert "Read 100 rows" in catch_up(kafka.url(topic), *WINDOW, "--no-resume")


def test_where_a_new_job_starts(kafka):
    rows, topic = Rows.made(300), kafka.topic()
    rows.send(kafka, topic, slice(200))
    assert "Read 150 rows" in catch_up(kafka.url(topic), *WINDOW, "--start", np.datetime64(EPOCH_MS + 5000, "ms"))
    shutil.rmtree("store")
    assert "has had no rows" in catch_up(kafka.url(topic), *WINDOW, "--start", "latest")
    rows.send(kafka, topic, slice(200, None))
    assert "Read 100 rows" in catch_up(kafka.url(topic), *WINDOW, "--start", "latest")


def test_an_empty_partition_is_passed_over_once_it_is_idle(kafka):
    rows, topic = Rows.made(900), kafka.topic(2)
    rows.send(kafka, topic)
    catch_up(kafka.url(topic), *WINDOW, "--idle-after", "1s")
    rows.assert_models(models_in("store"), 30, 10)


def test_sasl_over_tls(kafka, tmp_path):
    rows, topic, out = Rows.made(400), kafka.topic(), kafka.topic()
    rows.send(kafka, topic)
    source, sink = (f"kafka://{kafka.secure_address}/{name}" for name in (topic, out))

    def run(**changed):
        (tmp_path / "job.yaml").write_text(json.dumps({"kafka_options": kafka.secure_options | changed}))
        catch_up(source, *WINDOW, *FIELDS, "--out", sink, "--config", "job.yaml", "--workers", 1)

    with pytest.raises(HybridPCAError, match="Invalid username or password") as refused:
        run(**{"sasl.password": "wrongsecret"})
    assert "wrongsecret" not in str(refused.value)
    with pytest.raises(HybridPCAError, match="certificate verify failed"):
        run(**{"ssl.ca.location": "probe"})
    run()
    rows.assert_output(frame_of(kafka.read(out)), models_in("store"))
    assert not any(b"testsecret" in file.read_bytes() for file in tmp_path.glob("store/**/*") if file.is_file())


@pytest.mark.parametrize("options", [["--method", "hashing"], ["--lags", 1], ["--solver", "sketch"]], ids=str)
@pytest.mark.slow
def test_other_kinds_of_model_resume_too(kafka, options):
    rows, topic = Rows.made(800, width=70), kafka.topic()
    for part in (slice(350), slice(350, None)):
        rows.send(kafka, topic, part)
        catch_up(kafka.url(topic), *WINDOW, *FIELDS, *options, "--out", "out.parquet", "--workers", 2)
    output, models = pd.read_parquet("out.parquet"), models_in("store")
    assert output.id.tolist() == [f"r{row}" for row in range(800)]
    assert len(models) == 1 if "hashing" in options else models[-1].n_samples == 300
    model = load_model("store", int(output.model_version[350]))
    np.testing.assert_allclose(output[["pc1", "pc2"]].iloc[350], model.transform(rows.X[349:351])[1], atol=1e-9)


def test_a_live_monitor_sends_alarms_at_once_and_takes_in_new_partitions(kafka, tmp_path):
    rows, (topic, out, alarms) = Rows.made(2000), (kafka.topic() for _ in range(3))
    rows.X[[1100, 1700], 2] += 50
    rows.partitions[1500:] = np.arange(500) % 2
    outputs = ["--out", "out.parquet", "--alarms", kafka.url(alarms), "--events", kafka.url(out)]
    with Job(
        tmp_path,
        "monitor",
        kafka.url(topic),
        "--store",
        "store",
        *WINDOW,
        *FIELDS,
        *outputs,
        "--checkpoint-every",
        "1h",
    ) as job:
        rows.send(kafka, topic, slice(1000))
        job.says("Version 4:")
        rows.send(kafka, topic, slice(1000, 1500))
        eventually(lambda: f"{topic}/0/1100/0" in frame_of(kafka.read(alarms)).get("alarm_id", pd.Series()).values)
        assert not list(tmp_path.glob("out.parquet/part-*"))
        kafka.admin.create_partitions([NewPartitions(topic, 2)])[topic].result()
        job.says("Going on from the checkpoint")
        rows.send(kafka, topic, slice(1500, None))
        eventually(lambda: "r1700" in frame_of(kafka.read(alarms)).id.values)
        job.says("Version 17:")
        assert job.stop() == 0
    catch_up(kafka.url(topic), *WINDOW, *FIELDS, *outputs, name="monitor")
    output, sent = pd.read_parquet("out.parquet"), frame_of(kafka.read(alarms))
    rows.assert_output(output, models_in("store"))
    assert sorted(sent.id) == sorted(output.id[output.alarm]) and "pc1" not in sent
    assert sent.set_index("id").top_features["r1100"].startswith("f2")
    assert frame_of(kafka.read(out)).rows.sum() in (len(sent), len(sent) - 1)


@pytest.mark.slow
def test_the_older_of_two_jobs_is_fenced_off(kafka, tmp_path):
    rows, topic, out = Rows.made(1500), kafka.topic(), kafka.topic()
    options = [*WINDOW, *FIELDS, "--out", kafka.url(out)]
    rows.send(kafka, topic, slice(500))
    with Job(
        tmp_path, "run", kafka.url(topic), "--store", "store", *options, "--workers", 0, "--checkpoint-every", "1s"
    ) as older:
        eventually(lambda: len(kafka.read(out)) == 500 and list(tmp_path.glob("store/checkpoints/parts/*")))
        with older.frozen():
            rows.send(kafka, topic, slice(500, 1000))
            catch_up(kafka.url(topic), *options)
            rows.send(kafka, topic, slice(1000, None))
        assert older.process.wait(60) == 1 and "A newer job has taken over" in older.said
    catch_up(kafka.url(topic), *options)
    rows.assert_models(models_in("store"), 30, 10)
    rows.assert_output(frame_of(kafka.read(out)), models_in("store"))


def test_a_file_goes_to_a_topic_once(kafka):
    rows, out = Rows.made(700), kafka.topic()
    pd.DataFrame(rows.X, columns=rows.names).assign(id=[f"r{row}" for row in range(700)]).to_csv(
        "rows.csv", index=False
    )
    for _ in range(2):
        command(
            "run",
            "rows.csv",
            "--id-column",
            "id",
            "--window",
            "100rows",
            "--components",
            2,
            "--store",
            "store",
            "--out",
            kafka.url(out),
        )
    rows.assert_output(frame_of(kafka.read(out)), models_in("store"))


def test_mistakes_are_explained(kafka, tmp_path, monkeypatch):
    monkeypatch.setattr(kafka_topic, "ANSWER_SECONDS", 1)
    topic, junk = kafka.topic(), kafka.topic()
    url, nobody = kafka.url(topic), f"kafka://127.0.0.1:{free_port()}/rows"
    Rows.made(50).send(kafka, topic)
    kafka.send(junk, [b"\x00\x01 avro"] * 5)
    (tmp_path / "reserved.yaml").write_text("kafka_options: {isolation.level: read_uncommitted}")
    (tmp_path / "unknown.yaml").write_text("kafka_options: {no.such: 1}")
    (tmp_path / "taken.csv").write_text("precious")
    for source, options, message in [
        (kafka.url("absent"), [], "Unknown topic.*Create the topic"),
        (nobody, [], "Connection refused.*Check the address"),
        ("kafka://user:hidden@host/rows", [], r"^kafka://host/rows must be"),
        (kafka.url(junk), [], "not clearly JSON.*--format"),
        (url, ["--time-column", "tim"], "Did you mean 'time'"),
        (url, ["--components", 9], "only 5 features"),
        (url, ["--start", "soon"], "start is 'soon', but must be earliest, latest or a time"),
        (url, ["--out", url], "INPUT and --out are both"),
        (url, ["--out", kafka.url("absent")], "Create the topic"),
        (url, ["--out", "taken.csv"], "is a file, but an output that grows is a folder"),
        (url, ["--config", "reserved.yaml"], "isolation.level, which hybridpca sets itself"),
        (url, ["--config", "unknown.yaml"], "no.such.*Correct kafka_options"),
    ]:
        with pytest.raises(HybridPCAError, match=message):
            catch_up(source, *WINDOW, *options)
    catch_up(url, *WINDOW)
    with pytest.raises(HybridPCAError, match="components was 2 and is 3; window was '30s' and is '1min'"):
        catch_up(url, "--window", "1min", "--slide", "10s", "--components", 3)
    with pytest.raises(HybridPCAError, match="never ends"):
        command("fit", url, "--store", "store")


def test_a_stray_first_message_does_not_decide_the_features(kafka, tmp_path):
    rows, topic = Rows.made(600), kafka.topic()
    kafka.send(topic, [b'{"test": 1, "x": 2, "y": 3}'])
    with Job(tmp_path, "run", kafka.url(topic), "--store", "store", *WINDOW, *FIELDS, "--workers", 0) as job:
        eventually(lambda: list(tmp_path.glob("store/checkpoints/0*")))
        time.sleep(1)
        rows.send(kafka, topic)
        job.says("Version 4:")
        assert job.stop() == 0 and "1 dead letter " in job.said
    rows.assert_models(models_in("store"), 30, 10)


def test_start_passes_over_junk_at_the_beginning(kafka):
    topic = kafka.topic()
    kafka.send(topic, [b"junk"] * 150, milliseconds=[1000] * 150)
    Rows.made(100).send(kafka, topic)
    with pytest.raises(HybridPCAError, match="--start after them"):
        catch_up(kafka.url(topic), *WINDOW)
    assert "Read 100 rows" in catch_up(kafka.url(topic), *WINDOW, "--start", "2020-01-01")


def test_a_replay_that_is_cut_otherwise_repeats_no_event_and_keys_keep_their_bytes(kafka, tmp_path):
    rows, (topic, out, events) = Rows.made(900), (kafka.topic() for _ in range(3))
    rows.X[[520, 560, 700], 1] += 60
    keys, options = (
        [row.to_bytes(4) for row in range(900)],
        [*WINDOW, "--out", kafka.url(out), "--events", kafka.url(events)],
    )
    for part in (slice(575), slice(575, None)):
        rows.send(kafka, topic, part, keys=keys[part])
        for file in tmp_path.glob("store/checkpoints/parts/*"):
            file.unlink()
        catch_up(kafka.url(topic), *options, name="monitor")
    starts = pd.to_datetime(frame_of(kafka.read(events)).start).dt.tz_localize(None)
    assert starts.is_unique and set(rows.times[[520, 560, 700]]) <= set(starts)
    assert [message.key() for message in kafka.read(out)] == keys
