"""Collectives through shared memory. Tensors stream through slots that fit in the processor's cache."""

from collections.abc import Sequence
from ctypes import memmove

from torch import Tensor

from gradwire.collectives.transports.arithmetic import reduce_into
from gradwire.collectives.transports.base import Neighbours, Transport, even_counts, offsets
from gradwire.collectives.transports.channel import SLOT_BYTES, SlotChannel
from gradwire.trace.meter import meter

# Up to here a step costs more than the arithmetic, so every rank reduces everything.
_REDUNDANT_BYTES = 16 << 10


def takes_one_step(nbytes: int, size: int) -> bool:
    """Whether every rank reduces the whole of such a tensor."""
    return 0 < nbytes <= (SLOT_BYTES if size == 2 else _REDUNDANT_BYTES)


class SharedMemoryTransport(Transport):
    name = "shm"
    pack_below_bytes = 128 << 10

    def __init__(self, channel: SlotChannel) -> None:
        self._channel = channel
        self.index, self.size = channel.index, channel.size

    def allreduce(self, source: Tensor, out: Tensor, op: str) -> None:
        if not source.nbytes:
            return
        if takes_one_step(source.nbytes, self.size):
            self._reduce_everywhere(source, out, op)
            return
        count = SLOT_BYTES // source.itemsize
        blocks = source.split(count)
        for block, result in zip(blocks, blocks if out is source else out.split(count), strict=True):
            if self.size == 2:
                self._reduce_everywhere(block, result, op)
            else:
                counts = even_counts(block.numel(), self.size)
                start = sum(counts[: self.index])
                self.reducescatter(block, counts, result[start : start + counts[self.index]], op)
                self.allgather(result, counts)

    def _reduce_everywhere(self, block: Tensor, out: Tensor, op: str) -> None:
        """Every rank combines the same parts in the same order, and so gets the same bits."""
        channel = self._channel
        nbytes = block.nbytes
        meter.moved_bytes += nbytes
        memmove(channel.own_slot, block.data_ptr(), nbytes)
        channel.step()
        reduce_into(out, channel.published(block, in_lanes=False), op)

    def reducescatter(self, source: Tensor, counts: Sequence[int], out: Tensor, op: str) -> None:
        channel, index, itemsize = self._channel, self.index, source.itemsize
        lane, starts, address = channel.lane_bytes // itemsize, offsets(counts), source.data_ptr()
        meter.moved_bytes += source.nbytes - out.nbytes
        for done in range(0, max(counts), lane):
            for rank in range(self.size):
                if rank != index and (count := min(lane, counts[rank] - done)) > 0:
                    at = address + (starts[rank] + done) * itemsize
                    memmove(channel.own_slot + channel.lane(index, rank), at, count * itemsize)
            channel.step()
            if (count := min(lane, counts[index] - done)) > 0:
                own = source[starts[index] + done : starts[index] + done + count]
                reduce_into(out[done : done + count], channel.published(own, in_lanes=True), op)

    def allgather(self, out: Tensor, counts: Sequence[int]) -> None:
        channel, index, address, itemsize = self._channel, self.index, out.data_ptr(), out.itemsize
        sizes = [count * itemsize for count in counts]
        starts = offsets(sizes)
        meter.moved_bytes += sizes[index]
        for done in range(0, max(sizes), SLOT_BYTES):
            if (nbytes := min(SLOT_BYTES, sizes[index] - done)) > 0:
                memmove(channel.own_slot, address + starts[index] + done, nbytes)
            for rank, slot in enumerate(channel.step()):
                if rank != index and (nbytes := min(SLOT_BYTES, sizes[rank] - done)) > 0:
                    memmove(address + starts[rank] + done, slot, nbytes)

    def alltoall(self, source: Tensor, counts: Sequence[Sequence[int]], out: Tensor) -> None:
        channel, index, itemsize = self._channel, self.index, source.itemsize
        sent = [count * itemsize for count in counts[index]]
        received = [row[index] * itemsize for row in counts]
        sent_from, received_at = offsets(sent), offsets(received)
        lane, origin, target = channel.lane_bytes, source.data_ptr(), out.data_ptr()
        meter.moved_bytes += source.nbytes - sent[index]
        memmove(target + received_at[index], origin + sent_from[index], sent[index])
        for done in range(0, max(map(max, counts)) * itemsize, lane):
            for rank in range(self.size):
                if rank != index and (nbytes := min(lane, sent[rank] - done)) > 0:
                    memmove(
                        channel.own_slot + channel.lane(index, rank), origin + sent_from[rank] + done, nbytes
                    )
            for rank, slot in enumerate(channel.step()):
                if rank != index and (nbytes := min(lane, received[rank] - done)) > 0:
                    memmove(target + received_at[rank] + done, slot + channel.lane(rank, index), nbytes)

    def close(self) -> None:
        self._channel.close()

    @property
    def neighbours(self) -> Neighbours:
        return self._channel
