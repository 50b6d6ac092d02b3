"""The parts of a State as participants, on one worker. Nothing here communicates or touches a file.

gradwire's own objects bring their participants. Those for torch's and Python's objects are here.
"""

from __future__ import annotations

import random
from collections import OrderedDict
from collections.abc import Container, Mapping, MutableMapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from gradwire.errors import UsageError
from gradwire.optim.optimizer_state import parameters_by_group
from gradwire.optim.participant import OPTIMIZER, OptimizerParticipant
from gradwire.runtime import torch_compat
from gradwire.runtime.participant import (
    OBJECT,
    SLICE,
    STORE,
    Participant,
    participants_of,
    tables_in_state_dicts,
)
from gradwire.state import accelerator, dtensors, frozen
from gradwire.state.checkpoint.codec import key_of

MODULE = "module"
GENERATOR = "generator"
VALUE = "value"
RANDOM = "random"

_NAMES_IN_A_MESSAGE = 5


class Captured(NamedTuple):
    """A part's state. It refers to the live tensors and containers: copy it before the next step."""

    kind: str
    state: Any
    versions: Any = None  # of a module's layers


class Parts:
    """A State's parts as they are now, for one operation. `named` is the State's own dictionary.

    `participants` has them by name, but for the stores. A store may have several owners, deep in a module,
    so it goes by `store_name`. Without `with_stores`, the stores are left as they are.
    `rereads_frozen` is for a save, which must notice any change to a weight before it leaves that out.
    """

    def __init__(
        self, named: MutableMapping[str, Any], *, with_stores: bool = True, rereads_frozen: bool = False
    ) -> None:
        self.named, self._with_stores = named, with_stores
        self.participants = {
            name: found for name, part in named.items() if (found := _participant(part, rereads_frozen))
        }

    @cached_property
    def first_with_dtensors(self) -> str | None:
        """Other objects are not asked, since some have no state to give before their first use."""
        names = (name for name, participant in self.participants.items() if participant.kind != OBJECT)
        return next((name for name in names if self.layouts(name)), None)

    def layouts(self, name: str) -> dict[str, dtensors.Layout]:
        """Those of a part's DTensors, by key. An optimizer gives its parameters', under their state's key."""
        if not dtensors.may_exist() or name not in self.participants:
            return {}
        if isinstance(part := self.named[name], torch.optim.Optimizer):
            nest: Any = {"state": [parameter for group in parameters_by_group(part) for parameter in group]}
        else:
            nest = self.participants[name].worker_state()
        return {key_of(path): dtensors.Layout.of(tensor) for path, tensor in dtensors.find(nest)}

    @cached_property
    def stores(self) -> dict[Participant, list[str]]:
        """Each store with every path by which the State reaches it, in the same order on all workers."""
        stores: dict[Participant, list[str]] = {}
        for name, part in sorted(self.named.items()) if self._with_stores else ():
            owners = (
                unwrapped(part).named_modules(prefix=name) if isinstance(part, nn.Module) else [(name, part)]
            )
            for path, owner in owners:
                if own := participants_of(owner):
                    for index, store in enumerate(each for each in own if each.kind == STORE):
                        stores.setdefault(store, []).append(f"{path}:{index}")
                        next(first for first in stores if first == store).add_owner(path, store)
        return stores

    def settle(self) -> None:
        for store in self.stores:
            store.settle()

    def capture(self) -> dict[str, Captured]:
        captured = {}
        for name, participant in (self.participants | self._named_stores()).items():
            kind, state = str(participant.kind), participant.worker_state()
            if kind == MODULE:
                captured[name] = Captured(kind, dict(state), dict(torch_compat.layer_versions(state) or {}))
            else:
                captured[name] = Captured(kind, state)
        return captured

    def check_fit(self, captured: Mapping[str, Captured], origin: str) -> None:
        """Raise if `restore` would fail half way or leave a part as it is."""
        for name, participant in self.participants.items():
            if problem := misfit(participant, captured.get(name)):
                raise UsageError(
                    f"the part {name!r} does not fit {origin}: {problem}. "
                    "Build it as it was, leave it out of the State while loading, or pass strict=False"
                )

    def restore(self, captured: Mapping[str, Captured], *, resized: bool) -> None:
        """Restore all but the stores, and add the plain values that are lacking. Tensors may be kept."""
        # Two parts may start out as one tensor, and have been saved with two values.
        refilled: set[int] = set()
        for name, (kind, state, versions) in captured.items():
            part: Any = self.named.get(name)
            if kind == VALUE and _can_refill(part, state) and _address(part) not in refilled:
                refilled.add(_address(part))
                part.detach().copy_(state)
            elif kind == VALUE:
                self.named[name] = _restored_value(part, state)
            elif name not in self.participants:
                continue
            elif kind == SLICE:
                self.participants[name].load_slice(state)
            else:
                if kind == MODULE:
                    state = OrderedDict(state)
                    torch_compat.set_layer_versions(state, versions)
                self.participants[name].load_worker_state(state, resized=resized)

    def restore_stores(self, captured: Mapping[str, Captured], *, resized: bool) -> None:
        """After all else, so that a store can tell the restored weights from an edit."""
        for name, store in self._named_stores().items():
            if name in captured:  # a warm start may leave one out
                store.load_worker_state(captured[name].state, resized=resized)

    def drop_values(self, *, but: Container[str]) -> None:
        for name, participant in list(self.participants.items()):
            if participant.kind == VALUE and name not in but:
                del self.named[name], self.participants[name]

    def _named_stores(self) -> dict[str, Participant]:
        return {store_name(index): store for index, store in enumerate(self.stores)}


def store_name(index: int) -> str:
    return f"store-{index}"  # no part can be called this


def unwrapped(module: nn.Module) -> nn.Module:
    """The model inside DDP's and `torch.compile`'s wrappers, whose prefixes are no part of its names."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(module.module)
    return module if (inner := torch_compat.uncompiled(module)) is None else unwrapped(inner)


def _participant(part: Any, rereads_frozen: bool) -> Participant | None:
    """None for an object that holds nothing but stores."""
    if isinstance(part, nn.Module):
        return _Module(part, rereads_frozen)
    own = participants_of(part)
    if saving := next((each for each in own if each.kind), None):
        return None if saving.kind == STORE else saving
    if isinstance(part, torch.optim.Optimizer):
        return OptimizerParticipant(part)
    if accelerator.is_accelerator(part):
        return accelerator.AcceleratorParticipant(part)
    if hasattr(part, "state_dict") and hasattr(part, "load_state_dict"):
        return _Object(part)
    if isinstance(part, torch.Generator | np.random.Generator | np.random.RandomState | random.Random):
        return _RandomGenerator(part)
    return None if own else _PlainValue(part)


def misfit(participant: Participant, saved: Captured | None) -> str | None:
    if saved is None:
        return "nothing was saved under that name"
    kind, saved_kind = (OPTIMIZER if each == SLICE else each for each in (participant.kind, saved.kind))
    if kind != saved_kind:
        return f"it is of the kind {kind}, and what was saved is of the kind {saved.kind}"
    return participant.misfit(saved.kind, saved.state)


class _Adapter(Participant):
    def __init__(self, part: Any) -> None:
        self._part = part


class _Object(_Adapter):
    kind = OBJECT

    def worker_state(self) -> Any:
        return self._part.state_dict()

    def load_worker_state(self, state: Any, *, resized: bool) -> None:
        self._part.load_state_dict(state)

    def forget_step(self) -> None:
        if isinstance(self._part, torch.amp.GradScaler) and self._part.is_enabled():
            torch_compat.forget_scaled_step(self._part)


class _Module(_Adapter):
    kind = MODULE

    def __init__(self, part: nn.Module, rereads_frozen: bool) -> None:
        super().__init__(part)
        self._rereads_frozen = rereads_frozen

    @tables_in_state_dicts("skip")
    def worker_state(self) -> Any:
        module = unwrapped(self._part)
        state = module.state_dict()
        for key, weight in module.state_dict(keep_vars=True).items() if frozen.is_in_use() else ():
            if skipped := frozen.stand_in(weight, reread=self._rereads_frozen):
                state[key] = skipped
        return state

    @tables_in_state_dicts("skip")
    def misfit(self, kind: str, state: Any) -> str | None:
        """Buffers may resize themselves as they load."""
        present = unwrapped(self._part).state_dict(keep_vars=True)
        problems = [f"{key} was not saved" for key in present if key not in state]
        problems += [f"{key} is not in the module" for key in state if key not in present]
        problems += [
            f"{key} {problem}"
            for key, value in present.items()
            if key in state and (problem := _tensor_misfit(value, state[key]))
        ]
        more = len(problems) - _NAMES_IN_A_MESSAGE
        return "; ".join(problems[:_NAMES_IN_A_MESSAGE]) + (f", and {more} more" if more > 0 else "") or None

    @tables_in_state_dicts("skip")
    def load_worker_state(self, state: Any, *, resized: bool) -> None:
        module = unwrapped(self._part)
        if skipped := [key for key, value in state.items() if isinstance(value, frozen.Skipped)]:
            present = module.state_dict()  # `misfit` has compared these
            state.update((key, present[key]) for key in skipped)
        module.load_state_dict(state)

    def progress(self) -> list[Any]:
        """Which layers train, and which parameters are frozen: a loss may strike during an evaluation."""
        training = bytes(bool(layer.training) for layer in self._part.modules())
        trainable = bytes(parameter.requires_grad for parameter in self._part.parameters())
        return [training, trainable, [table.progress() for table in self._tables]]

    def is_divided(self) -> bool:
        return any(table.is_divided() for table in self._tables)

    def load_progress(self, progress: Any, everyones: Sequence[Any]) -> None:
        training, trainable, tables = progress
        for index, (table, own) in enumerate(zip(self._tables, tables, strict=True)):
            table.load_progress(own, [theirs[2][index] for theirs in everyones])
        for layer, is_training in zip(self._part.modules(), training, strict=True):
            layer.training = bool(is_training)
        for parameter, is_trainable in zip(self._part.parameters(), trainable, strict=True):
            parameter.requires_grad_(bool(is_trainable))

    def forget_step(self) -> None:
        for parameter in self._part.parameters():
            parameter.grad = None

    @cached_property
    def _tables(self) -> list[Participant]:
        """What the layers hold beside their stores."""
        return [own for layer in self._part.modules() for own in participants_of(layer) if own.kind is None]


def _tensor_misfit(present: Any, saved: Any) -> str | None:
    if isinstance(saved, frozen.Skipped):
        if saved.matches(present):
            return None
        return "was left out by gw.skip_frozen, and had other values then than it has now"
    is_dtensor = dtensors.is_dtensor(present)
    if is_dtensor and present.is_meta:
        return "is on the meta device, so call to_empty() first"
    if (is_dtensor or type(present) is nn.Parameter) and saved.shape != present.shape:
        return f"was saved with the shape {tuple(saved.shape)}, not {tuple(present.shape)}"
    return None


class _RandomGenerator(_Adapter):
    kind = GENERATOR

    def worker_state(self) -> Any:
        if isinstance(self._part, np.random.Generator):
            return self._part.bit_generator.state
        return self._part.getstate() if isinstance(self._part, random.Random) else self._part.get_state()

    def load_worker_state(self, state: Any, *, resized: bool) -> None:
        if isinstance(self._part, np.random.Generator):
            self._part.bit_generator.state = state
        elif isinstance(self._part, random.Random):
            self._part.setstate(state)
        else:
            self._part.set_state(state)


class _PlainValue(_Adapter):
    """`Parts.restore` loads these itself, since most are replaced in the State."""

    kind = VALUE

    def worker_state(self) -> Any:
        return self._part

    def misfit(self, kind: str, state: Any) -> str | None:
        if isinstance(self._part, nn.Parameter) and self._part.shape != getattr(state, "shape", None):
            return f"no tensor of the shape {tuple(self._part.shape)} was saved"
        return None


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


def _address(tensor: torch.Tensor) -> int:
    return id(tensor) if dtensors.is_dtensor(tensor) else tensor.data_ptr()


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
