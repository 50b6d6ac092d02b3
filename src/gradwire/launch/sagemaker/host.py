"""One host's part in a SageMaker job. The first host launches; the others call it and run its agents.

SageMaker gives the hosts no secret in common. What it does give is a private network and the list of
hosts, so the first host admits each name once, and only from the address to which that name resolves.
"""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from gradwire.errors import DeadlineError, Error, PeerError, UsageError
from gradwire.job import Role
from gradwire.job.hosts import Host, Slot, is_loopback, parse_hosts, place
from gradwire.job.sagemaker import Environment, LaunchOptions, read_environment, read_launch_options
from gradwire.launch.agent.main import Message
from gradwire.launch.clusters.base import Cluster
from gradwire.launch.clusters.links import Link
from gradwire.launch.clusters.relay import RelayLink, serve_launcher
from gradwire.launch.failure import JobError
from gradwire.launch.spec import JobSpec
from gradwire.launch.supervisor import Job, forward_signals
from gradwire.membership.network import limit_unacknowledged_time, own_addresses
from gradwire.wire import Connection, Endpoint, Listener, connect

_FAILURE_REASON_CHARACTERS = 1024
_GREETING_TIMEOUT_S = 30.0

Result = TypeVar("Result")


def run_host(spec: JobSpec) -> None:
    """Every host calls this, and all return or raise together. `spec.hosts` names instance groups."""
    environment = read_environment()
    try:
        options = read_launch_options()
        if options.is_partly_distributed:
            raise UsageError(
                "gradwire starts the workers on every instance group itself: remove `distribution`"
            )
        if spec.discovery_script is not None:
            raise UsageError("SageMaker's hosts are fixed: remove --discovery-script")
        options = replace(options, start_timeout_s=spec.start_timeout_s or options.start_timeout_s)
        if environment.current_host == environment.hosts[0]:
            _lead(spec, environment, options)
        else:
            _follow(environment, options)
    except Error as error:
        _write_failure(environment, str(error))
        raise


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


class _SageMakerCluster(Cluster):
    can_reopen = False

    def __init__(
        self, slots: list[Slot], environment: Environment, address: str, followers: Mapping[str, Connection]
    ) -> None:
        super().__init__(slots)
        self.addresses = [address]
        self._environment = environment
        self._followers = followers

    def is_here(self, host: str) -> bool:
        return host == self._environment.current_host

    def open(self, host: str) -> Link:
        return RelayLink(self._followers[host])

    def environment(self, slot: Slot) -> Mapping[str, str]:
        return {"NCCL_SOCKET_IFNAME": self._environment.network_interface}


def _lead(spec: JobSpec, environment: Environment, options: LaunchOptions) -> None:
    followers: dict[str, Connection] = {}
    facts = {environment.current_host: _describe(environment)}
    outcome: Message = {"message": f"the launcher on {environment.current_host} failed", "status": 1}
    try:
        address = _call_roll(environment, options, followers, facts) if len(environment.hosts) > 1 else ""
        roles = spec.hosts or (parse_hosts(options.roles) if options.roles else None)
        hosts = assign_roles(environment, roles, facts)
        servers = options.servers if spec.servers is None else spec.servers
        feeders = options.feeders if spec.feeders is None else spec.feeders
        slots = place(hosts, spec.workers, servers, feeders)
        _warn_of_unread_shards(slots, facts)
        # Only what is in this folder outlasts the job.
        runs_dir = os.environ.get("GRADWIRE_RUNS_DIR") or str(environment.output_data_dir / "gradwire-runs")
        spec = replace(spec, environment={"GRADWIRE_RUNS_DIR": runs_dir, **spec.environment})
        job = Job(spec, cluster=_SageMakerCluster(slots, environment, address, followers))
        with forward_signals(job):
            job.run()
        outcome = {"message": None}
    except Error as error:
        outcome = {"message": str(error), "status": getattr(error, "exit_status", 1)}
        # Before any other host can end, because SageMaker then stops them all.
        _write_failure(environment, str(error))
        raise
    finally:
        for connection in followers.values():
            with contextlib.suppress(Error):
                connection.send({"kind": "outcome", **outcome}, timeout_s=_GREETING_TIMEOUT_S)
        for connection in followers.values():
            # Closing with something unread would reset the connection, and might lose the outcome.
            with connection, contextlib.suppress(Error):
                while True:
                    connection.receive(_GREETING_TIMEOUT_S)


def _call_roll(
    environment: Environment,
    options: LaunchOptions,
    followers: dict[str, Connection],
    facts: dict[str, Message],
) -> str:
    """Fills in the last two arguments, and returns the address at which the others found us."""
    deadline = time.monotonic() + options.start_timeout_s
    address = _own_address(environment, deadline)
    with Listener(options.password, address=address, port=options.port) as listener:
        while missing := [host for host in environment.hosts if host not in facts]:
            try:
                connection = listener.accept(max(deadline - time.monotonic(), 0))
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
                    connection.peer = greeting["host"]
                    followers[greeting["host"]], facts[greeting["host"]] = connection, greeting
    return address


def _follow(environment: Environment, options: LaunchOptions) -> None:
    leader, deadline = environment.hosts[0], time.monotonic() + options.start_timeout_s

    def call() -> Connection:
        endpoint = Endpoint(socket.gethostbyname(leader), options.port)
        return connect(endpoint, options.password, peer=leader, timeout_s=10)

    with _keep_trying(call, deadline, f"{environment.current_host} cannot reach {leader}") as connection:
        limit_unacknowledged_time(connection)
        connection.send(_describe(environment))
        print(f"gradwire: the output of this host's processes is in the log of {leader}", file=sys.stderr)
        if threading.current_thread() is threading.main_thread():
            # SageMaker signals every host. The first one stops the job, perhaps after a checkpoint.
            signal.signal(signal.SIGTERM, lambda *_: None)
        try:
            outcome = serve_launcher(connection)
        except PeerError as error:
            raise JobError(
                f"{environment.current_host} lost the launcher, or was refused by it: {error}"
            ) from None
    if outcome["message"] is not None:
        _write_failure(environment, outcome["message"])
        raise JobError(_summarize(outcome["message"]), outcome["status"])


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


def _own_address(environment: Environment, deadline: float) -> str:
    """The interface is more reliable than /etc/hosts, but hosts that share loopback differ only by name."""
    with contextlib.suppress(UsageError):
        if not is_loopback(address := own_addresses(environment.network_interface)[0]):
            return address
    return _resolve(environment.current_host, deadline)[0]


def _comes_from(connection: Connection, host: str, deadline: float) -> bool:
    if connection.is_local:
        return False
    source, expected = connection.peer.rpartition(":")[0], _resolve(host, deadline)
    return source in expected or (is_loopback(source) and is_loopback(expected[0]))


def _resolve(host: str, deadline: float) -> list[str]:
    return _keep_trying(partial(socket.gethostbyname_ex, host), deadline, f"{host} does not resolve")[2]


def _keep_trying(attempt: Callable[[], Result], deadline: float, problem: str) -> Result:
    """Hosts start minutes apart, and their names enter the DNS later still."""
    pause_s = 0.02
    while True:
        try:
            return attempt()
        except (OSError, PeerError) as error:
            if time.monotonic() > deadline:
                raise JobError(f"{problem}: {error}") from None
        time.sleep(pause_s)
        pause_s = min(1.5 * pause_s, 2.0)


def _summarize(message: str) -> str:
    """A failure's heading and its exception, without the frames between them."""
    heading, *lines = message.splitlines() or [""]
    last_frame = max((n for n, line in enumerate(lines) if line.startswith(" ")), default=-1)
    return "\n".join([heading, *lines[last_frame + 1 :]])[:_FAILURE_REASON_CHARACTERS]


def _write_failure(environment: Environment, message: str) -> None:
    """SageMaker shows only the file's beginning, and a traceback's point is at its end."""
    summary = _summarize(message)
    # The first account stays, which may be the script's own.
    with contextlib.suppress(OSError):
        environment.failure_file.parent.mkdir(parents=True, exist_ok=True)
        with environment.failure_file.open("x", errors="backslashreplace") as file:
            file.write(f"{summary}\n" if summary == message else f"{summary}\n\n{message}\n")
