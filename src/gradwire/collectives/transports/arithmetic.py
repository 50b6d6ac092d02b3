"""The arithmetic of a reduction, for every dtype. Transports share it, so that they give the same results."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gradwire.collectives.transports.base import Transport
from gradwire.errors import UsageError

_COMBINE: dict[str, Callable[..., Tensor]] = {
    "mean": torch.add,
    "sum": torch.add,
    "min": torch.minimum,
    "max": torch.maximum,
    "product": torch.mul,
}
OPS = tuple(_COMBINE)
BITWISE_OPS = ("bitwise_and", "bitwise_or", "bitwise_xor")  # for torch.distributed, which has them
_COMBINE |= {op: getattr(torch, op) for op in BITWISE_OPS}

_FULL_PRECISION = frozenset({torch.float32, torch.float64, torch.complex64, torch.complex128})
_NATIVE_INTEGERS = frozenset({torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})
_SIGN_BIT = -(1 << 63)
_LOW_DIGIT = (1 << 32) - 1


def check_op(op: str, dtype: torch.dtype) -> None:
    if op in BITWISE_OPS:
        if dtype.is_floating_point or dtype.is_complex:
            raise UsageError(f"{op} takes integers or booleans, not {dtype}")
    elif op not in OPS:
        raise UsageError(f"op={op!r} is not one of {', '.join(OPS)} (or adasum, for allreduce)")
    if dtype is torch.bool and op == "mean":
        raise UsageError('booleans have no mean: use op="max" for any, op="min" for all, or cast to float')
    if dtype.is_complex and op in ("min", "max"):
        raise UsageError(f"complex numbers have no {op}: reduce torch.view_as_real(tensor) instead")


def check_allreduce_op(op: str, dtype: torch.dtype) -> None:
    if op != "adasum":
        check_op(op, dtype)
    elif not dtype.is_floating_point:
        raise UsageError(f"adasum needs a floating-point tensor, not {dtype}")


def holds_partial_results(dtype: torch.dtype, op: str) -> bool:
    """Whether parts can be combined a few at a time, with no wider dtype."""
    return dtype in _FULL_PRECISION or (dtype in _NATIVE_INTEGERS and op != "mean")


def reduce_into(out: Tensor, parts: Sequence[Tensor], op: str) -> None:
    """Combines two or more parts from left to right. `out` may be one of them.

    Narrow floats are accumulated in float32 and rounded once. The mean of integers is exact, and truncated
    toward zero.
    """
    dtype = out.dtype
    if holds_partial_results(dtype, op):
        _fold(out, parts, op)
    elif dtype is torch.bfloat16 and len(parts) == 2:
        _fold(out, parts, op)  # torch widens each operation by itself, and this range is float32's
    elif dtype.is_floating_point or dtype.is_complex:
        wide = [part.to(_wide_dtype(dtype)) for part in parts]
        out.copy_(_fold(wide[0], wide, op))
    elif dtype is torch.uint64:
        # torch has no unsigned 64-bit arithmetic. Flipping the top bit maps its order onto int64's.
        flip = _SIGN_BIT if op in ("mean", "min", "max") else 0
        wide = [part.view(torch.int64) ^ flip for part in parts]
        result = _floored_mean(wide)[0] if op == "mean" else _fold(wide[0], wide, op)
        out.view(torch.int64).copy_(result ^ flip)
    elif op == "mean":
        floor, inexact = _floored_mean([part.long() for part in parts])
        out.copy_(floor + (inexact & (floor < 0)))
    else:
        wide = [part.long() for part in parts]
        out.copy_(_fold(wide[0], wide, op))


def mean_by_sum(transport: Transport, source: Tensor, out: Tensor, count: int) -> None:
    """The sum over all ranks, divided by `count`. It is added up in a form that keeps its range."""
    dtype = source.dtype
    if dtype not in (torch.int64, torch.uint64):
        total = source.to(_wide_dtype(dtype), copy=True)
        transport.allreduce(total, total, "sum")
        out.copy_(divide_(total, count))
        return
    # No dtype is wider, so this is long division with two digits of 32 bits.
    bits = source.view(torch.int64)
    digits = torch.stack([bits >> 32 if dtype.is_signed else (bits >> 32) & _LOW_DIGIT, bits & _LOW_DIGIT])
    transport.allreduce(digits.view(-1), digits.view(-1), "sum")
    high, low = digits
    low += (high % count) << 32
    floor = ((high // count) << 32) + low // count
    out.view(torch.int64).copy_(floor + ((low % count != 0) & (floor < 0)) if dtype.is_signed else floor)


def divide_(total: Tensor, count: int) -> Tensor:
    if not (total.is_floating_point() or total.is_complex()):
        return total.div_(count, rounding_mode="trunc")
    # Multiplying is faster, and for a power of two gives the same bits.
    return total.div_(count) if count & (count - 1) else total.mul_(1 / count)


def neutral(shape: Sequence[int], dtype: torch.dtype, op: str, device: torch.device) -> Tensor:
    """What a rank contributes to leave the others' reduction unchanged."""
    value: float
    if op == "bitwise_and":
        return torch.full(tuple(shape), -1, device=device).to(dtype)
    if op not in ("min", "max"):
        value = op == "product"
    elif dtype is torch.bool:
        value = op == "min"
    elif dtype.is_floating_point:
        value = torch.inf if op == "min" else -torch.inf
    else:
        value = torch.iinfo(dtype).max if op == "min" else torch.iinfo(dtype).min
    return torch.full(tuple(shape), value, dtype=dtype, device=device)


def _wide_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype in _FULL_PRECISION:
        return dtype
    return torch.complex64 if dtype.is_complex else torch.float32 if dtype.is_floating_point else torch.int64


def _fold(out: Tensor, parts: Sequence[Tensor], op: str) -> Tensor:
    combine = _COMBINE[op]
    total = parts[0]
    if len(parts) > 2:
        total = combine(total, parts[1])  # not into `out`, which may be a later part
        for part in parts[2:-1]:
            combine(total, part, out=total)
    combine(total, parts[-1], out=out)
    return divide_(out, len(parts)) if op == "mean" else out


def _floored_mean(parts: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The mean rounded down, and where it was rounded. Dividing first rules out overflow."""
    count, stacked = len(parts), torch.stack(list(parts))
    remainders = (stacked % count).sum(0)
    return (stacked // count).sum(0) + remainders // count, remainders % count != 0
