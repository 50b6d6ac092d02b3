"""`hvd.DistributedOptimizer`."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradwire.collectives import Future, Reduction, eager, operations
from gradwire.errors import UsageError
from gradwire.optim.named_gradients import Groups, NamedChanges, NamedGradients, PassError, overlap_pays
from gradwire.optim.optimizer_state import load_in_place
from gradwire.runtime.torch_compat import skip_step_hooks
from gradwire.trace.meter import meter
from horovod.common import basics, session
from horovod.common.process_sets import ProcessSet, global_process_set, group_of
from horovod.torch import calls, mpi_ops
from horovod.torch.calls import Adasum, Average
from horovod.torch.compression import Compression


def DistributedOptimizer(
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Groups = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """A new optimizer that reduces gradients. It subclasses `optimizer`, and shares its groups and state.

    Reductions start during backward, and `step` or `synchronize` waits for them. With `op=Adasum`, each rank
    takes its own step, and the changes to the parameters are combined instead.
    """
    if not isinstance(optimizer, Optimizer) or isinstance(optimizer, _DistributedOptimizer):
        raise UsageError(f"DistributedOptimizer wraps a torch optimizer, once; got {optimizer!r:.80}")
    if gradient_predivide_factor != 1 and (op != Average or not gradient_predivide_factor):
        raise UsageError("gradient_predivide_factor needs op=hvd.Average, and cannot be zero")
    if num_groups:
        warnings.warn("`num_groups` is deprecated: use `groups`", DeprecationWarning, stacklevel=2)
        groups = num_groups if groups is None else groups
    _check_groups(groups)
    _check_passes(backward_passes_per_step)
    if process_set.process_set_id is None:
        group_of(process_set)
    names = _names(optimizer, named_parameters)
    launch = _Launch(op, gradient_predivide_factor, process_set)
    launch.reduction(optimizer.param_groups[0]["params"] or [torch.empty(0)])
    options = session.current().options
    takes_part = (basics.size() > 1 or options.settings.elastic) and bool(process_set.included())
    combines_changes = op == Adasum and takes_part
    gradients = (NamedChanges if combines_changes else NamedGradients)(
        launch,
        compression,
        passes=backward_passes_per_step,
        bucket_bytes=options.fusion_threshold_bytes,
        is_sparse=isinstance(optimizer, torch.optim.SparseAdam),
        sparse_as_dense=sparse_as_dense,
    )
    if takes_part:
        gradients.watch({each: names[each] for each in _positional_names(optimizer)}, groups)
    wrapping = _Wrapping(gradients, launch, takes_part)

    bases = (_AdasumOptimizer if combines_changes else _DistributedOptimizer, type(optimizer))
    wrapper: Any = object.__new__(type(type(optimizer).__name__, bases, {}))
    # A scheduler puts a `step` on the instance, which is bound to the original.
    vars(wrapper).update((key, value) for key, value in vars(optimizer).items() if key != "step")
    vars(wrapper).update(param_groups=list(optimizer.param_groups), _parameter_names=names, _horovod=wrapping)
    if hasattr(wrapper, "__take_over__"):  # `optimizer` is a gw.DistributedOptimizer
        wrapper.__take_over__()
    session.process.reducers.add(wrapping)
    meter.facts.update(api="horovod", compression=compression is not Compression.none)
    return wrapper


@dataclass(frozen=True)
class _Launch:
    op: int
    predivide: float
    process_set: ProcessSet

    def reduction(self, tensors: Sequence[Tensor]) -> Reduction:
        return calls.reduction(self.op, 1 / self.predivide, self.predivide, self.process_set, tensors[0])

    def __call__(
        self, name: str, names: Sequence[str], tensors: Sequence[Tensor], *, early: bool
    ) -> Future[Any]:
        current, group = session.for_collective(), group_of(self.process_set)
        how = self.reduction(tensors)
        operation = operations.grouped_allreduce(tensors, how, f"gradient.{name}", in_place=True)
        operation.overlaps = True
        # Any wait on a group runs what is queued there, but a script may first wait on another process set.
        in_background = len(current.process_sets) > 1 or (early and overlap_pays(group, tensors[0]))
        return group.submit(operation, rows=names, in_background=in_background)


@dataclass(eq=False)
class _Wrapping:
    """What the wrapper adds, in one attribute, since it shares a namespace with the wrapped class."""

    gradients: NamedGradients
    launch: _Launch
    takes_part: bool
    is_synchronized: bool = False
    skips_synchronize: bool = False

    def forget(self) -> None:
        self.gradients.forget()
        self.is_synchronized = self.skips_synchronize = False


class _DistributedOptimizer(Optimizer):
    _horovod: _Wrapping
    _parameter_names: dict[Tensor, str]

    @property
    def backward_passes_per_step(self) -> int:
        return self._horovod.gradients.passes

    @property
    def process_set(self) -> ProcessSet:
        return self._horovod.launch.process_set

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Counts from now on; gradients that have accumulated stay."""
        _check_passes(passes)
        self._horovod.gradients.passes = passes

    @eager
    def synchronize(self) -> None:
        """Leaves the reduced gradients in `.grad`. Follow it with a `step` inside `skip_synchronize`."""
        self._horovod.gradients.synchronize()
        self._horovod.is_synchronized = True

    @contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        previous, self._horovod.skips_synchronize = self._horovod.skips_synchronize, True
        try:
            yield
        finally:
            self._horovod.skips_synchronize = previous

    @skip_step_hooks
    def step(self, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        """A closure's gradients are reduced each time that it has run."""
        wrapping = self._horovod
        if not wrapping.skips_synchronize:
            if closure is not None:
                closure = partial(self._run_closure, closure)
            elif wrapping.is_synchronized and not wrapping.gradients.is_pending:
                warnings.warn(
                    "optimizer.step() called without optimizer.skip_synchronize() context after "
                    "optimizer.synchronize(), so the gradients are reduced again. Put the step inside "
                    "`with optimizer.skip_synchronize():`.",
                    stacklevel=2,
                )
            if closure is None or wrapping.gradients.is_pending:
                self.synchronize()
        try:
            return self._local_step(closure, args, kwargs)
        finally:
            wrapping.is_synchronized = False

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        if self._horovod.gradients.is_pending:
            raise PassError(
                "optimizer.zero_grad() was called after loss.backward() but before optimizer.step() or "
                "optimizer.synchronize(), while gradients may be in flight. Call one of those first."
            )
        super().zero_grad(*args, **kwargs)

    def load_state_dict(self, state_dict: Any) -> None:
        """Also forgets the reductions that are pending, and the passes so far."""
        self._horovod.forget()
        load_in_place(self, partial(super().load_state_dict, state_dict))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Every rank adds the same group, whose gradients are then reduced too."""
        super().add_param_group(param_group)
        names = self._parameter_names
        for parameter, name in _positional_names(self).items():
            names.setdefault(parameter, name)
        if self._horovod.takes_part:
            self._horovod.gradients.watch({each: names[each] for each in self.param_groups[-1]["params"]})

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy, or a pickle, is an optimizer of the wrapped class."""
        state = {key: value for key, value in self.__getstate__().items() if key != "_horovod"}
        return object.__new__, (type(self).__bases__[1],), state

    def _local_step(
        self, closure: Callable[[], Any] | None, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        # An optimizer of the user's own may take no closure.
        positional: Sequence[Any] = (closure, *args) if closure is not None or args else ()
        return super().step(*positional, **kwargs)

    def _run_closure(self, closure: Callable[[], Any]) -> Any:
        wrapping, loss = self._horovod, closure()
        if wrapping.gradients.is_pending or not wrapping.is_synchronized:
            self.synchronize()
        if isinstance(self, torch.optim.LBFGS) and wrapping.takes_part:
            # Its line search branches on the loss, so every rank must see the same one.
            own, launch = torch.as_tensor(loss).detach(), wrapping.launch
            loss = mpi_ops.allreduce(own, name="closure.loss", op=launch.op, process_set=launch.process_set)
        return loss


class _AdasumOptimizer(_DistributedOptimizer):
    def synchronize(self) -> None:
        """Gradients stay local."""

    def skip_synchronize(self) -> Any:
        raise PassError("skip_synchronize() does not apply to op=hvd.Adasum, which combines in step()")

    @skip_step_hooks
    def step(self, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        changes = cast(NamedChanges, self._horovod.gradients)
        return changes.step(partial(self._local_step, closure, args, kwargs))


def _positional_names(optimizer: Optimizer) -> dict[Tensor, str]:
    return {
        parameter: f"noname.{index}.{position}"
        for index, group in enumerate(optimizer.param_groups)
        for position, parameter in enumerate(group["params"])
    }


def _names(optimizer: Optimizer, named_parameters: Iterable[tuple[str, Tensor]] | None) -> dict[Tensor, str]:
    positional = _positional_names(optimizer)
    if named_parameters is None:
        return positional
    pairs = list(named_parameters)
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise UsageError("named_parameters takes (name, parameter) tuples, as from model.named_parameters()")
    if repeated := [name for name, times in Counter(name for name, _ in pairs).items() if times > 1]:
        raise UsageError(f"the names in named_parameters must be unique, but these repeat: {repeated[:10]}")
    names = {parameter: str(name) for name, parameter in pairs}
    if unnamed := [place for parameter, place in positional.items() if parameter not in names]:
        raise UsageError(
            f"named_parameters leaves {len(unnamed)} of the optimizer's parameters without a name, such as "
            f"{unnamed[0]} (group and position): pass all of them, or none"
        )
    return names


def _check_passes(passes: int) -> None:
    if passes < 1:
        raise UsageError(f"backward_passes_per_step must be 1 or more, not {passes!r}")


def _check_groups(groups: Groups) -> None:
    if isinstance(groups, list | tuple):
        valid = all(isinstance(group, list | tuple) and all(map(torch.is_tensor, group)) for group in groups)
    else:
        valid = groups is None or (isinstance(groups, int) and groups > 0)
    if not valid:
        raise UsageError(
            f"groups takes a positive number, or a list of lists of parameters, not {groups!r:.100}"
        )
