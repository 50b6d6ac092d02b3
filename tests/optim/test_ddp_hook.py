import os
import re
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradwire as gw
from gradwire.optim import ddp_hook
from tests.support.jobs import run_command
from tests.support.pool import shared_pool
from tests.support.requirements import ROOT


@contextmanager
def torch_group(path, rank=None):
    gw.shutdown()
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        store = dist.FileStore(str(path), gw.size())
        dist.init_process_group(
            "gloo", store=store, rank=gw.rank() if rank is None else rank, world_size=gw.size()
        )
        try:
            yield
            dist.barrier()
        finally:
            dist.destroy_process_group()


def train(hook, *, device="cpu", steps=4, unused=False, accumulate=False, join=False, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 300), nn.Tanh(), nn.Linear(300, 300), nn.Tanh(), nn.Linear(300, 1))
    if unused:
        model.spare = nn.Parameter(torch.ones(100000))
    model = DistributedDataParallel(model.to(device), bucket_cap_mb=0.1, **options)
    if hook:
        model.register_comm_hook(options.get("process_group"), gw.ddp_hook)
    optimizer = torch.optim.Adam(model.parameters())
    torch.manual_seed(dist.get_rank())
    with model.join(enable=join):
        for _ in range(steps + join * dist.get_rank()):
            optimizer.zero_grad()
            if accumulate:
                with model.no_sync():
                    model(torch.randn(4, 8, device=device)).sum().backward()
            model(torch.randn(4, 8, device=device)).square().mean().backward()
            optimizer.step()
    return model.state_dict()


@contextmanager
def only_gradwire():
    with mock.patch.object(ddp_hook, "allreduce_hook", side_effect=AssertionError("fell back to torch")):
        yield


@pytest.mark.parametrize("overlap", [False, True])
def test_results_are_ddps_to_the_bit(tmp_path, overlap):
    unused = {"unused": True, "find_unused_parameters": True}
    variants = [
        {},
        {"gradient_as_bucket_view": True, "static_graph": True},
        {"accumulate": True},
        {"join": True},
        unused,
        {**unused, "skip_all_reduce_unused_params": True},
    ]

    def case():
        with (
            torch_group(tmp_path / "store"),
            only_gradwire(),
            mock.patch.object(ddp_hook, "overlap_pays", lambda *_: overlap),
        ):
            for options in variants:
                torch.testing.assert_close(train(True, **options), train(False, **options), rtol=0, atol=0)

    shared_pool(2).run(case)


def test_sparse_gradients_and_a_subgroup(tmp_path):
    def case():
        with torch_group(tmp_path / "store"), only_gradwire():
            model = DistributedDataParallel(nn.Embedding(4, 1, sparse=True))
            model.register_comm_hook(None, gw.ddp_hook)
            (3 * model(torch.tensor([0, gw.rank() + 1]))).sum().backward()
            assert model.module.weight.grad.to_dense().flatten().tolist() == [3, 1, 1, 1]
            pair = dist.new_group([0, 2])
            if gw.rank() != 1:
                torch.testing.assert_close(train(True, process_group=pair), train(False, process_group=pair))

    shared_pool(3).run(case)


def test_ranks_that_are_not_gradwires_stay_with_torch(tmp_path):
    def case():
        with (
            torch_group(tmp_path / "store", 1 - gw.rank()),
            mock.patch.object(ddp_hook.logger, "warning") as warning,
        ):
            torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)
            assert warning.call_count == 1
        gw.shutdown()

    shared_pool(2).run(case)


def test_a_lost_peer_fails_backward(tmp_path):
    def case():
        with torch_group(tmp_path / "store"):
            model = DistributedDataParallel(nn.Linear(1, 1))
            model.register_comm_hook(None, gw.ddp_hook)
            for _ in range(2):
                model(torch.ones(1)).backward()
            loss = model(torch.ones(1))
            if gw.rank() == 0:
                with pytest.raises(gw.PeerError, match="worker 1"):
                    loss.backward()
            gw.shutdown()

    shared_pool(2).run(case)


@pytest.mark.gpu
def test_on_gpus(tmp_path):
    def case():
        with torch_group(tmp_path / "store"), only_gradwire():
            torch.testing.assert_close(train(True, device=gw.device()), train(False, device=gw.device()))

    shared_pool(2).run(case)


@pytest.mark.slow
def test_the_manuals_program_runs_under_torchrun(tmp_path):
    program, session = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs/ddp.md").read_text(), re.DOTALL)[2:4]
    command, *output = session.splitlines()
    (tmp_path / "train.py").write_text(program)
    variables = {"GLOO_SOCKET_IFNAME": "lo", "PET_LOCAL_ADDR": "127.0.0.1", "GRADWIRE_LOG_LEVEL": "INFO"}
    outcome = run_command(command.removeprefix("$ ").split(), cwd=tmp_path, env=variables).succeeded()
    assert outcome.stdout.splitlines() == output and "travel over shm" in outcome.stderr
