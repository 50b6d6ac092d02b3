"""The shard's end of a connection that several stores share. `protocol` describes its frames."""

from collections.abc import Callable, Sequence
from typing import Any

from gradwire.kv import protocol
from gradwire.kv.protocol import Request
from gradwire.kv.server.shard import Shard


class SharedLinks:
    """Stands where a connection has its shard, and hands each part of a request to the shard of its link.

    `admit(link, store, mode, is_main)` gives a new link's shard, and `release(link, is_for_good)` ends it.
    """

    def __init__(self, admit: Callable[..., Shard], release: Callable[[int, bool], None]) -> None:
        self._admit, self._release = admit, release
        self._shards: dict[int, Shard] = {}
        self._errors: dict[int, list[str]] = {}  # that have yet to be reported

    def handle(self, operation: str, request: Request, parts: Sequence[Any]) -> list[Any]:
        """Gives an error and a result for each part that wants a reply. One store's error is no other's."""
        replies = []
        first_input = first_output = 0
        for link, arguments, input_count, output_count, wants_reply in parts:
            inputs = request.inputs[first_input : first_input + input_count]
            outputs = request.outputs[first_output : first_output + output_count]
            first_input, first_output = first_input + input_count, first_output + output_count
            result = None
            if not (wants_reply and link in self._errors):
                try:
                    result = self._run(link, operation, Request(request.worker, inputs, outputs), arguments)
                except Exception as error:
                    self._errors.setdefault(link, protocol.pack_error(error))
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
