"""What happens between the gradients and the new weights: clipping, the step, and standing in for both."""

import pickle
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwire.collectives import Match, Operation, Transport, api
from gradwire.errors import UsageError
from gradwire.optim.buckets import stored_values
from gradwire.optim.group import OptimizerGroup
from gradwire.optim.reducer import Reducer
from gradwire.optim.step import Step
from gradwire.runtime import torch_compat


class Updater:
    """All that `gw.DistributedOptimizer` adds to an optimizer, and gradwire's own interface to it."""

    def __init__(
        self, optimizer: Optimizer, model: nn.Module, group: OptimizerGroup, step: Step, reducer: Reducer
    ) -> None:
        """`optimizer` still has its plain class. It is held weakly, so that dropping it frees it at once."""
        self._optimizer, self._plain = weakref.ref(optimizer), type(optimizer)
        self.model, self.group, self.step, self.reducer = model, group, step, reducer
        self.shards, self.is_whole_job = reducer.shards, group.is_whole_job
        self.consolidated: dict[int, dict[str, Any]] | None = None  # all ranks' state, until it changes
        self._takes_loss_scale = torch_compat.takes_loss_scale(optimizer)
        self._gathers: list[Operation] = []

    @property
    def optimizer(self) -> Any:
        return self._optimizer()

    def parameters(self) -> list[Tensor]:
        """The model's own, even where the optimizer holds their slices."""
        if self.shards is not None:
            return [shard.parameter for shard in self.shards.all]
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def take_step(
        self,
        plain_step: Callable[..., Any],
        closure: Callable[[], Any] | None,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        self.consolidated = None
        if closure is not None and self.shards is None:
            return self._apply(partial(plain_step, partial(self._evaluate, closure), *args, **kwargs))
        loss = None if closure is None else self._evaluate(closure)
        self._finish_gradients()
        result = self._apply(partial(plain_step, *((None, *args) if args else ()), **kwargs))
        return result if closure is None else loss

    def clip(self, max_norm: float, norm_type: float) -> Tensor:
        self._finish_gradients()
        if self.shards is None:
            total = nn.utils.get_total_norm(self._gradient_values(), norm_type)
        else:
            total = self.group.communicator.run(self.shards.norm_operation(norm_type))
        factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
        if self.shards is not None:
            self.shards.scale(factor)
        else:
            for gradient in self._gradient_values():
                gradient.mul_(factor.to(gradient.device))
        return total

    def stand_in(self, signature: Mapping[str, Any]) -> Operation:
        """A joined rank's part in one of the others' operations. It still updates the slices that it owns."""
        kind, shards = signature["kind"], self.shards
        if kind == "gradients":
            return self.reducer.stand_in(signature["bucket"])
        if kind == "step":
            return self._step_operation(skips=False, stands_in=True)
        if kind == "weights":
            return self._gathers[signature["part"]]
        assert shards is not None
        return shards.overflow_operation() if kind == "overflow" else shards.norm_operation(signature["type"])

    def load_slices(self, state_dict: dict[str, Any]) -> None:
        """Loads a state that is cut as this rank's slices are. The groups keep their dicts."""
        assert self.shards is not None
        optimizer, groups = self.optimizer, self.optimizer.param_groups
        with self.shards.showing(groups, "tensor"):
            self._plain.load_state_dict(optimizer, state_dict)
            for held, loaded in zip(groups, optimizer.param_groups, strict=True):
                held.update(loaded)
            optimizer.param_groups = groups
        self.consolidated = None

    def leave_generation(self) -> None:
        self.reducer.forget_launched()
        self.step.reset()

    def enter_generation(self) -> None:
        """The slices depend on the rank and size. Their state comes back with the rollback that follows."""
        if self.shards is not None:
            self.optimizer.state.clear()
            self.shards.deal_again(self.optimizer.param_groups)

    def _finish_gradients(self) -> None:
        if self.reducer.is_superseded:
            raise UsageError(
                f"{self.group} shares parameters with a newer optimizer, and one of the two is sharded; "
                "use only the newer one, or shard neither"
            )
        self.reducer.ensure_reduced()
        if self.step.donor is not None:
            peers = self.group.communicator
            for gradient in self._gradient_values():
                if peers.position() != self.step.donor:
                    gradient.zero_()
                api.allreduce_(gradient, "sum", name=self.group.name, group=peers)
            self.step.donor = None

    def _gradient_values(self) -> list[Tensor]:
        """For an optimizer that is not sharded."""
        values = []
        for parameter in self.parameters():
            if parameter.grad is not None:
                if parameter.grad.is_sparse:
                    parameter.grad = parameter.grad.coalesce()
                values.append(stored_values(parameter.grad))
        return values

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        """The closure's loss is averaged too, so that line searches decide alike on all ranks."""
        with torch.enable_grad():
            loss = closure()
        self._finish_gradients()
        if loss is None:
            return None
        own = loss.detach() if isinstance(loss, Tensor) else torch.tensor(loss, dtype=torch.float64)
        if self.step.feed is not None:
            own = own * weight if (weight := self.step.weight) else torch.zeros_like(own)
        mean = api.allreduce(own, name=self.group.name, group=self.group.communicator)
        return mean if isinstance(loss, Tensor) else mean.item()

    def _apply(self, plain_step: Callable[[], Any]) -> Any:
        shards = self.shards
        skips = shards is not None and self._unscale()
        if self.step.may_be_uneven:
            self.group.communicator.run(self._step_operation(skips=skips, stands_in=False))
        self.step.count += 1
        try:
            if shards is None:
                return plain_step()
            if skips:
                return None
            shards.prepare_step()
            result = plain_step()
            for operation in shards.weights_operations():
                self.group.communicator.run(operation)
            return result
        finally:
            self.step.spend_gradients()
            if shards is not None:
                shards.consume_gradients()

    def _unscale(self) -> bool:
        """Does GradScaler's part where the wrapped optimizer cannot. True means: skip this step."""
        optimizer = self.optimizer
        found_inf = getattr(optimizer, "found_inf", None)
        if found_inf is None or (self._takes_loss_scale and not self.step.may_be_uneven):
            return False
        if optimizer.grad_scale is not None and self.shards is not None:
            self.shards.scale(optimizer.grad_scale.double().reciprocal().float())
        optimizer.found_inf = optimizer.grad_scale = None
        return bool(found_inf)

    def _step_operation(self, *, skips: bool, stands_in: bool) -> Operation:
        """Gives all ranks the rates of the one that has taken the most steps, whose schedule is right."""
        optimizer, shards = self.optimizer, self.shards
        options = [{key: group[key] for key in group if key != "params"} for group in optimizer.param_groups]

        def run(transport: Transport, match: Match) -> None:
            steps, pickled, skipped, factor = max(filter(None, match.notes), key=lambda note: note[0])
            if steps > self.step.count or stands_in:
                _set_options(optimizer, pickle.loads(pickled))
            if stands_in and shards is not None:
                if not skipped:
                    shards.follow_scaling(factor)
                    shards.prepare_step()
                    self._plain.step(optimizer)
                    self._gathers = shards.weights_operations()
                shards.consume_gradients()

        factor = 1.0 if shards is None or not self.group.is_joining else shards.factor()
        note = (self.step.count, cloudpickle.dumps(options), skips, factor)
        return self.group.operation("step", run, note=note)


def updater_of(optimizer: object) -> Updater | None:
    """None unless this is a `gw.DistributedOptimizer`."""
    return getattr(optimizer, "_gradwire", None)


def _set_options(optimizer: Optimizer, options: Sequence[Mapping[str, Any]]) -> None:
    for group, theirs in zip(optimizer.param_groups, options, strict=True):
        for key, value in theirs.items():
            if isinstance(value, Tensor) and isinstance(group.get(key), Tensor):
                group[key].copy_(value)
            else:
                group[key] = value
