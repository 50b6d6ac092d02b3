"""`state.load(strict=False)`: cutting what was saved down to what still fits. Nothing here changes a part.

Each function gives one line for each thing that the load is to leave as it is.
"""

from __future__ import annotations

from collections.abc import MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradwire.runtime.participant import tables_in_state_dicts
from gradwire.state import dtensors, frozen, parts


def salvage_parts(live: parts.Parts, captured: MutableMapping[str, parts.Captured]) -> list[str]:
    """A module loads each tensor that fits. Any other part loads whole, or is taken out of `captured`."""
    omissions = []
    for name, participant in live.participants.items():
        saved, part = captured.get(name), live.named[name]
        problem = parts.misfit(participant, saved)
        if saved is None or problem is not None:
            if saved is not None and saved.kind == participant.kind == parts.MODULE:
                omissions += _salvage_module(name, parts.unwrapped(part), saved.state)
                problem = parts.misfit(participant, saved)
        elif isinstance(part, torch.optim.Optimizer) and _is_other_optimizer(part, saved.state):
            problem = "another kind of optimizer was saved"
        if problem is not None:
            captured.pop(name, None)
            omissions.append(f"{name}: {problem}")
    return omissions


def unpaired_stores(present: Sequence[Sequence[str]], saved: Sequence[Sequence[str]]) -> list[str]:
    """Each store is given by the paths that reach it."""
    omissions = []
    for stores, others, problem in (
        (present, saved, "was not saved"),
        (saved, present, "was saved, but is not in the State"),
    ):
        known = {path for paths in others for path in paths}
        omissions += [
            f"{paths[0].rpartition(':')[0]}: {problem}" for paths in stores if known.isdisjoint(paths)
        ]
    return list(dict.fromkeys(omissions))


@tables_in_state_dicts("skip")
def _salvage_module(name: str, module: nn.Module, state: dict[str, Any]) -> list[str]:
    """Puts the module's own tensors into `state`, wherever that has none that fits."""
    present = module.state_dict(keep_vars=True)
    embeddings = {
        id(layer.weight) for layer in module.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag)
    }
    problems = {key: "was saved, but is not in the module" for key in state if key not in present}
    for key in problems:
        del state[key]
    for key, value in present.items():
        saved, own = state.get(key), value.detach() if _has_shape(value) else value
        if key not in state:
            state[key], problems[key] = own, "was not saved"
        elif isinstance(saved, frozen.Skipped):
            if not saved.matches(value):
                state[key], problems[key] = own, "was left out by gw.skip_frozen, and had other values then"
        elif not (_has_shape(value) and isinstance(saved, Tensor)) or saved.shape == value.shape:
            continue
        elif id(value) in embeddings and _is_enlarged(saved, value):
            state[key] = torch.cat([saved.to(own), own[len(saved) :]])
            problems[key] = f"the rows from {len(saved)} on were not saved"
        else:
            state[key] = own
            problems[key] = f"was saved with the shape {tuple(saved.shape)}, not {tuple(value.shape)}"
    return [f"{name}.{key}: {problem}" for key, problem in problems.items()]


def _has_shape(value: Any) -> bool:
    return isinstance(value, Tensor) and not nn.parameter.is_lazy(value)


def _is_enlarged(saved: Tensor, present: Tensor) -> bool:
    is_alike = saved.shape[1:] == present.shape[1:] and not dtensors.is_dtensor(present)
    return is_alike and len(saved) < len(present)


def _is_other_optimizer(optimizer: torch.optim.Optimizer, state: Any) -> bool:
    """A state does not name its class. Another version of torch or a scheduler only adds options."""
    if not state.get("param_groups"):
        return False
    saved, present = (set(groups[0]) for groups in (state["param_groups"], optimizer.param_groups))
    added_by_schedulers = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"}
    return bool(saved - present - added_by_schedulers) and bool(optimizer.defaults.keys() - saved)
