"""Turns the bytes of a user's text file into text."""

import math
import re
from collections.abc import Sequence

from gradwire.errors import UsageError

# No bytes are valid in two of these, since the wide ones need their byte order mark. Nothing is guessed.
UNICODE = ("utf_8", "utf_16", "utf_32")
# Those of Windows's editors and of its console. The second takes any bytes, so a comment in yet another
# code page does no harm. With more to choose from, a short file could pass for Chinese or EBCDIC.
LEGACY = ("cp1252", "cp850")

_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19]")


def decode(data: bytes, source: str, encodings: Sequence[str] = UNICODE + LEGACY) -> str:
    """The text in the first of `encodings` that fits, without a byte order mark. Errors name `source`."""
    from charset_normalizer import from_bytes

    # Names and secrets are not prose, so how odd they look must neither rule out an encoding nor rank it.
    matches = from_bytes(data, cp_isolation=list(encodings), threshold=math.inf, preemptive_behaviour=False)
    match = min(matches, key=lambda match: encodings.index(match.encoding), default=None)
    if match is None or _CONTROL.search(text := str(match)):
        raise UsageError(f"{source} is not text: it holds binary data. Save it as plain text, in UTF-8")
    return text
