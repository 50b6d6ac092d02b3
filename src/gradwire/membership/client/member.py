"""One process's view of the job, and all that it can ask of the coordinator."""

import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import msgpack

from gradwire import errors
from gradwire._version import __version__
from gradwire.errors import DeadlineError, Error, PeerError, UsageError
from gradwire.job import Role, Settings
from gradwire.membership.client.connection import CANCEL_TIMEOUT_S, WireConnection
from gradwire.membership.client.in_process import InProcessConnection
from gradwire.membership.client.subscriptions import Subscriptions
from gradwire.membership.client.termination import SigtermHandler
from gradwire.membership.protocol import CHECKPOINTED_STATUS, Generation, Identity, Message
from gradwire.membership.records import ORDERLY, Crash, MemberRecord, list_ranks
from gradwire.runtime.blocked import VERDICT_TIMEOUT_S, BlockedThreads
from gradwire.runtime.clock import POLL_S
from gradwire.runtime.context import context
from gradwire.runtime.spare import ELASTIC_FUNCTION, spare
from gradwire.runtime.stalls import EVERY_WORKER, Findings, Holdup, Stalls
from gradwire.runtime.threads import Background
from gradwire.runtime.waiting import Wait

_MAX_VALUE_BYTES = 8 << 20
_MAX_REPORT_BYTES = 64 << 10
_LEAVE_TIMEOUT_S = 5.0
# Spaces out the probes for a deadlock, each of which costs the coordinator three messages for every worker.
_PROBE_PAUSE_S_PER_WORKER = 0.001


class Member:
    """Joins on construction; use `membership.join` for the process's own. Thread-safe.

    One member lasts through all generations, and `settings` is replaced at each. A call is a round trip
    unless it says otherwise, and raises `PeerError` once the coordinator is gone. Attributes are local.
    Values are msgpack data of at most 8 MB; tuples come back as lists.
    """

    def __init__(self, settings: Settings, info: Any = None) -> None:
        self.settings = settings
        # Set when the job is over or the coordinator is gone.
        self.ended = threading.Event()
        # The training loop's own count. Heartbeats, `regroup` and a crash carry it.
        self.step: int | None = None
        # A replacement or a late joiner, until a generation includes it. Its place is provisional.
        self.is_newcomer = settings.is_newcomer
        # Why this generation cannot go on. Every wait for a peer must look at this.
        self.disruption: str | None = None
        # Stays set until the next generation. Workers agree on it at a commit, and all call `regroup`.
        self.resize_wanted = False
        self.has_crashed = False
        # While set, the report of an exception in this process carries this sentence on a likely cause.
        self.crash_hint: str | None = None
        # How many times the coordinator has found every worker blocked.
        self.deadlocks = 0
        self.termination = SigtermHandler(self._can_stop_at_a_commit)
        self._pid = os.getpid()
        self._left = self._is_in_loop = False
        self._subscribed: set[Role] = set()
        self._place: Message | None = None  # in the generation that is about to be announced
        self._dismissal: str | None = None
        self._flags: Message = {}
        self._departures: dict[Identity, str] = {}
        self._latest: Generation | None = None
        self._subscriptions = Subscriptions()
        self._blocked: BlockedThreads | None = None
        self._may_suspect_at = 0.0
        _check_value("info", info)
        self._connection = (
            InProcessConnection(settings, self._take_event)
            if settings.coordinator is None
            else WireConnection(settings, self._take_event, self._heartbeat)
        )
        try:
            self._connection.start()
            self._join(info)
        except BaseException:
            self._connection.close()
            raise

    def _join(self, info: Any) -> None:
        settings = self.settings
        self._request(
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
            process_id=settings.process_id,
            is_newcomer=settings.is_newcomer,
            info=info,
            address=settings.bind_address,
            dialled=settings.coordinator[0] if settings.coordinator else settings.bind_address,
        )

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
        self._use_store("put", key=key, value=value)

    def get(
        self,
        key: str,
        timeout_s: float | None = None,
        owner: Identity | None = None,
        on_wait: Callable[[], None] | None = None,
    ) -> Any:
        """Waits for the key. Raises `PeerError` if `owner`, who is to put it, ends without doing so."""
        packed_owner = owner and [Role(owner[0]).value, owner[1]]
        try:
            return self._use_store("get", timeout_s, on_wait=on_wait, key=key, owner=packed_owner)
        except DeadlineError:
            if timeout_s is None:
                raise  # from `on_wait`
            source = f" from {owner[0]} {owner[1]}" if owner else ""
            raise DeadlineError(f"{self.settings.label} waited {timeout_s:g} s for {key!r}{source}") from None

    def get_address(self, key: str, owner: Identity) -> Any:
        """`get`, for what a process puts in each generation. The stall timeout evicts one that never does."""
        wait = Wait.for_peers(self.settings)

        def on_wait() -> None:
            with contextlib.suppress(DeadlineError):  # where nobody can be evicted, the start timeout holds
                wait.check(lambda: f"the address of {owner[0]} {owner[1]}", Holdup([owner]))

        return self.get(key, self.settings.start_timeout_s, owner, on_wait)

    def delete(self, key: str) -> None:
        self._use_store("delete", key=key)

    def add(self, key: str, amount: int) -> int:
        """Adds to a counter that starts at 0, atomically, and returns the sum."""
        return self._use_store("add", key=key, amount=amount)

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

    def casualties(self) -> list[tuple[int, str]]:
        """The workers that have not ended in good order, and how, oldest first. A local read."""
        departures = self._departures.copy().items()
        return [(rank, how) for (role, rank), how in departures if role is Role.WORKER and how != ORDERLY]

    def expects_replacement(self, role: Role, rank: int) -> bool:
        """Whether a process that has ended may yet be replaced. A local read."""
        is_given_up = role is Role.FEEDER and rank in self._flags["lost_feeders"]
        return self.settings.elastic and not is_given_up and not self.ended.is_set()

    def subscribe(self, role: Role, callback: Callable[[MemberRecord], None]) -> Callable[[], None]:
        """Calls back with a record for each join and departure in a role, past ones first. Returns the undo.

        A departure's record has `departure` set. Callbacks share one thread, and may use this member.
        """
        undo = self._subscriptions.subscribe(role, callback)
        if role not in self._subscribed:
            self._subscribed.add(role)
            self._request("subscribe", role=role.value)
        return undo

    def on_generation(self, callback: Callable[[Generation], None]) -> Callable[[], None]:
        """Like `subscribe`, for each new generation and the latest past one. `settings` has changed by then.

        No worker's `regroup` returns before every server's callbacks have.
        """
        return self._subscriptions.subscribe("generations", callback)

    def enter_elastic(self, *, take_sigterm: bool = True) -> None:
        """From here on the job can recover from this worker's loss. May be repeated.

        With `take_sigterm`, that signal sets `stop_requested`, and the caller stops at its next commit.
        """
        spare.await_place(ELASTIC_FUNCTION)
        self._is_in_loop = True
        if take_sigterm:
            self.termination.take_over()
        self._request("enter", step=self.step, stops_at_commit=take_sigterm)

    def leave_elastic(self) -> None:
        """Waits until all workers leave the loop together. After a `PeerError` none has left."""
        # Without recovery, a limit here would only fail a job whose last worker has more to do.
        limit_s = self.settings.stall_timeout_s if self.settings.elastic else None
        wait = Wait.for_peers(replace(self.settings, stall_timeout_s=limit_s))

        def on_wait() -> None:
            wait.check(lambda: "the others to return from the elastic function", EVERY_WORKER)
            wait.blocked("the return from its elastic function")

        self._request("finish", on_wait=on_wait, step=self.step)
        self._is_in_loop = False
        self.termination.hand_back()

    def give_up(self) -> None:
        """Leaves the loop alone and at once, so that the error which follows ends the job. Never raises."""
        self._is_in_loop = False
        self.termination.hand_back()
        with contextlib.suppress(Error):
            self._request("give_up", _LEAVE_TIMEOUT_S)

    def regroup(self, report: Any, error: BaseException | None = None) -> Generation:
        """Waits for the next generation, in which every worker sees every `report`.

        `error` is what broke this one; None stands for a change of size, or for a newcomer. The launcher
        bounds the wait. Raises `SystemExit(0)` if the job goes on without this worker, and `PeerError` if
        it cannot go on.
        """
        if not self.settings.elastic:
            raise PeerError(
                f"{self.settings.label} cannot recover: start the job with `gradwire run --max-restarts R`"
            )
        _check_value("report", report, _MAX_REPORT_BYTES)
        crash = None if error is None else Crash.of(error, self.crash_hint)
        wait, generation = Wait.for_peers(self.settings), self.generation

        def on_wait() -> None:
            """A worker that is stuck would never come, and only the stall timeout can tell."""
            if not self.is_newcomer and self.generation == generation:
                with contextlib.suppress(DeadlineError):
                    wait.check(lambda: "the next generation", EVERY_WORKER)

        if not self._request("regroup", on_wait=on_wait, report=report, crash=crash, step=self.step):
            raise SystemExit(0)
        assert self._latest is not None, "the generation is announced before the reply"
        return self._latest

    @property
    def stop_requested(self) -> bool:
        """Whether SIGTERM has reached this or another process of the job."""
        return self.termination.was_received or self._flags["stop_requested"]

    def exit_stopped(self, saved: bool) -> NoReturn:
        """Ends this worker after a requested stop, with the status that says whether it can resume."""
        with contextlib.suppress(Error):
            self._request("heartbeat", _LEAVE_TIMEOUT_S, step=self.step, was_terminated=True)
        raise SystemExit(CHECKPOINTED_STATUS if saved else 128 + signal.SIGTERM)

    def speak_for(self, blocked: BlockedThreads) -> None:
        """Lets the coordinator look for deadlocks and stalls in this process. One member does this."""
        self._blocked, blocked.judge = blocked, self
        context.part(Stalls).investigator = self

    def complain(self, waiter: int | None, waited_s: float, limit_s: float | None) -> Findings:
        """See `Investigator`."""
        with contextlib.suppress(Error):
            fields: Message = {"waiter": waiter, "waited_s": waited_s, "limit_s": limit_s}
            return Findings(*self._request("complain", CANCEL_TIMEOUT_S, **fields))
        return Findings()

    def suspect_deadlock(self) -> None:
        """Says that a call is slow, once until the next probe. Waits for no reply, and never raises."""
        if time.monotonic() >= self._may_suspect_at and not self.is_inherited:
            self._may_suspect_at = math.inf
            self._notify({"op": "suspect_deadlock"})

    def accept_deadlock(self) -> None:
        """Returns once every thread that the deadlock holds has called this. Never raises."""
        with contextlib.suppress(Error):
            self._request("accept_deadlock", VERDICT_TIMEOUT_S)

    def report_exit(self, role: Role, rank: int, how: str) -> None:
        """Says how a child process ended, which the coordinator cannot see if it never joined."""
        self._request("report_exit", role=role.value, rank=rank, how=how)

    def leave(self, crash: Crash | None = None) -> None:
        """Tells the job that this process is ending. Never raises, and counts only once."""
        if not self._left and not self.is_inherited:
            self._left, self.has_crashed = True, crash is not None
            with contextlib.suppress(Error):
                self._request("leave", _LEAVE_TIMEOUT_S, crash=crash, step=self.step)

    def close(self) -> None:
        self._connection.close()

    def _wait(self, role: Role, count: int, timeout_s: float | None, answer: str) -> Any:
        try:
            return self._request("wait_for", timeout_s, role=Role(role).value, count=count, answer=answer)
        except DeadlineError:
            joined = self._request("members", CANCEL_TIMEOUT_S, role=Role(role).value)
        missing = sorted(set(range(self.settings.counts[role])) - {packed[1] for packed in joined})
        raise DeadlineError(
            f"{self.settings.label} waited {timeout_s:g} s for {list_ranks(role, missing)} to join the job. "
            "Check that each was started, or raise GRADWIRE_START_TIMEOUT_S"
        )

    def _request(
        self,
        operation: str,
        timeout_s: float | None = None,
        on_wait: Callable[[], None] | None = None,
        **fields: Any,
    ) -> Any:
        if self.is_inherited:
            raise UsageError(f"a forked child of {self.settings.label} cannot take part in the job")
        reply = self._connection.ask({"op": operation, **fields}, timeout_s, on_wait)
        if reply is None:
            raise self._lost()
        if "error" in reply:
            kind, message = reply["error"]
            raise getattr(errors, kind, Error)(f"{self.settings.label}: {message}")
        return reply["value"]

    def _notify(self, request: Message) -> None:
        with contextlib.suppress(Error):
            self._connection.send(request)

    def _use_store(self, operation: str, timeout_s: float | None = None, **fields: Any) -> Any:
        return self._request(operation, timeout_s, generation=self.generation, **fields)

    def _heartbeat(self) -> Message:
        return {"op": "heartbeat", "step": self.step, "was_terminated": self.termination.was_received}

    def _can_stop_at_a_commit(self) -> bool:
        is_looping = self._is_in_loop if self.settings.role is Role.WORKER else self._flags["is_looping"]
        return is_looping and not self.is_inherited

    def _lost(self) -> PeerError:
        label, engine = self.settings.label, self.settings.engine
        if self._dismissal is not None:
            return PeerError(f"{label} {self._dismissal}, and generation {self.generation} is closed to it")
        host = "the launcher" if engine is None else "the scheduler" if engine.name == "dmlc" else "worker 0"
        return PeerError(f"{label} lost the coordinator: {host}, which runs it, has ended or is cut off")

    def _take_event(self, event: Message | None) -> None:
        """All that changes the member's state runs here, on one thread, in the coordinator's order."""
        if event is None:
            self._disconnect()
        else:
            getattr(self, f"_on_{event['event']}")(event)

    def _on_welcome(self, event: Message) -> None:
        workers, servers, feeders = event["counts"]
        self.is_newcomer = not event["is_member"]
        self.settings = replace(
            self.settings,
            rank=event["rank"],
            generation=event["generation"],
            workers=self.settings.workers if self._is_waiting_worker else workers,
            servers=servers,
            feeders=feeders,
        )
        for role, rank, how in event["departures"]:
            if role == Role.FEEDER or not self.is_newcomer:
                self._departures[Role(role), rank] = how
        self._on_flags(event)
        if event["ended"]:
            self.ended.set()

    @property
    def _is_waiting_worker(self) -> bool:
        return self.is_newcomer and self.settings.role is Role.WORKER

    def _on_flags(self, event: Message) -> None:
        self._flags = event["flags"]
        if not self.is_newcomer:
            self.disruption, self.resize_wanted = self._flags["disruption"], self._flags["resize_wanted"]

    def _on_ended(self, event: Message) -> None:
        self.ended.set()

    def _on_probe(self, event: Message) -> None:
        runs_script = self.settings.role is Role.WORKER and not self._left
        report = self._blocked and self._blocked.report(event["number"], runs_script=runs_script)
        self._notify({"op": "report_waits", "number": event["number"], "report": report})
        self._may_suspect_at = time.monotonic() + max(
            POLL_S / 2, _PROBE_PAUSE_S_PER_WORKER * self.settings.workers
        )

    def _on_survey(self, event: Message) -> None:
        def answer() -> None:
            survey = context.part(Stalls).survey()
            self._notify({"op": "report_survey", "number": event["number"], "survey": survey})

        Background("stall", answer)

    def _on_deadlock(self, event: Message) -> None:
        assert self._blocked is not None, "a verdict follows a report"
        self.deadlocks += 1
        self._is_in_loop = False
        self._blocked.condemn(event["verdict"])

    def _on_dismissed(self, event: Message) -> None:
        self._dismissal = event["how"]

    def _on_records(self, event: Message) -> None:
        for packed in event["records"]:
            self._learn(MemberRecord.unpack(packed))

    def _on_place(self, event: Message) -> None:
        self._place = event["place"]

    def _on_generation(self, event: Message) -> None:
        generation, settings = Generation.unpack(event["generation"]), self.settings
        place, self._place = self._place, None
        if settings.role is Role.WORKER and place is None:  # retired, or still to join
            if self.is_newcomer:
                self.settings = replace(settings, generation=generation.number)
            return
        self.is_newcomer = self.is_newcomer and place is None
        self.settings = replace(
            settings, generation=generation.number, workers=len(generation.workers), **(place or {})
        )
        self._departures = {who: how for who, how in self._departures.items() if who[0] is Role.FEEDER}
        self._subscriptions.forget(Role.WORKER, range(generation.previous_size))
        self._subscriptions.forget(Role.SERVER, generation.replaced_servers)
        self._on_flags(event)
        self._latest, self._may_suspect_at = generation, 0.0
        self._subscriptions.publish("generations", None, generation)
        if settings.role is Role.SERVER:
            self._subscriptions.then(partial(self._notify, {"op": "switched", "number": generation.number}))

    def _learn(self, record: MemberRecord) -> None:
        identity = (record.role, record.rank)
        if record.departure is None and record.role is Role.FEEDER:
            self._departures.pop(identity, None)
        elif record.departure is not None:
            if self.is_newcomer and record.role is not Role.FEEDER:
                return  # of a generation that this process is not in
            self._departures.setdefault(identity, record.departure)
        self._subscriptions.publish(record.role, record.rank, record)

    def _disconnect(self) -> None:
        engine = self.settings.engine
        if engine and engine.name != "dmlc" and self.departure(Role.WORKER, 0) is None:
            # The coordinator runs beside worker 0, so nobody is left to tell us.
            self._learn(MemberRecord(Role.WORKER, 0, "", 0, departure="ended without notice"))
        if self.settings.elastic:
            self.disruption = self.disruption or str(self._lost())
        self._connection.fail_requests()
        self.ended.set()


def _check_value(name: str, value: Any, limit_bytes: int = _MAX_VALUE_BYTES) -> None:
    try:
        size = len(msgpack.packb(value))
    except (TypeError, ValueError, OverflowError) as error:
        raise UsageError(f"the value for {name!r} is not plain data: {error}") from None
    if size > limit_bytes:
        raise UsageError(f"the value for {name!r} has {size} bytes; the limit is {limit_bytes}")
