"""Tells reducers when a backward pass ends."""

import weakref
from typing import ClassVar, Protocol

import torch
from torch.autograd import Variable


class Participant(Protocol):
    def launch_rest(self) -> None: ...

    def collect(self) -> None: ...


class BackwardPass:
    """Only autograd holds a pass, so one whose backward raised is freed, and `is_running` says so."""

    _latest: ClassVar["weakref.ref[BackwardPass] | None"] = None

    def __init__(self) -> None:
        self._participants: list[Participant] = []
        self.is_running = True
        self._await_end()

    @classmethod
    def enlist(cls, participant: Participant) -> "weakref.ref[BackwardPass]":
        """Call from a gradient hook."""
        current = None if cls._latest is None else cls._latest()
        if current is None or not current.is_running:
            current = cls()
        current._participants.append(participant)
        cls._latest = weakref.ref(current)
        return cls._latest

    def _await_end(self) -> None:
        Variable._execution_engine.queue_callback(self._end)

    def _end(self) -> None:
        if (enclosing := torch._C._current_autograd_node()) is not None:
            # Reentrant checkpointing runs a backward of its own inside one node of the script's.
            def resume(*gradients: object) -> None:
                handle.remove()
                self._await_end()

            handle = enclosing.register_hook(resume)
            return
        self.is_running = False
        # Ranks may have enlisted in different orders, so nobody waits before all is under way.
        for participant in self._participants:
            participant.launch_rest()
        for participant in self._participants:
            participant.collect()
