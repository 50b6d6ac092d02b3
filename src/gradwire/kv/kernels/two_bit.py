"""2-bit gradient compression. A code is 0 for zero, 1 for +threshold, 2 for -threshold and 3 for NaN."""

import numpy as np

from gradwire.kv.kernels import kernel

Array = np.ndarray


@kernel
def quantize(grad: Array, residual: Array, threshold: np.float32, codes: Array, remainder: Array) -> None:
    """On flat arrays. What the codes fail to carry goes to `remainder`."""
    for i in range(len(grad)):
        total = residual[i] + grad[i]
        if not np.isfinite(total):
            # Kept in the residual, it would silence or pin this element for good, and nobody would see it.
            codes[i], remainder[i] = 3, 0
        elif total >= threshold:
            codes[i], remainder[i] = 1, total - threshold
        elif total <= -threshold:
            codes[i], remainder[i] = 2, total + threshold
        else:
            codes[i], remainder[i] = 0, total


def packed_bytes(count: int) -> int:
    return (count + 3) // 4


@kernel
def pack(codes: Array) -> Array:
    packed = np.zeros((len(codes) + 3) // 4, np.uint8)
    for i in range(len(codes)):
        packed[i >> 2] |= codes[i] << (2 * (i & 3))
    return packed


def levels(threshold: float) -> Array:
    """The value of each code."""
    return np.array([0, threshold, -threshold, np.nan], np.float32)


@kernel
def unpack(packed: Array, values: Array, out: Array) -> None:
    for i in range(len(out)):
        out[i] = values[(packed[i >> 2] >> (2 * (i & 3))) & 3]
