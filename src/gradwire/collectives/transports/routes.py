"""Finds out how a group's ranks can reach each other, and chooses their transports."""

import logging
from collections.abc import Sequence
from typing import Any

from gradwire.collectives.gpu import GpuRunner, LaunchOrder
from gradwire.collectives.mesh.exchange import Exchange, SocketExchange
from gradwire.collectives.mesh.links import PeerLinks
from gradwire.collectives.operation import Match, Operation
from gradwire.collectives.transports.base import Alone, Transport
from gradwire.collectives.transports.channel import SlotChannel, create_segment
from gradwire.collectives.transports.gloo import GlooTransport
from gradwire.collectives.transports.hierarchy import HierarchicalTransport
from gradwire.collectives.transports.shared import SharedMemoryTransport
from gradwire.collectives.transports.staged import StagedTransport
from gradwire.errors import UsageError
from gradwire.wire import SharedMemory

logger = logging.getLogger("gradwire")


class Routes:
    """All ranks of a group construct this together, when the group is first used.

    `announced` is shared by a process's groups, so that each choice is logged once.
    """

    def __init__(self, links: PeerLinks, choice: str, order: LaunchOrder, announced: set[str]) -> None:
        self._links, self._choice, self._order, self._announced = links, choice, order, announced
        self._gpu: GpuRunner | None = None
        links.open()
        everyone = range(len(links.ranks))
        self.exchange: Exchange = SocketExchange(links, everyone)
        hosts = self._find_hosts()
        neighbours = next(ranks for ranks in hosts if links.position in ranks)
        channel = self._attach(neighbours)
        reports = self.exchange.share(channel if isinstance(channel, str) else None)
        failures = [failure for failure in reports if failure]
        if choice == "shm" and (failures or len(hosts) > 1):
            cause = failures[0] if failures else "the ranks are on several hosts"
            raise UsageError(f"shared memory is forced, but {cause}; unset GRADWIRE_TRANSPORT")
        if failures and links.position == 0:
            logger.warning("gradwire: no shared memory (%s); falling back to the slower Gloo", failures[0])

        self.cpu: Transport
        within = SharedMemoryTransport(channel) if isinstance(channel, SlotChannel) else Alone()
        if failures or len(hosts) == len(everyone):
            within.close()
            self.cpu = GlooTransport(links, everyone, "all")
        elif len(hosts) == 1:
            assert isinstance(channel, SlotChannel)
            self.cpu, self.exchange = within, channel
        else:
            firsts = [ranks[0] for ranks in hosts]
            across = GlooTransport(links, firsts, "hosts") if links.position in firsts else None
            self.cpu = HierarchicalTransport(
                hosts, links.position, within, across, lambda: GlooTransport(links, everyone, "all")
            )
        self._announce(self.cpu, "CPU")

    def run_on_device(self, operation: Operation, match: Match) -> Any:
        if operation.ready_on_gpu is None:
            return operation.run(StagedTransport(self.cpu), match)
        if self._gpu is None:
            staged = StagedTransport(self.cpu)
            self._gpu = GpuRunner(self._links, self.exchange, staged, self._order, self._choice)
        return self._gpu.run(operation, match, lambda transport: self._announce(transport, "CUDA"))

    def close(self) -> None:
        if self._gpu is not None:
            self._gpu.close()
        self.cpu.close()

    def _find_hosts(self) -> list[list[int]]:
        """The group's positions by host. Ranks that must not share memory count as hosts of their own."""
        links = self._links
        first_neighbour = next(peer for peer in range(len(links.ranks)) if links.is_local(peer))
        firsts, choices = zip(*self.exchange.share((first_neighbour, self._choice)), strict=True)
        if len(set(choices)) > 1:
            raise UsageError(f"GRADWIRE_TRANSPORT must be equal on all ranks, but is {', '.join(choices)}")
        hosts: dict[int, list[int]] = {}
        for position, first in enumerate(firsts):
            hosts.setdefault(position if self._choice == "gloo" else first, []).append(position)
        return list(hosts.values())

    def _attach(self, positions: Sequence[int]) -> SlotChannel | str | None:
        """A channel among this host's ranks, None if we are alone here, or the reason why there is none."""
        links = self._links
        if len(positions) == 1:
            return None
        try:
            if links.position != positions[0]:
                (offer,) = links.receive(positions[:1])
                return offer.header or SlotChannel(SharedMemory(offer.descriptors[0]), links, positions)
            segment = create_segment(len(positions))
        except OSError as error:
            if links.position == positions[0]:
                for peer in positions[1:]:
                    links.send(peer, str(error))
            return str(error)
        for peer in positions[1:]:
            links.send(peer, None, [segment.descriptor])
        return SlotChannel(segment, links, positions)

    def _announce(self, transport: Transport, kind: str) -> None:
        choice = f"{kind} tensors travel over {transport.name}"
        if choice not in self._announced:
            self._announced.add(choice)
            if self._links.position == 0:
                logger.info("gradwire: %s", choice)
