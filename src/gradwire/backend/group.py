"""The process group. CPU tensors go to gradwire's collectives, and CUDA tensors straight to torch's NCCL.

torch gives a rank's tensor as a list of one, and a list of tensors as a list of one list.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import wraps
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from gradwire.backend import arguments, ddp, nccl, patches
from gradwire.backend.work import Callbacks, Postponed, Work
from gradwire.collectives import Communicator, Operation, Reduction, into, operations, world
from gradwire.collectives.mailbox import Mailbox
from gradwire.errors import UsageError
from gradwire.runtime import torch_compat
from gradwire.runtime.context import context
from gradwire.runtime.participant import Participant

_Item = TypeVar("_Item")


def _by_device(method: Callable[..., Any]) -> Any:
    """Makes the method the CPU's. For CUDA tensors the whole call goes to NCCL, arguments unseen."""
    name = torch_compat.group_method_name(method.__name__)

    @wraps(method)
    def call(self: "ProcessGroup", *args: Any, **kwargs: Any) -> Any:
        if self.nccl is not None and arguments.is_on_gpu(args or list(kwargs.values())):
            self.require_usable()
            return getattr(self.nccl, name)(*args, **kwargs)
        return method(self, *args, **kwargs)

    return call


class ProcessGroup(torch_compat.ProcessGroup):
    """`creation` is what torch hands to the maker of a backend.

    `_ranks` are the members' ranks in the job, in torch's order. gradwire's own order is ascending.

    A group that was made before an elastic function lasts through its recoveries, so whatever refers to it
    stays valid. The default group takes each generation's rank and size. Any other has fixed members, and
    ends when this worker's rank or the job's size changes.
    """

    def __init__(self, creation: Any, nccl_options: Any) -> None:
        self._world = current = world.current()
        settings = current.settings
        self.is_default = not creation.global_ranks_in_group
        self._ranks = tuple(creation.global_ranks_in_group or range(settings.workers))
        self._made_at = settings.rank, settings.workers
        super().__init__(
            world.BACKEND_NAME, creation.store, self._ranks.index(settings.rank), len(self._ranks)
        )
        if self.is_default:
            self._group = current.new_whole_job_group(f"torch {current.next_serial('default torch group')}")
        else:
            self._group = current.new_group(self._ranks, "torch")
        self._is_ascending = self._ranks == self._group.ranks
        self._timeout_s = creation.timeout.total_seconds()
        self._callbacks = Callbacks()
        self._creation, self._nccl_options = creation, nccl_options
        self._cuda: nccl.NcclGroup | None = None
        self._is_closed = False
        self._ending: str | None = None  # why it did not last into this generation
        self._open_nccl()
        current.follow(self)

    @property
    def is_current(self) -> bool:
        """Whether it belongs to the present `gw.init` and generation."""
        return self._world is context.world and self._ending is None

    def require_usable(self) -> None:
        if not self.is_current:
            ending = self._ending or "with gw.shutdown(). Call gw.init_process_group() again"
            raise UsageError(
                f"{self._world.settings.label}: this process group ended {ending}, and make again whatever "
                "used the group"
            )
        if self._cuda is not None:
            self._cuda.check()

    # Generations

    def __participants__(self) -> list[Participant]:
        return [_Follower(self)]

    def leave_generation(self) -> None:
        if self._cuda is not None:
            self._cuda.abort()
        self._cuda = None

    def enter_generation(self) -> None:
        settings, self._callbacks = self._world.settings, Callbacks()
        if not self._world.holds(self._group):
            self._ending = "with the call of the elastic function that made it. Make it anew in each call"
        elif self.is_default:
            self._ranks = self._group.ranks
            if not self.move(settings.rank, settings.workers):
                self._ending = (
                    f"when the job changed size, which torch {torch.__version__} cannot follow. Call "
                    "gw.init_process_group() at the top of the elastic function"
                )
        elif (settings.rank, settings.workers) != self._made_at:
            self._ending = "when the job's size or ranks changed. Make it inside the elastic function"
        if self._ending is None and not self._is_closed:
            self._open_nccl()

    def _open_nccl(self) -> None:
        if nccl.is_available():
            self._cuda = nccl.NcclGroup(self, self._creation, self._nccl_options, self._world.member)
            self.nccl = self._cuda.plain

    # Reductions

    @_by_device
    def allreduce(self, tensors: Any, opts: Any = None, timeout: Any = None, *, op: Any = None) -> Work:
        tensor, call = arguments.one(tensors), arguments.call(opts, op=op, timeout=timeout)
        if call.factor is not None:
            tensor.mul_(call.factor)
        operation = operations.allreduce(arguments.with_rows(tensor), call.op, None, in_place=True)
        operation.overlaps = call.is_async and torch_compat.is_in_backward()  # as DDP's buckets are
        return self._start(operation, call, tensors)

    @_by_device
    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Work:
        plain, call = arguments.each(tensors), arguments.call(opts)
        if call.factor is not None:
            for tensor in plain:
                tensor.mul_(call.factor)
        return self._start(
            operations.grouped_allreduce(plain, Reduction(call.op), None, in_place=True), call, tensors
        )

    @_by_device
    def reduce(
        self, tensors: Any, opts: Any = None, op: Any = None, timeout: Any = None, *, root: Any = None
    ) -> Work:
        tensor, call = arguments.one(tensors), arguments.call(opts, root=root, op=op, timeout=timeout)
        operation = into.reduce(self._group, tensor, call.scaled(tensor), self._position(call.root), call.op)
        return self._start(operation, call, tensors)

    @_by_device
    def reduce_scatter(
        self, outputs: Any, inputs: Any, opts: Any = None, timeout: Any = None, *, op: Any = None
    ) -> Work:
        call = arguments.call(opts, op=op, timeout=timeout)
        parts = self._ascending([call.scaled(part) for part in arguments.each(inputs)])
        return self._start(
            into.reducescatter_each(self._group, arguments.one(outputs), parts, call.op), call, outputs
        )

    @_by_device
    def reduce_scatter_single(self, output: Tensor, source: Tensor, opts: Any = None) -> Work:
        call = arguments.call(opts)
        return self._start(self._reducescatter(output, source, call), call, output)

    @_by_device
    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], sources: list[Tensor], opts: Any = None
    ) -> Work:
        call = arguments.call(opts)
        parts = [self._reducescatter(*pair, call) for pair in zip(outputs, sources, strict=True)]
        return self._start(into.together(parts), call, outputs)

    # Moves

    @_by_device
    def broadcast(self, tensors: Any, opts: Any = None, timeout: Any = None, *, root: Any = None) -> Work:
        call = arguments.call(opts, root=root, timeout=timeout)
        tensor, origin = arguments.with_rows(arguments.one(tensors)), self._job_rank(call.root)
        return self._start(
            operations.broadcast(tensor, origin, None, self._group, in_place=True), call, tensors
        )

    @_by_device
    def allgather(self, outputs: Any, inputs: Any, opts: Any = None, *, timeout: Any = None) -> Work:
        return self._start(
            self._allgather_each(outputs, inputs), arguments.call(opts, timeout=timeout), outputs
        )

    @_by_device
    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        """`outputs` has a list for each rank."""
        by_input = map(list, zip(*outputs, strict=True))
        parts = [self._allgather_each(*pair) for pair in zip(by_input, inputs, strict=True)]
        return self._start(into.together(parts), arguments.call(opts), outputs)

    @_by_device
    def all_gather_single(self, output: Tensor, source: Tensor, opts: Any = None) -> Work:
        return self._start(self._allgather(output, source), arguments.call(opts), output)

    @_by_device
    def all_gather_single_coalesced(
        self, outputs: list[Tensor], sources: list[Tensor], opts: Any = None
    ) -> Work:
        parts = [self._allgather(*pair) for pair in zip(outputs, sources, strict=True)]
        return self._start(into.together(parts), arguments.call(opts), outputs)

    @_by_device
    def gather(
        self, outputs: Any, inputs: Any, opts: Any = None, timeout: Any = None, *, root: Any = None
    ) -> Work:
        call, outs = (
            arguments.call(opts, root=root, timeout=timeout),
            self._ascending(arguments.each(outputs)),
        )
        return self._start(
            into.gather(self._group, outs, arguments.one(inputs), self._position(call.root)), call, outputs
        )

    @_by_device
    def gather_single(self, output: Tensor, source: Tensor, opts: Any = None) -> Work:
        call = arguments.call(opts)
        outs = self._shares(output, source) if call.root == self.rank() else []
        return self._start(
            into.gather(self._group, outs, arguments.one(source), self._position(call.root)), call, output
        )

    @_by_device
    def scatter(
        self, outputs: Any, inputs: Any, opts: Any = None, timeout: Any = None, *, root: Any = None
    ) -> Work:
        call, parts = (
            arguments.call(opts, root=root, timeout=timeout),
            self._ascending(arguments.each(inputs)),
        )
        return self._start(
            into.scatter(self._group, arguments.one(outputs), parts, self._position(call.root)), call, outputs
        )

    @_by_device
    def alltoall(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None, *, timeout: Any = None
    ) -> Work:
        outs, parts = self._ascending(arguments.each(outputs)), self._ascending(arguments.each(inputs))
        return self._start(
            into.alltoall_each(self._group, outs, parts), arguments.call(opts, timeout=timeout), outputs
        )

    @_by_device
    def all_to_all_single(
        self,
        output: Tensor,
        source: Tensor,
        output_rows: list[int],
        rows: list[int],
        opts: Any = None,
        *,
        timeout: Any = None,
    ) -> Work:
        group, out, whole = self._group, arguments.one(output), arguments.one(source)
        if self._is_ascending:
            operation = into.alltoall(group, out, whole, output_rows, rows)
        else:
            outs, parts = into.cut(group, out, output_rows), into.cut(group, whole, rows)
            operation = into.alltoall_each(group, self._ascending(outs), self._ascending(parts))
        return self._start(operation, arguments.call(opts, timeout=timeout), output)

    # Between two ranks

    @_by_device
    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> Work:
        transfer = self._mailbox().send(arguments.one(tensors), self._job_rank(dstRank), tag, self._timeout_s)
        return Work(transfer, tensors, self._callbacks, self._ranks)

    @_by_device
    def recv(self, tensors: list[Tensor], srcRank: int, tag: int) -> Work:
        return self._receive(tensors, self._job_rank(srcRank), tag)

    @_by_device
    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self._receive(tensors, None, tag)

    # No tensors

    def barrier(self, opts: Any = None, *, timeout: Any = None) -> Work:  # type: ignore[override]
        if self._world.is_newcomer:  # the others passed it long ago
            alone = Communicator([0], 0, None)
            return Work(alone.submit(operations.barrier(None)), [], self._callbacks, self._ranks)
        if self.nccl is not None and torch.cuda.is_initialized():
            torch.cuda.current_stream().synchronize()  # as NCCL's barrier does
        return self._start(operations.barrier(None), arguments.call(opts, timeout=timeout), [])

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        """Every barrier of ours names all the ranks that are missing."""
        self.barrier(timeout=timeout).wait()

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout_s = timeout.total_seconds()
        super().set_timeout(timeout)

    def shutdown(self) -> None:
        self._is_closed = True
        self._world.close_group(self._group, drain=True)
        if self._cuda is not None:
            self._cuda.shutdown()

    def abort(self) -> None:
        self._is_closed = True
        self._world.close_group(self._group, drain=False)
        if self._cuda is not None:
            self._cuda.abort()

    def split_group(self, *args: Any, **kwargs: Any) -> Any:
        raise self._lacks("split_group", "use torch.distributed.new_group")

    def merge_remote_group(self, *args: Any, **kwargs: Any) -> Any:
        raise self._lacks("merge_remote_group", "start all ranks as one job")

    def _start(self, operation: Operation, call: arguments.Call, written: Any) -> Work:
        self.require_usable()
        tensors = arguments.listed(written)
        operation.name, operation.timeout_s = self._callbacks.name, call.timeout_s or self._timeout_s
        operation.in_inference_mode = operation.in_inference_mode or arguments.has_inference_tensor(tensors)
        postpones = call.is_async and self._would_slow_backward()
        future = self._group.submit(operation, in_background=call.is_async and not postpones)
        if not call.is_async:
            future.wait()
        pending = Postponed(future, self._callbacks) if postpones else future
        return Work(pending, tensors, self._callbacks, self._ranks, operation)

    def _would_slow_backward(self) -> bool:
        """With no idle core, a transfer beside a backward pass costs more than the same one after it."""
        engine = self._group.engine
        return engine is not None and torch_compat.is_in_backward() and engine.competes_for_cores

    def _receive(self, tensors: list[Tensor], peer: int | None, tag: int) -> Work:
        transfer = self._mailbox().receive(arguments.one(tensors), peer, tag, self._timeout_s)
        return Work(transfer, tensors, self._callbacks, self._ranks)

    def _mailbox(self) -> Mailbox:
        self.require_usable()
        return self._world.mailbox(self._group)

    def _allgather_each(self, outputs: Any, source: Any) -> Operation:
        return into.allgather_each(
            self._group, self._ascending(arguments.each(outputs)), arguments.one(source)
        )

    def _allgather(self, output: Tensor, source: Tensor) -> Operation:
        if self._is_ascending:
            return into.allgather(self._group, arguments.one(output), arguments.one(source))
        return into.allgather_each(self._group, self._shares(output, source), arguments.one(source))

    def _reducescatter(self, output: Tensor, source: Tensor, call: arguments.Call) -> Operation:
        out, whole = arguments.one(output), call.scaled(arguments.one(source))
        if self._is_ascending:
            return into.reducescatter(self._group, out, whole, call.op)
        return into.reducescatter_each(self._group, out, self._shares(whole, out), call.op)

    def _shares(self, whole: Tensor, share: Tensor) -> list[Tensor]:
        """Views of `whole`, one for each member, in the shape of `share`."""
        return self._ascending(arguments.one(whole).view(self.size(), *share.shape).unbind())

    def _ascending(self, by_rank: Sequence[_Item]) -> list[_Item]:
        """A list of the wrong length stays as it is, for the operation to refuse."""
        if self._is_ascending or len(by_rank) != len(self._ranks):
            return list(by_rank)
        return [by_rank[self._ranks.index(rank)] for rank in self._group.ranks]

    def _job_rank(self, rank: int) -> int:
        if not 0 <= rank < len(self._ranks):
            raise UsageError(
                f"{self._world.settings.label}: a group of {len(self._ranks)} has no rank {rank}"
            )
        return self._ranks[rank]

    def _position(self, rank: int) -> int:
        return self._group.position(self._job_rank(rank))

    def _lacks(self, operation: str, remedy: str) -> UsageError:
        return UsageError(f"{self._world.settings.label}: the gradwire backend has no {operation}; {remedy}")


class _Follower(Participant):
    def __init__(self, group: ProcessGroup) -> None:
        self._group = group

    def leave_generation(self) -> None:
        self._group.leave_generation()

    def enter_generation(self) -> None:
        self._group.enter_generation()


def create(options: Any, nccl_options: Any) -> ProcessGroup:
    """What torch calls on each member of a new group. It waits for no other rank."""
    rank, settings = world.rank(), world.current().settings  # in this order: a spare waits for its rank
    is_default = not options.global_ranks_in_group
    place = (
        (options.group_rank, options.group_size) if is_default else (dist.get_rank(), dist.get_world_size())
    )
    if place != (rank, settings.workers):
        raise UsageError(
            f"the gradwire backend needs the job's own ranks, but torch's rank {place[0]} of {place[1]} is "
            f"gradwire's {rank} of {settings.workers}. Use gw.init_process_group(), and start the "
            "job with gradwire run, torchrun, mpirun or srun"
        )
    patches.install(ProcessGroup)
    if settings.elastic:
        ddp.watch_constructor(ProcessGroup)
    return ProcessGroup(options, nccl_options)
