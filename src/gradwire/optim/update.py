"""What happens between the gradients and the new weights: clipping, the step, and standing in for both."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cloudpickle
import torch
from torch import Tensor
from torch.optim import Optimizer

from gradwire.collectives import api
from gradwire.collectives.operation import Match, Operation
from gradwire.collectives.transports.base import Transport
from gradwire.errors import UsageError
from gradwire.optim.reducer import Reducer


class Update:
    """Methods take the optimizer and its unwrapped step, and keep neither, so that it is freed at once."""

    def __init__(self, reducer: Reducer, scales_in_step: bool) -> None:
        self._reducer, self._team, self._shards = reducer, reducer.team, reducer.shards
        self._scales_in_step = scales_in_step  # the wrapped optimizer takes GradScaler's values itself
        self.own_steps = 0
        # Once ranks may have taken different numbers of steps, their schedulers may differ too.
        self.may_be_uneven = False
        self._gathers: list[Operation] = []

    def gradients_ready(self, optimizer: Optimizer) -> None:
        reducer = self._reducer
        if reducer.is_superseded:
            raise UsageError(
                f"{self._team} shares parameters with a newer optimizer, and one of the two is sharded; "
                "use only the newer one, or shard neither"
            )
        reducer.ensure_reduced()
        if reducer.donor is not None:
            group = self._team.group
            for gradient in _values(optimizer):
                if group.position() != reducer.donor:
                    gradient.zero_()
                api.allreduce_(gradient, "sum", name=self._team.name, group=group)
            reducer.donor = None

    def mean_loss(self, loss: Any) -> Any:
        """A closure's loss, averaged, so that line searches decide alike on all ranks."""
        if loss is None:
            return None
        own = loss.detach() if isinstance(loss, Tensor) else torch.tensor(loss, dtype=torch.float64)
        if (weighting := self._reducer.weighting) is not None:
            weight = weighting.weight(self._team.size)
            own = own * weight if weight else torch.zeros_like(own)
        mean = api.allreduce(own, name=self._team.name, group=self._team.group)
        return mean if isinstance(loss, Tensor) else mean.item()

    def clip(self, optimizer: Optimizer, max_norm: float, norm_type: float) -> Tensor:
        self.gradients_ready(optimizer)
        if self._shards is None:
            total = torch.nn.utils.get_total_norm(_values(optimizer), norm_type)
        else:
            total = self._team.group.run(self._norm_operation(norm_type))
        factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
        if self._shards is not None:
            self._shards.scale(factor)
        else:
            for gradient in _values(optimizer):
                gradient.mul_(factor.to(gradient.device))
        return total

    def step(self, optimizer: Optimizer, plain_step: Callable[[], Any]) -> Any:
        shards = self._shards
        skips = shards is not None and self._unscale(optimizer)
        if self.may_be_uneven:
            self._team.group.run(self._step_operation(optimizer, skips, None))
        self.own_steps += 1
        try:
            if shards is None:
                return plain_step()
            if skips:
                return None
            shards.prepare_step()
            result = plain_step()
            for operation in shards.weights_operations():
                self._team.group.run(operation)
            return result
        finally:
            self._reducer.gradients_spent()
            if shards is not None:
                shards.consume_gradients()

    def stand_in(
        self, optimizer: Optimizer, plain_step: Callable[[], Any], signature: Mapping[str, Any]
    ) -> Operation:
        """A joined rank's part in one of the others' operations. It still updates the slices that it owns."""
        kind = signature["kind"]
        if kind == "gradients":
            return self._reducer.stand_in(signature["bucket"])
        if kind == "step":
            return self._step_operation(optimizer, False, plain_step)
        assert self._shards is not None
        if kind == "weights":
            return self._gathers[signature["part"]]
        return (
            self._shards.overflow_operation()
            if kind == "overflow"
            else self._norm_operation(signature["type"])
        )

    def _unscale(self, optimizer: Any) -> bool:
        """Does GradScaler's part where the wrapped optimizer cannot. True means: skip this step."""
        found_inf = getattr(optimizer, "found_inf", None)
        if found_inf is None or (self._scales_in_step and not self.may_be_uneven):
            return False
        if optimizer.grad_scale is not None and self._shards is not None:
            self._shards.scale(optimizer.grad_scale.double().reciprocal().float())
        optimizer.found_inf = optimizer.grad_scale = None
        return bool(found_inf)

    def _norm_operation(self, norm_type: float) -> Operation:
        shards = self._shards
        assert shards is not None
        dtype = (
            torch.float64
            if any(s.tensor.dtype.to_real() is torch.float64 for s in shards.all)
            else torch.float32
        )

        def run(transport: Transport, match: Match) -> Tensor:
            if transport.index in match.absent:
                self._follow_scaling(next(note for note in match.notes if note is not None))
            values = [g._values() if g.is_sparse else g for g in shards.gradients()]
            norms = torch.zeros(transport.size, dtype=dtype, device=shards.probe.device)
            norms[transport.index] = torch.nn.utils.get_total_norm(
                [v for v in values if v.numel()], norm_type
            )
            transport.allgather(norms, [1] * transport.size)
            return torch.linalg.vector_norm(norms, norm_type)

        note = shards.factor() if self._team.is_joining else None
        return self._team.operation("norm", run, {"type": norm_type}, note=note, device=shards.probe.device)

    def _step_operation(
        self, optimizer: Optimizer, skips: bool, stand_in_step: Callable[[], Any] | None
    ) -> Operation:
        """Gives all ranks the rates of the one that has taken the most steps, whose schedule is right."""
        shards = self._shards
        options = [
            {key: value for key, value in group.items() if key != "params"}
            for group in optimizer.param_groups
        ]

        def run(transport: Transport, match: Match) -> None:
            steps, pickled, skipped, factor = max(filter(None, match.notes), key=lambda note: note[0])
            if steps > self.own_steps or stand_in_step is not None:
                _set_options(optimizer, pickle.loads(pickled))
            if stand_in_step is not None and shards is not None:
                if not skipped:
                    self._follow_scaling(factor)
                    shards.prepare_step()
                    stand_in_step()
                    self._gathers = shards.weights_operations()
                shards.consume_gradients()

        factor = 1.0 if shards is None or not self._team.is_joining else shards.factor()
        return self._team.operation(
            "step", run, note=(self.own_steps, cloudpickle.dumps(options), skips, factor)
        )

    def _follow_scaling(self, factor: float) -> None:
        """Scales a joined rank's slices as the others' were, by GradScaler or by clipping."""
        assert self._shards is not None
        if (own := self._shards.factor()) not in (factor, 0):
            self._shards.scale(factor / own)


def _values(optimizer: Optimizer) -> list[Tensor]:
    values = []
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.coalesce()
                values.append(parameter.grad._values())
            elif parameter.grad is not None:
                values.append(parameter.grad)
    return values


def _set_options(optimizer: Optimizer, options: Sequence[Mapping[str, Any]]) -> None:
    for group, theirs in zip(optimizer.param_groups, options, strict=True):
        for key, value in theirs.items():
            if isinstance(value, Tensor) and isinstance(group.get(key), Tensor):
                group[key].copy_(value)
            else:
                group[key] = value
