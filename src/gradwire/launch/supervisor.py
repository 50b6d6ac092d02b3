"""Runs a job from start to end, and says what went wrong first."""

import contextlib
import os
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from gradwire.errors import UsageError
from gradwire.job import Role
from gradwire.launch.agents import Agents, HostAgent
from gradwire.launch.clusters.base import Cluster
from gradwire.launch.clusters.selection import choose_cluster
from gradwire.launch.elastic.recovery import RecoveryController
from gradwire.launch.errors import JobError
from gradwire.launch.failure import explain, first_cause, first_failure
from gradwire.launch.output import Console
from gradwire.launch.processes import Process, ProcessTable
from gradwire.launch.progress import ProgressMonitor
from gradwire.launch.protocol import Message
from gradwire.launch.spec import CHECKPOINT_TIMEOUT_S, STOP_TIMEOUT_S, JobSpec
from gradwire.launch.watchdog import Watchdog
from gradwire.membership.coordinator.server import Coordinator
from gradwire.membership.network import listen_address
from gradwire.membership.protocol import CHECKPOINTED_STATUS, EXIT_GRACE_S
from gradwire.membership.status import advertised
from gradwire.runtime import clock
from gradwire.wire import Connection

# After a failure, the others get this long to notice it and to end in their own way.
_NOTICE_S = 1.0
# How long to look for the cause while only follow-on errors are known.
_INQUIRY_S = 5.0
_STOPPED_STATUSES = (CHECKPOINTED_STATUS, 128 + signal.SIGTERM)


def run_job(spec: JobSpec, *, cluster: Cluster | None = None, handle_signals: bool = False) -> None:
    """Blocks until the job has ended and no process is left. Raises `JobError` unless it succeeded.

    A command line program passes `handle_signals`, so that SIGTERM and SIGHUP reach the workers as
    Ctrl-C does. Without it they end this process, and the agents kill the job.
    """
    job = Job(spec, cluster=cluster)
    with _forward_signals(job) if handle_signals else contextlib.nullcontext():
        job.run()


@contextlib.contextmanager
def _forward_signals(job: "Job") -> Iterator[None]:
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
        self._console = Console()
        self._monitor = ProgressMonitor(self._console, spec.environment)
        self._spec = spec = replace(spec, environment={**spec.environment, **self._monitor.environment})
        self._cluster = cluster or choose_cluster(spec)
        try:
            settings = spec.settings(self._cluster.slots)
        except UsageError:
            self._cluster.close()
            raise
        self._on_guest = on_guest
        self._table = ProcessTable(spec, self._cluster, settings, self._console)
        self.processes = self._table.processes
        for slot in self._cluster.slots:
            self._table.add(slot)
        self._first_workers = list(self._table.running[Role.WORKER].values())
        self._agents = Agents(self._cluster, self._relay_output, settings.evict_after_s)
        self._recovery: RecoveryController | None = None
        self._watchdog: Watchdog | None = None
        self._signals: list[int] = []
        # Whether the workers know that they are to stop at their next commit.
        self._is_checkpointing = False
        self._has_failed = False
        self._keyboard_interrupt = False

    @property
    def workers(self) -> list[Process]:
        """Those of the latest generation, by rank."""
        return self._recovery.members if self._recovery else self._first_workers

    def interrupt(self, number: int = signal.SIGTERM) -> None:
        """Pass a signal to the workers, and kill what outlasts `stop_timeout_s` or a second call.

        Safe from any thread, and from a signal handler.
        """
        self._agents.reports.put((None, {"kind": "signal", "number": number}))

    def run(self) -> None:
        """See `run_job`."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._cluster.close)
            stack.enter_context(self._monitor)
            stack.callback(lambda: list(map(self._table.close_output, self.processes)))
            for process in self.processes:
                self._table.open_output(process)
            addresses = self._open_coordinator(stack)
            stack.callback(self._agents.close)
            self._share_stdin(stack)
            self._agents.start(
                self._table.stdin, self._table.settings, addresses, self._coordinator.endpoint.port
            )
            self._table.start_all(self._agents, generation=0, restarts=0)
            self._open_guards(stack)
            self._supervise()
            while self._start_over():
                self._supervise()
        self._conclude()

    def _start_over(self) -> bool:
        """After a failure has stopped a job that could not recover in place. True if it is to run again."""
        recovery = self._recovery
        if recovery is None or not self._has_failed or not recovery.can_start_over():
            return False
        # Their successors need their GPUs' memory, and may write the same files.
        self._wait(STOP_TIMEOUT_S, lambda: not self._table.all_running())
        if self._signals:
            return False
        recovery.start_over(first_cause(self.processes) or first_failure(self.processes))
        self._has_failed = False
        return True

    def _conclude(self) -> None:
        statuses = {worker.returncode for worker in self.workers if not worker.is_dismissed}
        if self._keyboard_interrupt:
            raise KeyboardInterrupt
        if self._has_failed:
            raise explain(self.processes, self._recovery.verdict if self._recovery else None)
        if (self._is_checkpointing or signal.SIGTERM in self._signals) and CHECKPOINTED_STATUS in statuses:
            message = "the job was stopped by SIGTERM, and saved a checkpoint. The same command resumes it"
            raise JobError(message, CHECKPOINTED_STATUS)
        if self._is_checkpointing and statuses == {0}:
            return  # the training ended before its next commit
        if self._signals or self._is_checkpointing:
            number = self._signals[0] if self._signals else signal.SIGTERM
            unsaved = ", and saved no checkpoint" if self._is_checkpointing else ""
            raise JobError(f"the job was stopped by {signal.Signals(number).name}{unsaved}", 128 + number)

    def _open_coordinator(self, stack: contextlib.ExitStack) -> list[str]:
        """Returns the addresses that other hosts may try. A job on this machine alone has none."""
        settings = self._table.settings
        addresses = self._cluster.coordinator_addresses(settings.interface, is_elastic=settings.elastic)
        counts = {role: len(self._table.running[role]) for role in Role}
        self._coordinator = stack.enter_context(
            Coordinator(
                settings.secret,
                counts,
                address=listen_address(addresses),
                supervised=True,
                evict_after_s=settings.evict_after_s,
                on_news=lambda news: self._agents.reports.put((None, news)),
                on_guest=self._on_guest,
            )
        )
        stack.enter_context(advertised(self._coordinator.endpoint, settings.secret, self._spec.command))
        self._monitor.watch(self._coordinator.peek)
        self._table.settings = replace(
            settings,
            first_size=counts[Role.WORKER],
            servers=counts[Role.SERVER],
            feeders=counts[Role.FEEDER],
            coordinator=list(self._coordinator.endpoint),
        )
        return addresses

    def _share_stdin(self, stack: contextlib.ExitStack) -> None:
        if self._spec.share_stdin:
            with contextlib.suppress(OSError):
                self._table.stdin = os.dup(0)
                stack.callback(os.close, self._table.stdin)

    def _open_guards(self, stack: contextlib.ExitStack) -> None:
        spec, table, coordinator = self._spec, self._table, self._coordinator
        if spec.is_elastic:
            self._recovery = RecoveryController(
                spec, self._cluster, table, self._agents, coordinator, self._console.note
            )
            stack.callback(self._recovery.close)
        if spec.eviction_limit_s is not None:
            self._watchdog = Watchdog(table, coordinator, spec.eviction_limit_s)

    def _has_work(self) -> bool:
        """Newcomers and retired workers do not count: the job does not wait for them."""
        is_recovering = self._recovery is not None and self._recovery.is_pending
        return is_recovering or any(
            not worker.is_newcomer and not worker.is_dismissed
            for worker in self._table.running[Role.WORKER].values()
        )

    def _supervise(self) -> None:
        table = self._table
        self._wait(
            None,
            lambda: (
                not self._has_work()
                or self._signals
                or self._is_checkpointing
                or (self._has_failed and self._spec.stop_on_failure)
            ),
        )
        is_looping = all(worker.stops_at_commit for worker in self.workers if not worker.is_dismissed)
        if self._is_checkpointing or (
            self._signals == [signal.SIGTERM] and is_looping and not self._has_failed
        ):
            self._stop_at_a_commit()
            return
        if self._recovery is not None:
            self._recovery.is_stopping = True
            self._recovery.spares.clear()
            self._coordinator.refuse_recovery(self._recovery.verdict or "the job is ending")
        table.signal(signal.SIGKILL, table.newcomers(Role.WORKER))
        if self._signals:
            self._stop(self._signals[0], list(table.running[Role.WORKER].values()))
        elif self._has_work():
            self._wait(
                _INQUIRY_S, lambda: self._signals or first_cause(self.processes) or not self._has_work()
            )
            self._wait(_NOTICE_S, lambda: self._signals or not self._has_work())
        if not self._has_failed and not self._signals:
            self._let_servers_and_feeders_finish(0)
        if self._has_work() and not self._signals:
            # Those who have said that they are leaving may finish doing so.
            self._stop(signal.SIGTERM, [p for p in table.all_running() if p.ended_at is None])
        table.signal(signal.SIGKILL, table.all_running())

    def _stop_at_a_commit(self) -> None:
        """The workers are told, not signalled: a signal would also reach their data loaders."""
        self._is_checkpointing = True
        if self._recovery is not None:
            self._recovery.is_stopping = True
        self._coordinator.request_stop()
        timeout_s = self._spec.stop_timeout_s or CHECKPOINT_TIMEOUT_S
        self._console.note(f"SIGTERM: the job has {timeout_s:g} s to reach its next commit and stop")
        self._wait(timeout_s, lambda: len(self._signals) > 1 or not self._has_work())
        if not self._has_work():
            self._let_servers_and_feeders_finish(1)
        self._table.signal(signal.SIGKILL, self._table.all_running())

    def _let_servers_and_feeders_finish(self, signals: int) -> None:
        servers, feeders = self._table.running[Role.SERVER], self._table.running[Role.FEEDER]
        self._wait(EXIT_GRACE_S[Role.SERVER], lambda: len(self._signals) > signals or not servers)
        self._wait(EXIT_GRACE_S[Role.FEEDER], lambda: len(self._signals) > signals or not feeders)

    def _stop(self, number: int, processes: list[Process]) -> None:
        seen, servers = len(self._signals), self._table.running[Role.SERVER]
        self._table.signal(number, processes)
        self._wait(
            self._spec.stop_timeout_s or STOP_TIMEOUT_S,
            lambda: len(self._signals) > seen or not (self._has_work() or servers),
        )

    def _wait(self, timeout_s: float | None, until: Callable[[], object]) -> None:
        """Take reports until a condition holds. Without a deadline, lost links are the liveness check."""
        deadline = clock.Deadline(timeout_s)
        while not (until() or deadline.has_passed):
            try:
                self._take(*self._agents.reports.get(timeout=0.1))
            except queue.Empty:
                pass
            except KeyboardInterrupt:
                self._keyboard_interrupt = True
                self._signals.append(signal.SIGINT)
            if self._agents.reports.empty():
                self._patrol()

    def _patrol(self) -> None:
        for process, is_host_silent in self._watchdog.overdue() if self._watchdog else ():
            limit = f"{self._spec.eviction_limit_s:g} s (--evict-after)"
            if is_host_silent and process.agent is not None:
                self._lose_host(process.agent, f"was evicted: its host did not answer for {limit}")
            else:
                self._evict(
                    process,
                    f"was evicted: it was {'cut off' if process.has_vanished else 'frozen'} for {limit}",
                )
        if self._recovery is not None and not self._is_ending:
            self._recovery.advance()
            self._has_failed = self._recovery.verdict is not None and not self._is_checkpointing

    @property
    def _is_ending(self) -> bool:
        return self._has_failed or (bool(self._signals) and not self._is_checkpointing)

    def _take(self, agent: HostAgent | None, report: Message) -> None:
        kind = report["kind"]
        if kind == "signal":
            self._signals.append(report["number"])
        elif agent is None:
            self._take_news(self.processes[report["id"]], report)
        elif agent.lost_at is not None:
            pass  # its processes have been written off
        elif not agent.is_ready:
            self._agents.bring_up(agent, report, self._console.note)
        elif kind == "started":
            self.processes[report["id"]].pid = report["pid"]
        elif kind == "exit":
            self._table.close_output(self.processes[report["id"]])
            self._note_exit(self.processes[report["id"]], report["returncode"], report["how"])
        elif kind == "preloading":
            agent.is_preloading = report["is_under_way"]
            if (obstacle := report.get("obstacle")) and agent is self.workers[0].agent:
                self._console.note(f"the script's imports {obstacle}, so each new worker will repeat them")
        elif kind == "waits":
            if self._recovery is not None and report["id"] in self._table.spares:
                self._recovery.spares.note_wait(self.processes[report["id"]], report["needs"], report["line"])
        elif kind == "vitals" and self._watchdog is not None:
            self._watchdog.hear(report)
        else:
            self._lose_host(agent, f"was lost with its host's connection: {report['message']}")

    def _take_news(self, process: Process, news: Message) -> None:
        """What a process has told the coordinator."""
        kind, process.step = news["kind"], news["step"]
        if kind == "stop":
            self._is_checkpointing = self._is_checkpointing or not self._is_ending
        elif process.is_dismissed:
            pass
        elif kind == "joined":
            process.joined_pid = news["pid"]
        elif kind == "stuck":
            self._evict(process, news["how"])
        elif kind in ("entered", "finished"):
            process.is_in_loop, process.has_finished = kind == "entered", kind == "finished"
            process.has_given_up = news.get("has_given_up", False)
            process.stops_at_commit = news.get("stops_at_commit", False)
        elif kind == "regrouping":
            process.arrived_at, process.error = time.monotonic(), news["crash"]
        elif kind == "leave":
            process.crash, process.arrived_at = process.crash or news["crash"], None
            self._note_end(process)
        elif kind == "vanished":
            process.has_vanished = True

    def _lose_host(self, agent: HostAgent, how: str) -> None:
        self._agents.hang_up(agent)
        for process in self._table.all_running():
            if process.agent is agent:
                self._evict(process, how)

    def _evict(self, process: Process, how: str) -> None:
        if self._table.is_running(process):
            process.step = self._coordinator.last_step(process.id)
            self._note_exit(process, 1, how)
            self._table.drop(process)
            self._coordinator.dismiss(process.id, how)

    def _note_exit(self, process: Process, returncode: int, how: str | None) -> None:
        slot = process.slot
        if process.id in self._table.spares:
            process.returncode, process.how = returncode, how
            self._note_end(process)
        if self._table.running[slot.role].pop(process.id, None) is None or process.is_dismissed:
            return
        if slot.role is Role.SERVER and not returncode and not self._coordinator.ended.wait(0.5):
            returncode, how = 1, "exited before the workers had finished"
        if process.is_newcomer and slot.role is Role.WORKER and not returncode:
            returncode, how = 1, "exited before it reached the elastic loop"
        process.returncode, process.how = returncode, how
        if process.ended_at is None:
            process.step = self._coordinator.last_step(process.id)
        if not process.is_newcomer:
            self._coordinator.report_exit(slot.role, slot.rank, process.account)
        self._note_end(process)

    def _note_end(self, process: Process) -> None:
        process.ended_at = process.ended_at or time.monotonic()
        if process.is_spare and self._recovery is not None:
            self._recovery.spares.note_end(process)
            return
        is_as_asked = self._is_checkpointing and process.returncode in _STOPPED_STATUSES
        if not process.has_failed or is_as_asked:
            return
        if self._recovery is not None and not self._is_ending and self._recovery.absorb(process):
            return
        slot = process.slot
        if slot.role is not Role.FEEDER:
            is_stopping = bool(self._signals) or self._is_checkpointing
            self._has_failed = self._has_failed or not is_stopping
        elif process.returncode is not None and not self._coordinator.ended.is_set():
            self._console.note(f"{slot.label} on {slot.host} {process.account}; the job goes on without it")

    def _relay_output(self, report: Message) -> None:
        was_broken = self._console.is_broken
        self._table.relay_output(report)
        if self._console.is_broken and not was_broken:  # as in `gradwire run ... | head`
            self._console.note("the pipe that took the job's output has closed, so the job gets SIGTERM")
            self.interrupt(signal.SIGTERM)
