"""Training on CUDA, against one process on the same device."""

import copy
import os
import signal
import time
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

import gradwire as gw
from gradwire.collectives.transports.nccl import NcclTransport
from tests.optim import test_optimizer as loops
from tests.optim.reference import adam, batch, both, large_mlp, loss_of, mlp, share, simple_step
from tests.support.gpus import OVER_LOOPBACK, nccl_pool, one_gpu_pool, pose_as_a_host
from tests.support.pool import Pool
from tests.support.requirements import ROOT

pytestmark = pytest.mark.gpu
either_way = pytest.mark.parametrize("shard", [False, True], ids=["whole", "sharded"])


@pytest.fixture(params=[nccl_pool, one_gpu_pool], ids=["nccl", "one gpu"])
def pool(request):
    return request.param()


def on_gpu(make_model):
    return lambda: make_model().to(gw.device())


def assert_matches(model, alone, tolerance=1e-9):
    assert_close(model.state_dict(), alone.state_dict(), rtol=tolerance, atol=tolerance)
    for parameter in model.parameters():
        assert (gw.allgather(parameter.detach()[None]) == parameter).all()


def compare(step=simple_step, make_model=large_mlp, make_optimizer=adam, tolerance=1e-9, **options):
    job, reference = both(on_gpu(make_model), make_optimizer, **options)
    for number in range(3):
        x = batch(number).to(gw.device())
        step(*job, share(x))
        step(*reference, x)
    assert_matches(job[0], reference[0], tolerance)
    return job[1], reference[1]


def on_a_busy_stream(model, optimizer, x):
    stream = torch.cuda.Stream(gw.device())
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        simple_step(model, optimizer, x)
    torch.cuda.current_stream().wait_stream(stream)


@either_way
@pytest.mark.parametrize(
    "step",
    [
        *(simple_step, on_a_busy_stream, loops.accumulate, loops.only_no_sync, loops.clip, loops.by_hand),
        *(loops.with_closure, loops.checkpointed, loops.after_a_failed_backward, loops.replaced_data),
    ],
)
def test_training_loops(pool, step, shard):
    pool.run(lambda: compare(step, shard=shard, bucket_bytes=100) and None)


@either_way
def test_every_torch_optimizer_with_its_state(pool, shard):
    def check():
        for make in [*loops.OPTIMIZERS, partial(optim.Adam, capturable=True)]:
            optimizer, plain = compare(make_model=mlp, make_optimizer=make, shard=shard)
            optimizer.consolidate()
            assert_close(optimizer.state_dict()["state"], plain.state_dict()["state"], check_device=False)

    pool.run(check)


@either_way
def test_compression_sparse_gradients_and_a_model_partly_on_the_cpu(pool, shard):
    def lookup(model, optimizer, x):
        optimizer.zero_grad()
        model((x.abs() * 5).long()).sin().mean().backward()
        optimizer.step()

    def across_devices(model, optimizer, x):
        optimizer.zero_grad()
        model[1:](model[0](x.cpu()).to(x.device)).square().mean().backward()
        optimizer.step()

    def check():
        sgd = partial(optim.SGD, lr=0.01)
        for compression in ("fp16", "bf16"):
            compare(make_optimizer=sgd, tolerance=1e-3, compression=compression, shard=shard)
        compare(lookup, lambda: nn.Embedding(30, 4, sparse=True), optim.SparseAdam, shard=shard)
        job, reference = both(lambda: nn.Sequential(nn.Linear(6, 6), on_gpu(large_mlp)()), shard=shard)
        for number in range(3):
            across_devices(*job, share(batch(number).to(gw.device())))
            across_devices(*reference, batch(number).to(gw.device()))
        assert_matches(job[0], reference[0])

    pool.run(check)


@either_way
@pytest.mark.parametrize("fused", [False, True])
def test_ranks_skip_an_overflow_together(pool, shard, fused):
    def check():
        torch.manual_seed(0)
        model = on_gpu(mlp)()
        alone = copy.deepcopy(model)
        inner = optim.SGD(model.parameters(), 0.1, fused=fused)
        optimizer = gw.DistributedOptimizer(inner, model, shard=shard)
        plain, scaler = optim.SGD(alone.parameters(), 0.1), torch.amp.GradScaler(init_scale=256.0)
        for step in range(3):
            x = batch(step).float().to(gw.device())
            model.zero_grad()
            with torch.autocast("cuda", torch.float16):
                loss = loss_of(model, share(x))
            if step == 1 and gw.rank() == 1:
                loss = loss + model[0].weight[0, 0] * torch.inf  # reaches only rank 0's slice
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            if step != 1:
                simple_step(alone, plain, x)
        assert scaler.get_scale() == 128
        assert_matches(model, alone, 1e-3)

    pool.run(check)


@either_way
def test_a_rank_without_batches_keeps_updating(pool, shard):
    def check():
        (model, optimizer), (alone, plain) = both(on_gpu(large_mlp), shard=shard)
        with optimizer.join():
            for step in range(3 * gw.rank()):
                simple_step(model, optimizer, batch(step).to(gw.device()))
        for step in range(3):
            simple_step(alone, plain, batch(step).to(gw.device()))
        assert_matches(model, alone)

    pool.run(check)


class Delay(torch.autograd.Function):
    """In backward, keeps the GPU busy while the CPU runs ahead."""

    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        torch.cuda._sleep(200_000_000)
        return gradient


@pytest.mark.parametrize("race", ["a view that backward still reads", "a gradient from another stream"])
def test_a_bucket_waits_for_every_kernel_that_uses_its_gradients(pool, race):
    def check():
        size, side = 1 << 21, torch.cuda.Stream()
        model = nn.ParameterList(torch.zeros(1, size, device=gw.device()) for _ in range(3))
        bucket_bytes = 4 * size * (1 + ("stream" in race))
        optimizer = gw.DistributedOptimizer(
            optim.SGD(model.parameters(), 1), model, bucket_bytes=bucket_bytes, overlap=True
        )
        first, second, third = model
        slope = torch.full([size], gw.rank() + 1.0, device=gw.device())
        torch.cuda.synchronize()
        if "view" in race:
            # Were the reduced gradient read in place of this rank's, the mean would be 2.25 and not 2.5.
            total = Delay.apply((first + second).view(-1) * slope) + third.view(-1)
        else:
            total = (first + second).view(-1) * slope
            with torch.cuda.stream(side):
                aside = Delay.apply(third.view(-1) * 1)
            torch.cuda.current_stream().wait_stream(side)
            total = total + aside
        (total * slope).sum().backward()
        optimizer.step()
        return [parameter.unique().tolist() for parameter in model]

    assert pool.run(check) == [[[-2.5], [-2.5], [-1.5]]] * 2


def test_uneven_shards_take_no_generic_exchange():
    def check():
        with mock.patch.object(NcclTransport, "_start", side_effect=AssertionError):
            total = gw.reducescatter(torch.arange(5.0, device=gw.device()), "sum")
            return gw.allgather(total).tolist()

    assert nccl_pool().run(check) == [[0, 2, 4, 6, 8]] * 2


def test_overlapping_groups_in_opposite_orders_do_not_deadlock():
    def check():
        groups = [gw.new_group(ranks) for ranks in ([0, 1], [1, 2], [0, 2])]
        mine = [group for group in groups if gw.rank() in group.ranks]
        for _ in range(5):
            ones = torch.ones(1 << 16, device=gw.device())
            order = mine if gw.rank() else mine[::-1]
            futures = [gw.allreduce_async(ones, "sum", group=group) for group in order]
            assert all((future.wait() == 2).all() for future in futures)

    nccl_pool(3).run(check)


def test_a_peer_that_dies_under_a_running_kernel_is_an_error():
    def check():
        tensor = torch.ones(1 << 26, device=gw.device())
        gw.allreduce_(tensor)
        torch.cuda.synchronize()
        if gw.rank() == 1:
            torch.cuda._sleep(4_000_000_000)  # keeps its half of the next allreduce from starting
        gw.allreduce_(tensor)
        if gw.rank() == 1:
            os._exit(1)
        started = time.monotonic()
        torch.cuda.synchronize()
        with pytest.raises(gw.PeerError):
            gw.allreduce_(tensor)
        return time.monotonic() - started

    with nccl_pool(make=Pool) as pool:
        assert pool.outcomes(check)[0] < 10


def train_with_a_slow_gpu(folder, kills):
    """`kills` maps a step to "before" or "after" its commit. Rank 1's GPU lags behind its script there."""
    pose_as_a_host()
    torch.manual_seed(0)
    model = on_gpu(large_mlp)().double()
    optimizer = gw.DistributedOptimizer(optim.SGD(model.parameters(), 0.01, momentum=0.9), model)
    batches = [batch(step).to(gw.device()) for step in range(6)]

    def is_doomed(step):
        return gw.rank() == 1 and step in kills and not (folder / str(step)).exists()

    def reach(step, phase):
        if is_doomed(step) and kills[step] == phase:
            (folder / str(step)).touch()
            os.kill(os.getpid(), signal.SIGKILL)

    @gw.elastic
    def loop(state):
        for step in range(state.step, len(batches)):
            if is_doomed(step):
                torch.cuda._sleep(3_000_000_000)
            simple_step(model, optimizer, share(batches[step]))
            reach(step, "before")
            state.step += 1
            state.commit()
            reach(step, "after")

    loop(gw.State(model=model, optimizer=optimizer, step=0))
    return {name: tensor.cpu() for name, tensor in model.state_dict().items()}


def test_recovery_over_nccl_keeps_nothing_from_an_unfinished_kernel(tmp_path):
    env = {"PYTHONPATH": str(ROOT), "GRADWIRE_TRANSPORT": "nccl", **OVER_LOOPBACK}
    kills = {2: "before", 4: "after"}
    rough = gw.run(train_with_a_slow_gpu, (tmp_path, kills), workers=2, max_restarts=2, env=env)
    assert len(list(tmp_path.iterdir())) == len(kills)
    assert_close(rough, gw.run(train_with_a_slow_gpu, (tmp_path, {}), workers=2, env=env), rtol=0, atol=0)
