"""DTensors are saved as they are held, and load however they are to be held next."""

import itertools
import re
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import gradwire as gw
from gradwire.storage import tensor_file
from tests.state.checkpoint.sharded import build, gloo, mesh, train, whole
from tests.state.checkpoint.support import assert_identical
from tests.support.jobs import gradwire_run, write_script
from tests.support.pool import shared_pool
from tests.support.requirements import ROOT

FORMS = ["rows", "columns", "plain", "gradwire"]


def save_each(folder, forms, step=2, **options):
    """Training goes on beside each save."""
    finals = {}
    with gloo(folder):
        for form in forms:
            state = build(form, **options)
            train(state, step)
            with mock.patch.object(DTensor, "redistribute", side_effect=AssertionError("gathered")):
                state.save(folder / form, background=True)
            finals[form] = train(state, 4)
            state.wait()
    return finals


def resume_each(folder, saved_forms, forms, **options):
    finals = {}
    with gloo(folder):
        for saved, form in itertools.product(saved_forms, forms):
            state = build(form, seed=1, **options)
            with mock.patch.object(DTensor, "redistribute", side_effect=AssertionError("gathered")):
                assert state.load(folder / saved)
            finals[saved, form] = train(state, 4)
    return finals


def assert_as_one_process(by_rank, **options):
    expected = train(build("plain", **options), 4)
    for finals in by_rank:
        torch.testing.assert_close(finals, dict.fromkeys(finals, expected), rtol=0, atol=1e-9)


def test_any_form_resumes_as_any_other_and_as_itself_bit_for_bit(tmp_path):
    pool = shared_pool(2)
    undisturbed = pool.run(save_each, tmp_path, FORMS)
    resumed = pool.run(resume_each, tmp_path, FORMS, FORMS)
    assert_as_one_process(resumed)
    for form in FORMS:
        assert_identical(resumed[1][form, form], undisturbed[1][form])
    alone = build("plain", seed=1)
    assert alone.load(tmp_path / "columns")
    assert_as_one_process([{"alone": train(alone, 4)}])


@pytest.mark.slow
def test_other_sizes_and_meshes_match_one_process(tmp_path):
    grids = ["hybrid", "tensor parallel"]
    shared_pool(2).run(save_each, tmp_path, ["rows"])
    shared_pool(4).run(save_each, tmp_path, grids)
    assert_as_one_process(shared_pool(4).run(resume_each, tmp_path, ["rows", *grids], ["rows", *grids]))
    assert_as_one_process(shared_pool(2).run(resume_each, tmp_path, grids, ["rows", "columns", "plain"]))
    files = (tmp_path / "hybrid").glob("*/model.*.safetensors")
    stored = [tensor for file in files for name, tensor in load_file(file).items() if name != "seed"]
    assert sum(map(torch.numel, stored)) == sum(map(torch.numel, build("plain").model.parameters()))


class Damped(torch.optim.SGD):
    """Has state of another shape than its parameter's, as factored optimizers do."""

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            damping = self.state[parameter].setdefault("damping", parameter.new_ones(2))
            assert isinstance(damping, DTensor) == isinstance(parameter, DTensor)
            parameter.grad.mul_(damping.mul_(0.5).sum().item())
        super().step()


@pytest.mark.parametrize(("step", "optimizer"), [(0, torch.optim.Adam), (2, Damped)])
def test_an_optimizer_with_no_state_yet_or_with_state_of_other_shapes(tmp_path, step, optimizer):
    pool, forms = shared_pool(2), ["rows", "plain"]
    pool.run(save_each, tmp_path, forms, step, optimizer=optimizer)
    resumed = pool.run(resume_each, tmp_path, forms, forms, optimizer=optimizer)
    assert_as_one_process(resumed, optimizer=optimizer)


def test_a_worker_whose_share_is_unchanged_reads_only_its_own_files(tmp_path):
    def files_read():
        with mock.patch.object(tensor_file, "read", wraps=tensor_file.read) as read:
            resume_each(tmp_path, ["rows"], ["rows"])
        return {call.args[0].name.split(".")[1] for call in read.call_args_list}

    shared_pool(2).run(save_each, tmp_path, ["rows"])
    assert shared_pool(2).run(files_read) == [{"worker-0"}, {"worker-1"}]


@pytest.mark.slow
def test_the_pages_program_outlives_a_worker_and_matches_one_process(tmp_path, monkeypatch):
    (program,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/fsdp2.md").read_text(), re.DOTALL)
    die_once = """
    print("ended", state.epoch, flush=True)
    if (state.epoch, gw.rank()) == (2, 1):
        state.wait()
        __import__("os").abort()
print("""
    script = write_script(tmp_path, program.replace("\nprint(", die_once))
    outcome = gradwire_run("-n", 2, "--max-restarts", 1, script, cwd=tmp_path).succeeded()
    assert outcome.lines(1) == ["ended 1", "ended 2", "ended 3", "3"], outcome

    (tmp_path / "alone").mkdir()
    monkeypatch.chdir(tmp_path / "alone")
    exec(re.sub(r"(?m)^(gw.init_process_group|mesh = |fully_shard).*", "", program), names := {})
    expected = {name: tensor.clone() for name, tensor in names["model"].state_dict().items()}
    assert gw.State(model=names["model"]).load(tmp_path / "run")
    torch.testing.assert_close(dict(names["model"].state_dict()), expected)


class Average:
    def __init__(self, tensor):
        self.tensor = tensor

    def state_dict(self):
        return {"averages": [self.tensor]}

    def load_state_dict(self, state):
        (self.tensor,) = state["averages"]


def test_dtensors_in_values_and_other_objects_take_the_placement_that_they_have_now(tmp_path):
    tensors = [torch.arange(15.0).view(3, 5), torch.zeros(1, 3), torch.arange(1 << 19).view(2, -1) * 0]

    def make(placement, offset):
        grid = mesh(2)
        spread = [distribute_tensor(tensor + offset, grid, [placement]) for tensor in tensors]
        first, second = (nn.Parameter(spread[0] + step) for step in (1, 2))
        return gw.State(first=first, second=second, nest={"list": spread}, average=Average(spread[0].clone()))

    def check():
        placements = [Shard(0), Shard(1), Replicate()]
        with gloo(tmp_path):
            for before, after in itertools.product(placements, placements):
                make(before, 0).save(tmp_path / "run", keep=1)
                state = make(after, 9)
                parameters = [state.first, state.second]
                state.load(tmp_path / "run")
                loaded = [*parameters, state.average.tensor, *state.nest["list"]]
                assert {tensor.placements for tensor in loaded} == {(after,)}
                expected = [tensors[0] + 1, tensors[0] + 2, tensors[0], *tensors]
                assert_identical([whole(tensor.detach()) for tensor in loaded], expected)
            make(Shard(1), 0).save(tmp_path / "run")

    shared_pool(2).run(check)
    alone = gw.State()
    alone.load(tmp_path / "run")
    assert_identical(alone.nest["list"], tensors)


def test_what_cannot_be_right_is_refused_with_the_reason(tmp_path):
    def check():
        with gloo(tmp_path):
            grid, state = mesh(2), build("rows")
            with pytest.raises(gw.UsageError, match=r"cannot save x: .*no final values"):
                gw.State(x=DTensor.from_local(torch.ones(2), grid, [Partial()])).save(tmp_path / "run")
            odd = DTensor.from_local(torch.ones(1 + 2 * gw.rank()), grid, [Shard(0)], shape=(4,), stride=(1,))
            with pytest.raises(gw.UsageError, match=r"local part of \(1,\), where .* mean \(2,\)"):
                gw.State(x=odd).save(tmp_path / "run")
            with pytest.raises(gw.UsageError, match="cannot commit the part 'model', which holds DTensors"):
                gw.elastic(print)(state)
            state.save(tmp_path / "run")
            other = build("rows", seed=1)
            other.model[4].bias = nn.Parameter(distribute_tensor(torch.ones(2), grid, [Shard(0)]))
            with pytest.raises(gw.UsageError, match=r"4\.bias was saved with the shape \(1,\), not \(2,\)"):
                other.load(tmp_path / "run")
            assert other.model.seed == 1
            with pytest.raises(gw.UsageError, match="meta device"):
                gw.State(model=build("rows").model.to("meta")).load(tmp_path / "run")
            with pytest.raises(gw.UsageError, match="sharded must be saved with them"):
                gw.skip_frozen(state.model.requires_grad_(False))

    shared_pool(2).run(check)
