"""How far an optimizer has come toward its next step, and what each backward pass counts for."""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from gradwire.errors import UsageError
from gradwire.optim.backward import BackwardPass
from gradwire.optim.buckets import scaled
from gradwire.optim.shares import ShareWeights
from gradwire.runtime import torch_compat
from gradwire.runtime.backward import after_whole_backward

MIXED_PASSES = (
    "a backward pass outside weighted() would be added to ones inside it, and has no count to go by. Put all "
    "the passes of a step inside `with optimizer.weighted(count):`, on every rank"
)


class Counts(NamedTuple):
    """What a rank's gradients stand for, in a step that uses `weighted`.

    A mean over all passes needs the total count, which comes only with the reduction's headers. Until then
    `unit * .grad` is this rank's part of the sum. Each block makes its own count the unit, so that autograd,
    or the script, can add to `.grad` as usual.
    """

    unit: float = 0.0
    fresh: float = 0.0  # this rank's, since the last reduction
    reduced: float = 0.0  # all ranks', up to the last reduction


class Weighing(NamedTuple):
    """The factors that make one reduction give the mean. All ranks find the same, from the same headers."""

    ranks: int  # that still train
    total: float | None = None  # None in a step without `weighted`
    earlier: float = 1.0  # for the means that earlier reductions left outside `.grad`

    @classmethod
    def of(cls, everyones: Sequence[Sequence[float] | None]) -> "Weighing":
        if not any(everyones):
            return cls(len(everyones))
        counts = [Counts(*theirs) for theirs in everyones if theirs]
        reduced = max(each.reduced for each in counts)
        total = reduced + sum(each.fresh for each in counts)
        return cls(len(everyones), total, reduced / total if reduced else 1.0)

    def factor(self, unit: float) -> float:
        """For one rank's gradients, before the mean over the ranks is taken."""
        if self.total is None:
            return 1.0
        return unit * self.ranks / self.total if self.total else 0.0


class _PassWeight:
    """Only autograd holds it, so it lasts exactly as long as one backward pass."""

    def __init__(self, value: float) -> None:
        self.value: float | None = value

    def expire(self) -> None:
        self.value = None


class Step:
    """One for each optimizer, for as long as that lives. Nothing here communicates."""

    def __init__(self, shares: ShareWeights | None) -> None:
        self.shares = shares
        self.count = 0  # the steps that this rank has taken itself, or that GradScaler has skipped
        self.may_be_uneven = False  # ranks may differ in `count`, and so in their schedulers
        self.has_been_uneven = False  # they have, at the end of a join
        self.is_accumulating = False  # inside `no_sync`
        self.backward: weakref.ref[BackwardPass] | None = None  # the pass whose gradients are being reduced
        self.is_pending = False  # backward has left gradients that no step has used
        self.has_local = self.has_reduced = False  # of which kinds those are
        self.has_passes = False  # False if all were set by hand
        self.has_uncounted = False  # some came from a pass outside `weighted`
        # A rank whose `.grad` went through the script's clipping, when others ran no backward at all.
        self.donor: int | None = None
        self.block_count: float | None = None  # inside `weighted`
        self.counts: Counts | None = None
        self.own_count = 0.0  # over all of this step's blocks
        self._share: weakref.ref[_PassWeight] | None = None
        self._last_weight: float | None = None  # of this step's latest pass
        self._is_block_used = False
        self._before: dict[Tensor, Tensor] = {}

    @property
    def sample_weight(self) -> float:
        """What the pass under way counts for, in a unit that is common to the ranks."""
        count = self.block_count
        if self.shares is None or count == 0:
            return 1.0 if count is None else count
        if self._share is not None and (known := self._share()) is not None and known.value is not None:
            return known.value
        is_in_backward = torch_compat.is_in_backward()
        if not is_in_backward and self._last_weight is not None and self.is_pending:
            return self._last_weight  # the script may have fetched another batch since
        weight = self.shares.claim() if count is None else 0.0 if self.shares.is_padding() else count
        self._last_weight = weight
        if is_in_backward:
            self._share = weakref.ref(known := _PassWeight(weight))
            after_whole_backward(known.expire)
        return weight

    @property
    def is_padding(self) -> bool:
        """Whether the batch in training stands in for an empty share."""
        return self.shares is not None and self.shares.peek_padding()

    @property
    def has_failed_pass(self) -> bool:
        return self.backward is not None and ((current := self.backward()) is None or not current.is_running)

    def open_block(self, count: float) -> float:
        """Gives the factor that takes what is in `.grad` to the new unit."""
        before = self.counts
        unit, fresh, reduced = before or Counts()
        self.block_count, self.own_count = count, self.own_count + count
        self.counts = Counts(count or unit, fresh + count, reduced)
        self.is_pending = self.has_local = True
        self._is_block_used, self._last_weight = False, None
        return unit / count if before and count else 1.0

    def close_block(self) -> None:
        self.discount_padding()
        self.block_count = None
        if self._is_block_used and not self.is_pending:  # the block had the step in it too
            self.spend_gradients()

    def discount_padding(self) -> None:
        """Takes back the block's count if its batch is padding. Only forward shows which batch that is."""
        count, counts = self.block_count, self.counts
        if not count or counts is None or self._is_block_used or self.sample_weight:
            return
        unit, fresh, reduced = counts
        if fresh == count and not reduced:
            unit = 0.0
        elif not torch_compat.is_in_backward():
            raise UsageError(
                "this worker's share is padding, whose gradient must not be added to .grad by hand: "
                "use backward(), or leave it out when feed.last_share[0] is 0"
            )
        self.block_count, self.own_count = 0.0, self.own_count - count
        self.counts = Counts(unit, fresh - count, reduced)

    def admit_pass(self) -> None:
        """Refuses a gradient that cannot be added to the earlier ones. A finished mean can take any."""
        self.has_passes = True
        if self.block_count is not None:
            if self.has_uncounted:
                raise UsageError(MIXED_PASSES)
            self.discount_padding()
            self._is_block_used = True
            return
        if self.counts is not None and self.has_local:
            raise UsageError(MIXED_PASSES)
        self.counts, self.has_uncounted = None, True

    def before_accumulation(self, parameter: Tensor) -> None:
        """Changes nothing, because `torch.autograd.grad` comes here too, and accumulates nothing."""
        if parameter.grad is not None and self.multiplier() != 1:
            self._before[parameter] = parameter.grad.detach().clone()
        elif self._before:
            self._before.pop(parameter, None)

    def after_accumulation(self, parameter: Tensor, *, whole: bool = False) -> None:
        """Weights what this pass added to `.grad`, after any hooks, or else the `whole` of it."""
        if (weight := self.multiplier()) == 1 or (gradient := parameter.grad) is None:
            return
        earlier = self._before.pop(parameter, None)
        if earlier is None or whole:
            # The mean loss of nothing is NaN, and its gradient may be too.
            is_absent = weight == 0 and (self.block_count is None or self.is_padding)
            parameter.grad = None if is_absent else scaled(gradient, weight)
        elif weight == 0:
            parameter.grad = earlier
        else:
            parameter.grad = scaled(gradient, weight).add_(earlier, alpha=1 - weight)

    def multiplier(self) -> float:
        """Takes a gradient of the pass under way to the unit of `.grad`."""
        weight = self.sample_weight
        return weight / self.counts.unit if weight and self.block_count and self.counts else weight

    def note_reduction(self, weighing: Weighing) -> None:
        total = weighing.total
        self.counts = None if total is None else Counts(total / weighing.ranks, 0.0, total)
        self.has_local, self.has_reduced, self._is_block_used = False, True, True

    def note_skip(self) -> None:
        """GradScaler will leave out `step()`. The script's scheduler and its feed move on all the same."""
        self.count, self._last_weight = self.count + 1, None

    def spend_gradients(self) -> None:
        """After a step or `zero_grad`: whatever `.grad` holds at the next step has yet to be reduced."""
        self.has_reduced = self.is_pending = self.has_local = self.has_passes = self.has_uncounted = False
        self.donor, self.counts, self.own_count, self._last_weight = None, None, 0.0, None
        if (count := self.block_count) is not None:
            self.counts, self.own_count = Counts(count, count), count

    def reset(self) -> None:
        """For a new generation."""
        self.count, self.may_be_uneven, self.has_been_uneven, self.backward = 0, False, False, None
        self._before.clear()
        self.spend_gradients()
