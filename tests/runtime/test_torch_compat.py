"""One test for each of torch's private names. A failure here means that torch has changed that name."""

import re
import warnings
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradwire.runtime import torch_compat as compat
from tests.support.requirements import ROOT


def test_every_name_is_tried_here():
    source = (ROOT / "src/gradwire/runtime/torch_compat.py").read_text()
    names = {
        a or b
        for a, b in re.findall(r"^(?:(?:def|class) ([a-zA-Z]\w*)|([a-zA-Z]\w*)(?::.*)? = )", source, re.M)
    }
    tried = set(re.findall(r"compat\.(\w+)", (ROOT / "tests/runtime/test_torch_compat.py").read_text()))
    assert len(names) > 20 and names - tried == set()


def test_version_grows_with_an_edit_in_place():
    tensor = torch.zeros(2)
    before = compat.version(tensor)
    assert compat.version(tensor) == before < compat.version(tensor.add_(1))


def test_sparse_parts_of_an_uncoalesced_tensor_are_its_own_memory():
    tensor = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (2,), check_invariants=True)
    compat.sparse_values(tensor).mul_(2)
    assert compat.sparse_indices(tensor).tolist() == [[1, 1]] and compat.sparse_count(tensor) == 2
    assert tensor.to_dense().tolist() == [0, 10]


@pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")
@pytest.mark.parametrize("layout", ["strided", "sparse_coo", "sparse_csr", "sparse_csc"])
def test_dense_parts_are_all_of_a_tensors_memory(layout):
    dense = torch.tensor([[0.0, 2.0], [0.0, 0.0]])
    tensor = dense.clone() if layout == "strided" else dense.to_sparse(layout=getattr(torch, layout))
    *indices, values = compat.dense_parts(tensor)
    assert len(indices) == {"strided": 0, "sparse_coo": 1}.get(layout, 2)
    assert all(part.layout is torch.strided for part in (*indices, values))
    values.mul_(3)
    assert torch.equal(tensor.to_dense(), 3 * dense)


def test_flatten_unflatten_and_copy_each():
    sources, targets = [torch.ones(2, 1), torch.zeros(1)], [torch.empty(2, 1), torch.empty(1)]
    flat = compat.flatten(sources)
    compat.copy_each(targets, compat.unflatten(flat + 1, sources))
    assert flat.tolist() == [1, 1, 0] and [target.tolist() for target in targets] == [[[2], [2]], [1]]


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_has_hooks(kind):
    layer = nn.ReLU()
    with getattr(layer, f"register_{kind}_hook")(print):
        assert compat.has_hooks(layer)
    assert not compat.has_hooks(layer)


def test_trees():
    assert compat.tree_leaves({"a": [1, ("b",)]}) == [1, "b"]
    assert compat.tree_map_only(int, str, {"a": [1, (2.0,)]}) == {"a": ["1", (2.0,)]}


def test_shares_storage_sees_a_view():
    tensor = torch.zeros(2)
    assert not compat.shares_storage(tensor)
    view = tensor[1:]
    assert compat.shares_storage(tensor) and compat.shares_storage(view)


def test_after_backward_runs_once_every_gradient_is_there():
    first, last, seen = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1)), []

    def hook(parameter):
        seen.append(compat.is_in_backward())
        compat.after_backward(lambda: seen.append(first.grad.item()))

    last.register_post_accumulate_grad_hook(hook)
    (first * 3 * last).backward()
    assert seen == [True, 3] and not compat.is_in_backward()
    assert list(compat.gradient_hooks(last)) == [hook] and not compat.gradient_hooks(first)


def test_current_autograd_node_tells_an_inner_backward_from_the_scripts():
    inner, outer, nodes = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1)), []
    for parameter in (inner, outer):
        parameter.register_post_accumulate_grad_hook(
            lambda _: compat.after_backward(lambda: nodes.append(compat.current_autograd_node()))
        )
    checkpoint(lambda x: x * inner, outer * 2, use_reentrant=True).backward()
    assert "Checkpoint" in type(nodes[0]).__name__ and nodes[1] is None


def test_batch_norm_is_the_base_of_all():
    assert all(issubclass(kind, compat.BatchNorm) for kind in (nn.BatchNorm2d, nn.SyncBatchNorm))
    assert not issubclass(nn.InstanceNorm1d, compat.BatchNorm)


def test_fills_all_gradients():
    leaf, seen = torch.ones((), requires_grad=True), []
    (doubled := 2 * leaf).register_hook(lambda _: seen.append(compat.fills_all_gradients()))
    doubled.backward(retain_graph=True)
    torch.autograd.grad(doubled, leaf)
    assert seen == [True, False]


def test_uncompiled():
    model = nn.Linear(1, 1)
    assert compat.uncompiled(torch.compile(model, backend="eager")) is model
    assert compat.uncompiled(model) is compat.uncompiled(torch.jit.script(model)) is None


def test_layer_versions_decide_how_a_state_loads():
    layer = nn.BatchNorm1d(2)
    state = layer.state_dict()
    del state["num_batches_tracked"]  # which version 1 of the layer did not have
    assert compat.layer_versions(state) == {"": {"version": 2}}
    assert layer.load_state_dict(state, strict=False).missing_keys == ["num_batches_tracked"]
    compat.set_layer_versions(state, {"": {"version": 1}})
    assert layer.load_state_dict(state, strict=False).missing_keys == []


@pytest.mark.parametrize("processes", [0, 1])
def test_every_loader_gives_its_batches_through_one_method(processes):
    batches = iter(torch.utils.data.DataLoader([1], num_workers=processes))
    assert type(batches).__next__ is compat.LoaderIterator.__next__


def scaled_backward(optimizer_class):
    weight, scaler = nn.Parameter(torch.ones(1)), torch.amp.GradScaler("cpu", init_scale=4.0)
    scaler.scale(weight * torch.inf).backward()
    return optimizer_class([weight]), scaler


def test_an_optimizer_that_takes_the_loss_scale_steps_even_on_overflow():
    class Spy(torch.optim.SGD):
        def step(self):
            return self.grad_scale.item(), self.found_inf.item()

    optimizer, scaler = scaled_backward(Spy)
    assert not compat.takes_loss_scale(optimizer)
    compat.take_loss_scale(optimizer)
    assert compat.takes_loss_scale(optimizer) and scaler.step(optimizer) == (4, 1)


def test_forget_scaled_step():
    optimizer, scaler = scaled_backward(torch.optim.SGD)
    scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match="already been called"):
        scaler.unscale_(optimizer)
    compat.forget_scaled_step(scaler)
    scaler.unscale_(optimizer)


def test_a_backend_takes_our_options_and_single_tensor_calls():
    options = compat.gloo_options("127.0.0.1", timedelta(seconds=5), is_lazy=False)
    compat.set_timeout(options, timedelta(seconds=7))
    backend = dist.ProcessGroupGloo(dist.HashStore(), 0, 1, options)
    assert (backend.options._timeout.seconds, backend.options._threads) == (7, 2)
    source, gathered, reduced = torch.tensor([1.0, 2.0]), torch.zeros(2), torch.zeros(2)
    compat.allgather_single(backend, gathered, source).wait()
    compat.reduce_scatter_single(backend, reduced, source, dist.ReduceScatterOptions()).wait()
    assert gathered.tolist() == reduced.tolist() == [1, 2]


def test_a_step_that_wraps_another_runs_its_hooks_once_and_satisfies_a_scheduler():
    class Outer(torch.optim.SGD):
        @compat.skip_step_hooks
        @compat.skip_schedulers_wrapper
        def step(self):
            compat.note_step(self)
            super().step()

    plain, calls = torch.optim.SGD([nn.Parameter(torch.ones(1))]), []
    torch.optim.lr_scheduler.StepLR(plain, 1)
    assert "step" in vars(plain)
    compat.drop_schedulers_wrapper(plain)
    outer = Outer([nn.Parameter(torch.ones(1))])
    outer.register_step_post_hook(lambda *_: calls.append(1))
    scheduler = torch.optim.lr_scheduler.StepLR(outer, 1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        outer.step()
        scheduler.step()
    assert calls == [1] and "step" not in {**vars(plain), **vars(outer)}


def test_reduce_op_parts():
    assert compat.reduce_op_parts(dist.ReduceOp.MAX) == (dist.ReduceOp.MAX, None)
    assert compat.reduce_op_parts(dist.AllreduceOptions().reduceOp) == (dist.ReduceOp.SUM, None)
    assert compat.reduce_op_parts(dist._make_nccl_premul_sum(0.5)) == (dist.ReduceOp.PREMUL_SUM, 0.5)


def test_awaited():
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    plain = torch.ones(1)
    assert (
        compat.awaited(plain) is plain and type(compat.awaited(AsyncCollectiveTensor(plain))) is torch.Tensor
    )


def test_a_python_group_keeps_its_name_and_answers_to_each_versions_method_names():
    class Received(compat.Work):
        def source_rank(self):
            return 7

    class Group(compat.ProcessGroup):
        def all_gather_single(self):
            return Received()

    group = Group("mine", dist.HashStore(), 1, 2)
    group._set_group_name("first")
    assert (group.name(), group.group_name, group._device_types) == ("mine", "first", [torch.device("cpu")])
    assert group._allgather_base()._source_rank() == 7
    assert all(hasattr(dist.ProcessGroup, compat.group_method_name(name)) for name in compat._FORMER_NAMES)
    with compat.coalescing(group, None, async_ops=True) as batch:
        pass
    assert batch.works == []


def test_add_nccl_gives_both_groups_one_backend(monkeypatch):
    def stand_in(store, rank, size, options):
        return dist.ProcessGroupGloo(store, rank, size, options)

    stand_in.Options = lambda: compat.gloo_options("127.0.0.1", timedelta(seconds=5), is_lazy=False)
    monkeypatch.setattr(dist, "ProcessGroupNCCL", stand_in, raising=False)
    creation = dist.distributed_c10d._DistributedBackendOptions()
    creation.store, creation.group_rank, creation.group_size = dist.HashStore(), 0, 1
    creation.group_id, creation.timeout = "first", timedelta(seconds=7)
    group = compat.ProcessGroup("mine", creation.store, 0, 1)
    plain, cuda = compat.add_nccl(group, creation, None, "nccl"), torch.device("cuda")
    assert plain.group_name == "first" and plain._get_backend(cuda).options._timeout.seconds == 7
    assert group._backend_id(group.BackendType.NCCL) == plain._backend_id(group.BackendType.NCCL)
    group.nccl = compat.add_nccl(group, creation, None, "later")
    assert group._get_backend(cuda) is group.nccl._get_backend(cuda) is not plain._get_backend(cuda)


def test_nccl_has_failed_once_its_backend_has_an_error():
    group, errors = mock.Mock(), torch._C._distributed_c10d.ErrorType
    group._get_backend().get_error.side_effect = [errors.SUCCESS, errors.TIMEOUT]
    assert [compat.has_nccl_failed(group) for _ in range(2)] == [False, True]
    assert not dist.is_nccl_available() or hasattr(dist.ProcessGroupNCCL, "get_error")


@pytest.fixture
def lone_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_a_python_group_moves():
    group = compat.ProcessGroup("mine", dist.HashStore(), 1, 2)
    assert group.move(2, 5) and (group.rank(), group.size()) == (2, 5)


def test_newer_groups_are_destroyed_and_their_names_used_again(lone_group):
    kept, known = dist.new_group(), compat.KnownGroups()
    name = (newer := dist.new_group()).group_name
    known.destroy_newer()
    assert dist.get_backend(kept) == "gloo" and dist.new_group().group_name == name
    with pytest.raises(ValueError, match=r"[pP]rocess group"):
        dist.get_backend(newer)


def test_a_new_reducer_has_the_buckets_and_hooks_of_the_old(lone_group):
    def note(seen, bucket):
        seen.append([parameter.shape for parameter in bucket.parameters()])
        (done := torch.futures.Future()).set_result(bucket.buffer())
        return done

    def buckets_of_a_pass():
        seen.clear()
        ddp(torch.tensor([1])).sum().backward()
        return seen.copy()

    model = nn.Sequential(nn.Embedding(2, 3, sparse=True), nn.Linear(3, 40), nn.Linear(40, 5))
    ddp, seen = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=4e-4), []
    maker = compat.ReducerMaker(ddp)
    ddp.register_comm_hook(seen, note)
    assert compat.rebuild_buckets(ddp) is None and compat.comm_hook_states(ddp) == [seen]
    first, buckets, later = buckets_of_a_pass(), compat.rebuild_buckets(ddp), buckets_of_a_pass()
    for given, expected in [(buckets, later), (None, first)]:
        maker.renew(ddp, given)
        assert buckets_of_a_pass() == expected
    assert first != later


def test_fsdp2_gives_up_and_takes_back_its_unreduced_gradients(lone_group):
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(nn.Linear(2, 1, bias=False), mesh=dist.init_device_mesh("cpu", (1,)))
    sharded = compat.FullySharded(model)
    model.set_requires_gradient_sync(False)
    model(torch.ones(2)).sum().backward()
    held = sharded.unreduced_gradients()
    sharded.forget_step()
    assert sharded.unreduced_gradients() == [None, None]
    sharded.set_unreduced_gradients(held)
    model.set_requires_gradient_sync(True)
    model(torch.ones(2)).sum().backward()
    assert model.weight.grad.to_local().tolist() == [[2, 2]]


def test_a_hook_stands_around_every_unscaling(monkeypatch):
    monkeypatch.setattr(torch.amp.GradScaler, "_unscale_grads_", torch.amp.GradScaler._unscale_grads_)
    seen = []

    def hook(scaler, optimizer, inverse_scale, found_inf, proceed):
        seen.append(float(inverse_scale))
        found_inf.fill_(1)
        return proceed()

    compat.around_unscaling(hook)
    for fused in (False, True):
        weight, scaler = torch.ones(1, requires_grad=True), torch.amp.GradScaler("cpu", init_scale=4.0)
        scaler.scale(weight.sum()).backward()
        scaler.step(torch.optim.SGD([weight], lr=1, fused=fused))
        scaler.update()
        assert (weight.item(), scaler.get_scale()) == (1, 2)
    assert seen == [0.25, 1]


def test_a_hook_precedes_clipping_under_a_name_imported_earlier(monkeypatch):
    monkeypatch.setattr(compat.clip_grad, "_clip_grads_with_norm_", compat.clip_grad._clip_grads_with_norm_)
    clip, seen, weight = torch.nn.utils.clip_grad_norm_, [], torch.ones(1, requires_grad=True)
    compat.before_clipping(seen.extend)
    weight.grad = torch.tensor([4.0])
    assert clip(iter([weight]), 1) == 4 and weight.grad.item() == pytest.approx(1)
    assert len(seen) == 1 and seen[0] is weight
