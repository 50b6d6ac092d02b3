"""The one operating system on which jobs run."""

import sys

from gradwire.errors import UsageError


def require_linux() -> None:
    """Jobs need its abstract sockets, `memfd` and `prctl`."""
    if sys.platform != "linux":
        raise UsageError(
            f"gradwire runs on Linux only, and this is {sys.platform}: use a Linux container or WSL"
        )
