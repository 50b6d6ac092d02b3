"""`--max-restarts` for a script that has no elastic function."""

import json

from tests.launch.scripts import worker_script
from tests.support.jobs import gradwire_run


def test_everything_starts_again_once_the_old_processes_are_gone(tmp_path):
    script = worker_script(
        tmp_path,
        """
        import psutil
        from pathlib import Path
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        (server,) = member.wait_for(Role.SERVER, 1, 100)
        earlier = [int(path.name) for path in Path("pids").iterdir() if path.read_text() != str(attempt)]
        ranked = "RANK" in psutil.Process(server.pid).environ()
        report([attempt, len(earlier), any(map(psutil.pid_exists, earlier)), ranked])
        barrier("reported")
        for pid in (os.getpid(), server.pid):
            Path("pids", str(pid)).write_text(str(attempt))
        barrier("written")
        if (attempt, rank) == (0, 1):
            raise OSError("a flaky disk")
        if (attempt, rank) == (1, 0):
            os.kill(server.pid, signal.SIGKILL)
        time.sleep(600 if attempt < 2 else 0)
        """,
    )
    (tmp_path / "pids").mkdir()
    options = ["-n", 2, "--servers", 1, "--max-restarts", 2, "--stop-timeout", 1]
    outcome = gradwire_run(*options, script, cwd=tmp_path, env={"RANK": 3, "WORLD_SIZE": 4}).succeeded()
    for rank in range(2):
        assert list(map(json.loads, outcome.lines(rank))) == [[n, 3 * n, False, False] for n in range(3)]
    assert "worker 1 raised OSError: a flaky disk; starting the job again (restart 1 of 2)" in outcome.stderr
    assert "server 0 was killed by SIGKILL; starting the job again (restart 2 of 2)" in outcome.stderr


def test_the_last_failure_is_the_jobs_when_no_restart_is_left():
    command = "echo $TORCHELASTIC_RESTART_COUNT; exit $((RANK * (5 + TORCHELASTIC_RESTART_COUNT)))"
    outcome = gradwire_run("-n", 2, "--max-restarts", 2, "sh", "-c", command)
    assert outcome.status == 7 and outcome.lines(1) == ["0", "1", "2"], outcome
    assert "no restart is left (--max-restarts is 2). First cause: worker 1" in outcome.stderr
