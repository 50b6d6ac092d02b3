"""The launcher's side of the agents: one per host, brought up together."""

import queue
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from gradwire._version import __version__
from gradwire.launch.agent import Message, decode, encode
from gradwire.launch.cluster import Cluster
from gradwire.launch.failure import JobError
from gradwire.launch.links import Link, PipeLink, agent_command

_PING_INTERVAL_S = 2.0
# An agent on another host that hears nothing for this long takes the launcher for lost.
SILENCE_LIMIT_S = 30.0


@dataclass(eq=False)
class HostAgent:
    name: str
    link: Link
    is_here: bool
    hello: Message = field(default_factory=dict)
    # The coordinator's address as seen from this host, and the host's own.
    dialled: str = "127.0.0.1"
    address: str = "127.0.0.1"

    def order(self, kind: str, **fields: Any) -> None:
        self.link.send(encode({"kind": kind, **fields}))


class Agents:
    """Each link has a thread that hands output to `on_output` and queues all other reports.

    The queue holds at most a few reports per process. A link's end is the report "lost".
    """

    def __init__(self, on_output: Callable[[Message], None]) -> None:
        self.by_host: dict[str, HostAgent] = {}
        self.reports: queue.SimpleQueue[tuple[HostAgent | None, Message]] = queue.SimpleQueue()
        self._on_output = on_output
        self._readers: list[threading.Thread] = []
        self._closed = threading.Event()

    def __iter__(self) -> Iterator[HostAgent]:
        return iter(self.by_host.values())

    def open(self, cluster: Cluster, stdin: int | None) -> None:
        for name in dict.fromkeys(slot.host for slot in cluster.slots):
            here = cluster.is_here(name)
            shared = [] if stdin is None else [stdin]
            link = PipeLink(agent_command(), pass_fds=shared) if here else cluster.open(name)
            agent = self.by_host[name] = HostAgent(name, link, here)
            self._readers.append(threading.Thread(target=self._read, args=[agent], daemon=True))
            self._readers[-1].start()
            if not here:
                threading.Thread(target=self._ping, args=[agent], daemon=True).start()

    def greet(self, deadline: float) -> None:
        """Wait for every agent, and check its version."""
        for agent, hello in self._gather(list(self), "hello", deadline):
            if hello["version"] != __version__:
                raise JobError(
                    f"the host {agent.name} has gradwire {hello['version']}, but this one has {__version__}: "
                    "install the same version on every host"
                )
            agent.hello = hello

    def find_routes(
        self, addresses: list[str], port: int, secret: bytes, interface: str | None, deadline: float
    ) -> None:
        """Have each other host find the coordinator, and so learn which of its own addresses to use."""
        remote = [agent for agent in self if not agent.is_here]
        timeout_s = min(max(deadline - time.monotonic(), 0) / 2, 10)
        for agent in remote:
            route = {"addresses": addresses, "port": port, "interface": interface, "timeout_s": timeout_s}
            agent.order("reach", secret=secret.hex(), **route)
        for agent, reached in self._gather(remote, "reached", deadline):
            agent.dialled, agent.address = reached["dialled"], reached["address"]
        # On the coordinator's own machine every address answers. Only the others know which is right.
        outward = next((agent.dialled for agent in remote if agent.dialled != agent.address), None)
        for agent in self:
            if agent.dialled == agent.address:
                agent.dialled = agent.address = outward or remote[0].dialled

    def close(self) -> None:
        """Returns when the agents have killed whatever still ran, and their last output has been read."""
        self._closed.set()
        closers = [threading.Thread(target=self._dismiss, args=[agent], daemon=True) for agent in self]
        for thread in closers:
            thread.start()
        deadline = time.monotonic() + 15
        for thread in closers:
            thread.join(max(deadline - time.monotonic(), 0))
        deadline = time.monotonic() + 5
        for thread in self._readers:
            thread.join(max(deadline - time.monotonic(), 0))

    def _dismiss(self, agent: HostAgent) -> None:
        # The end of input would do, but a fork of this process may hold the pipe open.
        agent.order("quit")
        agent.link.close()

    def _gather(
        self, agents: list[HostAgent], kind: str, deadline: float
    ) -> Iterator[tuple[HostAgent, Message]]:
        silent = list(agents)
        while silent:
            try:
                agent, report = self.reports.get(timeout=max(deadline - time.monotonic(), 0))
            except queue.Empty:
                names = ", ".join(agent.name for agent in silent)
                raise JobError(
                    f"no answer from {names} in time; check the host, or raise --start-timeout"
                ) from None
            if agent is None:
                raise JobError("stopped before the job had started", 128 + report["number"])
            if report["kind"] in ("lost", "error"):
                raise JobError(f"cannot start on the host {agent.name}: {report['message']}")
            if report["kind"] == kind:
                silent.remove(agent)
                yield agent, report

    def _read(self, agent: HostAgent) -> None:
        try:
            for report in filter(None, map(decode, agent.link.lines())):
                if report["kind"] == "output":
                    self._on_output(report)
                else:
                    self.reports.put((agent, report))
            message = "the launcher closed it" if self._closed.is_set() else agent.link.explain_end()
        except Exception as error:
            message = f"the launcher could not pass on its output: {error!r}"
        self.reports.put((agent, {"kind": "lost", "message": message}))

    def _ping(self, agent: HostAgent) -> None:
        while not self._closed.is_set():
            agent.order("ping", silence_limit_s=SILENCE_LIMIT_S)
            self._closed.wait(_PING_INTERVAL_S)
