"""What a worker's gradients count for, which depends on the batch that it is training on.

That need not be the batch that it took last, since loops fetch ahead. So a batch is recognised by its memory
when it goes into the model. If the script has copied it on the way, only the order of events is left to go
by. That is enough unless the loop fetches ahead and the batches in question differ, which draws a warning.
"""

import itertools
import logging
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from gradwire.feed.batch.contents import could_hold, storages
from gradwire.feed.client.worker import FeedWorker

_MAX_FETCHED_AHEAD = 4096
_USE_WEIGHTED = "put each backward pass inside `with optimizer.weighted(count):`, with the batch's own count"

_log = logging.getLogger("gradwire.feed")


class Share(NamedTuple):
    """`weight` makes the mean over the workers equal to the mean over the global batch."""

    weight: float
    lacks_samples: bool = False


class ShareLog:
    """The shares that one feed has handed over."""

    def __init__(self, worker: FeedWorker) -> None:
        self.worker = worker
        self.is_heeded = False  # the script, or something on its behalf, looks at the sizes of shares
        self.is_followed = False  # by a ShareWeights
        self.count = 0  # of those taken with gradients enabled
        self.recent: deque[Share] = deque(maxlen=_MAX_FETCHED_AHEAD)
        # None for memory that batches of different weights have in common.
        self._by_storage: weakref.WeakKeyDictionary[object, Share | None] = weakref.WeakKeyDictionary()

    def add(self, batch: Any, samples: int, total: int) -> None:
        workers = self.worker.place[1]
        is_checked = self.is_followed and workers > 1 and samples > 0
        share = Share(samples * workers / total, is_checked and not could_hold(batch, samples))
        self.count += torch.is_grad_enabled()
        self.recent.append(share)
        if workers > 1:
            for storage in storages(batch):
                if self._by_storage.setdefault(storage, share) != share:
                    self._by_storage[storage] = None

    def find(self, inputs: Any) -> Share | None:
        return next(filter(None, map(self._by_storage.get, storages(inputs))), None)

    def is_empty_share_queued(self) -> bool:
        """Whether the script holds an empty share along with earlier batches, so may have yet to use it."""
        return {bool(share.weight) for share in self._by_storage.values() if share} == {True, False}


class ShareWeights:
    """One optimizer's view of a feed. Call `claim` or `is_padding` once for each backward pass.

    Nothing here communicates or raises.
    """

    def __init__(self, log: ShareLog) -> None:
        self._log = log
        log.is_heeded = log.is_followed = True
        self._noted: dict[Share, None] = {}  # what went into the model for this pass, the latest last
        self._is_claimed = False
        self._count = log.count  # at the last pass
        self._lead = 1  # the most batches that were fetched between two passes
        self._warned: set[str] = set()

    def note_inputs(self, args: Any, kwargs: Any) -> None:
        """Call with the arguments of each forward pass."""
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return
        if self._is_claimed:
            self._noted, self._is_claimed = {}, False
        if share := self._log.find((args, kwargs)):
            self._noted.pop(share, None)
            self._noted[share] = None

    def claim(self) -> float:
        """The weight of the pass: 0 for an empty or padded share, and 1 before the first batch."""
        share = self._share(lambda share: share.weight, _USE_WEIGHTED)
        if share.lacks_samples:
            self._warn(
                "has a batch whose length is not that of its share. If collate_fn drops or merges samples, "
                f"feed= gives the workers wrong weights: {_USE_WEIGHTED}"
            )
        return share.weight

    def is_padding(self) -> bool:
        """For a pass whose weight the script gives, which must not count if the share was empty."""
        remedy = "move batches with gw.Feed(device=...), and pass their own tensors to the model"
        return not self._share(lambda share: not share.weight, remedy).weight

    def _share(self, what_matters: Callable[[Share], object], remedy: str) -> Share:
        log = self._log
        fetched, self._count = log.count - self._count, log.count
        self._lead = max(self._lead, fetched)
        if self._is_claimed and fetched:  # otherwise, a second pass through the same graph
            self._noted = {}
        self._is_claimed = True
        latest_first: Iterable[Share] = reversed(self._noted) if self._noted else reversed(log.recent)
        candidates = list(itertools.islice(latest_first, len(self._noted) or self._lead)) or [Share(1.0)]
        if len(set(map(what_matters, candidates))) > 1:
            self._warn(
                "took several batches from its feed before a backward pass, and its shares of them differ. "
                "feed= cannot tell which is being trained on, and takes the latest, so the weights are "
                f"wrong if the loop fetches ahead: {remedy}"
            )
        return candidates[0]

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            _log.warning("%s %s", self._log.worker.label, message)
