"""An optimizer's part in checkpoints, commits and recoveries."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from gradwire.collectives import world
from gradwire.collectives.objects import allgather_object
from gradwire.optim import optimizer_state
from gradwire.optim.buckets import scaled
from gradwire.optim.slicing import has_state_per_element
from gradwire.optim.step import Counts, Weighing
from gradwire.optim.update import Updater
from gradwire.runtime.participant import SLICE, Participant, participants_of

OPTIMIZER = "optimizer"


class OptimizerParticipant(Participant):
    """For any torch optimizer."""

    kind = OPTIMIZER

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer

    def worker_state(self) -> Any:
        return self._optimizer.state_dict()

    def misfit(self, kind: str, state: Any) -> str | None:
        """Torch pairs state with parameters by their order, and takes any shape."""
        if "param_groups" not in state:
            return None
        groups = optimizer_state.parameters_by_group(self._optimizer)
        before = [len(group["params"]) for group in state["param_groups"]]
        if before != (now := list(map(len, groups))):
            return f"its groups have {now} parameters, not {before}"
        parameters = [parameter for group in groups for parameter in group]
        for index, shape in self._saved_shapes(kind, state):
            if not is_lazy(parameter := parameters[index]) and parameter.shape != shape:
                return f"its parameter {index} was saved with the shape {shape}, not {tuple(parameter.shape)}"
        return None

    def load_worker_state(self, state: Any, *, resized: bool) -> None:
        self._optimizer.load_state_dict(state)
        optimizer_state.match_layouts(self._optimizer)

    def load_in_place(self, state: Any) -> None:
        """For Horovod, whose scripts may hold on to the groups' dicts across a rollback."""
        optimizer_state.load_in_place(self._optimizer, lambda: self._optimizer.load_state_dict(state))

    def load_slice(self, state: Any) -> None:
        pieces = [optimizer_state.StatePiece(**piece) for piece in state["pieces"]]
        optimizer_state.load_pieces(self._optimizer, state["param_groups"], pieces)

    def forget_step(self) -> None:
        for group in optimizer_state.parameters_by_group(self._optimizer):
            for parameter in group:
                parameter.grad = None
        for lent_by_scaler in ("grad_scale", "found_inf"):
            vars(self._optimizer).pop(lent_by_scaler, None)

    def _saved_shapes(self, kind: str, state: Any) -> Iterator[tuple[int, tuple[int, ...]]]:
        """The parameters' numbers and shapes, as far as their saved state shows them."""
        if kind == SLICE:
            yield from ((piece["index"], tuple(piece["shape"])) for piece in state["pieces"])
        elif has_state_per_element(self._optimizer):
            keys = (key for group in state["param_groups"] for key in group["params"])
            for index, key in enumerate(keys):
                values = state["state"].get(key, {}).values()
                if shapes := [value.shape for value in values if isinstance(value, Tensor) and value.dim()]:
                    yield index, tuple(shapes[0])


class DistributedParticipant(OptimizerParticipant):
    """For a `gw.DistributedOptimizer`, which also has counts, and gradients that wait for a step."""

    def __init__(self, updater: Updater) -> None:
        super().__init__(updater.optimizer)
        self._updater, self._step, self._slices = updater, updater.step, updater.slices
        self.kind = OPTIMIZER if updater.slices is None else SLICE

    def leave_generation(self) -> None:
        self._updater.leave_generation()

    def enter_generation(self) -> None:
        self._updater.enter_generation()

    def worker_state(self) -> Any:
        if self._slices is None:
            return super().worker_state()
        return {
            "param_groups": optimizer_state.packed_groups(self._optimizer),
            "ranges": self.owned_ranges(),
            "pieces": [piece._asdict() for piece in optimizer_state.state_pieces(self._optimizer)],
        }

    def owned_ranges(self) -> list[list[int]] | None:
        return None if self._slices is None else optimizer_state.owned_ranges(self._optimizer)

    def common_tensors(self) -> Iterator[Tensor]:
        parameters = self._updater.parameters() if self._updater.is_whole_job else ()
        yield from parameters
        # A sharded optimizer keeps its state under its slices, so none is found here.
        yield from optimizer_state.dense_state(self._optimizer, parameters)

    def catch_up(self, schedulers: Sequence[LRScheduler]) -> None:
        """Gives them the state of the rank that has taken most steps, after an uneven `join`.

        A running job takes its rates from that rank, but one that resumes a checkpoint may not have it.
        """
        step, group = self._step, self._updater.group
        if schedulers and step.has_been_uneven:
            own = step.count, [scheduler.state_dict() for scheduler in schedulers]
            everyones = allgather_object(own, name=group.name, group=group.communicator)
            step.count, states = max(everyones, key=lambda theirs: theirs[0])
            for scheduler, state in zip(schedulers, states, strict=True):
                scheduler.load_state_dict(state)

    def is_divided(self) -> bool:
        return self._slices is not None or self._step.is_pending

    def steps(self) -> tuple[int, bool]:
        return self._step.count, self._step.is_pending

    def progress(self) -> dict[str, Any]:
        """Gradients are included only between a backward pass and its step, as when they are accumulated."""
        step, slices = self._step, self._slices
        gradients: dict[str, Any] | None = None
        if step.is_pending:
            own = [parameter.grad for parameter in self._updater.parameters()]
            gradients = {
                "kinds": (step.has_local, step.has_reduced, step.has_uncounted),
                "counts": step.counts and list(step.counts),
                "own_count": step.own_count,
                "own": own,
                "tables": self._updater.tables.progress(),
                "tables_overflow": self._updater.reducer.tables_overflow,
            }
            if slices is not None:
                gradients["slices"] = [(slice_.is_pending, slice_.tensor.grad) for slice_ in slices.all]
                gradients["probe"] = slices.probe.grad
        return {
            "count": step.count,
            "uneven": (step.may_be_uneven, step.has_been_uneven),
            "gradients": gradients,
        }

    def load_progress(self, progress: Any, everyones: Sequence[Any]) -> None:
        step, slices = self._step, self._slices
        step.count, (step.may_be_uneven, step.has_been_uneven) = progress["count"], progress["uneven"]
        parameters, gradients = self._updater.parameters(), progress["gradients"]
        step.has_passes = gradients is not None or bool(everyones)
        if waiting := [theirs["gradients"] for theirs in everyones if theirs["gradients"] is not None]:
            self._load_means(waiting, len(everyones))
        elif gradients is not None:
            for parameter, gradient in zip(parameters, gradients["own"], strict=True):
                parameter.grad = gradient
            if slices is not None:
                for slice_, (is_pending, gradient) in zip(slices.all, gradients["slices"], strict=True):
                    slice_.is_pending = slice_.had_gradient = is_pending
                    slice_.tensor.grad = gradient
                slices.probe.grad = gradients["probe"]
            step.is_pending, (step.has_local, step.has_reduced, step.has_uncounted) = True, gradients["kinds"]
            step.counts = Counts(*gradients["counts"]) if gradients["counts"] else None
            step.own_count = gradients["own_count"]
            self._updater.tables.add_progress(gradients["tables"], None)
            self._updater.reducer.tables_overflow = gradients["tables_overflow"]

    def forget_step(self) -> None:
        super().forget_step()
        self._updater.tables.drop(set_to_none=True)
        self._updater.reducer.edits.forget()
        self._step.spend_gradients()

    def _load_means(self, waiting: Sequence[Mapping[str, Any]], workers: int) -> None:
        """Gives every rank the mean so far. The next reduction leaves equal gradients as they are."""
        step, size = self._step, self._updater.group.size
        weighing = Weighing.of([theirs["counts"] for theirs in waiting])._replace(ranks=workers)
        factors = [
            weighing.factor(theirs["counts"][0] if theirs["counts"] else 0) / workers for theirs in waiting
        ]
        for index, parameter in enumerate(self._updater.parameters()):
            parameter.grad = _mean_so_far(parameter, index, waiting, factors, weighing.earlier)
        for theirs in waiting if world.rank() == 0 else ():
            fresh, weighed = (factor * size / workers for factor in (weighing.factor(1.0), weighing.earlier))
            self._updater.tables.add_progress(theirs["tables"], (fresh, weighed))
        step.note_reduction(weighing._replace(ranks=size))
        step.own_count = step.counts.unit if step.counts else 0.0
        step.has_uncounted = any(theirs["kinds"][2] for theirs in waiting)
        step.has_local = any(theirs["kinds"][0] for theirs in waiting)
        step.is_pending, step.has_reduced = True, False


def _mean_so_far(
    parameter: Tensor,
    index: int,
    waiting: Sequence[Mapping[str, Any]],
    factors: Sequence[float],
    of_slices: float,
) -> Tensor | None:
    owns = zip((theirs["own"][index] for theirs in waiting), factors, strict=True)
    terms = [scaled(own, factor) for own, factor in owns if own is not None]
    slices = [theirs["slices"][index][1] for theirs in waiting if "slices" in theirs]
    if slices := [piece for piece in slices if piece is not None]:
        terms.append(of_slices * (slices[0] if len(slices) == 1 else torch.cat(slices).view(parameter.shape)))
    terms.sort(key=lambda term: term.is_sparse)  # torch adds sparse to dense, but not the reverse
    return sum(terms[1:], terms[0]) if terms else None


def catch_up_schedulers(named: Mapping[str, Any]) -> None:
    """For the parts of a State that is about to be saved. Every rank calls this."""
    parts = [named[name] for name in sorted(named)]
    for optimizer in parts:
        for participant in participants_of(optimizer):
            if isinstance(participant, DistributedParticipant):
                participant.catch_up(
                    [part for part in parts if isinstance(part, LRScheduler) and part.optimizer is optimizer]
                )
