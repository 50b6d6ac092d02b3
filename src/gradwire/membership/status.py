"""How `gradwire status` finds the jobs that this user coordinates on this machine, and asks them.

Each job leaves a card with its coordinator's address and secret, in a folder that only its user can enter.
A killed job cannot remove its card, so whoever finds a card without a process does.
"""

import contextlib
import json
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from gradwire.errors import Error, PeerError, UsageError
from gradwire.membership.network import from_this_host
from gradwire.membership.protocol import Message
from gradwire.wire import Endpoint, connect

FORMAT = 1
_TIMEOUT_S = 10.0


@contextlib.contextmanager
def advertised(endpoint: Endpoint, secret: bytes, command: Sequence[str]) -> Iterator[None]:
    """A job whose card cannot be written runs all the same."""
    endpoint = from_this_host(endpoint)
    card = {"format": FORMAT, "endpoint": endpoint, "secret": secret.hex(), "command": list(command)}
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, Error):
            _cards(None)
            path = _folder() / f"{os.getpid()}-{endpoint.port}.json"
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
                stack.callback(path.unlink, missing_ok=True)
                json.dump(card, file)
        yield


def withdraw(pid: int) -> None:
    """Removes the cards of a process that has ended."""
    with contextlib.suppress(OSError, Error):
        _cards(pid)


def read_statuses(pid: int | None = None) -> list[Message]:
    """Of every running job, or of those that one process launched. A silent job has an `error` instead."""
    statuses = []
    for owner, path in _cards(pid):
        try:
            card = json.loads(path.read_bytes())
        except (OSError, ValueError):  # being written, or just removed
            continue
        status = {"format": FORMAT, "pid": owner, "command": card.get("command", [])}
        try:
            statuses.append(status | _ask(card))
        except PeerError:
            continue  # it has ended, and another process has its number
        except Error as error:
            statuses.append(status | {"error": str(error)})
    return statuses


def read_status(pid: int) -> Message:
    """Of the job that one process launched."""
    if not (statuses := read_statuses(pid)):
        raise Error(f"process {pid} runs no job of this user on this machine")
    return statuses[0]


def _ask(card: Message) -> Message:
    if card.get("format") != FORMAT:
        raise UsageError("another version of gradwire runs this job: ask it with that version")
    endpoint, secret = Endpoint(*card["endpoint"]), bytes.fromhex(card["secret"])
    with connect(endpoint, secret, peer="the job's coordinator", timeout_s=_TIMEOUT_S) as connection:
        connection.send({"op": "status", "id": 0})
        return connection.receive(_TIMEOUT_S).header["value"]


def _cards(pid: int | None) -> list[tuple[int, Path]]:
    """Those whose process lives, by its id."""
    cards = []
    for path in _folder().glob(f"{pid or '[1-9]*'}-*.json"):
        try:
            os.kill(owner := int(path.name.partition("-")[0]), 0)
            cards.append((owner, path))
        except (OSError, ValueError, OverflowError):
            path.unlink(missing_ok=True)
    return sorted(cards)


def _folder() -> Path:
    """Not under TMPDIR, which batch systems set for each job, so that a login shell finds it too."""
    folder = Path(f"/tmp/gradwire-{os.geteuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
        raise Error(f"{folder} is not a folder that only this user can enter: remove it")
    return folder
