"""What a shard is told about an optimizer: a name and numbers."""

import math
from typing import Any, NamedTuple

import numpy as np

from gradwire.errors import ProtocolError

# How many state arrays each kernel in `kernels.updates` keeps.
STATE_COUNTS = {
    "sgd": 0,
    "sgd_momentum": 1,
    "nag": 1,
    "adam": 2,
    "adagrad": 1,
    "rowwise_adagrad": 1,
    "adadelta": 2,
    "rmsprop": 1,
    "rmsprop_centered": 3,
    "ftrl": 2,
}
# These keep one number for a row, where the others keep one for an element.
ROW_WISE = frozenset({"rowwise_adagrad"})


def state_width(kernel: str | None, width: int) -> int:
    return 1 if kernel in ROW_WISE else width


def wide_states(kernel: str | None) -> int:
    """How many of a kernel's state arrays are as large as the weights. Only those count for `max_bytes`."""
    return 0 if kernel is None or kernel in ROW_WISE else STATE_COUNTS[kernel]


class Rule(NamedTuple):
    """The hyper-parameters of one update. Every push carries its own, so a new rate never lags."""

    kernel: str
    lazy: bool
    first_step: int
    learning_rate: float
    wd: float
    rescale_grad: float
    clip_gradient: float
    a: float  # momentum, beta1, rho, gamma1 or lamda1
    b: float  # beta2, gamma2 or FTRL's beta
    epsilon: float
    clip_weights: float

    @classmethod
    def parse(cls, fields: Any) -> "Rule | None":
        if fields is None or isinstance(fields, Rule):
            return fields
        kernel, lazy, first_step, *numbers = fields
        if kernel not in STATE_COUNTS:
            raise ProtocolError(f"there is no optimizer kernel {kernel!r}")
        return cls(kernel, bool(lazy), int(first_step), *map(float, numbers))

    def numbers(self, step: int, dtype: np.dtype) -> np.ndarray:
        """The kernel's `h` for a key's update number `step`, counted from 1."""
        rate = self.learning_rate
        if self.kernel == "adam":
            t = self.first_step + step
            rate *= math.sqrt(1 - self.b**t) / (1 - self.a**t)
        return np.array([rate, *self[4:], 1 - self.a, 1 - self.b], dtype)
