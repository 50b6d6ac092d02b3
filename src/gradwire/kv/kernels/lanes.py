"""Arithmetic on a fixed number of neighbouring elements, as one vector.

The compiler's own vector loops first test for overlap and want many elements, so a table's short rows would
go through them one element at a time. Each lane is rounded exactly as a single number would be.

Numba's cache watches only a kernel's own file, so clear it after a change here.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from gradwire.kv.kernels import intrinsic


class Lanes:
    """A vector in the code that is being generated. Its operators emit instructions."""

    def __init__(self, builder: Any, value: Any) -> None:
        self._builder, self.value = builder, value

    def __add__(self, other: "Lanes") -> "Lanes":
        return Lanes(self._builder, self._builder.fadd(self.value, other.value))

    def __sub__(self, other: "Lanes") -> "Lanes":
        return Lanes(self._builder, self._builder.fsub(self.value, other.value))

    def __mul__(self, other: "Lanes") -> "Lanes":
        return Lanes(self._builder, self._builder.fmul(self.value, other.value))

    def __truediv__(self, other: "Lanes") -> "Lanes":
        return Lanes(self._builder, self._builder.fdiv(self.value, other.value))

    def sqrt(self) -> "Lanes":
        vector = self.value.type
        name = f"llvm.sqrt.v{vector.count}{vector.element.intrinsic_name}"
        root = cgutils.get_or_insert_function(self._builder.module, ir.FunctionType(vector, [vector]), name)
        return Lanes(self._builder, self._builder.call(root, [self.value]))

    def clip(self, limit: "Lanes") -> "Lanes":
        """Comparisons, not min and max: a NaN must stay visible."""
        builder, x, high = self._builder, self.value, limit.value
        low = builder.fneg(high)
        raised = builder.select(builder.fcmp_ordered("<", x, low), low, x)
        return Lanes(builder, builder.select(builder.fcmp_ordered(">", x, high), high, raised))


def in_lanes(count: int, formula: Callable[..., tuple[Lanes, ...]]) -> Any:
    """Makes a call `(addresses, numbers)` for kernels. Both are tuples, and the numbers give the dtype.

    `formula` gets the `count` elements at each address, and then each number in all lanes. Its results are
    stored at the first addresses.
    """

    def apply(context: Any, addresses: Any, numbers: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            starts, scalars = (cgutils.unpack_tuple(builder, argument) for argument in arguments)
            vector, align = ir.VectorType(scalars[0].type, count), numbers.dtype.bitwidth // 8
            pointers = [builder.inttoptr(start, vector.as_pointer()) for start in starts]
            values = [builder.load(pointer, align=align) for pointer in pointers]
            for scalar in scalars:
                values.append(vector(ir.Undefined))
                for lane in range(count):
                    values[-1] = builder.insert_element(values[-1], scalar, ir.IntType(32)(lane))
            results = formula(*(Lanes(builder, value) for value in values))
            for result, pointer in zip(results, pointers, strict=False):
                builder.store(result.value, pointer, align=align)

        return types.void(addresses, numbers), generate

    return intrinsic(apply)
