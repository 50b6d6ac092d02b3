"""The optimizers, each as one pass over weights, state and gradient.

Row `i` of `grad` updates row `slots[i]` of `weight` and of each `state[k]`. A dense update is cut into long
rows, unless the kernel is row-wise. `h` holds the hyper-parameters in the weights' dtype, so that no step is
widened to float64. All arrays are contiguous, and of that dtype.

Numba's cache watches only this file, so clear it after a change to `look_ahead` or to `lanes`.
"""

from typing import Any

import numpy as np

from gradwire.kv.kernels import batch_kernel, inlined_kernel, kernel
from gradwire.kv.kernels.lanes import Lanes, in_lanes
from gradwire.kv.kernels.prefetch import look_ahead, look_ahead_in

Array = np.ndarray

# Positions in `h`. `Rule` says what A and B are for each optimizer.
LR, WD, RESCALE, CLIP, A, B, EPSILON, WEIGHT_LIMIT, ONE_MINUS_A, ONE_MINUS_B = range(10)


@kernel
def _clip(x: Any, limit: Any) -> Any:
    # Comparisons, not min and max: a NaN must stay visible.
    return limit if x > limit else (-limit if x < -limit else x)


@batch_kernel("grad")
def sgd(weight: Array, state: Array, slots: Array, grad: Array, h: Array) -> None:
    lr, wd, rescale, clip = h[LR], h[WD], h[RESCALE], h[CLIP]
    for i, r in enumerate(slots):
        look_ahead(weight, state, slots, i)
        for j in range(grad.shape[1]):
            w = weight[r, j]
            weight[r, j] = w - lr * (_clip(rescale * grad[i, j], clip) + wd * w)


@batch_kernel("grad")
def sgd_momentum(weight: Array, state: Array, slots: Array, grad: Array, h: Array) -> None:
    lr, wd, rescale, clip, momentum = h[LR], h[WD], h[RESCALE], h[CLIP], h[A]
    for i, r in enumerate(slots):
        look_ahead(weight, state, slots, i)
        for j in range(grad.shape[1]):
            w = weight[r, j]
            m = momentum * state[0, r, j] - lr * (_clip(rescale * grad[i, j], clip) + wd * w)
            state[0, r, j] = m
            weight[r, j] = w + m


@batch_kernel("grad")
def nag(weight: Array, state: Array, slots: Array, grad: Array, h: Array) -> None:
    lr, wd, rescale, clip, momentum = h[LR], h[WD], h[RESCALE], h[CLIP], h[A]
    for i, r in enumerate(slots):
        look_ahead(weight, state, slots, i)
        for j in range(grad.shape[1]):
            w = weight[r, j]
            descent = lr * (_clip(rescale * grad[i, j], clip) + wd * w)
            m = momentum * state[0, r, j] - descent
            state[0, r, j] = m
            weight[r, j] = w + (momentum * m - descent)


@batch_kernel("grad")
def adam(weight: Array, state: Array, slots: Array, grad: Array, h: Array) -> None:
    """`h[LR]` already holds the bias correction."""
    lr, wd, rescale, clip, epsilon = h[LR], h[WD], h[RESCALE], h[CLIP], h[EPSILON]
    beta1, rest1, beta2, rest2 = h[A], h[ONE_MINUS_A], h[B], h[ONE_MINUS_B]
    for i, r in enumerate(slots):
        look_ahead(weight, state, slots, i)
        for j in range(grad.shape[1]):
            w = weight[r, j]
            g = _clip(rescale * grad[i, j] + wd * w, clip)
            m = beta1 * state[0, r, j] + rest1 * g
            v = beta2 * state[1, r, j] + rest2 * (g * g)
            state[0, r, j] = m
            state[1, r, j] = v
            weight[r, j] = w - lr * m / (np.sqrt(v) + epsilon)


@inlined_kernel
def _address(array: Array, row: int) -> Any:
    """Of a row of a contiguous matrix, or of a stack of them, whose rows are counted through."""
    return np.int64(array.ctypes.data) + row * array.shape[-1] * array.itemsize


def _adagrad(w: Lanes, squares: Lanes, grad: Lanes, *numbers: Lanes) -> tuple[Lanes, ...]:
    lr, wd, rescale, clip, epsilon = numbers
    g = (rescale * grad).clip(clip)
    squares = squares + g * g
    return w - lr * (g / (squares + epsilon).sqrt() + wd * w), squares


_adagrad_8, _adagrad_1 = in_lanes(8, _adagrad), in_lanes(1, _adagrad)


@batch_kernel("grad")
def adagrad(weight: Array, state: Array, slots: Array, grad: Array, h: Array) -> None:
    numbers = h[LR], h[WD], h[RESCALE], h[CLIP], h[EPSILON]
    size, nbytes = h.itemsize, h.itemsize * grad.shape[1]
    for i, r in enumerate(slots):
        look_ahead(weight, state, slots, i)
        w, squares, g, at = _address(weight, r), _address(state, r), _address(grad, i), 0
        while at + 8 * size <= nbytes:
            _adagrad_8((w + at, squares + at, g + at), numbers)
            at += 8 * size
        while at < nbytes:
            _adagrad_1((w + at, squares + at, g + at), numbers)
            at += size


@batch_kernel("grad")
def rowwise_adagrad(weight: Array, state: Array, slots: Array, grad: Array, h: Array) -> None:
    lr, wd, rescale, clip, epsilon = h[LR], h[WD], h[RESCALE], h[CLIP], h[EPSILON]
    history, width, zero = state[0], grad.shape[1], h.dtype.type(0)
    for i, r in enumerate(slots):
        look_ahead_in(weight, slots, i)
        look_ahead_in(history, slots, i)
        total = zero
        for j in range(width):
            g = _clip(rescale * grad[i, j], clip)
            total += g * g
        squares = history[r, 0] + total / h.dtype.type(width)
        history[r, 0] = squares
        root = np.sqrt(squares + epsilon)
        for j in range(width):
            w = weight[r, j]
            weight[r, j] = w - lr * (_clip(rescale * grad[i, j], clip) / root + wd * w)


@batch_kernel("grad")
def adadelta(weight: Array, state: Array, slots: Array, grad: Array, h: Array) -> None:
    wd, rescale, clip, epsilon, rho, rest = h[WD], h[RESCALE], h[CLIP], h[EPSILON], h[A], h[ONE_MINUS_A]
    for i, r in enumerate(slots):
        look_ahead(weight, state, slots, i)
        for j in range(grad.shape[1]):
            w = weight[r, j]
            g = _clip(rescale * grad[i, j], clip)
            squares = rho * state[0, r, j] + rest * (g * g)
            delta = g * np.sqrt(state[1, r, j] + epsilon) / np.sqrt(squares + epsilon)
            state[0, r, j] = squares
            state[1, r, j] = rho * state[1, r, j] + rest * (delta * delta)
            weight[r, j] = w - (delta + wd * w)


@batch_kernel("grad")
def rmsprop(weight: Array, state: Array, slots: Array, grad: Array, h: Array) -> None:
    lr, wd, rescale, clip, epsilon = h[LR], h[WD], h[RESCALE], h[CLIP], h[EPSILON]
    gamma1, rest, limit = h[A], h[ONE_MINUS_A], h[WEIGHT_LIMIT]
    for i, r in enumerate(slots):
        look_ahead(weight, state, slots, i)
        for j in range(grad.shape[1]):
            w = weight[r, j]
            g = _clip(rescale * grad[i, j] + wd * w, clip)
            squares = gamma1 * state[0, r, j] + rest * (g * g)
            state[0, r, j] = squares
            weight[r, j] = _clip(w - lr * g / np.sqrt(squares + epsilon), limit)


@batch_kernel("grad")
def rmsprop_centered(weight: Array, state: Array, slots: Array, grad: Array, h: Array) -> None:
    lr, wd, rescale, clip, epsilon = h[LR], h[WD], h[RESCALE], h[CLIP], h[EPSILON]
    gamma1, rest, gamma2, limit = h[A], h[ONE_MINUS_A], h[B], h[WEIGHT_LIMIT]
    for i, r in enumerate(slots):
        look_ahead(weight, state, slots, i)
        for j in range(grad.shape[1]):
            w = weight[r, j]
            g = _clip(rescale * grad[i, j] + wd * w, clip)
            squares = gamma1 * state[0, r, j] + rest * (g * g)
            mean = gamma1 * state[1, r, j] + rest * g
            # Under a steady gradient the variance tends to zero, and rounding can take it below.
            variance = squares - min(mean * mean, squares)
            delta = gamma2 * state[2, r, j] - lr * g / np.sqrt(variance + epsilon)
            state[0, r, j] = squares
            state[1, r, j] = mean
            state[2, r, j] = delta
            weight[r, j] = _clip(w + delta, limit)


@batch_kernel("grad")
def ftrl(weight: Array, state: Array, slots: Array, grad: Array, h: Array) -> None:
    lr, wd, rescale, clip, l1, beta = h[LR], h[WD], h[RESCALE], h[CLIP], h[A], h[B]
    for i, r in enumerate(slots):
        look_ahead(weight, state, slots, i)
        for j in range(grad.shape[1]):
            g = _clip(rescale * grad[i, j], clip)
            squares = state[1, r, j] + g * g
            root = np.sqrt(squares)
            z = state[0, r, j] + (g - (root - np.sqrt(state[1, r, j])) * weight[r, j] / lr)
            state[0, r, j] = z
            state[1, r, j] = squares
            weight[r, j] = 0 if abs(z) <= l1 else (_clip(z, l1) - z) / ((beta + root) / lr + wd)
