"""A link over the wire, for hosts that start by themselves and call the launcher: both of its ends."""

import contextlib
import signal
import sys
import threading
from collections.abc import Collection, Iterator

from gradwire.errors import Error, PeerError
from gradwire.launch.clusters.links import PipeLink, agent_command
from gradwire.launch.errors import JobError
from gradwire.launch.protocol import Message
from gradwire.runtime.threads import Background
from gradwire.wire import Connection

_CLOSE_TIMEOUT_S = 15.0
_OUTCOME_TIMEOUT_S = 30.0


class RelayLink:
    """The launcher's end. Closing it ends the agent, and leaves the connection for the job's outcome."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._explanation = ""
        self._ended = threading.Event()
        self._send({"kind": "open"})

    def _send(self, message: Message) -> None:
        with contextlib.suppress(Error):
            self._connection.send(message)

    def send(self, line: bytes) -> None:
        self._send({"kind": "line", "line": line})

    def lines(self) -> Iterator[bytes]:
        try:
            while (message := self._connection.receive().header)["kind"] == "line":
                yield message["line"]
            self._explanation = message["explanation"]
        except Error as error:
            self._explanation = str(error)
        finally:
            self._ended.set()

    def explain_end(self) -> str:
        return self._explanation

    def close(self) -> None:
        self._send({"kind": "close"})
        self._ended.wait(_CLOSE_TIMEOUT_S)

    def abort(self) -> None:
        self._connection.close()


def announce(connections: Collection[Connection], outcome: Message) -> None:
    """Tells each host how the job ended, and hangs up."""
    for connection in connections:
        with contextlib.suppress(Error):
            connection.send({"kind": "outcome", **outcome}, timeout_s=_OUTCOME_TIMEOUT_S)
    for connection in connections:
        # Closing with something unread would reset the connection, and might lose the outcome.
        with connection, contextlib.suppress(Error):
            while True:
                connection.receive(_OUTCOME_TIMEOUT_S)


def follow_launcher(connection: Connection, host: str, leader: str) -> Message:
    """The host's end, until the job's outcome comes."""
    print(f"gradwire: the output of this host's processes is in the log of {leader}", file=sys.stderr)
    if threading.current_thread() is threading.main_thread():
        # Engines signal every host. The first one stops the job, perhaps after a checkpoint.
        signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        return _serve_launcher(connection)
    except PeerError as error:
        raise JobError(f"{host} lost the launcher, or was refused by it: {error}") from None


def _serve_launcher(connection: Connection) -> Message:
    """Runs an agent if asked to, and returns the first message that is not about it."""
    agent: PipeLink | None = None

    def relay(link: PipeLink) -> None:
        with contextlib.suppress(Error):
            for line in link.lines():
                connection.send({"kind": "line", "line": line})
            connection.send({"kind": "end", "explanation": link.explain_end()})

    try:
        while True:
            message: Message = connection.receive().header
            if message["kind"] == "open":
                agent = PipeLink(agent_command())
                Background("agent-read", relay, agent)
            elif message["kind"] == "line" and agent is not None:
                agent.send(message["line"])
            elif message["kind"] == "close" and agent is not None:
                agent.close()
            else:
                return message
    finally:
        if agent is not None:
            agent.close()
