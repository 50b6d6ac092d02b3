"""Takes the values of `gw.log` without waiting for a GPU."""

import numbers
import time
from collections import deque
from typing import Any

import torch

from gradwire.errors import UsageError

MAX_NAMES = 256
MAX_NAME_LENGTH = 200
_MAX_IN_FLIGHT = 4096
# Far more than a script can log between two writes, unless the disk hangs.
_MAX_UNWRITTEN = 1 << 20


class Metrics:
    """`ready` holds (name, step, value), for another thread to take.

    A CUDA value is copied behind the kernels that compute it, and is ready at a later call. Only the script's
    thread asks about that, because a query from another would spoil the capture of a CUDA graph.
    """

    def __init__(self) -> None:
        self.ready: deque[tuple[str, int, float]] = deque(maxlen=_MAX_UNWRITTEN)
        self._names: set[str] = set()
        self._in_flight: deque[tuple[str, int, torch.Tensor, torch.cuda.Event]] = deque()

    def add(self, name: str, step: int, value: Any) -> None:
        if name not in self._names:
            self._admit(name)
        if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex():
            if value.is_cuda:
                self._start_copy(name, step, value)
                return
            value = value.item()
        elif not isinstance(value, (float, int, numbers.Real)):
            value = _from_numpy(name, value)
        self.ready.append((name, step, float(value)))

    def collect(self) -> None:
        in_flight = self._in_flight
        if not in_flight or torch.cuda.is_current_stream_capturing():
            return
        while in_flight and (len(in_flight) > _MAX_IN_FLIGHT or in_flight[0][3].query()):
            name, step, copy, copied = in_flight.popleft()
            copied.synchronize()
            self.ready.append((name, step, float(copy.item())))

    def drain(self, timeout_s: float) -> None:
        """Polls, because a kernel that waits for a dead peer never ends."""
        deadline = time.monotonic() + timeout_s
        while self._in_flight and time.monotonic() < deadline:
            self.collect()
            time.sleep(0.001)

    def _start_copy(self, name: str, step: int, value: torch.Tensor) -> None:
        if torch.cuda.is_current_stream_capturing():
            raise UsageError(f"gw.log({name}=...) cannot be part of a CUDA graph: call it after the replay")
        self.collect()
        copy = value.detach().to("cpu", non_blocking=True)
        self._in_flight.append((name, step, copy, torch.cuda.current_stream(value.device).record_event()))

    def _admit(self, name: str) -> None:
        if not 0 < len(name) <= MAX_NAME_LENGTH:
            raise UsageError(f"gw.log takes names of 1 to {MAX_NAME_LENGTH} characters, not {name!r:.80}")
        if len(self._names) >= MAX_NAMES:
            raise UsageError(
                f"gw.log takes {MAX_NAMES} different names, and {name!r} is one more: "
                "keep steps and epochs out of the names"
            )
        self._names.add(name)


def _from_numpy(name: str, value: Any) -> Any:
    if getattr(value, "size", None) == 1 and isinstance(number := value.item(), numbers.Real):
        return number
    shown = f"one of shape {tuple(value.shape)}" if getattr(value, "shape", None) else f"{value!r:.80}"
    raise UsageError(f"gw.log({name}=...) takes a real number or a tensor that holds one, not {shown}")
