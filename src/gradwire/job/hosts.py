"""Host lists and hostfiles, and the placing of a job's processes on those hosts."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gradwire.errors import UsageError
from gradwire.job.roles import Role, label
from gradwire.job.text import decode

MAX_PROCESSES = 65536
MAX_HOST_LIST_BYTES = 4 << 20

# A name never starts with a dash, so ssh cannot take it for an option.
_NAME = r"(?:\w[\w.-]*@)?\w[\w.-]*"
_KEYS = {"slots": "workers", "workers": "workers", "servers": "servers", "feeders": "feeders"}
# Open MPI's hostfiles may carry these; they limit oversubscription, which means nothing here.
_IGNORED_KEYS = ("max_slots", "max-slots")
_FORMS = "write `name`, `name:2`, `name slots=2` or `name workers=2 servers=1 feeders=8`"


@dataclass(frozen=True)
class Host:
    """A machine, and how many processes of each role it is to run."""

    name: str
    workers: int = 0
    servers: int = 0
    feeders: int = 0

    def count(self, role: Role) -> int:
        return getattr(self, f"{role}s")


@dataclass(frozen=True)
class Slot:
    """One process's place. Local and cross ranks count within its role."""

    role: Role
    rank: int
    host: str
    local_rank: int
    local_size: int
    cross_rank: int
    cross_size: int

    @property
    def label(self) -> str:
        return label(self.role, self.rank)


def is_loopback(name: str) -> bool:
    """Whether a name or an address is loopback as it is written. Nothing is looked up."""
    return re.fullmatch(r"localhost|::1|127(\.[0-9]+){1,3}", name.lower()) is not None


def parse_hosts(text: str) -> list[Host]:
    """Parse `a:2,b:workers=2:servers=1,c`. A bare name has one worker; repeated names add up."""
    entries = [entry.strip() for entry in text.split(",") if entry.strip()]
    return _merge((_parse_entry(entry, "the host list") for entry in entries), "the host list")


def read_hostfile(path: str | Path) -> list[Host]:
    """Read one host per line, in any form that `parse_hosts` takes. `#` starts a comment."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_HOST_LIST_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read the hostfile {path}: {error.strerror}") from None
    return _merge(parse_host_lines(data, f"the hostfile {path}"), f"the hostfile {path}")


def parse_host_lines(data: bytes, source: str, default_workers: int = 1) -> list[Host]:
    """A host for each line of a hostfile, or of a discovery script's output. There may be none."""
    if len(data) > MAX_HOST_LIST_BYTES:
        raise UsageError(f"{source} is larger than {MAX_HOST_LIST_BYTES >> 20} MB")
    text = decode(data, source)
    entries = ((number, line.partition("#")[0].strip()) for number, line in enumerate(text.splitlines(), 1))
    return [
        _parse_entry(entry, f"{source}, line {number}", default_workers) for number, entry in entries if entry
    ]


def _parse_entry(entry: str, where: str, default_workers: int = 1) -> Host:
    def refuse(problem: str) -> UsageError:
        return UsageError(f"{where}: {problem} in {entry[:200]!r}; {_FORMS}")

    if len(entry) > 1000:
        raise refuse("too much text")
    name, *options = re.split(r"\s*:\s*|\s+", re.sub(r"\s*=\s*", "=", entry))
    # Binary data that starts like UTF-16 reads as letters of other scripts, with none of ASCII among them.
    if not (re.fullmatch(_NAME, name) and re.search(r"\w", name, re.ASCII)):
        raise refuse("no valid host name")
    counts: dict[str, int] = {}
    for option in options:
        key, _, value = option.lower().rpartition("=")
        if not re.fullmatch(r"[0-9]{1,9}", value):
            raise refuse(f"{value!r} is not a count")
        if key in _IGNORED_KEYS:
            continue
        role = _KEYS.get(key or "slots")
        if role is None:
            raise refuse(f"{key!r} is not known")
        if role in counts:
            raise refuse(f"{role} are given twice")
        counts[role] = int(value)
    return Host(name, **(counts or {"workers": default_workers}))


def _merge(hosts: Iterable[Host], where: str) -> list[Host]:
    merged: dict[str, Host] = {}
    for host in hosts:
        earlier = merged.get(host.name, Host(host.name))
        merged[host.name] = Host(host.name, *(earlier.count(role) + host.count(role) for role in Role))
    if not merged:
        raise UsageError(f"{where} names no host; {_FORMS}")
    return list(merged.values())


def place(
    hosts: Sequence[Host], workers: int | None = None, servers: int | None = None, feeders: int | None = None
) -> list[Slot]:
    """Give every process a host. A count of None means as many as the hosts list.

    Ranks fill each host in turn. Servers or feeders that no host lists are dealt out over the
    hosts that have workers.
    """
    slots: list[Slot] = []
    for role, wanted in zip(Role, (workers, servers, feeders), strict=True):
        listed = sum(host.count(role) for host in hosts)
        total = listed if wanted is None else wanted
        minimum = 1 if role is Role.WORKER else 0
        if not isinstance(total, int) or not minimum <= total <= MAX_PROCESSES:
            raise UsageError(f"a job has from {minimum} to {MAX_PROCESSES} {role}s, not {total!r}")
        if listed or role is Role.WORKER:
            if total > listed:
                raise UsageError(f"{total} {role}s were asked for, but the hosts have slots for {listed}")
            names: list[str] = []
            for host in hosts:
                names += [host.name] * min(host.count(role), total - len(names))
        else:
            used = list(dict.fromkeys(slot.host for slot in slots if slot.role is Role.WORKER))
            names = [used[rank % len(used)] for rank in range(total)]
        slots += number(role, names)
    return slots


def number(role: Role, hosts_by_rank: Sequence[str]) -> list[Slot]:
    """Work out local and cross ranks from the host of each rank."""
    on_host: Counter[str] = Counter()
    at_local_rank: Counter[int] = Counter()
    slots = []
    for rank, host in enumerate(hosts_by_rank):
        local_rank = on_host[host]
        slots.append(Slot(role, rank, host, local_rank, 0, at_local_rank[local_rank], 0))
        on_host[host] += 1
        at_local_rank[local_rank] += 1
    return [
        replace(slot, local_size=on_host[slot.host], cross_size=at_local_rank[slot.local_rank])
        for slot in slots
    ]
