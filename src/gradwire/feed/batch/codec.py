"""A batch as a small msgpack outline plus raw buffers, which lie end to end in one block of memory."""

import io
import pickle
from collections import namedtuple
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import cloudpickle
import msgpack
import numpy as np
import torch
from numpy.typing import NDArray

from gradwire.errors import ProtocolError
from gradwire.feed.batch.collate import Stack
from gradwire.storage.memory import ALIGNMENT

Bytes = NDArray[np.uint8]
# The classes that came with a pickled source, which both ends know by number. None forbids pickle.
Classes = Sequence[type] | None

_TUPLE, _TENSOR, _ARRAY, _SCALAR, _INTEGER, _COMPLEX, _NAMED_TUPLE, _OBJECT_ARRAY, _PICKLE = range(9)
_PADDING = np.zeros(ALIGNMENT, np.uint8)
# A leaf this much smaller than its block is copied: kept labels must not keep their images alive.
_MINOR_FRACTION = 16


class EncodedBatch(NamedTuple):
    outline: bytes
    parts: list[Bytes | Stack]  # views of the batch, and the padding between them
    nbytes: int

    @property
    def buffers(self) -> list[Bytes]:
        """The parts, for a socket."""
        return [_stacked(part) if isinstance(part, Stack) else part for part in self.parts]

    def write(self, block: memoryview) -> None:
        offset = 0
        for part in self.parts:
            if isinstance(part, Stack):
                part.write(np.frombuffer(block, np.uint8, len(part), offset))
            else:
                block[offset : offset + len(part)] = part.data
            offset += len(part)


def _stacked(stack: Stack) -> Bytes:
    stack.write(block := np.empty(len(stack), np.uint8))
    return block


def encode(batch: Any, classes: Classes) -> EncodedBatch:
    """Raises TypeError for what cannot be sent."""
    encoder = _Encoder(classes)
    return EncodedBatch(encoder.outline(batch), encoder.buffers, encoder.nbytes)


def decode(outline: bytes, block: Bytes, classes: Classes, *, copy: bool = False) -> Any:
    """The batch. Unless `copy`, its large leaves are views that keep the array `block` alive."""
    return _Decoder(block, classes, copy).parse(outline)


def is_dense(value: Any) -> bool:
    return (
        type(value) is torch.Tensor
        and value.layout == torch.strided
        and not (value.is_quantized or value.is_nested or value.is_meta)
    )


def _is_raw(value: Any) -> bool:
    return type(value) in (np.ndarray, np.memmap) and value.dtype.kind in "biufcmMSU"


def tensor_bytes(tensor: torch.Tensor) -> Bytes:
    """A tensor's elements in row-major order, without a copy if they already lie so."""
    try:
        return np.frombuffer(tensor.numpy(), np.uint8)
    except (TypeError, ValueError, RuntimeError):  # not contiguous, or not for NumPy as it is
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if not tensor.numel():
        return _PADDING[:0]
    # Not reshape: it keeps the odd stride that a lone element may have, and view refuses that.
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()


class _Encoder:
    def __init__(self, classes: Classes) -> None:
        self.buffers: list[Bytes | Stack] = []
        self.nbytes = 0
        self._classes = classes

    def outline(self, value: Any) -> bytes:
        return msgpack.packb(value, default=self._extend, strict_types=True, unicode_errors="surrogatepass")

    def _extend(self, value: Any) -> Any:
        if is_dense(value):
            return self._extension(_TENSOR, self._tensor(value))
        if type(value) is Stack:
            fields = [_dtype_name(value.dtype), list(value.shape), None, *self._place(value)]
            return self._extension(_TENSOR, fields)
        if _is_raw(value):
            flat = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
            return self._extension(_ARRAY, [value.dtype.str, list(value.shape), *self._place(flat)])
        if type(value) is tuple:
            return self._extension(_TUPLE, list(value))
        if isinstance(value, np.generic) and _is_raw(array := np.asarray(value)):
            return self._extension(_SCALAR, array)
        if type(value) is int:
            return self._extension(_INTEGER, hex(value))
        if type(value) is complex:
            return self._extension(_COMPLEX, [value.real, value.imag])
        if self._classes is not None:
            return msgpack.ExtType(_PICKLE, self._pickled(value, self._classes))
        return self._approximated(value)

    def _approximated(self, value: Any) -> Any:
        """Without pickle, a container arrives as the nearest built-in one."""
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return self._extension(_NAMED_TUPLE, [type(value).__name__, list(value._fields), list(value)])
        if isinstance(value, Mapping):
            return dict(value)
        if isinstance(value, (list, tuple)):
            return list(value) if isinstance(value, list) else self._extension(_TUPLE, list(value))
        if isinstance(value, np.ndarray) and value.dtype == object:
            return self._extension(_OBJECT_ARRAY, [list(value.shape), value.reshape(-1).tolist()])
        kind = f"{value.layout} " if isinstance(value, torch.Tensor) else ""
        raise TypeError(
            f"a service cannot send a {kind}{type(value).__name__}; "
            "collate into nests of dense tensors, arrays, strings and numbers"
        )

    def _extension(self, code: int, fields: Any) -> msgpack.ExtType:
        return msgpack.ExtType._make((code, self.outline(fields)))  # the constructor's checks are slow

    def _tensor(self, tensor: torch.Tensor) -> list[Any]:
        axes = None
        if not tensor.is_contiguous():  # such as channels_last, which the model would like to keep
            axes = sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)
            tensor = tensor.permute(axes)
        return [_dtype_name(tensor.dtype), list(tensor.shape), axes, *self._place(tensor_bytes(tensor))]

    def _place(self, data: Bytes | Stack) -> tuple[int, int]:
        if gap := -self.nbytes % ALIGNMENT:
            self.buffers.append(_PADDING[:gap])
        start = self.nbytes + gap
        self.buffers.append(data)
        self.nbytes = start + len(data)
        return start, self.nbytes

    def _pickled(self, value: Any, classes: Sequence[type]) -> bytes:
        outline = self.outline

        class Pickler(cloudpickle.Pickler):
            def persistent_id(self, part: Any) -> bytes | int | None:
                if is_dense(part) or _is_raw(part):
                    return outline(part)
                return classes.index(part) if isinstance(part, type) and part in classes else None

        file = io.BytesIO()
        Pickler(file).dump(value)
        return file.getvalue()


class _Decoder:
    def __init__(self, block: Bytes, classes: Classes, copy: bool) -> None:
        self._block = block
        self._classes = classes
        self._copy = copy

    def parse(self, outline: bytes) -> Any:
        return msgpack.unpackb(
            outline, ext_hook=self._extension, strict_map_key=False, unicode_errors="surrogatepass"
        )

    def _extension(self, code: int, data: bytes) -> Any:
        if code == _PICKLE:
            if self._classes is None:
                raise ProtocolError("a batch holds a pickle, which a service may not send")
            return _Unpickler(data, self, self._classes).load()
        fields = self.parse(data)
        if code == _TENSOR:
            return self._tensor(*fields)
        if code == _ARRAY:
            dtype, shape, start, stop = fields
            return self._bytes(start, stop).view(dtype).reshape(shape)
        if code == _TUPLE:
            return tuple(fields)
        if code == _SCALAR:
            return fields[()]
        if code == _INTEGER:
            return int(fields, 16)
        if code == _COMPLEX:
            return complex(*fields)
        if code == _NAMED_TUPLE:
            name, names, values = fields
            return _named_tuple(name, tuple(names))(*values)
        if code == _OBJECT_ARRAY:
            shape, values = fields
            return np.fromiter(values, object, len(values)).reshape(shape)
        raise ProtocolError(f"a batch holds a value of the unknown kind {code}")

    def _tensor(self, name: str, shape: list[int], axes: list[int] | None, start: int, stop: int) -> Any:
        dtype = vars(torch)[name]
        if start == stop:
            tensor = torch.empty(shape, dtype=dtype)
        else:
            tensor = torch.frombuffer(self._bytes(start, stop), dtype=dtype)
            if len(shape) != 1:
                tensor = tensor.view(shape)
        return tensor if axes is None else tensor.permute([axes.index(axis) for axis in range(len(axes))])

    def _bytes(self, start: int, stop: int) -> Bytes:
        data = self._block[start:stop]
        return data.copy() if self._copy or len(data) * _MINOR_FRACTION < len(self._block) else data


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, decoder: _Decoder, classes: Sequence[type]) -> None:
        super().__init__(io.BytesIO(data))
        self._decoder = decoder
        self._classes = classes

    def persistent_load(self, reference: bytes | int) -> Any:
        return self._classes[reference] if isinstance(reference, int) else self._decoder.parse(reference)


@lru_cache(maxsize=256)
def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@lru_cache(maxsize=256)
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return namedtuple(name, fields, rename=True)
