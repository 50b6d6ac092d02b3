"""Every process that a job has started, and the means to start and signal more."""

import secrets
import signal
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from gradwire.job import Role, Settings, Slot
from gradwire.job.torchrun import Attempt
from gradwire.launch.agents import Agents, HostAgent
from gradwire.launch.clusters.base import Cluster
from gradwire.launch.commands import is_foreground, start_request
from gradwire.launch.output import Console, ProcessOutput
from gradwire.launch.protocol import Message
from gradwire.launch.spec import JobSpec
from gradwire.launch.standby.protocol import SPARE, SPARE_WITH_DEVICE
from gradwire.membership.records import Crash, describe_exit


@dataclass(eq=False)
class Process:
    """What the launcher knows about one process."""

    id: int
    # Changes with the generation.
    slot: Slot
    # Picks its GPU. Unique among the host's live processes of its role, and fixed for life.
    device_index: int = 0
    agent: HostAgent | None = None
    outputs: dict[str, ProcessOutput] = field(default_factory=dict)
    pid: int | None = None
    # Of the process that joined the job, which may be a descendant.
    joined_pid: int | None = None
    step: int | None = None
    # When it said that it was leaving, or else when it exited.
    ended_at: float | None = None
    crash: Crash | None = None
    returncode: int | None = None
    # An account that a return code cannot give, such as "could not be started".
    how: str | None = None
    # Whether the launcher signalled it while it still ran. What it does afterwards is no cause.
    stopped: bool = False

    # Started into a running job, and in no generation yet.
    is_newcomer: bool = False
    # A newcomer in a lost worker's place, for which the survivors wait.
    is_replacement: bool = False
    # A newcomer with a made-up slot, until it is given a real one. It then was a spare.
    is_spare: bool = False
    was_spare: bool = False
    # Whether a spare's `device_index` is a free slot's, which it may use while it waits.
    has_own_device: bool = False
    # What a spare has got as far as.
    waits_at: str | None = None
    # Placed on a host that had no slot for it.
    is_crowding: bool = False
    is_in_loop: bool = False
    # Whether its loop answers SIGTERM with a checkpoint.
    stops_at_commit: bool = False
    # Whether its connection to the coordinator ended while it still ran.
    has_vanished: bool = False
    # Whether it has left the elastic loop, and not entered another.
    has_finished: bool = False
    # Whether it left alone, because it found nothing to recover from.
    has_given_up: bool = False
    # Since when it waits for the next generation, and the error that made it.
    arrived_at: float | None = None
    error: Crash | None = None
    # Lost or retired: the job expects nothing more of it.
    is_dismissed: bool = False
    # The job has recovered from its loss, so it is the cause of nothing.
    is_forgiven: bool = False

    @property
    def has_failed(self) -> bool:
        return not self.stopped and (self.crash is not None or bool(self.returncode))

    @property
    def is_follow_on(self) -> bool:
        return self.crash is not None and self.crash.follow_on

    @property
    def account(self) -> str:
        if self.crash is not None:
            return f"raised {self.crash.summary}"
        return self.how or describe_exit(self.returncode or 0)


class ProcessTable:
    """A process's id is its index in `processes`. `settings` holds what all of them share."""

    def __init__(self, spec: JobSpec, cluster: Cluster, settings: Settings, console: Console) -> None:
        self.settings = settings
        self.stdin: int | None = None
        self.processes: list[Process] = []
        # Those that have not exited, by id. A dropped process is no longer here.
        self.running: dict[Role, dict[int, Process]] = {role: {} for role in Role}
        # Likewise. They are not among the workers.
        self.spares: dict[int, Process] = {}
        self._spec, self._cluster, self._console = spec, cluster, console
        self._copies: set[Path] = set()
        self._run_name = secrets.token_hex(8)
        self._attempt: Attempt | None = None

    def all_running(self) -> list[Process]:
        return [process for table in (*self.running.values(), self.spares) for process in table.values()]

    def is_running(self, process: Process) -> bool:
        return process.id in self._table_of(process)

    def _table_of(self, process: Process) -> dict[int, Process]:
        return self.spares if process.is_spare else self.running[process.slot.role]

    def newcomers(self, role: Role) -> list[Process]:
        return [process for process in self.running[role].values() if process.is_newcomer]

    def add(self, slot: Slot, *, is_newcomer: bool = False) -> Process:
        process = Process(len(self.processes), slot, slot.local_rank, is_newcomer=is_newcomer)
        if is_newcomer:
            process.device_index = self._free_device(slot)
        self.processes.append(process)
        self.running[slot.role][process.id] = process
        return process

    def add_spare(self, slot: Slot, slots_on_host: int) -> Process:
        spare = Process(len(self.processes), slot, self._free_device(slot), is_newcomer=True, is_spare=True)
        spare.has_own_device, spare.is_forgiven = spare.device_index < slots_on_host, True
        self.processes.append(spare)
        self.spares[spare.id] = spare
        return spare

    def promote(self, spare: Process, slot: Slot) -> None:
        """Makes a spare a newcomer like one from `add`. `start` then tells it its place."""
        if not spare.has_own_device:
            spare.device_index = self._free_device(slot)
        spare.slot, spare.is_spare, spare.was_spare, spare.is_forgiven = slot, False, True, False
        self.running[Role.WORKER][spare.id] = self.spares.pop(spare.id)
        self.close_output(spare)
        self.open_output(spare)

    def _free_device(self, slot: Slot) -> int:
        peers = [*self.running[slot.role].values(), *(s for s in self.spares.values() if s.has_own_device)]
        taken = {
            peer.device_index
            for peer in peers
            if (peer.slot.role, peer.slot.host) == (slot.role, slot.host) and not peer.is_dismissed
        }
        return min(set(range(len(taken) + 1)) - taken)

    def open_output(self, process: Process) -> None:
        output_file = None if process.is_spare else self._spec.output_file
        for stream in ("stdout", "stderr"):
            copy = output_file(process.slot, stream) if output_file else None
            process.outputs[stream] = ProcessOutput(
                self._console,
                stream,
                partial(self._prefix, process, stream),
                live=is_foreground(process.slot),
                copy=copy,
                append=copy in self._copies,
            )
            if copy is not None:
                self._copies.add(copy)

    def _prefix(self, process: Process, stream: str) -> str:
        return "[spare] " if process.is_spare else self._spec.prefix(process.slot, stream)

    def close_output(self, process: Process) -> None:
        for output in process.outputs.values():
            output.finish()
            output.close()

    def relay_output(self, report: Message) -> None:
        self.processes[report["id"]].outputs[report["stream"]].feed(report["data"].encode("latin-1"))

    def start_all(self, agents: Agents, *, generation: int, restarts: int) -> None:
        """Starts the job, or starts it again: every process that has been added and has not exited."""
        workers = list(self.running[Role.WORKER].values())
        if self._spec.as_torchrun:
            first = agents.by_host[workers[0].slot.host]
            for agent in agents if self._attempt else ():
                if agent is not first:
                    agent.request("close_store")
            first.request("open_store", address=first.address)
            self._attempt = Attempt(
                run_name=self._run_name,
                address=first.address,
                port=first.hello["store_port"],
                restarts=restarts,
                max_restarts=self._spec.max_restarts,
            )
        self.start(self.all_running(), agents, generation=generation, workers=len(workers))

    def start(self, processes: Sequence[Process], agents: Agents, *, generation: int, workers: int) -> None:
        on_host: dict[str, Counter[Role]] = defaultdict(Counter)
        for process in self.all_running():
            on_host[process.slot.host][process.slot.role] += not process.is_spare
        by_rank = sorted(self.running[Role.WORKER].values(), key=lambda worker: worker.slot.rank)
        nodes = {host: node for node, host in enumerate(dict.fromkeys(w.slot.host for w in by_rank))}
        for process in processes:
            if not process.outputs:
                self.open_output(process)
            slot, agent = process.slot, agents.by_host[process.slot.host]
            job = replace(
                self.settings,
                generation=generation,
                workers=workers,
                process_id=process.id,
                is_newcomer=process.is_newcomer,
                fixed_device_index=process.device_index,
            )
            variables = {}
            if self._attempt is not None and slot.role is Role.WORKER:
                variables = self._attempt.variables(
                    rank=slot.rank,
                    workers=workers,
                    local_rank=process.device_index,  # scripts pick their GPU by it
                    local_size=slot.local_size,
                    node=nodes.get(slot.host, 0),
                    nodes=len(nodes),
                )
            neighbours, spare = on_host[slot.host].copy(), None
            if process.is_spare:
                neighbours[Role.WORKER] = neighbours[Role.WORKER] or slot.local_size
                spare = SPARE_WITH_DEVICE if process.has_own_device else SPARE
            request = start_request(
                self._spec, self._cluster, job, slot, agent, neighbours, self.stdin, variables, spare
            )
            process.agent = agent
            if process.was_spare:
                agent.request(
                    "place", id=process.id, environment=request["environment"], stdin=request["stdin"]
                )
            else:
                agent.request("start", id=process.id, **request)

    def signal(self, number: int, processes: Iterable[Process]) -> None:
        ids = defaultdict(list)
        for process in processes:
            process.stopped = process.stopped or process.ended_at is None
            ids[process.agent].append(process.id)
        for agent, on_host in ids.items():
            if agent is not None:
                agent.request("signal", ids=on_host, number=int(number))

    def drop(self, process: Process) -> None:
        """Kill a process, if it is still there and within reach, and do not wait for it."""
        self.signal(signal.SIGKILL, [process])
        self._table_of(process).pop(process.id, None)
