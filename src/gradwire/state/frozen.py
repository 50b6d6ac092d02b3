"""`gw.skip_frozen`: weights that the script builds again in every run, so that nothing need store them.

What is stored in their place is a fingerprint, which every load and every rollback compares with the weight
that is present. So a change that a commit overlooks ends in an error, and never in a wrong number.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from gradwire.errors import UsageError
from gradwire.runtime import torch_compat
from gradwire.runtime.context import context
from gradwire.state import copies, dtensors
from gradwire.storage import tensors

Module = TypeVar("Module", bound=nn.Module)


@dataclass(frozen=True)
class Skipped:
    """Stands for a weight in a module's state."""

    fingerprint: str

    def matches(self, weight: object) -> bool:
        is_plain = isinstance(weight, Tensor) and not dtensors.is_dtensor(weight)
        return is_plain and _fingerprint(weight) == self.fingerprint  # type: ignore[arg-type]


@dataclass
class _Base:
    """A weight as `skip_frozen` found it, and whether it was still so when it had this `stamp`."""

    skipped: Skipped
    stamp: Hashable
    is_unchanged: bool = True


class _Bases(WeakIdKeyDictionary):
    """By parameter."""


def skip_frozen(module: Module) -> Module:
    """Leaves the weights that are frozen now out of all saves and commits, and returns the module itself.

    Call it on every worker, while those weights are as the script builds them in every run. A weight that is
    thawed or changed later is stored like any other. A load over other frozen weights raises.
    """
    if not isinstance(module, nn.Module):
        raise UsageError(f"gw.skip_frozen takes a module, not a {type(module).__name__}")
    weights = {name: weight for name, weight in module.named_parameters() if not weight.requires_grad}
    if not weights:
        raise UsageError("gw.skip_frozen found no frozen weight: call requires_grad_(False) on them first")
    for name, weight in weights.items():
        if dtensors.is_dtensor(weight) or weight.is_meta or nn.parameter.is_lazy(weight):
            raise UsageError(
                f"gw.skip_frozen cannot fingerprint {name}, since this worker does not hold all of its "
                "values. Load the weights first; a model that is sharded must be saved with them"
            )
    bases = context.part(_Bases)
    for weight in weights.values():
        if weight not in bases:  # or a second call would pass a trained weight off as the script's own
            bases[weight] = _Base(Skipped(_fingerprint(weight)), _stamp(weight))
    return module


def is_in_use() -> bool:
    return len(context.part(_Bases)) > 0


def may_be_skipped(weight: object) -> bool:
    """Whatever its values are, so that all workers agree."""
    return isinstance(weight, nn.Parameter) and not weight.requires_grad and weight in context.part(_Bases)


def stand_in(weight: object, *, reread: bool) -> Skipped | None:
    """None if the weight must be stored. Without `reread`, only an edit that torch counted is noticed."""
    if not isinstance(weight, nn.Parameter) or (base := context.part(_Bases).get(weight)) is None:
        return None
    if weight.requires_grad:
        base.stamp = None  # not every optimizer's edits are counted
        return None
    if (stamp := _stamp(weight)) != base.stamp or reread:
        base.stamp, base.is_unchanged = stamp, base.skipped.matches(weight)
    return base.skipped if base.is_unchanged else None


def _fingerprint(weight: Tensor) -> str:
    return tensors.fingerprint(weight.detach())


def _stamp(weight: Tensor) -> Hashable:
    return torch_compat.version(weight), copies.identity(weight)
