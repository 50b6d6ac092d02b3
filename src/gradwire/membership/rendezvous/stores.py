"""Places where the coordinator's process posts an invitation for the others to read.

An invitation says where the coordinator listens and, unless the user supplied it, holds the job's
secret. So who can read a store decides who can join the job: docs/security.md goes through them.
"""

import contextlib
import hashlib
import os
import select
import socket
import struct
import sys
import time
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol

from gradwire.errors import Error, PeerError
from gradwire.job import Settings
from gradwire.job.engines import Engine
from gradwire.runtime.context import context
from gradwire.runtime.threads import Background
from gradwire.runtime.waiting import Wait
from gradwire.wire.forks import close_in_children

_MAX_INVITATION_BYTES = 1 << 16
_ANSWER_TIMEOUT_S = 10.0
# Worker 0 waits this long for a worker of its own host, before it opens a port for those of others.
_NEIGHBOUR_WAIT_S = 10.0


class RendezvousStore(Protocol):
    # Completes "found no invitation ...", with the remedy.
    whereabouts: str

    def post(self, invitation: bytes) -> None: ...

    def read(self) -> bytes | None:
        """None if nothing is there yet."""

    def withdraw(self) -> None:
        """Called by the poster once everybody has joined, or it has given up."""


def choose_store(settings: Settings, engine: Engine) -> RendezvousStore:
    """The most private channel that the engine offers. All processes of a job choose alike."""
    name = _name_of(engine)
    if engine.one_host and sys.platform == "linux":
        return SocketStore(name)
    if engine.name == "torchrun" and not engine.one_host:
        return TorchrunStore(settings, engine)
    if engine.has_pmix:
        from gradwire.membership.rendezvous.pmix import PmixStore

        if (store := PmixStore.connect(settings.start_timeout_s)) is not None:
            return store
    return FolderStore(Path(engine.folder), name)


def has_only_neighbours(settings: Settings, engine: Engine) -> bool:
    """Worker 0's MASTER_ADDR is loopback, but the others' may not be. The first to call decides."""
    others = ", ".join(map(str, range(1, min(settings.workers, 9)))) + " and more" * (settings.workers > 9)
    wait = Wait(
        f"{settings.label} on {settings.host}",
        timeout_s=settings.start_timeout_s,
        remedy="check that each was started, or raise GRADWIRE_START_TIMEOUT_S",
    )
    opens_at, port = time.monotonic() + min(_NEIGHBOUR_WAIT_S, settings.start_timeout_s / 2), None
    with SocketStore(_name_of(engine)).listen() as listener:
        poller = select.poll()
        poller.register(listener, select.POLLIN)
        while not poller.poll(50):
            wait.check(lambda: f"worker{'s' * (settings.workers > 2)} {others} to join")
            if port is None and time.monotonic() > opens_at:
                opens_at = float("inf")
                with contextlib.suppress(PeerError):  # a job on one host does not need that port
                    port = TorchrunStore(settings, engine)
            if port is not None and port.has_reader():
                return False
    if port is not None:
        port.close()
    return True


def _name_of(engine: Engine) -> str:
    return hashlib.sha256(os.fsencode(f"{engine.name}:{engine.job_id}")).hexdigest()[:32]


class SocketStore:
    """For one host: an abstract Unix socket, on which the kernel vouches for the user at each end."""

    whereabouts = "on this host. Check that it was started, as the same user"

    def __init__(self, name: str) -> None:
        self._address = f"\0gradwire-invitation-{os.geteuid()}-{name}"

    def listen(self) -> socket.socket:
        listener = close_in_children(socket.socket(socket.AF_UNIX))
        try:
            listener.bind(self._address)
        except OSError:
            listener.close()
            raise Error(
                "another job on this host has the same address and port; give this one its own"
            ) from None
        listener.listen(4096)
        return listener

    def post(self, invitation: bytes) -> None:
        self._socket = self.listen()
        Background("invitation", self._hand_out, invitation)

    def _hand_out(self, invitation: bytes) -> None:
        with contextlib.suppress(OSError):  # withdrawn
            while True:
                with self._socket.accept()[0] as caller, contextlib.suppress(OSError):
                    if _is_our_user(caller):
                        caller.sendall(invitation)

    def read(self) -> bytes | None:
        with socket.socket(socket.AF_UNIX) as sock, contextlib.suppress(OSError):
            sock.settimeout(_ANSWER_TIMEOUT_S)
            sock.connect(self._address)
            if not _is_our_user(sock):
                raise PeerError("another user's process holds this job's meeting place; use another port")
            with sock.makefile("rb") as stream:
                return stream.read(_MAX_INVITATION_BYTES) or None
        return None

    def withdraw(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()


def _is_our_user(sock: socket.socket) -> bool:
    credentials = struct.Struct("iII")
    _, user, _ = credentials.unpack(sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size))
    return bool(user == os.geteuid())


class FolderStore:
    """A file that only its owner can read, in a folder that all hosts share."""

    def __init__(self, folder: Path, name: str) -> None:
        self._path = folder / f"invitation-{name}"
        self.whereabouts = (
            f"in {folder}. If the hosts do not share that folder, "
            "set GRADWIRE_RENDEZVOUS_DIR to one that they do"
        )

    def post(self, invitation: bytes) -> None:
        draft = self._path.with_suffix(f".{os.urandom(8).hex()}")
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(invitation)
            draft.replace(self._path)
        except OSError as error:
            raise Error(
                f"cannot write to {self._path.parent} ({error.strerror}): "
                "set GRADWIRE_RENDEZVOUS_DIR to a folder that all hosts share"
            ) from None

    def read(self) -> bytes | None:
        try:
            # NFS remembers for up to a minute that a name was missing, unless the folder is opened again.
            os.close(os.open(self._path.parent, os.O_RDONLY))
            with self._path.open("rb") as file:
                if os.fstat(file.fileno()).st_uid != os.geteuid():
                    raise PeerError(f"{self._path} belongs to another user; use a folder of your own")
                return file.read(_MAX_INVITATION_BYTES)
        except OSError:
            return None

    def withdraw(self) -> None:
        self._path.unlink(missing_ok=True)


class _ServedStores(list[Any]):
    """Kept for the life of worker 0, since the script's other ranks may be connected to them already."""


class TorchrunStore:
    """The store at MASTER_ADDR, which the script's own `torch.distributed` may use too."""

    _KEY, _READER_KEY = "gradwire/invitation", "gradwire/reader"

    def __init__(self, settings: Settings, engine: Engine) -> None:
        from torch.distributed import TCPStore

        assert engine.address is not None
        host, port = engine.address
        self.whereabouts = f"in torch's store at {host}:{port}. Check that it was started"
        serves = settings.rank == 0 and not engine.agent_store
        timeout = timedelta(seconds=settings.start_timeout_s)
        try:
            self._store = TCPStore(
                host, port, None, serves, timeout, wait_for_workers=False, multi_tenant=True
            )
        except RuntimeError as error:
            raise PeerError(
                f"{settings.label} on {settings.host} cannot use {host}:{port}: {error}"
            ) from None
        if serves:
            context.part(_ServedStores).append(self._store)

    def post(self, invitation: bytes) -> None:
        self._store.set(self._KEY, invitation.decode())

    def read(self) -> bytes | None:
        try:
            self._store.set(self._READER_KEY, "")
            return self._store.get(self._KEY) if self._store.check([self._KEY]) else None
        except RuntimeError as error:
            raise PeerError(f"worker 0's host has gone, with torch's store: {error}") from None

    def withdraw(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._store.delete_key(self._KEY)

    def has_reader(self) -> bool:
        return bool(self._store.check([self._READER_KEY]))

    def close(self) -> None:
        """For a store that nobody has come to."""
        with contextlib.suppress(ValueError):
            context.part(_ServedStores).remove(self._store)
