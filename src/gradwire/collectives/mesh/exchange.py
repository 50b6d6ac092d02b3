"""An allgather of short messages: all that ranks need in order to agree on something."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import msgpack

from gradwire.collectives.mesh.links import PeerLinks

# Every rank sends before it receives, so a piece must fit into a socket's buffer.
PIECE_BYTES = 32 << 10


class Exchange(ABC):
    @abstractmethod
    def exchange(self, message: bytes) -> list[bytes]:
        """Everybody's message, in order."""

    def share(self, value: Any) -> list[Any]:
        """Everybody's plain value, in order."""
        messages = self.exchange(msgpack.packb(value))
        values = {message: msgpack.unpackb(message, use_list=False) for message in set(messages)}
        return [values[message] for message in messages]


class PairwiseExchange(Exchange):
    """Each of a few ranks sends to every other, which takes one hop."""

    @abstractmethod
    def swap(self, piece: bytes) -> list[bytes]:
        """Everybody's piece of at most PIECE_BYTES, in order, our own included."""

    def exchange(self, message: bytes) -> list[bytes]:
        """A full piece means that another follows."""
        pieces = messages = self.swap(message[:PIECE_BYTES])
        offset = 0
        while max(map(len, pieces)) == PIECE_BYTES:
            offset += PIECE_BYTES
            pieces = self.swap(message[offset : offset + PIECE_BYTES])
            messages = [start + piece for start, piece in zip(messages, pieces, strict=True)]
        return messages


class SocketExchange(PairwiseExchange):
    """Among the given positions of a group, which are linked. `dependants` wait for us meanwhile."""

    def __init__(self, links: PeerLinks, positions: Sequence[int], dependants: Sequence[int] = ()) -> None:
        self._links, self._dependants = links, dependants
        self._index = positions.index(links.position)
        self._peers = [peer for peer in positions if peer != links.position]

    def swap(self, piece: bytes) -> list[bytes]:
        for peer in self._peers:
            self._links.send(peer, piece)
        pieces = [frame.header for frame in self._links.receive(self._peers, self._dependants)]
        pieces.insert(self._index, piece)
        return pieces
