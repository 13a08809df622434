import pytest

from tests.faults import FAULTS, endure


@pytest.mark.timeout(420)
def test_one_fault_of_each_kind(tmp_path, minio_server, kafka):
    assert set(endure(tmp_path, minio_server, kafka, len(FAULTS), seed=0, replayed_rows=30_000)["faults"]) == set(
        FAULTS
    )
