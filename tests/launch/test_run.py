import os
import pty
import sys
from collections import Counter

import psutil
import pytest

from gradwire.job import Role, usable_cores
from gradwire.launch.commands import thread_share
from gradwire.launch.spec import JobSpec
from gradwire.launch.supervisor import run_job
from tests.launch.scripts import AWKWARD, read_reports, reports, worker_script
from tests.support.jobs import GRADWIRE, finish, gradwire_run, run_command, started, wait_until, write_script


def test_each_worker_gets_its_place_arguments_and_threads(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    script = worker_script(
        tmp_path,
        """report([rank, settings.workers, settings.local_rank, sys.argv[1:], os.getcwd(),
                   os.environ["X"], os.environ["OMP_NUM_THREADS"]])""",
    )
    outcome = gradwire_run("-n", 3, "-e", "X=a=b c", script, *AWKWARD, cwd=tmp_path)
    threads = str(max(1, usable_cores() // 3))
    assert reports(outcome, 3) == [[r, 3, r, AWKWARD, str(tmp_path), "a=b c", threads] for r in range(3)]


def test_cores_are_shared_among_the_roles():
    mixed = Counter({Role.WORKER: 4, Role.SERVER: 2, Role.FEEDER: 6})
    assert [thread_share(role, 32, mixed) for role in Role] == [6, 1, 1]
    assert thread_share(Role.FEEDER, 32, Counter({Role.FEEDER: 8})) == 4


def test_a_module_or_any_command_runs_and_the_users_thread_count_wins(tmp_path):
    write_script(tmp_path, "import sys; print(sys.argv[1:])", "mine.py")
    assert gradwire_run("-m", "mine", "--help", cwd=tmp_path).succeeded().stdout == "[0] ['--help']\n"
    outcome = gradwire_run(
        "-n", 2, "sh", "-c", "echo $GRADWIRE_RANK $OMP_NUM_THREADS", env={"OMP_NUM_THREADS": 9}
    )
    assert sorted(outcome.succeeded().stdout.splitlines()) == ["[0] 0 9", "[1] 1 9"]


def test_the_launcher_does_not_import_torch():
    for arguments in (["--help"], ["run", "true"]):
        outcome = run_command([*GRADWIRE, *arguments], env={"PYTHONPROFILEIMPORTTIME": 1}).succeeded()
        imported = {line.rpartition("|")[2].strip() for line in outcome.stderr.splitlines()}
        assert "click" in imported and "torch" not in imported


def test_lines_stay_whole_and_nothing_is_lost(tmp_path):
    script = worker_script(
        tmp_path,
        """
        os.write(1, b"first half, ")
        barrier("halves")
        print("second half")
        for n in range(20000):
            print(rank, n, "x" * 50)
        os.write(2, b"not UTF-8: \\xff")
        """,
    )
    outcome = gradwire_run("-n", 2, "--output-dir", tmp_path / "logs", script).succeeded()
    for rank in range(2):
        expected = ["first half, second half", *(f"{rank} {n} {'x' * 50}" for n in range(20000))]
        assert outcome.lines(rank) == expected
        assert (tmp_path / f"logs/worker-{rank}.stdout").read_text().splitlines() == expected
        assert (tmp_path / f"logs/worker-{rank}.stderr").read_bytes() == b"not UTF-8: \xff"
        assert f"[{rank}] not UTF-8: \ufffd\n" in outcome.stderr


PROGRESS = """
print(f"\\r10% {os.isatty(1)}", end="")
if rank == 0:
    input()
print("\\r100%")
"""


def read_until(descriptor, text):
    seen = b""
    while text not in seen:
        data = os.read(descriptor, 4096)
        assert data, seen
        seen += data
    return seen


@pytest.mark.parametrize("terminal", [False, True])
def test_worker_0s_progress_bar_moves_and_it_reads_the_keyboard(tmp_path, terminal):
    screen, output = pty.openpty() if terminal else os.pipe()
    command = [*GRADWIRE, "run", "-n", 2, worker_script(tmp_path, PROGRESS)]
    with started(command, stdin=-1, stdout=output) as launcher:
        seen = read_until(screen, f"[0] 10% {terminal}".encode())
        launcher.stdin.write(b"\n")
        finish(launcher).succeeded()
        os.write(output, b"end")
        seen += read_until(screen, b"end")
    os.close(screen)
    os.close(output)
    assert b"[0] 100%" in seen and b"[1] 100%" in seen and b"[1] 10% " not in seen


def test_a_breakpoint_without_the_keyboard_is_explained(tmp_path):
    script = worker_script(tmp_path, "if rank:\n    breakpoint()\nbarrier('end')")
    outcome = gradwire_run("-n", 2, script)
    assert outcome.status == 1 and "only worker 0 has the keyboard" in outcome.stderr, outcome


def test_a_job_stops_when_nobody_reads_its_output():
    with started([*GRADWIRE, "run", "-n", 2, "sh", "-c", "while echo more; do sleep 0.05; done"]) as launcher:
        launcher.stdout.readline()
        launcher.stdout.close()
        assert launcher.wait(60) == 143
        assert b"the pipe that took the job's output has closed" in launcher.stderr.read()


def test_two_jobs_run_side_by_side_on_loopback_with_secrets_of_their_own(tmp_path):
    script = worker_script(
        tmp_path,
        """
        member.add("count", 1)
        barrier("added")
        report([member.get("count"), settings.secret.hex()])
        if rank == 0:
            input()
        """,
    )
    command = [*GRADWIRE, "run", "-n", 2, script]
    with started(command, stdin=-1) as one, started(command, stdin=-1) as other:
        secrets = set()
        for launcher in (one, other):
            (count, secret), _ = read_reports(launcher, 2)
            assert count == 2
            secrets.add(secret)
            sockets = psutil.Process(launcher.pid).net_connections()
            assert {s.laddr.ip for s in sockets if s.status == "LISTEN"} == {"127.0.0.1"}
            wait_until(lambda: len(psutil.Process(launcher.pid).children(recursive=True)) == 2, "worker 1")  # noqa: B023
            for process in psutil.Process(launcher.pid).children(recursive=True):
                assert secret not in " ".join(process.cmdline())
        assert len(secrets) == 2
        for launcher in (one, other):
            launcher.stdin.write(b"\n")
            finish(launcher).succeeded()


def test_a_spec_sets_each_process_variables_prefix_and_files(tmp_path, capfd):
    spec = JobSpec(
        command=[sys.executable, "-c", "import os; print(os.environ['MINE'])"],
        workers=2,
        environment_for=lambda slot, settings: {"MINE": f"{slot.local_rank}/{settings.workers}"},
        prefix=lambda slot, stream: f"[{slot.rank}]<{stream}>:",
        output_file=lambda slot, stream: tmp_path / f"rank.{slot.rank}" / stream,
    )
    run_job(spec)
    assert sorted(capfd.readouterr().out.splitlines()) == ["[0]<stdout>:0/2", "[1]<stdout>:1/2"]
    assert (tmp_path / "rank.1/stdout").read_text() == "1/2\n"


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["-n", "0"], "not in the range"),
        (["-n", "99999999"], "to 65536"),
        (["--start-timeout", "nan"], "nan is not a number"),
        (["--nproc-per-node", "0"], "a number from 1, gpu, cpu or auto"),
        (["--nproc-per-node", "auto", "-H", "localhost"], "this machine's devices"),
        (["--nproc-per-node", "1", "-n", "2"], "slots for 1"),
        (["--nproc-per-node", "1", "--on", "ray"], "Ray chooses the hosts"),
        (["-e", "X"], "NAME=VALUE"),
        (["-e", "GRADWIRE_TRANSPORT=x"], "GRADWIRE_TRANSPORT='x'"),
        (["-H", "localhost:1", "-n", "2"], "slots for 1"),
        (["-H", "a", "--hostfile", "b"], "not both"),
        (["--on", "ssh"], "needs --hosts"),
        (["--on", "slurm"], "not a Slurm allocation"),
        (["--on", "sagemaker"], "not a SageMaker training job"),
        (["--channel", "a=b"], "sagemaker-local"),
        (["--output-dir", "/dev/null/x"], "cannot write"),
    ],
)
def test_wrong_use_is_explained(arguments, complaint):
    outcome = gradwire_run(*arguments, "true")
    assert outcome.status == 2 and complaint in outcome.stderr and "Traceback" not in outcome.stderr, outcome
