"""Reduces gradients that pair by their parameters' names, for a script that says when it needs them.

`gw.DistributedOptimizer` knows the model, and finishes when backward does. This serves an optimizer that has
only names, counts backward passes, and is synchronized by a call: Horovod's.
"""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from gradwire.collectives import Future
from gradwire.errors import Error
from gradwire.optim.backward import GradientListener
from gradwire.optim.buckets import overlap_pays as overlap_pays  # for a `Launch`
from gradwire.optim.buckets import zero_gradient
from gradwire.optim.slicing import sparse_weights
from gradwire.runtime.torch_compat import shares_storage

# A larger gradient travels alone, as soon as it is there.
_BUCKET_BYTES = 1 << 20

# A number of buckets, or the members of some. Whatever they leave out is packed by size.
Groups = int | Sequence[Sequence[Tensor]] | None


class PassError(Error, AssertionError):
    """A backward pass came at a moment when gradients may be in flight."""


class Compressor(Protocol):
    def compress(self, tensor: Tensor) -> tuple[Tensor, Any]: ...

    def decompress(self, tensor: Tensor, ctx: Any) -> Tensor: ...


class Launch(Protocol):
    def __call__(
        self, name: str, names: Sequence[str], tensors: Sequence[Tensor], *, early: bool
    ) -> Future[Sequence[Tensor]]:
        """Starts reducing tensors of one device in place.

        `early` says that backward has more gradients to compute, which the reduction could overlap.
        """


class _Flight(NamedTuple):
    """The part of a launched bucket that is on one device."""

    future: Future[Sequence[Tensor]]
    parameters: Sequence[Tensor]
    sent: Sequence[Tensor]
    contexts: Sequence[Any]  # the compressor's


@dataclass(eq=False)
class _Bucket:
    name: str
    parameters: dict[Tensor, str]  # with their names
    ready: int = 0
    flights: list[_Flight] = field(default_factory=list)


class NamedGradients(GradientListener):
    """Launches a bucket when each of its parameters has had `passes` gradients, the rest in `synchronize`.

    Buckets depend only on names and sizes, so ranks agree on them without talking, in whatever order each
    holds its parameters or computes their gradients. A parameter that a newer one of these has taken over is
    still reduced by `synchronize`. `is_sparse` says that all gradients will be sparse, which otherwise shows
    with the first one.
    """

    def __init__(
        self,
        launch: Launch,
        compressor: Compressor,
        *,
        passes: int,
        bucket_bytes: int,
        is_sparse: bool,
        sparse_as_dense: bool,
    ) -> None:
        super().__init__()
        self._launch, self._compressor, self.passes = launch, compressor, passes
        self._bucket_bytes = min(bucket_bytes, _BUCKET_BYTES)
        self._default_sparse_dim, self._sparse_as_dense = 1 if is_sparse else None, sparse_as_dense
        self._frozen: dict[Tensor, str] = {}
        self._buckets: list[_Bucket] = []
        self._launched = 0
        # These three are keyed by the parameter's id, which hashes much faster than a tensor.
        self._bucket_of: dict[int, _Bucket] = {}
        self._counts: dict[int, int] = {}
        self._sparse_dims: dict[int, int] = {}

    @property
    def is_pending(self) -> bool:
        """Whether backward has run since the last `synchronize`."""
        return bool(self._counts)

    def watch(self, names: Mapping[Tensor, str], groups: Groups = None) -> None:
        """Adds parameters. A frozen one takes part from the first `synchronize` after it has thawed."""
        self._frozen.update({each: name for each, name in names.items() if not each.requires_grad})
        trainable = {each: name for each, name in names.items() if each.requires_grad}
        for members in _plan(trainable, groups, self._bucket_bytes):
            own = {parameter: names[parameter] for parameter in members}
            bucket = _Bucket(_bucket_name(list(own.values())), own)
            self._buckets.append(bucket)
            for parameter in members:
                self._bucket_of[id(parameter)] = bucket
                self.listen(parameter)

    def on_gradient(self, parameter: Tensor) -> None:
        key = id(parameter)
        bucket, passes = self._bucket_of[key], self._counts.get(key, 0) + 1
        if passes > self.passes or bucket.flights:
            raise PassError(
                f"Gradients were computed more than backward_passes_per_step={self.passes} times before a "
                "call to step(). Increase backward_passes_per_step to accumulate gradients locally."
            )
        self._counts[key] = passes
        if passes == self.passes:
            bucket.ready += 1
            if bucket.ready == len(bucket.parameters):
                self._start(bucket, early=self._launched + 1 < len(self._buckets))

    def synchronize(self) -> None:
        """Leaves the reduced gradient in every `.grad`. A rank that has none contributes zeros."""
        self._watch_thawed()
        try:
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
        self.streams.clear()
        self._launched = 0

    def _watch_thawed(self) -> None:
        if any(parameter.requires_grad for parameter in self._frozen):
            names, self._frozen = self._frozen, {}
            self.watch(names)

    def _start(self, bucket: _Bucket, *, early: bool) -> None:
        self.await_streams()
        by_device: dict[torch.device, list[tuple[Tensor, str]]] = {}
        for parameter, name in bucket.parameters.items():
            by_device.setdefault(parameter.device, []).append((parameter, name))
        for members in by_device.values():
            parameters, names = zip(*members, strict=True)
            sent, contexts = zip(*map(self._outgoing, parameters), strict=True)
            future = self._launch(bucket.name, names, sent, early=early)
            bucket.flights.append(_Flight(future, parameters, sent, contexts))
        self._launched += 1

    def _outgoing(self, parameter: Tensor) -> tuple[Tensor, Any]:
        gradient = parameter.grad
        if gradient is None:
            sparse_dim = self._sparse_dims.get(id(parameter), self._default_sparse_dim)
            gradient = parameter.grad = zero_gradient(parameter, sparse_dim)
        if gradient.is_sparse:
            self._sparse_dims[id(parameter)] = gradient.sparse_dim()
            if not self._sparse_as_dense:
                return gradient, None
            gradient = gradient.to_dense()
        sent, context = self._compressor.compress(gradient)
        # Autograd hands out views, which another parameter or the rest of backward may be using too.
        is_used = sent.layout is torch.strided and shares_storage(sent)
        return sent.detach().clone() if is_used else sent, context

    def _deliver(self, bucket: _Bucket) -> None:
        for future, parameters, _, contexts in bucket.flights:
            for parameter, result, context in zip(parameters, future.wait(), contexts, strict=True):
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


class NamedChanges(NamedGradients):
    """Each rank steps on its own gradients, and the changes to the parameters are reduced, as for Adasum."""

    def step(self, local_step: Callable[[], Any]) -> Any:
        self._watch_thawed()
        names = {each: name for bucket in self._buckets for each, name in bucket.parameters.items()}
        starts = {parameter: parameter.detach().clone() for parameter in _in_name_order(names)}
        self.forget()
        loss = local_step()
        self.forget()
        with torch.no_grad():
            flights = []
            for parameter, start in starts.items():
                sent, ctx = self._compressor.compress(parameter.sub_(start))
                flights.append((self._launch(names[parameter], [names[parameter]], [sent], early=False), ctx))
            for (parameter, start), (future, ctx) in zip(starts.items(), flights, strict=True):
                torch.add(start, self._compressor.decompress(future.wait()[0], ctx), out=parameter)
        return loss

    def _start(self, bucket: _Bucket, *, early: bool) -> None:
        """Backward passes are only counted."""


def set_zero_gradients(optimizer: torch.optim.Optimizer, model: nn.Module | None) -> None:
    """For the trainable parameters. Those of SparseAdam, and of the model's sparse embeddings, are sparse."""
    sparse = set() if model is None else sparse_weights(model)
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.requires_grad:
                is_sparse = parameter in sparse or isinstance(optimizer, torch.optim.SparseAdam)
                parameter.grad = zero_gradient(parameter, 1 if is_sparse else None)


def _in_name_order(names: Mapping[Tensor, str]) -> list[Tensor]:
    """An order that all ranks share, and in which layer 10 follows layer 9, as it tends to in backward."""

    def key(parameter: Tensor) -> tuple[str, str]:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(12), names[parameter]), names[parameter]

    return sorted(names, key=key)


def _plan(names: Mapping[Tensor, str], groups: Groups, bucket_bytes: int) -> list[list[Tensor]]:
    left = dict.fromkeys(_in_name_order(names))
    if isinstance(groups, int):
        ordered = list(left)
        runs = [ordered[len(ordered) * n // groups : len(ordered) * (n + 1) // groups] for n in range(groups)]
        return [run for run in runs if run]
    buckets = []
    for group in groups or ():
        members = _in_name_order({parameter: names[parameter] for parameter in group if parameter in left})
        buckets.append(members)
        for parameter in members:
            del left[parameter]
    small: list[Tensor] = []
    filled = 0
    for parameter in left:
        # The size of a lazy module's parameter is not known yet.
        nbytes = bucket_bytes if nn.parameter.is_lazy(parameter) else parameter.nbytes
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
