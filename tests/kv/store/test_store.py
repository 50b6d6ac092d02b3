"""The interface, in one process."""

import copy
import os

import pytest
import torch

import gradwire as gw
from gradwire.kv.store.factory import NAMES
from tests.kv.helpers import rows_tensor, seeded


@pytest.fixture
def store():
    store = gw.kv.create("device")
    store.init(["table", 7], [torch.arange(12.0).reshape(4, 3), torch.ones(2)])
    return store


@pytest.mark.parametrize("name", NAMES)
def test_every_store_works_in_a_lone_process(name):
    store, out = gw.kv.create(name.upper()), torch.empty(3)
    assert isinstance(store, gw.kv.KVStore)
    assert (store.type, store.rank, store.local_rank, store.num_workers) == (name, 0, 0, 1)
    assert store.is_capable("Optimizer") == (name != "horovod")
    store.broadcast("w", torch.ones(3), out)
    assert out.tolist() == [1] * 3
    if name == "dist_async":
        store.set_optimizer(gw.kv.optimizer("sgd", learning_rate=1))
    store.pushpull("w", [torch.ones(3), torch.full((3,), 2.0)], out)
    store.barrier()
    assert out.tolist() == [-2 if name == "dist_async" else 3] * 3


@pytest.mark.parametrize("name", ["banana", "", "dist_banana", None])
def test_another_name_is_an_error_that_lists_the_stores(name):
    with pytest.raises(gw.UsageError, match=", ".join(NAMES)):
        gw.kv.create(name)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.pull("nothing", torch.ones(2)), "worker 0: kv pull: key 'nothing' is unknown"),
        (lambda s: s.push([7, "7"], [torch.zeros(2)] * 2), "key '7' is unknown"),
        (lambda s: s.push([7, "table"], [torch.zeros(2)] * 2), r"'table' has shape \(4, 3\).*\(2,\)"),
        (lambda s: s.pushpull(7, torch.zeros(2), torch.zeros(3)), r"7 has shape \(2,\)"),
        (lambda s: s.push(7, torch.zeros(2).double()), "7 has dtype float32.*float64"),
        (
            lambda s: s.push("table", rows_tensor((4, 3), [0, 4], [0] * 6)),
            "id 4 is out of range for key 'table'",
        ),
        (lambda s: s.push("table", torch.ones(4, 3).to_sparse()), r"to_sparse\(1\)"),
        (lambda s: s.row_sparse_pull("table", row_ids=torch.tensor([-1])), "id -1 is out of range"),
        (lambda s: s.row_sparse_pull("table"), "row_ids needs"),
        (lambda s: s.row_sparse_pull(7, row_ids=torch.tensor([0])), "2-D"),
        (lambda s: s.init(["new", 7], [torch.zeros(2)] * 2), "7 is already initialised"),
        (lambda s: s.broadcast("new", torch.zeros(2), torch.zeros(3)), "'new' has shape"),
        (lambda s: s.init("new", torch.zeros(2, dtype=torch.bool)), "a store holds"),
        (lambda s: s.init(1.5, torch.zeros(2)), "a key is"),
        (lambda s: s.push([7, "table"], [torch.zeros(2)]), "2 keys need"),
        (lambda s: s.push(7, []), "needs a tensor"),
        (lambda s: s.set_optimizer(torch.optim.SGD), "gw.kv.optimizer"),
        (lambda s: s.set_gradient_compression({"type": "1bit"}), "2bit"),
        (lambda s: s.set_gradient_compression({"type": "2bit", "threshold": 0}), "positive"),
        (lambda s: s.save_optimizer_states("unwritten"), "no optimizer"),
        (lambda s: s.is_capable("magic"), "no capability"),
        (lambda s: gw.kv.create("local").set_gradient_compression({"type": "2bit"}), "does not compress"),
        (lambda s: gw.kv.create("dist_sync").set_updater(print), "set_optimizer"),
        (lambda s: gw.kv.create("dist_sync", staleness=1), "dist_async"),
        (lambda s: gw.kv.create("dist_async", staleness=-1), "whole number"),
        (lambda s: gw.kv.create("horovod").push(7, torch.zeros(2)), "no push"),
        (copy.deepcopy, "gw.State"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(store, call, message):
    with pytest.raises(gw.UsageError, match=message):
        call(store)
    assert store.pull("table").flatten().tolist() == list(range(12))
    assert store.pull(7).tolist() == [1, 1]
    store.init("new", torch.zeros(1))


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int32, torch.int64, torch.uint8]
)
@pytest.mark.parametrize("shape", [(), (0,), (0, 3), (3, 0), (2, 3, 1)])
def test_dtypes_and_odd_shapes(dtype, shape):
    store, cast = gw.kv.create(), torch.empty(shape)
    store.init(-1, torch.zeros(shape, dtype=dtype))
    store.push(-1, [torch.full(shape, 2, dtype=dtype)] * 2)
    store.pull(-1, cast)
    assert torch.equal(store.pull(-1), torch.full(shape, 4, dtype=dtype))
    assert torch.equal(cast, torch.full(shape, 4.0))


def test_the_store_keeps_no_reference_to_a_pushed_tensor(store):
    value = torch.zeros(2)
    store.push(7, value)
    value += 5
    assert store.pull(7).tolist() == [0, 0]


def test_outputs_may_be_several_strided_or_parameters(store):
    outs = [torch.empty(3, 4).t(), torch.nn.Parameter(torch.empty(4, 3))]
    store.push("table", seeded(0, 3, 4).t())
    store.pull("table", outs)
    assert all(torch.equal(out, seeded(0, 3, 4).t()) for out in outs)


def test_autograd_notices_a_pull_into_a_saved_tensor(store):
    weight = torch.nn.Parameter(torch.zeros(2))
    loss = (weight * weight).sum()
    store.pull(7, weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_sparse_outputs(store, caplog):
    outs = [rows_tensor((4, 3), [], []) for _ in range(2)]
    store.pull("table", outs[0])
    assert outs[0]._nnz() == 0 and "row_sparse_pull" in caplog.text
    store.pull("table", outs[0], ignore_sparse=False)
    assert torch.equal(outs[0].to_dense(), store.pull("table"))
    store.row_sparse_pull("table", outs, row_ids=[torch.tensor([[3, 1], [3, 3]]), torch.tensor([2.7])])
    assert [out.indices().tolist() for out in outs] == [[[1, 3]], [[2]]]
    assert outs[1].values().tolist() == [[6, 7, 8]]
    assert store.row_sparse_pull("table", row_ids=[])._nnz() == 0


def test_torchs_own_sparse_gradient_may_repeat_rows(store):
    layer = torch.nn.Embedding(4, 3, sparse=True)
    layer(torch.tensor([2, 0, 2])).sum().backward()
    store.push("table", layer.weight.grad)
    assert store.pull("table")[:, 0].tolist() == [1, 0, 2, 0]
    store.push("table", [layer.weight.grad, torch.ones(4, 3)])
    assert store.pull("table")[:, 0].tolist() == [2, 1, 3, 1]


def test_a_custom_updater_gets_the_sum_and_its_errors_reach_the_caller(store):
    seen = []

    def updater(key, value, stored):
        seen.append(key)
        stored += value.mul_(2)

    store.set_updater(updater)
    store.push([7, "table"], [[torch.ones(2)] * 2, rows_tensor((4, 3), [3, 0], [1] * 6)])
    assert (seen, store.pull(7).tolist()) == ([7, "table"], [5, 5])
    assert store.pull("table")[:, 0].tolist() == [2, 3, 6, 11]
    store._set_updater(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        store.push(7, torch.ones(2))


def test_options_may_change_and_a_new_optimizer_starts_afresh(store):
    optimizer = gw.kv.optimizer("sgd", learning_rate=1, momentum=0.5)
    store.set_optimizer(optimizer)
    store.push(7, torch.ones(2))
    optimizer.learning_rate = 2
    store.push(7, torch.ones(2))
    assert store.pull(7).tolist() == [1 - 1 - 2.5] * 2
    store.set_optimizer(optimizer)
    store.push(7, torch.zeros(2))
    assert store.pull(7).tolist() == [-2.5] * 2


def test_compression_does_not_swallow_an_overflow(store):
    store.set_gradient_compression({"type": "2bit"})
    store.push(7, torch.tensor([float("inf"), 0.3]))
    assert store.pull(7).isnan().tolist() == [True, False]
    store.push(7, torch.tensor([-0.6, 0.3]))
    assert store.pull(7).tolist() == [-0.5, 0.5]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_refused(store):
    if (pid := os.fork()) == 0:
        try:
            store.pull(7)
        except gw.UsageError:
            os._exit(3)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 3


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["local", "device", "nccl", "dist_device_sync", "horovod"])
def test_values_on_gpus(name):
    devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    store, outs = gw.kv.create(name), [torch.empty(3, device=device) for device in devices]
    store.broadcast("w", torch.zeros(3, device=devices[0]), outs)
    store.pushpull("w", [torch.ones(3, device=device) for device in devices], outs)
    assert [out.tolist() for out in outs] == [[len(devices)] * 3] * len(devices)
