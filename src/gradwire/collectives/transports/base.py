"""What every transport does."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Protocol

from torch import Tensor

from gradwire.wire import SharedMemory


class Transport(ABC):
    """Moves flat, contiguous tensors of any dtype among `size` ranks, of which we are number `index`.

    The engine has already matched the operation: all ranks make the same calls in the same order, with
    agreeing arguments. Calls give every rank the same bits, and block; NCCL's only queue their work.
    Counts are in elements. After an exception the transport is unusable.
    """

    name: str
    index: int
    size: int
    # Below this size, copying several tensors into one costs less than a call for each.
    pack_below_bytes = 4 << 20

    @abstractmethod
    def allreduce(self, source: Tensor, out: Tensor, op: str) -> None:
        """`out` may be `source`."""

    @abstractmethod
    def reducescatter(self, source: Tensor, counts: Sequence[int], out: Tensor, op: str) -> None:
        """Rank r gets the reduction of the r-th run of `source`. `out` may be that very run."""

    @abstractmethod
    def allgather(self, out: Tensor, counts: Sequence[int]) -> None:
        """Rank r has filled the r-th run of `out`, and gets the other runs."""

    @abstractmethod
    def alltoall(self, source: Tensor, counts: Sequence[Sequence[int]], out: Tensor) -> None:
        """Rank r sends the next `counts[r][s]` elements to rank s. `out` is filled in rank order."""

    def broadcast(self, tensor: Tensor, root: int) -> None:
        self.allgather(tensor, only(root, tensor.numel(), self.size))

    # These three may return before the data has moved, so that several transfers overlap. Leave their
    # tensors alone until `then` or `finish`. The engine waits for whatever an operation has left unfinished.

    def start_allreduce(self, source: Tensor, out: Tensor, op: str) -> None:
        self.allreduce(source, out, op)

    def start_reducescatter(self, source: Tensor, counts: Sequence[int], out: Tensor, op: str) -> None:
        self.reducescatter(source, counts, out, op)

    def start_allgather(self, out: Tensor, counts: Sequence[int]) -> None:
        self.allgather(out, counts)

    def then(self, sequel: Callable[[], object]) -> None:
        """Calls it, perhaps on another thread, after all that has been started. It must not use us."""
        sequel()

    def finish(self) -> None:  # noqa: B027 (most transports leave nothing unfinished)
        """Waits for all that has been started."""

    def close(self) -> None:  # noqa: B027 (most transports hold nothing)
        """Frees what the transport holds, without waiting for peers."""

    @property
    def neighbours(self) -> "Neighbours | None":
        """The ranks that share memory with this one, unless there is no other."""
        return None


class Neighbours(Protocol):
    """The ranks of a group that are on one host. All of them make the same calls, as on a `Transport`."""

    index: int
    size: int

    def share_memory(self, nbytes: int) -> SharedMemory:
        """A new segment that all have mapped. It lasts for as long as any of them holds it."""

    def meet(self) -> None:
        """Returns once all have called it. What each wrote before is then visible to all."""


class Alone(Transport):
    """A group of one."""

    name, index, size = "none", 0, 1
    pack_below_bytes = 0

    def allreduce(self, source: Tensor, out: Tensor, op: str) -> None:
        if out.data_ptr() != source.data_ptr():
            out.copy_(source)

    def reducescatter(self, source: Tensor, counts: Sequence[int], out: Tensor, op: str) -> None:
        self.allreduce(source, out, op)

    def allgather(self, out: Tensor, counts: Sequence[int]) -> None:
        pass

    def alltoall(self, source: Tensor, counts: Sequence[Sequence[int]], out: Tensor) -> None:
        out.copy_(source)


def even_counts(total: int, size: int) -> list[int]:
    """Cuts `total` into `size` runs. The first ones take what is left over."""
    share, spare = divmod(total, size)
    return [share + (index < spare) for index in range(size)]


def only(owner: int, count: int, size: int) -> list[int]:
    """Counts that give everything to one rank."""
    return [count * (index == owner) for index in range(size)]


def offsets(counts: Sequence[int]) -> list[int]:
    """Where each run starts, and then where the last one ends."""
    return [0, *accumulate(counts)]


def windows(length: int, most: int) -> list[slice]:
    """Cuts `length` into the fewest pieces of at most `most`, and evenly, so that none is a sliver."""
    return (
        [slice(*ends) for ends in pairwise(offsets(even_counts(length, -(-length // most))))]
        if length
        else []
    )
