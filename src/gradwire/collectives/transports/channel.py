"""Lock-step slots in shared memory, for the ranks of a group that are on one host.

Each rank has two slots, and all ranks take steps together: write your own slot, `step()`, read the others'.

Why that is safe: step n uses slot n % 2. A rank writes that slot again in step n + 2, so only after every
peer has signalled step n + 1, which a peer does after it has finished reading step n. Signals are POSIX
semaphores, one per ordered pair of ranks. They release and acquire memory on every processor, let a waiter
sleep in the kernel, and are not locks: a rank that dies holds nothing that the others need.
"""

import ctypes
import os
import struct
import time
from collections.abc import Sequence

import torch

from gradwire.collectives.directory import CHECK_INTERVAL_S
from gradwire.collectives.exchange import Exchange
from gradwire.collectives.links import Links
from gradwire.wire import SharedMemory

SLOT_BYTES = 512 << 10
_SEMAPHORE_BYTES = 128  # a cache line of its own, on processors that fetch lines in pairs too
_PAGE_BYTES = 4096
_LENGTH = struct.Struct("I")
_SPINS = 100
_YIELD_S = 1e-3
_CACHED_VIEWS = 512


def _semaphore_area_bytes(size: int) -> int:
    return -(-size * size * _SEMAPHORE_BYTES // _PAGE_BYTES) * _PAGE_BYTES


def create_segment(size: int) -> SharedMemory:
    """The memory for a channel among `size` ranks. Raises OSError where the system cannot provide it."""
    segment = SharedMemory.create(_semaphore_area_bytes(size) + 2 * size * SLOT_BYTES, "collectives")
    libc = ctypes.CDLL(None, use_errno=True)
    for pair in range(size * size):
        if libc.sem_init(ctypes.c_void_p(segment.address + pair * _SEMAPHORE_BYTES), 1, 0):
            raise OSError(ctypes.get_errno(), "this system has no semaphores between processes")
    return segment


class Channel(Exchange):
    """`team` lists the group positions that share `segment`; ranks here are indices into it."""

    def __init__(self, segment: SharedMemory, links: Links, team: Sequence[int]) -> None:
        self.size = size = len(team)
        self.index = index = team.index(links.position)
        self._segment, self._links, self._team = segment, links, team
        self._peers = [peer for peer in range(size) if peer != index]

        def semaphore(sender: int, receiver: int) -> ctypes.c_void_p:
            return ctypes.c_void_p(segment.address + (sender * size + receiver) * _SEMAPHORE_BYTES)

        self._outgoing = [semaphore(index, peer) for peer in self._peers]
        self._incoming = [semaphore(peer, index) for peer in self._peers]
        # Calls through PyDLL keep the interpreter lock; only those that wait give it up.
        quick, self._libc = ctypes.PyDLL(None), ctypes.CDLL(None)
        self._post, self._try_wait = quick.sem_post, quick.sem_trywait
        self._spins = _SPINS if links.directory.member.settings.local_size <= _usable_cores() else 0

        first = _semaphore_area_bytes(size)
        self._offsets = [[first + (2 * r + parity) * SLOT_BYTES for r in range(size)] for parity in (0, 1)]
        self._addresses = [[segment.address + offset for offset in row] for row in self._offsets]
        self._parity = 0
        self._views: dict[tuple[int, torch.dtype, int, int], list[torch.Tensor]] = {}
        self.own_slot = self._addresses[0][index]  # the address to write before the next step

    def step(self) -> list[int]:
        """Publishes our slot and waits for all the others. Gives the addresses of the slots, by rank."""
        for semaphore in self._outgoing:
            self._post(semaphore)
        for semaphore in self._incoming:
            if self._try_wait(semaphore):
                self._wait(semaphore)
        published = self._addresses[self._parity]
        self._parity ^= 1
        self.own_slot = self._addresses[self._parity][self.index]
        return published

    def published(self, dtype: torch.dtype, count: int, offset_bytes: int = 0) -> list[torch.Tensor]:
        """A new list of views of the slots that the last step published, by rank."""
        key = (self._parity ^ 1, dtype, count, offset_bytes)
        views = self._views.get(key)
        if views is None:
            if len(self._views) >= _CACHED_VIEWS:
                self._views.clear()
            with torch.inference_mode(False):
                views = self._views[key] = [
                    torch.frombuffer(self._segment.view, dtype=dtype, count=count, offset=slot + offset_bytes)
                    for slot in self._offsets[key[0]]
                ]
        return views.copy()

    def close(self) -> None:
        self._views.clear()
        self._segment.close()

    def _swap(self, piece: bytes) -> list[bytes]:
        memory, slots = self._segment.view, self._offsets[self._parity]
        own = slots[self.index]
        memory[own : own + 4 + len(piece)] = _LENGTH.pack(len(piece)) + piece
        self.step()
        return [bytes(memory[at + 4 : at + 4 + _LENGTH.unpack_from(memory, at)[0]]) for at in slots]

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
            self._links.check(lambda: self._silent(awaited))

    def _silent(self, first: int) -> list[int]:
        """The group positions that have not signalled this step. Signals before `first` are consumed."""
        value, silent = ctypes.c_int(), []
        for peer, semaphore in zip(self._peers[first:], self._incoming[first:], strict=True):
            self._libc.sem_getvalue(semaphore, ctypes.byref(value))
            if value.value <= 0:
                silent.append(self._team[peer])
        return silent


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
