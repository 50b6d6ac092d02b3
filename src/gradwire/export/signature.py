"""A model as a server sees it: named tensors in, named tensors out, each with the batch axis first."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from gradwire.errors import UsageError

FREE = -1
_TYPE_BY_DTYPE = {
    torch.bool: "TYPE_BOOL",
    torch.uint8: "TYPE_UINT8",
    torch.int8: "TYPE_INT8",
    torch.int16: "TYPE_INT16",
    torch.int32: "TYPE_INT32",
    torch.int64: "TYPE_INT64",
    torch.float16: "TYPE_FP16",
    torch.float32: "TYPE_FP32",
    torch.float64: "TYPE_FP64",
}


class Port(NamedTuple):
    """One input or output. `shape` leaves out the first axis, and has `FREE` for a size that may vary."""

    name: str
    data_type: str
    shape: tuple[int, ...]


def port(name: str, tensor: torch.Tensor) -> Port:
    if tensor.dtype not in _TYPE_BY_DTYPE or tensor.layout != torch.strided:
        raise UsageError(
            f"Triton cannot carry {name!r}, a {tensor.layout} tensor of {tensor.dtype}: "
            "use dense tensors of bool, integers, float16, float32 or float64"
        )
    if 0 in tensor.shape[1:]:
        raise UsageError(f"Triton cannot carry {name!r}, whose shape {tuple(tensor.shape)} has an empty axis")
    return Port(name, _TYPE_BY_DTYPE[tensor.dtype], tuple(tensor.shape[1:]))


def named_tensors(value: Any, what: str) -> tuple[list[str] | None, tuple[torch.Tensor, ...]]:
    """The names, if it has any, and the tensors of a tensor, or of a flat tuple, list or dict of them."""
    names: list[str] | None = None
    if isinstance(value, Mapping):
        names, tensors = [str(key) for key in value], tuple(value.values())
    elif isinstance(value, tuple | list):
        names, tensors = list(getattr(value, "_fields", ())) or None, tuple(value)
    else:
        tensors = (value,)
    if not tensors or not all(isinstance(tensor, torch.Tensor) for tensor in tensors):
        found = ", ".join(type(item).__name__ for item in tensors) or "nothing"
        raise UsageError(f"{what} must be a tensor, or a flat tuple or dict of tensors; it holds {found}")
    return names, tensors


def _replaced(value: Any, replace: Callable[[tuple[str, ...], torch.Tensor], Any], *path: str) -> Any:
    """A nest of the same form, with each tensor replaced in order. Any dict becomes a plain one."""
    if isinstance(value, torch.Tensor):
        return replace(path, value)
    if isinstance(value, Mapping):
        return {key: _replaced(item, replace, *path, str(key)) for key, item in value.items()}
    if isinstance(value, tuple | list):
        fields = getattr(value, "_fields", None)
        keys = fields or map(str, range(len(value)))
        items = [_replaced(item, replace, *path, key) for key, item in zip(keys, value, strict=True)]
        return type(value)(*items) if fields else items if isinstance(value, list) else tuple(items)
    if value is not None:
        raise UsageError(f"the example may hold only tensors, tuples and dicts, not a {type(value).__name__}")
    return None


class Example:
    """The user's batch, as a flat list of `tensors`, and the way in which the model takes them."""

    def __init__(self, model: torch.nn.Module, example: Any) -> None:
        if not isinstance(example, Mapping):
            example = tuple(example) if isinstance(example, tuple | list) else (example,)
        self._example = example
        self._paths: list[tuple[str, ...]] = []
        self.tensors: list[torch.Tensor] = []
        _replaced(example, self._add)
        if not self.tensors:
            raise UsageError("the example holds no tensor")
        try:
            self._parameters = list(inspect.signature(model.forward).parameters.values())
        except (TypeError, ValueError):  # compiled methods have no Python signature
            self._parameters = []
        self._is_one_dict = isinstance(example, Mapping) and not self._are_keywords(list(example))

    def input_names(self) -> list[str]:
        """The example's keys or the names of `forward`'s arguments, and then the path to each tensor."""
        if isinstance(self._example, Mapping):
            return ["_".join(path) for path in self._paths]
        kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
        names = [parameter.name for parameter in self._parameters if parameter.kind in kinds]
        if len(names) < len(self._example):
            names = numbered("input", len(self._example))
        return ["_".join([names[int(position)], *rest]) for position, *rest in self._paths]

    def call(self, model: torch.nn.Module, tensors: Sequence[torch.Tensor]) -> Any:
        """The model's own result, for these tensors in the place of the example's."""
        remaining = iter(tensors)
        arguments = _replaced(self._example, lambda path, tensor: next(remaining))
        if isinstance(arguments, tuple):
            return model(*arguments)
        return model(arguments) if self._is_one_dict else model(**arguments)

    def _add(self, path: tuple[str, ...], tensor: torch.Tensor) -> None:
        self._paths.append(path)
        self.tensors.append(tensor)

    def _are_keywords(self, keys: list[str]) -> bool:
        try:
            inspect.Signature(self._parameters).bind(**dict.fromkeys(keys))
        except TypeError:
            return False
        return True


class Positional(torch.nn.Module):
    """Takes the example's tensors as positional arguments, and returns a tensor or a tuple."""

    def __init__(self, model: torch.nn.Module, example: Example) -> None:
        super().__init__()
        self.model, self.example = model, example

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor | tuple[torch.Tensor, ...]:
        outputs = named_tensors(self.example.call(self.model, tensors), "the model's result")[1]
        return outputs if len(outputs) > 1 else outputs[0]


def numbered(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}_{index}" for index in range(count)]
