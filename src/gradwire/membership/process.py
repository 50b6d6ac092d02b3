"""The one member that stands for this process, from its first `join` until it exits."""

import atexit
import signal
import sys
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Any

from gradwire.job import Role, Settings
from gradwire.membership.client.member import Member
from gradwire.membership.records import Crash

_lock = threading.Lock()
_member: Member | None = None


def join(settings: Settings, info: Any = None) -> Member:
    """Join the job, or return the member that already has, with the options of these `settings`.

    Under gradwire's launcher this returns at once. Under another engine it waits for all workers, and it
    does not return at all in a process that the engine meant for another role.
    """
    global _member
    with _lock:
        if _member is not None and not _member.is_inherited:
            _member.settings = _member.settings.with_options_of(settings)
            if info is not None:
                _member.describe(info)
            return _member
        if settings.engine is None:
            _member, farewell = Member(settings, info), None
        else:
            from gradwire.membership.rendezvous.meeting import meet

            _member, farewell = meet(settings, info)
        if _member.settings.coordinator is not None:
            _leave_at_exit(_member, farewell)
        if settings.role is not Role.WORKER:
            # Engines signal every process, and the workers need this one for their last checkpoint.
            _member.termination.take_over()
            # Whoever started this process blocked the signal, so one that came earlier arrives now.
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        return _member


def _leave_at_exit(member: Member, farewell: Callable[[], None] | None) -> None:
    """An uncaught exception is reported at once, since other threads or exit handlers may hang."""
    previous_hook = sys.excepthook

    def report(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        try:
            previous_hook(kind, error, traceback)
        finally:
            member.leave(Crash.of(error))

    def leave() -> None:
        # Python sets this whichever hook a library has put in the place of ours.
        error = None if _is_interactive() else getattr(sys, "last_value", None)
        member.leave(Crash.of(error) if error is not None and _reached_top(error) else None)
        if farewell is not None and not member.is_inherited:
            farewell()

    if not _is_interactive():
        sys.excepthook = report
    atexit.register(leave)


def _is_interactive() -> bool:
    return hasattr(sys, "ps1") or bool(sys.flags.inspect)


def _reached_top(error: BaseException) -> bool:
    """pytest and IPython also set `sys.last_value`, for errors that they caught."""
    return (
        error.__traceback__ is not None
        and error.__traceback__.tb_frame.f_back is None
        and (error.__traceback__.tb_frame.f_globals.get("__name__") in ("__main__", "runpy"))
    )
