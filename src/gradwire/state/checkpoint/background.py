"""The one background save that a process may have under way. Its failure always reaches the user.

A save that the loss of a process cuts short stays `unpublished`, for the recovery to deal with. What that can
neither make again nor leave to the script is *lost*, which is a failure until its folder gets another save.
"""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from gradwire.collectives import world
from gradwire.errors import Error
from gradwire.runtime.context import Stage, context
from gradwire.runtime.threads import Background
from gradwire.state.copies import Buffer

logger = logging.getLogger("gradwire")


class Request(NamedTuple):
    """One call of `state.save`."""

    url: Any
    client: Any
    keep: int | None
    steps: tuple[int, int]  # as in a `Visit`
    # In an elastic function: the number of the next commit, and whether that is of the State being saved.
    commit: int | None = None
    is_committed: bool = False
    incremental: bool = False


class Unpublished(NamedTuple):
    name: str  # of the checkpoint
    request: Request  # with an absolute URL


class _BackgroundSave:
    def __init__(self) -> None:
        self.thread: Background[None] | None = None
        self.buffer = Buffer(max_slack_bytes=0)
        self.unpublished: Unpublished | None = None
        self.lost: dict[str, str] = {}  # why, by the folder's URL

    def forget(self) -> None:
        self.thread = None


def buffer() -> Buffer:
    """For the copy that a background save writes from."""
    return context.part(_BackgroundSave).buffer


def start(finish: Callable[[], None], unpublished: Unpublished) -> None:
    """Run `finish` on a thread, which outlasts the script. The caller has waited for the save before."""
    save = _watched()
    save.unpublished = unpublished
    save.thread = Background("checkpoint", _logged, finish, outlasts_script=True, awaits_result=True)


def note_published(url: str) -> None:
    save = context.part(_BackgroundSave)
    save.unpublished = None
    save.lost.pop(url, None)


def join() -> bool:
    """Whether a loss cut the save short. Its own waits end when a peer dies, so this needs no deadline."""
    save = context.part(_BackgroundSave)
    if save.thread is not None:
        save.thread.join()
    return save.unpublished is not None


def wait() -> None:
    """Raises a failure once."""
    save = context.part(_BackgroundSave)
    if (thread := save.thread) is not None:
        thread.join()  # first, so that the save is still known after an interrupted wait
        save.forget()
        thread.result()


def wait_for_all() -> None:
    """As `wait`, and raises once for the saves that are lost."""
    wait()
    save = context.part(_BackgroundSave)
    lost, save.lost = save.lost, {}
    if lost:
        raise Error("\n".join(lost.values()))


def outstanding() -> tuple[Unpublished | None, dict[str, str]]:
    """Once the thread has ended: the save that was cut short, and those that are lost."""
    save = context.part(_BackgroundSave)
    return save.unpublished, dict(save.lost)


def set_outstanding(unpublished: Unpublished | None, lost: dict[str, str]) -> None:
    save = _watched()
    save.unpublished, save.lost = unpublished, lost


def _watched() -> _BackgroundSave:
    save = context.part(_BackgroundSave)
    world.current().on_shutdown(_shut_down, Stage.SAVES)
    context.on_exit(Stage.SAVES, _fail_process)
    context.on_fork(save.forget)
    return save


def _logged(finish: Callable[[], None]) -> None:
    try:
        finish()
    except BaseException as error:
        logger.error("gradwire: in the background, %s", error)  # the next call may be hours away
        if world.find_loss(error) is None:
            context.part(_BackgroundSave).unpublished = None
        raise


def _shut_down() -> None:
    try:
        wait_for_all()
    finally:
        buffer().release()


def _fail_process() -> None:
    """An exception in an exit handler would be printed, but would leave the exit status at 0."""
    try:
        wait_for_all()
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        logging.shutdown()
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        os._exit(1)
