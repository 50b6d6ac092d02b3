"""Collectives for any object that cloudpickle can send. Only authenticated workers of the job take part."""

import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle
import torch

from gradwire.collectives.compiled import eager
from gradwire.collectives.future import Future
from gradwire.collectives.group import Communicator
from gradwire.collectives.header import Match
from gradwire.collectives.operation import Operation
from gradwire.collectives.operations import check_name
from gradwire.collectives.transports.base import Transport, offsets
from gradwire.collectives.world import Ranks, resolve
from gradwire.errors import Error, UsageError

_INLINE_BYTES = 4096
_Prepared = tuple[Operation, Callable[[Any], Any]]


@eager
def allgather_object(obj: Any, *, name: str | None = None, group: Ranks = None) -> list[Any]:
    """Every rank's object, in rank order."""
    operation, finish = _allgather(obj, name)
    return finish(resolve(group).run(operation))


@eager
def allgather_object_async(obj: Any, *, name: str | None = None, group: Ranks = None) -> Future[list[Any]]:
    """Starts `allgather_object`, and does not block. `obj` is pickled at once."""
    return resolve(group).submit(*_allgather(obj, name))


@eager
def broadcast_object(obj: Any = None, root: int = 0, *, name: str | None = None, group: Ranks = None) -> Any:
    """A copy of `root`'s object. The root gets its own back, and what the others pass is ignored."""
    members = resolve(group)
    operation, finish = _broadcast(obj, root, name, members)
    return finish(members.run(operation))


@eager
def broadcast_object_async(
    obj: Any = None, root: int = 0, *, name: str | None = None, group: Ranks = None
) -> Future[Any]:
    """Starts `broadcast_object`, and does not block. `obj` is pickled at once."""
    members = resolve(group)
    return members.submit(*_broadcast(obj, root, name, members))


def _allgather(obj: Any, name: str | None) -> _Prepared:
    operation = _gather_pickles(name, {"kind": "allgather_object"}, _dump(obj))
    return operation, lambda pickles: list(map(_load, pickles))


def _broadcast(obj: Any, root: int, name: str | None, members: Communicator) -> _Prepared:
    origin = members.position(root)
    sends = origin == members.position()
    signature = {"kind": "broadcast_object", "root": members.ranks[origin]}
    own = _dump(obj) if sends else b""

    def finish(pickles: list[Any]) -> Any:
        return obj if sends and isinstance(own, bytes) else _load(pickles[origin])

    return _gather_pickles(name, signature, own), finish


def _gather_pickles(name: str | None, signature: dict[str, Any], own: bytes | str) -> Operation:
    """A note is a short pickle itself, the length of a long one, or the text of a failure to pickle."""
    check_name(name)

    def run(transport: Transport, match: Match) -> list[Any]:
        counts = [note if isinstance(note, int) else 0 for note in match.notes]
        if not any(counts):
            return list(match.notes)
        starts, memory = offsets(counts), memoryview(bytearray(sum(counts)))
        runs = [memory[starts[rank] : starts[rank + 1]] for rank in range(transport.size)]
        if isinstance(own, bytes) and counts[transport.index]:
            runs[transport.index][:] = own
        out = torch.frombuffer(memory, dtype=torch.uint8)
        if max(counts) == len(out):
            transport.broadcast(out, counts.index(len(out)))
        else:
            transport.allgather(out, counts)
        return [run if count else note for run, count, note in zip(runs, counts, match.notes, strict=True)]

    return Operation(name, signature, run, note=own if len(own) <= _INLINE_BYTES else len(own))


def _dump(obj: Any) -> bytes | str:
    """A rank that cannot pickle still takes part, so that all ranks raise and none waits."""
    try:
        return cloudpickle.dumps(obj)
    except Exception as error:
        return f"worker {resolve(None).own_rank} cannot pickle its {type(obj).__name__}: {error!r}"[:1000]


def _load(data: Any) -> Any:
    if isinstance(data, str):
        raise UsageError(f"{data}; send plain data instead")
    try:
        return pickle.loads(data)
    except Exception as error:
        raise Error(
            f"cannot unpickle another worker's object: {error!r}; give all workers the same code"
        ) from error
