"""Hosts that each start `gradwire run` themselves, as Kubernetes' pods do. The others call node 0.

They prove the user's secret, and are known by their node rank alone. So a host that is started again, with
another name or address, is the same node.
"""

import contextlib
import threading
from dataclasses import dataclass, replace

from gradwire.errors import Error, UsageError
from gradwire.job import Host, place
from gradwire.launch.clusters.base import Cluster
from gradwire.launch.clusters.links import AgentLink
from gradwire.launch.clusters.relay import RelayLink, announce
from gradwire.launch.errors import JobError
from gradwire.launch.protocol import Message
from gradwire.launch.spec import JobSpec
from gradwire.membership.network import ALL_INTERFACES, keep_trying, limit_unacknowledged_time
from gradwire.runtime.clock import Deadline
from gradwire.runtime.threads import Background
from gradwire.wire import Connection, Endpoint, Listener, connect

_GREETING_TIMEOUT_S = 30.0


@dataclass(frozen=True, kw_only=True)
class Node:
    """This host's place among `count`, and where node 0 listens."""

    rank: int
    count: int
    master: Endpoint
    secret: bytes
    workers: int
    start_timeout_s: float


def node_name(rank: int) -> str:
    return f"node-{rank}"


def call_master(node: Node) -> Connection:
    """The side of every node but the first."""

    def give_up(error: Exception) -> Error:
        return JobError(f"{node_name(node.rank)} cannot reach node 0 at {node.master}: {error}")

    connection = keep_trying(
        lambda: connect(node.master, node.secret, peer="node 0", timeout_s=10),
        Deadline(node.start_timeout_s),
        give_up,
    )
    limit_unacknowledged_time(connection)
    connection.send({"rank": node.rank, "count": node.count, "workers": node.workers})
    return connection


class Callers:
    """Node 0's lines to the others. It takes calls for as long as the job runs. Thread-safe."""

    def __init__(self, node: Node) -> None:
        self.workers = {node_name(0): node.workers}  # what each host offers
        self._node = node
        self._connections: dict[str, Connection] = {}
        self._unused: set[str] = set()
        self._changed = threading.Condition()
        # A name may resolve to loopback here and to a real address elsewhere, or not yet at all.
        is_loopback = node.master.address.startswith("127.")
        self._listener = Listener(
            node.secret,
            address=node.master.address if is_loopback else ALL_INTERFACES,
            port=node.master.port,
            on_connection=self._greet_soon,
        )

    def await_all(self) -> list[str]:
        """Returns the addresses at which the others have found this host."""
        count, timeout_s = self._node.count, self._node.start_timeout_s
        with self._changed:
            if not self._changed.wait_for(lambda: len(self.workers) == count, timeout_s):
                missing = [name for name in map(node_name, range(count)) if name not in self.workers]
                raise JobError(
                    f"{', '.join(missing[:16])} did not call within {timeout_s:g} s: check that each has "
                    "its own --node-rank and the same secret, or raise --start-timeout"
                )
            return sorted({str(connection.local_address) for connection in self._connections.values()})

    def has_called(self, host: str) -> bool:
        return host in self._unused

    def take(self, host: str) -> Connection:
        with self._changed:
            self._unused.discard(host)
            return self._connections[host]

    def close(self, outcome: Message) -> None:
        self._listener.close()
        with self._changed:
            connections = list(self._connections.values())
        announce(connections, outcome)

    def _greet_soon(self, connection: Connection) -> None:
        Background("greet", self._greet, connection)

    def _greet(self, connection: Connection) -> None:
        with contextlib.ExitStack() as stack, contextlib.suppress(Error, KeyError, TypeError):
            stack.enter_context(connection)
            greeting = connection.receive(_GREETING_TIMEOUT_S).header
            name = node_name(greeting["rank"])
            if greeting["count"] != self._node.count:
                complaint = f"{name} has --nnodes {greeting['count']}, but node 0 has {self._node.count}"
                announce([connection], {"message": complaint, "status": 2})
                return
            limit_unacknowledged_time(connection)
            connection.peer = name
            with self._changed:
                if earlier := self._connections.get(name):
                    earlier.close()  # which is how the job learns of a loss that it has not noticed yet
                self._connections[name] = connection
                self.workers.setdefault(name, greeting["workers"])
                self._unused.add(name)
                self._changed.notify_all()
            stack.pop_all()


class NodeCluster(Cluster):
    """Waits for every node. `spec.hosts` gives roles to some, by number."""

    # A lost worker waits for its host to be started again, rather than crowding another.
    can_change = True

    def __init__(self, spec: JobSpec, node: Node, callers: Callers) -> None:
        names = {str(rank): node_name(rank) for rank in range(node.count)}
        if unknown := [host.name for host in spec.hosts or () if host.name not in names]:
            raise UsageError(
                f"with --nnodes, hosts go by node rank, 0 to {node.count - 1}, not {unknown[0]!r}"
            )
        self.addresses = callers.await_all()
        listed = {names[host.name]: replace(host, name=names[host.name]) for host in spec.hosts or ()}
        hosts = [listed.get(name) or Host(name, callers.workers[name]) for name in names.values()]
        slots = sum(host.workers for host in hosts)
        workers = spec.workers or min(slots, spec.max_workers or slots)
        super().__init__(place(hosts, workers, spec.servers, spec.feeders), hosts)
        self._callers = callers

    def is_here(self, host: str) -> bool:
        return host == node_name(0)

    def is_within_reach(self, host: str) -> bool:
        return self.is_here(host) or self._callers.has_called(host)

    def open(self, host: str) -> AgentLink:
        return RelayLink(self._callers.take(host))
