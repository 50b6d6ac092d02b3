"""The end of a backward pass, as the script sees it."""

from collections.abc import Callable
from functools import partial

from gradwire.runtime import torch_compat


def after_whole_backward(callback: Callable[[], object]) -> None:
    """Call from a gradient hook. Only autograd holds the callback, and drops it if the pass raises."""
    torch_compat.after_backward(partial(_end, callback))


def _end(callback: Callable[[], object]) -> None:
    if (enclosing := torch_compat.current_autograd_node()) is None:
        callback()
        return

    # Reentrant checkpointing runs a backward of its own inside one node of the script's.
    def resume(*gradients: object) -> None:
        handle.remove()
        after_whole_backward(callback)

    handle = enclosing.register_hook(resume)
