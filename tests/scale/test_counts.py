import json
import sys
from pathlib import Path

from tests.support.jobs import run_command


def test_a_workers_share_of_the_traffic_grows_with_the_logarithm_of_the_job():
    command = [sys.executable, "-m", "benchmarks.scale", "--workers", 32, 128, "--json"]
    small, large = json.loads(run_command(command, cwd=Path(__file__).parents[2]).succeeded().stdout).values()
    for phase in ("start", "step", "commit", "recover"):
        assert large[phase]["messages"] < 5.5 * small[phase]["messages"]
        assert large[phase]["most messages"] < 1.5 * small[phase]["most messages"]
        assert large[phase]["most sockets"] <= 15
    assert large["step"]["most KB"] < 1.5 * small["step"]["most KB"]
    assert large["step"]["coordinator's requests"] == large["commit"]["coordinator's requests"] == 0
    # A slow machine adds a few, since those who wait ask again.
    assert large["recover"]["its messages"] < 30 * 128
