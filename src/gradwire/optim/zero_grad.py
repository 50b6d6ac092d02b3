"""Makes `model.zero_grad()` reach what is not in the model's `.grad`: slices' gradients, and counts."""

import weakref
from functools import partial
from typing import Any

from torch import nn

from gradwire.optim.reducer import Reducer


class ZeroGrad:
    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)

    def __call__(self, set_to_none: bool = True) -> None:
        module = self._module()
        assert module is not None
        held: dict[Any, list[nn.Parameter]] = {}
        for parameter in module.parameters():
            if (reducer := Reducer.of(parameter)) is not None:
                held.setdefault(reducer, []).append(parameter)
        for reducer, parameters in held.items():
            reducer.discard(parameters, set_to_none)
        type(module).zero_grad(module, set_to_none)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copied or saved model gets its ordinary method, and does not depend on gradwire."""
        module = self._module()
        assert module is not None
        return partial, (type(module).zero_grad, module)


def extend_zero_grad(model: nn.Module) -> None:
    for module in model.modules():
        if next(module.parameters(), None) is not None:
            vars(module)["zero_grad"] = ZeroGrad(module)
