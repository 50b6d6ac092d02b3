"""Where a job runs: which process goes on which host, and how to start an agent there."""

from collections import Counter
from collections.abc import Mapping, Sequence

from gradwire.job import Host, Role, Slot
from gradwire.launch.clusters.links import AgentLink
from gradwire.membership.network import own_addresses


class Cluster:
    """This machine alone. Subclasses add other hosts."""

    # The coordinator's addresses, where the engine knows better than the list of interfaces.
    addresses: list[str] | None = None
    # Whether a host that lacks the launcher's working folder is an error. Otherwise it uses its own.
    requires_cwd = True

    # Whether `survey` can give anything new, and whether `open` works again for a host that was lost.
    can_change = False
    can_reopen = True

    def __init__(self, slots: list[Slot], hosts: Sequence[Host] = ()) -> None:
        """`hosts` may have slots to spare, which an elastic job can use later."""
        self.slots = slots
        # How many workers each host can take, at the start.
        self.offer: dict[str, int] = {host.name: host.workers for host in hosts if host.workers} or dict(
            Counter(slot.host for slot in slots if slot.role is Role.WORKER)
        )

    def survey(self) -> dict[str, int]:
        """Like `offer`, for now. Runs on a thread of its own, and may take a while."""
        return self.offer

    def spans_hosts(self, *, is_elastic: bool) -> bool:
        """Whether a process may ever run on another machine."""
        hosts = {slot.host for slot in self.slots}.union(self.offer if is_elastic else ())
        return not all(map(self.is_here, hosts))

    def coordinator_addresses(self, interface: str | None, *, is_elastic: bool) -> list[str]:
        """Those that other hosts may try. A job that stays on this machine has none."""
        if not self.spans_hosts(is_elastic=is_elastic):
            return []
        return own_addresses(interface)[:1] if interface else self.addresses or own_addresses()

    def is_here(self, host: str) -> bool:
        """Whether the launcher starts this host's agent itself, as its own child."""
        return True

    def is_within_reach(self, host: str) -> bool:
        """Whether `open` is worth trying now."""
        return True

    def open(self, host: str) -> AgentLink:
        """Start an agent on a host that is not here. Does not wait for it."""
        raise KeyError(host)

    def environment(self, slot: Slot) -> Mapping[str, str]:
        """What a process needs besides the environment of its agent."""
        return {}

    def close(self) -> None:
        """Give back whatever was reserved."""
