"""The tensor collectives. `docs/collectives.md` gives the rules that they share.

Every rank of `group` (by default all workers) must call. Calls pair by `name`, or else by their order.
An `_async` form does not block, and its future gives the same result.
"""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any, overload

from torch import Tensor

from gradwire.collectives import derivatives, operations, plans
from gradwire.collectives.compiled import eager
from gradwire.collectives.future import Future
from gradwire.collectives.world import Ranks, resolve


@eager
def allreduce(tensor: Tensor, op: str = "mean", *, name: str | None = None, group: Ranks = None) -> Tensor:
    """A new tensor with the "mean", "sum", "min", "max", "product" or "adasum" of all ranks' tensors."""
    members = resolve(group)
    if (result := plans.allreduce(members, tensor, op, name, False)) is not None:
        return result
    return derivatives.run(members, operations.allreduce(tensor, op, name, in_place=False), tensor)


@eager
def allreduce_(tensor: Tensor, op: str = "mean", *, name: str | None = None, group: Ranks = None) -> Tensor:
    """`allreduce` into `tensor`, which is returned. A leaf, such as a parameter, changes outside autograd."""
    members = resolve(group)
    if (result := plans.allreduce(members, tensor, op, name, True)) is not None:
        return result
    if derivatives.has_history(tensor):
        return tensor.copy_(allreduce(tensor, op, name=name, group=group))
    return members.run(operations.allreduce(tensor, op, name, in_place=True))


@eager
def allgather(tensor: Tensor, *, name: str | None = None, group: Ranks = None) -> Tensor:
    """All ranks' tensors, joined along the first dimension, which may differ. A 0-d tensor is one row."""
    return derivatives.run(resolve(group), operations.allgather(tensor, name), tensor)[0]


@eager
def broadcast(tensor: Tensor, root: int = 0, *, name: str | None = None, group: Ranks = None) -> Tensor:
    """A new tensor with the values of `root`'s. `root` is a rank of the job, also within a group."""
    members = resolve(group)
    return derivatives.run(members, operations.broadcast(tensor, root, name, members, in_place=False), tensor)


@eager
def broadcast_(tensor: Tensor, root: int = 0, *, name: str | None = None, group: Ranks = None) -> Tensor:
    """`broadcast` into `tensor`, which is returned. A leaf, such as a parameter, changes outside autograd."""
    if derivatives.has_history(tensor):
        return tensor.copy_(broadcast(tensor, root, name=name, group=group))
    members = resolve(group)
    return members.run(operations.broadcast(tensor, root, name, members, in_place=True))


@overload
def alltoall(
    tensor: Tensor, splits: None = None, *, name: str | None = None, group: Ranks = None
) -> Tensor: ...


@overload
def alltoall(
    tensor: Tensor, splits: Sequence[int] | Tensor, *, name: str | None = None, group: Ranks = None
) -> tuple[Tensor, list[int]]: ...


@eager
def alltoall(
    tensor: Tensor,
    splits: Sequence[int] | Tensor | None = None,
    *,
    name: str | None = None,
    group: Ranks = None,
) -> Tensor | tuple[Tensor, list[int]]:
    """Sends the next `splits[r]` rows, by default an equal share, to the r-th rank.

    Gives the rows received, in rank order; with `splits`, also how many came from each rank.
    """
    members = resolve(group)
    result, received, _ = derivatives.run(members, operations.alltoall(tensor, splits, name, members), tensor)
    return result if splits is None else (result, received)


@eager
def reducescatter(
    tensor: Tensor, op: str = "mean", *, name: str | None = None, group: Ranks = None
) -> Tensor:
    """This rank's rows of the reduced tensor. The lowest ranks take the rows that are left over."""
    return derivatives.run(resolve(group), operations.reducescatter(tensor, op, name), tensor)


@eager
def barrier(*, name: str | None = None, group: Ranks = None) -> None:
    """Returns when every rank has called it."""
    resolve(group).run(operations.barrier(name))


@eager
def allreduce_async(
    tensor: Tensor, op: str = "mean", *, name: str | None = None, group: Ranks = None
) -> Future[Tensor]:
    """Starts `allreduce`. Leave `tensor` alone until `wait` returns."""
    return derivatives.submit(resolve(group), operations.allreduce(tensor, op, name, in_place=False), tensor)


@eager
def allreduce_async_(
    tensor: Tensor, op: str = "mean", *, name: str | None = None, group: Ranks = None
) -> Future[Tensor]:
    """Starts `allreduce_`. Leave `tensor` alone until `wait` returns."""
    members, copies = resolve(group), derivatives.has_history(tensor)
    operation = operations.allreduce(tensor, op, name, in_place=not copies)
    return (
        derivatives.submit(members, operation, tensor, tensor.copy_) if copies else members.submit(operation)
    )


@eager
def allgather_async(tensor: Tensor, *, name: str | None = None, group: Ranks = None) -> Future[Tensor]:
    """Starts `allgather`. Leave `tensor` alone until `wait` returns."""
    return derivatives.submit(resolve(group), operations.allgather(tensor, name), tensor, itemgetter(0))


@eager
def broadcast_async(
    tensor: Tensor, root: int = 0, *, name: str | None = None, group: Ranks = None
) -> Future[Tensor]:
    """Starts `broadcast`. Leave `tensor` alone until `wait` returns."""
    members = resolve(group)
    operation = operations.broadcast(tensor, root, name, members, in_place=False)
    return derivatives.submit(members, operation, tensor)


@eager
def broadcast_async_(
    tensor: Tensor, root: int = 0, *, name: str | None = None, group: Ranks = None
) -> Future[Tensor]:
    """Starts `broadcast_`. Leave `tensor` alone until `wait` returns."""
    members, copies = resolve(group), derivatives.has_history(tensor)
    operation = operations.broadcast(tensor, root, name, members, in_place=not copies)
    return (
        derivatives.submit(members, operation, tensor, tensor.copy_) if copies else members.submit(operation)
    )


@eager
def alltoall_async(
    tensor: Tensor,
    splits: Sequence[int] | Tensor | None = None,
    *,
    name: str | None = None,
    group: Ranks = None,
) -> Future[Any]:
    """Starts `alltoall`. Leave `tensor` alone until `wait` returns."""
    members, finish = resolve(group), itemgetter(0) if splits is None else itemgetter(0, 1)
    return derivatives.submit(members, operations.alltoall(tensor, splits, name, members), tensor, finish)


@eager
def reducescatter_async(
    tensor: Tensor, op: str = "mean", *, name: str | None = None, group: Ranks = None
) -> Future[Tensor]:
    """Starts `reducescatter`. Leave `tensor` alone until `wait` returns."""
    return derivatives.submit(resolve(group), operations.reducescatter(tensor, op, name), tensor)


@eager
def barrier_async(*, name: str | None = None, group: Ranks = None) -> Future[None]:
    """Starts `barrier`."""
    return resolve(group).submit(operations.barrier(name))
