"""Capturing and restoring the parts of a State on one worker. Nothing here communicates or touches a file."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from gradwire.errors import UsageError
from gradwire.optim import optimizer_state, slicing
from gradwire.runtime.participant import participants_of
from gradwire.state.checkpoint import modules

MODULE = "module"
OPTIMIZER = "optimizer"
OPTIMIZER_SLICE = "optimizer_slice"
OBJECT = "object"
GENERATOR = "generator"
VALUE = "value"
STORE = "store"
RANDOM = "random"


class Captured(NamedTuple):
    """A part's state. It refers to the live tensors and containers: copy it before the next step."""

    kind: str
    state: Any
    versions: Any = None  # of a module's layers


class Store(NamedTuple):
    """A key-value store, with every path by which the State reaches it."""

    names: list[str]
    checkpoint: Any


def kind_of(part: Any) -> str:
    if isinstance(part, nn.Module):
        return MODULE
    if hasattr(part, "_checkpoint_stores"):
        return STORE
    if isinstance(part, torch.optim.Optimizer):
        return OPTIMIZER
    if hasattr(part, "state_dict") and hasattr(part, "load_state_dict"):
        return OBJECT
    if isinstance(part, torch.Generator | np.random.Generator | np.random.RandomState | random.Random):
        return GENERATOR
    return STORE if participants_of(part) else VALUE


def stores_of(owner: Any) -> list[Any]:
    stores = [each for each in participants_of(owner) if each.kind == STORE]
    return stores or getattr(owner, "_checkpoint_stores", list)()


def find_stores(parts: Mapping[str, Any]) -> list[Store]:
    """Each store once, in an order that is the same on all workers."""
    stores: dict[Any, Store] = {}
    for name, part in sorted(parts.items()):
        holders = (
            modules.unwrapped(part).named_modules(prefix=name) if kind_of(part) == MODULE else [(name, part)]
        )
        for path, holder in holders:
            for index, checkpoint in enumerate(stores_of(holder)):
                stores.setdefault(checkpoint, Store([], checkpoint)).names.append(f"{path}:{index}")
    return list(stores.values())


def capture(parts: Mapping[str, Any]) -> dict[str, Captured]:
    """Every part but the stores, which `find_stores` gives."""
    return {name: _capture(part) for name, part in parts.items() if kind_of(part) != STORE}


def _capture(part: Any) -> Captured:
    kind = kind_of(part)
    if kind == MODULE:
        return Captured(kind, *modules.capture(part))
    if kind == OPTIMIZER and optimizer_state.is_sharded(part):
        pieces = [piece._asdict() for piece in optimizer_state.state_pieces(part)]
        groups = optimizer_state.packed_groups(part)
        return Captured(
            OPTIMIZER_SLICE, {"param_groups": groups, "ranges": ranges_of(part), "pieces": pieces}
        )
    if kind in (OPTIMIZER, OBJECT):
        return Captured(kind, part.state_dict())
    return Captured(kind, _generator_state(part) if kind == GENERATOR else part)


def ranges_of(optimizer: Any) -> list[list[int]] | None:
    """[parameter, start, stop] for the elements whose state this worker keeps, or None if it keeps all."""
    if not isinstance(optimizer, torch.optim.Optimizer) or not optimizer_state.is_sharded(optimizer):
        return None
    return [list(owned) for owned in optimizer_state.owned_ranges(optimizer)]


def check_fit(parts: Mapping[str, Any], captured: Mapping[str, Captured], origin: str) -> None:
    """Raise if `restore` would fail half way or leave a part as it is."""
    for name, part in parts.items():
        if kind_of(part) != STORE and (problem := _misfit(part, captured.get(name))):
            raise UsageError(
                f"the part {name!r} does not fit {origin}: {problem}. "
                "Build it as it was when saved, or leave it out of the State while loading"
            )


def _misfit(part: Any, saved: Captured | None) -> str | None:
    if saved is None:
        return "nothing was saved under that name"
    kind = kind_of(part)
    if kind != (OPTIMIZER if saved.kind == OPTIMIZER_SLICE else saved.kind):
        return f"it is of the kind {kind}, and what was saved is of the kind {saved.kind}"
    if kind == MODULE:
        return modules.misfit(part, saved.state)
    if kind == OPTIMIZER and "param_groups" in saved.state:
        return _optimizer_misfit(part, saved)
    if isinstance(part, nn.Parameter) and part.shape != getattr(saved.state, "shape", None):
        return f"no tensor of the shape {tuple(part.shape)} was saved"
    return None


def _optimizer_misfit(optimizer: torch.optim.Optimizer, saved: Captured) -> str | None:
    """Torch pairs state with parameters by their order, and takes any shape."""
    groups = optimizer_state.parameters_by_group(optimizer)
    before = [len(group["params"]) for group in saved.state["param_groups"]]
    if before != (now := list(map(len, groups))):
        return f"its groups have {now} parameters, not {before}"
    parameters = [parameter for group in groups for parameter in group]
    for index, shape in _saved_shapes(optimizer, saved):
        if not nn.parameter.is_lazy(parameter := parameters[index]) and parameter.shape != shape:
            return f"its parameter {index} was saved with the shape {shape}, not {tuple(parameter.shape)}"
    return None


def _saved_shapes(optimizer: torch.optim.Optimizer, saved: Captured) -> Iterator[tuple[int, tuple[int, ...]]]:
    """The parameters' numbers and shapes, as far as their saved state shows them."""
    if saved.kind == OPTIMIZER_SLICE:
        yield from ((piece["index"], tuple(piece["shape"])) for piece in saved.state["pieces"])
    elif slicing.has_state_per_element(optimizer):
        keys = (key for group in saved.state["param_groups"] for key in group["params"])
        for index, key in enumerate(keys):
            values = saved.state["state"].get(key, {}).values()
            if shapes := [value.shape for value in values if isinstance(value, torch.Tensor) and value.dim()]:
                yield index, tuple(shapes[0])


def restore(parts: MutableMapping[str, Any], captured: Mapping[str, Captured]) -> None:
    """Restore each part, and add captured plain values that `parts` lacks. Tensors may be kept, not copied.

    An optimizer's slice must have pieces that cover this worker's ranges.
    """
    refilled: set[int] = set()  # two parts may start out as one tensor, and have been saved with two values
    for name, (kind, state, versions) in captured.items():
        part: Any = parts.get(name)
        if kind == VALUE and _can_refill(part, state) and part.data_ptr() not in refilled:
            refilled.add(part.data_ptr())
            part.detach().copy_(state)
        elif kind == VALUE:
            parts[name] = _restored_value(part, state)
        elif part is None:
            continue
        elif kind == MODULE:
            modules.restore(part, state, versions)
        elif kind == OPTIMIZER_SLICE:
            pieces = [optimizer_state.StatePiece(**piece) for piece in state["pieces"]]
            optimizer_state.load_pieces(part, state["param_groups"], pieces)
        elif kind == GENERATOR:
            _restore_generator(part, state)
        else:
            part.load_state_dict(state)
        if kind in (OPTIMIZER, OPTIMIZER_SLICE):
            optimizer_state.match_layouts(part)


def _restored_value(present: Any, saved: Any) -> Any:
    """`saved`, holding the present parameters, refilled: an optimizer refers to those very objects."""
    if isinstance(present, nn.Parameter) and _can_refill(present, saved):
        present.detach().copy_(saved)
        return present
    if isinstance(present, dict) and isinstance(saved, dict):
        for key in saved.keys() & present.keys():
            saved[key] = _restored_value(present[key], saved[key])
    if type(present) in (list, tuple) and type(saved) in (list, tuple) and len(present) == len(saved):
        return type(saved)(map(_restored_value, present, saved))
    return saved


def _can_refill(present: Any, saved: Any) -> bool:
    return (
        all(
            isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided for tensor in (present, saved)
        )
        and present.shape == saved.shape
        and (present.dtype == saved.dtype or isinstance(present, nn.Parameter))
        and present.is_leaf
        and not present.is_inference()
        and 0 not in present.stride()
    )


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _restore_generator(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def capture_random() -> Captured:
    """The global generators of Python, NumPy, torch and this worker's GPU."""
    state = {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
    }
    return Captured(RANDOM, state)


def restore_random(captured: Captured) -> None:
    random.setstate(captured.state["python"])
    np.random.set_state(captured.state["numpy"])
    torch.set_rng_state(captured.state["torch"])
    if captured.state["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(captured.state["cuda"])
