"""Notices when ranks differ in their hyperparameters, loss scales, weights or averaged gradients.

An ordinary step has no round of its own. A few integers travel with the last bucket's header, and from all
ranks' integers each rank draws the same conclusion about what to compare in this step. So ranks need no
common clock or counter, which a join or a recovery would upset.
"""

import numbers
import time
import zlib
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwire.collectives.negotiation.matching import name_ranks
from gradwire.errors import MismatchError
from gradwire.optim.group import OptimizerGroup
from gradwire.runtime.torch_compat import sparse_indices, sparse_values, version

# Most mistakes show at once, so the first steps compare everything; more of them where that is nearly free.
_FIRST_STEPS, _FIRST_STEPS_IF_SMALL, _SMALL_BYTES = 2, 8, 256 << 10
_TIME_SHARE = 0.005
_ROUNDS_S = 200e-6  # what the headers of a thorough step take
_CHECKSUM_BYTES_PER_S = 1e9
_NOT_HYPERPARAMETERS = ("params", "param_names", "foreach", "fused", "capturable")
_LOSS_SCALE = "the loss scale"

_CAUSES = {
    "options": "Likely causes: a scheduler that is stepped on some ranks only, or on each rank's own loss "
    "(give ReduceLROnPlateau the result of gw.allreduce); a checkpoint that only some ranks loaded",
    _LOSS_SCALE: "Likely causes: a GradScaler that was built, loaded or updated differently on some ranks",
    "weights": "Likely causes: weights that were loaded, initialised or edited on some ranks only; an "
    "optimizer state that only some loaded; a plain optimizer for some of them; random numbers in the "
    "update; an Embedding with max_norm; .grad edited in place from a rank's own data (assign a new tensor "
    "instead); hosts that round differently",
}


class Scrutiny(IntEnum):
    NONE = 0
    EDITS = 1  # ranks tell each other whether the script has touched `.grad`
    GRADIENTS = 2  # and compare its checksum, which also shows edits through `.data`
    WEIGHTS = 3  # and compare the weights


class Signals(NamedTuple):
    """Equal on all ranks while all is well, which keeps the headers on their fast path."""

    wanted: int
    options: int  # digests: of the hyperparameters now,
    used: int | None  # and of those of the last step
    writes: int | None  # to the weights since the last reduction, as far as torch counts them


class Agreement:
    def __init__(self, group: OptimizerGroup, model: nn.Module, *, is_on: bool) -> None:
        self._group, self._model, self.is_on = group, model, is_on
        self.floor = Scrutiny.NONE  # raised for good once the script has made gradients differ
        self._groups: list[dict[str, Any]] | None = None
        self._options: dict[str, Any] = {}
        self._digest = 0
        self.reset()

    def reset(self) -> None:
        """For a new generation."""
        self.scrutiny = Scrutiny.NONE  # of the step under way; the same on all ranks, as is
        self.compares_options = False
        self.failure: MismatchError | None = None
        self.loss_scale: float | None = None
        self._used: dict[str, Any] = {}
        self._used_digest: int | None = None
        self._steps = self._due = self._checked_at = 0
        self._checked_s = time.perf_counter()
        self._writes: int | None = None
        self._quiet_until, self._quiet_steps = 0, 1

    def signals(self, optimizer: Optimizer, parameters: Iterable[Tensor]) -> Signals:
        wanted = int(Scrutiny.WEIGHTS if self._steps >= self._due else self.floor)
        if not self.is_on:
            return Signals(wanted, 0, None, None)
        self._read_options(optimizer)
        before, self._writes = self._writes, sum(map(version, parameters))
        writes = None if before is None or self._steps < self._quiet_until else self._writes - before
        return Signals(wanted, self._digest, self._used_digest, writes)

    def hear(self, everyones: Sequence[Sequence[Any]]) -> None:
        wanted, options, used, writes = zip(*everyones, strict=True)
        self.scrutiny = Scrutiny(max(wanted))
        self.compares_options = self.is_on and self.scrutiny is Scrutiny.WEIGHTS
        if everyones.count(everyones[0]) == len(everyones):
            return
        self.compares_options |= _differ(options) or _differ(used)
        if _differ(writes):
            self.scrutiny, self.compares_options = Scrutiny.WEIGHTS, True
            # A script may well edit and restore them on one rank at every step.
            self._quiet_until, self._quiet_steps = self._steps + self._quiet_steps, 2 * self._quiet_steps

    def suspect(self) -> None:
        """Has the next step compare everything."""
        self._due = 0

    def statement(self, optimizer: Optimizer, parameters: Sequence[Tensor]) -> dict[str, Any]:
        """What this rank is about to step with, for `compare`."""
        if not self.is_on:
            return {}
        stated: dict[str, Any] = {"options": _hyperparameters(optimizer, on_host=False), "used": self._used}
        if self.scrutiny is Scrutiny.WEIGHTS:
            started = time.perf_counter()
            stated["weights"] = [checksum([parameter]) for parameter in parameters]
            self._plan(parameters, time.perf_counter() - started)
        return stated

    def rest(self, parameters: Sequence[Tensor]) -> None:
        """In place of `statement`, when the check is off. Edits to `.grad` are still looked for."""
        self._plan(parameters, sum(parameter.nbytes for parameter in parameters) / _CHECKSUM_BYTES_PER_S)

    def _plan(self, parameters: Sequence[Tensor], checksum_s: float) -> None:
        """Sets the next thorough step. One sums the weights once, and the gradients up to three times."""
        now, steps = time.perf_counter(), self._steps + 1
        step_s = max(now - self._checked_s - checksum_s, 1e-6) / max(steps - self._checked_at, 1)
        interval = int((4 * checksum_s + _ROUNDS_S) / (_TIME_SHARE * step_s))
        if sum(parameter.nbytes for parameter in parameters) < _SMALL_BYTES:
            interval = 0 if steps < _FIRST_STEPS_IF_SMALL else min(interval, steps)
        elif steps < _FIRST_STEPS:
            interval = 0
        self._due, self._checked_at, self._checked_s = steps + interval, steps, now

    def compare(self, statements: Mapping[int, Mapping[str, Any]], parameters: Sequence[Tensor]) -> None:
        """Takes statements by position in the group, and sets `failure`."""
        for kind, tense in (("used", "in the last step "), ("options", "")):
            options = {at: each[kind] for at, each in statements.items() if each.get(kind)}
            for key in dict.fromkeys(key for theirs in options.values() for key in theirs):
                self._compare_values(key, {at: theirs.get(key) for at, theirs in options.items()}, tense)
        sums = {at: each["weights"] for at, each in statements.items() if "weights" in each}
        differing = [n for n, row in enumerate(zip(*sums.values(), strict=False)) if _differ(row)]
        if differing:
            first, more = differing[0], len(differing) - 1
            names = {id(parameter): name for name, parameter in self._model.named_parameters()}
            name = names.get(id(parameters[first]), f"the optimizer's parameter {first}")
            sides = " against ".join(self._sides({at: each[first] for at, each in sums.items()}).values())
            also = f", as do {more} more" if more else ""
            self._fail(f"the weights of {name!r} differ between ranks{also}: {sides}", _CAUSES["weights"])

    def compare_loss_scales(self, scales: Mapping[int, float | None]) -> None:
        if self.is_on:
            self._compare_values(_LOSS_SCALE, scales, "")

    def _compare_values(self, key: str, values: Mapping[int, Any], tense: str) -> None:
        if _differ([repr(value) for value in values.values() if value is not None]):
            sides = ", ".join(f"{value} on {ranks}" for value, ranks in self._sides(values).items())
            self._fail(f"{tense}ranks disagree about {key}: {sides}", _CAUSES.get(key, _CAUSES["options"]))

    def raise_failure(self) -> None:
        if self.failure is not None:
            raise self.failure

    def note_step(self, optimizer: Optimizer) -> None:
        """An option may have changed since backward. The next reduction tells the other ranks."""
        self._steps += 1
        if self.is_on:
            self._read_options(optimizer)
            self._used, self._used_digest = self._options, self._digest
            if self.loss_scale is not None:
                self._used = {**self._used, _LOSS_SCALE: self.loss_scale}
                self._used_digest ^= hash(self.loss_scale)
        self.scrutiny, self.compares_options, self.loss_scale = Scrutiny.NONE, False, None

    def _read_options(self, optimizer: Optimizer) -> None:
        groups = [{**group, "params": None} for group in optimizer.param_groups]
        if self._groups is None or not _is_same(groups, self._groups):
            self._options = _hyperparameters(optimizer, on_host=True)
            self._digest = zlib.crc32(repr(sorted(self._options.items())).encode())
            # A tensor changes in place.
            self._groups = None if any(_has_tensor(group.values()) for group in groups) else groups

    def _sides(self, values: Mapping[int, Any]) -> dict[str, str]:
        sides: dict[str, list[int]] = {}
        for at, value in values.items():
            sides.setdefault(repr(value), []).append(self._group.communicator.ranks[at])
        return {value: name_ranks(ranks) for value, ranks in sides.items()}

    def _fail(self, finding: str, causes: str) -> None:
        self.failure = self.failure or MismatchError(
            f"{self._group}: {finding}. {causes}. If that is meant, pass check_agreement=False"
        )


def checksum(tensors: Iterable[Tensor | None]) -> int:
    total = 0
    for tensor in tensors:
        if tensor is not None and tensor.is_sparse:
            tensor = tensor.coalesce()
            total = zlib.crc32(b"%d" % checksum([sparse_indices(tensor), sparse_values(tensor)]), total)
        elif tensor is not None and tensor.numel():
            flat = tensor.detach().to_dense().resolve_conj().resolve_neg().cpu().contiguous().view(-1)
            total = zlib.crc32(flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data, total)
    return total


def _differ(values: Iterable[Any]) -> bool:
    return len(set(values) - {None}) > 1


def _is_same(groups: list[dict[str, Any]], before: list[dict[str, Any]]) -> bool:
    try:
        return groups == before
    except (RuntimeError, ValueError):  # an array has no truth value
        return False


def _has_tensor(values: Iterable[Any]) -> bool:
    return any(isinstance(v, Tensor) or (isinstance(v, tuple | list) and _has_tensor(v)) for v in values)


def _hyperparameters(optimizer: Optimizer, *, on_host: bool) -> dict[str, Any]:
    """`on_host` leaves out what would make a GPU wait. What else a script keeps in the groups is its own."""
    defaults = getattr(optimizer, "defaults", None)
    return {
        f"{key} of parameter group {number}": _plain(value, on_host)
        for number, group in enumerate(optimizer.param_groups)
        for key, value in group.items()
        if key not in _NOT_HYPERPARAMETERS and (not defaults or key in defaults)
    }


def _plain(value: Any, on_host: bool) -> Any:
    if isinstance(value, bool | str):
        return value
    if isinstance(value, float | numbers.Real):
        return float(value)
    if isinstance(value, tuple | list):
        return tuple(_plain(each, on_host) for each in value)
    if isinstance(value, Tensor) and value.numel() == 1 and (value.is_cpu or not on_host):
        return float(value.detach())
    return None
