"""Decides how an optimizer's parameters may be divided among ranks."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from gradwire.collectives.transports.base import even_counts, only
from gradwire.errors import UsageError

ELEMENTS, TENSORS = "elements", "tensors"

_SPLITS = {
    **dict.fromkeys(("SGD", "Adam", "AdamW", "Adadelta", "Adagrad", "Adamax", "ASGD"), ELEMENTS),
    **dict.fromkeys(("NAdam", "RAdam", "RMSprop", "Rprop"), ELEMENTS),
    **dict.fromkeys(("Adafactor", "Muon", "SparseAdam"), TENSORS),
}


def choose_split(optimizer: torch.optim.Optimizer, shard: bool | str) -> str | None:
    """Slicing an update that looks at a whole tensor, or at all of them, gives silently wrong weights."""
    if shard is False:
        return None
    if shard not in (True, ELEMENTS, TENSORS):
        raise UsageError(f"shard={shard!r} is not one of False, True, {ELEMENTS!r} and {TENSORS!r}")
    stepper = next(kind for kind in type(optimizer).__mro__ if _defines_step(kind))
    name = stepper.__name__
    is_torchs = stepper is getattr(torch.optim, name, None)
    known = _SPLITS.get(name) if is_torchs else None
    if (is_torchs and name == "LBFGS") or (known == TENSORS and shard == ELEMENTS):
        raise UsageError(
            f"{name} cannot be sharded in this way, as its update spans elements; use shard=False"
        )
    if isinstance(shard, str):
        return shard
    if known is None:
        raise UsageError(
            f"gradwire cannot tell whether {name} may be sharded. Pass shard={ELEMENTS!r} if it updates each "
            f"element by itself, shard={TENSORS!r} if it updates each tensor by itself, or else shard=False"
        )
    return known


def has_state_per_element(optimizer: torch.optim.Optimizer) -> bool:
    """Whether this is one of torch's optimizers whose state has the parameters' shapes, wrapped or not."""
    kind = type(optimizer)
    return kind.__module__.startswith("torch.optim") and _SPLITS.get(kind.__name__) == ELEMENTS


def _defines_step(kind: type) -> bool:
    """Torch gives every subclass a `step` of its own, which may only wrap the inherited one."""
    step = vars(kind).get("step")
    while hasattr(step, "__wrapped__"):
        step = step.__wrapped__  # type: ignore[union-attr]
    return step is not None and getattr(step, "__qualname__", "").startswith(f"{kind.__qualname__}.")


def sparse_weights(model: nn.Module) -> set[Tensor]:
    """These are never sliced, so that their gradients can stay sparse."""
    tables = (nn.Embedding, nn.EmbeddingBag)
    return {module.weight for module in model.modules() if isinstance(module, tables) and module.sparse}


def deal(parameters: Sequence[Tensor], whole: Sequence[bool], size: int) -> list[list[int]]:
    """How many elements of each parameter each rank owns. Whole tensors go to the least loaded rank."""
    counts = [even_counts(parameter.numel(), size) for parameter in parameters]
    loads = [0] * size
    for index in sorted(range(len(parameters)), key=lambda index: -parameters[index].numel()):
        if whole[index]:
            owner = loads.index(min(loads))
            counts[index] = only(owner, parameters[index].numel(), size)
            loads[owner] += parameters[index].numel()
    return counts
