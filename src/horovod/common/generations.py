"""Carries the session from one generation of an elastic job to the next.

A newcomer meets the others in its `hvd.init()`, as in Horovod. They then wait in `agree` until it has built
its state and reached the elastic function.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from gradwire.collectives import world
from gradwire.errors import Error
from gradwire.trace.meter import meter
from horovod.common import session
from horovod.common.exceptions import HorovodInternalError, internal_error
from horovod.common.options import Options, place_variables
from horovod.common.process_sets import register_world
from horovod.common.session import HorovodSession


def open_session(options: Options, comm: Any) -> HorovodSession:
    """Waits for the other ranks."""
    current = world.start(options.settings)
    if not current.is_newcomer:
        return _open(options, comm)
    current.member.enter_elastic(take_sigterm=False)
    opened = _open_next_generation(options, None)
    opened.is_late = True
    return opened


class ElasticCall:
    """One call of an elastic function, on this worker."""

    def __init__(self) -> None:
        current = session.current()
        self._options, self._dynamic_process_sets = current.options, current.dynamic_process_sets
        self._member = world.current().member
        self.is_newcomer, current.is_late = current.is_late, False
        self._has_state = not self.is_newcomer
        self._failed_at: int | None = None
        self._earlier_deadlocks = self._member.deadlocks
        self._member.step = self._member.step or 0
        if self._member.settings.elastic:
            # A Horovod state has no checkpoint to save, so SIGTERM stays the script's.
            self._member.enter_elastic(take_sigterm=False)

    def can_recover(self, error: HorovodInternalError) -> bool:
        """An elastic job's launcher judges for itself. Any other job retries once, if nobody is gone.

        A deadlock is a mistake in the script, and no job retries after one.
        """
        if self._member.deadlocks > self._earlier_deadlocks:
            return False
        if self._member.settings.elastic:
            return True
        failed_at, self._failed_at = self._failed_at, self._member.step
        return world.find_loss(error) is None and failed_at != self._member.step

    def regroup(self, error: Error | None) -> None:
        """`shutdown` and `init`, among the workers that the job has now. Exits if this one was dropped."""
        if self._member.settings.elastic:
            opened = _open_next_generation(self._options, error)
        else:
            world.shutdown()
            with _same_gpu():
                opened = _open(self._options, None)
        opened.dynamic_process_sets = self._dynamic_process_sets

    def agree(self, skip_sync: bool) -> int | None:
        """Collective. The rank whose state all should take, or None if all may keep their own."""
        own = self._has_state, skip_sync and self._has_state, self._member.step, meter.step
        reports = session.current().gather(own)
        root = next((rank for rank, (has_state, *_) in enumerate(reports) if has_state), None)
        if root is None:
            self._member.give_up()
            raise Error(
                f"{self._member.settings.label}: every worker that held the elastic state was lost before "
                "it could pass the state on. Start the job again, from a checkpoint if the script keeps one"
            )
        self._member.step, meter.step = reports[root][2:]
        return None if all(may_skip for _, may_skip, *_ in reports) else root

    @contextmanager
    def syncing_from(self, root: int) -> Iterator[None]:
        """States broadcast from rank 0, which `gradwire run --max-restarts` may give to a replacement."""
        current = session.current()
        current.acting_root = root
        try:
            yield
        finally:
            current.acting_root = 0
        self._has_state = True

    def leave(self) -> None:
        """Collective, so that no worker goes on while another rolls back."""
        if self._member.settings.elastic:
            try:
                self._member.leave_elastic()
            except Error as error:
                raise internal_error(error) from error

    def quit(self) -> None:
        """For a script that exits inside the function: that is no loss to recover from."""
        if self._member.settings.elastic:
            self._member.give_up()


def count_commit() -> None:
    """The launcher tells a bug from bad luck by whether commits were made between two failures."""
    if session.is_open() and (member := world.current().member).step is not None:
        member.step += 1


def resize_wanted() -> bool:
    return session.is_open() and world.current().member.resize_wanted


def _open(options: Options, comm: Any) -> HorovodSession:
    opened = HorovodSession(options, comm)
    register_world(opened)
    if options.timeline_path is not None:
        opened.start_timeline(options.timeline_path, options.mark_cycles)
    return opened


def _open_next_generation(options: Options, error: Error | None) -> HorovodSession:
    while True:
        with _same_gpu():
            world.renew(error)
        try:
            opened = _open(options, None)
        except HorovodInternalError as failure:
            if (error := world.find_loss(failure)) is None:
                raise
        else:
            if "HOROVOD_RANK" in os.environ:
                os.environ.update(place_variables(opened.slot, opened.size))
            return opened


def _same_gpu() -> torch.cuda.device:
    """Starting gradwire selects a GPU, and a running script has chosen its own."""
    return torch.cuda.device(torch.cuda.current_device() if torch.cuda.is_initialized() else -1)
