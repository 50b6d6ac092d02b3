"""Where the drop-in departs from Horovod, as docs/horovod.md lists, and what needs a job of its own."""

import copy
import gc
import json
import os
import pickle
import time
from unittest import mock

import pytest
import torch
from torch import nn

import gradwire as gw
import horovod.torch as hvd
from tests.horovod.contract import loss_of, network, own, ranks, same, same_weights, sample, stacked, wrap
from tests.support.jobs import wait_until
from tests.support.pool import shared_pool


def on_ranks(workers=2):
    """Makes a test of a function that every rank runs in a fresh session."""

    def decorate(case):
        def run():
            hvd.shutdown()
            hvd.init()
            try:
                case()
            finally:
                hvd.shutdown()

        def test():
            shared_pool(workers).run(run)

        return test

    return decorate


def assert_equal_on_all_ranks(value):
    first, *others = hvd.allgather_object(value)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def mean_step(reference, optimizer, step=0):
    optimizer.zero_grad()
    loss = sum(loss_of(reference, rank, step) for rank in ranks()) / hvd.size()
    loss.backward()
    return loss


@on_ranks()
def test_every_ordinary_tensor_works():
    for dtype in [torch.bfloat16, torch.int8, torch.int16, torch.complex64]:
        same(hvd.allreduce(own(5, dtype=dtype), op=hvd.Sum), stacked(5).sum(0).to(dtype))
        same(hvd.broadcast(own(5, dtype=dtype), 1), sample(1, 5, dtype=dtype))
    bright = torch.tensor([200 + 2 * hvd.rank()], dtype=torch.uint8)
    assert hvd.allreduce(bright).item() == 201
    assert hvd.allreduce(bright, postscale_factor=0.5).item() == 100
    assert hvd.allreduce(torch.tensor(hvd.rank() == 1), op=hvd.Max).item() is True
    assert hvd.allreduce(torch.tensor(2**53 + 1)).item() == 2**53 + 1
    images = own(2, 3, 4, 5).to(memory_format=torch.channels_last)
    columns = own(4, 6)[:, ::2]
    hvd.grouped_allreduce_([images, columns], op=hvd.Sum)
    same([images, columns], [stacked(2, 3, 4, 5).sum(0), stacked(4, 6).sum(0)[:, ::2]])


@on_ranks()
def test_backward_through_a_sum_and_through_dropped_rows():
    x = own(3).requires_grad_()
    hvd.allreduce(x).sum().backward()
    assert x.grad.tolist() == [1, 1, 1]
    x.grad = None
    hvd.alltoall(x, [1, 1])[0].sum().backward()
    assert x.grad.tolist() == [1, 1, 0]
    with pytest.raises(ValueError, match="none negative"):
        hvd.alltoall(x, [-1, 2])


@on_ranks()
def test_unnamed_calls_stay_aligned():
    hvd.init(process_sets=[first := hvd.ProcessSet([0])])
    if first.included():
        hvd.allreduce(own(1), process_set=first)
    same(hvd.allreduce(own(2)), stacked(2).mean(0))
    assert hvd.broadcast_object({"epoch": 3} if hvd.rank() == 0 else None) == {"epoch": 3}


@on_ranks()
def test_only_rank_0_loads_a_checkpoint():
    trained = network(seed=7)
    saved = torch.optim.AdamW(trained.parameters(), lr=0.05, weight_decay=0.5)
    loss_of(trained, 0).backward()
    saved.step()
    model = network(seed=hvd.rank())
    optimizer = wrap(model, torch.optim.AdamW)
    if hvd.rank() == 0:
        model.load_state_dict(trained.state_dict())
        optimizer.load_state_dict(copy.deepcopy(saved.state_dict()))
    hvd.broadcast_parameters(model.state_dict(), 0)
    hvd.broadcast_optimizer_state(optimizer, 0)
    same_weights(model, trained, rtol=0, atol=0)
    torch.testing.assert_close(optimizer.state_dict()["state"], saved.state_dict()["state"], rtol=0, atol=0)
    assert optimizer.state_dict()["param_groups"] == saved.state_dict()["param_groups"]


@on_ranks()
def test_broadcasting_a_fresh_optimizer_takes_no_step_and_sends_the_rate():
    for kind in [torch.optim.SGD, torch.optim.AdamW]:
        model = network()
        optimizer = kind(model.parameters(), lr=0.1 * (hvd.rank() + 1), weight_decay=0.5)
        hvd.broadcast_optimizer_state(optimizer, 0)
        assert optimizer.param_groups[0]["lr"] == 0.1 and not optimizer.state
        same_weights(model, network(), rtol=0, atol=0)
    with pytest.raises(hvd.HorovodInternalError, match="build them alike"):
        hvd.broadcast_optimizer_state(torch.optim.SGD(list(model.parameters())[hvd.rank() :]), 0)


class NeedsMore(torch.optim.Adam):
    def __init__(self, params, label):
        super().__init__(params, lr=0.25)
        self.label = label


@on_ranks()
def test_wrapping_keeps_state_defaults_hooks_and_schedulers():
    model, steps = network(), []
    original = NeedsMore(model.parameters(), "mine")
    scheduler = torch.optim.lr_scheduler.StepLR(original, 1, gamma=0.5)
    loss_of(model, 0).backward()
    original.step()
    original.register_step_post_hook(lambda *_: steps.append(1))
    optimizer = hvd.DistributedOptimizer(original)
    assert (optimizer.label, optimizer.defaults["lr"]) == ("mine", 0.25)
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.zero_grad(set_to_none=False)
    assert not model[0].weight.grad.any()
    optimizer.zero_grad(set_to_none=True)
    assert model[0].weight.grad is None
    loss_of(model, hvd.rank()).backward()
    optimizer.step()
    scheduler.step()
    assert optimizer.state[model[0].weight]["step"] == 2 and steps == [1]
    assert optimizer.param_groups[0]["lr"] == 0.125
    assert_equal_on_all_ranks(model.state_dict())
    assert type(pickle.loads(pickle.dumps(optimizer))) is NeedsMore
    assert copy.deepcopy(model)[0].weight.equal(model[0].weight)


@on_ranks()
def test_added_and_thawed_parameters_are_reduced():
    model, reference = network(), network()
    model[0].bias.requires_grad_(False)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model[0].parameters(), lr=0.1))
    optimizer.add_param_group({"params": model[2].parameters()})
    model[0].bias.requires_grad_(True)
    plain = torch.optim.SGD(reference.parameters(), lr=0.1)
    for step in range(2):
        optimizer.zero_grad()
        loss_of(model, hvd.rank(), step).backward()
        optimizer.step()
        mean_step(reference, plain, step)
        plain.step()
    same_weights(model, reference)


@on_ranks()
def test_closures_keep_the_ranks_together():
    for kind, options in [
        (torch.optim.SGD, {}),
        (torch.optim.LBFGS, {"line_search_fn": "strong_wolfe", "max_iter": 3}),
    ]:
        model, reference = network(), network()
        optimizer = hvd.DistributedOptimizer(kind(model.parameters(), lr=0.1, **options))
        plain = kind(reference.parameters(), lr=0.1, **options)

        def closure(model=model, optimizer=optimizer):
            optimizer.zero_grad()
            loss = loss_of(model, hvd.rank())
            loss.backward()
            return loss

        for _ in range(2):
            optimizer.step(closure)
            plain.step(lambda reference=reference, plain=plain: mean_step(reference, plain))
        same_weights(model, reference, rtol=0, atol=1e-4)
        assert_equal_on_all_ranks(model.state_dict())


@on_ranks()
def test_a_second_optimizer_takes_the_model_over():
    model, reference = network(), network()
    old, new = wrap(model), wrap(model)
    plain = torch.optim.SGD(reference.parameters(), lr=0.1)
    for step in range(2):
        new.zero_grad()
        loss_of(model, hvd.rank(), step).backward()
        new.step()
        mean_step(reference, plain, step)
        plain.step()
    same_weights(model, reference)
    del old, new
    gc.collect()
    assert not model[0].weight._post_accumulate_grad_hooks


@on_ranks()
def test_a_forgotten_reduction_does_not_touch_later_gradients():
    weight = nn.Parameter(torch.zeros(1))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1), op=hvd.Sum)
    (100 * weight).sum().backward()
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.zero_grad(set_to_none=False)
    weight.sum().backward()
    optimizer.step()
    assert weight.item() == -2


@on_ranks()
def test_an_embedding_that_one_rank_does_not_use():
    for kind in [torch.optim.SGD, torch.optim.SparseAdam]:
        model = nn.Embedding(5, 1, sparse=True)
        optimizer = wrap(model, kind)
        for _ in range(2):
            optimizer.zero_grad()
            if hvd.rank() == 1:
                model(torch.tensor([3])).sum().backward()
            optimizer.step()
            assert model.weight.grad.is_sparse
            assert model.weight.grad.to_dense().flatten().tolist() == [0, 0, 0, 0.5, 0]


@on_ranks()
def test_loss_scaling_with_a_skipped_step():
    model, reference, scaler = network(), network(), torch.amp.GradScaler("cpu")
    optimizer, plain = wrap(model), torch.optim.SGD(reference.parameters(), lr=0.1)
    for overflow in [float("inf") if hvd.rank() else 1, 1]:
        optimizer.zero_grad()
        scaler.scale(loss_of(model, hvd.rank()) * overflow).backward()
        optimizer.synchronize()
        scaler.unscale_(optimizer)
        with optimizer.skip_synchronize():
            scaler.step(optimizer)
        scaler.update()
    mean_step(reference, plain)
    plain.step()
    same_weights(model, reference)


def check_sync_batch_norm(device):
    batches = [sample(rank, rank + 2, 3, 4).to(device).requires_grad_() for rank in ranks()]
    layer, reference = hvd.SyncBatchNorm(3).to(device), nn.BatchNorm1d(3).to(device)
    expected = reference(torch.cat(batches))
    expected.pow(3).sum().backward()
    x = batches[hvd.rank()].detach().requires_grad_()
    result = layer(x)
    result.pow(3).sum().backward()
    close = {"rtol": 1e-4, "atol": 1e-4}
    torch.testing.assert_close(hvd.allgather(result.detach()), expected, **close)
    torch.testing.assert_close(x.grad, batches[hvd.rank()].grad, **close)
    torch.testing.assert_close(hvd.allreduce(layer.weight.grad, op=hvd.Sum), reference.weight.grad, **close)
    same_weights(layer, reference)
    same(layer.eval()(x), reference.eval()(x))


@on_ranks(3)
def test_sync_batch_norm_on_the_cpu():
    check_sync_batch_norm("cpu")
    with pytest.raises(hvd.HorovodInternalError):
        hvd.SyncBatchNorm(2 + hvd.rank())(torch.ones(2, 2 + hvd.rank()))


@on_ranks()
def test_gradients_that_are_views_of_one_tensor_are_each_summed_once():
    size = 1 << 19  # large enough to travel alone, and in place
    model = nn.ParameterList([torch.zeros(1, size), torch.zeros(size, 1)])
    optimizer = wrap(model, op=hvd.Sum)
    ((model[0].view(-1) + model[1].view(-1)) * torch.ones(size)).sum().backward()
    assert model[0].grad.data_ptr() == model[1].grad.data_ptr()
    optimizer.synchronize()
    assert [parameter.grad.unique().tolist() for parameter in model] == [[2], [2]]


@pytest.mark.gpu
@on_ranks()
def test_on_gpus():
    device = gw.device()
    check_sync_batch_norm(device)
    results = hvd.grouped_allreduce([own(3).to(device), own(5).to(device)], prescale_factor=2.0)
    same([result.cpu() for result in results], [stacked(3).sum(0), stacked(5).sum(0)])
    if hvd.nccl_built():
        same(hvd.allreduce(own(8).to(device), op=hvd.Adasum).cpu(), stacked(8).mean(0))
    model = nn.Linear(3, 1, bias=False).to(device)
    optimizer = wrap(model)
    model(own(3).to(device)).backward()
    optimizer.step()
    same(model.weight.grad.cpu()[0], stacked(3).mean(0))


@on_ranks(3)
def test_join_names_the_last_rank_and_passes_barriers_and_batch_norm():
    for last in ranks():
        hvd.barrier()
        if hvd.rank() == last:
            hvd.barrier()  # passes only when the others have joined
            same(hvd.SyncBatchNorm(3)(own(4, 3)), nn.BatchNorm1d(3)(own(4, 3)))
        assert hvd.join() == last


@on_ranks()
def test_before_init_and_a_hundred_restarts():
    pair = hvd.ProcessSet([1])
    hvd.shutdown()
    assert not hvd.is_initialized()
    for call in [hvd.rank, hvd.size, hvd.local_rank, hvd.local_size, hvd.cross_rank, hvd.cross_size]:
        with pytest.raises(ValueError, match="not been initialized"):
            call()
    for call in [lambda: hvd.allreduce(torch.ones(1)), hvd.barrier, hvd.join]:
        with pytest.raises(hvd.HorovodInternalError, match="not been initialized"):
            call()
    descriptors = []
    for _ in range(100):
        hvd.init(process_sets=[pair])
        assert pair.process_set_id == 1
        assert hvd.synchronize(hvd.allreduce_async(torch.ones(1), op=hvd.Sum)).item() == 2
        hvd.shutdown()
        assert pair.process_set_id is None
        descriptors.append(len(os.listdir("/proc/self/fd")))
    assert descriptors[-1] < descriptors[0] + 10


@on_ranks()
def test_process_sets_must_be_enabled_valid_and_alike():
    with pytest.raises(ValueError, match="HOROVOD_DYNAMIC_PROCESS_SETS"):
        hvd.add_process_set([0])
    with mock.patch.dict(os.environ, HOROVOD_DYNAMIC_PROCESS_SETS="1"):
        hvd.init()
    for members, message in [([0, 5], "from 0 to 1"), ([0, 0], "distinct"), ([hvd.rank()], "alike")]:
        with pytest.raises(ValueError, match=message):
            hvd.add_process_set(members)
    with pytest.raises(ValueError, match="not registered"):
        hvd.allreduce(own(1), process_set=hvd.ProcessSet([0]))
    with pytest.raises(ValueError, match="exists already"):
        hvd.init(process_sets=[hvd.ProcessSet([0]), hvd.ProcessSet([0])])
    assert hvd.add_process_set([0]).process_set_id == 1


class Communicator:
    """The part of an mpi4py communicator that is used, for the ranks of one parity."""

    def __init__(self):
        self._ranks = range(gw.rank() % 2, gw.size(), 2)

    def Get_rank(self):
        return self._ranks.index(gw.rank())

    def allgather(self, value):
        return gw.allgather_object(value, group=self._ranks)


@on_ranks(3)
def test_a_narrower_world_and_communicators():
    job_rank = hvd.rank()
    members = [[0, 2], [1]][job_rank % 2]
    hvd.init(process_sets=[split := hvd.ProcessSet(Communicator())])
    assert (split.ranks, split.process_set_id) == (members, 1 + job_rank % 2)
    assert hvd.allgather(torch.tensor([job_rank]), process_set=split).tolist() == members
    hvd.barrier()
    for comm in [members, Communicator()]:
        hvd.shutdown()
        hvd.init(comm=comm)
        assert (hvd.rank(), hvd.size(), hvd.local_size()) == (job_rank // 2, len(members), len(members))
        assert hvd.broadcast(torch.tensor(job_rank), hvd.size() - 1).item() == members[-1]
        gw.barrier()
    hvd.shutdown()
    with pytest.raises(ValueError, match="leaves it out"):
        hvd.init(comm=[(job_rank + 1) % 3])


@on_ranks()
def test_a_peer_that_has_left_fails_the_next_call():
    if hvd.rank() == 0:
        with pytest.raises(hvd.HorovodInternalError, match="worker 1") as caught:
            hvd.allreduce(own(1))
        assert isinstance(caught.value.__cause__, gw.PeerError)


@on_ranks()
def test_the_stall_variables_are_read_by_init():
    hvd.shutdown()
    with mock.patch.dict(os.environ, HOROVOD_STALL_SHUTDOWN_TIME_SECONDS="soon"):
        with pytest.raises(ValueError, match="HOROVOD_STALL_SHUTDOWN_TIME_SECONDS"):
            hvd.init()
        os.environ["HOROVOD_STALL_SHUTDOWN_TIME_SECONDS"] = "2"
        hvd.init()
    with pytest.raises(hvd.HorovodInternalError, match="waits for rank"):
        handle = hvd.allreduce_async(own(1), name=f"only on {hvd.rank()}")
        wait_until(lambda: hvd.poll(handle), "the limit")  # blocking would be a deadlock, which raises sooner
        hvd.synchronize(handle)


def test_a_timeline_from_the_environment_is_valid_at_every_moment(tmp_path):
    path = tmp_path / "timeline.json"

    def case():
        hvd.shutdown()
        variables = {"HOROVOD_TIMELINE": str(path), "HOROVOD_TIMELINE_MARK_CYCLES": "1"}
        with mock.patch.dict(os.environ, variables):
            hvd.init()
        model = network()
        optimizer = wrap(model)
        loss_of(model, 0).backward()
        optimizer.step()
        hvd.allgather(own(1), name='a "quoted"\nname')
        events = json.loads(path.read_text()) if hvd.rank() == 0 else None
        hvd.shutdown()
        return events

    events = shared_pool(2).run(case)[0]
    assert abs(events[0]["args"]["start_time_since_epoch_in_micros"] / 1e6 - time.time()) < 600
    rows = {event["args"]["name"]: event["pid"] for event in events if event["ph"] == "M"}
    assert {"allreduce.0.weight", "allreduce.2.bias", 'allgather.a "quoted"\nname'} <= set(rows)
    negotiation, work = [e for e in events if e["ph"] == "X" and e["pid"] == rows["allreduce.0.weight"]]
    assert (negotiation["name"], work["name"]) == ("NEGOTIATE_ALLREDUCE", "ALLREDUCE")
    assert negotiation["ts"] + negotiation["dur"] == work["ts"]
    assert any(event["name"] == "CYCLE_START" for event in events)


def test_a_script_without_a_launcher_is_a_world_of_one(tmp_path):
    hvd.init()
    try:
        assert (hvd.rank(), hvd.size(), hvd.cross_size(), hvd.join()) == (0, 1, 1, 0)
        same(hvd.synchronize(hvd.allreduce_async(own(3), postscale_factor=2.0)), own(3) * 2)
        model = network()
        optimizer = wrap(model)
        hvd.broadcast_optimizer_state(optimizer, 0)
        for _ in range(2):
            loss_of(model, 0).backward()
        optimizer.step()
        assert not model[0].weight._post_accumulate_grad_hooks
        with pytest.raises(ValueError, match="cannot write the timeline"):
            hvd.start_timeline(str(tmp_path / "missing" / "timeline.json"))
    finally:
        hvd.shutdown()


@pytest.mark.parametrize("module", ["tensorflow", "tensorflow.keras", "keras", "mxnet", "spark"])
def test_other_frameworks_say_what_is_supported(module):
    with pytest.raises(ImportError, match="PyTorch only"):
        __import__(f"horovod.{module}")
