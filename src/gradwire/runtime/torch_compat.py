"""The only module that uses torch's private names. `tests/runtime/test_torch_compat.py` tries each.

Functions on the path of every step are plain aliases, so that they cost no further call.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from functools import partial, wraps
from operator import attrgetter
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors
from torch.autograd import Variable
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import clip_grad
from torch.utils import _pytree
from torch.utils.data.dataloader import _BaseDataLoaderIter

_Step = TypeVar("_Step", bound=Callable[..., Any])

# Tensors

version: Callable[[Tensor], int] = attrgetter("_version")  # grows with every edit in place
# Unlike `indices()` and `values()`, these take an uncoalesced tensor.
sparse_indices: Callable[[Tensor], Tensor] = Tensor._indices
sparse_values: Callable[[Tensor], Tensor] = Tensor._values
sparse_count: Callable[[Tensor], int] = Tensor._nnz
copy_each = torch._foreach_copy_
flatten = _flatten_dense_tensors
unflatten = _unflatten_dense_tensors
tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only


def dense_parts(tensor: Tensor) -> tuple[Tensor, ...]:
    """The strided tensors in which a tensor of any layout is stored."""
    if tensor.is_sparse:
        return sparse_indices(tensor), sparse_values(tensor)
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return tensor.ccol_indices(), tensor.row_indices(), tensor.values()
    return (tensor,)


def shares_storage(tensor: Tensor) -> bool:
    """Whether any other tensor uses this one's memory."""
    storage = tensor.untyped_storage()  # in older releases, it counts as a user only while we hold it
    return bool(torch._C._storage_Use_Count(storage._cdata) > 2)


# Autograd

after_backward = Variable._execution_engine.queue_callback
current_autograd_node = torch._C._current_autograd_node


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def fills_all_gradients() -> bool:
    """Whether the running pass is a plain `backward()`, and not one toward chosen inputs, as `grad` is."""
    return bool(Variable._execution_engine.is_checkpoint_valid())


def gradient_hooks(parameter: Tensor) -> Iterable[Callable[..., Any]]:
    """Those given to `register_post_accumulate_grad_hook`."""
    return (parameter._post_accumulate_grad_hooks or {}).values()


# Modules

BatchNorm = _BatchNorm  # the base of every batch norm layer


def uncompiled(module: nn.Module) -> nn.Module | None:
    """What `torch.compile` wrapped, if the module is such a wrapper."""
    children = module._modules  # not a dict in a scripted module
    return children["_orig_mod"] if "_orig_mod" in children else None  # noqa: SIM401


def layer_versions(state_dict: Any) -> Any:
    """What tells `load_state_dict` which release of each layer wrote a state."""
    return getattr(state_dict, "_metadata", None)


def set_layer_versions(state_dict: Any, versions: Any) -> None:
    state_dict._metadata = versions


def has_hooks(module: nn.Module) -> bool:
    """Whether calling it runs any of its own, besides `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


# Data

LoaderIterator = _BaseDataLoaderIter  # has the `__next__` of every DataLoader


# Optimizers


def skip_step_hooks(step: _Step) -> _Step:
    """Decorates a `step` that calls another, which already runs torch's step hooks."""
    vars(step)["hooked"] = True
    return step


def skip_schedulers_wrapper(step: _Step) -> _Step:
    """Decorates a `step` that calls `note_step` itself, so that a scheduler need not wrap it."""
    vars(step)["_wrapped_by_lr_sched"] = True
    return step


def note_step(optimizer: Any) -> None:
    """Schedulers warn if no step came before theirs."""
    optimizer._opt_called = True


def drop_schedulers_wrapper(optimizer: Any) -> None:
    """A scheduler puts a `step` on the instance, which calls that of the class it had then."""
    if hasattr(vars(optimizer).get("step"), "_wrapped_by_lr_sched"):
        del optimizer.step


# Mixed precision


def takes_loss_scale(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a GradScaler lends the optimizer `grad_scale` and `found_inf`, and always calls `step`."""
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))


def take_loss_scale(optimizer: Any) -> None:
    optimizer._step_supports_amp_scaling = True


def around_unscaling(hook: Callable[..., Any]) -> None:
    """From now on, a GradScaler that is about to unscale an optimizer's gradients, or only to look for an
    overflow, calls `hook(scaler, optimizer, inverse_scale, found_inf, proceed)` instead.

    `proceed()` does the work, starting from `found_inf`, and gives its findings by device. So must the hook.
    """
    plain = torch.amp.GradScaler._unscale_grads_

    @wraps(plain)
    def unscale(
        self: Any, optimizer: Any, inv_scale: Tensor, found_inf: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        proceed = partial(plain, self, optimizer, inv_scale, found_inf, *args, **kwargs)
        return hook(self, optimizer, inv_scale, found_inf, proceed)

    torch.amp.GradScaler._unscale_grads_ = unscale  # type: ignore[method-assign]


def before_clipping(hook: Callable[[list[Tensor]], None]) -> None:
    """From now on, `clip_grad_norm_` calls `hook(parameters)`, however the script has imported it."""
    plain = clip_grad._clip_grads_with_norm_

    @wraps(plain)
    def clip(parameters: Any, *args: Any, **kwargs: Any) -> None:
        hook(parameters := [parameters] if isinstance(parameters, Tensor) else list(parameters))
        plain(parameters, *args, **kwargs)

    clip_grad._clip_grads_with_norm_ = clip


def forget_scaled_step(scaler: torch.amp.GradScaler) -> None:
    """Makes an enabled scaler forget `unscale_` and `step`, without the `update` that would follow."""
    scaler._per_optimizer_states.clear()


# Process groups


def gloo_options(address: str, timeout: timedelta, *, is_lazy: bool) -> Any:
    """A lazy backend connects to each peer at the first call that needs it."""
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices = [dist.ProcessGroupGloo.create_device(hostname=address, lazy_init=is_lazy)]
    options._timeout, options._threads = timeout, 2
    return options


def set_timeout(options: Any, timeout: timedelta) -> None:
    options._timeout = timeout


def reduce_scatter_single(backend: Any, output: Tensor, source: Tensor, options: Any) -> dist.Work:
    return backend._reduce_scatter_base(output, source, options)


def allgather_single(backend: Any, output: Tensor, source: Tensor) -> dist.Work:
    return backend._allgather_base(output, source)


coalescing = dist.distributed_c10d._coalescing_manager
# A process group's methods by their newest names, each with the name that it had in torch 2.9.
_FORMER_NAMES = {
    "all_gather_single": "_allgather_base",
    "all_gather_single_coalesced": "allgather_into_tensor_coalesced",
    "all_to_all_single": "alltoall_base",
    "reduce_scatter_single": "_reduce_scatter_base",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced",
}


def group_method_name(newest: str) -> str:
    """What the installed torch calls a process group's method."""
    return newest if hasattr(dist.ProcessGroup, newest) else _FORMER_NAMES.get(newest, newest)


def reduce_op_parts(op: Any) -> tuple[Any, float | Tensor | None]:
    """A `ReduceOp`'s kind, and the factor of a PREMUL_SUM."""
    if not hasattr(op, "op"):  # a bare kind
        return op, None
    kind = op.op
    return kind, op.__getstate__()[1] if kind == dist.ReduceOp.PREMUL_SUM else None


def awaited(tensor: Tensor) -> Tensor:
    """The plain tensor inside the result of a functional collective. Any other tensor stays as it is."""
    return tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor


class ProcessGroup(dist.ProcessGroup):
    """The base of a group that is written in Python. A subclass uses the newest names for its methods.

    torch keeps a group's name in its C++ backends, and such a group has none. The methods in camel case are
    those that torch's C++ calls. It cannot replace a backend, so CUDA's is looked up in `nccl`.
    """

    nccl: dist.ProcessGroup | None = None

    def __init_subclass__(cls) -> None:
        for newest, former in _FORMER_NAMES.items():
            if newest in vars(cls):
                setattr(cls, former, vars(cls)[newest])

    def __init__(self, backend_name: str, store: dist.Store, rank: int, size: int) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._backend_name, self._store, self._place = backend_name, store, (rank, size)
        self._name = self._description = ""
        self._register_backend(torch.device("cpu"), self.BackendType.CUSTOM, None)

    def get_group_store(self) -> dist.Store:
        return self._store

    def move(self, rank: int, size: int) -> bool:
        """Gives the default group another rank and size. False if this release of torch does not notice."""
        self._place = rank, size
        if self in (ranks := dist.distributed_c10d._world.pg_group_ranks):
            ranks[self] = {each: each for each in range(size)}
        return (self.rank(), self.size()) == self._place

    def getRank(self) -> int:
        return self._place[0]

    def getSize(self) -> int:
        return self._place[1]

    def getBackendName(self) -> str:
        return self._backend_name

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _get_backend_name(self) -> str:
        return self._backend_name

    def _get_backend(self, device: torch.device) -> Any:
        return dist.ProcessGroup._get_backend(self._holder(device), device)

    def _start_coalescing(self, device: torch.device) -> None:
        dist.ProcessGroup._start_coalescing(self._holder(device), device)

    def _end_coalescing(self, device: torch.device) -> Any:
        return dist.ProcessGroup._end_coalescing(self._holder(device), device)

    def _holder(self, device: torch.device) -> dist.ProcessGroup:
        return self.nccl if self.nccl is not None and device.type == "cuda" else self


class Work(dist.Work):
    """The base of a work that is written in Python. A subclass defines `source_rank`."""

    def _source_rank(self) -> int:
        return self.source_rank()


def add_nccl(group: dist.ProcessGroup, creation: Any, options: Any, prefix: str) -> dist.ProcessGroup:
    """Makes NCCL the group's backend for CUDA. Gives a plain group around it, as the name "nccl" would.

    `creation` is what torch hands to the maker of a backend, and `options` the script's own, or None.
    """
    store, rank, size = dist.PrefixStore(prefix, creation.store), group.rank(), group.size()
    options = options or dist.ProcessGroupNCCL.Options()
    options._timeout, options.group_name = creation.timeout, creation.group_id
    options.global_ranks_in_group = creation.global_ranks_in_group
    backend, plain = dist.ProcessGroupNCCL(store, rank, size, options), dist.ProcessGroup(store, rank, size)
    for each in (group, plain):
        each._register_backend(torch.device("cuda"), each.BackendType.NCCL, backend)
        each._set_default_backend(each.BackendType.NCCL)
    plain._set_group_name(creation.group_id)
    return plain


def has_nccl_failed(group: dist.ProcessGroup) -> bool:
    """Whether its watchdog has seen an error or a timeout."""
    return bool(group._get_backend(torch.device("cuda")).get_error().name != "SUCCESS")


class KnownGroups:
    """torch's process groups as they are now, and the count from which it names the next."""

    def __init__(self) -> None:
        self._world = dist.distributed_c10d._world
        self._groups, self._count = set(self._world.pg_map), self._world.group_count

    def destroy_newer(self) -> None:
        if dist.group.WORLD not in self._groups:
            dist.destroy_process_group()
            return
        for group in self._world.pg_map.keys() - self._groups:
            dist.destroy_process_group(group)
        self._world.group_count = self._count


# DDP


class ReducerMaker:
    """Gives a DDP a new reducer. Make it straight after the DDP, before any parameter is frozen or thawed."""

    def __init__(self, ddp: Any) -> None:
        self.parameters, self._sparse = ddp._build_params_for_reducer()
        self._names = ddp._build_debug_param_to_name_mapping(self.parameters)

    def renew(self, ddp: Any, buckets: list[list[int]] | None) -> None:
        """As if it had made no pass, but with these buckets until it rebuilds them. None means its first."""
        ddp.reducer._remove_autograd_hooks()
        ddp.reducer = ddp.logger = None
        frozen = [each.requires_grad_() for each in self.parameters if not each.requires_grad]
        plan = dist._compute_bucket_assignment_by_size
        if buckets is not None:  # DDP reverses what this gives
            dist._compute_bucket_assignment_by_size = lambda *_: (
                buckets[::-1],
                [ddp.bucket_bytes_cap] * len(buckets),
            )
        try:
            ddp._ddp_init_helper(self.parameters, self._sparse, self._names, ddp.static_graph)
        finally:
            dist._compute_bucket_assignment_by_size = plan
            for parameter in frozen:
                parameter.requires_grad_(False)
        ddp._has_rebuilt_buckets = ddp._static_graph_delay_allreduce_enqueued = False
        if ddp.static_graph:
            ddp.reducer._set_static_graph()
            ddp.logger._set_static_graph()
        for hook, state in ddp._comm_hooks:
            dist._register_comm_hook(ddp.reducer, state, hook)


def rebuild_buckets(ddp: Any) -> list[list[int]] | None:
    """The numbers of the parameters in each bucket, or None while a DDP has its first buckets.

    Every rank calls this. It does at once what the forward pass after the first backward would.
    """
    ddp._has_rebuilt_buckets = ddp._has_rebuilt_buckets or ddp.reducer._rebuild_buckets()
    if not ddp._has_rebuilt_buckets:
        return None
    ddp.logger.set_runtime_stats_and_log()  # the one listing that also works with sparse gradients
    listed = ddp._get_ddp_logging_data()["rebuilt_per_bucket_param_indices"]
    return [list(map(int, bucket.split())) for bucket in listed.split(",")]


def comm_hook_states(ddp: Any) -> list[Any]:
    return [state for _, state in ddp._comm_hooks]


# FSDP2


class FullySharded:
    """What FSDP2 keeps about a model between the calls of one step."""

    def __init__(self, model: nn.Module) -> None:
        layers: list[Any] = [layer for layer in model.modules() if hasattr(type(layer), "_get_fsdp_state")]
        self.states = list(dict.fromkeys(layer._get_fsdp_state() for layer in layers))
        self._groups = [group for state in self.states for group in _parameter_groups(state)]

    def unreduced_gradients(self) -> list[Tensor | None]:
        """Those that `set_requires_gradient_sync` and `set_requires_all_reduce` have held back."""
        gradients = [group._partial_reduce_output for group in self._groups]
        for each in self._parameters():
            own = each._unsharded_param.grad if hasattr(each, "_unsharded_param") else None
            gradients.append(
                own if each.unsharded_accumulated_grad is None else each.unsharded_accumulated_grad
            )
        return gradients

    def set_unreduced_gradients(self, gradients: Sequence[Tensor | None]) -> None:
        for group, gradient in zip(self._groups, gradients, strict=False):
            group._partial_reduce_output = gradient
        for each, gradient in zip(self._parameters(), gradients[len(self._groups) :], strict=True):
            each.unsharded_accumulated_grad = gradient
            if hasattr(each, "_unsharded_param"):
                each._unsharded_param.grad = None

    def forget_step(self) -> None:
        """torch's own `reset_iter_state` is recent, waits for the calls that failed, and keeps gradients."""
        for state in self.states:
            state._training_state = type(state._training_state).IDLE
            state._modules_to_run_forward.clear()
            state._state_ctx.iter_forward_root = None
            state._state_ctx.post_backward_final_callback_queued = False
            if state._is_root:
                state._init_shared_state()
        for group in self._groups:
            group._training_state = type(group._training_state).IDLE
            group._all_gather_result = group._all_reduce_state = None
            group._post_reduce_event = group._reshard_after_forward_event = None
            group._post_forward_indices.clear()
            group._to_sharded()
        self.set_unreduced_gradients([None] * len(self.unreduced_gradients()))

    def _parameters(self) -> Iterator[Any]:
        return (each for group in self._groups for each in group.fsdp_params)


def _parameter_groups(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []
