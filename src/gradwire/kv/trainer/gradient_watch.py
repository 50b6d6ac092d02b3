"""Gives torch's gradients two properties of Gluon's: they go stale, and backward overwrites them."""

import weakref
from collections.abc import Callable, Mapping
from functools import partial

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from gradwire.runtime import torch_compat

# On a gradient that a step has used: who used it, and its version then.
_MARK = "_gradwire_used"


class GradientWatch:
    """`on_gradient(key, count)` hears of each backward pass, with their count since the last step."""

    def __init__(self, params: Mapping[int, Tensor]) -> None:
        self.passes = dict.fromkeys(params, 0)
        self.on_gradient: Callable[[int, int], None] | None = None
        self._params = params
        self._hooks: dict[int, tuple[RemovableHandle, ...]] = {}
        self._hook_trainable()
        weakref.finalize(self, _remove, self._hooks)

    def is_fresh(self, key: int) -> bool:
        """Whether backward, or the script, has written a gradient since the last step."""
        gradient = self._params[key].grad
        if gradient is None:
            return False
        user, version = getattr(gradient, _MARK, (None, None))
        if self.passes[key] or user != id(self):
            return True
        # `zero_grad(set_to_none=False)` writes too, but brings no news.
        is_written = torch_compat.version(gradient) != version
        return is_written and bool(
            (torch_compat.sparse_values(gradient) if gradient.is_sparse else gradient).any()
        )

    def mark_used(self) -> None:
        for key, param in self._params.items():
            self.passes[key] = 0
            if (gradient := param.grad) is not None:
                setattr(gradient, _MARK, (id(self), torch_compat.version(gradient)))
        self._hook_trainable()

    def before_accumulating(self, key: int) -> None:
        gradient = self._params[key].grad
        if gradient is not None and getattr(gradient, _MARK, None) == (
            id(self),
            torch_compat.version(gradient),
        ):
            self._params[key].grad = None

    def after_accumulating(self, key: int) -> None:
        self.passes[key] += 1
        if self.on_gradient is not None:
            self.on_gradient(key, self.passes[key])

    def _hook_trainable(self) -> None:
        watch = weakref.ref(self)  # parameters must not keep their Trainer alive
        for key, param in self._params.items():
            if param.requires_grad and key not in self._hooks:
                before = partial(_relay, watch, GradientWatch.before_accumulating, key)
                after = partial(_relay, watch, GradientWatch.after_accumulating, key)
                self._hooks[key] = (
                    param.register_hook(before),
                    param.register_post_accumulate_grad_hook(after),
                )


def _relay(reference: "weakref.ref[GradientWatch]", method: Callable[..., None], key: int, _: Tensor) -> None:
    if watch := reference():
        method(watch, key)


def _remove(hooks: Mapping[int, tuple[RemovableHandle, ...]]) -> None:
    for handles in hooks.values():
        for handle in handles:
            handle.remove()
