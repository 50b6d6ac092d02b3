"""The stopwatch that the other packages call. It only adds up numbers, so that it can sit on hot paths.

A phase's time is time for which the training thread was held up, by the host's clock. Whatever no phase
claims is compute. Nothing here does input or output, takes a lock, or waits for a GPU.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from threading import get_ident
from time import monotonic
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from gradwire.runtime.context import context
from gradwire.trace.records import Recovery, Span, TableCounts, Window

P = ParamSpec("P")
T = TypeVar("T")

# A window is between half of this and all of it long, or else one step.
WINDOW_S = 0.5
_MAX_SPANS = 64
_CLAIMED = ("data", "communication", "optimizer", "checkpoint", "recovery")

# The time, the steps so far, samples, bytes and transfer time, and then the seconds of each claimed phase.
_Totals = tuple[Any, ...]


class Sink(Protocol):
    def add(self, record: Window | Recovery) -> None:
        """Called by the training thread, so it must not block."""


class Meter:
    def __init__(self) -> None:
        # Other packages add to these directly.
        self.samples = 0
        self.moved_bytes = 0
        # Time spent running collectives once all ranks had arrived, in any thread.
        self.transfer_s = 0.0
        # The number of the last finished step. A rollback sets it.
        self.step = 0
        # How the job is set up, as plain data, from which `verdict` chooses a remedy.
        self.facts: dict[str, Any] = {}
        # What the shards last said of each growing table, under any key that tells the tables apart.
        self.tables: dict[object, TableCounts] = {}
        self.sink: Sink | None = None

        self._seconds = dict.fromkeys(_CLAIMED, 0.0)
        self._thread = threading.main_thread().ident
        self._is_in_span = False
        self._update: tuple[float, float] | None = None  # its start, and the seconds claimed until then
        self._stepped: set[int] = set()  # the optimizers that have had their part in this step
        self._steps = 0
        self._opened: _Totals | None = None  # when the current window began
        self._latest: _Totals | None = None  # when the last step ended
        self._cut_at_step = 0
        self._cut_at_s = 0.0
        self._spans: list[Span] = []
        self._is_tracing = False
        # One offset for good, so that an adjustment of the wall clock cannot make a window run backwards.
        self._epoch_s = time.time() - monotonic()

    def waited(self, since: float) -> None:
        """Counts the time from `since`, by `time.monotonic`, as communication, unless it lies in a span."""
        if not self._is_in_span and (get_ident() == self._thread or _is_autograd_thread()):
            now = monotonic()
            self._seconds["communication"] += now - since
            if self._is_tracing:
                self._trace("communication", since, now)

    def span(self, phase: str) -> "_Span":
        """`with meter.span("data"):` claims all of the block's time, its collectives' too."""
        return _Span(self, phase)

    def begin_span(self) -> float | None:
        """The start to give to `end_span`. None within another span, or outside the training thread."""
        if self._is_in_span or get_ident() != self._thread:
            return None
        self._is_in_span = True
        return monotonic()

    def end_span(self, phase: str, started: float | None) -> None:
        if started is not None:
            now, self._is_in_span = monotonic(), False
            self._seconds[phase] += now - started
            if self._is_tracing:
                self._trace(phase, started, now)

    @contextmanager
    def recovering(self, cause: object) -> Iterator[Recovery]:
        """Surrounds a recovery, until training can go on. The block may give the record a better cause."""
        started = monotonic()
        recovery = Recovery(started + self._epoch_s, 0.0, self.step, str(cause))
        self.cut()
        self._update = None
        if self._latest is not None:  # since the last step, the wait was for a peer that had failed
            waited_s = dict(zip(_CLAIMED, self._latest[-len(_CLAIMED) :], strict=True))["communication"]
            self._seconds["recovery"] += self._seconds["communication"] - waited_s
            self._seconds["communication"] = waited_s
        try:
            with self.span("recovery"):
                yield recovery
        finally:
            recovery.seconds, recovery.cause = monotonic() - started, recovery.cause[:500]
            if self.sink is not None:
                self.sink.add(recovery)

    def begin_update(self) -> None:
        self._update = monotonic(), sum(self._seconds.values())

    def end_update(self, optimizer: object) -> None:
        """Ends a step, unless this optimizer merely shares it with another. Needs no `begin_update`."""
        update, self._update = self._update, None
        if self._is_in_span:
            return
        now, seconds = monotonic(), self._seconds
        if update is not None:
            started, claimed_before = update
            seconds["optimizer"] += now - started - (sum(seconds.values()) - claimed_before)
            if self._is_tracing:
                self._trace("optimizer", started, now)
        key, stepped = id(optimizer), self._stepped
        if stepped and key not in stepped:
            stepped.add(key)
            return
        self._stepped, self._thread = {key}, get_ident()
        self.step += 1
        self._steps += 1
        self._latest = (now, self._steps, self.samples, self.moved_bytes, self.transfer_s, *seconds.values())
        if self._opened is None:  # what came before the first step's end is start-up
            self._open(self._latest, stride=1)
            return
        if self._is_tracing:
            self._spans.append(Span("step", self._opened[0] + self._epoch_s, now - self._opened[0]))
            self._is_tracing = False
        if self.step >= self._cut_at_step or now >= self._cut_at_s:
            self.cut()

    def cut(self) -> None:
        """Hands the finished steps to the sink. For the training thread, or for a process that is ending."""
        opened, latest = self._opened, self._latest
        if opened is None or latest is None or latest is opened:
            return
        duration_s, steps, samples, moved_bytes, transfer_s, *claimed = (
            new - old for new, old in zip(latest, opened, strict=True)
        )
        seconds = {**dict(zip(_CLAIMED, claimed, strict=True)), "compute": max(duration_s - sum(claimed), 0)}
        if self.sink is not None:
            counts = self.step, steps, samples, moved_bytes, transfer_s
            self.sink.add(Window(opened[0] + self._epoch_s, *counts, seconds, self._spans))
        # Ranks that run at about one speed choose the same power of two, and so trace the same steps.
        fitting = max(int(WINDOW_S * steps / max(duration_s, 1e-6)), 1)
        self._open(latest, stride=1 << (fitting.bit_length() - 1))

    def restart(self, sink: Sink | None) -> None:
        """Begins a new run, whose first step is still to come."""
        self.sink, self.step, self._stepped = sink, 0, set()
        self.tables = {}
        self._opened = self._latest = None
        self._is_tracing = False

    def _open(self, totals: _Totals, stride: int) -> None:
        self._opened, self._spans, self._is_tracing = totals, [], True
        self._cut_at_step = (self.step // stride + 1) * stride
        self._cut_at_s = totals[0] + 2 * WINDOW_S

    def _trace(self, phase: str, start: float, stop: float) -> None:
        if len(self._spans) < _MAX_SPANS:
            self._spans.append(Span(phase, start + self._epoch_s, stop - start))


class _Span:
    __slots__ = ("_meter", "_phase", "_started")

    def __init__(self, meter: Meter, phase: str) -> None:
        self._meter, self._phase = meter, phase

    def __enter__(self) -> None:
        self._started = self._meter.begin_span()

    def __exit__(self, *exception: object) -> None:
        self._meter.end_span(self._phase, self._started)


def _is_autograd_thread() -> bool:
    """On a GPU, backward's hooks run in a thread that Python did not start, while the script waits."""
    return threading.current_thread().name.startswith("Dummy-")


meter = context.part(Meter)  # bound once, since hot paths cannot afford to look it up


def timed(phase: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """`meter.span`, as a decorator."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            started = meter.begin_span()
            try:
                return function(*args, **kwargs)
            finally:
                meter.end_span(phase, started)

        return call

    return decorate


def optimizer_step(method: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Any, P], T]:
    """For the step of an optimizer that is not one of torch's, which `torch_hooks` covers."""

    @wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        meter.begin_update()
        result = method(self, *args, **kwargs)
        meter.end_update(self)
        return result

    return call
