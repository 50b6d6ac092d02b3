"""Where a job runs: which process goes on which host, and how to start an agent there."""

from collections.abc import Mapping

from gradwire.job.hosts import Slot
from gradwire.launch.links import Link


class Cluster:
    """This machine alone. Subclasses add other hosts."""

    # The coordinator's addresses, where the engine knows better than the list of interfaces.
    addresses: list[str] | None = None
    # Whether a host that lacks the launcher's working folder is an error. Otherwise it uses its own.
    requires_cwd = True

    def __init__(self, slots: list[Slot]) -> None:
        self.slots = slots

    def is_here(self, host: str) -> bool:
        """Whether the launcher starts this host's agent itself, as its own child."""
        return True

    def open(self, host: str) -> Link:
        """Start an agent on a host that is not here. Does not wait for it."""
        raise KeyError(host)

    def environment(self, slot: Slot) -> Mapping[str, str]:
        """What a process needs besides the environment of its agent."""
        return {}

    def close(self) -> None:
        """Give back whatever was reserved."""
