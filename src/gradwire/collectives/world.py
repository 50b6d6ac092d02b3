"""This process's part in its job, from `init` to `shutdown`."""

import hashlib
import logging
import operator
import os
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from itertools import count
from pkgutil import resolve_name
from typing import Any, NamedTuple, cast

import torch

from gradwire import membership
from gradwire.collectives.gpu import LaunchOrder
from gradwire.collectives.group import Communicator, Group
from gradwire.collectives.mailbox import Mailbox
from gradwire.collectives.mesh.directory import PeerDirectory
from gradwire.collectives.mesh.links import PeerLinks
from gradwire.collectives.negotiation.engine import GroupEngine
from gradwire.collectives.transports.routes import Routes
from gradwire.errors import PeerError, UsageError
from gradwire.job import Role, Settings
from gradwire.runtime.context import Stage, context
from gradwire.runtime.participant import Participant, participants_of
from gradwire.runtime.spare import spare
from gradwire.trace import recorder

NEWCOMER_REFUSAL = (
    "this worker joined a running job, and the others wait for it inside gw.elastic. Before that point it "
    "can make no collective call: move this one into the elastic function, or after it"
)

BACKEND_NAME = "gradwire"

Ranks = Group | Iterable[int] | None


class _Starts:
    """What outlasts a World. Only workers with equal counts of `init` meet: see `PeerDirectory`."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.counts = count()  # starts again in each generation


_starts = context.part(_Starts)


class Mark(NamedTuple):
    """What a script had made by some point."""

    groups: int
    serials: Counter[str]


class World:
    """Groups connect when they are first used, so constructing this waits for no other worker."""

    _directory: PeerDirectory | None  # None for a lone worker, and between generations

    def __init__(self, settings: Settings, init_count: int) -> None:
        self.member = membership.join(settings)
        self.settings = settings = self.member.settings.with_options_of(settings)
        if settings.role is not Role.WORKER:
            raise UsageError(f"{settings.label} called gw.init(), which is for workers")
        self.pid = os.getpid()
        self.announced: set[str] = set()  # the choices of transport that have been logged
        self._open_directory(init_count)
        self._callbacks: dict[Callable[[], object], Stage] = {}
        self._followers: weakref.WeakKeyDictionary[object, None] = weakref.WeakKeyDictionary()
        self._groups: dict[Communicator, str] = {}  # with the key by which their members meet
        self._groups_by_ranks: dict[tuple[int, ...], Communicator] = {}
        self._mailboxes: dict[Communicator, Mailbox] = {}
        self._first_use = threading.Lock()  # a second group for one list of ranks would pair with nobody
        self._serials: Counter[str] = Counter()
        self._whole_job_groups: weakref.WeakSet[Communicator] = weakref.WeakSet()
        self.default_group = self.new_whole_job_group("world")
        spare.on_place(self._take_place)

    @property
    def is_newcomer(self) -> bool:
        """Whether this worker was started into a running job and has yet to join it, so must act locally."""
        return self.member.is_newcomer

    def follow(self, owner: object) -> None:
        """Tells the owner's participants of each new generation. Owners are held weakly, in order."""
        self._followers[owner] = None

    def mark(self) -> Mark:
        return Mark(len(self._groups), self._serials.copy())

    def leave_generation(self) -> None:
        """Ends all operations and connections without waiting for a peer. `member.regroup` comes next."""
        self._close_groups(drain=False)
        self._mailboxes.clear()
        directory, self._directory = self._directory, None
        if directory is not None:
            directory.close()
        for participant in self._participants():
            participant.leave_generation()

    def enter_generation(self, mark: Mark) -> None:
        """Reconnects the groups made before `mark`, which a new worker has made too, and forgets the rest."""
        _starts.counts = count()
        self.settings = settings = self.member.settings.with_options_of(self.settings)
        self._serials = mark.serials.copy()
        self._groups = dict(list(self._groups.items())[: mark.groups])
        self._groups_by_ranks = {
            ranks: group for ranks, group in self._groups_by_ranks.items() if group in self._groups
        }
        self._open_directory(next(_starts.counts))
        for group, key in self._groups.items():
            members = tuple(range(settings.workers)) if group in self._whole_job_groups else group.ranks
            if members[-1] < settings.workers:
                group.bind(members, settings.rank, self._engine(members, key))
            elif group.engine is not None:
                group.engine.refuse(f"the job has shrunk to {settings.workers} workers, which ends {group}")
        for participant in self._participants():
            participant.enter_generation()

    def on_shutdown(self, callback: Callable[[], object], stage: Stage = Stage.STORES) -> None:
        """As `context.on_exit`, but for `shutdown`, while collectives still work."""
        self._callbacks[callback] = stage

    def next_serial(self, kind: str) -> int:
        """Numbers the objects of a kind, so that ranks which make them in one order give them equal names."""
        self._serials[kind] += 1
        return self._serials[kind]

    def new_group(
        self, ranks: Iterable[int], purpose: str = "", make: Callable[..., Communicator] = Communicator
    ) -> Communicator:
        """Pairs with the other members' n-th group of the same ranks and purpose. `make` is its class."""
        spare.await_place("a new group")
        members = self._checked(ranks)
        identity = repr((members, purpose))
        digest = hashlib.sha256(identity.encode()).hexdigest()[:16]
        return self._add_group(members, f"{digest}.{self.next_serial(identity)}", make)

    def new_whole_job_group(self, key: str) -> Communicator:
        """A group of all workers, however many a later generation has. Equal keys pair."""
        group = self._add_group(tuple(range(self.settings.workers)), key, Communicator)
        self._whole_job_groups.add(group)
        return group

    def holds(self, group: Communicator) -> bool:
        """False for a group that `enter_generation` has forgotten."""
        return group in self._groups

    def group_of(self, ranks: Iterable[int]) -> Communicator:
        """The one group that a plain list of ranks stands for."""
        members = self._checked(ranks)
        if members == self.default_group.ranks:
            return self.default_group
        if members not in self._groups_by_ranks:
            with self._first_use:
                if members not in self._groups_by_ranks:
                    self._groups_by_ranks[members] = self.new_group(members, "by ranks")
        return self._groups_by_ranks[members]

    def mailbox(self, group: Communicator) -> Mailbox:
        """Where the members of a group send to each other, in this generation."""
        with self._first_use:
            if group not in self._mailboxes:
                if self._directory is None or group.engine is None:
                    raise UsageError(
                        f"{self.settings.label} has nobody in {group} to send to or receive from"
                    )
                if self.is_newcomer:
                    raise UsageError(NEWCOMER_REFUSAL)
                key = f"{self._groups[group]}/mail"
                self._mailboxes[group] = Mailbox(self.settings, self._directory, key, group.ranks)
            return self._mailboxes[group]

    def close_group(self, group: Communicator, *, drain: bool) -> None:
        if (mailbox := self._mailboxes.get(group)) is not None:
            mailbox.close()
        group.close(drain=drain)

    def close(self, *, drain: bool) -> None:
        with ExitStack() as stack:
            if self._directory is not None:
                stack.callback(self._directory.close)
            stack.callback(self._close_groups, drain)
            for callback in sorted(self._callbacks, key=self._callbacks.__getitem__, reverse=True):
                stack.callback(callback)

    def disown(self) -> None:
        for group in self._groups:
            if group.engine is not None:
                group.engine.disown()

    def _take_place(self) -> None:
        """A spare has made no group but this one, and has not used it."""
        self.settings = settings = self.member.settings.with_options_of(self.settings)
        self.default_group.bind(range(settings.workers), settings.rank, self.default_group.engine)

    def _participants(self) -> list[Participant]:
        return [participant for owner in list(self._followers) for participant in participants_of(owner)]

    def _open_directory(self, init_count: int) -> None:
        self.init_count = init_count
        self._directory = PeerDirectory(self.member, init_count) if self.settings.workers > 1 else None
        self._make_routes = partial(
            Routes, choice=self.settings.transport, order=LaunchOrder(), announced=self.announced
        )

    def _add_group(
        self, members: tuple[int, ...], key: str, make: Callable[..., Communicator]
    ) -> Communicator:
        group = make(members, self.settings.rank, self._engine(members, key))
        self._groups[group] = key
        return group

    def _engine(self, members: tuple[int, ...], key: str) -> GroupEngine | None:
        settings = self.settings
        if self._directory is None or settings.rank not in members or len(members) == 1:
            return None
        links = PeerLinks(self._directory, key, members, members.index(settings.rank))
        engine = GroupEngine(settings, links, self._make_routes)
        if self.is_newcomer:
            engine.refuse(NEWCOMER_REFUSAL)
        return engine

    def _close_groups(self, drain: bool) -> None:
        for group in self._groups:
            self.close_group(group, drain=drain)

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


def current() -> World:
    """The World, after calling `init` if the script has not."""
    return context.world or start(None)


def is_initialized() -> bool:
    return context.world is not None


def start(settings: Settings | None) -> World:
    """`init`, optionally with other options than the environment's."""
    with _starts.lock:
        if context.world is None:
            settings = settings or Settings.from_environment()
            _show_logs(settings.log_level)
            context.world = World(settings, next(_starts.counts))
            recorder.start(context.world.member)
            context.on_exit(Stage.COLLECTIVES, _stop_at_exit)
            context.on_fork(_disown)
            torch.distributed.Backend.register_backend(BACKEND_NAME, _load_backend, True, ["cpu", "cuda"])
            if torch.cuda.is_available():
                torch.cuda.set_device(device())
        return context.world


def renew(error: BaseException | None = None, report: Any = None) -> membership.Generation:
    """`shutdown`, `member.regroup` and `init`: for callers that make all their groups again."""
    member, settings = current().member, current().settings
    _stop(drain=False)
    generation = member.regroup(report, error)
    _starts.counts = count()
    start(member.settings.with_options_of(settings))
    return generation


def find_loss(error: BaseException | None) -> PeerError | None:
    """The loss of a peer from which this error follows, if any."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, PeerError):
            return error
        seen.add(id(error))
        error = error.__cause__ if error.__suppress_context__ else error.__context__
    return None


def init() -> None:
    """Joins the job that started this process; alone, that is a job of one worker. May be repeated."""
    current()


def shutdown() -> None:
    """Leaves the job's collectives and frees their memory. Happens by itself at exit; `init` may follow."""
    _stop(drain=True)


def rank() -> int:
    """This worker's number in the job, from 0."""
    spare.await_place("gw.rank()")
    return current().settings.rank


def size() -> int:
    """The number of workers in the job."""
    return current().settings.workers


def local_rank() -> int:
    """This worker's number among those on its host."""
    spare.await_place("gw.local_rank()")
    return current().settings.local_rank


def local_size() -> int:
    """The number of workers on this host."""
    spare.await_place("gw.local_size()")
    return current().settings.local_size


def device() -> torch.device:
    """This worker's GPU, or the CPU where there is none. Workers share GPUs when they outnumber them."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    spare.await_device()
    return torch.device("cuda", current().settings.device_index % torch.cuda.device_count())


def new_group(ranks: Iterable[int]) -> Group:
    """A group of these ranks, until `shutdown`. All of them call this; the others may. Does not block."""
    return current().new_group(ranks)


def resolve(group: Ranks) -> Communicator:
    """What a call's `group=` stands for."""
    if group is None:
        return (context.world or start(None)).default_group
    return cast(Communicator, group) if isinstance(group, Group) else current().group_of(group)


def _load_backend(*arguments: Any) -> Any:
    """The backend is a plug-in that builds on this package. Only a script that asks for it imports it."""
    return resolve_name("gradwire.backend.group:create")(*arguments)


def _stop(*, drain: bool) -> None:
    with _starts.lock:
        if context.world is not None and context.world.pid == os.getpid():
            try:
                context.world.close(drain=drain)
            finally:
                context.world = None


def _stop_at_exit() -> None:
    # After an uncaught exception, the peers should hear of our end at once.
    _stop(drain=not hasattr(sys, "last_value"))


def _disown() -> None:
    if context.world is not None:
        context.world.disown()


def _show_logs(level: str) -> None:
    logger = logging.getLogger("gradwire")
    logger.setLevel(level)
    if logger.isEnabledFor(logging.INFO) and not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())
