import pytest

from tests.scale import harness, job


@pytest.mark.service
@pytest.mark.slow
def test_six_hosts_with_servers_and_feeders_lose_one_and_end_as_one_process_does(tmp_path):
    starts, error, _ = harness.run(tmp_path, [2, 1, 1, 1, 1, 1], shard=True, timeout_s=300)
    assert starts[:2] == [(0, 7), (job.LOSS_AT_STEP, 6)]
    assert error < 1e-5
