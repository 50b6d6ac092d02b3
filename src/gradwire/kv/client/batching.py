"""Sends one operation on many keys to several shards at once, in as few frames as the limits allow."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gradwire.errors import Error, UsageError
from gradwire.kv import protocol
from gradwire.kv.client.connections import LocalLink, ShardLink
from gradwire.kv.client.sharing import in_one_frame
from gradwire.kv.placement import Payload, Payloads


class KeyRequest(NamedTuple):
    """One key's share of a request to one shard."""

    item: Any
    inputs: Payloads = ()
    outputs: Payloads = ()


KeyRequests = defaultdict[int, list[KeyRequest]]  # by shard
_Batch = tuple[list[Any], list[Payload], list[Payload]]  # the items, inputs and outputs of one frame


class Exchange(NamedTuple):
    """A frame's arguments are its keys' items, and then `arguments(shard)`, called anew for each frame."""

    links: Sequence[ShardLink]
    operation: str
    requests: KeyRequests
    arguments: Callable[[int], tuple[Any, ...]]
    reply: bool
    on_result: Callable[[int, Any], None] | None = None  # takes a shard, and its result if that is not empty


def exchange(
    links: Sequence[ShardLink],
    operation: str,
    requests: KeyRequests,
    arguments: Callable[[int], tuple[Any, ...]] = lambda _: (),
    *,
    reply: bool = True,
) -> None:
    exchange_all([Exchange(links, operation, requests, arguments, reply)])


def exchange_all(exchanges: Sequence[Exchange]) -> None:
    """Each is of another store. All their shards work at once."""
    batches = [
        (each, shard, _batches(own, limited=not isinstance(each.links[0], LocalLink)))
        for each in exchanges
        for shard, own in each.requests.items()
    ]
    for wave in range(max([len(own) for _, _, own in batches], default=0)):
        frames, awaited = [], []
        for (links, operation, _, arguments, reply, on_result), shard, own in batches:
            if wave < len(own):
                items, inputs, outputs = own[wave]
                frame = operation, (items, *arguments(shard)), inputs, outputs, reply
                frames.append((links[shard], frame))
                if reply:
                    awaited.append((on_result, shard))
        results = round_trip(frames, merges=len(exchanges) > 1)
        for (on_result, shard), result in zip(awaited, results, strict=True):
            if result and on_result:
                on_result(shard, result)


def round_trip(frames: Sequence[tuple[ShardLink, tuple[Any, ...]]], *, merges: bool = False) -> list[Any]:
    """Collects every reply even after an error, so that all links stay in step.

    If it `merges`, the frames of links that share a connection become one.
    """
    errors, awaited, results = [], [], []
    with in_one_frame() if merges else contextlib.nullcontext():
        for link, frame in frames:
            try:
                link.send(*frame)
            except Error as error:
                errors.append(error)
                break
            if frame[-1]:
                awaited.append(link)
    for link in awaited:
        try:
            results.append(link.receive())
        except Error as error:
            errors.append(error)
    try:
        if errors:
            raise errors[0]
        return results
    finally:
        errors.clear()  # a cycle through the traceback would keep the store open


def _batches(requests: Sequence[KeyRequest], limited: bool) -> list[_Batch]:
    batches: list[_Batch] = [([], [], [])]
    total = 0
    for item, inputs, outputs in requests:
        if limited:
            nbytes = sum([payload.nbytes for payload in (*inputs, *outputs)])
            if nbytes > protocol.LIMITS.payload_bytes:
                key = item[0] if isinstance(item, tuple) else item
                raise UsageError(
                    f"key {key!r} needs {nbytes} bytes on one shard, and a call carries at most "
                    f"{protocol.LIMITS.payload_bytes}; use more servers or fewer rows"
                )
            total += nbytes
            count = len(batches[-1][0])
            if count and (total > protocol.BATCH_BYTES or count == protocol.BATCH_ITEMS):
                batches.append(([], [], []))
                total = nbytes
        batch = batches[-1]
        batch[0].append(item)
        batch[1].extend(inputs)
        batch[2].extend(outputs)
    return batches
