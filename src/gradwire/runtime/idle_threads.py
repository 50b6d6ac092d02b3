"""Tells whether a thread of this process could do anything before another thread wakes it.

Whatever is not known to be idle counts as running. A mistake in these tables, or a Python that names its
functions otherwise, can therefore only leave a deadlock unreported.
"""

import re
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

# gradwire's threads that only carry news, records or batches. Whoever waits for one does so with a timeout.
_SERVICES = re.compile(
    r"gradwire-(member|listener|records|nccl|invitation|stall|watch-.*|feed-(connection|roster|tunnel))"
)
# Where a thread sleeps until another one acts, with the argument that must say "no timeout", if there is one.
_PARKING_PLACES = {
    ("threading", "wait"): "timeout",
    ("threading", "join"): "timeout",
    ("threading", "_wait_for_tstate_lock"): "timeout",
    ("threading", "_shutdown"): None,
    ("concurrent.futures.thread", "_worker"): None,
    ("gradwire.runtime.threads", "_run_calls"): None,
}
# Libraries whose threads wake by the clock, and never run the script's code.
_HOUSEKEEPERS = ("tqdm.", "tensorboard.", "tensorboardX.", "torch.utils.data.")
_SLEEPS = {("threading", "wait"), ("selectors", "select")}
_LIBRARIES = {"gradwire", "horovod", "torch", *sys.stdlib_module_names}


def idle_mark(name: str, native_id: int | None, frame: FrameType) -> int | None:
    """None if the thread may be running. Otherwise a number that is the same only until it has run again."""
    if _SERVICES.fullmatch(name):
        return 0
    if _is_parked(frame):
        return _times_asleep(native_id)
    if _place(frame) in _SLEEPS and _keeps_house(frame) and _times_asleep(native_id) is not None:
        return 0
    return None


def script_line(frame: FrameType) -> str | None:
    """The innermost line of the user's own code, as in "train.py:42"."""
    for each in _stack(frame):
        if _place(each)[0].partition(".")[0] not in _LIBRARIES:
            return f"{Path(each.f_code.co_filename).name}:{each.f_lineno}"
    return None


def _is_parked(frame: FrameType) -> bool:
    if _place(frame) not in _PARKING_PLACES:
        return False
    argument = _PARKING_PLACES[_place(frame)]
    return argument is None or frame.f_locals.get(argument, 0) in (None, -1)


def _keeps_house(frame: FrameType) -> bool:
    modules = [_place(each)[0] for each in _stack(frame)]
    foreign = [module for module in modules if module.partition(".")[0] not in sys.stdlib_module_names]
    return bool(foreign) and all(module.startswith(_HOUSEKEEPERS) for module in foreign)


def _times_asleep(native_id: int | None) -> int | None:
    """None unless it sleeps now. A woken thread keeps its frame until it runs, so ask the kernel."""
    try:
        status = Path(f"/proc/self/task/{native_id}/status").read_bytes()
    except OSError:
        return None
    fields = {name: value.strip() for name, _, value in (row.partition(b":") for row in status.splitlines())}
    return int(fields.get(b"voluntary_ctxt_switches", 0)) if fields[b"State"].startswith(b"S") else None


def _stack(frame: FrameType) -> Iterator[FrameType]:
    return (each for each, _ in traceback.walk_stack(frame))


def _place(frame: FrameType) -> tuple[str, str]:
    return str(frame.f_globals.get("__name__")), frame.f_code.co_name
