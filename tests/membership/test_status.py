import json
from pathlib import Path

from tests.support.jobs import GRADWIRE, finish, run_command, started, wait_until, write_script

RELEASED = Path(__file__).parent / "fixtures/status-v1.json"
# Worker 1 dies at step 3, and the job waits after its recovery.
SCRIPT = """
    import os, pathlib, time
    from gradwire.job import Settings
    from gradwire.membership import join

    member = join(Settings.from_environment())
    member.step = 3
    member.enter_elastic()
    if not member.is_newcomer:
        member.put(f"entered {member.settings.rank}", True)
        if member.settings.rank == 1:
            member.get("entered 0")
            os.kill(os.getpid(), 9)
        while not member.disruption:
            time.sleep(0.01)
    member.regroup(None)
    pathlib.Path("recovered").touch()
    while not os.path.exists("seen"):
        time.sleep(0.01)
    member.leave_elastic()
"""


def status_after_a_recovery(folder):
    write_script(folder, SCRIPT)
    command = [*GRADWIRE, "run", "-n", 2, "--max-restarts", 1, "python", "script.py"]
    with started(command, cwd=folder) as launcher:
        wait_until((folder / "recovered").exists, "the recovery")
        text = run_command([*GRADWIRE, "status", launcher.pid, "--json"]).succeeded().stdout
        (folder / "seen").touch()
        finish(launcher).succeeded()
    return text


def fields(value, path=()):
    """Every leaf, by its path."""
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {at: leaf for key, item in items for at, leaf in fields(item, (*path, key)).items()}


def test_the_status_keeps_every_released_field(tmp_path):
    today = fields(json.loads(status_after_a_recovery(tmp_path)))
    for path, released in fields(json.loads(RELEASED.read_text())).items():
        assert type(today[path]) is type(released), path
        if path[-1] not in ("pid", "host", "time", "duration_s", "heartbeat_age_s"):
            assert today[path] == released, path
