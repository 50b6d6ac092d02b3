"""What happens between the gradients and the new weights: clipping, the step, and standing in for both."""

import pickle
import weakref
from collections.abc import Callable, Mapping, Sequence, Set
from functools import partial
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwire.collectives import Match, Operation, Transport, api, world
from gradwire.errors import UsageError
from gradwire.optim import edits
from gradwire.optim.agreement import Scrutiny, checksum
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
        self.agreement, self.tables = reducer.agreement, reducer.tables
        self.model, self.group, self.step, self.reducer = model, group, step, reducer
        self.slices, self.is_whole_job = reducer.slices, group.is_whole_job
        self.consolidated: dict[int, dict[str, Any]] | None = None  # all ranks' state, until it changes
        self._takes_loss_scale = torch_compat.takes_loss_scale(optimizer)
        self.has_torchs_zero_grad = self._plain.zero_grad is Optimizer.zero_grad
        self._gathers: list[Operation] = []
        self.scaler: Callable[[], Any] = lambda: None  # the last GradScaler that was used, held weakly
        self.unscalings = 0

    @property
    def optimizer(self) -> Any:
        return self.reducer.optimizer()

    def hand_to(self, wrapper: Optimizer) -> None:
        """For a wrapper that has copied the optimizer's attributes, and may outlive it."""
        original, newer = self._optimizer, weakref.ref(wrapper)
        self.reducer.optimizer = lambda: newer() or original()
        world.current().follow(wrapper)

    def parameters(self) -> list[Tensor]:
        """The model's own, even where the optimizer holds their slices."""
        if self.slices is not None:
            return [slice_.parameter for slice_ in self.slices.all]
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def take_step(
        self,
        plain_step: Callable[..., Any],
        closure: Callable[[], Any] | None,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        self.consolidated = None
        if closure is not None and self.slices is None:
            evaluate = partial(self._evaluate, closure)
            return self._apply(partial(plain_step, evaluate, *args, **kwargs), has_gradients=False)
        loss = None
        if closure is None:
            self._finish_gradients()
        else:
            loss = self._evaluate(closure)
        result = self._apply(partial(plain_step, *((None, *args) if args else ()), **kwargs))
        return result if closure is None else loss

    def unscale(self, scaler: Any, inverse_scale: Tensor, found_inf: Tensor, dense: Callable[[], Any]) -> Any:
        """GradScaler's look at the gradients. It must see the means, so that all ranks decide alike."""
        self.scaler, self.unscalings = weakref.ref(scaler), self.unscalings + 1
        if not world.is_initialized():
            return dense()
        if inverse_scale.is_cpu:  # a GPU would have to be waited for
            self.agreement.loss_scale = scaler.get_scale()
        self._finish_gradients(scaler)
        if self.tables.existing():
            self.tables.scale(float(inverse_scale))
            if self.reducer.tables_overflow:
                found_inf.fill_(1.0)
        by_device = dense()
        self.reducer.edits.mark(self.reducer.hooks)
        # Other ranks may have had gradients, or the tables alone.
        by_device = by_device or {found_inf.device: found_inf}
        # For such an optimizer GradScaler itself waits for the device, to decide whether to call it.
        if not torch_compat.takes_loss_scale(self.optimizer) and any(by_device.values()):
            self.step.note_skip()
        return by_device

    def check_torch_clipping(self, clipped: Set[int]) -> None:
        """Takes the ids of the tensors that the script gave to torch's `clip_grad_norm_`."""
        remedy = "Call optimizer.clip_grad_norm_(max_norm) instead, on every rank"
        for slice_ in () if self.slices is None else self.slices.all:
            if slice_.is_pending and (id(slice_.parameter) in clipped or id(slice_.tensor) in clipped):
                raise UsageError(
                    f"{self.group}: with shard=True each rank holds a slice of the gradient, so torch's "
                    f"clip_grad_norm_ cannot find its norm. {remedy}"
                )
        if self.tables.existing() and all(
            id(each) in clipped for each in self.parameters() if each.requires_grad
        ):
            self.tables.warn_once(f"is left out of torch's clip_grad_norm_, and of its norm. {remedy}")

    def clip(self, max_norm: float, norm_type: float) -> Tensor:
        self._finish_gradients()
        if self.slices is None:
            total = nn.utils.get_total_norm(self._gradient_values(), norm_type)
        else:
            total = self.group.communicator.run(self.slices.norm_operation(norm_type))
        if existing := self.tables.existing():
            rows = self.group.communicator.run(self.tables.norm_operation(norm_type, existing))
            total = torch.linalg.vector_norm(torch.stack([total, rows.to(total)]), norm_type)
        factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
        if self.slices is not None:
            self.slices.scale(factor)
        else:
            for gradient in self._gradient_values():
                gradient.mul_(factor.to(gradient.device))
            self.reducer.edits.mark(self.reducer.hooks)
        if existing:
            self.tables.scale(float(factor))
        return total

    def stand_in(self, signature: Mapping[str, Any]) -> Operation:
        """A joined rank's part in one of the others' operations. It still updates the slices that it owns."""
        kind, slices = signature["kind"], self.slices
        if kind == "gradients":
            return self.reducer.stand_in(signature["bucket"])
        if kind == "step":
            return self._step_operation(skips=False, stands_in=True)
        if kind == "edits":
            return self._edits_operation(None)
        if "tables" in signature:
            return self.tables.stand_in(signature)
        if kind == "weights":
            return self._gathers[signature["part"]]
        assert slices is not None
        return slices.overflow_operation() if kind == "overflow" else slices.norm_operation(signature["type"])

    def load_slices(self, state_dict: dict[str, Any]) -> None:
        """Loads a state that is cut as this rank's slices are. The groups keep their dicts."""
        assert self.slices is not None
        optimizer, groups = self.optimizer, self.optimizer.param_groups
        with self.slices.showing(groups, "tensor"):
            self._plain.load_state_dict(optimizer, state_dict)
            for held, loaded in zip(groups, optimizer.param_groups, strict=True):
                held.update(loaded)
            optimizer.param_groups = groups
        self.consolidated = None

    def leave_generation(self) -> None:
        self.reducer.forget_launched()
        self.step.reset()
        self.agreement.reset()
        self.tables.drop(set_to_none=True)

    def enter_generation(self) -> None:
        """The slices depend on the rank and size. Their state comes back with the rollback that follows."""
        if self.slices is not None:
            self.optimizer.state.clear()
            self.slices.deal_again(self.optimizer.param_groups)

    def _finish_gradients(self, scaler: Any = None) -> None:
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
            self.reducer.edits.mark(self.reducer.hooks)
        if self.slices is not None or self.tables.all or self.group.size > 1:
            self._settle_edits(scaler)

    def _settle_edits(self, scaler: Any) -> None:
        """Averages again if the script has made the ranks' gradients differ since they were averaged.

        New tensors in `.grad` always lead to a round. An edit in place does only under scrutiny, since it may
        be one rank's alone and harmless; one of a new kind has the next step compare the weights.
        """
        reducer, agreement = self.reducer, self.agreement
        edit = reducer.edits.since_mark(reducer.hooks)
        if edit and self.tables.existing():
            self.tables.warn_once(
                "has no .grad, so what the script does to .grad after backward misses it. To scale all "
                "gradients, scale the loss, or use optimizer.weighted(count)"
            )
        is_new = edit == edits.REPLACED or (edit and self.slices is not None)
        if not (is_new or agreement.scrutiny):
            if edit == edits.NOVEL:
                agreement.suspect()
            return
        compares = agreement.scrutiny >= Scrutiny.GRADIENTS and self.slices is None
        digest = checksum(parameter.grad for parameter in reducer.hooks) if compares else None
        note = (edit, digest, None if scaler is None else scaler.get_scale())
        agreement.failure = None
        notes = self.group.communicator.run(self._edits_operation(note))
        agreement.raise_failure()
        is_edited = any(theirs[0] for theirs in notes)
        if any(theirs[1] != digest for theirs in notes) if compares else is_edited:
            agreement.floor = max(agreement.floor, Scrutiny.EDITS if is_edited else Scrutiny.GRADIENTS)
            reducer.reduce_again()
        reducer.edits.mark(reducer.hooks)

    def _edits_operation(self, note: tuple[int, int | None, float | None] | None) -> Operation:
        def run(transport: Transport, match: Match) -> list[Any]:
            notes = {at: theirs for at, theirs in enumerate(match.notes) if theirs is not None}
            self.agreement.compare_loss_scales({at: theirs[2] for at, theirs in notes.items()})
            return list(notes.values())

        return self.group.operation("edits", run, note=note)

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
        step = self.step
        if self.slices is None and not step.may_be_uneven:
            self._meet(skips=False)
        if loss is None:
            return None
        own = loss.detach() if isinstance(loss, Tensor) else torch.tensor(loss, dtype=torch.float64)
        if step.counts is not None:
            weight = step.own_count / step.counts.unit if step.counts.unit else 0.0
        else:
            weight = step.sample_weight
        if weight != 1:
            own = own * weight if weight else torch.zeros_like(own)
        mean = api.allreduce(own, name=self.group.name, group=self.group.communicator)
        return mean if isinstance(loss, Tensor) else mean.item()

    def _apply(self, plain_step: Callable[[], Any], *, has_gradients: bool = True) -> Any:
        """Without `has_gradients`, they come from a closure within `plain_step`."""
        slices, tables = self.slices, self.tables
        pushes = bool(tables.all) and self._unscale_tables()
        skips = slices is not None and self._unscale()
        self._meet(skips=skips)
        self.step.count += 1
        try:
            if pushes and has_gradients:
                tables.push()  # first, so that their shards work meanwhile
            if slices is None:
                result = plain_step()
                if pushes and not has_gradients:
                    tables.push()
                return result
            if skips:
                return None
            slices.prepare_step()
            result = plain_step()
            for operation in slices.weights_operations():
                self.group.communicator.run(operation)
            return result
        finally:
            self.agreement.note_step(self.optimizer)
            self.step.spend_gradients()
            self.reducer.edits.forget()
            tables.spend()
            if slices is not None:
                slices.consume_gradients()

    def _meet(self, *, skips: bool) -> None:
        """The round before an update, in the steps that need one."""
        agreement = self.agreement
        if agreement.scrutiny is Scrutiny.WEIGHTS and not (agreement.is_on and self.group.size > 1):
            agreement.rest(self.parameters())
        if self.step.may_be_uneven or (agreement.compares_options and self.group.size > 1):
            agreement.failure = None
            self.group.communicator.run(self._step_operation(skips=skips, stands_in=False))
            agreement.raise_failure()
            agreement.compares_options = False

    def _replicated(self) -> list[Tensor]:
        """Also the model's other parameters, but for another distributed optimizer's, which sees to them."""
        return self.parameters() + [each for each in self.model.parameters() if Reducer.of(each) is None]

    def _unscale_tables(self) -> bool:
        """For an optimizer to which GradScaler leaves the unscaling. False means: skip this step."""
        if (scale := getattr(self.optimizer, "grad_scale", None)) is not None:
            self.tables.scale(1 / float(scale))
        return not getattr(self.optimizer, "found_inf", None)

    def _unscale(self) -> bool:
        """Does GradScaler's part where the wrapped optimizer cannot. True means: skip this step."""
        optimizer = self.optimizer
        found_inf = getattr(optimizer, "found_inf", None)
        if found_inf is None or (self._takes_loss_scale and not self.step.may_be_uneven):
            return False
        if optimizer.grad_scale is not None and self.slices is not None:
            self.slices.scale(optimizer.grad_scale.double().reciprocal().float())
        optimizer.found_inf = optimizer.grad_scale = None
        return bool(found_inf)

    def _step_operation(self, *, skips: bool, stands_in: bool) -> Operation:
        """Compares the ranks. After a join, all get the rates of the one that has taken the most steps."""
        optimizer, slices = self.optimizer, self.slices
        parameters = self._replicated() if self.agreement.scrutiny is Scrutiny.WEIGHTS or stands_in else []

        def run(transport: Transport, match: Match) -> None:
            notes = {at: note for at, note in enumerate(match.notes) if note is not None}
            leader = max(notes, key=lambda at: notes[at][0])
            _, pickled, skipped, sliced, _ = notes[leader]
            follows = self.step.has_been_uneven or len({note[0] for note in notes.values()}) > 1
            stated = {at: _weights_only(note[4]) if follows else note[4] for at, note in notes.items()}
            self.agreement.compare(stated, parameters)
            if self.agreement.failure is not None:
                return
            if pickled is not None and transport.index != leader and (follows or stands_in):
                set_options(optimizer, pickle.loads(pickled))
            if stands_in and slices is not None:
                if not skipped:
                    slices.follow_flags(sliced[1])
                    slices.follow_scaling(sliced[0])
                    slices.prepare_step()
                    self._plain.step(optimizer)
                    self._gathers = slices.weights_operations()
                slices.consume_gradients()

        sliced = (slices.factor(), slices.flags()) if slices is not None and self.group.is_joining else None
        options = options_of(optimizer)
        count, pickled = (
            (self.step.count, cloudpickle.dumps(options)) if self.step.may_be_uneven else (0, None)
        )
        note = (
            count,
            pickled,
            skips,
            sliced,
            {} if stands_in else self.agreement.statement(optimizer, parameters),
        )
        return self.group.operation("step", run, note=note)


def updater_of(optimizer: object) -> Updater | None:
    """None unless this is a `gw.DistributedOptimizer`."""
    return getattr(optimizer, "_gradwire", None)


def _weights_only(statement: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in statement.items() if key == "weights"}


def options_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [{key: group[key] for key in group if key != "params"} for group in optimizer.param_groups]


def set_options(optimizer: Optimizer, options: Sequence[Mapping[str, Any]]) -> None:
    for group, theirs in zip(optimizer.param_groups, options, strict=True):
        for key, value in theirs.items():
            if isinstance(value, Tensor) and isinstance(group.get(key), Tensor):
                group[key].copy_(value)
            else:
                group[key] = value
