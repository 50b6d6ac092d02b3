"""The one member that stands for this process, from its first `join` until it exits."""

import signal
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from gradwire.job import Role, Settings
from gradwire.membership.client.member import Member
from gradwire.membership.records import Crash
from gradwire.runtime.blocked import BlockedThreads
from gradwire.runtime.context import Stage, context
from gradwire.runtime.spare import spare

_PLACE = ("rank", "workers", "local_rank", "local_size", "cross_rank", "cross_size", "fixed_device_index")


class _JoinLock:
    """Threads that call `join` together must end up with one member."""

    def __init__(self) -> None:
        self.lock = threading.Lock()


def join(settings: Settings, info: Any = None) -> Member:
    """Join the job, or return the member that already has, with the options of these `settings`.

    Under gradwire's launcher this returns at once. Under another engine it waits for all workers, and it
    does not return at all in a process that the engine meant for another role.
    """
    with context.part(_JoinLock).lock:
        member = context.member
        if member is not None and not member.is_inherited:
            member.settings = member.settings.with_options_of(settings)
            if info is not None:
                member.describe(info)
            return member
        if settings.engine is None:
            member, finish = Member(settings, info), None
        else:
            from gradwire.membership.rendezvous.forming import form_job

            member, finish = form_job(settings, info)
        context.member = member
        spare.on_place(partial(_take_place, member))
        if member.settings.coordinator is not None:
            member.speak_for(context.part(BlockedThreads))
            _leave_at_exit(member, finish)
        if settings.role is not Role.WORKER:
            # Engines signal every process, and the workers need this one for their last checkpoint.
            member.termination.take_over()
            # Whoever started this process blocked the signal, so one that came earlier arrives now.
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        return member


def _take_place(member: Member) -> None:
    """From here on a spare is like any other replacement."""
    given = Settings.from_environment()
    member.settings = replace(member.settings, **{name: getattr(given, name) for name in _PLACE})


def _leave_at_exit(member: Member, finish: Callable[[], None] | None) -> None:
    """An uncaught exception is reported at once, since other threads or exit handlers may hang."""

    def leave() -> None:
        # Python sets this whichever hook a library has put in the place of ours.
        error = None if _is_interactive() else getattr(sys, "last_value", None)
        member.leave(
            Crash.of(error, member.crash_hint) if error is not None and _reached_top(error) else None
        )
        if finish is not None:
            finish()

    if not _is_interactive():
        context.on_crash(Stage.MEMBERSHIP, lambda error: member.leave(Crash.of(error, member.crash_hint)))
    context.on_exit(Stage.MEMBERSHIP, leave)


def _is_interactive() -> bool:
    return hasattr(sys, "ps1") or bool(sys.flags.inspect)


def _reached_top(error: BaseException) -> bool:
    """pytest and IPython also set `sys.last_value`, for errors that they caught."""
    return (
        error.__traceback__ is not None
        and error.__traceback__.tb_frame.f_back is None
        and (error.__traceback__.tb_frame.f_globals.get("__name__") in ("__main__", "runpy"))
    )
