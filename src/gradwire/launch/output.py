"""Merges the output of many processes into whole, labelled lines."""

import os
import re
import sys
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from gradwire.errors import UsageError

_MAX_LINE_BYTES = 1 << 20
_TAIL_LINES = 200
_ERASE_LINE = b"\r\x1b[K"
_HIDE_CURSOR, _SHOW_CURSOR = b"\x1b[?25l", b"\x1b[?25h"
_CURSOR_UP = re.compile(rb"\x1b\[\d*A(\x1b\[2K)?")
_ESCAPE = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")


def terminal_size(stream: str) -> os.terminal_size | None:
    try:
        return os.get_terminal_size(getattr(sys, stream).fileno())
    except (AttributeError, OSError, ValueError):
        return None


class Console:
    """The launcher's own two streams. At most one process's stream has an unfinished line showing."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.is_broken = False
        self._is_terminal = {stream: terminal_size(stream) is not None for stream in ("stdout", "stderr")}
        self._showing: ProcessOutput | None = None

    def is_terminal(self, stream: str) -> bool:
        return self._is_terminal[stream]

    def note(self, text: str) -> None:
        """A line from the launcher itself."""
        self.write_lines(None, "stderr", f"gradwire: {text}\n".encode(errors="backslashreplace"))

    def write_lines(self, output: "ProcessOutput | None", stream: str, lines: bytes) -> None:
        """Write whole lines. Another stream's unfinished line moves below them."""
        with self.lock:
            showing, self._showing = self._showing, None
            if showing is not None:
                self._clear(showing, by_owner=showing is output)
            self._write(stream, lines)
            if showing is not None and showing is not output and self._is_terminal[showing.stream]:
                self.show(showing)

    def show(self, output: "ProcessOutput") -> None:
        """Draw, or draw again, a stream's unfinished line."""
        with self.lock:
            if self._showing is not None:
                self._clear(self._showing, by_owner=self._showing is output)
            self._write(output.stream, output.unfinished_line())
            self._showing = output

    def offer(self, output: "ProcessOutput") -> None:
        """`show`, unless another stream's unfinished line is showing."""
        with self.lock:
            if self._showing in (None, output):
                self.show(output)

    def _clear(self, showing: "ProcessOutput", *, by_owner: bool) -> None:
        erase = _ERASE_LINE if self._is_terminal[showing.stream] else b"\r" if by_owner else b"\n"
        self._write(showing.stream, erase)

    def _write(self, stream: str, data: bytes) -> None:
        target = getattr(sys, stream)
        try:
            if hasattr(target, "buffer"):
                target.flush()
                target.buffer.write(data)
            else:  # a notebook
                target.write(data.decode(errors="replace"))
            target.flush()
        except BrokenPipeError:
            self.is_broken = True
        except (AttributeError, OSError, ValueError):
            pass  # a closed terminal or a full disk is no reason to lose the training


class ProcessOutput:
    """One stream of one process.

    A carriage return starts the line again, as on a terminal. If this is `live`, each new state
    of such a line shows at once, which keeps a progress bar moving. Otherwise only the last one does.
    """

    def __init__(
        self,
        console: Console,
        stream: str,
        prefix: Callable[[], str],
        *,
        live: bool,
        copy: Path | None,
        append: bool = False,
    ) -> None:
        self.stream = stream
        self.tail: deque[bytes] = deque(maxlen=_TAIL_LINES)
        self._console = console
        self._prefix = prefix
        self._live = live
        self._pending = b""
        self._hid_cursor = False
        self._copy: BinaryIO | None = None
        if copy is not None:
            try:
                copy.parent.mkdir(parents=True, exist_ok=True)
                self._copy = copy.open("ab", buffering=0)
                if not append and copy.is_file():
                    self._copy.truncate(0)
            except OSError as error:
                raise UsageError(f"cannot write the job's output to {copy}: {error.strerror}") from None

    def feed(self, data: bytes) -> None:
        self._keep_copy(data)
        self._hid_cursor = self._hid_cursor or _HIDE_CURSOR in data
        with self._console.lock:
            *lines, self._pending = (self._pending + data).split(b"\n")
            if len(self._pending) > _MAX_LINE_BYTES:
                lines.append(self._pending)
                self._pending = b""
            self._emit(lines)
            redrawn = b"\r" in self._pending
            if redrawn:
                state = _last_state(self._pending)
                self._pending = b"\r" + state + (b"\r" if self._pending.endswith(b"\r") else b"")
            if (
                self._live
                and _last_state(self._pending)
                and (redrawn or self._console.is_terminal(self.stream))
            ):
                self._console.show(self)
                # The line may be drawn again, but the cursor must move only once.
                self._pending = _CURSOR_UP.sub(b"", self._pending)

    def unfinished_line(self) -> bytes:
        return self._label(_last_state(self._pending))

    def finish(self) -> None:
        """End an unfinished line, once the process has ended."""
        with self._console.lock:
            pending, self._pending = self._pending, b""
            self._emit([pending] if _ESCAPE.sub(b"", pending).strip(b"\r") else [])
            if self._hid_cursor and self._console.is_terminal(self.stream):
                self._console.write_lines(self, self.stream, _SHOW_CURSOR)  # a killed process cannot

    def close(self) -> None:
        copy, self._copy = self._copy, None
        if copy is not None:
            copy.close()

    def _keep_copy(self, data: bytes) -> None:
        try:
            if self._copy is not None:
                self._copy.write(data)
        except (OSError, ValueError) as error:
            self._copy = None
            self._console.note(f"stopped copying {self._prefix()}{self.stream} to its file: {error}")

    def _emit(self, lines: list[bytes]) -> None:
        if lines:
            lines = [_last_state(line) for line in lines]
            self.tail.extend(line[:2000] for line in lines)
            self._console.write_lines(
                self, self.stream, b"".join(self._label(line) + b"\n" for line in lines)
            )

    def _label(self, line: bytes) -> bytes:
        return self._prefix().encode(errors="replace") + line


def _last_state(line: bytes) -> bytes:
    """What a terminal would show. Rich's own erasing is dropped, because it would erase the label."""
    return line.rstrip(b"\r").rpartition(b"\r")[2].removeprefix(b"\x1b[2K") if b"\r" in line else line
