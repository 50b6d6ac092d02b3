"""`gw.Feed`: the cursor, and the choice of where batches are made."""

import logging
import numbers
import time
import traceback
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Literal

import torch

from gradwire.collectives import world
from gradwire.errors import DeadlineError, UsageError
from gradwire.feed.batch.maker import BatchMaker, Collate
from gradwire.feed.batch.placement import BatchPlacer, PlacedBatch
from gradwire.feed.client.agreement import Agreement
from gradwire.feed.client.bookmark import Bookmark
from gradwire.feed.client.directory import JobDirectory
from gradwire.feed.client.loader import FeedLoader
from gradwire.feed.client.prefetcher import FeedersGoneError, Prefetcher
from gradwire.feed.client.service import Service
from gradwire.feed.client.training_watch import TrainingWatch
from gradwire.feed.client.weights import ShareLog, ShareWeights
from gradwire.feed.client.worker import FeedWorker
from gradwire.feed.errors import DatasetError
from gradwire.feed.protocol.pickled_source import pickle_source
from gradwire.feed.sampling.cursor import UNKNOWN_SIZE, Cursor
from gradwire.feed.sampling.plan import EpochPlan
from gradwire.feed.sampling.seeding import generators_preserved
from gradwire.feed.sources.dataset import check_source, epoch_setters, is_map_style
from gradwire.runtime.participant import Participant
from gradwire.runtime.spare import spare
from gradwire.trace.meter import meter

_log = logging.getLogger("gradwire.feed")


class Feed:
    """This worker's share of each batch of `source`, in place of a DataLoader and a DistributedSampler.

    `source` is a map-style dataset, `Shards`, a function that returns either, or a `Service`. Every worker
    builds the feed with the same arguments; doing so waits for no other process. One iteration gives the rest
    of the current epoch. Use a feed from one thread.

    `batch_size` is per worker that the job starts with, and `global_batch_size` for all together: give one.
    The global batch stays the same when an elastic job changes size. A share of a short global batch may be
    empty; with `empty_share="pad"` it then holds one real sample, which `last_share` does not count.
    `prefetch_bytes` bounds the batches fetched ahead from feeders, and `timeout_s` the wait for one.
    """

    def __init__(
        self,
        source: Any,
        *,
        batch_size: int | None = None,
        global_batch_size: int | None = None,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        collate_fn: Collate | None = None,
        pin_memory: bool = False,
        device: torch.device | str | None = None,
        prefetch_bytes: int = 256 << 20,
        timeout_s: float | None = 1800.0,
        empty_share: Literal["empty", "pad"] = "empty",
    ) -> None:
        _check_source(source, collate_fn)
        if (batch_size is None) == (global_batch_size is None):
            raise UsageError("gw.Feed takes either batch_size (per worker) or global_batch_size: give one")
        per_worker = batch_size is not None
        samples = (
            _count("batch_size", batch_size) if per_worker else _count("global_batch_size", global_batch_size)
        )
        seed = _count("seed", seed, least=0, most=(1 << 64) - 1)
        prefetch_bytes = _count("prefetch_bytes", prefetch_bytes, least=0)
        if timeout_s is not None and not (isinstance(timeout_s, (int, float)) and timeout_s > 0):
            raise UsageError(f"gw.Feed needs a timeout_s above 0, or None, not {timeout_s!r}")
        if empty_share not in ("empty", "pad"):
            raise UsageError(f'gw.Feed takes "empty" or "pad" as empty_share, not {empty_share!r}')

        current = world.current()
        member, settings = current.member, current.settings
        self._worker = FeedWorker(member)
        has_peers = settings.workers > 1 and not member.is_newcomer
        self._agreement = Agreement(member, traceback.extract_stack(limit=2)[0]) if has_peers else None
        self._plan = EpochPlan(  # `_sized_plan` adds the rank
            size=len(source) if is_map_style(source) else UNKNOWN_SIZE,
            global_batch_size=samples * self._worker.initial_workers if per_worker else samples,
            drop_last=bool(drop_last),
            shuffle=bool(shuffle),
            seed=seed,
            pads=empty_share == "pad",
        )
        self._samples_per_worker = samples if per_worker else None
        self._at = Bookmark()
        self._shares = ShareLog(self._worker)
        self._watch: TrainingWatch | None = None
        self._has_warned_of_nothing = False
        self._waiting_s = 0.0
        self._closed = False

        self._source, self._collate_fn = source, collate_fn
        self._maker: BatchMaker | None = None
        self._placer = BatchPlacer(pin_memory, _device(device))
        self._prefetcher: Prefetcher | None = None
        # The (plan, epoch, position) of the batch that the prefetcher would give next.
        self._prefetching: tuple[EpochPlan, int, int] | None = None
        self._origin = (
            "service" if isinstance(source, Service) else "feeders" if settings.feeders else "local"
        )
        if self._origin != "local":
            self._prefetcher = Prefetcher(
                source.__directories__(settings.force_tcp)
                if isinstance(source, Service)
                else [JobDirectory(member, pickle_source(source, collate_fn), settings.force_tcp)],
                prefetch_bytes,
                warning_s=settings.stall_warning_s,
                timeout_s=timeout_s,
                worker=self._worker,
                prepare=self._placer.prepare,
                size=None if self._plan.size == UNKNOWN_SIZE else self._plan.size,
            )
            weakref.finalize(self, self._prefetcher.close_soon).atexit = False
        current.follow(self)

    @property
    def epoch(self) -> int:
        """The epoch that the next batch belongs to, from 0. It moves on when an iteration runs out."""
        return self._at.epoch

    @property
    def last_share(self) -> tuple[int, int] | None:
        """(This worker's samples, all workers' samples) in the batch last handed to the script."""
        self._shares.is_heeded = True
        return self._at.last_share

    def __len__(self) -> int:
        """The steps in a whole epoch, which are the same for every worker."""
        return self._sized_plan().steps

    def __iter__(self) -> Iterator[Any]:
        spare.await_place("a loop over a feed")
        self._check_agreement()
        if self._at.is_lost:
            self._at.is_lost = False
            _log.warning(
                "%s reads a feed that is no part of the elastic State, so after the recovery it starts at "
                "epoch 0; add it to gw.State to have it go on from the last commit",
                self._worker.label,
            )
        self._check_for_batches()
        try:
            while (plan := self._sized_plan()).samples_at(self._at.position):
                yield self._take(plan)  # unnamed, so that this frame keeps no batch that the script drops
        finally:
            if self._watch is not None:
                self._watch.after_loop()
        self._at.start(self._at.epoch + 1)
        if not self._shares.is_empty_share_queued():
            self._worker.note_empty_share(False)

    def set_epoch(self, epoch: int) -> None:
        """Goes to the start of that epoch, unless a restore has just put the feed within it.

        From now on, the dataset's own `set_epoch` hears of each epoch, wherever batches are made.
        """
        epoch = _count("epoch", epoch, least=0)
        if not (self._at.is_restored and self._at.epoch == epoch):
            self._at.start(epoch)
        is_here = is_map_style(self._source)
        if is_here and not epoch_setters(self._source):
            return
        self._plan = replace(self._plan, tells_epoch=True)
        if is_here:
            with self._as_in_a_feeder():  # the script's own copy too
                self._local_maker().tell_epoch(self._plan.seed, epoch)

    def as_loader(self) -> FeedLoader:
        """A view in which each loop is a new epoch from its start, but for the first after a restore."""
        return FeedLoader(self, self._at, self._source)

    def state_dict(self) -> dict[str, int]:
        """A few integers, equal on all workers, that count the batches handed over. Never communicates."""
        plan = self._plan
        size = self._at.saved_size if plan.size == UNKNOWN_SIZE else plan.size
        # Before an epoch's first batch, only the workers that have asked for it know the size.
        size = size if self._at.position else UNKNOWN_SIZE
        place = self._at.epoch, self._at.position
        return Cursor(*place, plan.seed, int(plan.shuffle), size, int(plan.tells_epoch)).to_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Moves to a saved position, and takes its seed. The batch size and the cluster may have changed."""
        cursor = Cursor.from_dict(state)
        if bool(cursor.shuffle) != self._plan.shuffle and cursor.position:
            raise UsageError(
                f"the feed's state was saved in mid-epoch with shuffle={bool(cursor.shuffle)}; "
                "build this feed the same way"
            )
        # Between epochs nothing points into the order, so the source is free to change.
        saved_size = cursor.size if cursor.position else UNKNOWN_SIZE
        _check_size(saved_size, self._plan.size)
        tells_epoch = self._plan.tells_epoch or bool(cursor.tells_epoch)
        self._plan = replace(self._plan, seed=cursor.seed, tells_epoch=tells_epoch)
        self._at.restore(cursor.epoch, cursor.position, saved_size)

    def status(self) -> dict[str, Any]:
        """`waiting_s` so far, `prefetched_bytes`, and the `state` and `batches` of each of the `feeders`."""
        remote = self._prefetcher.status() if self._prefetcher else {"prefetched_bytes": 0, "feeders": {}}
        return {"waiting_s": self._waiting_s, **remote}

    def close(self) -> None:
        """Frees the prefetched batches and the feeders' copies of the source. Dropping the feed does too."""
        self._closed = True
        if self._prefetcher is not None:
            self._prefetcher.close()

    def __participants__(self) -> list[Participant]:
        return [self._at]

    def __plan__(self) -> EpochPlan:
        return self._sized_plan()

    def __weights__(self, model: torch.nn.Module | None = None) -> ShareWeights:
        """For whatever weights gradients by this feed's shares: one for each optimizer."""
        return ShareWeights(self._shares, model)

    def _take(self, plan: EpochPlan) -> Any:
        started, at = time.perf_counter(), self._at
        samples, total = len(plan.share_at(at.position)), plan.samples_at(at.position)
        with meter.span("data"):
            batch = self._placer.hand_over(self._next_batch(plan, total))
        at.position, at.last_share, at.is_restored = at.position + total, (samples, total), False
        self._shares.add(batch, samples, total, pads=plan.pads)
        self._worker.note_empty_share(not samples and not plan.pads)
        if torch.is_grad_enabled():  # an evaluation's samples are no part of the throughput
            meter.samples += samples
            meter.facts["feed"], at.is_for_training = self._origin, True
            if self._watch is None and plan.workers > 1:
                self._watch = TrainingWatch(self._shares)
        self._waiting_s += time.perf_counter() - started
        return batch

    def _check_for_batches(self) -> None:
        """Warns, once, of a loop that is about to get nothing."""
        plan, at = self._sized_plan(), self._at
        if self._has_warned_of_nothing or plan.samples_at(at.position) or (plan.steps and at.is_restored):
            return
        if plan.steps:
            reason = (
                f"an earlier loop took the last batch of epoch {at.epoch}, and did not run to its end. "
                "Call feed.set_epoch(n) before each epoch, or loop over feed.as_loader()"
            )
        elif plan.size:
            reason = (
                f"drop_last=True leaves out all {plan.size} samples, which are fewer than a global batch of "
                f"{plan.global_batch_size}. Use a smaller batch, or drop_last=False"
            )
        else:
            reason = "its source has no samples"
        self._has_warned_of_nothing = True
        _log.warning("%s gets no batch from this loop over its feed: %s", self._worker.label, reason)

    def _sized_plan(self) -> EpochPlan:
        if self._closed:
            raise UsageError(f"{self._worker.label} read from a feed that is closed")
        rank, workers = self._worker.place
        if (rank, workers) != (self._plan.rank, self._plan.workers):
            self._plan = replace(self._plan, rank=rank, workers=workers)
            if self._samples_per_worker is not None:
                samples = self._samples_per_worker * self._worker.initial_workers
                self._plan = replace(self._plan, global_batch_size=samples)
        if self._plan.size == UNKNOWN_SIZE:
            size = self._find_size()
            _check_size(self._at.saved_size, size)
            self._plan = replace(self._plan, size=size)
        return self._plan

    def _find_size(self) -> int:
        if self._prefetcher is not None:
            try:
                return self._prefetcher.size()
            except FeedersGoneError as error:
                self._fall_back(error)
        with self._as_in_a_feeder():
            return self._local_maker().size

    def _next_batch(self, plan: EpochPlan, count: int) -> PlacedBatch:
        epoch, position = self._at.epoch, self._at.position
        if self._prefetcher is not None:
            prefetching, self._prefetching = self._prefetching, None
            if prefetching != (plan, epoch, position):
                self._prefetcher.restart(plan.tasks_from(epoch, position))
            try:
                placed: PlacedBatch = self._prefetcher.take()
                self._prefetching = plan, epoch, position + count
                return placed
            except DeadlineError:
                self._prefetching = plan, epoch, position  # a retry waits for the same work
                raise
            except FeedersGoneError as error:
                self._fall_back(error)
        with self._as_in_a_feeder():
            maker = self._local_maker()
            if maker.size != plan.size:
                raise DatasetError(f"the source has {maker.size} samples, but had {plan.size} before")
            batch = maker.make(plan.task_at(epoch, position))
        return self._placer.prepare(batch)

    def _fall_back(self, error: FeedersGoneError) -> None:
        if isinstance(self._source, Service):
            raise error
        if self._maker is None:
            _log.warning("%s; it makes its own batches until one joins", error)

    def _local_maker(self) -> BatchMaker:
        if self._maker is None:
            self._maker = BatchMaker(self._source, self._collate_fn)
        return self._maker

    @contextmanager
    def _as_in_a_feeder(self) -> Iterator[None]:
        """Keeps the script's random state from the dataset, and the script's autocast too."""
        plain = torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else nullcontext()
        try:
            with generators_preserved(), plain:
                yield
        except DatasetError as error:
            raise DatasetError(f"in {self._worker.label}, {error}", error.index) from None

    def _check_agreement(self) -> None:
        plan = self._sized_plan()
        if self._agreement is not None:
            terms = {
                "length": plan.size,
                "global batch size": plan.global_batch_size,
                "drop_last": plan.drop_last,
                "shuffle": plan.shuffle,
                "seed": plan.seed if plan.shuffle else 0,
                "epoch": self._at.epoch,
                "position": self._at.position,
            }
            self._agreement.check(terms)
            self._agreement = None


def _check_source(source: Any, collate_fn: Collate | None) -> None:
    if not isinstance(source, Service):
        check_source(source)
    elif collate_fn is not None:
        raise UsageError("a service runs only its own code: start it with --collate, and pass no collate_fn")
    if collate_fn is not None and not callable(collate_fn):
        raise UsageError(f"gw.Feed needs a function as collate_fn, not {collate_fn!r}")


def _count(name: str, value: Any, least: int = 1, most: int = 1 << 62) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise UsageError(f"gw.Feed needs an integer from {least} to {most} as {name}, not {value!r}")
    return int(value)


def _device(device: torch.device | str | None) -> torch.device | None:
    try:
        found = None if device is None else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise UsageError(f"gw.Feed cannot use device={device!r}: {error}") from None
    if found is not None and found.type == "cuda" and not torch.cuda.is_available():
        raise UsageError(f"gw.Feed was given device={device!r}, but there is no GPU; pass gw.device()")
    return found


def _check_size(saved: int, actual: int) -> None:
    if UNKNOWN_SIZE not in (saved, actual) and saved != actual:
        raise UsageError(
            f"the feed's state was saved within an epoch of {saved} samples, but this source has {actual}; "
            "resume with the same data, or from a state saved between epochs"
        )
