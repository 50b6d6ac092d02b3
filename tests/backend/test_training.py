"""torch's own training tools give on gradwire what they give on Gloo."""

import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradwire.collectives.negotiation.engine import GroupEngine
from tests.backend.support import SIZE, drawn, gloo, on_workers
from tests.support.jobs import run_command, write_script
from tests.support.requirements import ROOT


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(16, 32), nn.BatchNorm1d(32), nn.Tanh(), nn.Linear(32, 32), nn.Linear(32, 2)
    )


def train(model, optimizer=None, steps=4):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for step in range(steps):
        optimizer.zero_grad()
        model(drawn(step * SIZE + dist.get_rank(), (8, 16))).square().mean().backward()
        optimizer.step()
    return [parameter.detach() for parameter in model.parameters()]


def ddp(group, bucket_cap_mb=0.001, **options):
    return DistributedDataParallel(network(), process_group=group, bucket_cap_mb=bucket_cap_mb, **options)


def plain(group):
    return train(ddp(group))


def bucket_views_and_unused_parameters(group):
    return train(ddp(group, gradient_as_bucket_view=True, find_unused_parameters=True))


def static_graph(group):
    return train(ddp(group, static_graph=True))


def uneven_inputs(group):
    with (model := ddp(group)).join():
        weights = train(model, steps=2 + dist.get_rank())
    return weights


def sparse_gradients(group):
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Embedding(9, 2, sparse=True), process_group=group)
    model(drawn(dist.get_rank(), (3,), torch.int64) + 4).square().sum().backward()
    return model.module.weight.grad.to_dense()


def fp16_hook(group):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    (model := ddp(group)).register_comm_hook(group, fp16_compress_hook)
    return train(model)


def power_sgd(group, bucket_cap_mb=25):
    from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook

    state = PowerSGDState(group, matrix_approximation_rank=2, start_powerSGD_iter=2)
    (model := ddp(group, bucket_cap_mb)).register_comm_hook(state, powerSGD_hook)
    return train(model, steps=6)


def post_local_sgd(group):
    from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import (
        PostLocalSGDState,
        post_localSGD_hook,
    )
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
    from torch.distributed.optim import PostLocalSGDOptimizer

    subgroup, _ = dist.new_subgroups_by_enumeration([[0, 1], [2]], backend=dist.get_backend(group))
    (model := ddp(group)).register_comm_hook(PostLocalSGDState(group, subgroup, 2), post_localSGD_hook)
    averager = PeriodicModelAverager(period=2, warmup_steps=2, process_group=group)
    return train(
        model, PostLocalSGDOptimizer(torch.optim.SGD(model.parameters(), lr=0.05), averager), steps=6
    )


def zero_redundancy(group):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = ddp(group)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, group, lr=0.05, momentum=0.9)
    weights = train(model, optimizer)
    optimizer.consolidate_state_dict()
    return weights, optimizer.state_dict()["state"] if dist.get_rank() == 0 else None


def sharded(mesh):
    from torch.distributed.fsdp import fully_shard

    model = network()
    for part in (model[0], model[3], model):
        fully_shard(part, mesh=mesh)
    return model


def fsdp2(group):
    return [weight.full_tensor() for weight in train(sharded(dist.DeviceMesh.from_group(group, "cpu")))]


@pytest.mark.parametrize(
    "program",
    [
        plain,
        bucket_views_and_unused_parameters,
        static_graph,
        uneven_inputs,
        sparse_gradients,
        fp16_hook,
        power_sgd,
        post_local_sgd,
        zero_redundancy,
        fsdp2,
    ],
)
@on_workers
def test_equal_to_gloo(program):
    # Three terms may be added in another order, and Gloo rounds half floats after each.
    tolerance = 1e-3 if program is fp16_hook else 1e-5
    torch.testing.assert_close(program(dist.group.WORLD), program(gloo()), rtol=0, atol=tolerance)


@on_workers
def test_power_sgd_with_several_buckets_pairs_the_calls_of_its_callbacks():
    weights = power_sgd(dist.group.WORLD, bucket_cap_mb=0.001)
    dist.all_gather_object(everyones := [None] * SIZE, weights)
    for theirs in (*everyones, power_sgd(dist.group.WORLD, bucket_cap_mb=0.001)):
        torch.testing.assert_close(theirs, weights, rtol=0, atol=0)


@on_workers
def test_device_meshes_and_fsdp2s_own_divisor():
    expected = fsdp2(gloo())
    for shape in ((1, SIZE), (SIZE, 1)):
        model = sharded(dist.init_device_mesh("cpu", shape, mesh_dim_names=("copies", "shards")))
        torch.testing.assert_close([weight.full_tensor() for weight in train(model)], expected)
    model = sharded(dist.init_device_mesh("cpu", (SIZE,)))
    for part in (model[0], model[3], model):
        part.set_gradient_divide_factor(2 * SIZE)  # sent as PREMUL_SUM
    weights = train(model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9))
    torch.testing.assert_close([weight.full_tensor() for weight in weights], expected)


@on_workers
def test_distributed_checkpoints(tmp_path):
    import torch.distributed.checkpoint as checkpoint

    mesh = dist.init_device_mesh("cpu", (SIZE,))
    model = sharded(mesh)
    weights = [weight.full_tensor() for weight in train(model)]
    checkpoint.save(model.state_dict(), checkpoint_id=tmp_path / "now")
    checkpoint.async_save(model.state_dict(), checkpoint_id=tmp_path / "later").result()
    for name, fresh in (("now", sharded(mesh)), ("later", network())):
        checkpoint.load(fresh.state_dict(), checkpoint_id=tmp_path / name)
        loaded = [each.full_tensor() if name == "now" else each for each in fresh.parameters()]
        torch.testing.assert_close(loaded, weights, rtol=0, atol=0)


@on_workers
def test_functional_collectives_compiled_and_not():
    import torch.distributed._functional_collectives as functional

    def program(x, group):
        gathered = functional.all_gather_tensor(functional.all_reduce(x, "sum", group) + x, 0, group)
        traded = functional.all_to_all_single(gathered * x[0], None, None, group)
        result = functional.reduce_scatter_tensor(traded, "max", 0, group) + 1
        dist.all_reduce(result, group=group)
        return result + functional.broadcast(x, 1, group)

    x = drawn(dist.get_rank(), (2, 3))
    expected = program(x, gloo())
    for version in (program, torch.compile(program, backend="aot_eager", fullgraph=True)):
        assert torch.equal(version(x, dist.group.WORLD), expected)
    torch.compiler.reset()


@on_workers
def test_with_idle_cores_buckets_travel_during_backward():
    with mock.patch.object(GroupEngine, "competes_for_cores", False):
        results = [plain(dist.group.WORLD), power_sgd(dist.group.WORLD, bucket_cap_mb=0.001)]
    with mock.patch.object(GroupEngine, "competes_for_cores", True):
        postponed = [plain(dist.group.WORLD), power_sgd(dist.group.WORLD, bucket_cap_mb=0.001)]
    torch.testing.assert_close(results, postponed, rtol=0, atol=0)


@on_workers
def test_a_postponed_call_runs_even_if_nobody_waits_for_it():
    side, total, weight = gloo(), torch.ones(1), torch.ones(1, requires_grad=True)
    weight.register_hook(lambda _: dist.all_reduce(total, async_op=True) and None)
    dist.barrier()
    with mock.patch.object(GroupEngine, "competes_for_cores", True):
        weight.sum().backward() if dist.get_rank() == 0 else dist.all_reduce(total)
    dist.barrier(side)
    assert dist.get_rank() == 0 or total == SIZE


@pytest.mark.slow
def test_the_manuals_program_runs_under_torchrun(tmp_path):
    program, session = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs/ddp.md").read_text(), re.DOTALL)[:2]
    command, *output = session.splitlines()
    write_script(tmp_path, program, "train.py")
    variables = {"PET_LOCAL_ADDR": "127.0.0.1", "GRADWIRE_LOG_LEVEL": "INFO"}
    outcome = run_command(command.removeprefix("$ ").split(), cwd=tmp_path, env=variables).succeeded()
    assert "gw.init_process_group()" in program and "travel over shm" in outcome.stderr
    assert outcome.stdout.splitlines() == output
