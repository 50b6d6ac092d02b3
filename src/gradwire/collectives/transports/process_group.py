"""What Gloo and NCCL share, as backends of `torch.distributed`."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from gradwire.collectives.mesh.links import PeerLinks
from gradwire.collectives.store import CoordinatorStore
from gradwire.collectives.transports.algorithms import as_bytes
from gradwire.trace.meter import meter

# Liveness checks end our waits. This is only the backends' last resort.
BACKEND_TIMEOUT = timedelta(hours=24)
MESSAGE_BYTES = 1 << 30  # the backends count bytes in 32 bits here and there


def store_for(links: PeerLinks, name: str, check: Callable[[], None]) -> CoordinatorStore:
    """Where one backend's ranks meet. Its keys are new for each `init`."""
    prefix = f"{links.directory.prefix}/{links.key}/{name}/"
    return CoordinatorStore(links.member, prefix, check, BACKEND_TIMEOUT)


def begin_alltoall(
    index: int, source: Tensor, counts: Sequence[Sequence[int]], out: Tensor
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """Copies this rank's own run. Gives the run for each rank, and the room for each one's."""
    sent, received = source.split(list(counts[index])), out.split([row[index] for row in counts])
    received[index].copy_(sent[index])
    meter.moved_bytes += source.nbytes - sent[index].nbytes
    return sent, received


def broadcast_on(backend: Any, tensor: Tensor, root: int) -> None:
    """NCCL's wait holds up the current stream, and Gloo's this thread."""
    options = dist.BroadcastOptions()
    options.timeout, options.rootRank = BACKEND_TIMEOUT, root
    for part in as_bytes(tensor).split(MESSAGE_BYTES):
        backend.broadcast([part], options).wait()
