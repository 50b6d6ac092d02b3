"""Gluon's Trainer for torch parameters."""

import logging
import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gradwire.collectives import world
from gradwire.errors import UsageError
from gradwire.kv.optimizers import Optimizer, UpdateSchedule
from gradwire.kv.store import state_file, tensors
from gradwire.kv.store.factory import as_store
from gradwire.kv.store.interface import BaseStore, KVStore, Path, StoreCall
from gradwire.kv.trainer.parameters import TrainedParameters
from gradwire.runtime.participant import Participant, participants_of
from gradwire.trace.meter import meter

Params = nn.Module | Mapping[str, Tensor] | Iterable[Tensor] | Iterable[tuple[str, Tensor]]
_log = logging.getLogger("gradwire")


class Trainer:
    """Updates `params` from their gradients, **summed** over workers and divided by the batch size.

    Every worker builds it alike, which copies rank 0's weights to all, and makes the same calls. As in
    Gluon, the first backward pass after a step overwrites `.grad`; later ones add to it. A parameter's
    `lr_mult` and `wd_mult` attributes, if it has them, scale its rate and weight decay.
    """

    def __init__(
        self,
        params: Params,
        optimizer: str | Optimizer,
        optimizer_params: Mapping[str, Any] | None = None,
        kvstore: KVStore | str | None = "device",
        compression_params: Mapping[str, Any] | None = None,
        update_on_kvstore: bool | None = None,
    ) -> None:
        if isinstance(optimizer, str):
            optimizer = Optimizer(optimizer, **optimizer_params or {})
        elif optimizer_params:
            raise UsageError("kv: with an optimizer object, give its options to gw.kv.optimizer instead")
        schedule, named = UpdateSchedule(optimizer), _named(params)
        store = self._store = as_store("local" if kvstore is None else kvstore)
        on_store = _updates_on_store(kvstore, store, update_on_kvstore)
        if compression_params is not None:
            store.set_gradient_compression(compression_params)
        if isinstance(kvstore, str) and store.num_workers < world.current().settings.workers:
            _log.warning("a Trainer on a %s store trains each worker alone; dist_sync joins them", store.type)
        on_gpu = any(param.is_cuda for param in named.values())
        meter.facts.update(
            api="kv", kvstore=store.type if store.type.startswith("dist") else None, gpu=on_gpu
        )
        self._parameters = TrainedParameters(
            named, schedule, store, on_store=on_store, compresses=compression_params is not None
        )

    @property
    def optimizer(self) -> Optimizer:
        return self._parameters.schedule.optimizer

    @property
    def learning_rate(self) -> float:
        return float(self.optimizer.learning_rate)

    def set_learning_rate(self, lr: float) -> None:
        """The next step uses it, wherever the update runs. Call it on every worker."""
        self.optimizer.set_learning_rate(lr)

    def zero_grad(self) -> None:
        """Discards the gradients. Needed only to drop backward passes that no step is to use."""
        self._parameters.zero_grad()

    def step(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        """Sums the gradients and updates. Where workers' batch sizes differ, their mean is the divisor.

        A parameter with no new gradient is an error or, with `ignore_stale_grad`, adds nothing to the sum.
        """
        self._parameters.step("step", batch_size, ignore_stale_grad)

    def allreduce_grads(self) -> None:
        """Leaves the unscaled sum in every `.grad`, for `update` to apply."""
        self._require_local_update("allreduce_grads")
        self._parameters.allreduce_grads()

    def update(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        """The second half of `step`, after `allreduce_grads`."""
        self._require_local_update("update")
        if not self._parameters.holds_sum() and self._store.num_workers > 1:
            raise UsageError(
                "kv: Trainer.update would apply this worker's gradient alone; call allreduce_grads"
            )
        self._parameters.step("update", batch_size, ignore_stale_grad)

    def save_states(self, fname: Path) -> None:
        """Writes optimizer state, step counts and options, but no weights. One worker may call it alone."""
        with StoreCall(self._store, "Trainer.save_states"):
            state_file.save(os.fspath(fname), *self._parameters.optimizer_states(), options=True)

    def load_states(self, fname: Path) -> None:
        """Every worker calls it. The saved learning rate wins."""
        with StoreCall(self._store, "Trainer.load_states"):
            state_file.load(os.fspath(fname), *self._parameters.optimizer_states())

    def __participants__(self) -> list[Participant]:
        return [*participants_of(self._store), self._parameters]

    def _require_local_update(self, operation: str) -> None:
        if self._parameters.on_store:
            raise UsageError(f"kv: Trainer.{operation} needs update_on_kvstore=False; otherwise call step")


def _named(params: Params) -> dict[str, Tensor]:
    """Distinct floating-point parameters, in the order that gives them their keys."""
    items: Iterable[Any] = params.named_parameters() if isinstance(params, nn.Module) else params
    if isinstance(params, Mapping):
        items = sorted(params.items())
    if isinstance(params, Tensor) or not isinstance(items, Iterable):
        raise UsageError(
            f"kv: a Trainer needs a module, or a list or dict of parameters, not a {type(params).__name__}"
        )
    named: dict[int, tuple[str, Tensor]] = {}
    for position, item in enumerate(items):
        name, param = item if isinstance(item, tuple) else (position, item)
        if not (isinstance(param, Tensor) and param.is_leaf and param.layout is torch.strided):
            raise UsageError(f"kv: the Trainer's parameter {name!r} is no dense leaf tensor")
        if param.is_floating_point() or param.requires_grad:
            tensors.spec_of(position, param)
            named.setdefault(
                id(param), (f"{name!r} (number {position})" if name != position else str(name), param)
            )
    return dict(named.values())


def _updates_on_store(given: KVStore | str | None, store: BaseStore, wanted: bool | None) -> bool:
    able = given is not None and store.is_capable("optimizer")
    if wanted and not able:
        raise UsageError(f"kv: update_on_kvstore=True needs a store that runs optimizers, not {given!r}")
    if wanted is False and store.type == "dist_async":
        raise UsageError("kv: dist_async has no sum to hand back, so it needs update_on_kvstore=True")
    return able and (store.is_distributed or not isinstance(given, str)) if wanted is None else wanted
