"""One collective call, from its submission to its result."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from gradwire.collectives.header import Match, describe
from gradwire.collectives.transports.base import Transport

_CPU = torch.device("cpu")


class Misfit(NamedTuple):
    """What `run` gives, on every rank alike, if the notes rule the operation out. The group stays usable."""

    problem: str


class Operation:
    """A header that ranks compare, and the work to do once all of them have sent it.

    `signature` must be equal on all ranks, and has at least a "kind". `note` is plain data that may differ,
    such as a row count. `run` is called by the thread that leads the engine, with the transport for `device`.
    It must make the same transport calls on every rank, and no collective call of its own; if it raises,
    the group is lost. Ranks that have joined stand in for an operation only if it is `joinable`.
    """

    # Defaults live here, since a small allreduce is mostly the cost of making this object.
    device: torch.device | None = None  # None for the CPU
    ready_on_gpu: "torch.cuda.Event | None" = None
    finished_on_gpu: "torch.cuda.Event | None" = None
    # Keeps the inputs allocated until the kernels have run, or the caller's stream waits for them.
    held_for_gpu: list[Any] | None = None
    timeout_s: float | None = None  # how long it may wait for the peers, besides the job's stall timeout
    # Whether its transfers may run beside those of others that say so. It must share no tensor with them.
    overlaps = False
    submitted_at = 0.0
    serial = 0  # how many operations the group ran before this one; the same on every rank
    finished = False
    result: Any = None
    error: BaseException | None = None

    def __init__(
        self,
        name: str | None,
        signature: Mapping[str, Any],
        run: Callable[[Transport, Match], Any],
        *,
        note: Any = None,
        device: torch.device | None = None,
        joinable: bool = False,
    ) -> None:
        self.name, self.signature, self.run, self.note, self.joinable = name, signature, run, note, joinable
        self.in_inference_mode = torch.is_inference_mode_enabled()
        if device is not None and device != _CPU:
            self.device = device
            if device.type == "cuda":
                self.ready_on_gpu = torch.cuda.current_stream(device).record_event()

    def __str__(self) -> str:
        return describe(self.name, self.signature)


# Builds what a joined rank runs in place of the others' operation, from that operation's name and signature.
StandIn = Callable[[str | None, Mapping[str, Any]], Operation]
