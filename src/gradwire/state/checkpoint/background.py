"""The one background save that a process may have under way. Its failure always reaches the user."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Callable
from contextlib import suppress

from gradwire.collectives import world
from gradwire.runtime.context import Stage, context
from gradwire.runtime.threads import Background
from gradwire.state.copies import Buffer

logger = logging.getLogger("gradwire")


class _BackgroundSave:
    def __init__(self) -> None:
        self.thread: Background[None] | None = None
        self.buffer = Buffer(max_slack_bytes=0)

    def forget(self) -> None:
        self.thread = None


def buffer() -> Buffer:
    """For the copy that a background save writes from."""
    return context.part(_BackgroundSave).buffer


def start(finish: Callable[[], None]) -> None:
    """Run `finish` on a thread, which outlasts the script. The caller has waited for the save before."""
    save = context.part(_BackgroundSave)
    world.current().on_shutdown(_shut_down, Stage.SAVES)
    context.on_exit(Stage.SAVES, _fail_process)
    context.on_fork(save.forget)
    save.thread = Background("checkpoint", _logged, finish, outlasts_script=True, awaits_result=True)


def wait() -> None:
    """Raises a failure once. The save's own waits end when a peer dies, so this one needs no deadline."""
    save = context.part(_BackgroundSave)
    if (thread := save.thread) is not None:
        thread.join()  # first, so that the save is still known after an interrupted wait
        save.forget()
        thread.result()


def _logged(finish: Callable[[], None]) -> None:
    try:
        finish()
    except BaseException as error:
        logger.error("gradwire: in the background, %s", error)  # the next call may be hours away
        raise


def _shut_down() -> None:
    try:
        wait()
    finally:
        buffer().release()


def _fail_process() -> None:
    """An exception in an exit handler would be printed, but would leave the exit status at 0."""
    try:
        wait()
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        logging.shutdown()
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        os._exit(1)
