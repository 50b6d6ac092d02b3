"""Gradients that wait for a step, as one more part of a checkpoint. Nothing here communicates.

The part holds the `progress` of each optimizer and table, as a commit does, so that is a stored format too.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradwire.runtime.participant import Participant, participants_of
from gradwire.state import dtensors, parts

NAME = "waiting-gradients"  # no part can be called this
KIND = "gradients"


class _PlainGradients(Participant):
    """The `.grad` under an optimizer that does not say whether a step has used it.

    A stop waits until no DTensor has a gradient that is still needed, so those are left out.
    """

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._parameters: list[Tensor] = [
            each for group in optimizer.param_groups for each in group["params"]
        ]

    def steps(self) -> tuple[int, bool]:
        return 0, any(gradient is not None for gradient in self.progress())

    def progress(self) -> list[Tensor | None]:
        return [None if dtensors.is_dtensor(each) else each.grad for each in self._parameters]

    def load_progress(self, progress: Any, everyones: Sequence[Any]) -> None:
        held = everyones or [progress]
        for parameter, *gradients in zip(self._parameters, *held, strict=True):
            parameter.grad = mean_gradient(parameter, gradients)


def mean_gradient(parameter: Tensor, gradients: Sequence[Tensor | None]) -> Tensor | None:
    """Of what each worker had accumulated. Averaging it again, over any number of them, changes nothing."""
    terms = [gradient.to(parameter) / len(gradients) for gradient in gradients if gradient is not None]
    return sum(terms[1:], terms[0]) if terms else None


class Gradients:
    """Those of a State. Only a save that the script did not ask for needs them `with_plain_optimizers`."""

    def __init__(self, live: parts.Parts, *, with_plain_optimizers: bool) -> None:
        self._named = live.named
        self._holders: dict[str, Participant] = {}
        for name, participant in live.participants.items():
            part = live.named[name]
            if isinstance(part, nn.Module):
                for path, layer in parts.unwrapped(part).named_modules(prefix=name):
                    self._add(path, [each for each in participants_of(layer) if each.kind is None])
            elif isinstance(part, torch.optim.Optimizer):
                self._add(name, [participant])
                if with_plain_optimizers and name not in self._holders:
                    self._add(f"{name}:grad", [_PlainGradients(part)])

    @property
    def are_waiting(self) -> bool:
        """A table takes no steps of its own, and is divided exactly while it keeps a gradient."""
        return any(
            each.steps()[1] or (not each.kind and each.is_divided()) for each in self._holders.values()
        )

    def capture(self) -> parts.Captured:
        state = {
            name: {"ranges": holder.owned_ranges(), "progress": holder.progress()}
            for name, holder in self._holders.items()
        }
        return parts.Captured(KIND, state)

    def can_take(self, saved: Mapping[str, Any]) -> bool:
        """All or none, since a step with only some of its gradients would be wrong."""
        return saved.keys() <= self._holders.keys()

    def are_sliced_as(self, saved: Mapping[str, Any]) -> bool:
        return all(self._holders[name].owned_ranges() == held["ranges"] for name, held in saved.items())

    def restore(self, own: Mapping[str, Any], everyones: Sequence[Mapping[str, Any]]) -> None:
        """`everyones` is empty unless the number of workers or their slices have changed."""
        for name in own:  # what is waiting now would be added to what was
            if isinstance(optimizer := self._named.get(name), torch.optim.Optimizer):
                optimizer.zero_grad()
                self._holders[name].forget_step()
        for name, held in own.items():
            self._holders[name].load_progress(
                held["progress"], [each[name]["progress"] for each in everyones]
            )

    def _add(self, name: str, candidates: Sequence[Participant]) -> None:
        for candidate in candidates:
            if candidate.progress() is not None:
                self._holders[name] = candidate
