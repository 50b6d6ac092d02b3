"""The reference is torch's `default_collate`."""

from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from gradwire.feed.batch.codec import decode, encode
from gradwire.feed.batch.collate import Stack, collate
from tests.feed.helpers import plain

Pair = namedtuple("Pair", "left right")
LARGE = 1 << 14
SAMPLES = {
    "tensors": lambda n: (torch.full((2, LARGE), n), n, str(n), 0.5),
    "permuted": lambda n: [torch.arange(3.0 * LARGE).view(-1, 4, 3).permute(2, 0, 1) + n],
    "half": lambda n: {"a": {"b": torch.full((2 * LARGE,), n, dtype=torch.bfloat16)}, "c": b"x"},
    "arrays": lambda n: {"large": np.full((LARGE, 2), n).T, "small": np.uint16([n]), "one": np.float32(n)},
    "scalars": lambda n: (torch.tensor(n), np.array(n), np.int8(n), np.zeros(0)),
    "named": lambda n: Pair(np.full(LARGE, n), n),
    "promoted": lambda n: torch.full((LARGE,), n + 0.5 if n else 0),
    "promoted arrays": lambda n: np.full(LARGE, n + 0.5 if n else 0),
}


@pytest.mark.parametrize("make", SAMPLES.values(), ids=SAMPLES)
def test_a_batch_is_the_same_wherever_it_is_stacked(make):
    samples = [make(number) for number in range(3)]
    expected = plain(default_collate(samples))
    assert plain(collate(samples)) == expected
    encoded = encode(collate(samples, defer=True), [Pair])
    encoded.write((shared := np.zeros(encoded.nbytes, np.uint8)).data)
    for block in (shared, np.concatenate(encoded.buffers)):
        assert plain(decode(encoded.outline, block, [Pair])) == expected


@pytest.mark.parametrize("zeros", [torch.zeros, np.zeros])
def test_only_samples_of_one_shape_are_deferred(zeros):
    assert isinstance(collate([zeros(2 * LARGE)] * 3, defer=True), Stack)
    with pytest.raises(RuntimeError, match="equal size"):
        collate([zeros(2 * LARGE + extra) for extra in (0, -1, 1)], defer=True)
