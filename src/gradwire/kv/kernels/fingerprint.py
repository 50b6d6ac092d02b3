"""Tells whether an array was written to, at the speed of reading it."""

import numpy as np

from gradwire.kv.kernels import kernel


@kernel
def fingerprint(words: np.ndarray) -> int:
    """A sum of 32-bit words with odd weights, so that a change to any one word changes it."""
    total = np.uint64(0)
    for i in range(len(words)):
        total += np.uint64(words[i]) * np.uint64(np.uint32(2 * i + 1))
    return int(np.int64(total))
