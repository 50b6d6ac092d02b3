"""Each collective's gradient equals that of one process which holds all ranks' inputs and losses."""

import weakref

import pytest
import torch
from torch.testing import assert_close

import gradwire as gw
from tests.support.pool import shared_pool

SPLITS = [[1, 0, 3], [2, 2, 0], [0, 0, 4]]

# A name, the call on one rank, and every rank's result from all the inputs.
CASES = {
    "mean": (gw.allreduce, lambda xs: [xs.mean(0)] * 3),
    "sum": (lambda x: gw.allreduce(x, "sum"), lambda xs: [xs.sum(0)] * 3),
    "min": (lambda x: gw.allreduce(x, "min"), lambda xs: [xs.amin(0)] * 3),
    "max": (lambda x: gw.allreduce(x, "max"), lambda xs: [xs.amax(0)] * 3),
    "product": (lambda x: gw.allreduce(x, "product"), lambda xs: [xs.prod(0)] * 3),
    "in place": (lambda x: gw.allreduce_(x * 2), lambda xs: [2 * xs.mean(0)] * 3),
    "future": (lambda x: gw.allreduce_async(x).wait(), lambda xs: [xs.mean(0)] * 3),
    "future in place": (lambda x: gw.broadcast_async_(x * 2, 2).wait(), lambda xs: [2 * xs[2]] * 3),
    "allgather": (lambda x: gw.allgather(x[: gw.rank()]), lambda xs: [torch.cat([xs[1, :1], xs[2, :2]])] * 3),
    "allgather 0-d": (lambda x: gw.allgather_async(x.sum()).wait(), lambda xs: [xs.sum((1, 2))] * 3),
    "broadcast": (lambda x: gw.broadcast(x, 1), lambda xs: [xs[1]] * 3),
    "alltoall": (
        lambda x: gw.alltoall_async(x, SPLITS[gw.rank()]).wait()[0],
        lambda xs: [torch.cat([xs[r].split(SPLITS[r])[to] for r in range(3)]) for to in range(3)],
    ),
    "reducescatter": (gw.reducescatter, lambda xs: xs.mean(0).tensor_split(3)),
    "reducescatter max": (
        lambda x: gw.reducescatter_async(x, "max").wait(),
        lambda xs: xs.amax(0).tensor_split(3),
    ),
}
FIRST_ORDER_ONLY = ("min", "max", "product", "reducescatter max")


@pytest.mark.parametrize("case", CASES)
def test_gradient_is_the_true_derivative(case):
    def check():
        collective, reference = CASES[case]
        rank, second_order = gw.rank(), case not in FIRST_ORDER_ONLY
        # Few distinct values, so that there are ties and zeros.
        xs = (
            torch.randint(-1, 3, (3, 4, 2), generator=torch.Generator().manual_seed(0))
            .double()
            .requires_grad_()
        )
        x = xs[rank].detach().requires_grad_()

        def loss(result, rank):
            return (result + rank).sin().sum()

        total = sum(loss(result, r) for r, result in enumerate(reference(xs)))
        (expected,) = torch.autograd.grad(total, xs, create_graph=True)
        (gradient,) = torch.autograd.grad(loss(collective(x), rank), x, create_graph=second_order)
        assert_close(gradient, expected[rank])
        if second_order:
            (expected_again,) = torch.autograd.grad(expected.square().sum(), xs)
            assert_close(torch.autograd.grad(gradient.square().sum(), x)[0], expected_again[rank])

    shared_pool(3).run(check)


def test_a_parameter_is_overwritten_outside_autograd():
    def check():
        weight = torch.nn.Parameter(torch.full((2,), float(gw.rank())))
        gw.broadcast_(weight, 1)
        gw.allreduce_(weight, "sum")
        return weight.tolist(), weight.is_leaf

    assert shared_pool(2).run(check) == [([2.0, 2.0], True)] * 2


@pytest.mark.parametrize("collective", ["allreduce", "allgather", "broadcast", "alltoall", "reducescatter"])
def test_the_graph_does_not_keep_the_input_alive(collective):
    weight = torch.ones(2, 3, requires_grad=True)
    source = weight * 2
    result, alive = getattr(gw, collective)(source), weakref.ref(source.untyped_storage())
    del source
    assert alive() is None
    result.sum().backward()
    assert weight.grad.unique().tolist() == [2.0]
    gw.shutdown()
