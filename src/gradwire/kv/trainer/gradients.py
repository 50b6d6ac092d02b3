"""Gives torch's gradients two properties of Gluon's: they go stale, and backward overwrites them."""

import weakref
from collections.abc import Callable, Mapping
from functools import partial

from torch import Tensor
from torch.utils.hooks import RemovableHandle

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
        return gradient._version != version and bool(
            (gradient._values() if gradient.is_sparse else gradient).any()
        )

    def mark_used(self) -> None:
        for key, param in self._params.items():
            self.passes[key] = 0
            if (gradient := param.grad) is not None:
                setattr(gradient, _MARK, (id(self), gradient._version))
        self._hook_trainable()

    def _hook_trainable(self) -> None:
        watch = weakref.ref(self)  # parameters must not keep their Trainer alive
        for key, param in self._params.items():
            if param.requires_grad and key not in self._hooks:
                self._hooks[key] = (
                    param.register_hook(partial(_before_accumulating, watch, key)),
                    param.register_post_accumulate_grad_hook(partial(_after_accumulating, watch, key)),
                )


def _before_accumulating(reference: "weakref.ref[GradientWatch]", key: int, _: Tensor) -> None:
    if watch := reference():
        param = watch._params[key]
        if param.grad is not None and getattr(param.grad, _MARK, None) == (id(watch), param.grad._version):
            param.grad = None


def _after_accumulating(reference: "weakref.ref[GradientWatch]", key: int, _: Tensor) -> None:
    if watch := reference():
        watch.passes[key] += 1
        if watch.on_gradient is not None:
            watch.on_gradient(key, watch.passes[key])


def _remove(hooks: Mapping[int, tuple[RemovableHandle, ...]]) -> None:
    for handles in hooks.values():
        for handle in handles:
            handle.remove()
