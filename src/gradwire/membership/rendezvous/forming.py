"""Forms a job out of processes that another engine started.

Worker 0, or DMLC's scheduler, starts the coordinator and posts an invitation in a rendezvous store. The
others read it, find the address that reaches the coordinator from their host, and join.
"""

import contextlib
import json
import multiprocessing
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from gradwire.errors import DeadlineError, PeerError, UsageError
from gradwire.job import LOOPBACK, Role, Settings
from gradwire.job.engines import Engine
from gradwire.job.roles import ROLE_MODULES
from gradwire.membership.client.member import Member
from gradwire.membership.client.termination import SigtermHandler
from gradwire.membership.coordinator.process import CoordinatorProcess
from gradwire.membership.coordinator.server import Coordinator
from gradwire.membership.network import (
    ALL_INTERFACES,
    from_this_host,
    is_this_host,
    keep_trying,
    own_addresses,
    reach,
)
from gradwire.membership.rendezvous.servers_and_feeders import ServersAndFeeders, child_environment
from gradwire.membership.rendezvous.stores import RendezvousStore, choose_store, has_only_neighbours
from gradwire.runtime.clock import Deadline, watched
from gradwire.runtime.waiting import Wait
from gradwire.wire import Endpoint

_WARNING_S = 30.0
# Slurm kills the coordinator once its node's tasks have ended, so worker 0 waits for the others. The limit
# is for a worker 0 that gave up by sys.exit() while they wait for it inside something that is not ours.
_LINGER_S = 10.0


def form_job(settings: Settings, info: Any) -> tuple[Member, Callable[[], None]]:
    """Returns the member once all workers have joined, and what to call at exit after it has left."""
    engine = settings.engine
    assert engine is not None
    if engine.name == "sagemaker" and not _is_entry_script():
        return Member(replace(settings, engine=None, servers=0, feeders=0), info), lambda: None
    if engine.name == "sagemaker":
        # This process stands for its whole host. It becomes the launcher, which runs the script again.
        _become(["gradwire.cli", "run", "--on", "sagemaker", "--", sys.executable, *sys.orig_argv[1:]], {})
    if engine.is_scheduler:
        _schedule(settings, engine)
    coordinator = None
    with contextlib.ExitStack() as until_joined, contextlib.ExitStack() as on_failure:
        if settings.rank == 0 and engine.name != "dmlc":
            if engine.one_host and engine.is_guessed:
                engine = replace(engine, one_host=has_only_neighbours(settings, engine))
            address, addresses = _where_to_listen(settings, engine)
            coordinator = CoordinatorProcess(settings.secret, settings.counts, address)
            on_failure.callback(coordinator.close)
            endpoint = from_this_host(coordinator.endpoint)
            until_joined.enter_context(_invitation(settings, engine, endpoint, addresses))
            settings = replace(settings, coordinator=list(endpoint), bind_address=endpoint.address)
        else:
            settings = _accept_invitation(settings, engine)
        if settings.role is not Role.WORKER:
            _become([ROLE_MODULES[settings.role]], settings.to_environment())
        member = Member(settings, info)
        member.take_place()
        on_failure.pop_all()
    others = ServersAndFeeders(member) if engine.name != "dmlc" else None

    def finish() -> None:
        is_needed = bool(others and others.processes)
        if not member.has_crashed and (is_needed or coordinator):
            member.ended.wait(None if is_needed else _LINGER_S)
        if others is not None:
            others.stop(patiently=not member.has_crashed)
        if coordinator is not None and member.ended.is_set():
            coordinator.close()

    return member, finish


def _where_to_listen(settings: Settings, engine: Engine) -> tuple[str, list[str]]:
    """The address to bind, and those that other hosts may try."""
    if engine.one_host:
        return LOOPBACK, [LOOPBACK]
    addresses = own_addresses(settings.interface)
    return (addresses[0], addresses[:1]) if settings.interface else (ALL_INTERFACES, addresses)


@contextlib.contextmanager
def _invitation(
    settings: Settings, engine: Engine, endpoint: Endpoint, addresses: list[str]
) -> Iterator[None]:
    """Stays posted during the block."""
    secret = None if engine.has_secret else settings.secret.hex()
    with contextlib.ExitStack() as stack:
        if (store := _store(settings, engine)) is not None:
            store.post(json.dumps({"endpoint": endpoint, "addresses": addresses, "secret": secret}).encode())
            stack.callback(store.withdraw)
        yield


def _store(settings: Settings, engine: Engine) -> RendezvousStore | None:
    """DMLC's variables give the address, so with the user's secret there is nothing left to tell."""
    return None if engine.name == "dmlc" and engine.has_secret else choose_store(settings, engine)


@watched()
def _accept_invitation(settings: Settings, engine: Engine) -> Settings:
    deadline, pause_s = Deadline(settings.start_timeout_s), 0.005
    wait = Wait(
        f"{settings.label} on {settings.host}",
        warning_s=_WARNING_S,
        timeout_s=settings.start_timeout_s,
        remedy="if the start is only slow, raise GRADWIRE_START_TIMEOUT_S",
    )
    store = _store(settings, engine)
    while True:
        try:
            if store is None:
                return _follow(settings, engine, {"secret": None}, deadline)
            if (invitation := store.read()) is not None:
                return _follow(settings, engine, json.loads(invitation), deadline)
            poster = "the scheduler" if engine.name == "dmlc" else "worker 0"
            problem = f"found no invitation from {poster} {store.whereabouts}"
            if engine.name == "dmlc" and not engine.one_host:
                problem += ", or give every process the same GRADWIRE_SECRET"
        except PeerError as error:
            if not engine.reuses_names:
                raise PeerError(f"{settings.label}: {error}") from None
            problem = f"failed to join: {error}"
        wait.check(partial("the coordinator, and {}".format, problem))
        time.sleep(pause_s)
        pause_s = min(1.5 * pause_s, 0.25)


def _follow(
    settings: Settings, engine: Engine, invitation: Mapping[str, Any], deadline: Deadline
) -> Settings:
    if invitation["secret"] is None and not engine.has_secret:
        raise UsageError(
            f"{settings.label} on {settings.host} lacks the GRADWIRE_SECRET that the others have"
        )
    # A user who supplies the secret does not trust the store, so nothing in it may replace theirs.
    secret = settings.secret if engine.has_secret else bytes.fromhex(invitation["secret"])
    if engine.name == "dmlc":
        assert engine.address is not None
        endpoint = Endpoint(_resolve(engine.address[0], deadline), engine.address[1])
        addresses = [endpoint.address]
    else:
        endpoint, addresses = Endpoint(*invitation["endpoint"]), invitation["addresses"]
    address = endpoint.address
    if not _is_beside(endpoint):
        timeout_s = min(deadline.left_s, 30)
        dialled, address = reach(addresses, endpoint.port, secret, settings.interface, timeout_s)
        endpoint = endpoint._replace(address=dialled)
    return replace(settings, coordinator=list(endpoint), secret=secret, bind_address=address)


def _is_beside(endpoint: Endpoint) -> bool:
    with socket.socket(socket.AF_UNIX) as sock:
        sock.settimeout(10)
        return bool(endpoint.local_name) and sock.connect_ex(f"\0{endpoint.local_name}") == 0


def _resolve(host: str, deadline: Deadline) -> str:
    return keep_trying(
        partial(socket.gethostbyname, host),
        deadline,
        lambda error: DeadlineError(f"the scheduler's name {host!r} does not resolve: {error}"),
    )


def _schedule(settings: Settings, engine: Engine) -> NoReturn:
    """DMLC's scheduler: coordinate until the workers have gone, then exit without running the script."""
    deadline = Deadline(settings.start_timeout_s)
    wait = Wait("the scheduler", timeout_s=settings.start_timeout_s, remedy="check that each was started")
    everybody = f"{settings.workers} workers, {settings.servers} servers and {settings.feeders} feeders"
    assert engine.address is not None
    address, port = _resolve(engine.address[0], deadline), engine.address[1]
    # Behind address translation, the name that the others use is not one of ours.
    address = address if is_this_host(address) else ALL_INTERFACES
    with Coordinator(settings.secret, settings.counts, address=address, port=port) as coordinator:
        termination = SigtermHandler(lambda: coordinator.is_looping)
        termination.take_over()
        with _invitation(settings, engine, coordinator.endpoint, []):
            while not coordinator.has_everybody:
                wait.check(lambda: everybody)
                time.sleep(0.02)
        while not coordinator.ended.wait(0.1):
            if termination.was_received:
                coordinator.request_stop()
    raise SystemExit(0)


def _is_entry_script() -> bool:
    """A notebook's kernel, or a child from multiprocessing, must not be run again from the top."""
    has_file = hasattr(sys.modules["__main__"], "__file__")
    return has_file and "ipykernel" not in sys.modules and multiprocessing.parent_process() is None


def _become(module_and_arguments: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    command = [sys.executable, "-m", *module_and_arguments]
    os.execve(sys.executable, command, child_environment(environment))
