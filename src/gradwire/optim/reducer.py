"""Averages an optimizer's gradients while backward produces them."""

import weakref
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwire.collectives import world
from gradwire.collectives.future import Future
from gradwire.collectives.operation import Match, Operation
from gradwire.collectives.transports.base import Transport
from gradwire.errors import MismatchError
from gradwire.optim.backward import BackwardPass
from gradwire.optim.buckets import Averaging, Form, Gradients, forms_of, overlap_pays, plan_buckets
from gradwire.optim.group import Team
from gradwire.optim.shards import Shards
from gradwire.optim.weighting import Weighting

_IN_BACKWARD, _AT_STEP, _ABANDONED = range(3)


class _Note(NamedTuple):
    forms: Sequence[Form] | None
    # The rest matters in a pass's last bucket.
    timing: int = _IN_BACKWARD
    refilled: Sequence[int] = ()  # buckets that got another gradient after they were launched
    kept: Sequence[int] | None = None  # for ranks that have joined: the shards that hold earlier gradients


class _Hook:
    """Weak, so that a model whose optimizer was dropped is an ordinary model again."""

    def __init__(self, reducer: "Reducer") -> None:
        self.reducer = weakref.ref(reducer)

    def __call__(self, parameter: Tensor) -> None:
        if (reducer := self.reducer()) is not None:
            reducer._on_gradient(parameter)

    def before(self, parameter: "weakref.ref[Tensor]", incoming: Tensor) -> None:
        reducer, target = self.reducer(), parameter()
        if reducer and reducer.weighting and target is not None and world.is_initialized():
            reducer.weighting.before_accumulation(target, incoming, reducer.team.size)


def reducer_of(parameter: Tensor) -> "Reducer | None":
    hooks = parameter._post_accumulate_grad_hooks or {}
    return next(
        (found for hook in hooks.values() if isinstance(hook, _Hook) and (found := hook.reducer())), None
    )


class Reducer:
    """Launches each bucket when its gradients are there, in any order, and the rest when backward ends.

    A launched bucket's gradients are taken out of `.grad`, so that autograd and the transport never write to
    the same tensor. The last bucket always waits for the end, and tells the other ranks how the pass went.
    """

    def __init__(
        self,
        team: Team,
        shards: Shards | None,
        weighting: Weighting | None,
        bucket_bytes: int | None,
        wire_dtype: torch.dtype | None,
        overlap: bool | None,
    ) -> None:
        self.team, self.shards, self.weighting = team, shards, weighting
        self._bucket_bytes, self._wire_dtype, self._overlap = bucket_bytes, wire_dtype, overlap
        self.is_syncing = True
        self.is_superseded = False
        self.awaits_step = False  # backward has left gradients that no step has used
        # A rank whose `.grad` went through the script's clipping, when others ran no backward at all.
        self.donor: int | None = None
        self._handles: dict[Tensor, list[Any]] = {}
        self._buckets: list[list[Tensor]] = []
        self._bucket_of: dict[int, int] = {}
        self._element_counts: list[int] = []
        self._has_local_gradients = False
        self._reduced_since_step = False
        self._pass: weakref.ref[BackwardPass] | None = None
        self._awaited: dict[int, set[int]] = {}
        self._launched: dict[int, tuple[Future[Any], Gradients]] = {}
        self._refilled: set[int] = set()
        weakref.finalize(self, _remove_hooks, self._handles).atexit = False

    def adopt(self, parameters: Iterable[Tensor]) -> None:
        """A parameter has one reducer: that of the newest optimizer that holds it."""
        hook, previous = _Hook(self), set()
        for parameter in parameters:
            if parameter in self._handles or not (parameter.is_floating_point() or parameter.is_complex()):
                continue
            if (other := reducer_of(parameter)) is not None:
                _remove_hooks({parameter: other._handles.pop(parameter)})
                other.is_superseded |= self.shards is not None or other.shards is not None
                previous.add(other)
            trainable = parameter.requires_grad
            parameter.requires_grad_(True)  # a frozen parameter takes no hooks, but may thaw later
            handles = self._handles[parameter] = [parameter.register_post_accumulate_grad_hook(hook)]
            if self.weighting is not None:
                handles.append(parameter.register_hook(partial(hook.before, weakref.ref(parameter))))
            parameter.requires_grad_(trainable)
        for reducer in (self, *previous):
            reducer._plan()

    def ensure_reduced(self) -> None:
        """For steps that follow `no_sync`, gradients set by hand, or no backward on this rank."""
        self.abandon_failed_pass()
        if self._is_idle() or (self._reduced_since_step and not self._has_local_gradients):
            return
        if self.weighting is not None and not self._has_local_gradients:
            for parameter in self._handles:
                self.weighting.after_accumulation(parameter, self.team.size)
        self._begin()
        self.launch_rest(_AT_STEP)
        self.collect()

    def abandon_failed_pass(self) -> None:
        """After an exception in backward, completes the buckets that the other ranks are waiting for."""
        if self._pass is None or ((current := self._pass()) is not None and current.is_running):
            return
        if self._launched:
            self.launch_rest(_ABANDONED)
            self.collect()
        self._pass = None

    def forget_pass(self) -> None:
        """For a group that is lost: nothing in flight will complete."""
        self._pass, self._launched, self._refilled = None, {}, set()
        self._has_local_gradients = False
        if self.weighting is not None:
            self.weighting.forget_pass()
        self.gradients_spent()

    def gradients_spent(self) -> None:
        """After a step or `zero_grad`: whatever `.grad` holds at the next step has yet to be reduced."""
        self._reduced_since_step, self.awaits_step, self.donor = False, False, None

    @property
    def stage(self) -> tuple[bool, bool]:
        """Whether the gradients that await a step include local ones, and whether reduced ones."""
        return self._has_local_gradients, self._reduced_since_step

    def resume(self, stage: tuple[bool, bool]) -> None:
        """For gradients that a rollback has put back."""
        self.awaits_step = True
        self._has_local_gradients, self._reduced_since_step = stage

    def launch_rest(self, timing: int = _IN_BACKWARD) -> None:
        rest = [index for index in self._awaited if index not in self._launched]
        for index in rest:
            self._launch(index, in_background=False, timing=timing)

    def collect(self) -> None:
        """Waits for the pass's buckets, and delivers the mean gradients."""
        self._pass = None
        notes = self._deliver_launched()
        timings = [note.timing for note in notes.values()]
        if _ABANDONED in timings and len(set(timings)) > 1:
            failed = [self.team.group.ranks[at] for at, note in notes.items() if note.timing == _ABANDONED]
            raise MismatchError(
                f"{self.team}: backward failed midway on ranks {failed}, so this step has no valid gradient; "
                "skip the step on every rank"
            )
        self._refilled = set()
        for index in sorted({index for note in notes.values() for index in note.refilled}):
            self._launch(index, in_background=False)
        self._deliver_launched()
        if self.shards is not None:
            self.shards.agree_on_overflow()
        elif _AT_STEP in timings and _IN_BACKWARD in timings:
            self.donor = next(at for at, note in notes.items() if note.timing == _IN_BACKWARD)
        self._has_local_gradients, self._reduced_since_step = False, True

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
        return self.shards is None and self.team.size == 1

    def _plan(self) -> None:
        self._buckets = plan_buckets(list(self._handles), self._bucket_bytes)
        self._bucket_of = {id(p): index for index, bucket in enumerate(self._buckets) for p in bucket}
        self._element_counts = [sum(parameter.numel() for parameter in bucket) for bucket in self._buckets]

    def _on_gradient(self, parameter: Tensor) -> None:
        self.awaits_step = True
        if not world.is_initialized() or self._is_idle():
            return
        if self.weighting is not None:
            self.weighting.after_accumulation(parameter, self.team.size)
        if self._pass is not None and self._pass() is None:
            self.abandon_failed_pass()
        self._has_local_gradients = True
        if not self.is_syncing:
            return
        if self._pass is None:
            self._begin()
            self._pass = BackwardPass.enlist(self)
        index = self._bucket_of[id(parameter)]
        if index in self._launched:
            self._refilled.add(index)
            return
        awaited = self._awaited[index]
        awaited.discard(id(parameter))
        if awaited or index == next(reversed(self._awaited)):
            return
        if overlap_pays(self.team.group, parameter) if self._overlap is None else self._overlap:
            self._launch(index, in_background=True)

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
        kept = self.shards.holding(bucket) if self.shards is not None and self.team.is_joining else None
        operation = self._operation(
            index, gradients, _Note(forms_of(gradients), timing, list(self._refilled), kept)
        )
        self._launched[index] = (self.team.group.submit(operation, in_background=in_background), gradients)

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
        return self.team.operation("gradients", run, details, f" bucket {index}", note, bucket[0].device)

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
        torch._foreach_copy_(targets, sources)


def _remove_hooks(handles: dict[Tensor, list[Any]]) -> None:
    for own in handles.values():
        for handle in own:
            handle.remove()
