"""Accelerate's `Accelerator` as a part of a State. Nothing here imports Accelerate before the script has."""

import sys
from typing import Any

from gradwire.collectives import world
from gradwire.runtime import torch_compat
from gradwire.runtime.participant import OBJECT, Participant


def is_accelerator(part: object) -> bool:
    return isinstance(part, getattr(sys.modules.get("accelerate.accelerator"), "Accelerator", ()))


def is_prepared_optimizer(part: object) -> bool:
    return isinstance(part, getattr(sys.modules.get("accelerate.optimizer"), "AcceleratedOptimizer", ()))


class AcceleratorParticipant(Participant):
    """Its place in an accumulation, and its loss scale. What it has prepared are parts of their own."""

    kind = OBJECT

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def worker_state(self) -> Any:
        accelerator, scaler = self._accelerator, self._accelerator.scaler
        return {
            "step": accelerator.step,
            "sync_gradients": accelerator.sync_gradients,
            "scaler": None if scaler is None else scaler.state_dict(),
        }

    def load_worker_state(self, state: Any, *, resized: bool) -> None:
        accelerator = self._accelerator
        accelerator.step, accelerator.sync_gradients = state["step"], state["sync_gradients"]
        if accelerator.scaler is not None and state["scaler"] is not None:
            accelerator.scaler.load_state_dict(state["scaler"])

    def forget_step(self) -> None:
        """Also renews its place in the job, which it read once and keeps twice."""
        accelerator, settings = self._accelerator, world.current().settings
        if accelerator.scaler is not None and accelerator.scaler.is_enabled():
            torch_compat.forget_scaled_step(accelerator.scaler)
        if accelerator.state.backend is not None:
            for place in (accelerator.state, sys.modules["accelerate.state"].PartialState()):
                place.num_processes, place.process_index = settings.workers, settings.rank
                place.local_process_index = settings.local_rank
