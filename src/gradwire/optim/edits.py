"""Tells what the script has done to `.grad` since it was averaged."""

from collections.abc import Iterable
from operator import is_

from torch import Tensor

from gradwire.runtime.torch_compat import version

UNTOUCHED, FAMILIAR, NOVEL, REPLACED = range(4)


class Edits:
    """Most edits in place, such as clipping, leave the ranks equal, and come back at every step."""

    def __init__(self) -> None:
        self._gradients: list[Tensor | None] = []
        self._writes = 0
        self._is_excused = False
        self._seen = {0}  # the numbers of writes that steps have had

    def mark(self, parameters: Iterable[Tensor]) -> None:
        self._gradients = gradients = [parameter.grad for parameter in parameters]
        self._writes, self._is_excused = _writes(gradients), False

    def excuse(self) -> None:
        """A module's `zero_grad` has run, which says for itself how far it reaches."""
        self._is_excused = True

    def forget(self) -> None:
        self._gradients = []

    def were_cleared(self, parameters: Iterable[Tensor], newest: Tensor | None) -> bool:
        """Whether the script has set every `.grad` to None. `newest` has had a gradient since."""
        if self._is_excused or all(before is None for before in self._gradients):
            return False
        return all(
            parameter.grad is None or (parameter is newest and parameter.grad is not before)
            for parameter, before in zip(parameters, self._gradients, strict=False)
        )

    def since_mark(self, parameters: Iterable[Tensor]) -> int:
        before, now = self._gradients, [parameter.grad for parameter in parameters]
        if not all(map(is_, before, now)):
            # Dropping some, or coalescing one, needs no data of this rank's own.
            if all(gradient is None for gradient in now) or any(map(_is_replaced, before, now)):
                return REPLACED
        elif not before or _writes(now) == self._writes:
            return UNTOUCHED
        writes = _writes(now) - self._writes
        if writes in self._seen:
            return FAMILIAR
        self._seen.add(writes)
        return NOVEL


def _is_replaced(before: Tensor | None, now: Tensor | None) -> bool:
    return now is not None and now is not before and not (now.is_sparse and now.is_coalesced())


def _writes(gradients: Iterable[Tensor | None]) -> int:
    return sum([version(each) for each in gradients if each is not None and not each.is_inference()])
