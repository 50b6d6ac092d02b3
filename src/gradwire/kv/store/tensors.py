"""Users' keys and tensors, checked and turned into the arrays that shards take."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.cuda.comm

from gradwire.errors import UsageError
from gradwire.kv.client.values import Rows
from gradwire.kv.kernels import rows as row_kernels
from gradwire.kv.kernels.fingerprint import fingerprint as of_words
from gradwire.kv.placement import STORED_DTYPES, Key, KeyPlacement, KeySpec
from gradwire.runtime import torch_compat

Tensor = torch.Tensor

_MAX_KEY_LENGTH = 1024
_NAMES = {getattr(torch, name): name for name in STORED_DTYPES}
_STORED = {name: getattr(torch, stored) for name, stored in STORED_DTYPES.items()}


def checked_key(key: Any) -> Key:
    if isinstance(key, str):
        if len(key) <= _MAX_KEY_LENGTH and key.isprintable():
            return str(key)
    elif isinstance(key, int | np.integer) and not isinstance(key, bool) and -(2**63) <= key < 2**63:
        return operator.index(key)
    raise UsageError(f"a key is an int64 or a printable string of up to {_MAX_KEY_LENGTH}, not {key!r:.80}")


def is_many(key: Any) -> bool:
    return isinstance(key, list | tuple | range)


def checked_keys(key: Any) -> list[Key]:
    return [checked_key(one) for one in key] if is_many(key) else [checked_key(key)]


def by_key(key: Any, value: Any) -> dict[Key, list[Tensor]]:
    """Pairs keys with their tensors, one for each device. A key named twice gets the tensors of both."""
    keys, values = checked_keys(key), value if is_many(key) else [value]
    if not isinstance(values, list | tuple) or len(values) != len(keys):
        raise UsageError(
            f"{len(keys)} keys need a list of {len(keys)} values, each a tensor or a list of them"
        )
    grouped: dict[Key, list[Tensor]] = {}
    for one, tensors in zip(keys, values, strict=True):
        for tensor in tensors if isinstance(tensors, list | tuple) and tensors else [tensors]:
            if not isinstance(tensor, Tensor):
                raise UsageError(f"key {one!r} needs a tensor or a list of tensors, not {tensor!r:.80}")
            grouped.setdefault(one, []).append(tensor)
    return grouped


def spec_of(key: Key, tensor: Tensor) -> KeySpec:
    if tensor.dtype not in _NAMES:
        raise UsageError(f"key {key!r} is {tensor.dtype}; a store holds {', '.join(STORED_DTYPES)}")
    spec = KeySpec.of(key, tuple(tensor.shape), _NAMES[tensor.dtype])
    require_value(spec, tensor)
    return spec


def stored_dtype(spec: KeySpec) -> torch.dtype:
    return _STORED[spec.dtype]


def require_shape(spec: KeySpec, tensor: Tensor) -> None:
    if spec.max_bytes:
        raise UsageError(f"key {spec.key!r} is a growing table; use it through its Embedding")
    if tensor.shape != spec.shape:
        raise UsageError(f"key {spec.key!r} has shape {spec.shape}, but the tensor has {tuple(tensor.shape)}")


def require_value(spec: KeySpec, tensor: Tensor) -> None:
    require_shape(spec, tensor)
    if _NAMES.get(tensor.dtype) != spec.dtype:
        raise UsageError(
            f"key {spec.key!r} has dtype {spec.dtype}, but the tensor has {tensor.dtype}; cast it"
        )
    if tensor.layout is not torch.strided and not (
        tensor.is_sparse and tensor.sparse_dim() == 1 == tensor.dense_dim()
    ):
        raise UsageError(
            f"key {spec.key!r} needs a dense tensor, or a 2-D COO tensor with one sparse dimension; "
            "`to_sparse(1)` makes one"
        )


def host_array(tensor: Tensor, dtype: torch.dtype) -> np.ndarray:
    """Contiguous, and of at least one dimension. Shares the tensor's memory where it can."""
    if not shares_memory(tensor, dtype):
        tensor = tensor.detach().to("cpu", dtype)
        tensor = tensor.to_dense() if tensor.is_sparse else tensor.contiguous()
    array = (tensor.detach() if tensor.requires_grad else tensor).numpy()
    return array if array.ndim else array.reshape(1)


def shares_memory(tensor: Tensor, dtype: torch.dtype) -> bool:
    return tensor.dtype is dtype and tensor.is_cpu and not tensor.is_sparse and tensor.is_contiguous()


def fingerprint(tensor: Tensor) -> int:
    """Changes with a dense tensor's values, even by writes that torch's version counter does not see."""
    if not tensor.is_cpu:
        return int(tensor.detach().contiguous().reshape(-1).view(torch.int16).sum())
    dtype = torch.float64 if tensor.dtype is torch.float64 else torch.float32
    return int(of_words(host_array(tensor, dtype).reshape(-1).view(np.uint32)))


def id_array(placement: KeyPlacement, ids: Tensor) -> np.ndarray:
    """Flat int64 ids, all in range."""
    array = host_array(ids, torch.int64).reshape(-1)
    placement.require_ids(array)
    return array


def add_up(placement: KeyPlacement, tensors: Sequence[Tensor], device: str) -> np.ndarray | Rows:
    """The sum, in the order given. `device` is where: "cpu", "first" for the first tensor's, or "nccl"."""
    dtype = stored_dtype(placement.spec)
    if len(tensors) == 1 and not tensors[0].is_sparse:
        return host_array(tensors[0], dtype)
    sparse = [tensor for tensor in tensors if tensor.is_sparse]
    ids = [id_array(placement, torch_compat.sparse_indices(tensor)) for tensor in sparse]
    if len(sparse) == len(tensors):
        rows = [host_array(torch_compat.sparse_values(tensor), dtype) for tensor in sparse]
        if len(sparse) == 1 and sparse[0].is_coalesced():
            return Rows(ids[0], rows[0])
        return Rows(*row_kernels.sum_duplicates(ids, rows))
    terms = [tensor.detach().to_dense().to(dtype) for tensor in tensors]
    devices = {term.device for term in terms}
    if device == "nccl" and len(devices) == len(terms) and all(term.is_cuda for term in terms):
        return host_array(torch.cuda.comm.reduce_add([term.contiguous() for term in terms]), dtype)
    total = terms[0].to("cpu" if device == "cpu" else terms[0].device, copy=True)
    for term in terms[1:]:
        total += term.to(total.device)
    return host_array(total, dtype)


def sparse_tensor(spec: KeySpec, ids: np.ndarray, rows: np.ndarray) -> Tensor:
    """`ids` must be ascending, distinct and in range."""
    values = torch.from_numpy(rows).to(getattr(torch, spec.dtype))
    indices = torch.from_numpy(ids.reshape(1, -1))
    return torch.sparse_coo_tensor(indices, values, spec.shape, is_coalesced=True, check_invariants=False)


def overwrite(out: Tensor, value: Tensor) -> None:
    with torch.no_grad():
        if out.is_sparse:
            rows = value if value.is_sparse else value.to_sparse(1)
            out.copy_(rows.to(out.device, out.dtype))
        else:
            out.copy_(value)


def overwrite_all(outs: Mapping[Key, Sequence[Tensor]], values: Mapping[Key, Tensor]) -> None:
    for key, group in outs.items():
        for out in group:
            overwrite(out, values[key])


class PullBuffer:
    """Where a pulled key arrives: the first output itself when possible, so that it needs no second copy."""

    def __init__(self, spec: KeySpec, outs: Sequence[Tensor]) -> None:
        dtype = stored_dtype(spec)
        self._outs = outs
        self._tensor = (
            outs[0] if shares_memory(outs[0], dtype) else torch.empty(spec.shape, dtype=dtype, device="cpu")
        )
        self.array = host_array(self._tensor, dtype)

    def deliver(self) -> None:
        for out in self._outs:
            if out is self._tensor:
                # Autograd must learn of the write, or a saved tensor could change under a backward pass.
                torch.autograd.graph.increment_version(out)
            else:
                overwrite(out, self._tensor)
