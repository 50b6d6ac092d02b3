import os
import signal
import socket
import sys
import time

import pytest

from gradwire import PeerError, UsageError
from gradwire.job import Role, Settings
from gradwire.membership import join
from gradwire.membership.records import Crash
from gradwire.membership.rendezvous.stores import FolderStore, SocketStore
from tests.support.pool import Pool, WorkerDied


def test_a_forked_child_neither_disturbs_its_parent_nor_keeps_it_alive():
    def work():
        member = join(Settings.from_environment())
        if member.settings.rank == 0:
            member.get("forked")
            assert member.departure(Role.WORKER, 1) is None
            member.put("checked", True)
            return member.get("never", owner=(Role.WORKER, 1))
        if (child := os.fork()) == 0:
            with pytest.raises(UsageError, match="forked child"):
                member.put("k", 1)
            sys.exit(7)  # runs the exit handlers
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        if os.fork() == 0:
            time.sleep(600)
        member.put("forked", True)
        member.get("checked")
        os.kill(os.getpid(), signal.SIGKILL)

    # A shell that outlives the worker keeps the launcher from seeing its end, so only the socket tells.
    with Pool(through=["sh", "-c", '"$@"; sleep 600', "sh"]) as pool:
        survivor, victim = pool.outcomes(work)
    assert isinstance(victim, WorkerDied)
    assert isinstance(survivor, PeerError) and "worker 1 ended without notice" in str(survivor)


def test_joining_again_gives_the_same_member_with_the_new_options():
    def work():
        first = join(Settings.from_environment())
        os.environ["GRADWIRE_STALL_WARNING_S"] = "7"
        second = join(Settings.from_environment(), info="new")
        return first is second, second.settings.stall_warning_s, second.members(Role.WORKER)[0].info

    with Pool(workers=1) as pool:
        assert pool.run(work) == [(True, 7, "new")]


def test_an_invitation_in_a_folder_is_private_and_temporary(tmp_path):
    store = FolderStore(tmp_path / "new", "job")
    assert store.read() is None
    store.post(b"invitation")
    (file,) = (tmp_path / "new").iterdir()
    assert (store.read(), file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) == (
        b"invitation",
        0o600,
        0o700,
    )
    store.withdraw()
    assert not file.exists()


def test_rendezvous_stores_serve_and_believe_their_own_user_only(tmp_path, monkeypatch):
    socket_store, folder_store = SocketStore(f"test-{os.getpid()}"), FolderStore(tmp_path, "job")
    for store in (socket_store, folder_store):
        store.post(b"invitation")
        assert store.read() == b"invitation"
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)  # now the other end is somebody else
    for store in (socket_store, folder_store):
        with pytest.raises(PeerError, match="another user"):
            store.read()
    with socket.socket(socket.AF_UNIX) as caller:
        caller.connect(socket_store._address)
        assert caller.recv(100) == b""
    socket_store.withdraw()
    assert socket_store.read() is None


def test_a_crash_carries_a_hint_unless_it_follows_from_a_peers_loss():
    crash = Crash.of(IndexError("no rows"), "It held an empty share")
    assert crash.summary == "IndexError: no rows (It held an empty share)"
    assert crash.traceback.endswith("IndexError: no rows\nIt held an empty share\n")
    assert Crash.of(PeerError("gone"), "It held an empty share") == Crash.of(PeerError("gone"))
