"""This host's addresses, taken from its list of interfaces and never from a probe."""

import ipaddress
import os
import socket
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from gradwire.errors import Error, PeerError, UsageError
from gradwire.job import LOOPBACK
from gradwire.runtime import clock
from gradwire.wire import Connection, Endpoint, connect

ALL_INTERFACES = "0.0.0.0"
_UNACKNOWLEDGED_LIMIT_S = 30.0
_FIRST_ATTEMPT_S = 2.0

Result = TypeVar("Result")


def _interfaces() -> dict[str, list[ipaddress.IPv4Interface]]:
    import psutil  # slow to import, and a job on one host never needs it

    states = psutil.net_if_stats()
    return {
        name: [
            ipaddress.IPv4Interface(f"{address.address}/{address.netmask or 32}")
            for address in addresses
            if address.family == socket.AF_INET
        ]
        for name, addresses in psutil.net_if_addrs().items()
        if name not in states or states[name].isup
    }


def own_addresses(interface: str | None = None) -> list[str]:
    """The IPv4 addresses of the first of the comma-separated interfaces that exists, or else of all.

    Loopback is offered only when it is named, or when there is nothing else.
    """
    interfaces = _interfaces()
    if interface is None:
        addresses = [address.ip for addresses in interfaces.values() for address in addresses]
        return [str(address) for address in addresses if not address.is_loopback] or [LOOPBACK]
    for name in interface.split(","):
        if interfaces.get(name.strip()):
            return [str(address.ip) for address in interfaces[name.strip()]]
    choices = ", ".join(name for name, addresses in interfaces.items() if addresses)
    raise UsageError(
        f"{socket.gethostname()} has no interface {interface!r} with an IPv4 address; it has {choices}"
    )


def interface_of(address: str) -> str | None:
    """The name of this host's interface that has the address."""
    return next((name for name, own in _interfaces().items() if address in (str(a.ip) for a in own)), None)


def listen_address(addresses: Sequence[str]) -> str:
    """What to bind, given the addresses that other hosts may try. With none, the job stays on this host."""
    return ALL_INTERFACES if len(addresses) > 1 else addresses[0] if addresses else LOOPBACK


def from_this_host(endpoint: Endpoint) -> Endpoint:
    return endpoint._replace(address=LOOPBACK) if endpoint.address == ALL_INTERFACES else endpoint


def is_this_host(name: str) -> bool:
    """Whether a name from a host list means this machine. A name with a user always means ssh."""
    if name.lower() in ("localhost", socket.gethostname().lower()):
        return True
    try:
        address = ipaddress.IPv4Address(socket.gethostbyname(name)) if "@" not in name else None
    except (OSError, UnicodeError):
        return False
    return address is not None and (address.is_loopback or str(address) in own_addresses())


@clock.watched()
def reach(
    addresses: Sequence[str], port: int, secret: bytes, interface: str | None, timeout_s: float
) -> tuple[str, str]:
    """Find which of the coordinator's addresses answers from here. Returns it, and our own address.

    An answer counts only if it proves the secret, because addresses such as Docker's 172.17.0.1 exist
    on many hosts. Addresses on one of our own subnets are tried first.
    """
    named = own_addresses(interface)[0] if interface else None
    subnets = [address.network for addresses in _interfaces().values() for address in addresses]
    ordered = sorted(addresses, key=lambda a: not any(ipaddress.ip_address(a) in net for net in subnets))
    deadline, attempt_s = clock.Deadline(timeout_s), _FIRST_ATTEMPT_S
    while True:
        problems = []
        for address in ordered:
            try:
                with connect(Endpoint(address, port), secret, timeout_s=attempt_s) as connection:
                    return address, named or str(connection.local_address)
            except Error as error:
                problems.append(error)
        # A refusal is final; silence may be a busy coordinator.
        if deadline.has_passed or not any(isinstance(error, TimeoutError) for error in problems):
            raise PeerError(
                f"{socket.gethostname()} cannot reach the coordinator ({'; '.join(map(str, problems))}). "
                "Check the firewall, or name an interface with --interface or GRADWIRE_INTERFACE"
            )
        attempt_s = min(2 * attempt_s, 16)


@clock.watched()
def keep_trying(
    attempt: Callable[[], Result], deadline: clock.Deadline, give_up: Callable[[Exception], Error]
) -> Result:
    """Hosts start minutes apart, and a container's name may enter the DNS later still."""
    pause_s = 0.02
    while True:
        try:
            return attempt()
        except (OSError, PeerError) as error:
            if deadline.has_passed:
                raise give_up(error) from None
        time.sleep(pause_s)
        pause_s = min(1.5 * pause_s, 0.5)


def limit_unacknowledged_time(connection: Connection, at_least_s: float | None = None) -> None:
    """Keepalive probes stop while sent data is unacknowledged, which heartbeats would make the rule."""
    if not connection.is_local and hasattr(socket, "TCP_USER_TIMEOUT"):
        with socket.socket(fileno=os.dup(connection.fileno())) as duplicate:
            duplicate.setblocking(False)  # the flag is shared, and a default timeout must not change it
            limit_ms = int(1000 * min(max(_UNACKNOWLEDGED_LIMIT_S, at_least_s or 0), 1e6))
            duplicate.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, limit_ms)
