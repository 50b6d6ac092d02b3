"""`gw.DistributedOptimizer`: any torch optimizer, on gradients that are averaged over the workers."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwire.collectives import Communicator, Operation, eager, operations, world
from gradwire.collectives.group import Group
from gradwire.collectives.objects import allgather_object
from gradwire.errors import MismatchError, UsageError
from gradwire.optim import optimizer_state, replication
from gradwire.optim.agreement import Agreement
from gradwire.optim.batch_norm import share_step
from gradwire.optim.group import OptimizerGroup
from gradwire.optim.participant import DistributedParticipant
from gradwire.optim.reducer import Reducer
from gradwire.optim.shares import HasShare, check_feed, weights_of
from gradwire.optim.slices import Slices
from gradwire.optim.slicing import choose_split, sparse_weights
from gradwire.optim.step import Step
from gradwire.optim.torch_hooks import watch_torch
from gradwire.optim.update import Updater, options_of, set_options
from gradwire.optim.zero_grad import ZeroGrad, extend_zero_grad
from gradwire.runtime import torch_compat
from gradwire.runtime.context import context
from gradwire.trace.meter import meter

_WIRE_DTYPES = {None: None, "fp16": torch.float16, "bf16": torch.bfloat16}


class _Joining(dict[tuple[Communicator, int], Updater]):
    """The optimizers that are inside `join`, by their group and number."""


class DistributedOptimizer(Optimizer):
    """Turns `optimizer` into a distributed one, and returns it. It stays an instance of its own class.

    Every rank calls this, and starts from the first rank's weights, buffers and optimizer state.
    `docs/training.md` describes the options.
    """

    _gradwire: Updater  # all that we add, under one name, since the namespace is the wrapped class's too

    def __new__(cls, optimizer: Optimizer, *args: Any, **kwargs: Any) -> "DistributedOptimizer":
        if not isinstance(optimizer, Optimizer) or isinstance(optimizer, DistributedOptimizer):
            raise UsageError(
                f"DistributedOptimizer wraps a plain torch optimizer, once; got {optimizer!r:.80}"
            )
        _wrap(optimizer, *args, **kwargs)
        assert isinstance(optimizer, DistributedOptimizer)
        return optimizer

    def __init__(
        self,
        optimizer: Optimizer,
        model: nn.Module,
        *,
        shard: bool | str = False,
        feed: HasShare | None = None,
        compression: str | None = None,
        bucket_bytes: int | None = None,
        overlap: bool | None = None,
        group: Group | Iterable[int] | None = None,
        check_agreement: bool = True,
    ) -> None:
        """All is done by now: the wrapped optimizer must not be initialised a second time."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy is an ordinary optimizer."""
        if self._gradwire.slices is not None:
            raise UsageError("a sharded optimizer cannot be copied: use consolidate() and state_dict()")
        state = {key: value for key, value in self.__getstate__().items() if key != "_gradwire"}
        return object.__new__, (type(self).__bases__[1],), state

    @torch_compat.skip_step_hooks
    @torch_compat.skip_schedulers_wrapper
    @eager
    def step(self, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        """Every rank calls this. A closure's loss is averaged over the ranks, like its gradients."""
        torch_compat.note_step(self)
        return self._gradwire.take_step(super().step, closure, args, kwargs)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        updater, set_to_none = self._gradwire, args[0] if args else kwargs.get("set_to_none", True)
        updater.reducer.abandon_failed_pass()
        updater.reducer.edits.forget()
        updater.step.spend_gradients()
        updater.tables.drop(set_to_none)
        if (slices := updater.slices) is None:
            if not (set_to_none and updater.has_torchs_zero_grad):
                super().zero_grad(*args, **kwargs)
                return
        else:
            slices.clear(updater.parameters(), set_to_none=set_to_none)
        for parameter in updater.parameters():  # torch's wrappers of this loop take ten times as long
            parameter.grad = None

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in this block only add up locally. The next one outside averages the total."""
        step = self._gradwire.step
        was_accumulating, step.is_accumulating = step.is_accumulating, True
        try:
            yield
        finally:
            step.is_accumulating = was_accumulating

    @contextmanager
    def weighted(self, count: float | Tensor) -> Iterator[None]:
        """The loss of the backward pass in this block is a mean over `count` things, such as tokens.

        The step uses the mean over all such things, on all ranks and in all its passes. It overrides `feed=`.
        """
        updater, step = self._gradwire, self._gradwire.step
        number = _checked_count(count)
        if step.block_count is not None:
            raise UsageError(f"{updater.group} is already inside weighted()")
        if not isinstance(vars(updater.model).get("zero_grad"), ZeroGrad):
            extend_zero_grad(updater.model)
        updater.reducer.open_block(number)
        try:
            yield
        finally:
            step.close_block()

    @contextmanager
    def join(self) -> Iterator[None]:
        """For ranks with unequal numbers of batches. All ranks enter, and all leave with the same weights.

        A rank that reaches the end of the block waits there, and means are over the ranks still training.
        """
        updater, joining = self._gradwire, context.part(_Joining)
        group, step = updater.group, updater.step
        peers, steps_before, unscalings_before = group.communicator, step.count, updater.unscalings
        if group.is_joining:
            raise UsageError(f"{group} is already inside join()")
        group.is_joining = step.may_be_uneven = True
        joining[peers, group.number] = updater
        updater.agreement.failure = None
        try:
            try:
                yield
            except MismatchError as error:
                if error is not updater.agreement.failure:  # which the ranks that have joined know of too
                    raise
            peers.join(partial(_stand_in, peers))
            updater.agreement.raise_failure()
        finally:
            group.is_joining = False
            del joining[peers, group.number]
        scaler = updater.scaler()
        scaling = (updater.unscalings - unscalings_before, None if scaler is None else scaler.state_dict())
        ends = allgather_object((step.count - steps_before, scaling), name=group.name, group=peers)
        steps, scalings = zip(*ends, strict=True)
        most, scaler_state = max(scalings, key=lambda theirs: theirs[0])
        if scaler is not None and most > scaling[0]:
            scaler.load_state_dict(scaler_state)
        if min(steps) < max(steps):
            step.has_been_uneven = True
            longest = peers.ranks[steps.index(max(steps))]
            tensors = replication.named_tensors(updater.model, updater.parameters())
            replication.copy_tensors(tensors.values(), longest, peers)
            if updater.slices is None:
                replication.copy_optimizer(self, longest, peers)
            else:
                set_options(self, replication.copy_nest(options_of(self), longest, peers))
        updater.consolidated = None

    @eager
    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clips the mean gradient by its global norm, and returns that norm. Every rank calls this."""
        if not float(norm_type) > 0:
            raise UsageError(f"norm_type={norm_type!r} must be positive, or inf")
        return self._gradwire.clip(float(max_norm), float(norm_type))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Every rank calls this. The new parameters take the first rank's values."""
        slices, group = self._gradwire.slices, self._gradwire.group.communicator
        groups = self.param_groups
        if slices is None:
            super().add_param_group(param_group)
        else:
            with slices.showing(list(groups), "parameter"):
                super().add_param_group(param_group)
        parameters = list(groups[-1]["params"])
        try:
            replication.check_alike({f"new parameter {n}": p for n, p in enumerate(parameters)}, (), group)
        except BaseException:
            groups.pop()
            raise
        replication.copy_tensors(parameters, group.ranks[0], group)
        if slices is not None:
            slices.add_group(groups[-1])
        self._gradwire.reducer.adopt(parameters)
        self._gradwire.consolidated = None

    def consolidate(self) -> None:
        """Gathers a sharded state in each rank's host memory, until the next step. Every rank calls this."""
        if (slices := self._gradwire.slices) is None:
            return
        group, state = self._gradwire.group, {}
        own = {piece.index: piece for piece in optimizer_state.state_pieces(self)}
        for index in range(len(slices.all)):
            if (piece := own.get(index)) is not None:
                on_host = {key: v.cpu() if isinstance(v, Tensor) else v for key, v in piece.state.items()}
                piece = piece._replace(state=on_host)
            pieces = allgather_object(piece, name=group.name, group=group.communicator)
            state.update(optimizer_state.assemble_state(filter(None, pieces)))
        self._gradwire.consolidated = state

    def state_dict(self) -> dict[str, Any]:
        """In torch's ordinary format. Never communicates, so one rank alone may call it."""
        if (slices := self._gradwire.slices) is None:
            return super().state_dict()
        if (whole := self._gradwire.consolidated) is None:
            raise UsageError(
                f"{self._gradwire.group} holds only a slice of the state: "
                "call optimizer.consolidate() on every rank, then state_dict()"
            )
        sliced = self.state
        self.state = defaultdict(dict, {slices.all[index].parameter: state for index, state in whole.items()})
        try:
            optimizer_state.match_layouts(self)
            with slices.showing(self.param_groups, "parameter"):
                return super().state_dict()
        finally:
            self.state = sliced

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes torch's ordinary format, and keeps this rank's slice. Local: every rank must load."""
        if self._gradwire.slices is None:
            super().load_state_dict(state_dict)
            return
        pieces = optimizer_state.pieces_of_whole(self, state_dict)
        first, groups = 0, []
        for group in state_dict["param_groups"]:
            groups.append({**group, "params": list(range(first, first := first + len(group["params"])))})
        optimizer_state.load_pieces(self, groups, pieces)

    def __take_over__(self) -> None:
        """For another wrapper to call on its copy of this optimizer."""
        self._gradwire.hand_to(self)

    def __participants__(self) -> list[DistributedParticipant]:
        return [DistributedParticipant(self._gradwire)]


def _stand_in(group: Communicator, name: str | None, signature: Mapping[str, Any]) -> Operation:
    if "optimizer" in signature:
        return context.part(_Joining)[group, signature["optimizer"]].stand_in(signature)
    return operations.stand_in_for_allreduce(name, signature, world.device())


def _checked_count(count: Any) -> float:
    try:
        number = (
            math.nan if isinstance(count, str) else float(count.item() if torch.is_tensor(count) else count)
        )
    except (TypeError, ValueError, RuntimeError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise UsageError(f"weighted() needs one number from 0 up, such as mask.sum(), not {count!r:.80}")
    return number


@cache
def _distributed_class(plain: type[Optimizer]) -> type[DistributedOptimizer]:
    return type(plain.__name__, (DistributedOptimizer, plain), {"__module__": plain.__module__})


def _wrap(
    optimizer: Any,
    model: nn.Module,
    *,
    shard: bool | str = False,
    feed: HasShare | None = None,
    compression: str | None = None,
    bucket_bytes: int | None = None,
    overlap: bool | None = None,
    group: Group | Iterable[int] | None = None,
    check_agreement: bool = True,
) -> None:
    """Changes the optimizer in place, so that schedulers and hooks which already refer to it keep working."""
    if not isinstance(model, nn.Module) or isinstance(model, nn.parallel.DistributedDataParallel):
        raise UsageError(f"DistributedOptimizer needs the plain nn.Module, not a {type(model).__name__}")
    if compression not in _WIRE_DTYPES:
        raise UsageError(f"compression={compression!r} is not one of None, 'fp16' and 'bf16'")
    if bucket_bytes is not None and not (isinstance(bucket_bytes, int) and bucket_bytes > 0):
        raise UsageError(f"bucket_bytes={bucket_bytes!r} must be a positive integer")
    if feed is not None:
        check_feed(feed, group)
    split = choose_split(optimizer, shard)
    parameters = [parameter for entry in optimizer.param_groups for parameter in entry["params"]]
    tensors = replication.named_tensors(model, parameters)

    meter.facts.update(api="gradwire", shard=split is not None, compression=compression)
    own_group = OptimizerGroup(group)
    peers = own_group.communicator
    sizes = tuple(tuple(each.numel() for each in entry["params"]) for entry in optimizer.param_groups)
    options = (
        type(optimizer).__name__,
        split,
        compression,
        bucket_bytes,
        feed is None,
        check_agreement,
        hash(sizes),
    )
    replication.check_alike(tensors, options, peers)
    replication.copy_tensors(tensors.values(), peers.ranks[0], peers)
    replication.copy_optimizer(optimizer, peers.ranks[0], peers)

    step = Step(None if feed is None else weights_of(feed, model))
    slices = None if split is None else Slices(own_group, split, sparse_weights(model))
    agreement, wire_dtype = Agreement(own_group, model, is_on=check_agreement), _WIRE_DTYPES[compression]
    reducer = Reducer(optimizer, model, own_group, step, agreement, slices, bucket_bytes, wire_dtype, overlap)
    reducer.adopt(parameters)
    share_step(model, step)
    groups, pieces = optimizer_state.packed_groups(optimizer), optimizer_state.state_pieces(optimizer)
    vars(optimizer)["_gradwire"] = updater = Updater(optimizer, model, own_group, step, reducer)
    watch_torch(updater)
    world.current().follow(optimizer)
    optimizer.__class__ = _distributed_class(optimizer.__class__)
    torch_compat.drop_schedulers_wrapper(optimizer)
    if slices is not None or updater.tables.all:
        extend_zero_grad(model)
    if slices is not None:
        for entry in optimizer.param_groups:
            slices.add_group(entry)
        optimizer_state.load_pieces(optimizer, groups, pieces)
        # GradScaler then calls `step` even after an overflow, and the slices' gradients are dropped there.
        torch_compat.take_loss_scale(optimizer)
