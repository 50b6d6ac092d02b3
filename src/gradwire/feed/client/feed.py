"""`gw.Feed`: the cursor, and the choice of where batches are made."""

import logging
import numbers
import time
import traceback
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any, Literal

import torch

from gradwire.collectives import world
from gradwire.errors import DeadlineError, UsageError
from gradwire.feed.batch.maker import BatchMaker, Collate
from gradwire.feed.batch.placement import BatchPlacer, PlacedBatch
from gradwire.feed.client.agreement import Agreement
from gradwire.feed.client.bookmark import Bookmark
from gradwire.feed.client.directory import FeederDirectory, JobDirectory
from gradwire.feed.client.loader import FeedLoader
from gradwire.feed.client.own_feeders import OwnDirectory
from gradwire.feed.client.prefetcher import FeedersGoneError, Prefetcher
from gradwire.feed.client.sampling import Sampling
from gradwire.feed.client.service import Service
from gradwire.feed.client.training_watch import TrainingWatch
from gradwire.feed.client.weights import ShareLog, ShareWeights
from gradwire.feed.client.worker import FeedWorker
from gradwire.feed.errors import DatasetError
from gradwire.feed.protocol.messages import MAX_SAMPLED_SHARE
from gradwire.feed.protocol.pickled_source import pickle_source
from gradwire.feed.sampling.cursor import UNKNOWN_SIZE, Cursor
from gradwire.feed.sampling.plan import EpochPlan
from gradwire.feed.sampling.seeding import generators_preserved
from gradwire.feed.sources.dataset import check_source, epoch_setters, fingerprint_of, is_map_style
from gradwire.runtime.participant import Participant
from gradwire.runtime.spare import spare
from gradwire.trace.meter import meter

# From this many steps before the end of an epoch, feeders may go on with the next.
_LOOKAHEAD_STEPS = 256
_MAX_FEEDERS = 1024

_log = logging.getLogger("gradwire.feed")


class Feed:
    """This worker's share of each batch of `source`, in place of a DataLoader and a DistributedSampler.

    `source` is a map-style dataset, one of the sources in `gw.feed`, a function that returns either, or a
    `Service`. Every worker builds the feed with the same arguments; doing so waits for no other worker. One
    iteration gives the rest of the current epoch. Use a feed from one thread.

    `batch_size` is per worker that the job starts with, and `global_batch_size` for all together: give one.
    The global batch stays the same when an elastic job changes size. A share of a short global batch may be
    empty; with `empty_share="pad"` it then holds one real sample, which `last_share` does not count.
    `prefetch_bytes` bounds the batches fetched ahead from feeders, and `timeout_s` the wait for one.

    `sampler` and `batch_sampler` are as in a DataLoader, but describe the global batches. `feeders` is the
    number of processes that this worker forks to make its batches, beside any that the job has.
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
        sampler: Iterable[int] | None = None,
        batch_sampler: Iterable[Iterable[int]] | None = None,
        feeders: int = 0,
    ) -> None:
        feeders = _count("feeders", feeders, least=0, most=_MAX_FEEDERS)
        _check_source(source, collate_fn, feeders)
        self._sampling = _sampling(sampler, batch_sampler, shuffle)
        if batch_sampler is not None:
            if batch_size is not None or global_batch_size is not None or drop_last:
                raise UsageError("a batch_sampler gives the global batches: pass no batch size or drop_last")
            global_batch_size = 1  # has no effect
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
        self._fingerprint = fingerprint_of(source) if is_map_style(source) else 0
        self._sampled: tuple[EpochPlan, EpochPlan] | None = None  # the latest plan, without and with its draw
        self._samples_per_worker = samples if per_worker else None
        self._at = Bookmark()
        self._shares = ShareLog(self._worker)
        self._watch: TrainingWatch | None = None
        self._has_warned_of_nothing = self._has_warned_of_change = False
        self._waiting_s = 0.0
        self._closed = False

        self._source, self._collate_fn = source, collate_fn
        self._maker: BatchMaker | None = None
        self._placer = BatchPlacer(pin_memory, _device(device))
        self._prefetcher: Prefetcher | None = None
        # The (plan, epoch, position) of the batch that the prefetcher would give next.
        self._prefetching: tuple[EpochPlan, int, int] | None = None
        self._following: EpochPlan | None = None  # of the next epoch, once the prefetcher has its tasks
        directories: list[FeederDirectory] = []
        if isinstance(source, Service):
            directories += source.__directories__(settings.force_tcp)
        elif settings.feeders:
            directories.append(JobDirectory(member, pickle_source(source, collate_fn), settings.force_tcp))
        if feeders:
            directories.append(OwnDirectory(feeders, source, collate_fn, settings))
        self._origin = "service" if isinstance(source, Service) else "feeders" if directories else "local"
        if directories:
            self._prefetcher = Prefetcher(
                directories,
                prefetch_bytes,
                warning_s=settings.stall_warning_s,
                timeout_s=timeout_s,
                worker=self._worker,
                prepare=self._placer.prepare,
                size=None if self._plan.size == UNKNOWN_SIZE else self._plan.size,
                fingerprint=self._fingerprint,
                sends_indices=self._sampling is not None,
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
        if self._sampling is not None and not self._at.position:
            self._sampling.forget(self._plan.seed, self._at.epoch)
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
        plan, at = self._plan, self._at
        options = plan.seed, int(plan.shuffle), at.size, int(plan.tells_epoch)
        return Cursor(at.epoch, at.position, *options, at.fingerprint, at.order).to_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Moves to a saved position, and takes its seed. The batch size and the cluster may have changed."""
        cursor = Cursor.from_dict(state)
        if bool(cursor.shuffle) != self._plan.shuffle and cursor.position:
            raise UsageError(
                f"the feed's state was saved in mid-epoch with shuffle={bool(cursor.shuffle)}; "
                "build this feed the same way"
            )
        tells_epoch = self._plan.tells_epoch or bool(cursor.tells_epoch)
        plan = replace(self._plan, seed=cursor.seed, tells_epoch=tells_epoch)
        if cursor.position and plan.size != UNKNOWN_SIZE:
            _check_place(cursor, self._with_draw(plan, cursor.epoch), self._fingerprint)
        self._plan = plan
        self._at.restore(cursor)

    def status(self) -> dict[str, Any]:
        """`waiting_s` so far, `prefetched_bytes`, and the `state` and `batches` of each of the `feeders`."""
        remote = self._prefetcher.status() if self._prefetcher else {"prefetched_bytes": 0, "feeders": {}}
        return {"waiting_s": self._waiting_s, **remote}

    def close(self) -> None:
        """Frees prefetched batches, own feeders and others' copies of the source. Dropping it does too."""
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
        if at.last_share is None:
            self._shares.forget_unused()
        at.position, at.last_share, at.is_restored = at.position + total, (samples, total), False
        at.size, at.order, at.fingerprint = plan.size, plan.order, self._fingerprint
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
            reason = "its source has no samples" if plan.draw is None else "its sampler gives no samples"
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
            size, self._fingerprint = self._measure()
            self._plan = replace(self._plan, size=size)
        plan, at = self._with_draw(self._plan, self._at.epoch), self._at
        if at.position and at.is_restored:
            _check_place(at, plan, self._fingerprint)
        elif at.fingerprint not in (0, self._fingerprint) and not self._has_warned_of_change:
            self._has_warned_of_change = True
            _log.warning(
                "%s starts epoch %d on other data than the feed's state was saved with",
                self._worker.label,
                at.epoch,
            )
        return plan

    def _with_draw(self, plan: EpochPlan, epoch: int) -> EpochPlan:
        if self._sampling is None:
            return plan
        draw = self._sampling.draw(plan.seed, epoch, plan.size)
        if self._sampled is None or self._sampled[0] is not plan or self._sampled[1].draw is not draw:
            self._sampled = plan, replace(plan, size=len(draw.indices), draw=draw)
        return self._sampled[1]

    def _measure(self) -> tuple[int, int]:
        """The source's size and fingerprint."""
        if self._prefetcher is not None:
            try:
                return self._prefetcher.size(), self._prefetcher.fingerprint
            except FeedersGoneError as error:
                self._fall_back(error)
        with self._as_in_a_feeder():
            maker = self._local_maker()
        return maker.size, maker.fingerprint

    def _next_batch(self, plan: EpochPlan, count: int) -> PlacedBatch:
        if self._prefetcher is not None:
            try:
                return self._prefetched(self._prefetcher, plan, count)
            except FeedersGoneError as error:
                self._fall_back(error)
        with self._as_in_a_feeder():
            maker = self._local_maker()
            if maker.size != self._plan.size:
                raise DatasetError(f"the source has {maker.size} samples, but had {self._plan.size} before")
            if maker.fingerprint != self._fingerprint:
                raise DatasetError("the source's files hold other data than they did in the feeders")
            batch = maker.make(plan.task_at(self._at.epoch, self._at.position))
        return self._placer.prepare(batch)

    def _prefetched(self, prefetcher: Prefetcher, plan: EpochPlan, count: int) -> PlacedBatch:
        epoch, position = self._at.epoch, self._at.position
        if plan.draw is not None and count > MAX_SAMPLED_SHARE * plan.workers:
            raise UsageError(f"with a sampler and feeders, a share is limited to {MAX_SAMPLED_SHARE} samples")
        prefetching, self._prefetching = self._prefetching, None
        if prefetching != (plan, epoch, position):
            prefetcher.restart(plan.tasks_from(epoch, position))
            self._following = None
        if self._following is None and plan.size - position <= _LOOKAHEAD_STEPS * count:
            self._following = replace(self._plan, size=0)
            with suppress(Exception):  # the sampler will fail again, if the script ever wants that epoch
                self._following = self._with_draw(self._plan, epoch + 1)
            prefetcher.extend(self._following.tasks_from(epoch + 1, 0))
        try:
            placed: PlacedBatch = prefetcher.take()
        except DeadlineError:
            self._prefetching = plan, epoch, position  # a retry waits for the same work
            raise
        except DatasetError:
            prefetcher.restart(iter(()))  # or a deadly sample would go on to kill feeders in the next epoch
            raise
        if self._following is None or plan.samples_at(position + count):
            self._prefetching = plan, epoch, position + count
        else:
            self._prefetching, self._following = (self._following, epoch + 1, 0), None
        return placed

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
                "a source with the fingerprint": self._fingerprint,
                "a sampler with the order": plan.order,
            }
            self._agreement.check(terms)
            self._agreement = None


def _check_source(source: Any, collate_fn: Collate | None, feeders: int) -> None:
    if not isinstance(source, Service):
        check_source(source)
    elif feeders:
        raise UsageError("a service has its own feeders: start it with --feeders, and pass no feeders=")
    elif collate_fn is not None:
        raise UsageError("a service runs only its own code: start it with --collate, and pass no collate_fn")
    if collate_fn is not None and not callable(collate_fn):
        raise UsageError(f"gw.Feed needs a function as collate_fn, not {collate_fn!r}")


def _sampling(sampler: Any, batch_sampler: Any, shuffle: bool) -> Sampling | None:
    if (sampler is not None) + (batch_sampler is not None) + bool(shuffle) > 1:
        raise UsageError("shuffle=True, sampler and batch_sampler each decide the order: give gw.Feed one")
    if sampler is None and batch_sampler is None:
        return None
    return Sampling(batch_sampler if sampler is None else sampler, gives_batches=sampler is None)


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


def _check_place(saved: Cursor | Bookmark, plan: EpochPlan, fingerprint: int) -> None:
    """A position within an epoch means nothing in another order."""
    if saved.size != plan.size:
        difference = f"of {saved.size} samples, but this source has {plan.size}"
    elif saved.fingerprint not in (0, fingerprint):
        difference = "of other data: a file has changed since, or the list of files, or how they are combined"
    elif saved.order != plan.order:
        difference = (
            "in another order: the sampler has changed, or depends on more than the seed and the epoch"
        )
    else:
        return
    raise UsageError(
        f"the feed's state was saved within an epoch {difference}; resume with the same data, or from a "
        "state saved between epochs"
    )
