"""The sources that a feeder can make batches of."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from gradwire.errors import UsageError
from gradwire.feed.batch.codec import Classes
from gradwire.feed.batch.maker import BatchMaker, Collate
from gradwire.feed.errors import FAILURES, blame
from gradwire.feed.protocol.messages import JOB_FEEDER_LIMITS, SERVICE_FEEDER_LIMITS
from gradwire.feed.protocol.pickled_source import unpickle_source
from gradwire.wire import Limits


class BuiltSource(NamedTuple):
    maker: BatchMaker
    classes: Classes


class SourceCatalog:
    limits: Limits  # on what a reader may send

    def hold(self, name: str, download: Callable[[], memoryview]) -> None:
        """Registers a reader of `name`. Called on that reader's thread, and may block."""

    def open(self, name: str) -> BuiltSource:
        """Called on the feeder's main thread, after `hold`."""
        raise NotImplementedError

    def release(self, name: str) -> None:
        """Undoes a `hold` that returned."""


class ServiceCatalog(SourceCatalog):
    """The service's own sources, by name. Nothing that a reader sends is ever run."""

    limits = SERVICE_FEEDER_LIMITS

    def __init__(self, makers: Mapping[str, BatchMaker]) -> None:
        self._makers = makers

    def open(self, name: str) -> BuiltSource:
        if name not in self._makers:
            raise UsageError(f"this service has no source {name!r}, only {', '.join(self._makers)}")
        return BuiltSource(self._makers[name], None)


class InheritedCatalog(SourceCatalog):
    """The one source of the worker that this feeder was forked from."""

    limits = SERVICE_FEEDER_LIMITS

    def __init__(self, source: Any, collate_fn: Collate | None, classes: Classes) -> None:
        self._source, self._collate_fn, self._classes = source, collate_fn, classes
        self._built: BuiltSource | None = None

    def open(self, name: str) -> BuiltSource:
        if self._built is None:
            self._built = BuiltSource(BatchMaker(self._source, self._collate_fn), self._classes)
        return self._built


@dataclass
class _Entry:
    content: memoryview | BuiltSource
    readers: int = 0


class JobCatalog(SourceCatalog):
    """Sources that workers upload, by digest. Each is built once, and freed with its last reader."""

    limits = JOB_FEEDER_LIMITS

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self._lock = threading.Lock()
        # All workers arrive at once with the same source, and only the first should send it.
        self._downloading = threading.Lock()

    def hold(self, name: str, download: Callable[[], memoryview]) -> None:
        with self._downloading:
            with self._lock:
                if name in self._entries:
                    self._entries[name].readers += 1
                    return
            entry = _Entry(download(), readers=1)
            with self._lock:
                self._entries[name] = entry

    def open(self, name: str) -> BuiltSource:
        entry = self._entries[name]
        if not isinstance(entry.content, BuiltSource):
            try:
                source, collate_fn, classes = unpickle_source(entry.content)
            except FAILURES as error:
                raise blame("unpickling the source (can the feeder import its module?)", error) from None
            entry.content = BuiltSource(BatchMaker(source, collate_fn), classes)
        return entry.content

    def release(self, name: str) -> None:
        with self._lock:
            self._entries[name].readers -= 1
            if not self._entries[name].readers:
                del self._entries[name]
