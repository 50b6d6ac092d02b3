"""The threads on which a group's transfers between hosts run, several at a time."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradwire.collectives.mesh.directory import CHECK_INTERVAL_S
from gradwire.collectives.mesh.links import PeerLinks
from gradwire.collectives.transports.base import Transport
from gradwire.errors import UsageError
from gradwire.runtime.threads import SerialExecutor

# While one window is on the wire, the next ones have their round trips and their arithmetic.
LANES = 4
_SEQUELS = LANES  # the number of the thread that runs them


class Pipeline:
    """Only the thread that leads the engine gives it work. Its own threads never touch the links.

    A job blocks until the peers have run theirs. That cannot deadlock, because all ranks deal the same jobs
    to the same lanes in the same order, so the oldest unfinished one heads its lane everywhere.
    The engine's limit on outstanding operations bounds the queues.
    """

    def __init__(self, links: PeerLinks) -> None:
        self._links = links
        self._threads: dict[int, SerialExecutor] = {}
        self._changed = threading.Condition()
        self._unfinished: dict[int, None] = {}  # the numbers of jobs and sequels, oldest first
        self._count = 0
        self._failure: BaseException | None = None

    @property
    def is_busy(self) -> bool:
        """Also after a failure, which `finish` then raises."""
        return bool(self._unfinished) or self._failure is not None

    def start(self, lane: int, job: Callable[..., object], *arguments: Any) -> None:
        """After a failure, it is dropped."""
        self.adopt(lane, partial(self._run_if_intact, torch.is_inference_mode_enabled(), job, arguments))

    def adopt(self, lane: int, wait: Callable[[], object]) -> None:
        """For a transfer that is under way already, and so must be waited for even after a failure."""
        with self._changed:
            self._count += 1
            self._unfinished[self._count] = None
        if lane not in self._threads:
            self._threads[lane] = SerialExecutor("transfer")
        self._threads[lane].submit(self._run, self._count, lane == _SEQUELS, wait)

    def follow(self, sequel: Callable[..., object], *arguments: Any) -> None:
        """Runs it on a thread of ours, once all that was started before it has ended well."""
        self.start(_SEQUELS, sequel, *arguments)

    def finish(self) -> None:
        while self.is_busy:
            with self._changed:
                has_ended = self._changed.wait_for(
                    lambda: self._failure or not self._unfinished, CHECK_INTERVAL_S
                )
            self.raise_failure()
            if not has_ended:
                self._links.check()

    def raise_failure(self) -> None:
        """That of a job, with the lost peer if there is one."""
        if isinstance(self._failure, RuntimeError):  # as Gloo reports a lost peer
            raise self._links.explain(self._failure) from self._failure
        self.require_intact()

    def require_intact(self) -> None:
        """For jobs that wait."""
        if self._failure is not None:
            raise self._failure

    def close(self) -> None:
        """Drops what has not begun."""
        self._fail(UsageError("the group has been shut down"))
        self._threads.clear()

    def await_end(self, timeout_s: float | None) -> bool:
        """Whether no job is running any more. Give no timeout only once their own waits are bounded."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._unfinished, timeout_s)

    def _run_if_intact(self, in_inference_mode: bool, job: Callable[..., object], arguments: Any) -> None:
        if self._failure is None:
            with torch.inference_mode(in_inference_mode):
                job(*arguments)

    def _run(self, number: int, is_sequel: bool, job: Callable[[], object]) -> None:
        try:
            if is_sequel:
                with self._changed:
                    self._changed.wait_for(lambda: self._failure or next(iter(self._unfinished)) == number)
            job()
        except Exception as error:
            self._fail(error.with_traceback(None))  # or its frames would keep Gloo's sockets open
        finally:
            with self._changed:
                del self._unfinished[number]
                self._changed.notify_all()

    def _fail(self, failure: BaseException) -> None:
        with self._changed:
            self._failure = self._failure or failure
            self._changed.notify_all()


class PipelinedTransport(Transport):
    """A subclass has the calls that start, and these are the same with a wait."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    def allreduce(self, source: Tensor, out: Tensor, op: str) -> None:
        self.start_allreduce(source, out, op)
        self.finish()

    def reducescatter(self, source: Tensor, counts: Sequence[int], out: Tensor, op: str) -> None:
        self.start_reducescatter(source, counts, out, op)
        self.finish()

    def allgather(self, out: Tensor, counts: Sequence[int]) -> None:
        self.start_allgather(out, counts)
        self.finish()

    def then(self, sequel: Callable[[], object]) -> None:
        if self._pipeline.is_busy:
            self._pipeline.follow(sequel)
        else:
            sequel()

    def finish(self) -> None:
        self._pipeline.finish()
