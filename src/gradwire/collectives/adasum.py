"""Adasum (Maleki et al., 2021): adds orthogonal vectors, and averages parallel ones."""

import torch
from torch import Tensor

from gradwire.collectives.transports.base import Transport, even_counts

_NEGLIGIBLE_SQUARED_NORM = 1e-154


def adasum(transport: Transport, source: Tensor, out: Tensor, run_length: int = 1) -> None:
    """Combines neighbouring ranks' vectors, level by level; an odd one out moves up unchanged.

    Each rank works on one slice of all the vectors, and only the dot products are shared at each level.
    Each run of `run_length` neighbouring ranks is first averaged into one vector.
    """
    size = transport.size
    counts = even_counts(source.numel(), size)
    slices = source.new_empty(size, counts[transport.index])
    transport.alltoall(source, [counts] * size, slices.view(-1))
    vectors = slices.double().view(size // run_length, run_length, slices.shape[1]).mean(1)
    while len(vectors) > 1:
        paired = len(vectors) // 2 * 2
        a, b = vectors[0:paired:2], vectors[1:paired:2]
        products = torch.stack([(a * b).sum(1), (a * a).sum(1), (b * b).sum(1)])
        transport.allreduce(products.view(-1), products.view(-1), "sum")
        dot, norms = products[0], products[1:]
        weights = torch.where(norms > _NEGLIGIBLE_SQUARED_NORM, 1 - dot / (2 * norms), 1.0).unsqueeze(2)
        vectors = torch.cat([weights[0] * a + weights[1] * b, vectors[paired:]])
    out.split(counts)[transport.index].copy_(vectors[0])
    transport.allgather(out, counts)
