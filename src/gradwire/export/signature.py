"""A model as a server sees it: named tensors in, named tensors out, each with the batch axis first."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from gradwire.errors import UsageError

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
    """One input or output. `shape` leaves out the batch axis."""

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


class Positional(torch.nn.Module):
    """Calls a model with positional tensors, whatever way it takes them, and returns a tensor or a tuple."""

    def __init__(self, model: torch.nn.Module, example: Any) -> None:
        super().__init__()
        self.model = model
        self._keys = list(example) if isinstance(example, Mapping) else None
        try:
            self._parameters_of_forward = list(inspect.signature(model.forward).parameters.values())
        except (TypeError, ValueError):  # compiled methods have no Python signature
            self._parameters_of_forward = []
        self._takes_one_dict = self._keys is not None and not self._accepts_keywords(self._keys)

    def _accepts_keywords(self, keys: list[str]) -> bool:
        try:
            inspect.Signature(self._parameters_of_forward).bind(**dict.fromkeys(keys))
        except TypeError:
            return False
        return True

    def input_names(self, count: int) -> list[str]:
        """The keys of the example, or else the names of `forward`'s arguments."""
        if self._keys is not None:
            return [str(key) for key in self._keys]
        kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
        names = [parameter.name for parameter in self._parameters_of_forward if parameter.kind in kinds]
        return names[:count] if len(names) >= count else numbered("input", count)

    def call(self, tensors: Sequence[torch.Tensor]) -> Any:
        """The model's own result."""
        if self._keys is None:
            return self.model(*tensors)
        named = dict(zip(self._keys, tensors, strict=True))
        return self.model(named) if self._takes_one_dict else self.model(**named)

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor | tuple[torch.Tensor, ...]:
        outputs = named_tensors(self.call(tensors), "the model's result")[1]
        return outputs if len(outputs) > 1 else outputs[0]


def numbered(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}_{index}" for index in range(count)]


def resized(tensors: Sequence[torch.Tensor], rows: int) -> tuple[torch.Tensor, ...]:
    """A fresh batch of `rows` samples, repeating the given ones as needed."""
    return tuple(tensor[torch.arange(rows, device=tensor.device) % len(tensor)] for tensor in tensors)
