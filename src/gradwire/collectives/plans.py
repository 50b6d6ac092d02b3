"""Repeats a small allreduce within a host at little cost.

The second call with a signature leaves a plan: its packed header, and views of the peers' slots. A later one
builds no operation, and puts its data beside its header, so that one meeting does for pairing and transfer.
If any rank has sent another header, nobody reads that data, and the round goes on as an ordinary one.
"""

from collections.abc import Callable
from ctypes import memmove
from functools import partial

import msgpack
import torch
from torch import Tensor

from gradwire.collectives import operations
from gradwire.collectives.future import outcome
from gradwire.collectives.group import Communicator
from gradwire.collectives.header import CallHeader
from gradwire.collectives.operation import Operation
from gradwire.collectives.transports.arithmetic import OPS, reduce_into
from gradwire.collectives.transports.channel import SlotChannel
from gradwire.collectives.transports.shared import takes_one_step
from gradwire.trace.meter import meter

_MAX_PLANS = 256
_MAX_NAME_LENGTH = 256
_STRIDED = torch.strided


class AllreducePlan:
    def __init__(self, channel: SlotChannel, first: Operation, tensor: Tensor) -> None:
        self._name, self._op, self._channel = first.name, first.signature["op"], channel
        self._message = msgpack.packb([CallHeader(first.name, first.signature, None, first.joinable, True)])
        self._everyones = [self._message] * channel.size
        self._nbytes, self._slots = tensor.nbytes, channel.slots_like(tensor)
        self._reduce: Callable[..., object] = partial(_reduce, self._op)
        if self._op == "sum" and channel.size == 2 and tensor.dtype in (torch.float32, torch.float64):
            self._reduce = torch.add

    def attempt(self, source: Tensor, out: Tensor) -> list[bytes] | None:
        channel = self._channel
        memmove(channel.own_slot, source.data_ptr(), self._nbytes)
        if (messages := channel.swap(self._message)) != self._everyones:
            return messages
        before, after = self._slots[channel.turn()]
        self._reduce(*before, source, *after, out=out)
        meter.moved_bytes += self._nbytes
        return None

    def operation(self, source: Tensor, out: Tensor) -> Operation:
        return operations.allreduce(source, self._op, self._name, in_place=out is source)


def allreduce(
    group: Communicator, tensor: Tensor, op: str, name: str | None, in_place: bool
) -> Tensor | None:
    """None for a call that can have no plan, which is then left to the caller."""
    engine = group.engine
    if (
        engine is None
        or type(group) is not Communicator  # a subclass watches its operations
        or type(tensor) is not Tensor
        or not tensor.is_cpu
        or tensor.requires_grad
        or tensor.layout is not _STRIDED
        or tensor.is_nested
        or not tensor.is_contiguous()
        or tensor.is_neg()
        or op not in OPS
        or not (name is None or (type(name) is str and len(name) <= _MAX_NAME_LENGTH))
    ):
        return None
    key = (op, name, tensor.dtype, tensor.shape)
    if (plan := engine.plans.get(key)) is not None:
        out = tensor if in_place else torch.empty_like(tensor)
        operation = engine.repeat(plan, tensor, out)
        return out if operation is None else outcome(operation)
    result = group.run(first := operations.allreduce(tensor, op, name, in_place=in_place))
    channel = engine.routes and engine.routes.channel
    if channel and takes_one_step(tensor.nbytes, channel.size) and not tensor.is_complex():
        if len(engine.plans) >= _MAX_PLANS:
            engine.plans.clear()
        # Names that never come again should cost little, so only a second call makes the plan.
        engine.plans[key] = AllreducePlan(channel, first, tensor) if key in engine.plans else None
    return result


def _reduce(op: str, *parts: Tensor, out: Tensor) -> None:
    reduce_into(out, parts, op)
