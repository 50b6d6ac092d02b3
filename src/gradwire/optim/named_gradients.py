"""Reduces gradients that pair by their parameters' names, for a script that says when it needs them.

`gw.DistributedOptimizer` knows the model, and finishes when backward does. This serves an optimizer that has
only names, counts backward passes, and is synchronized by a call: Horovod's.
"""

import hashlib
import re
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from gradwire.collectives.sparse import empty_sparse
from gradwire.errors import Error

# A larger gradient travels alone, as soon as it is there.
BUCKET_BYTES = 1 << 20

# A parameter reports to the newest optimizer that holds it. An older one reduces it when it is stepped.
_hooks = WeakIdKeyDictionary()


class PassError(Error, AssertionError):
    """A backward pass came at a moment when gradients may be in flight."""


class Compressor(Protocol):
    def compress(self, tensor: Tensor) -> tuple[Tensor, Any]: ...

    def decompress(self, tensor: Tensor, ctx: Any) -> Tensor: ...


class Launch(Protocol):
    def __call__(
        self, name: str, names: Sequence[str], tensors: Sequence[Tensor], *, early: bool
    ) -> Callable[[], Sequence[Tensor]]:
        """Starts reducing tensors of one device in place, and gives the call that waits for the results.

        `early` says that backward has more gradients to compute, which the reduction could overlap.
        """


@dataclass(eq=False)
class _Bucket:
    name: str
    names: list[str]
    parameters: list[Tensor]
    ready: int = 0
    # Once launched, for each device: the wait, the parameters, what was sent, and the compressor's contexts.
    flights: list[tuple[Callable[[], Sequence[Tensor]], list[Tensor], list[Tensor], list[Any]]] = field(
        default_factory=list
    )


class NamedGradients:
    """Launches a bucket when each of its parameters has had `passes` gradients, the rest in `synchronize`.

    Buckets depend only on names and sizes, so ranks agree on them without talking, in whatever order each
    holds its parameters or computes their gradients. Without `launch`, passes are only counted.
    """

    def __init__(
        self, launch: Launch | None, compressor: Compressor, *, passes: int, sparse_as_dense: bool
    ) -> None:
        self._launch, self._compressor, self._sparse_as_dense = launch, compressor, sparse_as_dense
        self.passes = passes
        self._buckets: list[_Bucket] = []
        self._launched = 0
        # These three are keyed by the parameter's id, which hashes much faster than a tensor.
        self._bucket_of: dict[int, _Bucket] = {}
        self._counts: dict[int, int] = {}
        self._sparse_dims: dict[int, int] = {}
        self._handles: list[RemovableHandle] = []
        weakref.finalize(self, _remove, self._handles).atexit = False

    @property
    def is_pending(self) -> bool:
        """Whether backward has run since the last `synchronize`."""
        return bool(self._counts)

    def watch(
        self,
        names: Mapping[Tensor, str],
        groups: int | Sequence[Sequence[Tensor]] | None,
        bucket_bytes: int,
        *,
        sparse: bool = False,
    ) -> None:
        """Adds parameters. `groups` is a number of buckets, or buckets' members; the rest are packed by size.

        `sparse` says that their gradients will be sparse, which otherwise shows with the first one.
        """
        owner = weakref.ref(self)

        def hook(parameter: Tensor) -> None:
            if (gradients := owner()) is not None:
                gradients._count(parameter)

        for members in _plan(names, groups, min(bucket_bytes, BUCKET_BYTES)):
            member_names = [names[parameter] for parameter in members]
            bucket = _Bucket(_bucket_name(member_names), member_names, members)
            self._buckets.append(bucket)
            for parameter in members:
                self._bucket_of[id(parameter)] = bucket
                if sparse:
                    self._sparse_dims[id(parameter)] = 1
                if parameter in _hooks:
                    _hooks[parameter].remove()
                _hooks[parameter] = parameter.register_post_accumulate_grad_hook(hook)
                self._handles.append(_hooks[parameter])

    def synchronize(self) -> None:
        """Leaves the reduced gradient in every `.grad`. A rank that has none contributes zeros."""
        try:
            if self._launch is not None:
                for bucket in self._buckets:
                    if not bucket.flights:
                        self._start(bucket, early=False)
                for bucket in self._buckets:
                    self._deliver(bucket)
        finally:
            self.forget()

    def forget(self) -> None:
        """Starts counting anew. What is in flight may still finish, but no longer into any `.grad`."""
        for bucket in self._buckets:
            for _, parameters, sent, _ in bucket.flights:
                for parameter, tensor in zip(parameters, sent, strict=True):
                    if parameter.grad is tensor:
                        parameter.grad = tensor.detach().clone()
            bucket.flights, bucket.ready = [], 0
        self._counts.clear()
        self._launched = 0

    def _count(self, parameter: Tensor) -> None:
        key = id(parameter)
        bucket, passes = self._bucket_of[key], self._counts.get(key, 0) + 1
        if passes > self.passes or bucket.flights:
            raise PassError(
                f"Gradients were computed more than backward_passes_per_step={self.passes} times before a "
                "call to step(). Increase backward_passes_per_step to accumulate gradients locally."
            )
        self._counts[key] = passes
        if passes == self.passes and self._launch is not None:
            bucket.ready += 1
            if bucket.ready == len(bucket.parameters):
                self._start(bucket, early=self._launched + 1 < len(self._buckets))

    def _start(self, bucket: _Bucket, *, early: bool) -> None:
        assert self._launch is not None
        by_device: dict[torch.device, list[int]] = {}
        for index, parameter in enumerate(bucket.parameters):
            by_device.setdefault(parameter.device, []).append(index)
        for indices in by_device.values():
            parameters = [bucket.parameters[index] for index in indices]
            sent, contexts = map(list, zip(*map(self._outgoing, parameters), strict=True))
            wait = self._launch(bucket.name, [bucket.names[index] for index in indices], sent, early=early)
            bucket.flights.append((wait, parameters, sent, contexts))
        self._launched += 1

    def _outgoing(self, parameter: Tensor) -> tuple[Tensor, Any]:
        gradient = parameter.grad
        if gradient is None:
            gradient = parameter.grad = zero_gradient(parameter, self._sparse_dims.get(id(parameter)))
        if gradient.is_sparse:
            self._sparse_dims[id(parameter)] = gradient.sparse_dim()
            if not self._sparse_as_dense:
                return gradient, None
            gradient = gradient.to_dense()
        return self._compressor.compress(gradient)

    def _deliver(self, bucket: _Bucket) -> None:
        for wait, parameters, _, contexts in bucket.flights:
            for parameter, result, context in zip(parameters, wait(), contexts, strict=True):
                if result.is_sparse:
                    self._sparse_dims[id(parameter)] = result.sparse_dim()
                    parameter.grad = result
                    continue
                result, gradient = self._compressor.decompress(result, context), parameter.grad
                if result is gradient:
                    continue
                if gradient is None or gradient.is_sparse:
                    parameter.grad = result if gradient is None else result.to_sparse(gradient.sparse_dim())
                else:
                    gradient.detach().copy_(result)
        bucket.flights = []


def zero_gradient(parameter: Tensor, sparse_dim: int | None) -> Tensor:
    if sparse_dim is None:
        return torch.zeros_like(parameter)
    return empty_sparse(parameter.shape, sparse_dim, parameter.dtype, parameter.device)


def in_name_order(names: Mapping[Tensor, str]) -> list[Tensor]:
    """An order that all ranks share, and in which layer 10 follows layer 9, as it tends to in backward."""

    def key(parameter: Tensor) -> tuple[str, str]:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(12), names[parameter]), names[parameter]

    return sorted(names, key=key)


def _plan(
    names: Mapping[Tensor, str], groups: int | Sequence[Sequence[Tensor]] | None, bucket_bytes: int
) -> list[list[Tensor]]:
    left = dict.fromkeys(in_name_order(names))
    if isinstance(groups, int):
        ordered = list(left)
        runs = [ordered[len(ordered) * n // groups : len(ordered) * (n + 1) // groups] for n in range(groups)]
        return [run for run in runs if run]
    buckets = []
    for group in groups or ():
        members = in_name_order({parameter: names[parameter] for parameter in group if parameter in left})
        buckets.append(members)
        for parameter in members:
            del left[parameter]
    small: list[Tensor] = []
    filled = 0
    for parameter in left:
        # The size of a lazy module's parameter is not known yet.
        nbytes = bucket_bytes if torch.nn.parameter.is_lazy(parameter) else parameter.nbytes
        if nbytes >= bucket_bytes:
            buckets.append([parameter])
            continue
        if filled + nbytes > bucket_bytes:
            buckets.append(small)
            small, filled = [], 0
        small.append(parameter)
        filled += nbytes
    return [bucket for bucket in (*buckets, small) if bucket]


def _bucket_name(names: Sequence[str]) -> str:
    """Buckets of different members must not pair."""
    if len(names) == 1:
        return names[0]
    digest = hashlib.sha256(repr(list(names)).encode()).hexdigest()[:8]
    return f"{names[0]} and {len(names) - 1} more ({digest})"


def _remove(handles: Iterable[RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()
