"""Chooses the transports of a group's ranks, and runs their operations on them."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from gradwire.collectives.gpu import GpuRunner, LaunchOrder
from gradwire.collectives.header import Match
from gradwire.collectives.mesh.directory import CHECK_INTERVAL_S
from gradwire.collectives.mesh.links import PeerLinks
from gradwire.collectives.mesh.tree import form_group
from gradwire.collectives.operation import Operation
from gradwire.collectives.transports.base import Alone, Transport
from gradwire.collectives.transports.channel import SlotChannel, create_segment
from gradwire.collectives.transports.gloo import GlooTransport
from gradwire.collectives.transports.hierarchy import HierarchicalTransport
from gradwire.collectives.transports.pipeline import Pipeline
from gradwire.collectives.transports.shared import SharedMemoryTransport
from gradwire.collectives.transports.staged import StagedTransport
from gradwire.errors import UsageError
from gradwire.job import usable_cores
from gradwire.wire import SharedMemory

logger = logging.getLogger("gradwire")


class Routes:
    """All ranks of a group construct this together, when the group is first used.

    `announced` is shared by a process's groups, so that each choice is logged once.
    """

    def __init__(self, links: PeerLinks, choice: str, order: LaunchOrder, announced: set[str]) -> None:
        self._links, self._choice, self._order, self._announced = links, choice, order, announced
        self._gpu: GpuRunner | None = None
        self._cores = usable_cores()
        self.pipeline = pipeline = Pipeline(links)
        everyone = range(len(links.ranks))
        hosts, self.exchange = form_group(links, choice)
        neighbours = next(ranks for ranks in hosts if links.position in ranks)
        channel = self._attach(neighbours)
        back = self._attach(neighbours, pipeline.require_intact) if len(hosts) > 1 else None
        problem = next((each for each in (channel, back) if isinstance(each, str)), None)
        failures = [failure for failure in self.exchange.share(problem) if failure]
        if choice == "shm" and (failures or len(hosts) > 1):
            cause = failures[0] if failures else "the ranks are on several hosts"
            raise UsageError(f"shared memory is forced, but {cause}; unset GRADWIRE_TRANSPORT")
        if failures and links.position == 0:
            logger.warning("gradwire: no shared memory (%s); falling back to the slower Gloo", failures[0])

        self.cpu: Transport
        self.channel: SlotChannel | None = None  # if all ranks share one
        within, handing_back = (
            SharedMemoryTransport(each) if isinstance(each, SlotChannel) else Alone()
            for each in (channel, back)
        )
        flat = partial(GlooTransport, links, pipeline, everyone, "all")
        if failures or len(hosts) == len(everyone):
            within.close()
            handing_back.close()
            self.cpu = flat()
        elif len(hosts) == 1:
            assert isinstance(channel, SlotChannel)
            self.cpu, self.exchange, self.channel = within, channel, channel
        else:
            firsts = [ranks[0] for ranks in hosts]
            across = GlooTransport(links, pipeline, firsts, "hosts") if links.position in firsts else None
            self.cpu = HierarchicalTransport(
                hosts, links.position, pipeline, within, handing_back, across, flat
            )
        self._announce(self.cpu, "CPU")

    @property
    def competes_for_cores(self) -> bool:
        """Whether moving CPU tensors in the background would only take time from the script's own threads."""
        threads = torch.get_num_threads() * self._links.member.settings.local_size
        return self.channel is not None and threads >= self._cores

    def run(self, operation: Operation, match: Match) -> bool:
        """Gives it its result. True if it `overlaps` and is still in the pipeline."""
        if operation.in_inference_mode != torch.is_inference_mode_enabled():
            with torch.inference_mode(operation.in_inference_mode):
                return self.run(operation, match)
        if operation.device is not None:
            operation.result = self._run_on_device(operation, match)
            return False
        if not operation.overlaps:
            self.cpu.finish()
        operation.result = operation.run(self.cpu, match)
        if not operation.overlaps:
            self.cpu.finish()
        return operation.overlaps and self.pipeline.is_busy

    def is_transferring(self) -> bool:
        """Gives one that is just ending the time to do so."""
        return not self.pipeline.await_end(CHECK_INTERVAL_S)

    def close(self) -> None:
        self.pipeline.close()
        if self._gpu is not None:
            self._gpu.close()
        self.cpu.close()

    def _run_on_device(self, operation: Operation, match: Match) -> Any:
        if operation.ready_on_gpu is None:
            return operation.run(StagedTransport(self.cpu), match)
        if self._gpu is None:
            staged = StagedTransport(self.cpu)
            self._gpu = GpuRunner(self._links, self.exchange, staged, self._order, self._choice)
        return self._gpu.run(operation, match, lambda transport: self._announce(transport, "CUDA"))

    def _attach(
        self, positions: Sequence[int], check: Callable[[], None] | None = None
    ) -> SlotChannel | str | None:
        """A channel among this host's ranks, None if we are alone here, or the reason why there is none."""
        links = self._links
        if len(positions) == 1:
            return None
        try:
            if links.position != positions[0]:
                (offer,) = links.receive(positions[:1])
                return offer.header or SlotChannel(
                    SharedMemory(offer.descriptors[0]), links, positions, check
                )
            segment = create_segment(len(positions))
        except OSError as error:
            if links.position == positions[0]:
                for peer in positions[1:]:
                    links.send(peer, str(error))
            return str(error)
        for peer in positions[1:]:
            links.send(peer, None, descriptors=[segment.descriptor])
        return SlotChannel(segment, links, positions, check)

    def _announce(self, transport: Transport, kind: str) -> None:
        choice = f"{kind} tensors travel over {transport.name}"
        if choice not in self._announced:
            self._announced.add(choice)
            if self._links.position == 0:
                logger.info("gradwire: %s", choice)
