"""How a reader learns where feeders are."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from gradwire.feed.batch.codec import Classes
from gradwire.feed.protocol.messages import READER_LIMITS, FeederInfo
from gradwire.feed.protocol.pickled_source import PickledSource
from gradwire.job import Role
from gradwire.membership import Member, MemberRecord
from gradwire.wire import Connection, Endpoint, connect

# A feeder's name, and where it is now; None when it has gone for good.
Notice = Callable[[str, FeederInfo | None], None]


class FeederDirectory(ABC):
    """One set of feeders, and the source to read from them: `source` is its name, or its digest."""

    pickled: PickledSource | None = None  # None: the feeders have their own
    classes: Classes = None  # None: no pickle may come from them

    def __init__(self, source: str, secret: bytes, force_tcp: bool = False) -> None:
        self.source = source
        self.force_tcp = force_tcp
        self._secret = secret

    def connect(self, name: str, endpoint: Endpoint, timeout_s: float = 60.0) -> Connection:
        return connect(
            endpoint,
            self._secret,
            peer=name,
            timeout_s=timeout_s,
            force_tcp=self.force_tcp,
            limits=READER_LIMITS,
        )

    @abstractmethod
    def watch(self, notice: Notice) -> None:
        """Calls back, from any thread, for each feeder and each change. Does not block."""

    @abstractmethod
    def absence(self) -> str | None:
        """Why no feeder can be expected, if that is so. Raises `Error` if these feeders refuse us."""

    @abstractmethod
    def close(self) -> None: ...


class JobDirectory(FeederDirectory):
    """The feeders of the job that this worker belongs to."""

    def __init__(self, member: Member, pickled: PickledSource, force_tcp: bool) -> None:
        super().__init__(pickled.digest, member.settings.secret, force_tcp)
        self.pickled, self.classes = pickled, pickled.classes
        self._member = member
        self._ranks = set(range(member.settings.feeders))
        self._unsubscribe: Callable[[], None] = lambda: None

    def watch(self, notice: Notice) -> None:
        def on_news(record: MemberRecord) -> None:
            self._ranks = self._ranks | {record.rank}
            if record.departure is not None:
                notice(record.label, None)
            elif record.info is not None:
                notice(record.label, FeederInfo.from_plain(record.info))

        self._unsubscribe = self._member.subscribe(Role.FEEDER, on_news)

    def absence(self) -> str | None:
        if self._member.ended.is_set():
            return "the job has ended"
        last = None
        for rank in self._ranks:
            how = self._member.departure(Role.FEEDER, rank)
            if how is None or self._member.expects_replacement(Role.FEEDER, rank):
                return None
            last = f"feeder {rank} {how}"
        return f"no feeder is left ({last})"

    def close(self) -> None:
        self._unsubscribe()
