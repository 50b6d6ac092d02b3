"""A sender's side of 2-bit compression: what a push could not carry is added to the next one."""

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from gradwire.errors import UsageError
from gradwire.kv.client.values import Codes
from gradwire.kv.kernels import two_bit
from gradwire.kv.placement import Key


def threshold_of(params: Any) -> float:
    if not isinstance(params, Mapping) or params.get("type") != "2bit" or set(params) - {"type", "threshold"}:
        raise UsageError(f"compression takes {{'type': '2bit', 'threshold': T}}, not {params!r}")
    threshold = params.get("threshold", 0.5)
    if not isinstance(threshold, numbers.Real) or not 0 < float(threshold) < math.inf:
        raise UsageError(f"the compression threshold must be a positive number, not {threshold!r}")
    return float(threshold)


class TwoBitCompressor:
    """Residuals change only at `commit`, so a value may be encoded again, or its push be refused."""

    def __init__(self) -> None:
        self.threshold: float | None = None
        # By key, then by device.
        self.residuals: dict[Key, list[np.ndarray]] = {}
        self._proposed: dict[Key, list[np.ndarray]] = {}

    def encode(self, key: Key, arrays: list[np.ndarray]) -> list[Codes]:
        residuals = self.residuals.setdefault(key, [])
        residuals += [np.zeros(arrays[0].size, np.float32) for _ in range(len(arrays) - len(residuals))]
        proposed = self._proposed[key] = list(residuals)
        threshold, encoded = np.float32(self.threshold), []
        for device, array in enumerate(arrays):
            codes, proposed[device] = np.empty(array.size, np.uint8), np.empty(array.size, np.float32)
            two_bit.quantize(array.reshape(-1), residuals[device], threshold, codes, proposed[device])
            encoded.append(Codes(codes, float(threshold)))
        return encoded

    def discard(self, key: Key) -> None:
        self._proposed.pop(key, None)

    def discard_all(self) -> None:
        self._proposed.clear()

    def commit(self, keys: Iterable[Key]) -> None:
        for key in keys if self._proposed else ():
            if key in self._proposed:
                self.residuals[key] = self._proposed.pop(key)


def decoded_sum(encoded: list[Codes]) -> np.ndarray:
    levels = two_bit.levels(encoded[0].threshold)
    total = levels[encoded[0].codes]
    for codes, _ in encoded[1:]:
        total += levels[codes]
    return total
