"""`gw.SyncBatchNorm`, and how any other batch norm layer becomes one."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial, wraps
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from gradwire.collectives import Communicator, eager, world
from gradwire.collectives.group import Group
from gradwire.errors import UsageError
from gradwire.optim.batch_statistics import batch_norm
from gradwire.optim.step import Step
from gradwire.runtime import torch_compat
from gradwire.runtime.context import context

_PARAMETER_NAMES: dict[Callable[..., Any], tuple[str, ...]] = {
    nn.functional.batch_norm: ("input", "running_mean", "running_var", "weight", "bias"),
    torch.batch_norm: ("input", "weight", "bias", "running_mean", "running_var"),
}
_STATISTICS = {"mean", "var", "std", "var_mean", "std_mean"}


class _Steps(weakref.WeakKeyDictionary[nn.Module, Step]):
    """Each layer's newest optimizer's. Kept outside the modules, which scripts copy and pickle."""


class SyncBatchNorm(torch_compat.BatchNorm):
    """Takes the arguments and state dict of `nn.BatchNorm2d`, for inputs of two or more dimensions.

    In training, every rank must run it, forward and backward; batches may differ in size, or be empty.
    In evaluation it does not communicate.
    """

    def __init__(
        self, num_features: int, *args: Any, group: Group | Iterable[int] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(num_features, *args, **kwargs)
        self._group = group if group is None or isinstance(group, Group) else tuple(group)

    @classmethod
    def convert_sync_batchnorm(
        cls, module: nn.Module, group: Group | Iterable[int] | None = None
    ) -> nn.Module:
        """Makes each batch norm in `module` a SyncBatchNorm too, in place, and returns `module`.

        A layer stays the same object and an instance of its class. Only its batch statistics change.
        """
        group = group if group is None or isinstance(group, Group) else tuple(group)
        for layer in module.modules():
            if isinstance(layer, torch_compat.BatchNorm) and not isinstance(layer, SyncBatchNorm):
                if hasattr(layer, "_group"):
                    raise UsageError(
                        f"SyncBatchNorm needs the name _group; rename it in {type(layer).__name__}"
                    )
                own_group = _take_torchs_group(layer)
                layer.__class__ = _class_for(layer, cls)
                SyncBatchNorm._adopt(cast(SyncBatchNorm, layer), own_group if group is None else group)
        return module

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2 or self.num_features not in (input.shape[1], 0):  # a lazy layer may never learn it
            raise UsageError(
                f"SyncBatchNorm needs the shape (N, {self.num_features}, ...), not {tuple(input.shape)}"
            )

    def forward(self, input: Tensor) -> Tensor:
        return self._normalize_together(input) if self.training else super().forward(input)

    def _resolve_group(self) -> Communicator:
        return world.resolve(self._group)

    def _forward_intercepted(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs a `forward` that the script wrote, which may reach torch's batch norm in any way."""
        return self._intercept(forward, args, kwargs) if self.training else forward(*args, **kwargs)

    @eager
    def _intercept(self, forward: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        group = self._resolve_group()
        if group.size == 1:
            return forward(*args, **kwargs)
        with _Interception(group, context.part(_Steps).get(self)) as seen:
            output = forward(*args, **kwargs)
        if seen.statistic and not seen.has_batch_norm:
            raise UsageError(
                f"{type(self).__name__} on rank {world.rank()} takes its own {seen.statistic}() and never "
                "calls torch's batch_norm, so its statistics cannot cover all ranks; have it call "
                "super().forward or F.batch_norm, or convert only the model's other layers"
            )
        return output

    def _adopt(self, group: Group | tuple[int, ...] | None) -> None:
        """Stands in for `__init__` in a layer that has just been given this class."""
        self._group = group
        if (patched := vars(self).get("forward")) is not None:
            vars(self)["forward"] = partial(self._forward_intercepted, patched)

    @eager
    def _normalize_together(self, input: Tensor) -> Tensor:
        group = self._resolve_group()
        if group.size == 1:
            return super().forward(input)
        self._check_input_dim(input)
        rate = self.momentum or 0.0
        if self.track_running_stats and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            rate = 1 / float(self.num_batches_tracked) if self.momentum is None else rate
        mean, variance = (self.running_mean, self.running_var) if self.track_running_stats else (None, None)
        step = context.part(_Steps).get(self)
        return batch_norm(input, mean, variance, self.weight, self.bias, rate, self.eps, group, step)


def share_step(model: nn.Module, step: Step) -> None:
    """Gradients cross between ranks in these layers, which must weight them as the newest optimizer does."""
    for module in model.modules():
        if isinstance(module, torch_compat.BatchNorm):  # it may be converted later
            context.part(_Steps)[module] = step


class _Interception(TorchFunctionMode):
    """Gives torch's batch norm functions the whole group's statistics, wherever they would use a batch's."""

    def __init__(self, group: Communicator, step: Step | None) -> None:
        super().__init__()
        self._group, self._step = group, step
        self.has_batch_norm, self.statistic = False, ""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if (tensors := _PARAMETER_NAMES.get(func)) is not None:
            self.has_batch_norm = True
            given = dict(zip((*tensors, "training", "momentum", "eps"), args, strict=False), **kwargs)
            if given["training"]:
                options = {name: given[name] for name in (*tensors, "momentum", "eps")}
                return batch_norm(**options, group=self._group, step=self._step)
        elif (name := getattr(func, "__name__", "")) in _STATISTICS:
            self.statistic = name
        return func(*args, **kwargs)


class _WithoutTorchsGroup(nn.SyncBatchNorm):
    """Stands between torch's SyncBatchNorm and a converted subclass of it, whose `super()` ends up here."""

    forward = torch_compat.BatchNorm.forward


def _take_torchs_group(layer: nn.Module) -> tuple[int, ...] | None:
    if not isinstance(layer, nn.SyncBatchNorm) or layer.process_group is None:
        return None
    process_group, layer.process_group = layer.process_group, None
    return tuple(torch.distributed.get_process_group_ranks(process_group))


def _class_for(layer: nn.Module, sync: Any) -> type[Any]:
    converted = _converted_class(sync, parametrize.type_before_parametrizations(layer))
    if not parametrize.is_parametrized(layer):
        return converted
    # torch keeps parametrizations in a subclass of their own, and removes them by going back to its base.
    return type(f"Parametrized{converted.__name__}", (converted,), dict(vars(type(layer))))


@cache
def _converted_class(sync: Any, plain: Any) -> type[SyncBatchNorm]:
    """`plain` comes first, so that it keeps every method, and its `super().forward` is that of `sync`."""
    if plain in (nn.SyncBatchNorm, torch_compat.BatchNorm):
        return sync  # DDP refuses an instance of the first on CPUs

    @wraps(plain.forward)
    def forward(self: SyncBatchNorm, *args: Any, **kwargs: Any) -> Any:
        return self._forward_intercepted(super(converted, self).forward, *args, **kwargs)

    def reduce(self: SyncBatchNorm, protocol: int) -> tuple[Any, ...]:
        return new_converted, (sync, plain), object.__reduce_ex__(self, 2)[2]

    members: dict[str, Any] = {"__module__": __name__, "__reduce_ex__": reduce}
    if plain.forward is not torch_compat.BatchNorm.forward:
        members["forward"] = forward
    if (materialized := getattr(plain, "cls_to_become", None)) is not None:
        members["cls_to_become"] = _converted_class(sync, materialized)
    bases = (plain, _WithoutTorchsGroup, sync) if issubclass(plain, nn.SyncBatchNorm) else (plain, sync)
    converted: Any = type(f"Sync{plain.__name__}", bases, members)
    return converted


def new_converted(sync: Any, plain: Any) -> SyncBatchNorm:
    """Pickles of converted layers name this function, so it stays here."""
    return object.__new__(_converted_class(sync, plain))
