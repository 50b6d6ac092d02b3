"""The collectives of `api`, as futures. Each takes the same arguments, and `wait()` gives its result."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradwire.collectives import derivatives, operations
from gradwire.collectives.api import Ranks
from gradwire.collectives.compiled import eager
from gradwire.collectives.future import Future
from gradwire.collectives.group import Communicator
from gradwire.collectives.operation import Operation
from gradwire.collectives.world import resolve

_Derivative = Callable[[Tensor, Any, Operation, Communicator], Any]


def _start(
    tensor: Tensor, operation: Operation, members: Communicator, derivative: _Derivative
) -> Future[Any]:
    tracked = torch.is_grad_enabled()  # the mode of the call counts, not that of the wait

    def finish(result: Any) -> Any:
        with torch.set_grad_enabled(tracked):
            return derivative(tensor, result, operation, members)

    return members.submit(operation, finish)


def _start_in_place(
    tensor: Tensor, build: Callable[[bool], Operation], members: Communicator, derivative: _Derivative
) -> Future[Tensor]:
    if derivatives.is_tracked(tensor) and not tensor.is_leaf:
        return _start(tensor, build(False), members, lambda *arguments: tensor.copy_(derivative(*arguments)))
    return members.submit(build(True))


@eager
def allreduce_async(
    tensor: Tensor, op: str = "mean", *, name: str | None = None, group: Ranks = None
) -> Future[Tensor]:
    """Starts `allreduce`, and does not block. Leave `tensor` alone until `wait` returns."""
    return _start(
        tensor, operations.allreduce(tensor, op, name, in_place=False), resolve(group), derivatives.allreduce
    )


@eager
def allreduce_async_(
    tensor: Tensor, op: str = "mean", *, name: str | None = None, group: Ranks = None
) -> Future[Tensor]:
    """Starts `allreduce_`, and does not block. Leave `tensor` alone until `wait` returns."""

    def build(in_place: bool) -> Operation:
        return operations.allreduce(tensor, op, name, in_place=in_place)

    return _start_in_place(tensor, build, resolve(group), derivatives.allreduce)


@eager
def allgather_async(tensor: Tensor, *, name: str | None = None, group: Ranks = None) -> Future[Tensor]:
    """Starts `allgather`, and does not block. Leave `tensor` alone until `wait` returns."""
    return _start(tensor, operations.allgather(tensor, name), resolve(group), derivatives.allgather)


@eager
def broadcast_async(
    tensor: Tensor, root: int = 0, *, name: str | None = None, group: Ranks = None
) -> Future[Tensor]:
    """Starts `broadcast`, and does not block. Leave `tensor` alone until `wait` returns."""
    members = resolve(group)
    operation = operations.broadcast(tensor, root, name, members, in_place=False)
    return _start(tensor, operation, members, derivatives.broadcast)


@eager
def broadcast_async_(
    tensor: Tensor, root: int = 0, *, name: str | None = None, group: Ranks = None
) -> Future[Tensor]:
    """Starts `broadcast_`, and does not block. Leave `tensor` alone until `wait` returns."""
    members = resolve(group)

    def build(in_place: bool) -> Operation:
        return operations.broadcast(tensor, root, name, members, in_place=in_place)

    return _start_in_place(tensor, build, members, derivatives.broadcast)


@eager
def alltoall_async(
    tensor: Tensor,
    splits: Sequence[int] | Tensor | None = None,
    *,
    name: str | None = None,
    group: Ranks = None,
) -> Future[Any]:
    """Starts `alltoall`, and does not block. Leave `tensor` alone until `wait` returns."""

    def derivative(source: Tensor, traded: Any, operation: Operation, members: Communicator) -> Any:
        result = derivatives.alltoall(source, traded, operation, members)
        return result if splits is None else (result, traded[1])

    members = resolve(group)
    return _start(tensor, operations.alltoall(tensor, splits, name, members), members, derivative)


@eager
def reducescatter_async(
    tensor: Tensor, op: str = "mean", *, name: str | None = None, group: Ranks = None
) -> Future[Tensor]:
    """Starts `reducescatter`, and does not block. Leave `tensor` alone until `wait` returns."""
    return _start(
        tensor, operations.reducescatter(tensor, op, name), resolve(group), derivatives.reducescatter
    )


@eager
def barrier_async(*, name: str | None = None, group: Ranks = None) -> Future[None]:
    """Starts `barrier`, and does not block."""
    return resolve(group).submit(operations.barrier(name))
