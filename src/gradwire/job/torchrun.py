"""The variables with which torchrun tells a worker its place. `gradwire run` sets them too."""

from collections.abc import Mapping
from dataclasses import dataclass

# Starts TORCHELASTIC_RUN_ID where the variables are our launcher's, and not torchrun's.
RUN_ID_PREFIX = "gradwire-"
# Name the network interface of torch's own backends.
INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
LOOPBACK_INTERFACE = "lo"

PLACE_VARIABLES = frozenset(
    {"RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "ROLE_NAME", "MASTER_ADDR", "MASTER_PORT"}
    | {"WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE"}
)


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """One start of all of a job's workers."""

    run_name: str
    # Where torch's store listens: on worker 0's host.
    address: str
    port: int
    restarts: int
    max_restarts: int

    def variables(
        self, *, rank: int, workers: int, local_rank: int, local_size: int, node: int, nodes: int
    ) -> dict[str, str]:
        values = {
            "RANK": rank,
            "WORLD_SIZE": workers,
            "LOCAL_RANK": local_rank,
            "LOCAL_WORLD_SIZE": local_size,
            "GROUP_RANK": node,
            "GROUP_WORLD_SIZE": nodes,
            "ROLE_NAME": "default",
            "ROLE_RANK": rank,
            "ROLE_WORLD_SIZE": workers,
            "MASTER_ADDR": self.address,
            "MASTER_PORT": self.port,
            "TORCHELASTIC_RUN_ID": RUN_ID_PREFIX + self.run_name,
            "TORCHELASTIC_RESTART_COUNT": self.restarts,
            "TORCHELASTIC_MAX_RESTARTS": self.max_restarts,
            # Otherwise worker 0 would serve the store, and on every interface.
            "TORCHELASTIC_USE_AGENT_STORE": True,
            # Still names the job's store after a script has set MASTER_PORT to a port of its own.
            "GRADWIRE_STORE_PORT": self.port,
        }
        return {name: str(value) for name, value in values.items()}


def without_place(environ: Mapping[str, str]) -> dict[str, str]:
    """A worker's environment, for a process that is not that worker: a server, or one of another job."""
    if "RANK" not in environ or "WORLD_SIZE" not in environ:
        return dict(environ)
    is_ours = environ.get("TORCHELASTIC_RUN_ID", "").startswith(RUN_ID_PREFIX)
    return {
        name: value
        for name, value in environ.items()
        if name not in PLACE_VARIABLES
        and not name.startswith(("TORCHELASTIC_", "GRADWIRE_STORE_PORT"))
        # The outer job kept to one host, which the inner one need not.
        and not (is_ours and name in INTERFACE_VARIABLES and value == LOOPBACK_INTERFACE)
    }
