"""Workers that are threads, and need no torch. Their members, sockets, trees and engines are the real ones.

Only the transports are left out: an operation's result is everybody's notes. A host is a loopback address.
"""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

from gradwire.collectives.header import describe
from gradwire.collectives.mesh.directory import PeerDirectory
from gradwire.collectives.mesh.links import PeerLinks
from gradwire.collectives.mesh.tree import form_group
from gradwire.collectives.negotiation.engine import GroupEngine
from gradwire.membership import Member
from gradwire.wire.frames import encode_head


class Call:
    """What the engine needs of an `Operation`."""

    joinable = finished = False
    timeout_s = result = error = None

    def __init__(self, name, signature, note):
        self.name, self.signature, self.note = name, signature, note

    def __str__(self):
        return describe(self.name, self.signature)


class _CountingLinks(PeerLinks):
    def __init__(self, counts, *arguments):
        super().__init__(*arguments)
        self._counts = counts

    def send(self, peer, header, payloads=(), descriptors=()):
        if isinstance(header, dict):
            self._counts["notices"] += 1
        else:
            self._counts["messages"] += 1
            self._counts["bytes"] += len(encode_head(header)) + sum(map(len, payloads))
        super().send(peer, header, payloads, descriptors)


class SimulatedWorker:
    def __init__(self, job, rank, host):
        """`job` is the settings that all workers share, and `host` a number."""
        address = f"127.1.{host // 250}.{host % 250 + 1}"
        self.member = Member(
            replace(job, rank=rank, process_id=rank, host=f"host{host}", bind_address=address)
        )
        self.counts = Counter()
        self._enter_generation()

    @property
    def sockets(self):
        return len(self.links._connections)

    def call(self, name, note=None, **signature):
        """Gives everybody's note."""
        self.engine.run(call := Call(name, {"kind": "call", **signature}, note))
        if call.error is not None:
            raise call.error
        return call.result

    def regroup(self, report, loss):
        self.leave_generation()
        generation = self.member.regroup(report, loss)
        self._enter_generation()
        return generation

    def leave_generation(self):
        self.engine.close(drain=False)
        self._directory.close()

    def close(self):
        self.leave_generation()
        self.member.leave()
        self.member.close()

    def _enter_generation(self):
        settings, self._directory = self.member.settings, PeerDirectory(self.member, 0)
        self.links = _CountingLinks(
            self.counts, self._directory, "world", range(settings.workers), settings.rank
        )
        self.engine = GroupEngine(settings, self.links, self._make_routes)

    def _make_routes(self, links):
        self.hosts, tree = form_group(links, "auto")

        def exchange(message):
            self.counts["rounds"] += 1
            return tree.exchange(message)

        def run(call, match):
            call.result = match.notes

        return SimpleNamespace(
            exchange=SimpleNamespace(exchange=exchange), run=run, is_transferring=bool, close=lambda: None
        )
