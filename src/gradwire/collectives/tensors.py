"""Turns any ordinary tensor into the flat, contiguous form that transports move."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from gradwire.errors import UsageError

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)

Form = tuple[str, Sequence[int]]  # a dtype's name and a shape, as they travel in a header


def check_tensor(tensor: Tensor, kind: str) -> None:
    """Refuses what has no memory of its own to send."""
    if type(tensor) not in _PLAIN_TYPES:
        if not isinstance(tensor, Tensor):
            raise UsageError(
                f"{kind} takes a tensor, not {type(tensor).__name__}: use torch.as_tensor or an object form"
            )
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise UsageError(f"{kind} cannot send a {type(tensor).__name__}: pass the plain tensor inside it")
    if tensor.is_meta or tensor.is_quantized or tensor.is_nested:
        raise UsageError(f"{kind} cannot send a meta, quantized or nested tensor: pass a plain one")


def check_writable(tensor: Tensor, kind: str) -> None:
    if tensor.layout is torch.strided and any(
        stride == 0 and length > 1 for stride, length in zip(tensor.stride(), tensor.shape, strict=True)
    ):
        raise UsageError(
            f"{kind} cannot write into an expanded tensor: clone it, or use the out-of-place form"
        )


def is_flattenable(tensor: Tensor) -> bool:
    """Whether `flatten` gives a view of the tensor, and not a copy."""
    return (
        tensor.layout is torch.strided
        and tensor.is_contiguous()
        and not (tensor.is_conj() or tensor.is_neg())
    )


def flatten(tensor: Tensor) -> Tensor:
    """The elements in row-major order, outside autograd."""
    if not is_flattenable(tensor):
        tensor = tensor.detach().to_dense().resolve_conj().resolve_neg().contiguous()
    return flat_view(tensor)


def flat_view(tensor: Tensor) -> Tensor:
    """`flatten` for a tensor that is known to be flattenable."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    return tensor if tensor.dim() == 1 else tensor.view(-1)


def room_for(out: Tensor, kind: str) -> Tensor:
    """Flat memory for a result that is due in `out`: its own, if that is possible. `settle` comes after."""
    if is_flattenable(out):
        return flat_view(out)
    if out.layout is not torch.strided:
        raise UsageError(f"{kind} cannot write into a sparse tensor: pass a dense one")
    check_writable(out, kind)
    return out.new_empty(out.numel())


def settle(out: Tensor, room: Tensor) -> None:
    if not is_flattenable(out):
        overwrite(out, room.view(out.shape))


def unflatten(tensor: Tensor, flat: Tensor, in_place: bool) -> Tensor:
    """A result in the shape and layout of `tensor`, or `in_place` that tensor with the result in it."""
    result = in_layout_of(tensor, flat.view(tensor.shape))
    return overwrite(tensor, result) if in_place else result


def in_layout_of(original: Tensor, dense: Tensor) -> Tensor:
    """A dense result, as sparse as the tensor that it came from."""
    if original.layout is torch.strided:
        return dense
    if original.is_mkldnn:
        return dense.to_mkldnn()
    if original.is_sparse:
        return dense.to_sparse(original.sparse_dim())
    blocked = original.layout in (torch.sparse_bsr, torch.sparse_bsc)
    first = original.dim() - original.dense_dim() - 1  # the values' axis after the batch axes and the count
    blocksize = original.values().shape[first : first + 2] if blocked else None
    return dense.to_sparse(layout=original.layout, blocksize=blocksize, dense_dim=original.dense_dim())


def overwrite(tensor: Tensor, result: Tensor) -> Tensor:
    """Puts a result of the same shape and layout into `tensor`, outside autograd."""
    with torch.no_grad():
        if tensor.layout not in (torch.strided, torch.sparse_coo) and not tensor.is_mkldnn:
            tensor.resize_as_sparse_(result)
        tensor.copy_(result)
    return tensor


def form(tensor: Tensor) -> Form:
    return dtype_name(tensor.dtype), tensor.shape


def fits(sent: Form, expected: Form) -> bool:
    """Dimensions of length one do not count, since they move no element."""
    return sent[0] == expected[0] and [n for n in sent[1] if n != 1] == [n for n in expected[1] if n != 1]


def name_form(described: Form) -> str:
    return f"{described[0]}{list(described[1])}"


# Headers name dtypes, and formatting one costs as much as sending it.
dtype_name: Callable[[torch.dtype], str] = cache(lambda dtype: str(dtype).removeprefix("torch."))
