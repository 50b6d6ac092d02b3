"""Tables inside torch's DDP, against one process."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradwire as gw
from tests.kv.embedding import programs
from tests.kv.embedding.programs import RATE, Run, compare, own


@pytest.fixture
def beside_ddp(pool, tmp_path):
    def wrap(model, optimizer):
        network = nn.parallel.DistributedDataParallel(model)
        return Run(model, optimizer, network=network, share=own, no_sync=network.no_sync)

    def work(program, options):
        gw.init()
        dist.init_process_group("gloo", f"file://{tmp_path}/group", rank=gw.rank(), world_size=gw.size())
        try:
            return compare(program, wrap, **options)
        finally:
            dist.destroy_process_group()

    return lambda program, **options: pool.run(work, program, options)[0]


@pytest.mark.parametrize("program", programs.ANY_WRAPPER)
def test_tables_train_as_in_one_process(beside_ddp, program):
    assert beside_ddp(program) == []


def test_a_fused_optimizer_takes_the_loss_scale_itself(beside_ddp):
    assert beside_ddp(programs.loss_scale, fused=True) == []


@pytest.mark.parametrize(
    ("clip", "message"),
    [(nn.utils.clip_grad_norm_, "leaves the tables out"), (nn.utils.clip_grad_value_, "one by one")],
)
def test_clipping_is_named_even_while_it_changes_nothing(beside_ddp, clip, message):
    def program(run):
        run.loss(0).backward()
        clip(run.model.parameters(), 1e9)
        run.optimizer.step()

    [logged] = beside_ddp(program)
    assert message in logged


def test_a_loop_that_divides_or_drops_every_gradient_reaches_the_tables(beside_ddp):
    def program(run):
        run.loss(0).backward()
        for parameter in run.model.parameters():
            parameter.grad = None
        run.loss(1).backward()
        for parameter in run.model.parameters():
            parameter.grad /= 3
        run.optimizer.step()

    assert beside_ddp(program) == []


def test_tables_still_learn_if_no_optimizer_steps(beside_ddp):
    def program(run):
        for step in range(3):
            run.loss(step).backward()
            for parameter in run.model.parameters():
                parameter.data -= RATE * parameter.grad
                parameter.grad = None

    [logged] = beside_ddp(program)
    assert "updated by every backward pass" in logged


def test_another_models_step_leaves_the_tables_waiting(beside_ddp):
    def program(run):
        other = torch.optim.SGD(nn.Linear(1, 1).parameters(), 1)
        for step in range(2):
            run.loss(step).backward()
            other.step()
        run.optimizer.step()

    assert beside_ddp(program) == []
