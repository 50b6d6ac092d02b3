import json
import os
import signal
import socket
import stat
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import gradwire as gw
from gradwire.job import Role
from gradwire.job.hosts import number
from gradwire.launch.clusters.base import Cluster
from gradwire.launch.elastic.sizing import Sizing
from gradwire.launch.processes import Process
from gradwire.launch.spec import JobSpec
from gradwire.launch.supervisor import run_job
from gradwire.membership.status import read_status
from tests.launch.elastic.jobs import COUNTING, counting, ranks_before, results
from tests.support.jobs import GRADWIRE, finish, is_running, run_command, started, wait_until, write_script


@pytest.fixture
def run(tmp_path):
    return lambda options, *faults: run_command(counting(tmp_path, options, *faults))


def discovering(tmp_path, hosts, *options):
    (tmp_path / "hosts").write_text(hosts)
    return ["--discovery-script", f"cat {tmp_path}/hosts", *options]


def verdict(outcome):
    return outcome.stderr[outcome.stderr.rindex("gradwire: ") :].rstrip()


def test_losses_in_training_in_a_recovery_and_at_the_end_are_all_made_good(run):
    outcome = run(
        "-n 3 --max-restarts 5",
        [0, 2, "kill()"],
        [0, "newcomer", "kill()"],
        [1, "regrouped", "kill()"],
        [1, 5, "raise OSError('a passing fault')"],
        [0, "last", "sys.exit(3)"],
    )
    survivor = results(outcome, 3)[2]
    assert survivor["first_step"] == 0
    assert ranks_before(survivor) == [[None, 1, 2], [0, None, 2], [0, None, 2], [None, 1, 2]]
    assert "replacing it (restart 5 of 5)" in outcome.stderr


def test_with_no_restart_left_the_job_shrinks_and_each_worker_keeps_its_device(run):
    reports = results(run("-n 3 --max-restarts 1 --min-workers 2", [1, 2, "kill()"], [0, 4, "kill()"]), 2)
    assert ranks_before(reports[1]) == [[0, None, 2], [1, 2]]
    assert [report["device"] for report in reports] == [1, 2]


@pytest.mark.parametrize(
    ("options", "faults", "status", "words"),
    [
        ("--max-restarts 1", [[1, 3, "kill()", 2]], 137, ["no restart is left", "worker 1 ", "SIGKILL"]),
        ("--max-restarts 9", [[1, 3, "1 / 0", 9]], 1, ["twice at step 3", "ZeroDivisionError: division by"]),
        ("--max-restarts 9", [[0, 3, "[][0]", 9], [1, 3, "[][0]", 9]], 1, ["twice at step 3", "IndexError"]),
        ("--max-restarts 9", [[1, 3, "ctypes.string_at(0)", 9]], 139, ["twice at step 3", "in string_at"]),
        ("--max-restarts 9", [[1, 3, "raise PeerError('odd')", 9]], 1, ["no worker or server lost", ": odd"]),
        ("--max-restarts 9", [[1, 3, "kill()"], [1, "newcomer", "1 / 0", 9]], 1, ["twice while starting"]),
        ("--evict-after 1", [[1, 3, "kill(signal.SIGSTOP)"]], 1, ["worker 1 ", "frozen for 1 s"]),
        ("--max-restarts 1", [[1, "before", "kill()", 2]], 137, ["no restart is left", "cause: worker 1 "]),
        ("--min-workers 1 --servers 1", [[1, 3, "kill_other('server', 0); wait(bool)"]], 137, ["server 0 "]),
        ("--max-restarts 9", [[1, "after", "sys.exit(4)"]], 4, ["failed. First cause: worker 1 "]),
        ("--max-restarts 9", [[1, 3, "sys.exit(0)"]], 1, ["worker 1 has left the elastic loop"]),
        ("--max-restarts 9", [[1, 3, "member.give_up(); 1 / 0"]], 1, ["worker 1 ", "ZeroDivisionError"]),
        (
            "--max-restarts 9 --elastic-timeout 0.5",
            [[1, 3, "kill()"], [1, "newcomer", "time.sleep(600)"]],
            137,
            ["waited 0.5 s for worker 1 to reach the recovery"],
        ),
    ],
)
def test_what_no_restart_cures_ends_the_job_with_its_cause(run, options, faults, status, words):
    outcome = run(f"-n 2 {options}", *faults)
    assert outcome.status == status and all(word in verdict(outcome) for word in words), outcome
    assert "restart 4 of" not in outcome.stderr


def test_a_spoilt_slot_returns_after_its_cooldown_until_the_limit_of_recoveries(tmp_path, capfd):
    faults = json.dumps([[1, 2, "kill()"], [1, 4, "kill()"]])
    spec = JobSpec(
        command=[sys.executable, str(COUNTING)],
        environment={"FOLDER": str(tmp_path), "FAULTS": faults},
        workers=2,
        min_workers=2,
        cooldown_range_s=(0.1, 0.2),
        max_recoveries=1,
    )
    with pytest.raises(gw.Error, match=r"its limit of 1 recoveries.*First cause: worker 1 "):
        run_job(spec)
    assert "generation 1 has 2 workers" in capfd.readouterr().err


def test_a_worker_that_crowds_a_host_does_not_displace_the_one_with_the_slot():
    slots = number(Role.WORKER, "aa")
    capacity = SimpleNamespace(slots=lambda: {"a": 1})
    workers = [Process(0, slots[0], is_crowding=True), Process(1, slots[1])]
    assert Sizing(JobSpec(max_restarts=1), Cluster(slots), capacity, None).select(workers) == (workers, {})


def test_losing_every_worker_costs_one_restart_of_the_whole_job(run):
    outcome = run("-n 3 --max-restarts 1", [0, 3, "kill_other('worker', 1); kill_other('worker', 2); kill()"])
    assert [(r["first_step"], r["history"]) for r in results(outcome, 3)] == [(0, [])] * 3


ANOTHER_IS_IN_THE_LOOP = "member.get('entered/0')"


@pytest.mark.parametrize(
    "faults",
    [
        [[1, "before", f"{ANOTHER_IS_IN_THE_LOOP}; kill()"]],
        [[1, "before", f"{ANOTHER_IS_IN_THE_LOOP}; kill_other('worker', 0); wait(bool)"]],
        [[1, "before", f"{ANOTHER_IS_IN_THE_LOOP}; kill_other('server', 0); wait(bool)"]],
        [[1, "entered", "member.get('entered/0'); kill()"], [0, "regrouped", "member.give_up(); 1 / 0"]],
    ],
    ids=["the slow worker", "the quick worker", "a server", "before the first commit"],
)
def test_a_loss_during_start_up_costs_one_restart_of_the_whole_job(run, faults):
    outcome = run("-n 2 --servers 1 --max-restarts 1", *faults)
    assert [report["history"] for report in results(outcome, 2)] == [[], []]
    assert "was killed by SIGKILL; starting the job again (restart 1 of 1)" in outcome.stderr


def test_a_second_start_up_is_protected_as_the_first_is(run):
    in_the_second = "member.generation and kill()"
    outcome = run("--max-restarts 2", [0, 3, "kill()"], [0, "before", in_the_second, 2])
    assert results(outcome, 1) and "starting the job again (restart 2 of 2)" in outcome.stderr


def test_a_feeder_that_is_killed_before_it_has_joined_is_replaced(tmp_path):
    first_one_dies = f"""
        import os
        if os.environ.get("GRADWIRE_ROLE") == "feeder" and os.environ["GRADWIRE_IS_NEWCOMER"] == "False":
            open({str(tmp_path / "killed")!r}, "w").close()
            os.kill(os.getpid(), 9)
    """
    write_script(tmp_path, first_one_dies, "sitecustomize.py")
    fault = [0, 2, "wait(lambda: member.members(Role.FEEDER))"]
    command = counting(tmp_path, "-n 2 --feeders 1 --max-restarts 1", fault)
    outcome = run_command(command, env={"PYTHONPATH": tmp_path})
    assert results(outcome, 2)[0]["history"] == [] and "replacing it (restart 1 of 1)" in outcome.stderr


def test_the_only_host_pauses_past_the_limit_and_the_job_goes_on_from_its_checkpoint(run):
    pause_host = (
        "import psutil; CHECKPOINT.write_text('[2, 3]'); agent = psutil.Process().parent(); "
        "[p.suspend() for p in [agent, *agent.children()] if p.pid != os.getpid()]; kill(signal.SIGSTOP)"
    )
    outcome = run("-n 2 --servers 1 --max-restarts 1 --evict-after 2", [0, 3, pause_host])
    assert [report["first_step"] for report in results(outcome, 2)] == [2, 2]
    assert "its host did not answer" in outcome.stderr


def test_the_stall_timeout_and_the_replicas_reach_every_worker(run):
    check = "assert (member.settings.stall_timeout_s, member.settings.replicas) == (500, 2)"
    results(run("-n 2 --min-workers 2 --stall-timeout 500 --replicas 2", [1, 1, check]), 2)


def test_a_server_is_replaced_in_a_new_generation_and_a_feeder_in_none(run):
    replace_feeder = (
        "old = member.wait_for(Role.FEEDER, 1, 60)[0].pid; kill_other('feeder', 0); "
        "wait(lambda old=old: member.members(Role.FEEDER)[0].pid != old); "
        "assert member.departure(Role.FEEDER, 0) is None"
    )
    outcome = run(
        "-n 2 --servers 1 --feeders 1 --max-restarts 2",
        [0, 2, replace_feeder],
        [0, 3, "kill_other('server', 0); wait(bool)"],
        [0, 4, "kill_other('feeder', 0); wait(lambda: not member.expects_replacement(Role.FEEDER, 0))"],
    )
    assert results(outcome, 2)[0]["history"] == [[[0, 1], [0]]]


def test_a_frozen_worker_is_evicted_and_a_busy_one_is_not(run):
    hold_the_interpreter = "ctypes.PyDLL(None).sleep(4)"
    outcome = run(
        "-n 3 --max-restarts 2 --evict-after 2", [1, 3, "kill(signal.SIGSTOP)"], [2, 3, hold_the_interpreter]
    )
    assert ranks_before(results(outcome, 3)[0]) == [[0, None, 2]]
    assert "was evicted: it was frozen for 2 s" in outcome.stderr


def test_the_size_follows_discovery_and_waits_below_the_minimum(tmp_path):
    def change(text):
        return f"hosts({text!r}); wait(lambda: member.resize_wanted)"

    options = discovering(tmp_path, "localhost:2", "--min-workers", 2, "--max-workers", 3)
    faults = [0, 2, change("localhost:2\n127.0.0.2:5")], [0, 4, change("127.0.0.2")]
    with started(counting(tmp_path, options, *faults)) as launcher:
        while b"waiting up to 600 s for hosts for 2 workers" not in (line := launcher.stderr.readline()):
            assert line
        (tmp_path / "hosts").write_text("127.0.0.2:2")
        reports = results(finish(launcher), 2)
    assert ranks_before(reports[0]) == [[0, 1, None], [2, None]]


def test_workers_that_must_all_go_hand_their_state_on_first(tmp_path, run):
    swap = "hosts('127.0.0.2'); wait(lambda: member.resize_wanted)"
    outcome = run(
        discovering(tmp_path, "localhost"), [0, 2, swap], [0, 3, "wait(lambda: member.resize_wanted)"]
    )
    assert ranks_before(results(outcome, 1)[0]) == [[0, None], [1]]


@pytest.mark.parametrize(
    ("script", "status", "words"),
    [
        ("echo no luck >&2; exit 3", 1, "exited with status 3: no luck"),
        ("echo localhost:many", 2, "line 1: 'many' is not a count"),
        ("echo localhost:1", 1, "lists 1 of the 2 slots"),
    ],
)
def test_a_bad_discovery_script_is_named(run, script, status, words):
    outcome = run(["-n", 2, "--elastic-timeout", 0.1, "--discovery-script", script])
    assert outcome.status == status and words in outcome.stderr, outcome


@pytest.mark.parametrize(
    "signalling",
    [
        "os.kill(int(open(f'/proc/{os.getppid()}/stat').read().split()[3]), signal.SIGTERM)",
        "kill(signal.SIGTERM)",
        "kill_other('server', 0, signal.SIGTERM)",
    ],
    ids=["launcher", "worker", "server"],
)
def test_sigterm_stops_at_a_checkpoint_from_which_the_same_command_resumes(run, signalling):
    job = (
        f"-n 2 --servers {int('server' in signalling)}",
        [1, 3, f"{signalling}; wait(lambda: member.stop_requested)"],
    )
    outcome = run(*job)
    assert outcome.status == 75 and "saved a checkpoint" in verdict(outcome), outcome
    assert results(run("-n 2"), 2)[0]["first_step"] == 3


@pytest.mark.parametrize(("role", "is_launched"), [("server", True), ("feeder", True), ("server", False)])
def test_a_sigterm_that_comes_before_a_process_has_joined_leads_to_a_checkpoint(tmp_path, role, is_launched):
    signal_at_step_3 = f"""
        import os, signal, time
        if os.environ.get("GRADWIRE_ROLE") == {role!r}:
            while not os.path.exists({str(tmp_path / "fault-0-0")!r}):
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGTERM)
    """
    write_script(tmp_path, signal_at_step_3, "sitecustomize.py")
    fault = [0, 3, f"wait(lambda: member.stop_requested or member.departure(Role({role!r}), 0))"]
    variables = {"PYTHONPATH": tmp_path}
    if is_launched:
        command = counting(tmp_path, f"--{role}s 1", fault)
    else:
        command = [sys.executable, COUNTING]
        variables |= {"GRADWIRE_SERVERS": 1, "FOLDER": tmp_path, "FAULTS": json.dumps([fault])}
    outcome = run_command(command, env=variables)
    assert outcome.status == 75, outcome
    assert json.loads((tmp_path / "checkpoint").read_text()) == [3, 6]


def test_a_sigterm_to_mxnets_scheduler_leads_to_a_checkpoint(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        job = {"DMLC_PS_ROOT_URI": "127.0.0.1", "DMLC_PS_ROOT_PORT": probe.getsockname()[1]}
    job |= {"DMLC_NUM_WORKER": 1, "FOLDER": tmp_path}
    with started([sys.executable, COUNTING], env=job | {"DMLC_ROLE": "scheduler"}) as scheduler:
        signalling = f"os.kill({scheduler.pid}, signal.SIGTERM)"
        faults = [[0, 3, f"{signalling}; wait(lambda: member.stop_requested or member.ended.is_set())"]]
        variables = job | {"DMLC_ROLE": "worker", "FAULTS": json.dumps(faults)}
        outcome = run_command([sys.executable, COUNTING], env=variables)
        assert (outcome.status, finish(scheduler).status) == (75, 0), outcome
    assert json.loads((tmp_path / "checkpoint").read_text()) == [3, 6]


def test_under_another_engine_a_sigterm_to_every_process_leads_to_a_checkpoint(tmp_path):
    faults = json.dumps([[1, 3, "os.killpg(0, signal.SIGTERM); wait(lambda: member.stop_requested)"]])
    place = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": os.getpid()}  # only a name here
    both = (
        f"trap : TERM; for r in 0 1; do (trap : TERM; RANK=$r python {COUNTING}; echo $?) & done; wait; wait"
    )
    variables = {**place, "FOLDER": tmp_path, "FAULTS": faults}
    outcome = run_command(["sh", "-c", both], env=variables, start_new_session=True)
    assert outcome.stdout.split() == ["75", "75"], outcome
    assert json.loads((tmp_path / "checkpoint").read_text()) == [3, 6]


def test_status_shows_members_and_recoveries_to_the_jobs_user_alone(tmp_path):
    faults = [1, 2, "kill()"], [0, 5, "wait((FOLDER / 'seen').exists)"]
    with started(counting(tmp_path, "-n 2 --max-restarts 1 --evict-after 3", *faults)) as launcher:
        wait_until((tmp_path / "fault-1-0").exists, "step 5")
        wait_until(lambda: [m["step"] for m in read_status(launcher.pid)["members"]] == [5, 5], "heartbeats")
        status = json.loads(run_command([*GRADWIRE, "status", launcher.pid, "--json"]).succeeded().stdout)
        table = run_command([*GRADWIRE, "status", launcher.pid]).succeeded().stdout
        [card] = Path(f"/tmp/gradwire-{os.geteuid()}").glob(f"{launcher.pid}-*")
        assert (
            stat.S_IMODE(card.stat().st_mode) == 0o600 and stat.S_IMODE(card.parent.stat().st_mode) == 0o700
        )
        assert all(is_running(m["pid"]) and m["state"] == "elastic" for m in status["members"])
        (tmp_path / "seen").touch()
        results(finish(launcher), 2)
    [recovery] = status["recoveries"]
    assert (recovery["generation"], recovery["step"], recovery["workers"]) == (1, 2, 2)
    assert recovery["cause"] == f"worker 1 was killed by {signal.SIGKILL.name}" and recovery["cause"] in table
    assert all(str(m["pid"]) in table for m in status["members"]) and not card.exists()
    assert "runs no job" in run_command([*GRADWIRE, "status", launcher.pid]).stderr


def test_gw_run_returns_the_results_of_the_last_generation():
    def work():
        from gradwire.job import Settings
        from gradwire.membership import join

        member = join(Settings.from_environment())
        first_rank = member.settings.rank
        member.enter_elastic()
        member.put(f"entered/{first_rank}", True)
        if first_rank == 0:
            [member.get(f"entered/{rank}") for rank in (1, 2)]
            os._exit(1)
        try:
            member.leave_elastic()
        except gw.PeerError as error:
            member.regroup(None, error)
            member.leave_elastic()
        return first_rank

    assert gw.run(work, workers=3, min_workers=2) == [1, 2]


@pytest.mark.parametrize(
    "options",
    [
        {"max_restarts": -1},
        {"workers": 2, "min_workers": 3},
        {"workers": 2, "max_workers": 3},
        {"evict_after_s": 0},
        {"workers": 2, "replicas": 2},
        {"workers": 2, "servers": 1, "replicas": 2, "max_restarts": 1},
    ],
)
def test_impossible_options_are_refused(options):
    with pytest.raises(gw.UsageError):
        gw.run(print, **options)
