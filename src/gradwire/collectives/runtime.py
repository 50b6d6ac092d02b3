"""This process's part in its job, from `init` to `shutdown`."""

import atexit
import hashlib
import logging
import operator
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import cache, partial
from itertools import count

import torch

from gradwire import membership
from gradwire.collectives.directory import Directory
from gradwire.collectives.engine import Engine
from gradwire.collectives.gpu import LaunchOrder
from gradwire.collectives.group import Group
from gradwire.collectives.links import Links
from gradwire.collectives.routes import Routes
from gradwire.errors import UsageError
from gradwire.job import Role, Settings
from gradwire.trace import recorder


class Runtime:
    """Groups connect when they are first used, so constructing this waits for no other worker."""

    def __init__(self, settings: Settings, init_count: int) -> None:
        self.member = membership.join(settings)
        self.settings = settings = self.member.settings.with_options_of(settings)
        if settings.role is not Role.WORKER:
            raise UsageError(f"{settings.label} called gw.init(), which is for workers")
        self.pid = os.getpid()
        self._directory = Directory(self.member, init_count) if settings.workers > 1 else None
        announced: set[str] = set()
        self._make_routes = partial(
            Routes, choice=settings.transport, order=LaunchOrder(), announced=announced
        )
        self._callbacks: list[Callable[[], object]] = []
        self._groups: list[Group] = []
        self._groups_by_ranks: dict[tuple[int, ...], Group] = {}
        self._serials: Counter[str] = Counter()
        self.world = self.group_of(range(settings.workers))

    def on_shutdown(self, callback: Callable[[], object]) -> None:
        """Callbacks run last to first, while collectives still work. If one raises, the rest still run."""
        self._callbacks.append(callback)

    def next_serial(self, kind: str) -> int:
        """Numbers the objects of a kind, so that ranks which make them in one order give them equal names."""
        self._serials[kind] += 1
        return self._serials[kind]

    def new_group(self, ranks: Iterable[int], purpose: str = "") -> Group:
        """Pairs with the other members' n-th group of the same ranks and purpose."""
        members = self._checked(ranks)
        settings, engine = self.settings, None
        if self._directory is not None and settings.rank in members and len(members) > 1:
            identity = repr((members, purpose))
            key = f"{hashlib.sha256(identity.encode()).hexdigest()[:16]}.{self.next_serial(identity)}"
            make_links = partial(Links, self._directory, key, members, members.index(settings.rank))
            engine = Engine(settings, members, make_links, self._make_routes)
        self._groups.append(Group(members, settings.rank, engine))
        return self._groups[-1]

    def group_of(self, ranks: Iterable[int]) -> Group:
        """The one group that a plain list of ranks stands for."""
        members = self._checked(ranks)
        if members not in self._groups_by_ranks:
            self._groups_by_ranks[members] = self.new_group(members, "by ranks")
        return self._groups_by_ranks[members]

    def close(self, *, drain: bool) -> None:
        with ExitStack() as stack:
            if self._directory is not None:
                stack.callback(self._directory.close)
            stack.callback(self._close_groups, drain)
            for callback in self._callbacks:
                stack.callback(callback)

    def disown(self) -> None:
        for group in self._groups:
            if group._engine is not None:
                group._engine.disown()

    def _close_groups(self, drain: bool) -> None:
        for group in self._groups:
            group._close(drain=drain)

    def _checked(self, ranks: Iterable[int]) -> tuple[int, ...]:
        workers = self.settings.workers
        try:
            members = tuple(sorted(map(operator.index, ranks)))
        except TypeError:
            members = ()
        if not members or len(set(members)) < len(members) or members[0] < 0 or members[-1] >= workers:
            raise UsageError(
                f"{self.settings.label}: a group needs distinct ranks from 0 to {workers - 1}, not {ranks!r}"
            )
        return members


_lock = threading.RLock()
_init_counts = count()
_current: Runtime | None = None


def current() -> Runtime:
    """The runtime, after calling `init` if the script has not."""
    return _current or start(None)


def is_initialized() -> bool:
    return _current is not None


def start(settings: Settings | None) -> Runtime:
    """`init`, optionally with other options than the environment's."""
    global _current
    with _lock:
        if _current is None:
            settings = settings or Settings.from_environment()
            _show_logs(settings.log_level)
            _current = Runtime(settings, next(_init_counts))
            recorder.start(_current.member)
            _watch_process()
            if torch.cuda.is_available():
                torch.cuda.set_device(device())
        return _current


def init() -> None:
    """Joins the job that started this process; alone, that is a job of one worker. May be repeated."""
    current()


def shutdown() -> None:
    """Leaves the job's collectives and frees their memory. Happens by itself at exit; `init` may follow."""
    _stop(drain=True)


def rank() -> int:
    """This worker's number in the job, from 0."""
    return current().settings.rank


def size() -> int:
    """The number of workers in the job."""
    return current().settings.workers


def local_rank() -> int:
    """This worker's number among those on its host."""
    return current().settings.local_rank


def local_size() -> int:
    """The number of workers on this host."""
    return current().settings.local_size


def device() -> torch.device:
    """This worker's GPU, or the CPU where there is none. Workers share GPUs when they outnumber them."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", local_rank() % torch.cuda.device_count())


def new_group(ranks: Iterable[int]) -> Group:
    """A group of these ranks. All of them call this; the others may. Does not block."""
    return current().new_group(ranks)


def resolve(group: Group | Iterable[int] | None) -> Group:
    """What a call's `group=` stands for."""
    if group is None:
        return (_current or start(None)).world
    return group if isinstance(group, Group) else current().group_of(group)


def _stop(*, drain: bool) -> None:
    global _current
    with _lock:
        if _current is not None and _current.pid == os.getpid():
            try:
                _current.close(drain=drain)
            finally:
                _current = None


@cache
def _watch_process() -> None:
    # After an uncaught exception, the peers should hear of our end at once.
    atexit.register(lambda: _stop(drain=not hasattr(sys, "last_value")))
    os.register_at_fork(after_in_child=_disown)


def _disown() -> None:
    if _current is not None:
        _current.disown()


def _show_logs(level: str) -> None:
    logger = logging.getLogger("gradwire")
    logger.setLevel(level)
    if logger.isEnabledFor(logging.INFO) and not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())
