"""Sends CPU tensors from one rank of a group to another, apart from the group's rounds.

The sender makes an offer: a tag, a dtype and a shape. The receiver answers once it has a receive for that
tag, and only then do the bytes travel, straight into its tensor. A small tensor travels with the offer.
So a send ends only after its receive has begun, and both ends hear of a mismatch.

Each line to a peer has a thread that reads and another that writes. The reader never writes, so two ranks
that send to each other cannot both block on a full socket.
"""

import ctypes
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwire.collectives.mesh.directory import PeerDirectory
from gradwire.collectives.tensors import Form, fits, flatten, form, name_form, room_for, settle
from gradwire.errors import Error, MismatchError, PeerError, UsageError
from gradwire.job import Settings
from gradwire.runtime import blocked
from gradwire.runtime.stalls import EVERY_WORKER, Holdup
from gradwire.runtime.threads import Background, SerialExecutor
from gradwire.runtime.waiting import Wait
from gradwire.trace.meter import meter
from gradwire.wire import Connection

MAX_OUTSTANDING = 16384
_INLINE_BYTES = 16 << 10
_FRAME_BYTES = 256 << 20
_CLOSE_S = 3.0


class Transfer:
    """A send or a receive under way. Leave its tensor alone until `wait` has returned."""

    def __init__(
        self, settings: Settings, tensor: Tensor, peer: int | None, tag: int, limit_s: float, *, sends: bool
    ) -> None:
        self.tensor, self.tag, self.sends = tensor, tag, sends
        self.peer = peer  # a rank of the job; None until a receive from any rank has found its sender
        self.flat = flatten(tensor) if sends else room_for(tensor, "recv")
        self._settings, self._limit_s = settings, limit_s
        self._finished = threading.Event()
        self._error: Error | None = None

    def __str__(self) -> str:
        peer = "any rank" if self.peer is None else f"rank {self.peer}"
        return f"{'send to' if self.sends else 'recv from'} {peer} with tag {self.tag}"

    def done(self) -> bool:
        return self._finished.is_set()

    def wait(self, timeout_s: float | None = None) -> None:
        """Raises the transfer's error, if it has one. A `DeadlineError` leaves it under way."""
        if not self.done():
            started, remedy = time.monotonic(), "check that the other rank makes the matching call"
            stall = Wait.for_peers(self._settings)
            limit = Wait(self._settings.label, timeout_s=timeout_s or self._limit_s, remedy=remedy)
            while not self._finished.wait(min(stall.sleep_s, limit.sleep_s)):
                limit.check(lambda: f"its {self}")
                holdup = EVERY_WORKER if self.peer is None else Holdup.by_workers([self.peer])
                stall.check(lambda: f"its {self}", holdup)
                if timeout_s is None:
                    stall.blocked(str(self))
            meter.waited(started)
        if self._error is not None:
            raise self._error

    def pieces(self) -> list[Any]:
        """Its memory, cut into frames. Going through NumPy would fix the size of the storage for good."""
        address, nbytes = self.flat.data_ptr(), self.flat.nbytes
        starts = range(0, nbytes, _FRAME_BYTES)
        return [(ctypes.c_ubyte * min(_FRAME_BYTES, nbytes - at)).from_address(address + at) for at in starts]

    def finish(self, failure: Error | None) -> None:
        if failure is not None:
            self._error = type(failure)(f"{self._settings.label}: {self} failed: {failure}")
        self._finished.set()


class _Line:
    """To one peer. `sends` and `receives` are those that have a number, which the sender chooses."""

    connection: Connection | None = None
    sent: blocked.Line  # these two count frames once it is connected, so that a deadlock can be proved
    received: blocked.Line
    ending: Error | None = None
    is_lost = False  # whether it ended with no goodbye

    def __init__(self, peer: int) -> None:
        self.peer = peer
        self.writer = SerialExecutor("send")
        self.sends: dict[int, Transfer] = {}
        self.receives: dict[int, Transfer] = {}


class _Offer(NamedTuple):
    line: _Line
    number: int
    tag: int
    form: Form
    data: bytearray | None

    def suits(self, receive: Transfer) -> bool:
        return receive.tag == self.tag and receive.peer in (None, self.line.peer)


class Mailbox:
    """Transfers between two ranks with one tag pair in order. Any thread may call. Nothing here blocks."""

    def __init__(self, settings: Settings, directory: PeerDirectory, key: str, ranks: Sequence[int]) -> None:
        self._settings, self._directory, self._key = settings, directory, key
        self._peers = [rank for rank in ranks if rank != settings.rank]
        self._pid = os.getpid()
        self._numbers = count()
        self._is_closed = False

        # Guarded by `_lock`, as are the lines' transfers. Both lists have the oldest first.
        self._lock = threading.RLock()
        self._lines: dict[int, _Line] = {}
        self._unclaimed: list[_Offer] = []
        self._unmatched: list[Transfer] = []

    def send(self, tensor: Tensor, peer: int, tag: int, limit_s: float) -> Transfer:
        """`limit_s` bounds each wait that has no timeout of its own."""
        transfer = Transfer(self._settings, tensor, peer, tag, limit_s, sends=True)
        with self._lock:
            (line,) = self._lines_for(transfer)
            if line.ending is not None:
                transfer.finish(line.ending)
                return transfer
            number = next(self._numbers)
            line.sends[number] = transfer
            meter.moved_bytes += transfer.flat.nbytes
            payloads = transfer.pieces() if _is_small(transfer) else []
            self._post(line, [(("offer", number, tag, form(tensor)), payloads)])
        return transfer

    def receive(self, tensor: Tensor, peer: int | None, tag: int, limit_s: float) -> Transfer:
        """From any rank if `peer` is None."""
        transfer = Transfer(self._settings, tensor, peer, tag, limit_s, sends=False)
        with self._lock:
            self._lines_for(transfer)
            for index, offer in enumerate(self._unclaimed):
                if offer.suits(transfer):
                    self._answer(self._unclaimed.pop(index), transfer)
                    return transfer
            self._unmatched.append(transfer)
            self._fail_hopeless()
        return transfer

    def close(self) -> None:
        """Ends all transfers. Answers that are due still go out, so that the peers' sends end well."""
        with self._lock:
            if self._is_closed or self._pid != os.getpid():
                return
            self._is_closed = True
            lines = list(self._lines.values())
        wait([line.writer.submit(self._write, line, [(("goodbye",), [])]) for line in lines], _CLOSE_S)
        for line in lines:
            self._end(line, _closed())

    def _lines_for(self, transfer: Transfer) -> list[_Line]:
        label = self._settings.label
        if self._pid != os.getpid():
            raise UsageError(f"{label}: a forked process, such as a DataLoader's, cannot {transfer}")
        if self._is_closed:
            raise UsageError(f"{label} cannot {transfer}: {_closed()}")
        if transfer.peer is not None and transfer.peer not in self._peers:
            raise UsageError(f"{label} cannot {transfer}: its peers in this group are {self._peers}")
        if len(self._unmatched) + sum(len(line.sends) for line in self._lines.values()) >= MAX_OUTSTANDING:
            raise UsageError(f"{label}: {MAX_OUTSTANDING} transfers are outstanding; wait for some")
        peers = self._peers if transfer.peer is None else [transfer.peer]
        for peer in peers:
            if peer not in self._lines:
                line = self._lines[peer] = _Line(peer)
                line.writer.submit(self._connect, line)
        return [self._lines[peer] for peer in peers]

    def _check(self) -> None:
        if self._is_closed:
            raise _closed()
        if disruption := self._directory.member.disruption:
            raise PeerError(disruption)

    # On a line's writing thread

    def _connect(self, line: _Line) -> None:
        try:
            connection = self._directory.link(self._key, line.peer, self._check)
        except Error as error:
            self._end(line, error)
            return
        key, rank = f"{self._directory.prefix}/{self._key}", self._settings.rank
        line.sent = blocked.Line(f"{key}/{rank} to {line.peer}")
        line.received = blocked.Line(f"{key}/{line.peer} to {rank}")

        def check() -> None:
            self._check()
            line.received.awaited()

        connection.liveness_check = check
        line.connection = connection
        Background("recv", self._read, line, connection)

    def _post(
        self, line: _Line, frames: list[tuple[Any, list[Any]]], then: Callable[[], None] | None = None
    ) -> None:
        def write() -> None:
            if self._write(line, frames) and then is not None:
                then()

        line.writer.submit(write)

    def _write(self, line: _Line, frames: list[tuple[Any, list[Any]]]) -> bool:
        if line.connection is not None and line.ending is None:
            with suppress(Error):  # the reader finds out why, and ends the line's transfers
                for header, payloads in frames:
                    line.sent.messages += 1
                    line.connection.send(header, payloads)
                return True
        return False

    # On a line's reading thread

    def _read(self, line: _Line, connection: Connection) -> None:
        ending: Error = Error(f"the line to worker {line.peer} broke; see the log")
        try:
            while self._take_frame(line, connection):
                line.received.messages += 1
            ending = PeerError(f"worker {line.peer} has left the group")
        except Error:
            how = self._directory.departure(line.peer) or "died or cannot be reached"
            ending = PeerError(self._directory.member.disruption or f"worker {line.peer} {how}")
            line.is_lost = True
        finally:
            # After the writes that are queued: the peer may have left because the last of them arrived.
            line.writer.submit(self._end, line, ending)

    def _take_frame(self, line: _Line, connection: Connection) -> bool:
        (kind, *fields), sizes, _ = connection.receive_head()
        if kind == "offer":
            data = bytearray(sizes[0]) if sizes else None
            if data is not None:
                connection.receive_into(data)
            self._match(_Offer(line, fields[0], fields[1], fields[2], data))
        elif kind == "answer":
            self._deliver(line, *fields)
        elif kind == "data":
            number, index = fields
            receive = line.receives[number]  # keeps the memory alive, even if the line ends meanwhile
            pieces = receive.pieces()
            connection.receive_into(pieces[index])
            if index == len(pieces) - 1:
                self._finish(line.receives, number)
        return bool(kind != "goodbye")

    def _match(self, offer: _Offer) -> None:
        with self._lock:
            for index, receive in enumerate(self._unmatched):
                if offer.suits(receive):
                    self._answer(offer, self._unmatched.pop(index))
                    return
            self._unclaimed.append(offer)

    def _deliver(self, line: _Line, number: int, problem: str | None) -> None:
        send = line.sends.get(number)
        if send is None or problem or _is_small(send):
            self._finish(line.sends, number, problem)
        else:
            frames = [(("data", number, index), [piece]) for index, piece in enumerate(send.pieces())]
            self._post(line, frames, lambda: self._finish(line.sends, number))

    # On any thread

    def _answer(self, offer: _Offer, receive: Transfer) -> None:
        line, number, problem = offer.line, offer.number, None
        receive.peer, line.receives[number] = line.peer, receive
        if not fits(offer.form, form(receive.tensor)):
            problem = (
                f"rank {line.peer} sends {name_form(offer.form)}, where rank {self._settings.rank} "
                f"expects {name_form(form(receive.tensor))}. Make the calls agree."
            )
        elif offer.data is not None:
            ctypes.memmove(receive.flat.data_ptr(), bytes(offer.data), len(offer.data))

        def finish() -> None:
            """Only once the answer has left, since the script may exit as soon as its receive ends."""
            if problem or _is_small(receive):
                self._finish(line.receives, number, problem)

        self._post(line, [(("answer", number, problem), [])], finish)

    def _finish(self, transfers: dict[int, Transfer], number: int, problem: str | None = None) -> None:
        with self._lock:
            transfer = transfers.pop(number, None)
        if transfer is not None:
            if not (problem or transfer.sends):
                with torch.inference_mode():  # in which any tensor can be written
                    settle(transfer.tensor, transfer.flat)
            transfer.finish(MismatchError(problem) if problem else None)

    def _end(self, line: _Line, ending: Error) -> None:
        if line.connection is not None:
            line.connection.close()
            line.sent.close()
            line.received.close()
        with self._lock:
            line.ending = line.ending or (_closed() if self._is_closed else ending)
            for transfers in (line.sends, line.receives):
                while transfers:
                    transfers.popitem()[1].finish(line.ending)
            self._unclaimed = [offer for offer in self._unclaimed if offer.line is not line]
            self._fail_hopeless()

    def _fail_hopeless(self) -> None:
        """A receive from any rank ends when all have left, or as soon as one has died."""
        if not any(line.ending for line in self._lines.values()):
            return
        for receive in self._unmatched.copy():
            lines = [line for line in self._lines.values() if receive.peer in (None, line.peer)]
            deaths = [line.ending for line in lines if line.ending and line.is_lost]
            if deaths or all(line.ending for line in lines):
                self._unmatched.remove(receive)
                receive.finish(deaths[0] if deaths else lines[0].ending)


def _is_small(transfer: Transfer) -> bool:
    return transfer.flat.nbytes <= _INLINE_BYTES


def _closed() -> UsageError:
    return UsageError("the group has been shut down; make it again")
