"""Averages an optimizer's gradients while backward produces them."""

import weakref
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwire.collectives import Future, Match, Operation, Transport, world
from gradwire.errors import MismatchError
from gradwire.optim.backward import BackwardPass, GradientListener
from gradwire.optim.buckets import Averaging, Form, Gradients, forms_of, overlap_pays, plan_buckets
from gradwire.optim.group import OptimizerGroup
from gradwire.optim.shards import Shards
from gradwire.optim.step import Step
from gradwire.runtime import torch_compat

_IN_BACKWARD, _AT_STEP, _ABANDONED = range(3)


class _Note(NamedTuple):
    forms: Sequence[Form] | None
    # The rest matters in a pass's last bucket.
    timing: int = _IN_BACKWARD
    refilled: Sequence[int] = ()  # buckets that got another gradient after they were launched
    kept: Sequence[int] | None = None  # for ranks that have joined: the shards that hold earlier gradients


class Reducer(GradientListener):
    """Launches each bucket when its gradients are there, in any order, and the rest when backward ends.

    A launched bucket's gradients are taken out of `.grad`, so that autograd and the transport never write to
    the same tensor. The last bucket always waits for the end, and tells the other ranks how the pass went.
    """

    def __init__(
        self,
        group: OptimizerGroup,
        step: Step,
        shards: Shards | None,
        bucket_bytes: int | None,
        wire_dtype: torch.dtype | None,
        overlap: bool | None,
    ) -> None:
        super().__init__()
        self._group, self._step, self.shards = group, step, shards
        self._bucket_bytes, self._wire_dtype, self._overlap = bucket_bytes, wire_dtype, overlap
        self.is_superseded = False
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
                other.is_superseded |= self.shards is not None or other.shards is not None
                changed.add(other)
            if self._step.feed is not None:
                hook = partial(_before_accumulation, weakref.ref(self._step), weakref.ref(parameter))
                self.hooks[parameter].append(parameter.register_hook(hook))
            parameter.requires_grad_(trainable)
        for reducer in changed:
            reducer.plan()

    def plan(self) -> None:
        self._buckets = plan_buckets(list(self.hooks), self._bucket_bytes)
        self._bucket_of = {id(p): index for index, bucket in enumerate(self._buckets) for p in bucket}
        self._element_counts = [sum(parameter.numel() for parameter in bucket) for bucket in self._buckets]

    def on_gradient(self, parameter: Tensor) -> None:
        step = self._step
        step.is_pending = True
        if not world.is_initialized() or self._is_idle():
            return
        if step.feed is not None:
            step.after_accumulation(parameter)
        if step.backward is not None and step.backward() is None:
            self.abandon_failed_pass()
        step.has_local = True
        if step.is_accumulating:
            return
        if step.backward is None:
            self._begin()
            step.backward = BackwardPass.enlist(self)
        index = self._bucket_of[id(parameter)]
        if index in self._launched:
            self._refilled.add(index)
            return
        awaited = self._awaited[index]
        awaited.discard(id(parameter))
        if awaited or index == next(reversed(self._awaited)):
            return
        if overlap_pays(self._group.communicator, parameter) if self._overlap is None else self._overlap:
            self._launch(index, in_background=True)

    def launch_rest(self, timing: int = _IN_BACKWARD) -> None:
        rest = [index for index in self._awaited if index not in self._launched]
        for index in rest:
            self._launch(index, in_background=False, timing=timing)

    def collect(self) -> None:
        """Waits for the pass's buckets, and delivers the mean gradients."""
        step = self._step
        step.backward = None
        notes = self._deliver_launched()
        timings = [note.timing for note in notes.values()]
        if _ABANDONED in timings and len(set(timings)) > 1:
            ranks = self._group.communicator.ranks
            failed = [ranks[at] for at, note in notes.items() if note.timing == _ABANDONED]
            raise MismatchError(
                f"{self._group}: backward failed midway on ranks {failed}, so this step has no valid "
                "gradient; skip the step on every rank"
            )
        self._refilled = set()
        for index in sorted({index for note in notes.values() for index in note.refilled}):
            self._launch(index, in_background=False)
        self._deliver_launched()
        if self.shards is not None:
            self._group.communicator.run(self.shards.overflow_operation())
        elif _AT_STEP in timings and _IN_BACKWARD in timings:
            step.donor = next(at for at, note in notes.items() if note.timing == _IN_BACKWARD)
        step.has_local, step.has_reduced = False, True

    def ensure_reduced(self) -> None:
        """For steps that follow `no_sync`, gradients set by hand, or no backward on this rank."""
        self.abandon_failed_pass()
        step = self._step
        if self._is_idle() or (step.has_reduced and not step.has_local):
            return
        if step.feed is not None and not step.has_local:
            for parameter in self.hooks:
                step.after_accumulation(parameter)
        self._begin()
        self.launch_rest(_AT_STEP)
        self.collect()

    def abandon_failed_pass(self) -> None:
        """After an exception in backward, completes the buckets that the other ranks are waiting for."""
        if self._step.has_failed_pass:
            if self._launched:
                self.launch_rest(_ABANDONED)
                self.collect()
            self._step.backward = None

    def forget_launched(self) -> None:
        """For a group that is lost: nothing in flight will complete."""
        self._launched, self._refilled = {}, set()

    def stand_in(self, index: int) -> Operation:
        """A bucket's operation for a rank that has joined."""
        bucket = self._buckets[index]
        operation = self._operation(index, [None] * len(bucket), _Note(None))
        average = operation.run

        def run(transport: Transport, match: Match) -> None:
            means, notes = average(transport, match)
            if self.shards is not None:
                self.shards.keep_only(bucket, next(iter(notes.values())).kept)
                self.shards.accumulate(bucket, *means)

        operation.run = run
        return operation

    def _is_idle(self) -> bool:
        return self.shards is None and self._group.size == 1

    def _begin(self) -> None:
        self._awaited, self._refilled = {}, set()
        for index, bucket in enumerate(self._buckets):
            if trainable := {id(parameter) for parameter in bucket if parameter.requires_grad}:
                self._awaited[index] = trainable

    def _launch(self, index: int, *, in_background: bool, timing: int = _IN_BACKWARD) -> None:
        bucket, gradients = self._buckets[index], []
        for parameter in bucket:
            gradient, parameter.grad = parameter.grad, None
            if gradient is not None and gradient.requires_grad:
                gradient = gradient.detach()
            gradients.append(gradient.coalesce() if gradient is not None and gradient.is_sparse else gradient)
        kept = self.shards.holding(bucket) if self.shards is not None and self._group.is_joining else None
        note = _Note(forms_of(gradients), timing, list(self._refilled), kept)
        operation = self._operation(index, gradients, note)
        future = self._group.communicator.submit(operation, in_background=in_background)
        self._launched[index] = (future, gradients)

    def _operation(self, index: int, gradients: Gradients, note: _Note) -> Operation:
        bucket, wire_dtype = self._buckets[index], self._wire_dtype
        counts = None if self.shards is None else self.shards.counts_of(bucket)

        def run(transport: Transport, match: Match) -> tuple[Any, dict[int, _Note]]:
            notes = {at: _Note(*theirs) for at, theirs in enumerate(match.notes) if theirs is not None}
            nothing = [None] * len(bucket)
            forms = [notes[at].forms if at in notes else nothing for at in range(transport.size)]
            averaging = Averaging(transport, bucket, gradients, forms, len(notes), wire_dtype)
            return averaging.whole() if counts is None else averaging.sliced(counts), notes

        details = {"bucket": index, "elements": self._element_counts[index], "dtype": str(bucket[0].dtype)}
        return self._group.operation("gradients", run, details, f" bucket {index}", note, bucket[0].device)

    def _deliver_launched(self) -> dict[int, _Note]:
        """Gives the notes on the bucket that was launched last."""
        launched, self._launched = self._launched, {}
        notes: dict[int, _Note] = {}
        for index, (future, gradients) in launched.items():
            means, notes = future.wait()
            if self.shards is not None:
                self.shards.accumulate(self._buckets[index], *means)
            else:
                _restore(self._buckets[index], gradients, means)
        return notes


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
    step: "weakref.ref[Step]", parameter: "weakref.ref[Tensor]", incoming: Tensor
) -> None:
    if (owner := step()) is not None and (target := parameter()) is not None and world.is_initialized():
        owner.before_accumulation(target, incoming)
