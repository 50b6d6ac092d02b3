"""Lock-step slots in shared memory, for the ranks of a group that are on one host.

All ranks take steps together: write your own slot, `step()`, read the others' slots but never your own.

Each rank alternates between two slots. That is safe: it writes the slot of step n again in step n + 2,
so only after every peer has signalled step n + 1, which a peer does after it has finished reading step n.

Two ranks do better: each writes the slot that it has just read. That is safe, because a slot has one reader.
The lines are then already in the writer's cache, which is several times faster between cores that share none.
Short messages have slots of their own, so that they do not upset this rhythm.

Signals are POSIX semaphores, one per ordered pair of ranks. They release and acquire memory on every
processor, let a waiter sleep in the kernel, and are not locks: a rank that dies holds nothing.
"""

import ctypes
import struct
import time
from collections.abc import Callable, Sequence

import torch

from gradwire.collectives.mesh.directory import CHECK_INTERVAL_S
from gradwire.collectives.mesh.exchange import PIECE_BYTES, PairwiseExchange
from gradwire.collectives.mesh.links import PeerLinks
from gradwire.job import usable_cores
from gradwire.wire import SharedMemory

SLOT_BYTES = 1 << 20
_SEMAPHORE_BYTES = 128  # a cache line of its own, on processors that fetch lines in pairs too
_PAGE_BYTES = 4096
_MESSAGE_SLOT_BYTES = PIECE_BYTES + _PAGE_BYTES
_LENGTH = struct.Struct("I")
_SPINS = 100
_YIELD_S = 1e-3
_CACHED_VIEWS = 512


def _semaphore_area_bytes(size: int) -> int:
    return -(-size * size * _SEMAPHORE_BYTES // _PAGE_BYTES) * _PAGE_BYTES


def create_segment(size: int) -> SharedMemory:
    """The memory for a channel among `size` ranks. Raises OSError where the system cannot provide it."""
    nbytes = _semaphore_area_bytes(size) + 2 * size * (_MESSAGE_SLOT_BYTES + SLOT_BYTES)
    segment = SharedMemory.create(nbytes, "collectives")
    libc = ctypes.CDLL(None, use_errno=True)
    for pair in range(size * size):
        if libc.sem_init(ctypes.c_void_p(segment.address + pair * _SEMAPHORE_BYTES), 1, 0):
            raise OSError(ctypes.get_errno(), "this system has no semaphores between processes")
    return segment


class SlotChannel(PairwiseExchange):
    """`positions` are those of the group that share `segment`; ranks here are indices into them.

    A thread that does not lead the engine must leave the links alone, and so gives a `check` of its own.
    """

    def __init__(
        self,
        segment: SharedMemory,
        links: PeerLinks,
        positions: Sequence[int],
        check: Callable[[], None] | None = None,
    ) -> None:
        self._check = check
        self.size = size = len(positions)
        self.index = index = positions.index(links.position)
        self._segment, self._links, self._positions = segment, links, positions
        self._memory = segment.mapping
        self._peers = [peer for peer in range(size) if peer != index]

        def semaphore(sender: int, receiver: int) -> ctypes.c_void_p:
            return ctypes.c_void_p(segment.address + (sender * size + receiver) * _SEMAPHORE_BYTES)

        self._outgoing = [semaphore(index, peer) for peer in self._peers]
        self._incoming = [semaphore(peer, index) for peer in self._peers]
        # Calls through PyDLL keep the interpreter lock; only those that wait give it up.
        quick, self._libc = ctypes.PyDLL(None), ctypes.CDLL(None)
        self._post, self._try_wait = quick.sem_post, quick.sem_trywait
        self._spins = _SPINS if links.member.settings.local_size <= usable_cores() else 0

        def slots(first: int, nbytes: int, parity: int) -> list[int]:
            numbers = (parity, 1 - parity) if size == 2 else range(parity, 2 * size, 2)
            return [first + number * nbytes for number in numbers]

        first = _semaphore_area_bytes(size)
        self._message_offsets = [slots(first, _MESSAGE_SLOT_BYTES, parity) for parity in (0, 1)]
        first += 2 * size * _MESSAGE_SLOT_BYTES
        self._offsets = [slots(first, SLOT_BYTES, parity) for parity in (0, 1)]
        self._addresses = [[segment.address + offset for offset in row] for row in self._offsets]
        self._parity = self._message_parity = 0
        self._views: dict[tuple[int, torch.dtype, int, bool], list[torch.Tensor]] = {}
        self.own_slot = self._addresses[0][index]  # the address to write before the next step
        # To send each peer something else, a slot is cut into lanes of whole cache lines.
        self.lane_bytes = SLOT_BYTES // (size - 1) // 64 * 64

    def lane(self, sender: int, receiver: int) -> int:
        """Where, in the sender's slot, the receiver's lane starts."""
        return (receiver - (receiver > sender)) % (self.size - 1) * self.lane_bytes

    def step(self) -> list[int]:
        """Publishes our slot and waits for all the others. Gives the addresses of the slots, by rank."""
        self.meet()
        return self._addresses[self.turn()]

    def turn(self) -> int:
        """Makes a step of the meeting that has just been. Gives the parity of the slots that it published."""
        parity = self._parity
        self._parity = parity ^ 1
        self.own_slot = self._addresses[parity ^ 1][self.index]
        return parity

    def slots_like(self, tensor: torch.Tensor) -> list[tuple[list[torch.Tensor], list[torch.Tensor]]]:
        """For each parity, the slots of the ranks before us and of those after us, in this tensor's form."""
        with torch.inference_mode(False):
            rows = [[self._view(tensor, at).view(tensor.shape) for at in row] for row in self._offsets]
        return [(row[: self.index], row[self.index + 1 :]) for row in rows]

    def published(self, own: torch.Tensor, *, in_lanes: bool) -> list[torch.Tensor]:
        """What each rank published in the last step, or sent us in its lane, as tensors like `own`."""
        key = (self._parity ^ 1, own.dtype, own.numel(), in_lanes)
        views = self._views.get(key)
        if views is None:
            if len(self._views) >= _CACHED_VIEWS:
                self._views.clear()
            starts = [at + in_lanes * self.lane(r, self.index) for r, at in enumerate(self._offsets[key[0]])]
            with torch.inference_mode(False):
                views = self._views[key] = [self._view(own, start) for start in starts]
        parts = views.copy()
        parts[self.index] = own
        return parts

    def meet(self) -> None:
        for semaphore in self._outgoing:
            self._post(semaphore)
        for semaphore in self._incoming:
            if self._try_wait(semaphore):
                self._wait(semaphore)

    def share_memory(self, nbytes: int) -> SharedMemory:
        if self.index:
            (offer,) = self._links.receive(self._positions[:1])
            return SharedMemory(offer.descriptors[0])
        segment = SharedMemory.create(nbytes, "commit")
        for position in self._positions[1:]:
            self._links.send(position, None, descriptors=[segment.descriptor])
        return segment

    def close(self) -> None:
        self._views.clear()
        self._segment.close()

    def swap(self, piece: bytes) -> list[bytes]:
        memory, slots = self._memory, self._message_offsets[self._message_parity]
        self._message_parity ^= 1
        framed, at = _LENGTH.pack(len(piece)) + piece, slots[self.index]
        if memory[at : at + len(framed)] != framed:  # writing it again would take it from the peers' caches
            memory[at : at + len(framed)] = framed
        self.meet()
        pieces = [piece] * self.size
        for peer in self._peers:
            at = slots[peer]
            if memory[at : at + len(framed)] != framed:
                pieces[peer] = memory[at + 4 : at + 4 + _LENGTH.unpack_from(memory, at)[0]]
        return pieces

    def _view(self, like: torch.Tensor, offset: int) -> torch.Tensor:
        return torch.frombuffer(self._segment.view, dtype=like.dtype, count=like.numel(), offset=offset)

    def _wait(self, semaphore: ctypes.c_void_p) -> None:
        """Spins for microseconds, offers the core to others for a millisecond, then sleeps."""
        try_wait = self._try_wait
        for _ in range(self._spins):
            if not try_wait(semaphore):
                return
        until = time.monotonic() + _YIELD_S
        while time.monotonic() < until:
            self._libc.sched_yield()
            if not try_wait(semaphore):
                return
        awaited = self._incoming.index(semaphore)
        while True:
            deadline = divmod(time.time_ns() + int(CHECK_INTERVAL_S * 1e9), 10**9)
            if not self._libc.sem_timedwait(semaphore, (ctypes.c_long * 2)(*deadline)):
                return
            if self._check is None:
                self._links.check(lambda: self._silent(awaited))
            else:
                self._check()

    def _silent(self, first: int) -> list[int]:
        """The group positions that have not signalled this step. Signals before `first` are consumed."""
        value, silent = ctypes.c_int(), []
        for peer, semaphore in zip(self._peers[first:], self._incoming[first:], strict=True):
            self._libc.sem_getvalue(semaphore, ctypes.byref(value))
            if value.value <= 0:
                silent.append(self._positions[peer])
        return silent
