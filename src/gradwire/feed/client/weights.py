"""What a worker's gradients count for, which depends on the batch that it is training on.

That need not be the batch that it took last, since loops fetch ahead. So a batch is recognised by its memory
when it goes into the model. If the script has copied it on the way, only the order of events is left to go
by. That is enough unless the loop fetches ahead and the batches in question differ, which draws a warning.
"""

import contextlib
import itertools
import logging
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from gradwire.feed.batch.contents import could_hold, storages
from gradwire.feed.client.worker import FeedWorker

_MAX_FETCHED_AHEAD = 4096
_USE_WEIGHTED = "put each backward pass inside `with optimizer.weighted(count):`, with the batch's own count"

_log = logging.getLogger("gradwire.feed")


class Share(NamedTuple):
    """`weight` makes the mean over the workers equal to the mean over the global batch."""

    weight: float
    is_padded: bool = False
    lacks_samples: bool = False


class ShareLog:
    """The shares that one feed has handed over."""

    def __init__(self, worker: FeedWorker) -> None:
        self.worker = worker
        self.is_heeded = False  # the script, or something on its behalf, looks at the sizes of shares
        self.followers: weakref.WeakSet[ShareWeights] = weakref.WeakSet()
        self.count = 0  # of those taken with gradients enabled
        self.recent: deque[Share] = deque(maxlen=_MAX_FETCHED_AHEAD)
        self._alike = 0  # how many of the latest shares are equal
        # None for memory that batches of different weights have in common.
        self._by_storage: weakref.WeakKeyDictionary[object, Share | None] = weakref.WeakKeyDictionary()

    def add(self, batch: Any, samples: int, total: int, *, pads: bool) -> None:
        workers = self.worker.place[1]
        is_checked = bool(self.followers) and workers > 1 and samples > 0
        lacks_samples = is_checked and not could_hold(batch, samples)
        share = Share(samples * workers / total, pads and not samples, lacks_samples)
        self._alike = self._alike + 1 if self.recent and self.recent[-1] == share else 1
        self.count += torch.is_grad_enabled()
        self.recent.append(share)
        if workers > 1:
            for storage in storages(batch):
                if self._by_storage.setdefault(storage, share) != share:
                    self._by_storage[storage] = None
        for follower in self.followers:
            follower.after_fetch()

    def forget_unused(self) -> None:
        """After a recovery or a load: a batch whose step was cut short is no sign of fetching ahead."""
        for follower in self.followers:
            follower.forget_unused()

    def has_changed_within(self, batches: int) -> bool:
        return self._alike < min(batches, len(self.recent))

    def find(self, inputs: Any) -> Share | None:
        return next(filter(None, map(self._by_storage.get, storages(inputs))), None)

    def is_empty_share_queued(self) -> bool:
        """Whether the script holds an empty share along with earlier batches, so may have yet to use it."""
        return {bool(share.weight) for share in self._by_storage.values() if share} == {True, False}


class ShareWeights:
    """One optimizer's view of a feed. Call `claim` or `is_padding` once for each backward pass.

    Nothing here communicates or raises. The model has a hook only while batches that differ are waiting,
    since a hook costs every step, and TorchScript would refuse it.
    """

    def __init__(self, log: ShareLog, model: torch.nn.Module | None) -> None:
        self._log = log
        self._model = None if model is None else weakref.ref(model)
        self._hook: RemovableHandle | None = None
        self._noted: dict[Share, None] = {}  # what went into the model for this pass, the latest last
        self._is_claimed = False  # the notes are those of the last pass
        self._count = log.count  # at the last pass
        self._lead = 1  # the most batches that were fetched between two passes
        self._warned: set[str] = set()
        log.is_heeded = True
        log.followers.add(self)

    def after_fetch(self) -> None:
        if self._is_claimed:
            self._noted, self._is_claimed = {}, False
        self._lead = max(self._lead, self._log.count - self._count)
        if not self._log.has_changed_within(self._lead):
            self._unhook()
        elif self._hook is None and self._model is not None and (model := self._model()) is not None:
            with contextlib.suppress(RuntimeError):  # a scripted module takes no hooks
                self._hook = model.register_forward_pre_hook(_Hook(self), with_kwargs=True, prepend=True)

    def forget_unused(self) -> None:
        self._count, self._noted = self._log.count, {}

    def note_inputs(self, inputs: Any) -> None:
        if self._is_claimed:
            self._noted, self._is_claimed = {}, False
        if share := self._log.find(inputs):
            self._noted.pop(share, None)
            self._noted[share] = None

    def peek(self) -> float:
        """What `claim` would give now."""
        return self._candidates()[0].weight

    def peek_padding(self) -> bool:
        """What `is_padding` would give now."""
        return self._candidates()[0].is_padded

    def claim(self) -> float:
        """The weight of the pass: 0 for an empty or padded share, and 1 before the first batch."""
        share = self._claim(lambda share: share.weight, _USE_WEIGHTED)
        if share.lacks_samples:
            self._warn(
                "has a batch whose length is not that of its share. If collate_fn drops or merges samples, "
                f"feed= gives the workers wrong weights: {_USE_WEIGHTED}"
            )
        return share.weight

    def is_padding(self) -> bool:
        """For a pass whose weight the script gives, which must not count if its batch is padding."""
        remedy = "move batches with gw.Feed(device=...), and pass their own tensors to the model"
        return self._claim(lambda share: share.is_padded, remedy).is_padded

    def _candidates(self) -> list[Share]:
        """The shares that this pass may be training on, the likeliest first."""
        if self._noted:
            return list(reversed(self._noted))
        return list(itertools.islice(reversed(self._log.recent), self._lead)) or [Share(1.0)]

    def _claim(self, what_matters: Callable[[Share], object], remedy: str) -> Share:
        candidates = self._candidates()
        self._count, self._is_claimed = self._log.count, True
        if len(set(map(what_matters, candidates))) > 1:
            self._warn(
                "took several batches from its feed before a backward pass, and its shares of them differ. "
                "feed= cannot tell which is being trained on, and takes the latest, so the weights are "
                f"wrong if the loop fetches ahead: {remedy}"
            )
        if self._hook is not None and candidates[0] is self._log.recent[-1]:
            self._unhook()
        return candidates[0]

    def _unhook(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            _log.warning("%s %s", self._log.worker.label, message)


class _Hook:
    """In a copy or a pickle of the model, this turns into a hook that does nothing."""

    def __init__(self, weights: ShareWeights) -> None:
        self._weights = weakref.ref(weights)

    def __call__(self, model: torch.nn.Module, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling() and torch.is_grad_enabled() and (weights := self._weights()):
            weights.note_inputs((args, kwargs))

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (contextlib.nullcontext(), "__exit__")  # takes three arguments, and needs no gradwire
