"""What the launcher and its agents say to each other.

A message is `{"kind", ...}`. The agent has a `_do_<kind>` for each request, and reports "hello", "reached",
"started", "output", "exit", "vitals", "preloading", "waits" and "error".

Requests arrive on its standard input and reports leave on its output, as marked lines of ASCII JSON.
Those pass unharmed through ssh and srun, carry any bytes, and stand out from a login shell's chatter.
So the job's arguments, variables and secret reach a host without meeting a shell or a command line.
"""

import json
from typing import Any

Message = dict[str, Any]

_MARK = b"@gradwire "


def encode(kind: str, **fields: Any) -> bytes:
    return _MARK + json.dumps({"kind": kind, **fields}).encode() + b"\n"


def decode(line: bytes) -> Message | None:
    """None for a line that is not ours, or was cut short."""
    try:
        return json.loads(line.partition(_MARK)[2])
    except ValueError:
        return None
