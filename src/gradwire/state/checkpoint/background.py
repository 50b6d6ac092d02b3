"""The one background save that a process may have under way. Its failure always reaches the user."""

from __future__ import annotations

import logging
import os
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress

from gradwire.collectives import world
from gradwire.runtime.context import Stage, context
from gradwire.state.checkpoint.tensors import Snapshots

logger = logging.getLogger("gradwire")

snapshots = Snapshots()


class _Save(threading.Thread):
    """Not a daemon, so that a script which ends right after `save` still gets its checkpoint."""

    def __init__(self, finish: Callable[[], None]) -> None:
        super().__init__(name="gradwire-checkpoint", daemon=False)
        self.pid = os.getpid()
        self.failure: BaseException | None = None
        self._finish = finish

    def run(self) -> None:
        try:
            self._finish()
        except BaseException as error:
            self.failure = error
            logger.error("gradwire: in the background, %s", error)  # the next call may be hours away
        finally:
            del self._finish


_pending: _Save | None = None
_guarded: weakref.WeakSet[object] = weakref.WeakSet()


def start(finish: Callable[[], None], stores: Sequence[object]) -> None:
    """Run `finish`, which needs these stores, on a thread. The caller has waited for the save before."""
    global _pending
    needed = [world.current(), *stores]
    # Shutdown goes last to first, so registering after these were made ends the save while they still work.
    if not all(service in _guarded for service in needed):
        _guarded.update(needed)
        world.current().on_shutdown(snapshots.release)
        world.current().on_shutdown(wait)
        context.on_exit(Stage.SAVES, _fail_process)
    _pending = _Save(finish)
    _pending.start()


def wait() -> None:
    """Raises a failure once. The save's own waits end when a peer dies, so this one needs no deadline."""
    global _pending
    if _pending is None or _pending.pid != os.getpid():
        return
    _pending.join()
    failure, _pending = _pending.failure, None
    if failure is not None:
        raise failure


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
