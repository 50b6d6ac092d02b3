"""torch's default collation, with the same results, and with less copying."""

import math
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import default_collate

_DEFERRED_FROM_BYTES = 128 << 10
_DTYPES = {np.dtype(name): vars(torch)[name] for name in ("bool", "uint8", "int8", "int16", "int32", "int64")}
_DTYPES |= {
    np.dtype(name): vars(torch)[name] for name in ("uint16", "uint32", "float16", "float32", "float64")
}
_FORM = attrgetter("shape", "dtype")


class Stack:
    """A tensor of a batch that is still its samples, so that they can be copied straight to where it goes."""

    def __init__(self, samples: Sequence[Any], dtype: torch.dtype) -> None:
        self._samples = samples
        self.dtype, self.shape = dtype, (len(samples), *samples[0].shape)

    def __len__(self) -> int:
        """In bytes, as for the other buffers of a batch."""
        return math.prod(self.shape) * self.dtype.itemsize

    def write(self, target: NDArray[np.uint8]) -> None:
        first = self._samples[0]
        if isinstance(first, np.ndarray):
            np.concatenate(self._samples, out=target.view(first.dtype).reshape(-1, *first.shape[1:]))
            return
        with torch.no_grad():
            # `cat` takes the samples as they are, where `stack` may make a view of each first.
            out = torch.frombuffer(target, dtype=self.dtype).view(-1, *first.shape[1:])
            torch.cat(self._samples, out=out)  # type: ignore[arg-type]


def collate(samples: Any, *, defer: bool = False) -> Any:
    """With `defer`, large tensors are left as `Stack`s, which only `codec.encode` takes."""
    if type(samples) not in (list, tuple) or len(set(map(type, samples))) != 1:
        return default_collate(samples)
    first = samples[0]
    kind = type(first)
    if kind is dict:
        return {key: collate([sample[key] for sample in samples], defer=defer) for key in first}
    if kind in (tuple, list) and len(set(map(len, samples))) == 1:
        return [collate(column, defer=defer) for column in zip(*samples, strict=True)]
    if kind is np.ndarray and first.dtype in _DTYPES and _are_alike(samples):
        if defer and _is_large(samples):
            return Stack(samples, _DTYPES[first.dtype])
        return torch.from_numpy(np.array(samples))
    if kind is np.float32:
        return torch.from_numpy(np.array(samples))
    if kind is torch.Tensor and defer and _is_plain(first) and _is_large(samples) and _are_alike(samples):
        return Stack(samples, first.dtype)
    return default_collate(samples)


def _are_alike(samples: Sequence[Any]) -> bool:
    return len(set(map(_FORM, samples))) == 1


def _is_large(samples: Sequence[Any]) -> bool:
    return samples[0].ndim > 0 and samples[0].nbytes * len(samples) >= _DEFERRED_FROM_BYTES


def _is_plain(tensor: torch.Tensor) -> bool:
    """From four axes on, strides may mean a memory format, which stacking would keep."""
    is_dense = (
        tensor.is_cpu and tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
    )
    return is_dense and (tensor.ndim < 4 or tensor.is_contiguous())
