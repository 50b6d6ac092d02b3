"""Averages an optimizer's gradients while backward produces them."""

import weakref
from collections.abc import Callable, Container, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradwire.collectives import Future, Match, Operation, Transport, world
from gradwire.errors import MismatchError
from gradwire.optim.agreement import Agreement
from gradwire.optim.backward import BackwardPass, GradientListener
from gradwire.optim.buckets import (
    Averaging,
    Form,
    Gradients,
    forms_of,
    in_use,
    overlap_pays,
    plan_buckets,
    scaled,
)
from gradwire.optim.edits import Edits
from gradwire.optim.group import OptimizerGroup
from gradwire.optim.slices import Slices
from gradwire.optim.step import MIXED_PASSES, Counts, Step, Weighing
from gradwire.optim.tables import Tables
from gradwire.runtime import torch_compat

_IN_BACKWARD, _AT_STEP, _ABANDONED = range(3)


class _Note(NamedTuple):
    forms: Sequence[Form] | None
    counts: Sequence[float] | None = None
    # The rest matters in a pass's last bucket.
    timing: int = _IN_BACKWARD
    refilled: Sequence[int] = ()  # buckets that got another gradient after they were launched
    kept: Sequence[int] | None = None  # for ranks that have joined: the slices that hold earlier gradients
    has_uncounted: bool = False
    tables: Sequence[int] = ()  # those that have a gradient
    tables_overflow: bool = False
    signals: Sequence[Any] | None = None


class _Averaged(NamedTuple):
    means: Any
    notes: dict[int, _Note]
    weighing: Weighing
    factor: float  # by which this rank's gradients were multiplied


_NOTHING = _Averaged((), {}, Weighing(1), 1.0)


class Reducer(GradientListener):
    """Launches each bucket when its gradients are there, in any order, and the rest when backward ends.

    A launched bucket's gradients are taken out of `.grad`, so that autograd and the transport never write to
    the same tensor. The last bucket always waits for the end, and tells the other ranks how the pass went.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        model: nn.Module,
        group: OptimizerGroup,
        step: Step,
        agreement: Agreement,
        slices: Slices | None,
        bucket_bytes: int | None,
        wire_dtype: torch.dtype | None,
        overlap: bool | None,
    ) -> None:
        super().__init__()
        self._group, self._step, self.slices = group, step, slices
        self._bucket_bytes, self._wire_dtype, self._overlap = bucket_bytes, wire_dtype, overlap
        self.optimizer: Callable[[], Any] = weakref.ref(optimizer)
        self.agreement, self.edits = agreement, Edits()
        self.tables = Tables(model, group, self._on_table_gradient)
        self.tables_overflow = False  # on any rank, at the last reduction
        self.is_superseded = False
        self._weights_passes = step.shares is not None
        self._kinds: list[tuple[torch.dtype, torch.device]] = []
        self._ready: list[int] = []  # full buckets that wait for the script's own hooks
        self._buckets: list[list[Tensor]] = []
        self._bucket_of: dict[int, int] = {}
        self._element_counts: list[int] = []
        self._awaited: dict[int, set[int]] = {}
        self._launched: dict[int, tuple[Future[Any], Gradients]] = {}
        self._refilled: set[int] = set()

    def adopt(self, parameters: Iterable[Tensor]) -> None:
        """A parameter has one reducer: that of the newest optimizer that holds it."""
        changed = {self}
        for parameter in parameters:
            if parameter in self.hooks or not (parameter.is_floating_point() or parameter.is_complex()):
                continue
            trainable = parameter.requires_grad
            parameter.requires_grad_(True)  # a frozen parameter takes no hooks, but may thaw later
            if (other := self.listen(parameter)) is not None:
                other.is_superseded |= self.slices is not None or other.slices is not None
                changed.add(other)
            if self._weights_passes:
                self._watch_accumulation(parameter)
            parameter.requires_grad_(trainable)
        for reducer in changed:
            reducer.plan()

    def plan(self) -> None:
        self._kinds = [(parameter.dtype, parameter.device) for parameter in self.hooks]
        self._buckets = plan_buckets(list(self.hooks), self._bucket_bytes)
        self._bucket_of = {id(p): index for index, bucket in enumerate(self._buckets) for p in bucket}
        self._element_counts = [sum(parameter.numel() for parameter in bucket) for bucket in self._buckets]

    def open_block(self, count: float) -> None:
        """Starts a `weighted` block."""
        self.abandon_failed_pass()
        if not self._weights_passes:
            self._weights_passes = True
            for parameter in self.hooks:
                trainable = parameter.requires_grad
                self._watch_accumulation(parameter.requires_grad_(True))
                parameter.requires_grad_(trainable)
        step = self._step
        self._follow_clearing(None)
        if step.has_uncounted and self._is_idle() and all(each.grad is None for each in self.hooks):
            step.spend_gradients()
        if (factor := step.open_block(count)) != 1:
            for parameter in self.hooks:
                if parameter.grad is not None:
                    parameter.grad = scaled(parameter.grad, factor)
            self.edits.mark(self.hooks)

    def discard(self, parameters: Sequence[Tensor], set_to_none: bool) -> None:
        """For a module's `zero_grad`."""
        self.abandon_failed_pass()
        if self.slices is not None:
            self.slices.clear(parameters, set_to_none=set_to_none)
        self.edits.excuse()
        if {id(each) for each in self.hooks if each.requires_grad} <= set(map(id, parameters)):
            self._step.spend_gradients()

    def before_gradient(self, parameter: Tensor) -> None:
        self.hear_last(parameter)  # a weight of 0 takes `.grad` away, and the script's hooks expect it
        self._step.before_accumulation(parameter)

    def on_gradient(self, parameter: Tensor) -> None:
        if not self._enter_pass(parameter):
            return
        while self._ready:
            self._launch(self._ready.pop(), in_background=True)
        index = self._bucket_of[id(parameter)]
        if index in self._launched:
            self._refilled.add(index)
            return
        awaited = self._awaited[index]
        awaited.discard(id(parameter))
        if awaited or index == next(reversed(self._awaited)):
            return
        if overlap_pays(self._group.communicator, parameter) if self._overlap is None else self._overlap:
            if self.hears_last(parameter):
                self._launch(index, in_background=True)
            else:
                self._ready.append(index)

    def launch_rest(self, timing: int = _IN_BACKWARD) -> None:
        rest = [index for index in self._awaited if index not in self._launched]
        for index in rest:
            self._launch(index, in_background=False, timing=timing, is_last=index == rest[-1])

    def collect(self) -> None:
        """Waits for the pass's buckets, and delivers the mean gradients."""
        step = self._step
        step.backward = None
        _, notes, weighing, _ = self._deliver_launched()
        timings = [note.timing for note in notes.values()]
        if _ABANDONED in timings and len(set(timings)) > 1:
            ranks = self._group.communicator.ranks
            failed = [ranks[at] for at, note in notes.items() if note.timing == _ABANDONED]
            raise MismatchError(
                f"{self._group}: backward failed midway on ranks {failed}, so this step has no valid "
                "gradient; skip the step on every rank"
            )
        if weighing.total is not None and any(note.has_uncounted for note in notes.values()):
            raise MismatchError(f"{self._group}: {MIXED_PASSES}")
        step.note_reduction(weighing)
        self.streams.clear()
        self._refilled = set()
        if refilled := {index for note in notes.values() for index in note.refilled}:
            for index in sorted(refilled):
                self._launch(index, in_background=False, is_weighed=True)
            self._deliver_launched()
        if self.tables.all:
            self.tables.weigh(weighing, [note.tables for note in notes.values()])
            self.tables_overflow = any(note.tables_overflow for note in notes.values())
        if signals := [note.signals for note in notes.values() if note.signals]:
            self.agreement.hear(signals)
        if self.slices is not None:
            self._group.communicator.run(self.slices.overflow_operation())
        elif _AT_STEP in timings and _IN_BACKWARD in timings:
            step.donor = next(at for at, note in notes.items() if note.timing == _IN_BACKWARD)
        self.edits.mark(self.hooks)

    def ensure_reduced(self) -> None:
        """For steps that follow `no_sync`, gradients set by hand, or no backward on this rank."""
        self.abandon_failed_pass()
        step = self._step
        if not self._is_idle() and (step.has_local or not step.has_reduced):
            if not step.has_passes and any(each.grad is not None for each in self.hooks):
                self.tables.warn_once("gets no gradient when the script fills .grad by hand. Use backward()")
            if not step.has_local and step.counts is None:
                step.is_pending = True
                self._weigh_whole()
            step.discount_padding()
            self._reduce_now()

    def reduce_again(self) -> None:
        """After the script has edited the mean. What the ranks still have in common stays as it is."""
        step, counts = self._step, self._step.counts
        if counts is None:
            self._weigh_whole()
        else:
            step.counts = Counts(step.own_count, step.own_count)
        self._reduce_now()
        step.counts = counts

    def abandon_failed_pass(self) -> None:
        """After an exception in backward, completes the buckets that the other ranks are waiting for."""
        if self._step.has_failed_pass:
            if self._launched or self._ready:
                self.launch_rest(_ABANDONED)
                self.collect()
            self._step.backward = None

    def forget_launched(self) -> None:
        """For a group that is lost: nothing in flight will complete."""
        self._launched, self._refilled, self._ready = {}, set(), []
        self.edits.forget()

    def stand_in(self, index: int) -> Operation:
        """A bucket's operation for a rank that has joined."""
        self._follow_conversion()
        bucket = self._buckets[index]
        operation = self._operation(index, [None] * len(bucket), _Note(None))
        average = operation.run

        def run(transport: Transport, match: Match) -> None:
            averaged: _Averaged = average(transport, match)
            transport.finish()
            if self.slices is not None:
                means, stores = averaged.means
                self.slices.keep_only(bucket, next(iter(averaged.notes.values())).kept)
                self.slices.accumulate(bucket, means, stores, averaged.weighing.earlier)

        operation.run = run
        return operation

    def _is_idle(self) -> bool:
        is_plain = self.slices is None and self._step.counts is None and not self.tables.all
        return is_plain and self._group.size == 1

    def _watch_accumulation(self, parameter: Tensor) -> None:
        hook = partial(_before_accumulation, weakref.ref(self), weakref.ref(parameter))
        self.hooks[parameter].append(parameter.register_hook(hook))

    def _on_table_gradient(self) -> float | None:
        self._enter_pass(None)
        step = self._step
        weight = step.sample_weight
        return None if not weight and (step.block_count is None or step.is_padding) else weight

    def _enter_pass(self, parameter: Tensor | None) -> bool:
        """For each gradient, a table's too. True if this pass ends in a reduction."""
        step = self._step
        if step.backward is not None and step.backward() is not None and not self._weights_passes:
            return True
        if not world.is_initialized():
            step.is_pending = True
            return False
        if step.is_pending and (self.tables.all or step.counts is not None):
            self._follow_clearing(parameter)
            self.edits.forget()
        step.is_pending = True
        step.admit_pass()
        if self._is_idle():
            return False
        if step.backward is not None and step.backward() is None:
            self.abandon_failed_pass()
        if self._weights_passes:
            if not (step.has_local or step.has_reduced):
                self._weigh_whole()  # what the script has put there belongs to this batch too
            elif parameter is not None:
                step.after_accumulation(parameter)
        step.has_local = True
        if step.is_accumulating:
            return False
        if step.backward is None:
            self._begin()
            step.backward = BackwardPass.enlist(self)
        return True

    def _follow_clearing(self, newest: Tensor | None) -> None:
        """Setting each `.grad` to None is a `zero_grad`, which goes for the counts and the tables too."""
        if self.edits.were_cleared(self.hooks, newest):
            self._step.spend_gradients()
            self.tables.drop(set_to_none=True)
            self.edits.forget()

    def _weigh_whole(self) -> None:
        if self._weights_passes and self._step.multiplier() != 1:
            for parameter in self.hooks:
                self._step.after_accumulation(parameter, whole=True)

    def _reduce_now(self) -> None:
        self._begin()
        self.launch_rest(_AT_STEP)
        self.collect()

    def _follow_conversion(self) -> None:
        if self._kinds != [(parameter.dtype, parameter.device) for parameter in self.hooks]:
            self.plan()

    def _begin(self) -> None:
        self._follow_conversion()
        self.edits.forget()
        self._awaited, self._refilled, self._ready = {}, set(), []
        for index, bucket in enumerate(self._buckets):
            if trainable := {id(parameter) for parameter in bucket if parameter.requires_grad}:
                self._awaited[index] = trainable
        if not self._awaited and self.tables.all and self._buckets:
            self._awaited[0] = set()  # for its header

    def _launch(
        self,
        index: int,
        *,
        in_background: bool,
        timing: int = _IN_BACKWARD,
        is_last: bool = False,
        is_weighed: bool = False,
    ) -> None:
        bucket, gradients, step = self._buckets[index], [], self._step
        self.await_streams()
        for parameter in bucket:
            gradient, parameter.grad = parameter.grad, None
            gradients.append(None if gradient is None else _sendable(gradient))
        kept = self.slices.holding(bucket) if self.slices is not None and self._group.is_joining else None
        ending: tuple[Any, ...] = ()
        if is_last:
            tables, optimizer = self.tables, self.optimizer()
            signals = None if optimizer is None else self.agreement.signals(optimizer, self.hooks)
            held = (tables.existing(), tables.overflows()) if tables.all else ((), False)
            ending = (step.has_uncounted, *held, signals)
        counts = None if is_weighed else step.counts
        note = _Note(forms_of(gradients), counts, timing, list(self._refilled), kept, *ending)
        operation = self._operation(index, gradients, note, in_use(gradients) if in_background else ())
        operation.overlaps = True
        future = self._group.communicator.submit(operation, in_background=in_background)
        self._launched[index] = (future, gradients)

    def _operation(
        self, index: int, gradients: Gradients, note: _Note, used: Container[int] = ()
    ) -> Operation:
        bucket = self._buckets[index]
        counts = None if self.slices is None else self.slices.counts_of(bucket)

        def run(transport: Transport, match: Match) -> _Averaged:
            notes = {at: _Note(*theirs) for at, theirs in enumerate(match.notes) if theirs is not None}
            nothing = [None] * len(bucket)
            forms = [notes[at].forms if at in notes else nothing for at in range(transport.size)]
            weighing = Weighing.of([theirs.counts for theirs in notes.values()])
            factor = weighing.factor(note.counts[0] if note.counts else 0.0)
            own = gradients if factor == 1 else [g if g is None else scaled(g, factor) for g in gradients]
            wire_dtype = self._wire_dtype if transport.size > 1 or counts else None
            averaging = Averaging(transport, bucket, own, forms, len(notes), wire_dtype, used)
            means = averaging.whole() if counts is None else averaging.sliced(counts)
            return _Averaged(means, notes, weighing, factor)

        details = {"bucket": index, "elements": self._element_counts[index], "dtype": str(bucket[0].dtype)}
        return self._group.operation("gradients", run, details, f" bucket {index}", note, bucket[0].device)

    def _deliver_launched(self) -> _Averaged:
        """Gives the result of the bucket that was launched last."""
        launched, self._launched = self._launched, {}
        averaged = _NOTHING
        for index, (future, gradients) in launched.items():
            averaged, bucket = future.wait(), self._buckets[index]
            for parameter in bucket if averaged.factor != 1 else ():
                if parameter.grad is not None:  # arrived after the launch
                    parameter.grad = scaled(parameter.grad, averaged.factor)
            if self.slices is not None:
                means, stores = averaged.means
                self.slices.accumulate(bucket, means, stores, averaged.weighing.earlier)
            else:
                _restore(bucket, gradients, averaged.means)
        return averaged


def _sendable(gradient: Tensor) -> Tensor:
    """Transports read and write memory, which a conjugate or a negated view does not hold as it reads."""
    if gradient.requires_grad:
        gradient = gradient.detach()
    if gradient.is_sparse:
        return gradient.coalesce()
    if gradient.is_conj() or gradient.is_neg() or (not gradient.is_contiguous() and 0 in gradient.stride()):
        return gradient.resolve_conj().resolve_neg().contiguous()
    return gradient


def _restore(parameters: Sequence[Tensor], gradients: Gradients, means: Gradients) -> None:
    """Puts the means into `.grad`, in the tensors that were there, whose layout optimizers rely on."""
    targets, sources = [], []
    for parameter, gradient, mean in zip(parameters, gradients, means, strict=True):
        if mean is None:
            continue
        if mean.is_sparse:
            gradient = mean
        elif mean is not gradient:
            if gradient is None or gradient.is_sparse:
                gradient = torch.empty_like(parameter, requires_grad=False)
            targets.append(gradient)
            sources.append(mean)
        if parameter.grad is not None:  # arrived after the launch; the bucket is averaged again
            gradient = parameter.grad + mean if mean.is_sparse else mean + parameter.grad
        parameter.grad = gradient
    if targets:
        torch_compat.copy_each(targets, sources)


def _before_accumulation(
    reducer: "weakref.ref[Reducer]", parameter: "weakref.ref[Tensor]", incoming: Tensor
) -> None:
    if (owner := reducer()) is not None and (target := parameter()) is not None and world.is_initialized():
        owner.before_gradient(target)
