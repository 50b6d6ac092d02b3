"""The hosts of a SageMaker job, which start by themselves and call the first one.

SageMaker gives the hosts no secret in common. What it does give is a private network and the list of
hosts, so the first host admits each name once, and only from the address to which that name resolves.
"""

import contextlib
import socket
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from gradwire.errors import DeadlineError, Error, UsageError
from gradwire.job import Host, Role, Slot, parse_hosts, place
from gradwire.job.hosts import is_loopback
from gradwire.job.sagemaker import Environment, LaunchOptions
from gradwire.launch.clusters.base import Cluster
from gradwire.launch.clusters.links import AgentLink
from gradwire.launch.clusters.relay import RelayLink
from gradwire.launch.errors import JobError
from gradwire.launch.protocol import Message
from gradwire.launch.spec import JobSpec
from gradwire.membership.network import keep_trying, limit_unacknowledged_time, own_addresses
from gradwire.runtime.clock import Deadline
from gradwire.wire import Connection, Endpoint, Listener, connect

_GREETING_TIMEOUT_S = 30.0


class Followers:
    """The first host's lines to the others. They outlast the job, to carry its outcome."""

    def __init__(self, environment: Environment) -> None:
        self.connections: dict[str, Connection] = {}
        # What each host has said of itself, this one too.
        self.facts = {environment.current_host: _describe(environment)}
        # At which the others found us.
        self.address = ""
        self._environment = environment

    def await_calls(self, options: LaunchOptions) -> None:
        deadline = Deadline(options.start_timeout_s)
        self.address = _own_address(self._environment, deadline)
        with Listener(options.password, address=self.address, port=options.port) as listener:
            while missing := [host for host in self._environment.hosts if host not in self.facts]:
                try:
                    connection = listener.accept(deadline.left_s)
                except DeadlineError:
                    raise JobError(
                        f"{', '.join(missing)} did not call within {options.start_timeout_s:g} s"
                    ) from None
                with contextlib.ExitStack() as stack, contextlib.suppress(Error, KeyError, TypeError):
                    stack.enter_context(connection)
                    greeting = connection.receive(_GREETING_TIMEOUT_S).header
                    if greeting["host"] in missing and _comes_from(connection, greeting["host"], deadline):
                        stack.pop_all()
                        limit_unacknowledged_time(connection)
                        host = connection.peer = greeting["host"]
                        self.connections[host], self.facts[host] = connection, greeting


class SageMakerCluster(Cluster):
    can_reopen = False

    def __init__(
        self, spec: JobSpec, environment: Environment, options: LaunchOptions, followers: Followers
    ) -> None:
        roles = spec.hosts or (parse_hosts(options.roles) if options.roles else None)
        servers = options.servers if spec.servers is None else spec.servers
        feeders = options.feeders if spec.feeders is None else spec.feeders
        hosts = spec.fill(assign_roles(environment, roles, followers.facts))
        super().__init__(place(hosts, spec.workers, servers, feeders))
        _warn_of_unread_shards(self.slots, followers.facts)
        self.addresses = [followers.address]
        self._environment, self._followers = environment, followers

    def is_here(self, host: str) -> bool:
        return host == self._environment.current_host

    def open(self, host: str) -> AgentLink:
        return RelayLink(self._followers.connections[host])

    def environment(self, slot: Slot) -> Mapping[str, str]:
        return {"NCCL_SOCKET_IFNAME": self._environment.network_interface}


def call_leader(environment: Environment, options: LaunchOptions) -> Connection:
    """The side of every other host."""
    leader, deadline = environment.hosts[0], Deadline(options.start_timeout_s)

    def call() -> Connection:
        endpoint = Endpoint(socket.gethostbyname(leader), options.port)
        return connect(endpoint, options.password, peer=leader, timeout_s=10)

    problem = f"{environment.current_host} cannot reach {leader}"
    connection = keep_trying(call, deadline, lambda error: JobError(f"{problem}: {error}"))
    limit_unacknowledged_time(connection)
    connection.send(_describe(environment))
    return connection


def assign_roles(
    environment: Environment, roles: Sequence[Host] | None, facts: Mapping[str, Message]
) -> list[Host]:
    """`roles` gives counts per host of each group. By default each GPU trains, and hosts without feed."""
    if roles is None:
        if not any(host["gpus"] for host in facts.values()):
            return [Host(name, workers=1) for name in environment.hosts]
        return [
            Host(name, workers=facts[name]["gpus"], feeders=0 if facts[name]["gpus"] else facts[name]["cpus"])
            for name in environment.hosts
        ]
    for group in roles:
        if group.name not in environment.groups:
            raise UsageError(
                f"the roles name a group {group.name!r}, but the job has {', '.join(environment.groups)}"
            )
    return [replace(group, name=name) for group in roles for name in environment.groups[group.name].hosts]


def _describe(environment: Environment) -> Message:
    sharded = [c for c in environment.channels.values() if c.is_sharded and c.mode != "Pipe"]
    return {
        "host": environment.current_host,
        "cpus": environment.num_cpus,
        "gpus": environment.num_gpus,
        "shards": [c.name for c in sharded if c.path.is_dir() and any(c.path.iterdir())],
    }


def _warn_of_unread_shards(slots: Sequence[Slot], facts: Mapping[str, Message]) -> None:
    training = {slot.host for slot in slots if slot.role is Role.WORKER}
    for host in sorted(facts.keys() - training):
        for channel in facts[host]["shards"]:
            print(
                f"gradwire: {host} has no workers, so none will read its shard of the channel {channel!r}. "
                "Limit that channel to the instance groups that train",
                file=sys.stderr,
            )


def _own_address(environment: Environment, deadline: Deadline) -> str:
    """The interface is more reliable than /etc/hosts, but hosts that share loopback differ only by name."""
    with contextlib.suppress(UsageError):
        if not is_loopback(address := own_addresses(environment.network_interface)[0]):
            return address
    return _resolve(environment.current_host, deadline)[0]


def _comes_from(connection: Connection, host: str, deadline: Deadline) -> bool:
    if connection.is_local:
        return False
    source, expected = connection.peer.rpartition(":")[0], _resolve(host, deadline)
    return source in expected or (is_loopback(source) and is_loopback(expected[0]))


def _resolve(host: str, deadline: Deadline) -> list[str]:
    look_up = partial(socket.gethostbyname_ex, host)
    return keep_trying(look_up, deadline, lambda error: JobError(f"{host} does not resolve: {error}"))[2]
