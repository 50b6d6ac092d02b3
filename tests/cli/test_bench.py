import json

import pytest

from tests.support.jobs import GRADWIRE, run_command


@pytest.mark.slow
def test_bench_measures_all_three_roles():
    command = [*GRADWIRE, "bench", "--servers", 1, "--feeders", 1, "--seconds", 0, "--json"]
    report = json.loads(run_command(command).succeeded().lines(0)[-1])
    assert (report["workers"], report["servers"], report["feeders"]) == (2, 1, 1)
    assert {name.split()[0] for name in report["measures"]} == {"allreduce", "KVStore", "feed"}
    assert all(measure["bytes_per_second"] > 0 for measure in report["measures"].values())
