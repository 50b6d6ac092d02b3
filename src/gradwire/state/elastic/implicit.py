"""What torch keeps about a State's parts outside their `state_dict`, and a commit must hold all the same.

That is the gradients under a plain optimizer, what DDP and FSDP2 remember between calls, and the process
groups and device meshes that they refer to.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from gradwire.backend import ddp
from gradwire.backend.default_group import TorchGroups
from gradwire.collectives import eager, world
from gradwire.errors import UsageError
from gradwire.optim import optimizer_state
from gradwire.runtime import torch_compat
from gradwire.runtime.participant import OBJECT, Participant, participants_of
from gradwire.state import accelerator, dtensors, gradients, parts

_STATELESS = (type(None), dist.ProcessGroup, torch.dtype, int, float, str)


class ImplicitParts:
    """Made on entering an elastic function, where all workers have built the same parts.

    `participants` have names that no part can have. They forget a step before the State's own parts do.
    """

    def __init__(self, live: parts.Parts) -> None:
        named = live.named
        modules = {name: part for name, part in named.items() if isinstance(part, nn.Module)}
        wrappers = ddp.wrappers_of({each for module in modules.values() for each in module.parameters()})
        _require_whole_state(named, wrappers)
        self.meshes = Meshes(live)
        self._spent = WeakIdKeyDictionary()  # the gradients that a step has used, with their versions then
        self._optimizers = {
            f"the gradients of {name}": _PlainOptimizer(part, self._spent, wrappers)
            for name, part in named.items()
            if isinstance(part, Optimizer) and not participants_of(part)
        }
        self._sharded = {
            f"FSDP2 in {name}": _FullySharded(model)
            for name, module in modules.items()
            if self.meshes and (model := torch_compat.FullySharded(module)).states
        }
        self.participants: dict[str, Participant] = {
            "torch's groups": TorchGroups(),
            **{f"DDP {index}": wrapper for index, wrapper in enumerate(wrappers)},
            **self._sharded,
            **self._optimizers,
        }

    @contextmanager
    def watching_steps(self) -> Iterator[None]:
        """The hook is on all optimizers, since a wrapper such as Accelerate's takes none of its own."""
        if not self._optimizers:
            yield
            return
        with register_optimizer_step_post_hook(eager(self._note_step)):
            yield

    def settle(self) -> None:
        for participant in self.participants.values():
            participant.settle()

    def has_sharded_gradients(self) -> bool:
        """Whether gradients wait that no checkpoint would hold. It may read them, so ask only for a stop."""
        return any(model.progress() for model in self._sharded.values()) or any(
            dtensors.is_dtensor(gradient) and gradient.to_local().any()
            for optimizer in self._optimizers.values()
            for gradient in optimizer.progress().values()
        )

    def _note_step(self, optimizer: Optimizer, *_: object) -> None:
        for group in () if participants_of(optimizer) else optimizer.param_groups:
            for parameter in group["params"]:
                if (gradient := parameter.grad) is not None:
                    self._spent[gradient] = torch_compat.version(gradient)


class Meshes:
    """The device meshes of a State's DTensors, under names that mean the same to a replacement."""

    def __init__(self, live: parts.Parts) -> None:
        settings = world.current().settings
        self._place = settings.rank, settings.workers
        self._names: dict[Any, Hashable] = {}
        for name, participant in live.participants.items():
            # Some objects have no state to give before their first use, and only a commit need ask them.
            for mesh, _, _ in (
                live.layouts(name).values() if settings.elastic or participant.kind != OBJECT else ()
            ):
                if mesh not in self._names:
                    _require_our_groups(mesh, name)
                    self._names[mesh] = mesh.device_type, str(mesh.mesh.tolist()), mesh.mesh_dim_names

    def __bool__(self) -> bool:
        return bool(self._names)

    def name_of(self, mesh: Any, part: str) -> Hashable:
        if mesh not in self._names:
            raise UsageError(
                f"gw.elastic cannot commit the part {part!r}, which has DTensors on a mesh that a new worker "
                "would lack. Shard the State's parts before calling the elastic function"
            )
        return self._names[mesh]

    def named(self, name: Hashable) -> Any:
        return next(mesh for mesh, own in self._names.items() if own == name)

    def misfit(self) -> str | None:
        """Why this generation cannot use them, if it cannot."""
        settings = world.current().settings
        if not self or self._place == (settings.rank, settings.workers):
            return None
        return (
            f"Its DTensors were cut for rank {self._place[0]} of {self._place[1]}, and it is now rank "
            f"{settings.rank} of {settings.workers}. A sharded model needs every lost worker replaced: raise "
            "--max-restarts, or start the job again at its new size, from a checkpoint"
        )


class _PlainOptimizer(Participant):
    """Gradients that no step has used yet. Most scripts leave the used ones in place until after a commit."""

    def __init__(
        self, optimizer: Optimizer, spent: WeakIdKeyDictionary, wrappers: Sequence[Participant]
    ) -> None:
        self._optimizer, self._spent, self._wrappers = optimizer, spent, wrappers

    def progress(self) -> dict[int, Tensor]:
        return {
            index: gradient
            for index, parameter in enumerate(self._parameters())
            if (gradient := parameter.grad) is not None
            and self._spent.get(gradient) != torch_compat.version(gradient)
        }

    def common_tensors(self) -> Iterator[Tensor]:
        for wrapper in self._wrappers:
            yield from optimizer_state.dense_state(self._optimizer, wrapper.common_tensors())

    def is_divided(self) -> bool:
        return bool(self.progress())

    def load_progress(self, progress: Any, everyones: Sequence[Any]) -> None:
        for index, parameter in enumerate(self._parameters()):
            theirs = [waiting.get(index) for waiting in everyones]
            parameter.grad = gradients.mean_gradient(parameter, theirs) if everyones else progress.get(index)

    def _parameters(self) -> Iterator[Tensor]:
        return (parameter for group in self._optimizer.param_groups for parameter in group["params"])


class _FullySharded(Participant):
    def __init__(self, model: torch_compat.FullySharded) -> None:
        self._model = model

    def progress(self) -> list[Tensor | None] | None:
        unreduced = self._model.unreduced_gradients()
        return unreduced if any(gradient is not None for gradient in unreduced) else None

    def forget_step(self) -> None:
        self._model.forget_step()

    def load_progress(self, progress: Any, everyones: Sequence[Any]) -> None:
        self._model.set_unreduced_gradients(progress)


def _require_whole_state(named: Mapping[str, Any], wrappers: Sequence[ddp.DDPParticipant]) -> None:
    """Refuses what would come out of a recovery with other numbers, and no error."""
    for state in (state for wrapper in wrappers for state in wrapper.hook_states):
        if not isinstance(state, _STATELESS) and not any(state is part for part in named.values()):
            raise UsageError(
                f"gw.elastic cannot roll back the {type(state).__name__} of DDP's communication hook. "
                "Give it state_dict() and load_state_dict(), and make it a part of the State"
            )
    if any(map(accelerator.is_prepared_optimizer, named.values())) and not any(
        map(accelerator.is_accelerator, named.values())
    ):
        raise UsageError(
            "the State has an optimizer that Accelerate prepared, but not the Accelerator, which decides "
            "when that steps. Add it, as in gw.State(accelerator=accelerator, ...)"
        )


def _require_our_groups(mesh: Any, part: str) -> None:
    groups = [] if mesh.get_coordinate() is None else mesh.get_all_groups()
    if foreign := {str(dist.get_backend(group)) for group in groups} - {world.BACKEND_NAME}:
        raise UsageError(
            f"gw.elastic cannot commit the part {part!r}, which holds DTensors on {min(foreign)}: their "
            "device mesh would not outlive a lost worker. Call gw.init_process_group() in place of torch's"
        )
