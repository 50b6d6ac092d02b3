"""What the calls do on any transport. `transports/suite.py` checks their results."""

from functools import partial

import pytest
import torch

import gradwire as gw
from gradwire.collectives import operations, world
from tests.support.jobs import wait_until
from tests.support.pool import shared_pool


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gw.allreduce(1.5), "takes a tensor"),
        (lambda: gw.allreduce(torch.ones(1), "median"), "mean, sum, min, max, product"),
        (lambda: gw.allreduce(torch.ones(1, device="meta")), "meta"),
        (lambda: gw.allreduce_(torch.ones(1).expand(3)), "expanded"),
        (lambda: gw.barrier(name=3), "name="),
        (lambda: gw.broadcast(torch.ones(1), 4), "rank 4"),
        (lambda: gw.alltoall(torch.ones(3), [2]), "add up to 3"),
        (lambda: gw.reducescatter(torch.tensor(1.0)), "0-d"),
        (lambda: gw.new_group([0, 0]), "distinct ranks"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(gw.UsageError, match=message):
        call()


def test_the_mean_of_large_integers_leaves_out_a_rank_that_has_joined():
    def check():
        mean = None
        if gw.rank():
            mean = gw.allreduce(torch.tensor([2**63 - gw.rank(), gw.rank() - 2**63, -gw.rank()])).tolist()
        world.current().default_group.join(
            partial(operations.stand_in_for_allreduce, device=torch.device("cpu"))
        )
        return mean

    assert shared_pool(3).run(check)[1:] == [[2**63 - 2, 2 - 2**63, -1]] * 2


def test_inference_mode_and_compiled_code():
    def check():
        with torch.inference_mode():
            inferred = torch.ones(11)
            future = gw.allreduce_async_(inferred, "sum")
        wait_until(future.done, "the future")
        doubled = torch.compile(lambda x: gw.allreduce(x * 2, "sum") + 1, backend="aot_eager")
        return future.wait()[0].item(), [doubled(torch.ones(11))[0].item() for _ in range(2)]

    assert shared_pool(2).run(check) == [(2.0, [5.0, 5.0])] * 2
