"""Reads the arguments of torch's process groups, which come as options objects or in short forms."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed import ReduceOp

from gradwire.collectives.tensors import check_tensor
from gradwire.errors import UsageError
from gradwire.runtime import torch_compat

_OPS = {
    ReduceOp.SUM: "sum",
    ReduceOp.PREMUL_SUM: "sum",
    ReduceOp.AVG: "mean",
    ReduceOp.MIN: "min",
    ReduceOp.MAX: "max",
    ReduceOp.PRODUCT: "product",
    ReduceOp.BAND: "bitwise_and",
    ReduceOp.BOR: "bitwise_or",
    ReduceOp.BXOR: "bitwise_xor",
}


class Call(NamedTuple):
    op: str
    factor: float | Tensor | None  # that of PREMUL_SUM, which each rank applies to its own tensor
    root: int
    timeout_s: float | None
    is_async: bool

    def scaled(self, tensor: Tensor) -> Tensor:
        return tensor if self.factor is None else tensor.clone().mul_(self.factor)


def call(options: Any, *, root: int | None = None, op: Any = None, timeout: timedelta | None = None) -> Call:
    """In a short form, such as `group.broadcast(tensor, 0)`, a root, op or timeout stands for `options`."""
    is_async = getattr(options, "asyncOp", None)
    if is_async is not None:
        root, op, timeout = (
            getattr(options, "rootRank", 0),
            getattr(options, "reduceOp", None),
            options.timeout,
        )
    elif isinstance(options, int):
        root = options
    elif isinstance(options, timedelta):
        timeout = options
    elif options is not None:
        op = options
    kind, factor = (ReduceOp.SUM, None) if op is None else torch_compat.reduce_op_parts(op)
    if kind not in _OPS:
        raise UsageError(f"the gradwire backend has no reduction {kind}")
    timeout_s = timeout.total_seconds() if timeout else 0  # torch's options say "unset" with -1 ms
    return Call(_OPS[kind], factor, root or 0, timeout_s if timeout_s > 0 else None, is_async is not False)


def one(tensors: Tensor | Sequence[Tensor]) -> Tensor:
    """A rank's tensor, as an alias whose edits autograd does not see: it does not see Gloo's either."""
    if isinstance(tensors, Tensor):
        tensor = tensors
    elif len(tensors) == 1:
        tensor = tensors[0]
    else:
        raise UsageError(f"the gradwire backend takes one tensor from each rank, not {len(tensors)}")
    if type(tensor) is not Tensor:
        tensor = torch_compat.awaited(tensor)
        check_tensor(tensor, "the gradwire backend")
    if not tensor.is_cpu:
        raise UsageError(
            f"the gradwire backend takes tensors on the CPU, or with NCCL on a GPU, not on {tensor.device}"
        )
    return tensor if tensor.is_sparse else tensor.data


def each(tensors: Sequence[Any]) -> list[Tensor]:
    return [one(tensor) for tensor in listed(tensors)]


def with_rows(tensor: Tensor) -> Tensor:
    """Scripts pair a number on one rank with a list of one number on another."""
    return tensor if tensor.dim() or tensor.is_sparse else tensor.view(1)


def listed(tensors: Any) -> list[Any]:
    """The form of a work's result: a list, less the list of one that torch may have put around it."""
    if isinstance(tensors, Tensor):
        return [tensors]
    return list(tensors[0] if len(tensors) == 1 and not isinstance(tensors[0], Tensor) else tensors)


def has_inference_tensor(tensors: Sequence[Any]) -> bool:
    return any(
        each.is_inference() if isinstance(each, Tensor) else has_inference_tensor(each) for each in tensors
    )


def is_on_gpu(arguments: Sequence[Any]) -> bool | None:
    """Where the first tensor is. None if there is no tensor, as in the empty list of a gather's sender."""
    for argument in arguments:
        if isinstance(argument, Tensor):
            return argument.is_cuda
        if isinstance(argument, (list, tuple)) and (answer := is_on_gpu(argument)) is not None:
            return answer
    return None
