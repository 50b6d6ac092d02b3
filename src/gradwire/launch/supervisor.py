"""Runs a job from start to end, and says what went wrong first."""

import contextlib
import os
import queue
import signal
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

from gradwire.errors import UsageError
from gradwire.job import Role, Settings
from gradwire.launch.agent import Message
from gradwire.launch.agents import Agents, HostAgent
from gradwire.launch.cluster import Cluster
from gradwire.launch.engines import choose_cluster
from gradwire.launch.failure import JobError, Process, explain, first_cause
from gradwire.launch.orders import is_foreground, start_order
from gradwire.launch.output import Console, Source
from gradwire.launch.spec import JobSpec
from gradwire.membership import Coordinator
from gradwire.membership.companions import FAREWELL_S
from gradwire.membership.network import ALL_INTERFACES, own_addresses
from gradwire.membership.records import Crash
from gradwire.membership.registry import Identity
from gradwire.wire import Connection

# After a failure, the others get this long to notice it and to end in their own way.
_NOTICE_S = 1.0
# How long to look for the cause while only follow-on errors are known.
_INQUIRY_S = 5.0


def run_job(spec: JobSpec, *, handle_signals: bool = False) -> None:
    """Blocks until the job has ended and no process is left. Raises `JobError` unless it succeeded.

    A command line program passes `handle_signals`, so that SIGTERM and SIGHUP reach the workers as
    Ctrl-C does. Without it they end this process, and the agents kill the job.
    """
    job = Job(spec)
    with forward_signals(job) if handle_signals else contextlib.nullcontext():
        job.run()


@contextlib.contextmanager
def forward_signals(job: "Job") -> Iterator[None]:
    previous = {}
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                previous[number] = signal.signal(number, lambda received, _: job.interrupt(received))
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class Job:
    """One run of a spec. `on_guest` is the coordinator's. The job closes its cluster."""

    def __init__(
        self,
        spec: JobSpec,
        *,
        cluster: Cluster | None = None,
        on_guest: Callable[[Connection, Message], None] | None = None,
    ) -> None:
        if not spec.command:
            raise UsageError("a job needs a command for its workers to run")
        options = Settings.options_from_environment({**os.environ, **spec.environment})
        self._settings = replace(
            options,
            interface=spec.interface or options.interface,
            start_timeout_s=spec.start_timeout_s or options.start_timeout_s,
        )
        self._spec = spec
        self._cluster = cluster or choose_cluster(spec)
        self._on_guest = on_guest
        self.processes = [Process(slot) for slot in self._cluster.slots]
        self._by_identity = {(p.slot.role, p.slot.rank): p for p in self.processes}
        self._ids = {process: process_id for process_id, process in enumerate(self.processes)}
        self._console = Console()
        self._agents = Agents(self._relay_output)
        self._running = {role: {p for p in self.processes if p.slot.role is role} for role in Role}
        self._signals: list[int] = []
        self._has_failed = False
        self._keyboard_interrupt = False

    def interrupt(self, number: int = signal.SIGTERM) -> None:
        """Pass a signal to the workers, and kill what outlasts `stop_timeout_s` or a second call.

        Safe from any thread, and from a signal handler.
        """
        self._agents.reports.put((None, {"kind": "signal", "number": number}))

    def run(self) -> None:
        """See `run_job`."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._cluster.close)
            for process in self.processes:
                self._open_output(process, stack)
            addresses = self._open_coordinator(stack)
            stack.callback(self._agents.close)
            stdin = self._share_stdin(stack)
            self._bring_up_agents(addresses, stdin)
            self._start(self.processes, stdin)
            self._supervise()
        if self._keyboard_interrupt:
            raise KeyboardInterrupt
        if self._has_failed:
            raise explain(self.processes)
        if self._signals:
            raise JobError(
                f"the job was stopped by {signal.Signals(self._signals[0]).name}", 128 + self._signals[0]
            )

    def _open_output(self, process: Process, stack: contextlib.ExitStack) -> None:
        spec, slot = self._spec, process.slot
        for stream in ("stdout", "stderr"):
            copy = spec.output_file(slot, stream) if spec.output_file else None
            prefix = partial(spec.prefix, slot, stream)
            source = Source(self._console, stream, prefix, live=is_foreground(slot), copy=copy)
            process.sources[stream] = source
            stack.callback(source.close)
            stack.callback(source.finish)

    def _open_coordinator(self, stack: contextlib.ExitStack) -> list[str]:
        """Returns the addresses that other hosts may try. A job on this machine alone has none."""
        addresses, address = [], "127.0.0.1"
        if not all(map(self._cluster.is_here, {slot.host for slot in self._cluster.slots})):
            interface = self._settings.interface
            addresses = (not interface and self._cluster.addresses) or own_addresses(interface)
            addresses = addresses[:1] if interface else addresses
            address = addresses[0] if len(addresses) == 1 else ALL_INTERFACES
        counts = {role: len(self._running[role]) for role in Role}
        self._coordinator = stack.enter_context(
            Coordinator(
                self._settings.secret,
                counts,
                address=address,
                supervised=True,
                on_leave=self._hear_leave,
                on_guest=self._on_guest,
            )
        )
        self._settings = replace(
            self._settings,
            workers=counts[Role.WORKER],
            servers=counts[Role.SERVER],
            feeders=counts[Role.FEEDER],
            coordinator=list(self._coordinator.endpoint),
        )
        return addresses

    def _share_stdin(self, stack: contextlib.ExitStack) -> int | None:
        if self._spec.share_stdin:
            with contextlib.suppress(OSError):
                stdin = os.dup(0)
                stack.callback(os.close, stdin)
                return stdin
        return None

    def _bring_up_agents(self, addresses: list[str], stdin: int | None) -> None:
        """Nothing starts anywhere until every host has answered, so a bad host costs no clean-up."""
        deadline = time.monotonic() + self._settings.start_timeout_s
        self._agents.open(self._cluster, stdin)
        self._agents.greet(deadline)
        if addresses:
            port, settings = self._coordinator.endpoint.port, self._settings
            self._agents.find_routes(addresses, port, settings.secret, settings.interface, deadline)

    def _start(self, processes: Iterable[Process], stdin: int | None) -> None:
        on_host: dict[str, Counter[Role]] = defaultdict(Counter)
        for slot in self._cluster.slots:
            on_host[slot.host][slot.role] += 1
        job = replace(self._settings, generation=self._coordinator.generation)
        for process in processes:
            slot, agent = process.slot, self._agents.by_host[process.slot.host]
            order = start_order(self._spec, self._cluster, job, slot, agent, on_host[slot.host], stdin)
            agent.order("start", id=self._ids[process], **order)

    def _supervise(self) -> None:
        workers, servers = self._running[Role.WORKER], self._running[Role.SERVER]
        self._wait(
            None, lambda: not workers or self._signals or (self._has_failed and self._spec.stop_on_failure)
        )
        if self._signals:
            self._stop(self._signals[0], list(workers))
        elif workers:
            self._wait(_INQUIRY_S, lambda: self._signals or first_cause(self.processes))
            self._wait(_NOTICE_S, lambda: self._signals or not workers)
        if not self._has_failed and not self._signals:
            self._wait(FAREWELL_S[Role.SERVER], lambda: self._signals or not servers)
            self._wait(FAREWELL_S[Role.FEEDER], lambda: self._signals or not self._running[Role.FEEDER])
        if workers and not self._signals:
            # Those who have said that they are leaving may finish doing so.
            self._stop(signal.SIGTERM, [p for p in self._all_running() if p.ended_at is None])
        self._signal(signal.SIGKILL, self._all_running())

    def _all_running(self) -> list[Process]:
        return [process for role in Role for process in self._running[role]]

    def _stop(self, number: int, processes: list[Process]) -> None:
        seen = len(self._signals)
        self._signal(number, processes)
        workers, servers = self._running[Role.WORKER], self._running[Role.SERVER]
        self._wait(self._spec.stop_timeout_s, lambda: len(self._signals) > seen or not (workers or servers))

    def _signal(self, number: int, processes: list[Process]) -> None:
        ids = defaultdict(list)
        for process in processes:
            process.stopped = process.stopped or process.ended_at is None
            ids[process.slot.host].append(self._ids[process])
        for host, on_host in ids.items():
            self._agents.by_host[host].order("signal", ids=on_host, number=int(number))

    def _wait(self, timeout_s: float | None, until: Callable[[], object]) -> None:
        """Take reports until a condition holds. Without a deadline, lost links are the liveness check."""
        deadline = time.monotonic() + (timeout_s or 0)
        while not until() and (timeout_s is None or time.monotonic() < deadline):
            try:
                agent, report = self._agents.reports.get(timeout=0.1)
            except queue.Empty:
                continue
            except KeyboardInterrupt:
                self._keyboard_interrupt = True
                self._signals.append(signal.SIGINT)
            else:
                self._take(agent, report)

    def _take(self, agent: HostAgent | None, report: Message) -> None:
        kind = report["kind"]
        if kind == "signal":
            self._signals.append(report["number"])
        elif kind == "started":
            self.processes[report["id"]].pid = report["pid"]
        elif kind == "leave":
            process = self._by_identity[report["identity"]]
            process.crash = report["crash"]
            self._note_end(process)
        elif kind == "exit":
            self._note_exit(self.processes[report["id"]], report["returncode"], report["how"])
        elif agent is not None:
            for process in self._all_running():
                if process.slot.host == agent.name:
                    self._note_exit(process, 1, f"was lost with its host's connection: {report['message']}")

    def _note_exit(self, process: Process, returncode: int, how: str | None) -> None:
        slot = process.slot
        if slot.role is Role.SERVER and not returncode and not self._coordinator.ended.wait(0.5):
            returncode, how = 1, "exited before the workers had finished"
        process.returncode, process.how = returncode, how
        self._running[slot.role].discard(process)
        self._coordinator.report_exit(slot.role, slot.rank, process.account)
        self._note_end(process)
        if slot.role is Role.FEEDER and process.has_failed and not self._coordinator.ended.is_set():
            self._console.note(f"{slot.label} on {slot.host} {process.account}; the job goes on without it")

    def _note_end(self, process: Process) -> None:
        process.ended_at = process.ended_at or time.monotonic()
        if process.has_failed and process.slot.role is not Role.FEEDER and not self._signals:
            self._has_failed = True

    def _hear_leave(self, identity: Identity, crash: Crash | None) -> None:
        self._agents.reports.put((None, {"kind": "leave", "identity": identity, "crash": crash}))

    def _relay_output(self, report: Message) -> None:
        was_broken = self._console.is_broken
        self.processes[report["id"]].sources[report["stream"]].feed(report["data"].encode("latin-1"))
        if self._console.is_broken and not was_broken:  # as in `gradwire run ... | head`
            self.interrupt(signal.SIGTERM)
