"""Modules as parts of a State."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

from torch import nn

_NAMES_IN_A_MESSAGE = 5


def unwrapped(module: nn.Module) -> nn.Module:
    """The model inside DDP's and `torch.compile`'s wrappers, whose prefixes are no part of its names."""
    while True:
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            module = module.module
        elif "_orig_mod" in module._modules:
            module = module.get_submodule("_orig_mod")
        else:
            return module


def capture(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The `state_dict()`, and the layers' versions that torch attaches to it."""
    state = unwrapped(module).state_dict()
    return dict(state), dict(getattr(state, "_metadata", {}))


def misfit(module: nn.Module, saved: dict[str, Any]) -> str | None:
    """Why `restore` would fail half way, if it would. Buffers may resize themselves as they load."""
    present = unwrapped(module).state_dict(keep_vars=True)
    problems = [f"{key} was not saved" for key in present if key not in saved]
    problems += [f"{key} is not in the module" for key in saved if key not in present]
    problems += [
        f"{key} was saved with the shape {tuple(saved[key].shape)}, not {tuple(value.shape)}"
        for key, value in present.items()
        if key in saved and type(value) is nn.Parameter and saved[key].shape != value.shape
    ]
    more = f", and {len(problems) - _NAMES_IN_A_MESSAGE} more" if len(problems) > _NAMES_IN_A_MESSAGE else ""
    return "; ".join(problems[:_NAMES_IN_A_MESSAGE]) + more or None


def restore(module: nn.Module, saved: dict[str, Any], versions: dict[str, Any]) -> None:
    state = OrderedDict(saved)
    state._metadata = versions  # type: ignore[attr-defined]
    unwrapped(module).load_state_dict(state)
