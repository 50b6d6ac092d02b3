"""Nests of plain values and tensors, as JSON plus named tensors. Decoding builds only the types listed here.

A JSON object with the key "$" stands for a value that JSON lacks. Everything else stands for itself.
"""

from __future__ import annotations

import base64
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PosixPath
from typing import Any

import numpy as np
import torch

from gradwire.errors import UsageError
from gradwire.runtime import torch_compat
from gradwire.state import dtensors
from gradwire.state.frozen import Skipped
from gradwire.storage.tensor_file import METADATA_KEY, PORTABLE_TYPES, type_name
from gradwire.storage.tensors import flat_bytes, from_bytes

TAG = "$"
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
_FACTORIES: dict[str, Any] = {
    "int": int,
    "float": float,
    "list": list,
    "dict": dict,
    "set": set,
    "none": None,
}
_PORTABLE_DTYPES = {getattr(torch, name) for name in PORTABLE_TYPES}
_TAG_BY_TYPE = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()}
_NAME_BY_FACTORY = {factory: name for name, factory in _FACTORIES.items()}

Node = Any
KeyPath = tuple[object, ...]
Place = Callable[[str, torch.Tensor | dtensors.Slice], Any]


class Encoder:
    """Encodes one part. Its tensors collect in `tensors`, uncopied, each named by its path in the nest."""

    def __init__(self, part_name: str) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.sliced: set[str] = set()  # those of `tensors` that are this worker's slice of a DTensor
        self.has_skipped = False
        self._part_name = part_name

    def encode(self, value: Any, *, with_layout: bool = True) -> Node:
        """`with_layout` also records strides and devices, for tensors that are not restored by a copy."""
        self._with_layout = with_layout
        try:
            return self._encode(value, ())
        except RecursionError:
            raise UsageError(f"cannot save {self._part_name}: it contains itself") from None

    def _encode(self, value: Any, path: KeyPath) -> Node:
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return value if math.isfinite(value) else {TAG: "float", "value": repr(value)}
        if kind is list:
            return self._items(value, path)
        if kind is dict and TAG not in value and all(type(key) is str for key in value):
            return {key: self._encode(item, (*path, key)) for key, item in value.items()}
        if kind in _MAPPINGS.values():
            return {TAG: _TAG_BY_TYPE[kind], "items": self._pairs(value, path)}
        if kind in _SEQUENCES.values():
            return {TAG: _TAG_BY_TYPE[kind], "items": self._items(value, path)}
        if kind is deque:
            return {TAG: "deque", "items": self._items(value, path), "maxlen": value.maxlen}
        if kind is defaultdict and value.default_factory in _NAME_BY_FACTORY:
            factory = _NAME_BY_FACTORY[value.default_factory]
            return {TAG: "default_dict", "items": self._pairs(value, path), "factory": factory}
        if kind is bytes:
            return {TAG: "bytes", "value": base64.b64encode(value).decode()}
        if kind is complex:
            return {TAG: "complex", "items": self._items((value.real, value.imag), path)}
        if kind is PosixPath:
            return {TAG: "path", "value": str(value)}
        if kind in (torch.dtype, torch.device):
            return {TAG: kind.__name__, "value": str(value).removeprefix("torch.")}
        if kind in (torch.Tensor, torch.nn.Parameter):
            return self._tensor(value.detach(), path)
        if dtensors.is_dtensor(value):
            return self._slice(value, path)
        if kind is Skipped:
            self.has_skipped = True
            return {TAG: "skipped", "fingerprint": value.fingerprint}
        if isinstance(value, np.generic) and value.dtype.kind in "biuf" and value.itemsize <= 8:
            return {TAG: "scalar", "dtype": value.dtype.str, "value": self._encode(value.item(), path)}
        if kind is np.ndarray and value.dtype.kind in "biufcSUmM":
            return self._array(value, path)
        raise self._refusal(path, f"a {kind.__module__}.{kind.__qualname__}")

    def _items(self, items: Any, path: KeyPath) -> list[Node]:
        return [self._encode(item, (*path, index)) for index, item in enumerate(items)]

    def _pairs(self, mapping: Mapping[Any, Any], path: KeyPath) -> list[Node]:
        return [[self._encode(key, path), self._encode(item, (*path, key))] for key, item in mapping.items()]

    def _tensor(self, tensor: torch.Tensor, path: KeyPath) -> Node:
        if tensor.layout == torch.sparse_coo:
            # Not coalesced first: summing duplicates now would change how later sums round.
            return {
                TAG: "sparse",
                "indices": self._tensor(torch_compat.sparse_indices(tensor), (*path, "indices")),
                "values": self._tensor(torch_compat.sparse_values(tensor), (*path, "values")),
                "shape": list(tensor.shape),
                "coalesced": tensor.is_coalesced(),
            }
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta or tensor.is_nested:
            raise self._refusal(path, "a quantized, nested, meta or compressed sparse tensor")
        node: dict[str, Any] = {TAG: "tensor"}
        if self._with_layout and tensor.device.type == "cuda":
            node["device"] = "cuda"
        if self._with_layout and not tensor.is_contiguous():
            node["strides"] = list(torch.empty_like(tensor, device="meta").stride())
        if tensor.dtype not in _PORTABLE_DTYPES:
            node |= {"dtype": type_name(tensor.dtype), "shape": list(tensor.shape)}
            tensor = flat_bytes(tensor)
        return node | {"key": self._collect(tensor, path)}

    def _slice(self, tensor: Any, path: KeyPath) -> Node:
        try:
            shape, spans, values = dtensors.own_slice(tensor)
        except UsageError as error:
            raise UsageError(f"cannot save {self._where(path)}: {error}") from None
        node = self._encode(values, path)
        if node[TAG] != "tensor":
            raise UsageError(f"cannot save {self._where(path)}, which is a sparse DTensor: make it dense")
        self.sliced.add(node["key"])
        mesh = int(tensor.device_mesh.mesh.min())
        return node | {TAG: "slice", "whole": list(shape), "spans": spans, "mesh": mesh}

    def _array(self, array: np.ndarray, path: KeyPath) -> Node:
        plain = np.require(array, requirements=["C", "W"])
        if not (array.dtype.kind in "biuf" and array.dtype.isnative and array.itemsize <= 8):
            plain = np.frombuffer(bytearray(plain.tobytes()), np.uint8)
        key = self._collect(torch.from_numpy(plain), path)
        return {TAG: "array", "dtype": array.dtype.str, "shape": list(array.shape), "key": key}

    def _collect(self, tensor: torch.Tensor, path: KeyPath) -> str:
        key = key_of(path)
        while key in self.tensors or key == METADATA_KEY:
            key += "~"
        self.tensors[key] = tensor
        return key

    def _where(self, path: KeyPath) -> str:
        return self._part_name + "".join(f"[{step!r}]" for step in path)

    def _refusal(self, path: KeyPath, what: str) -> UsageError:
        return UsageError(
            f"cannot save {self._where(path)}, which is {what}: checkpoints hold no pickles. Use numbers, "
            "text, tensors, arrays, lists and dicts, or give the object state_dict() and load_state_dict() "
            "and a name of its own in the State"
        )


def key_of(path: KeyPath) -> str:
    return ".".join(map(str, path)) or "value"


def tensor_keys(node: Node) -> Iterator[str]:
    """The names of the tensors that decoding `node` needs."""
    return (found["key"] for found in _stored(node))


def slice_nodes(node: Node) -> dict[str, Node]:
    """The slices of DTensors in `node`, by key."""
    return {found["key"]: found for found in _stored(node) if found[TAG] == "slice"}


def _stored(node: Node) -> Iterator[Node]:
    if isinstance(node, dict) and node.get(TAG) in ("tensor", "slice", "array"):
        yield node
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _stored(child)


def decode(node: Node, take: Callable[[str], torch.Tensor], place: Place | None = None) -> Any:
    """The value that was encoded. `take(key)` hands over a CPU tensor, and is called once for each.

    A DTensor comes back as a `Slice`. `place(key, value)` gives what replaces each slice and dense tensor.
    """
    if isinstance(node, list):
        return [decode(item, take, place) for item in node]
    if not isinstance(node, dict):
        return node
    fields = {name: decode(item, take, place) for name, item in node.items()}
    tag = fields.get(TAG)
    if tag is None:
        return fields
    if place is not None and tag in ("tensor", "slice"):
        return place(fields["key"], _DECODERS[tag](fields, take))
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](fields["items"])
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(fields["items"]))
    return _DECODERS[tag](fields, take)


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise UsageError(f"the checkpoint holds the type {name!r}, which this version of torch lacks")
    return dtype


def _decode_tensor(fields: dict[str, Any], take: Callable[[str], torch.Tensor]) -> torch.Tensor:
    tensor = take(fields["key"])
    if "dtype" in fields:
        tensor = from_bytes(tensor, _dtype(fields["dtype"]), tuple(fields["shape"]))
    if "strides" in fields:
        tensor = torch.empty_strided(tensor.shape, fields["strides"], dtype=tensor.dtype).copy_(tensor)
    return tensor.cuda() if "device" in fields and torch.cuda.is_available() else tensor


def _decode_slice(fields: dict[str, Any], take: Callable[[str], torch.Tensor]) -> dtensors.Slice:
    """It stays on the CPU, since only a little of it may be needed."""
    on_cpu = {name: value for name, value in fields.items() if name != "device"}
    return dtensors.Slice(tuple(fields["whole"]), fields["spans"], _decode_tensor(on_cpu, take))


def _decode_array(fields: dict[str, Any], take: Callable[[str], torch.Tensor]) -> np.ndarray:
    content, dtype = take(fields["key"]), np.dtype(fields["dtype"])
    if not content.numel():
        return np.zeros(fields["shape"], dtype)
    return flat_bytes(content).numpy().view(dtype).reshape(fields["shape"])  # `view` refuses object types


def _decode_sparse(fields: dict[str, Any], _: object) -> torch.Tensor:
    content = (fields["indices"], fields["values"], fields["shape"])
    return torch.sparse_coo_tensor(*content, is_coalesced=fields["coalesced"], check_invariants=True)


_DECODERS: dict[str, Callable[[dict[str, Any], Any], Any]] = {
    "float": lambda fields, _: float(fields["value"]),
    "complex": lambda fields, _: complex(*fields["items"]),
    "bytes": lambda fields, _: base64.b64decode(fields["value"]),
    "path": lambda fields, _: Path(fields["value"]),
    "deque": lambda fields, _: deque(fields["items"], fields["maxlen"]),
    "default_dict": lambda fields, _: defaultdict(_FACTORIES[fields["factory"]], fields["items"]),
    "dtype": lambda fields, _: _dtype(fields["value"]),
    "device": lambda fields, _: torch.device(fields["value"]),
    "scalar": lambda fields, _: np.dtype(fields["dtype"]).type(fields["value"]),
    "tensor": _decode_tensor,
    "slice": _decode_slice,
    "skipped": lambda fields, _: Skipped(fields["fingerprint"]),
    "array": _decode_array,
    "sparse": _decode_sparse,
}
