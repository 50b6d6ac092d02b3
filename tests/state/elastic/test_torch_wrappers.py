"""DDP, FSDP2 and Accelerate inside `gw.elastic`. The reference is the same program with no fault."""

import contextlib
import os
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradwire as gw
from gradwire.backend import group as backend
from gradwire.backend import nccl
from gradwire.collectives import world
from gradwire.collectives.gpu import await_gpu_results
from gradwire.runtime import torch_compat
from gradwire.state import dtensors
from tests.backend.support import default_group
from tests.state.elastic.training import Faults
from tests.support.jobs import wait_until
from tests.support.pool import Pool
from tests.support.requirements import ROOT

BATCHES = 12
# Two batches make a step. Faults strike before and after DDP rebuilds its buckets, and in mid-accumulation.
FAULTS = [
    ("error", 1, 1, "backward"),
    ("error", 0, 2, "forward"),
    ("error", 2, 5, "backward"),
    ("error", 0, 7, "evaluation"),
    ("error", 1, 8, "confirm"),
    ("error", 2, 11, "transfer"),
]
STARTS = [0, 1, 2, 5, 7, 9, 11]


@pytest.fixture(scope="module")
def pool():
    """Among three ranks, Gloo's sums depend on where a value lies in its bucket."""
    with Pool(3, max_restarts=1, env={"GRADWIRE_TRANSPORT": "gloo"}) as workers:
        yield workers


class Net(nn.Module):
    def __init__(self, injected, branches):
        super().__init__()
        self.injected, self.branches = injected, branches
        self.first = nn.Sequential(nn.Linear(5, 37), nn.BatchNorm1d(37), nn.Dropout(0.2), nn.Tanh())
        self.second, self.last = nn.Linear(37, 37), nn.Linear(37, 1)

    def forward(self, x, batch):
        hidden = self.first(x)
        self.injected.reach("forward")
        if not self.branches or batch % 4 > 1:
            hidden = self.second(hidden).tanh()
        if hidden.requires_grad:
            hidden.register_hook(lambda _: self.injected.reach("backward"))
        return self.last(hidden)


def wrap(model, form):
    from torch.distributed.fsdp import fully_shard

    if form in ("fsdp", "hybrid"):
        shape, names = ((3,), ("shards",)) if form == "fsdp" else ((3, 1), ("copies", "shards"))
        mesh = dist.init_device_mesh("cpu", shape, mesh_dim_names=names)
        for layer in (model.first, model.second, model.last, model):
            fully_shard(layer, mesh=mesh)
        return model
    options = {
        "views": "gradient_as_bucket_view",
        "unused": "find_unused_parameters",
        "static": "static_graph",
    }
    wrapper = DistributedDataParallel(
        model, bucket_cap_mb=1e-3, **{options[form]: True} if form in options else {}
    )
    if form == "hook":
        wrapper.register_comm_hook(None, gw.ddp_hook)
    return wrapper


@contextlib.contextmanager
def reducing(model, form, is_last):
    if form in ("fsdp", "hybrid"):
        model.set_requires_gradient_sync(is_last or form == "hybrid")
        model.set_requires_all_reduce(is_last)
    with (
        model.no_sync()
        if form not in ("fsdp", "hybrid", "static") and not is_last
        else contextlib.nullcontext()
    ):
        yield


def local_state(model):
    return {
        name: tensor.to_local() if dtensors.is_dtensor(tensor) else tensor
        for name, tensor in model.state_dict().items()
    }


@default_group()
def train(folder, form, faults=()):
    folder.mkdir(exist_ok=True)
    torch.manual_seed(0)
    injected = Faults(folder, faults)
    bare = Net(injected, branches=form == "unused")
    model = wrap(bare, form)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    pair, starts = dist.new_group([0, 2]), []
    torch.manual_seed(gw.rank())
    state = gw.State(model=bare, optimizer=optimizer, batch=0, total=torch.zeros(1))
    state.load(folder / "run")
    start = backend.ProcessGroup._start

    def start_or_fail(*args):
        injected.reach("transfer")
        return start(*args)

    @gw.elastic
    def loop(state):
        starts.append(state.batch)
        inner = dist.new_group()
        while state.batch < BATCHES:
            injected.batch, is_last, x = state.batch, state.batch % 2 == 1, torch.randn(6, 5)
            if not is_last:
                optimizer.zero_grad()
            with reducing(model, form, is_last):
                loss = (model(x, state.batch) - x.sum(1, keepdim=True)).square().mean()
                loss.backward()
            if is_last:
                optimizer.step()
            state.total += loss.detach()
            dist.all_reduce(state.total, dist.ReduceOp.AVG, inner)
            if gw.rank() != 1:
                dist.all_reduce(state.total, dist.ReduceOp.MAX, pair)
            if state.batch % 4 == 3:
                with torch.no_grad():  # DDP's next pass then leaves the buffers alone
                    model.eval()(x, state.batch)
                injected.reach("evaluation")
                model.train()
            state.batch += 1
            state.commit()

    with injected.armed(), mock.patch.object(backend.ProcessGroup, "_start", start_or_fail):
        loop(state)
    return local_state(bare) | {"total": state.total}, starts


def assert_identical(results, expected):
    torch.testing.assert_close([each[0] for each in results], [each[0] for each in expected], rtol=0, atol=0)


@pytest.mark.parametrize(
    "form",
    ["views", "fsdp"]
    + [pytest.param(form, marks=pytest.mark.slow) for form in ("unused", "static", "hook", "hybrid")],
)
def test_a_rollback_at_any_point_changes_no_bit(pool, tmp_path, form):
    faults = FAULTS[form == "static" :]
    results = pool.run(train, tmp_path / "rough", form, faults)
    assert_identical(results, pool.run(train, tmp_path / "calm", form))
    assert results[0][1] == [start for start in STARTS if (form, start) != ("static", 1)]


def train_until_stopped(folder, form):
    """The request comes in mid-accumulation."""
    injected = mock.patch.object(
        type(world.current().member), "stop_requested", property(lambda member: (member.step or 0) >= 3)
    )
    with injected, mock.patch.object(world.current().member, "exit_stopped", side_effect=KeyboardInterrupt):
        world.current().member.step = 0
        with pytest.raises(KeyboardInterrupt):
            train(folder, form)


def test_a_stop_waits_for_the_step_of_a_sharded_model(pool, tmp_path):
    pool.run(train_until_stopped, tmp_path / "stopped", "fsdp")
    results = pool.run(train, tmp_path / "stopped", "fsdp")
    assert results[0][1] == [4]
    assert_identical(results, pool.run(train, tmp_path / "calm", "fsdp"))


def test_a_hook_whose_state_would_not_roll_back_is_refused(pool):
    def run():
        from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power

        with default_group():
            model = DistributedDataParallel(nn.Linear(2, 2))
            model.register_comm_hook(power.PowerSGDState(None), power.powerSGD_hook)
            with pytest.raises(gw.UsageError, match="cannot roll back the PowerSGDState"):
                gw.elastic(print)(gw.State(model=model))

    pool.run(run)


def test_each_generation_has_its_own_nccl_and_a_loss_aborts_it(pool):
    """There is no GPU, so the backends are mocks."""

    def run():
        made = []

        @gw.elastic
        def loop(state):
            if len(made) == 1:
                gw.barrier()
                with mock.patch.object(world.current().member, "disruption", "worker 7 is gone"):
                    wait_until(lambda: made[0].abort.called, "the abort")
                with pytest.raises(gw.PeerError, match="aborted: worker 7 is gone"):
                    await_gpu_results()
                dist.group.WORLD.allreduce([mock.Mock(torch.Tensor, is_cuda=True)])
            dist.group.WORLD.allreduce([mock.Mock(torch.Tensor, is_cuda=True)])

        with (
            mock.patch.object(nccl, "is_available", return_value=True),
            mock.patch.object(torch_compat, "add_nccl", lambda *_: made.append(mock.Mock()) or made[-1]),
            mock.patch.object(torch_compat, "has_nccl_failed", return_value=False),
            default_group(),
        ):
            loop(gw.State())
        return [(each.allreduce.call_count, each.abort.call_count, each.shutdown.call_count) for each in made]

    assert pool.run(run) == [[(0, 1, 0), (1, 0, 1)]] * 3


def run_the_pages_program(index, folder, kills):
    """With a worker killed at each (rank, commit), and then with none. Gives the weights of both runs."""
    program = re.findall(r"```python\n(.*?)```", (ROOT / "docs/elastic-ddp.md").read_text(), re.S)[index]
    program = program.replace(
        "            state.commit()", "            maybe_die()\n            state.commit()"
    )

    def run(name, kills):
        def maybe_die():
            step = world.current().member.step
            if (gw.rank(), step) in kills and not (marker := Path(f"killed at {step}")).exists():
                marker.touch()
                os.kill(os.getpid(), 9)

        (folder / name).mkdir(exist_ok=True)
        os.chdir(folder / name)
        exec(
            program.replace("torch.manual_seed", "torch.distributed.barrier()\ntorch.manual_seed"),
            names := locals(),
        )
        return local_state(names["model"])

    return run("rough", kills), run("calm", [])


def run_job(*args, **options):
    environment = {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    return gw.run(run_the_pages_program, args, env=environment, **options)


@pytest.mark.slow
@pytest.mark.parametrize("index", [0, 1], ids=["DDP", "FSDP2"])
def test_the_pages_program_ends_with_the_same_bits_after_a_replacement(tmp_path, index):
    for rough, calm in run_job(index, tmp_path, [(0, 14)], workers=2, max_restarts=1):
        torch.testing.assert_close(rough, calm, rtol=0, atol=0)
    assert (tmp_path / "rough/killed at 14").exists()


@pytest.mark.slow
def test_the_pages_accelerate_loop_takes_a_replacement_and_then_shrinks(tmp_path):
    """Both in mid-accumulation. The calm run is then one process's."""
    ((rough, calm),) = run_job(2, tmp_path, [(1, 4), (0, 15)], workers=2, max_restarts=1, min_workers=1)
    torch.testing.assert_close(list(rough.values()), list(calm.values()), rtol=1e-4, atol=1e-5)
    assert len(list((tmp_path / "rough").iterdir())) == 2
