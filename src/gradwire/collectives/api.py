"""The blocking tensor collectives. `docs/collectives.md` gives the rules that they share.

Every rank of `group` (by default all workers) must call. Calls pair by `name`, or else by their order.
"""

from collections.abc import Iterable, Sequence
from typing import overload

from torch import Tensor

from gradwire.collectives import derivatives, operations
from gradwire.collectives.compiled import eager
from gradwire.collectives.group import Group
from gradwire.collectives.world import resolve

Ranks = Group | Iterable[int] | None


@eager
def allreduce(tensor: Tensor, op: str = "mean", *, name: str | None = None, group: Ranks = None) -> Tensor:
    """A new tensor with the "mean", "sum", "min", "max", "product" or "adasum" of all ranks' tensors."""
    members, operation = resolve(group), operations.allreduce(tensor, op, name, in_place=False)
    return derivatives.allreduce(tensor, members.run(operation), operation, members)


@eager
def allreduce_(tensor: Tensor, op: str = "mean", *, name: str | None = None, group: Ranks = None) -> Tensor:
    """`allreduce` into `tensor`, which is returned. A leaf, such as a parameter, changes outside autograd."""
    if derivatives.is_tracked(tensor) and not tensor.is_leaf:
        return tensor.copy_(allreduce(tensor, op, name=name, group=group))
    resolve(group).run(operations.allreduce(tensor, op, name, in_place=True))
    return tensor


@eager
def allgather(tensor: Tensor, *, name: str | None = None, group: Ranks = None) -> Tensor:
    """All ranks' tensors, joined along the first dimension, which may differ. A 0-d tensor is one row."""
    members, operation = resolve(group), operations.allgather(tensor, name)
    return derivatives.allgather(tensor, members.run(operation), operation, members)


@eager
def broadcast(tensor: Tensor, root: int = 0, *, name: str | None = None, group: Ranks = None) -> Tensor:
    """A new tensor with the values of `root`'s. `root` is a rank of the job, also within a group."""
    members = resolve(group)
    operation = operations.broadcast(tensor, root, name, members, in_place=False)
    return derivatives.broadcast(tensor, members.run(operation), operation, members)


@eager
def broadcast_(tensor: Tensor, root: int = 0, *, name: str | None = None, group: Ranks = None) -> Tensor:
    """`broadcast` into `tensor`, which is returned. A leaf, such as a parameter, changes outside autograd."""
    if derivatives.is_tracked(tensor) and not tensor.is_leaf:
        return tensor.copy_(broadcast(tensor, root, name=name, group=group))
    members = resolve(group)
    members.run(operations.broadcast(tensor, root, name, members, in_place=True))
    return tensor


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
    operation = operations.alltoall(tensor, splits, name, members)
    traded = members.run(operation)
    result = derivatives.alltoall(tensor, traded, operation, members)
    return result if splits is None else (result, traded[1])


@eager
def reducescatter(
    tensor: Tensor, op: str = "mean", *, name: str | None = None, group: Ranks = None
) -> Tensor:
    """This rank's rows of the reduced tensor. The lowest ranks take the rows that are left over."""
    members, operation = resolve(group), operations.reducescatter(tensor, op, name)
    return derivatives.reducescatter(tensor, members.run(operation), operation, members)


@eager
def barrier(*, name: str | None = None, group: Ranks = None) -> None:
    """Returns when every rank has called it."""
    resolve(group).run(operations.barrier(name))
