"""Sends one operation on many keys to several shards at once, in as few frames as the limits allow."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gradwire.errors import Error, UsageError
from gradwire.kv import protocol
from gradwire.kv.client.connections import Link, LocalLink
from gradwire.kv.placement import Payload


class Parcel(NamedTuple):
    """One key's share of a request to one shard."""

    item: Any
    inputs: Sequence[Payload] = ()
    outputs: Sequence[Payload] = ()


Parcels = defaultdict[int, list[Parcel]]  # by shard


def exchange(
    links: Sequence[Link],
    operation: str,
    parcels: Parcels,
    arguments: Callable[[int], tuple[Any, ...]] = lambda _: (),
    *,
    reply: bool = True,
) -> None:
    """A frame's arguments are its parcels' items, and then `arguments(shard)`, called anew for each frame."""
    limited = not isinstance(links[0], LocalLink)
    batches = {shard: _batches(own, limited) for shard, own in parcels.items()}
    for wave in range(max(map(len, batches.values()), default=0)):
        requests = []
        for shard, own in batches.items():
            if wave < len(own):
                items, inputs, outputs = own[wave]
                request = operation, (items, *arguments(shard)), inputs, outputs, reply
                requests.append((links[shard], request))
        round_trip(requests)


def round_trip(requests: Sequence[tuple[Link, tuple[Any, ...]]]) -> list[Any]:
    """Collects every reply even after an error, so that all links stay in step."""
    errors, awaited, results = [], [], []
    for link, request in requests:
        try:
            link.send(*request)
        except Error as error:
            errors.append(error)
            break
        if request[-1]:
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


def _batches(
    parcels: Sequence[Parcel], limited: bool
) -> list[tuple[list[Any], list[Payload], list[Payload]]]:
    batches: list[tuple[list[Any], list[Payload], list[Payload]]] = [([], [], [])]
    total = 0
    for item, inputs, outputs in parcels:
        if limited:
            nbytes = sum([payload.nbytes for payload in (*inputs, *outputs)])
            if nbytes > protocol.LIMITS.payload_bytes:
                key = item[0] if isinstance(item, tuple) else item
                raise UsageError(
                    f"key {key!r} needs {nbytes} bytes on one shard, and a call carries at most "
                    f"{protocol.LIMITS.payload_bytes}; use more servers or fewer rows"
                )
            total += nbytes
            if batches[-1][0] and (
                total > protocol.BATCH_BYTES or len(batches[-1][0]) == protocol.BATCH_ITEMS
            ):
                batches.append(([], [], []))
                total = nbytes
        batch = batches[-1]
        batch[0].append(item)
        batch[1].extend(inputs)
        batch[2].extend(outputs)
    return batches
