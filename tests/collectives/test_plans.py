"""From its third time on, a small allreduce runs by a plan. Nothing but its cost may show that."""

import random
import threading
import time

import pytest
import torch

import gradwire as gw
from gradwire.collectives import world
from tests.collectives.restart import Restarted
from tests.support.jobs import wait_until
from tests.support.pool import shared_pool


def has_plan():
    return any(world.resolve(None).engine.plans.values())


def warm_up(**options):
    for _ in range(3):
        gw.allreduce(torch.ones(4), "sum", **options)
    assert has_plan()


@pytest.mark.parametrize("workers", [2, 3])
def test_planned_calls_mix_with_every_other_way_to_make_the_same_call(workers):
    def check():
        shared, own = random.Random(0), random.Random(gw.rank())
        ways = [
            lambda t, op: gw.allreduce(t, op),
            lambda t, op: gw.allreduce_(t, op),
            lambda t, op: gw.allreduce_async(t, op).wait(),
            lambda t, op: gw.allreduce(torch.stack([t, t], -1)[..., 0], op),
            lambda t, op: gw.allreduce(-torch._neg_view(t), op),
            lambda t, op: gw.allreduce(torch._neg_view(-t), op),
        ]
        for step in range(600):
            shape = shared.choice([(), (3,), (2, 3), (3, 2), (200_000,)])
            dtype, op = (
                shared.choice([torch.float32, torch.bfloat16, torch.int64]),
                shared.choice(["sum", "max"]),
            )
            base = (torch.arange(torch.Size(shape).numel()).view(shape) + step) % 50
            result = own.choices(ways, [8, 8, 1, 1, 1, 1])[0]((base + gw.rank()).to(dtype), op)
            expected = workers * base + sum(range(workers)) if op == "sum" else base + workers - 1
            assert torch.equal(result, expected.to(dtype))
        return has_plan()

    assert all(shared_pool(workers).run(check))


def test_ranks_with_different_plans_hear_of_the_mismatch_and_keep_their_tensors():
    def check():
        for length in (4, 5) * 3:
            gw.allreduce_(torch.ones(length))
        tensor = torch.full((4 + gw.rank(),), float(gw.rank()))
        with pytest.raises(gw.MismatchError, match=r"rank 1 sent allreduce.*shape=\(5,\)"):
            gw.allreduce_(tensor)
        return tensor.unique().item(), gw.allreduce(tensor[:4]).tolist()

    assert shared_pool(2).run(check) == [(0, [0.5] * 4), (1, [0.5] * 4)]


def test_planned_calls_pair_by_name_in_any_order():
    def check():
        results = {}

        def call(name):
            results[name] = gw.allreduce(torch.full((4,), float(ord(name))), "sum", name=name)[0].item()

        warm_up(name="a")
        warm_up(name="b")
        first, second = "ab" if gw.rank() else "ba"
        (thread := threading.Thread(target=call, args=[first])).start()
        time.sleep(0.05)
        call(second)
        thread.join()
        return results

    assert shared_pool(2).run(check) == [{"a": 194, "b": 196}] * 2


def test_a_planned_call_reports_a_stall_and_names_a_peer_that_has_left():
    def pass_on_report(member, messages):
        wait_until(lambda: any("allreduce 'loss' waits for rank 1" in m for m in messages), "a report")
        member.put("a planned stall", True)

    def check():
        with Restarted(stall_warning_s=0.05) as messages:
            warm_up(name="loss")
            member = world.current().member
            if gw.rank():
                member.get("a planned stall", 100)
            else:
                threading.Thread(target=pass_on_report, args=[member, messages]).start()
            assert gw.allreduce(torch.ones(4), "sum", name="loss").tolist() == [2] * 4
            if gw.rank() == 0:
                with pytest.raises(gw.PeerError, match="allreduce 'loss' failed: worker 1 has left"):
                    gw.allreduce(torch.ones(4), "sum", name="loss")

    shared_pool(2).run(check)
