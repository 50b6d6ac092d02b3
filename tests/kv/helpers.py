import contextlib
from unittest import mock

import torch

from gradwire.kv import placement


def rows_tensor(shape, ids, values):
    values = torch.as_tensor(values, dtype=torch.float32).reshape(len(ids), shape[1])
    indices = torch.as_tensor(ids, dtype=torch.int64).reshape(1, -1)
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False)


def seeded(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@contextlib.contextmanager
def splitting_at(elements):
    """Small keys then take the paths of large ones."""
    with mock.patch.object(placement, "SPLIT_ELEMENTS", elements or placement.SPLIT_ELEMENTS):
        yield
