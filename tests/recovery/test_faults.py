import pytest

from tests.faults import FAULTS, endure
from tests.jobs import Job
from tests.servers import eventually
from tests.support import models_in
from tests.topics import Rows, frame_of


@pytest.mark.timeout(420)
def test_one_fault_of_each_kind(tmp_path, minio_server, kafka):
    assert set(
        endure(tmp_path, minio_server, kafka, len(FAULTS), seed=0, replayed_rows=8000, longest_pause=3)["faults"]
    ) == set(FAULTS)


@pytest.mark.parametrize("rebootstrap", [False, True])
@pytest.mark.slow
def test_output_goes_on_after_the_broker_restarts(tmp_path, kafka, rebootstrap):
    """With `rebootstrap`, librdkafka loses the group's coordinator for good, and the job must give up on it."""
    rows, topic, out = Rows.made(1500), kafka.topic(), kafka.topic()
    settings = tmp_path / "job.yml"
    settings.write_text("kafka_options: {metadata.recovery.strategy: rebootstrap}" if rebootstrap else "{}")
    options = ["--time-column", "time", "--id-column", "id", "--window", "30s", "--components", 2, "--workers", 0]
    where = ["--store", tmp_path / "store", "--out", kafka.url(out), "--config", settings]
    rows.send(kafka, topic, slice(1000))
    with Job(tmp_path, "run", kafka.url(topic), *options, *where) as job:
        eventually(lambda: len(kafka.read(out)) == 1000)
        kafka.kill()
        kafka.start()
        rows.send(kafka, topic, slice(1000, None))
        eventually(lambda: len(kafka.read(out)) >= 1500)
        assert job.stop() == 0, job.said
    assert rebootstrap or "taken no positions" not in job.said
    rows.assert_output(frame_of(kafka.read(out)), models_in(tmp_path / "store"))
