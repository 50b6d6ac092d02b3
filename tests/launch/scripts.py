"""Workers that join a job without importing torch, so that they start at once."""

import json
import textwrap

from tests.support.jobs import write_script

_PREAMBLE = """\
import json, os, signal, subprocess, sys, time
from gradwire.job import Role, Settings
from gradwire.membership import join
member = join(Settings.from_environment())
settings, rank = member.settings, member.settings.rank

def barrier(name):
    member.put(f"{name}/{rank}", True)
    for other in range(settings.workers):
        member.get(f"{name}/{other}", owner=(Role.WORKER, other))

def report(value):
    os.write(1, json.dumps(value).encode() + b"\\n")
"""

# Each worker leaves a daemon in a session of its own, and reports the processes that must not survive.
LINGERING = """
daemon = subprocess.check_output(["sh", "-c", "setsid sleep 600 >/dev/null 2>&1 & echo $!"])
barrier("ready")
report([os.getpid(), os.getppid(), int(daemon)])
time.sleep(600)
"""

AWKWARD = ["", "a b", 'it\'s "q" $HOME `id` ; * \\ %s {x}', "two\nlines", "-n", "--", "é☃", "\udcff"]


def worker_script(folder, *bodies):
    return write_script(folder, _PREAMBLE + "".join(map(textwrap.dedent, bodies)))


def read_reports(process, count):
    """The next reports of a running job."""
    return [json.loads(process.stdout.readline().partition(b"] ")[2]) for _ in range(count)]


def reports(outcome, workers):
    """Each worker's one report, by rank."""
    return [json.loads(*outcome.succeeded().lines(rank)) for rank in range(workers)]
