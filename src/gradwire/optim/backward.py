"""Where gradients enter gradwire: autograd's hooks, and the end of a backward pass."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Protocol, TypeVar

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from gradwire.runtime import torch_compat
from gradwire.runtime.backward import after_whole_backward
from gradwire.runtime.context import context

Kind = TypeVar("Kind", bound="GradientListener")


class GradientListener(ABC):
    """Hears of each gradient once it is in `.grad`. A parameter reports to the newest listener of a class.

    Parameters hold it weakly, so that a model whose optimizer was dropped is an ordinary model again.
    """

    def __init__(self) -> None:
        self.hooks: dict[Tensor, list[RemovableHandle]] = {}
        self.streams: set[torch.Stream] = set()  # on which this pass's CUDA gradients were computed
        weakref.finalize(self, _remove, self.hooks.values()).atexit = False

    @abstractmethod
    def on_gradient(self, parameter: Tensor) -> None: ...

    def await_streams(self) -> None:
        """Call it before a launch. That waits only for the current stream, and a model may use several."""
        for stream in tuple(self.streams):
            if (current := torch.accelerator.current_stream(stream.device_index)) != stream:
                current.wait_stream(stream)

    @classmethod
    def of(cls: type[Kind], parameter: Tensor) -> Kind | None:
        for hook in torch_compat.gradient_hooks(parameter):
            if isinstance(hook, _Hook) and isinstance(listener := hook.listener(), cls):
                return listener
        return None

    @staticmethod
    def hears_last(parameter: Tensor) -> bool:
        """False if the script has since added a hook, which expects to find the gradient in `.grad`."""
        *_, last = torch_compat.gradient_hooks(parameter)
        return isinstance(last, _Hook)

    def hear_last(self, parameter: Tensor) -> None:
        """Moves this listener behind any hooks that the script has since added."""
        if not self.hears_last(parameter):
            handles = self.hooks[parameter]
            handles[0].remove()
            handles[0] = parameter.register_post_accumulate_grad_hook(_Hook(self))

    def listen(self: Kind, parameter: Tensor) -> Kind | None:
        """Gives the listener from which this takes the parameter, if there was one."""
        if (previous := self.of(parameter)) is not None:
            _remove([previous.hooks.pop(parameter)])
        self.hooks[parameter] = [parameter.register_post_accumulate_grad_hook(_Hook(self))]
        return previous


class _Hook:
    def __init__(self, listener: GradientListener) -> None:
        self.listener = weakref.ref(listener)

    def __call__(self, parameter: Tensor) -> None:
        if (listener := self.listener()) is not None:
            if parameter.is_cuda:
                listener.streams.add(torch.accelerator.current_stream(parameter.get_device()))
            listener.on_gradient(parameter)


def _remove(hooks: Iterable[list[RemovableHandle]]) -> None:
    for handles in hooks:
        for handle in handles:
            handle.remove()


class Finisher(Protocol):
    """What has work left when a backward pass ends."""

    def launch_rest(self) -> None: ...

    def collect(self) -> None: ...


class _Latest:
    backward: "weakref.ref[BackwardPass] | None" = None


class BackwardPass:
    """Only autograd holds a pass, so one whose backward raised is freed, and `is_running` says so."""

    def __init__(self) -> None:
        self.finishers: list[Finisher] = []
        self.is_running = True
        after_whole_backward(self._end)

    @classmethod
    def enlist(cls, finisher: Finisher) -> "weakref.ref[BackwardPass]":
        """Call from a gradient hook."""
        latest = context.part(_Latest)
        current = None if latest.backward is None else latest.backward()
        if current is None or not current.is_running:
            current = cls()
        current.finishers.append(finisher)
        latest.backward = weakref.ref(current)
        return latest.backward

    def _end(self) -> None:
        self.is_running = False
        # Ranks may have enlisted in different orders, so nobody waits before all is under way.
        for finisher in self.finishers:
            finisher.launch_rest()
        for finisher in self.finishers:
            finisher.collect()
