"""Keeps a starting spare out of the workers' way, by means that the agent is sure to be able to undo.

Without privileges a process cannot take back a raised nice value. It can take back that of its session's
autogroup, which is also the one that counts wherever the kernel schedules by session.
"""

import contextlib
import os
import time
from functools import cache

from gradwire.runtime.threads import Background

# A tenth of a contested core. With less, a spare on a busy host might not be ready for the next loss.
_NICENESS = 10
_AUTOGROUP_ATTEMPTS = 50


def set_priority(pid: int, *, is_low: bool) -> None:
    """Of every thread in the process group and session that `pid` leads."""
    niceness = _NICENESS if is_low else 0
    if _can_undo_nice():
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PGRP, pid, os.nice(0) + niceness)
    for _ in range(1 if is_low else _AUTOGROUP_ATTEMPTS):
        try:
            with open(f"/proc/{pid}/autogroup", "w") as file:
                file.write(str(niceness))
        except BlockingIOError:  # the kernel takes ten changes a second
            time.sleep(0.02)
            continue
        except OSError:
            pass
        return


@cache
def _can_undo_nice() -> bool:
    def attempt() -> bool:  # on Linux, each thread has a nice value of its own
        try:
            os.nice(1)
            os.nice(-1)
        except PermissionError:
            return False
        return True

    return Background("nice", attempt, awaits_result=True).result()
