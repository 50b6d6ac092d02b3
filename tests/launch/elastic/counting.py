"""An elastic job without torch. Its workers add up 1 to STEPS, and share each step among themselves.

Faults come from the variable FAULTS: `[rank, step or phase, Python]`. Each happens once, or with a fourth
item that many times. Every worker ends by reporting its total.
"""

import ctypes  # noqa: F401 (for the faults)
import json
import os
import signal
import sys  # noqa: F401
import time
from pathlib import Path

from gradwire.errors import PeerError
from gradwire.job import Role, Settings
from gradwire.membership import join

STEPS = 8
FOLDER = Path(os.environ["FOLDER"])
CHECKPOINT = FOLDER / "checkpoint"
member = join(Settings.from_environment())


def kill(number=signal.SIGKILL):
    os.kill(os.getpid(), number)


def kill_other(role, rank, number=signal.SIGKILL):
    os.kill(member.wait_for(Role(role), rank + 1, 60)[rank].pid, number)


def wait(condition):
    while not condition():
        if member.disruption:
            raise PeerError(member.disruption)
        time.sleep(0.01)


def hosts(text):
    """Changes what the discovery script prints."""
    (FOLDER / "draft").write_text(text)
    (FOLDER / "draft").replace(FOLDER / "hosts")


def report(**values):
    os.write(1, json.dumps(values).encode() + b"\n")


def suffer(when):
    for index, (rank, moment, code, *times) in enumerate(json.loads(os.environ.get("FAULTS", "[]"))):
        if (rank, moment) == (member.settings.rank, when):
            for attempt in range(times[0] if times else 1):
                if not (mark := FOLDER / f"fault-{index}-{attempt}").exists():
                    mark.touch()
                    exec(code)
                    break


def gather(name, value):
    member.put(f"{name}/{member.settings.rank}", value)
    return [member.get(f"{name}/{r}", owner=(Role.WORKER, r)) for r in range(member.settings.workers)]


def regroup(state, error):
    generation = member.regroup(state, error)
    suffer("regrouped")
    history.append([[peer.previous_rank for peer in generation.workers], generation.replaced_servers])
    return max(peer.report for peer in generation.workers if peer.report is not None)


def train(state):
    while state[0] < STEPS:
        member.step = step = state[0] + 1
        suffer(step)
        share = len(range(member.settings.rank, step, member.settings.workers))
        shares, resize, stop = zip(
            *gather(step, [share, member.resize_wanted, member.stop_requested]), strict=True
        )
        state[:] = step, state[1] + sum(shares)
        if any(stop):
            if member.settings.rank == 0:
                CHECKPOINT.write_text(json.dumps(state))
            member.exit_stopped(saved=True)
        if any(resize):
            return False
    suffer("last")
    member.leave_elastic()
    return True


history = []
suffer("newcomer" if member.is_newcomer else "before")
member.enter_elastic()
suffer("entered")
state = None if member.is_newcomer else json.loads(CHECKPOINT.read_text()) if CHECKPOINT.exists() else [0, 0]
first_step, error = state and state[0], None
is_regrouping = member.is_newcomer
while True:
    if is_regrouping:
        state = list(regroup(state, error))
    is_regrouping, error = True, None
    try:
        gather("entered", None)
        if train(state):
            break
    except PeerError as failure:
        if not member.settings.elastic:
            raise
        error = failure
suffer("after")
settings = member.settings
report(
    total=state[1], first_step=first_step, history=history, host=settings.host, device=settings.device_index
)
