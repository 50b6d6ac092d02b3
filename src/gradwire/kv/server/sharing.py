"""The shard's end of a connection that several stores share. `protocol` describes its frames."""

from collections.abc import Callable, Sequence
from typing import Any

from gradwire.kv import protocol
from gradwire.kv.protocol import Request
from gradwire.kv.server.shard import Shard
from gradwire.kv.server.workers import MustWait


class SharedLinks:
    """Stands where a connection has its shard, and hands each part of a request to the shard of its link.

    `admit(link, store, mode, is_main)` gives a new link's shard, and `release(link, is_for_good)` ends it.
    """

    def __init__(self, admit: Callable[..., Shard], release: Callable[[int, bool], None]) -> None:
        self._admit, self._release = admit, release
        self._shards: dict[int, Shard] = {}
        self._errors: dict[int, list[str]] = {}  # that have yet to be reported
        self._progress: tuple[int, int, int, list[Any]] | None = None

    def handle(self, operation: str, request: Request, parts: Sequence[Any]) -> list[Any]:
        """Gives an error and a result for each part that wants a reply. One store's error is no other's.

        After `MustWait`, the same request goes on from the part that has to wait.
        """
        done, first_input, first_output, replies = self._progress or (0, 0, 0, [])
        self._progress = None
        for link, arguments, input_count, output_count, wants_reply in parts[done:]:
            inputs = request.inputs[first_input : first_input + input_count]
            outputs = request.outputs[first_output : first_output + output_count]
            result = None
            if not (wants_reply and link in self._errors):
                try:
                    result = self._run(link, operation, Request(request.worker, inputs, outputs), arguments)
                except MustWait:
                    self._progress = done, first_input, first_output, replies
                    raise
                except Exception as error:
                    self._errors.setdefault(link, protocol.pack_error(error))
            done, first_input, first_output = done + 1, first_input + input_count, first_output + output_count
            if wants_reply:
                replies.append((self._errors.pop(link, None), result))
        return replies

    def _run(self, link: int, operation: str, request: Request, arguments: Sequence[Any]) -> Any:
        if operation == protocol.OPEN_LINK:
            self._shards[link] = self._admit(link, *arguments)
        elif operation == protocol.CLOSE_LINK:
            self._errors.pop(link, None)
            if self._shards.pop(link, None) is not None:  # or else it was refused
                self._release(link, *arguments)
        else:
            return self._shards[link].handle(operation, request, arguments)
        return None
