"""A process's link to the coordinator."""

import contextlib
import itertools
import logging
import os
import queue
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import msgpack

from gradwire import errors
from gradwire._version import __version__
from gradwire.errors import DeadlineError, Error, PeerError, UsageError
from gradwire.job import Role, Settings
from gradwire.membership.channels import Channel, DirectChannel, WireChannel
from gradwire.membership.records import Crash, MemberRecord, list_ranks
from gradwire.membership.registry import Identity, Message

MAX_VALUE_BYTES = 8 << 20
_CANCEL_TIMEOUT_S = 10.0
_LEAVE_TIMEOUT_S = 5.0

Subscriber = Callable[[MemberRecord], None]
_log = logging.getLogger("gradwire")


class Member:
    """Joins on construction; use `membership.join` for the process's own. Thread-safe.

    Every call but `departure` is a round trip, and raises `PeerError` once the coordinator is gone.
    Values are msgpack data of at most 8 MB; tuples come back as lists.
    """

    def __init__(self, settings: Settings, info: Any = None) -> None:
        self.settings = settings
        # Set when the job is over or the coordinator is gone.
        self.ended = threading.Event()
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._request_ids = itertools.count()
        self._pending: dict[int, queue.SimpleQueue[Message | None]] = {}
        self._disconnected = False
        self._left = False
        self.has_crashed = False
        self._departures: dict[Identity, str] = {}
        self._notifier: _Notifier | None = None
        _check_value("info", info)
        channel = DirectChannel if settings.coordinator is None else WireChannel
        self._channel: Channel = channel(settings, self._deliver)
        try:
            self._join(info)
        except BaseException:
            self._channel.close()
            raise

    def _join(self, info: Any) -> None:
        settings = self.settings
        welcome = self._request(
            "join",
            settings.start_timeout_s,
            version=__version__,
            generation=settings.generation,
            role=settings.role.value,
            rank=settings.rank,
            workers=settings.workers,
            host=settings.host,
            node=settings.engine.node if settings.engine else "",
            pid=self._pid,
            info=info,
            address=settings.bind_address,
            dialled=settings.coordinator[0] if settings.coordinator else settings.bind_address,
        )
        _, servers, feeders = welcome["counts"]
        self.settings = replace(settings, rank=welcome["rank"], servers=servers, feeders=feeders)
        for role, rank, how in welcome["departures"]:
            self._departures.setdefault((Role(role), rank), how)
        if welcome["ended"]:
            self.ended.set()

    @property
    def generation(self) -> int:
        return self.settings.generation

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child's copy, which has no connection."""
        return self._pid != os.getpid()

    def put(self, key: str, value: Any) -> None:
        """Returns once the value is stored, so it outlives this process."""
        _check_value(key, value)
        self._request("put", key=key, value=value)

    def get(self, key: str, timeout_s: float | None = None, owner: Identity | None = None) -> Any:
        """Waits for the key. Raises `PeerError` if `owner`, who is to put it, ends without doing so."""
        packed_owner = owner and [Role(owner[0]).value, owner[1]]
        try:
            return self._request("get", timeout_s, key=key, owner=packed_owner)
        except DeadlineError:
            source = f" from {owner[0]} {owner[1]}" if owner else ""
            raise DeadlineError(f"{self.settings.label} waited {timeout_s:g} s for {key!r}{source}") from None

    def delete(self, key: str) -> None:
        self._request("delete", key=key)

    def add(self, key: str, amount: int) -> int:
        """Adds to a counter that starts at 0, atomically, and returns the sum."""
        return self._request("add", key=key, amount=amount)

    def describe(self, info: Any) -> None:
        """Replaces this member's `info`. Subscribers get its record again."""
        _check_value("info", info)
        self._request("describe", info=info)

    def members(self, role: Role) -> list[MemberRecord]:
        """All of a role that have joined, by rank. Those that have since ended have a `departure`."""
        return [MemberRecord.unpack(packed) for packed in self._request("members", role=Role(role).value)]

    def wait_for(self, role: Role, count: int, timeout_s: float | None) -> list[MemberRecord]:
        """`members`, once `count` have joined. Raises `PeerError` when too many ended without joining."""
        return [MemberRecord.unpack(packed) for packed in self._wait(role, count, timeout_s, "members") or ()]

    def take_place(self) -> None:
        """Waits for all workers, then completes `settings` with what only the coordinator can know."""
        place = self._wait(Role.WORKER, self.settings.workers, self.settings.start_timeout_s, "place")
        self.settings = replace(self.settings, **place)

    def departure(self, role: Role, rank: int) -> str | None:
        """How a process ended, in words that follow its label, or None. A local read.

        The news can trail the end of the process's other connections by half a second.
        """
        return self._departures.get((role, rank))

    def subscribe(self, callback: Subscriber) -> Callable[[], None]:
        """Calls back with a record for each join and departure, past ones first. Returns the undo.

        A departure's record has `departure` set. Callbacks share one thread, and may use this member.
        """
        with self._lock:
            first = self._notifier is None
            notifier = self._notifier = self._notifier or _Notifier()
        notifier.add(callback)
        if first:
            self._request("subscribe")
        return lambda: notifier.remove(callback)

    def report_exit(self, role: Role, rank: int, how: str) -> None:
        """Says how a child process ended, which the coordinator cannot see if it never joined."""
        self._request("report_exit", role=role.value, rank=rank, how=how)

    def leave(self, crash: Crash | None = None) -> None:
        """Tells the job that this process is ending. Never raises, and counts only once."""
        if not self._left and not self.is_inherited:
            self._left, self.has_crashed = True, crash is not None
            with contextlib.suppress(Error):
                self._request("leave", _LEAVE_TIMEOUT_S, crash=crash)

    def close(self) -> None:
        self._channel.close()

    def _wait(self, role: Role, count: int, timeout_s: float | None, answer: str) -> Any:
        try:
            return self._request("wait_for", timeout_s, role=Role(role).value, count=count, answer=answer)
        except DeadlineError:
            joined = self._request("members", _CANCEL_TIMEOUT_S, role=Role(role).value)
        missing = sorted(set(range(self.settings.counts[role])) - {packed[1] for packed in joined})
        raise DeadlineError(
            f"{self.settings.label} waited {timeout_s:g} s for {list_ranks(role, missing)} to join the job. "
            "Check that each was started, or raise GRADWIRE_START_TIMEOUT_S"
        )

    def _request(self, operation: str, timeout_s: float | None = None, **fields: Any) -> Any:
        if self.is_inherited:
            raise UsageError(f"a forked child of {self.settings.label} cannot take part in the job")
        request_id, replies = next(self._request_ids), queue.SimpleQueue[Message | None]()
        with self._lock:
            if self._disconnected:
                raise self._lost()
            self._pending[request_id] = replies
        try:
            self._channel.send({"op": operation, "id": request_id, **fields})
            try:
                reply = replies.get(timeout=None if timeout_s is None else max(timeout_s, 0))
            except queue.Empty:
                reply = self._cancel(operation, request_id, fields.get("key"), replies)
        except PeerError:
            raise self._lost() from None
        finally:
            self._pending.pop(request_id, None)
        if reply is None:
            raise self._lost()
        if "error" in reply:
            kind, message = reply["error"]
            raise getattr(errors, kind, Error)(f"{self.settings.label}: {message}")
        return reply["value"]

    def _cancel(
        self, operation: str, request_id: int, key: str | None, replies: "queue.SimpleQueue[Message | None]"
    ) -> Message | None:
        """The coordinator decides whether a wait ran out, so a short one still finds what is there."""
        if operation in ("get", "wait_for"):
            self._channel.send({"op": "cancel", "request": request_id, "key": key})
            with contextlib.suppress(queue.Empty):
                return replies.get(timeout=_CANCEL_TIMEOUT_S)
        raise DeadlineError(f"{self.settings.label}: the coordinator did not answer {operation!r} in time")

    def _lost(self) -> PeerError:
        engine = self.settings.engine
        host = "the launcher" if engine is None else "the scheduler" if engine.name == "dmlc" else "worker 0"
        return PeerError(
            f"{self.settings.label} lost the coordinator: {host}, which runs it, has ended or is cut off"
        )

    def _deliver(self, message: Message | None) -> None:
        if message is None:
            self._disconnect()
        elif "id" in message:
            if (replies := self._pending.get(message["id"])) is not None:
                replies.put(message)
        elif message["event"] == "ended":
            self.ended.set()
        else:
            self._learn([MemberRecord.unpack(packed) for packed in message["records"]])

    def _learn(self, records: list[MemberRecord]) -> None:
        for record in records:
            if record.departure is not None:
                self._departures.setdefault((record.role, record.rank), record.departure)
        if self._notifier is not None:
            self._notifier.publish(records)

    def _disconnect(self) -> None:
        engine = self.settings.engine
        if engine and engine.name != "dmlc" and self.departure(Role.WORKER, 0) is None:
            # The coordinator runs beside worker 0, so nobody is left to tell us.
            self._learn([MemberRecord(Role.WORKER, 0, "", 0, departure="ended without notice")])
        with self._lock:
            self._disconnected = True
            waiting = list(self._pending.values())
        for replies in waiting:
            replies.put(None)
        self.ended.set()


class _Notifier:
    """Runs callbacks in order, off the receiving thread. Its queue is bounded by the size of the job."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Subscriber, MemberRecord]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._callbacks: list[Subscriber] = []
        self._latest: dict[Identity, MemberRecord] = {}
        threading.Thread(target=self._run, name="gradwire-subscribers", daemon=True).start()

    def add(self, callback: Subscriber) -> None:
        with self._lock:
            self._callbacks.append(callback)
            for record in self._latest.values():
                self._calls.put((callback, record))

    def remove(self, callback: Subscriber) -> None:
        with self._lock, contextlib.suppress(ValueError):
            self._callbacks.remove(callback)

    def publish(self, records: list[MemberRecord]) -> None:
        with self._lock:
            for record in records:
                if self._latest.get((record.role, record.rank)) != record:
                    self._latest[record.role, record.rank] = record
                    for callback in self._callbacks:
                        self._calls.put((callback, record))

    def _run(self) -> None:
        while True:
            callback, record = self._calls.get()
            try:
                if callback in self._callbacks:
                    callback(record)
            except Exception:
                _log.exception("a subscriber failed on news of %s", record.label)


def _check_value(name: str, value: Any) -> None:
    try:
        size = len(msgpack.packb(value))
    except (TypeError, ValueError, OverflowError) as error:
        raise UsageError(f"the value for {name!r} is not plain data: {error}") from None
    if size > MAX_VALUE_BYTES:
        raise UsageError(f"the value for {name!r} has {size} bytes; the limit is {MAX_VALUE_BYTES}")
