"""Steps that succeed on all workers or raise on all, so that no worker waits for one that has failed."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gradwire import errors, storage
from gradwire.collectives import api, world
from gradwire.errors import Error, MismatchError
from gradwire.storage.local import LocalPath
from gradwire.storage.location import Location

_ERROR_BY_NAME = {
    name: kind
    for module in (errors, storage)
    for name, kind in vars(module).items()
    if isinstance(kind, type) and issubclass(kind, Error)
}


class Outcome(NamedTuple):
    """What an action gave or raised. All but `cause` is plain data, which other workers can be sent."""

    value: Any = None
    failure: dict[str, Any] | None = None
    cause: Exception | None = None

    @property
    def message(self) -> list[Any]:
        return [self.value, self.failure]

    def result(self, own: Outcome) -> Any:
        """The value, or else the failure, raised with what this worker itself ran into as the cause."""
        if self.failure is None:
            return self.value
        error = _ERROR_BY_NAME[self.failure["type"]](self.failure["text"])
        if isinstance(error, OSError):
            error.errno = self.failure["errno"]
        raise error from (self.cause or own.cause)


def failed(operation: str, error: Exception) -> Outcome:
    kind = next((kind for kind in type(error).__mro__ if kind in _ERROR_BY_NAME.values()), Error)
    reason = str(error) if isinstance(error, Error) else repr(error)
    text = f"{operation} failed on {world.current().settings.label}: {reason}"
    return Outcome(None, {"type": kind.__name__, "text": text, "errno": getattr(error, "errno", None)}, error)


def attempt(operation: str, action: Callable[[], Any]) -> Outcome:
    try:
        return Outcome(action())
    except Exception as error:
        return failed(operation, error)


def together(operation: str, action: Callable[[], Any]) -> list[Any]:
    """Run `action` on every worker, and return its JSON results by rank. This is also a barrier."""
    own = attempt(operation, action)
    outcomes = [own]
    if world.size() > 1:
        line = bytearray(json.dumps([operation, own.message]).encode() + b"\n")
        lines = api.allgather(torch.frombuffer(line, dtype=torch.uint8), name="state.save or state.load")
        operations, messages = zip(*map(json.loads, lines.numpy().tobytes().splitlines()), strict=True)
        require_same("call", list(operations))
        outcomes = [Outcome(*message) for message in messages]
    # Damage has a remedy, the checkpoint before. It must not hide a failure that has none.
    for outcome in outcomes:
        if outcome.failure and outcome.failure["type"] != storage.DamagedError.__name__:
            outcome.result(own)
    return [outcome.result(own) for outcome in outcomes]


def folder_of(place: Location) -> list[str]:
    """For `require_one_folder`. Hosts may mount one folder under different paths."""
    return [world.current().settings.host if isinstance(place, LocalPath) else "", place.url]


def require_one_folder(folders: list[list[str]]) -> None:
    first_by_host: dict[str, int] = {}
    for rank, (host, url) in enumerate(folders):
        first = first_by_host.setdefault(host, rank) if host and folders[0][0] else 0
        if url != folders[first][1]:
            raise _mismatch("folder", first, folders[first][1], rank, url)


def require_same(what: str, values: list[Any]) -> None:
    for rank, value in enumerate(values):
        if value != values[0]:
            raise _mismatch(what, 0, values[0], rank, value)


def _mismatch(what: str, first: int, expected: Any, rank: int, value: Any) -> MismatchError:
    return MismatchError(
        f"the {what} is {expected} on worker {first} but {value} on worker {rank}: "
        "all workers must save and load alike"
    )
