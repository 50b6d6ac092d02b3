"""Every process that a job has started, and the means to start and signal more."""

import signal
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from gradwire.job import Role, Settings
from gradwire.job.hosts import Slot
from gradwire.launch.agent.main import Message
from gradwire.launch.agents import Agents
from gradwire.launch.clusters.base import Cluster
from gradwire.launch.commands import is_foreground, start_order
from gradwire.launch.failure import Process
from gradwire.launch.output import Console, Source
from gradwire.launch.spec import JobSpec


class Crew:
    """A process's id is its index in `processes`. `settings` holds what all of them share."""

    def __init__(self, spec: JobSpec, cluster: Cluster, settings: Settings, console: Console) -> None:
        self.settings = settings
        self.stdin: int | None = None
        self.processes: list[Process] = []
        # Those that have not exited, by id. A dropped process is no longer here.
        self.running: dict[Role, dict[int, Process]] = {role: {} for role in Role}
        self._spec, self._cluster, self._console = spec, cluster, console
        self._copies: set[Path] = set()

    def all_running(self) -> list[Process]:
        return [process for role in Role for process in self.running[role].values()]

    def add(self, slot: Slot, *, is_newcomer: bool = False) -> Process:
        process = Process(len(self.processes), slot, is_newcomer=is_newcomer)
        process.seat = slot.local_rank
        if is_newcomer:
            peers = self.running[slot.role].values()
            taken = {peer.seat for peer in peers if peer.slot.host == slot.host and not peer.is_dismissed}
            process.seat = min(set(range(len(taken) + 1)) - taken)
        self.processes.append(process)
        self.running[slot.role][process.id] = process
        return process

    def open_output(self, process: Process) -> None:
        for stream in ("stdout", "stderr"):
            copy = self._spec.output_file(process.slot, stream) if self._spec.output_file else None
            process.sources[stream] = Source(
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
        return self._spec.prefix(process.slot, stream)

    def close_output(self, process: Process) -> None:
        for source in process.sources.values():
            source.finish()
            source.close()

    def relay_output(self, report: Message) -> None:
        self.processes[report["id"]].sources[report["stream"]].feed(report["data"].encode("latin-1"))

    def start(self, processes: Sequence[Process], agents: Agents, *, generation: int, workers: int) -> None:
        on_host: dict[str, Counter[Role]] = defaultdict(Counter)
        for process in self.all_running():
            on_host[process.slot.host][process.slot.role] += 1
        for process in processes:
            if not process.sources:
                self.open_output(process)
            slot, agent = process.slot, agents.by_host[process.slot.host]
            job = replace(
                self.settings,
                generation=generation,
                workers=workers,
                process_id=process.id,
                is_newcomer=process.is_newcomer,
                seat=process.seat,
            )
            order = start_order(self._spec, self._cluster, job, slot, agent, on_host[slot.host], self.stdin)
            process.agent = agent
            agent.order("start", id=process.id, **order)

    def signal(self, number: int, processes: Iterable[Process]) -> None:
        ids = defaultdict(list)
        for process in processes:
            process.stopped = process.stopped or process.ended_at is None
            ids[process.agent].append(process.id)
        for agent, on_host in ids.items():
            if agent is not None:
                agent.order("signal", ids=on_host, number=int(number))

    def drop(self, process: Process) -> None:
        """Kill a process, if it is still there and within reach, and do not wait for it."""
        self.signal(signal.SIGKILL, [process])
        self.running[process.slot.role].pop(process.id, None)
