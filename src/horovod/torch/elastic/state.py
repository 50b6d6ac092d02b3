"""`hvd.elastic.TorchState`, and the handlers that save, restore and sync its parts in place."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from gradwire.optim.participant import OptimizerParticipant
from gradwire.runtime.context import context
from horovod.common import basics
from horovod.common.elastic import ObjectState
from horovod.torch.elastic.sampler import ElasticSampler
from horovod.torch.functions import broadcast_object, broadcast_optimizer_state, broadcast_parameters


class StateHandler(ABC):
    def __init__(self, value: Any) -> None:
        self.value = value

    @abstractmethod
    def save(self) -> None: ...

    @abstractmethod
    def restore(self) -> None: ...

    @abstractmethod
    def sync(self) -> None: ...

    def set_value(self, value: Any) -> None:
        self.value = value
        self.save()


class _StateDictHandler(StateHandler):
    """For anything with `state_dict` and `load_state_dict`, such as a scheduler or a GradScaler."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._saved = copy.deepcopy(value.state_dict())

    def save(self) -> None:
        self._saved = copy.deepcopy(self.value.state_dict())

    def restore(self) -> None:
        # Loading may keep the very tensors, which training would then change.
        self.value.load_state_dict(copy.deepcopy(self._saved))

    def sync(self) -> None:
        self.value.load_state_dict(broadcast_object(self.value.state_dict()))


class ModelStateHandler(_StateDictHandler):
    def restore(self) -> None:
        self.value.load_state_dict(self._saved)

    def sync(self) -> None:
        broadcast_parameters(self.value.state_dict(), root_rank=0)


class OptimizerStateHandler(_StateDictHandler):
    def restore(self) -> None:
        participant = OptimizerParticipant(self.value)
        participant.load_in_place(copy.deepcopy(self._saved))
        # A loop that clears gradients after its step would add to those of the step that failed.
        participant.forget_step()

    def sync(self) -> None:
        had_gradient = {
            parameter: parameter.grad is not None
            for group in self.value.param_groups
            for parameter in group["params"]
        }
        broadcast_optimizer_state(self.value, root_rank=0)
        # Its dense zeros would swallow the first gradient of a sparse embedding.
        for parameter, had_one in had_gradient.items():
            if not had_one:
                parameter.grad = None


class SamplerStateHandler(_StateDictHandler):
    pass


_Pairs = list[tuple[type, type[StateHandler]]]


class _Registry:
    def __init__(self) -> None:
        self.pairs: _Pairs = [
            (nn.Module, ModelStateHandler),
            (Optimizer, OptimizerStateHandler),
            (ElasticSampler, SamplerStateHandler),
        ]


def get_handler_registry() -> _Pairs:
    """Pairs of a type and its handler. The first that fits a value wins."""
    return context.part(_Registry).pairs


def set_handler_registry(registry: _Pairs) -> None:
    context.part(_Registry).pairs = registry


class TorchState(ObjectState):
    """Each keyword becomes an attribute. What has a handler or a `state_dict` is restored in place.

    Constructing it counts as the first save, and so does assigning a new model, optimizer or sampler.
    """

    def __init__(self, model: Any = None, optimizer: Any = None, **kwargs: Any) -> None:
        values = {"model": model, "optimizer": optimizer, **kwargs}
        handlers = {name: _handler_for(value) for name, value in values.items()}
        self._handlers = {name: handler for name, handler in handlers.items() if handler is not None}
        vars(self).update({name: values.pop(name) for name in self._handlers})
        super().__init__(broadcast_object, basics.rank, **values)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_handlers", ()):
            self._handlers[name].set_value(value)
        super().__setattr__(name, value)

    def save(self) -> None:
        for handler in self._handlers.values():
            handler.save()
        super().save()

    def restore(self) -> None:
        for handler in self._handlers.values():
            handler.restore()
        super().restore()

    def sync(self) -> None:
        # Plain values come last: they replace what was saved, and a sync that fails must leave that whole.
        for handler in self._handlers.values():
            handler.sync()
        super().sync()

    def on_reset(self) -> None:
        """Samplers deal again here, because no sync follows when hosts were only removed."""
        for value in self._restored_in_place():
            if isinstance(value, ElasticSampler):
                value.reset()
        super().on_reset()

    def _restored_in_place(self) -> Iterable[Any]:
        return [handler.value for handler in self._handlers.values()]


def _handler_for(value: Any) -> StateHandler | None:
    for kind, handler in get_handler_registry():
        if isinstance(value, kind):
            return handler(value)
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict") and not isinstance(value, type):
        return _StateDictHandler(value)
    return None
