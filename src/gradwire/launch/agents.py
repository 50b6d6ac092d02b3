"""The launcher's side of the agents: one per host, brought up together."""

import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from gradwire._version import __version__
from gradwire.job import LOOPBACK, Settings
from gradwire.launch.clusters.base import Cluster
from gradwire.launch.clusters.links import AgentLink, PipeLink, agent_command
from gradwire.launch.errors import JobError
from gradwire.launch.protocol import Message, decode, encode
from gradwire.runtime import clock
from gradwire.runtime.threads import Background

_PING_INTERVAL_S = 2.0
# An agent on another host that hears nothing for this long takes the launcher for lost.
SILENCE_LIMIT_S = 30.0
_REDIAL_AFTER_S = 3.0
_ROUTE_TIMEOUT_S = 10.0


class HostAgent:
    def __init__(self, name: str, link: AgentLink, is_here: bool) -> None:
        self.name, self.link, self.is_here = name, link, is_here
        self.hello: Message = {}
        # The coordinator's address as seen from this host, and the host's own.
        self.dialled = self.address = LOOPBACK
        self.is_ready = False
        # Whether its fork server is still importing.
        self.is_preloading = False
        self.lost_at: float | None = None
        self.last_heard = time.monotonic()
        # Whether its reports are held up, because the launcher's own output is.
        self.is_blocked = False
        self.threads: list[Background[None]] = []
        # A few for each process. None ends the link.
        self.requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()

    def request(self, kind: str, **fields: Any) -> None:
        """Never blocks, so a host that is cut off delays nobody."""
        self.requests.put(encode(kind, **fields))


class Agents:
    """Each link has a thread that sends, and one that hands output to `on_output` and queues other reports.

    The queue holds at most a few reports per process. A link's end is the report "lost".
    """

    def __init__(
        self, cluster: Cluster, on_output: Callable[[Message], None], patience_s: float | None
    ) -> None:
        self.by_host: dict[str, HostAgent] = {}
        self.reports: queue.SimpleQueue[tuple[HostAgent | None, Message]] = queue.SimpleQueue()
        self._cluster, self._on_output = cluster, on_output
        self._silence_limit_s = max(SILENCE_LIMIT_S, patience_s or 0)
        self._stdin: int | None = None
        self._route: Message | None = None
        self._outward = LOOPBACK
        self._complaints: dict[str, str] = {}  # by host
        self._closed = threading.Event()

    def __iter__(self) -> Iterator[HostAgent]:
        return iter(self.by_host.values())

    def is_ready(self, host: str) -> bool:
        return host in self.by_host and self.by_host[host].is_ready

    def start(self, stdin: int | None, settings: Settings, addresses: list[str], port: int) -> None:
        """Returns once every host has answered, has our version, and knows its route to the coordinator.

        Nothing starts anywhere before that, so a bad host costs no clean-up. `addresses` are those of the
        coordinator that other hosts may try: a job on this machine alone has none.
        """
        deadline = clock.Deadline(settings.start_timeout_s)
        self._stdin = stdin
        if addresses:
            secret, interface = settings.secret.hex(), settings.interface
            self._route = {"addresses": addresses, "port": port, "interface": interface, "secret": secret}
        for name in dict.fromkeys(slot.host for slot in self._cluster.slots):
            self._open(name)
        silent = dict(self.by_host)
        while silent:
            try:
                agent, report = self.reports.get(timeout=deadline.sleep_s)
            except queue.Empty:
                if not deadline.has_passed:
                    continue
                raise JobError(
                    f"no answer from {', '.join(silent)} in time; check the host, or raise --start-timeout"
                ) from None
            if agent is None:
                raise JobError("stopped before the job had started", 128 + report["number"])
            if self._advance(agent, report, min(deadline.left_s / 2, _ROUTE_TIMEOUT_S)):
                del silent[agent.name]
        if addresses:
            # On the coordinator's own machine every address answers. Only the others know which is right.
            remote = [agent for agent in self if not agent.is_here]
            outward = next((agent.dialled for agent in remote if agent.dialled != agent.address), None)
            self._outward = outward or (remote[0].dialled if remote else addresses[0])
        for agent in self:
            self._admit(agent)

    def dial(self, host: str) -> bool:
        """Starts an agent for a running job, unless the host has one. Its reports go to `bring_up`.

        True unless the host's last agent failed.
        """
        earlier = self.by_host.get(host)
        lost_at = None if earlier is None else earlier.lost_at
        is_due = lost_at is not None and time.monotonic() - lost_at > _REDIAL_AFTER_S
        if (earlier is None or (is_due and self._cluster.can_reopen)) and self._cluster.is_within_reach(host):
            self._open(host)
        return lost_at is None

    def bring_up(self, agent: HostAgent, report: Message, note: Callable[[str], None]) -> None:
        """Takes one step with an agent that is not ready. If it never will be, hangs up and says why once."""
        try:
            if self._advance(agent, report, _ROUTE_TIMEOUT_S):
                self._admit(agent)
        except JobError as error:
            self.hang_up(agent)
            if self._complaints.get(agent.name) != str(error):
                note(f"{error}; it will be tried again")
            self._complaints[agent.name] = str(error)

    def _advance(self, agent: HostAgent, report: Message, route_timeout_s: float) -> bool:
        """Takes a starting agent's report. True if it was the last that is needed."""
        if report["kind"] in ("lost", "error"):
            raise JobError(f"cannot start on the host {agent.name}: {report['message']}")
        if report["kind"] == "reached":
            agent.dialled, agent.address = report["dialled"], report["address"]
            return True
        if report["version"] != __version__:
            raise JobError(
                f"the host {agent.name} has gradwire {report['version']}, but this one has {__version__}: "
                "install the same version on every host"
            )
        agent.hello = report
        if agent.is_here or self._route is None:
            return True
        # By finding the coordinator, the host learns which of its own addresses to use.
        agent.request("reach", timeout_s=route_timeout_s, **self._route)
        return False

    def _admit(self, agent: HostAgent) -> None:
        if agent.dialled == agent.address:
            agent.dialled = agent.address = self._outward
        agent.is_ready = True

    def hang_up(self, agent: HostAgent) -> None:
        """Gives up on an agent, without waiting. It kills its processes as soon as it notices."""
        if agent.lost_at is None:
            agent.is_ready, agent.lost_at = False, time.monotonic()
            agent.link.abort()
            agent.requests.put(None)

    def close(self) -> None:
        """Returns when the agents have killed whatever still ran, and their last output has been read."""
        self._closed.set()
        for agent in self:
            if not agent.hello:  # it may still be trying to connect
                self.hang_up(agent)
            # The end of input would do, but a fork of this process may hold the pipe open.
            agent.request("quit")
            agent.requests.put(None)
        deadline = clock.Deadline(20)
        for agent in self:
            for thread in agent.threads if agent.lost_at is None else ():
                deadline.wait(thread.join)

    def _open(self, name: str) -> None:
        here = self._cluster.is_here(name)
        shared = [] if self._stdin is None else [self._stdin]
        link = PipeLink(agent_command(), pass_fds=shared) if here else self._cluster.open(name)
        agent = self.by_host[name] = HostAgent(name, link, here)
        agent.threads = [
            Background("agent-write", self._write, agent),
            Background("agent-read", self._read, agent),
        ]

    def _read(self, agent: HostAgent) -> None:
        try:
            for report in filter(None, map(decode, agent.link.lines())):
                if report["kind"] == "output":
                    agent.is_blocked = True
                    self._on_output(report)
                else:
                    self.reports.put((agent, report))
                agent.last_heard, agent.is_blocked = time.monotonic(), False
            message = "the launcher closed it" if self._closed.is_set() else agent.link.explain_end()
        except Exception as error:
            message = f"the launcher could not pass on its output: {error!r}"
        self.reports.put((agent, {"kind": "lost", "message": message}))

    def _write(self, agent: HostAgent) -> None:
        ping = encode("ping", silence_limit_s=None if agent.is_here else self._silence_limit_s)
        line: bytes | None = ping
        while line is not None:
            agent.link.send(line)
            try:
                line = agent.requests.get(timeout=None if agent.is_here else _PING_INTERVAL_S)
            except queue.Empty:
                line = ping
        agent.link.close()
