"""Real servers and feeders, as the launcher starts, watches and stops them."""

import sys

from tests.launch.scripts import reports, worker_script
from tests.support.jobs import gradwire_run, is_running, run_command

KILL = """
role = Role(sys.argv[1])
os.kill(member.wait_for(role, 1, None)[0].pid, signal.SIGKILL)
while not member.departure(role, 0):
    time.sleep(0.01)
report(member.departure(role, 0))
"""


def test_a_dead_server_ends_the_job(tmp_path):
    outcome = gradwire_run("--servers", 1, worker_script(tmp_path, KILL, "time.sleep(600)"), "server")
    assert outcome.status == 137 and "First cause: server 0 " in outcome.stderr


def test_a_dead_feeder_does_not(tmp_path):
    outcome = gradwire_run("--feeders", 1, worker_script(tmp_path, KILL), "feeder")
    assert reports(outcome, 1) == ["was killed by SIGKILL"]
    assert "feeder 0 on localhost was killed by SIGKILL; the job goes on" in outcome.stderr


def test_a_feeder_is_blamed_when_the_workers_cannot_do_without_it(tmp_path):
    script = worker_script(tmp_path, KILL, "member.get('batch', owner=(role, 0))")
    assert "First cause: feeder 0 " in gradwire_run("--feeders", 1, script, "feeder").stderr


def test_plain_python_may_have_a_server_which_ends_with_it(tmp_path):
    script = worker_script(tmp_path, "report(member.wait_for(Role.SERVER, 1, None)[0].pid)")
    outcome = run_command([sys.executable, script], env={"GRADWIRE_SERVERS": 1}).succeeded()
    assert not is_running(int(outcome.stdout))
