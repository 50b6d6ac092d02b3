"""What a Horovod script may rely on. Every rank runs each case, in a job of two or more.

This file imports nothing of gradwire, and also passes on Horovod 0.28.1 with Python 3.9 and torch 2.1:

    mpirun -np 2 python -m pytest --noconftest tests/horovod/contract.py

`test_contract.py` runs it here. `test_differences.py` has what Horovod does otherwise.
"""

import copy
import inspect
import json
import os
import random
import tempfile
import time
import warnings
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import horovod
import horovod.torch as hvd

REDUCIBLE = [torch.int32, torch.int64, torch.float16, torch.float32, torch.float64]


def setup_function():
    os.environ["HOROVOD_TIMELINE"] = "DYNAMIC"
    try:
        hvd.init(process_sets="dynamic")
    finally:
        del os.environ["HOROVOD_TIMELINE"]


def ranks():
    return range(hvd.size())


def sample(rank, *shape, dtype=torch.float32):
    """Small whole numbers, so that sums are exact in every dtype. Any rank can make any other's."""
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(-4, 5, shape, generator=generator).to(dtype)


def own(*shape, dtype=torch.float32):
    return sample(hvd.rank(), *shape, dtype=dtype)


def stacked(*shape, dtype=torch.float32):
    return torch.stack([sample(rank, *shape, dtype=dtype) for rank in ranks()])


def same(actual, expected):
    torch.testing.assert_close(actual, expected)


@contextmanager
def process_set(members):
    added = hvd.add_process_set(members)
    yield added
    assert hvd.remove_process_set(added)


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))


def loss_of(model, rank, step=0):
    return model(sample(rank + 10 * step, 5, 3)).square().mean()


def wrap(model, kind=torch.optim.SGD, lr=0.1, **options):
    return hvd.DistributedOptimizer(kind(model.parameters(), lr=lr), model.named_parameters(), **options)


def same_weights(model, reference, **tolerance):
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), **tolerance)


# Names


def test_signatures():
    scale, ps = "prescale_factor postscale_factor", "process_set"
    expected = {
        "allreduce": f"tensor average name compression op {scale} {ps}",
        "allreduce_ allreduce_async allreduce_async_": f"tensor average name op {scale} {ps}",
        "grouped_allreduce": f"tensors average name compression op {scale} {ps}",
        "grouped_allreduce_ grouped_allreduce_async": f"tensors average name op {scale} {ps}",
        "grouped_allreduce_async_": f"tensors average name op {scale} {ps}",
        "sparse_allreduce_async": f"tensor name op {ps}",
        "allgather allgather_async": f"tensor name {ps}",
        "grouped_allgather grouped_allgather_async": f"tensors name {ps}",
        "broadcast broadcast_ broadcast_async broadcast_async_": f"tensor root_rank name {ps}",
        "alltoall alltoall_async": f"tensor splits name {ps}",
        "reducescatter": f"tensor name compression op {ps} {scale}",
        "grouped_reducescatter": f"tensors name compression op {ps} {scale}",
        "reducescatter_async": f"tensor name op {ps} {scale}",
        "grouped_reducescatter_async": f"tensors name op {ps} {scale}",
        "poll synchronize": "handle",
        "join": "device",
        "barrier add_process_set remove_process_set": ps,
        "start_timeline": "file_path mark_cycles",
        "broadcast_parameters": "params root_rank",
        "broadcast_optimizer_state": "optimizer root_rank model",
        "broadcast_object": f"obj root_rank name {ps}",
        "allgather_object": "obj name",
        "DistributedOptimizer": "optimizer named_parameters compression backward_passes_per_step op "
        f"gradient_predivide_factor num_groups groups sparse_as_dense {ps}",
        "SyncBatchNorm": "num_features eps momentum affine track_running_stats",
        "ProcessSet": "ranks_or_comm",
    }
    for names, parameters in expected.items():
        for name in names.split():
            assert list(inspect.signature(getattr(hvd, name)).parameters) == parameters.split(), name
    assert list(inspect.signature(horovod.run).parameters) == [
        "func",
        "args",
        "kwargs",
        "num_proc",
        "min_num_proc",
        "max_num_proc",
        "slots",
        "reset_limit",
        "cooldown_range",
        "hosts",
        "hostfile",
        "host_discovery_script",
        "start_timeout",
        "ssh_port",
        "ssh_identity_file",
        "disable_cache",
        "output_filename",
        "verbose",
        "use_gloo",
        "use_mpi",
        "mpi_args",
        "network_interface",
        "network_interfaces",
        "executable",
        "np",
        "min_np",
        "max_np",
    ]


def test_names_and_place_in_the_job():
    from horovod.common import exceptions, process_sets
    from horovod.torch import compression, functions, mpi_ops, optimizer, sync_batch_norm

    assert horovod.__version__ == "0.28.1"
    assert [hvd.Average, hvd.Sum, hvd.Adasum, hvd.Min, hvd.Max, hvd.Product] == list(range(6))
    assert hvd.HorovodInternalError is exceptions.HorovodInternalError
    assert issubclass(hvd.HorovodInternalError, RuntimeError)
    assert exceptions.HostsUpdatedInterrupt(True).skip_sync
    assert issubclass(exceptions.HorovodVersionMismatchError, Exception)
    assert process_sets.global_process_set is hvd.global_process_set
    assert compression.Compression is hvd.Compression
    assert functions.broadcast_object is hvd.broadcast_object
    assert optimizer.DistributedOptimizer is hvd.DistributedOptimizer
    assert sync_batch_norm.SyncBatchNorm is hvd.SyncBatchNorm
    assert mpi_ops.is_homogeneous() and not hasattr(hvd, "is_homogeneous")

    hvd.init()
    assert hvd.is_initialized()
    assert hvd.allgather_object(hvd.rank()) == list(ranks())
    place = hvd.local_rank(), hvd.local_size(), hvd.cross_rank(), hvd.cross_size()
    assert place == (hvd.rank(), hvd.size(), 0, 1)
    assert hvd.mpi_enabled() != hvd.gloo_enabled()
    assert hvd.mpi_built() or hvd.gloo_built()
    assert not (hvd.ddl_built() or hvd.ccl_built() or hvd.rocm_built())
    assert torch.version.cuda or not (hvd.cuda_built() or hvd.nccl_built())
    if not hvd.mpi_enabled():
        with pytest.raises(ValueError):
            hvd.mpi_threads_supported()


# Matching, handles and errors


def test_named_calls_pair_in_any_order():
    order = ["a", "b"] if hvd.rank() else ["b", "a"]
    handles = {name: hvd.allreduce_async(torch.tensor([ord(name)]), name=name, op=hvd.Sum) for name in order}
    for name, handle in handles.items():
        assert isinstance(handle, int)
        assert hvd.synchronize(handle).item() == ord(name) * hvd.size()


def test_one_name_may_serve_two_kinds():
    starts = [
        lambda: hvd.allreduce_async(own(2), name="shared", op=hvd.Sum),
        lambda: hvd.allgather_async(own(2), name="shared"),
    ]
    order = 1 if hvd.rank() else -1
    total, gathered = [hvd.synchronize(handle) for handle in [start() for start in starts[::order]]][::order]
    same(total, stacked(2).sum(0))
    same(gathered, stacked(2).flatten())


def test_a_barrier_passes_a_waiting_call_whose_name_stays_taken():
    def start(rank):
        return hvd.allreduce_async(own(2), name=f"first on {rank}", op=hvd.Sum)

    early = start(hvd.rank())
    with pytest.raises(ValueError):
        start(hvd.rank())
    hvd.barrier()
    assert not hvd.poll(early)
    hvd.barrier()
    for handle in [early, *(start(rank) for rank in ranks() if rank != hvd.rank())]:
        same(hvd.synchronize(handle), stacked(2).sum(0))


def test_async_calls_finish_in_the_background():
    tensor = own(3)
    handle = hvd.allreduce_async_(tensor, op=hvd.Sum, name="unawaited")
    deadline = time.monotonic() + 60
    while not hvd.poll(handle):
        assert time.monotonic() < deadline
        time.sleep(0.001)
    same(tensor, stacked(3).sum(0))
    same(hvd.allreduce(own(3), op=hvd.Sum, name="unawaited"), tensor)
    assert hvd.synchronize(handle) is tensor
    assert hvd.synchronize(handle) is None and hvd.synchronize(10**8) is None
    with pytest.raises(ValueError):
        hvd.poll(10**8)


def test_async_calls_only_queue_their_work():
    polls = []
    for _ in range(20):
        handle = hvd.allreduce_async(own(1))
        polls.append(hvd.poll(handle))
        hvd.synchronize(handle)
    assert not all(polls)


def test_average_is_a_deprecated_second_parameter():
    with pytest.warns(DeprecationWarning):
        same(hvd.allreduce(own(3), average=False), stacked(3).sum(0))
    with pytest.warns(DeprecationWarning):
        same(hvd.allreduce(own(3), hvd.Sum), stacked(3).mean(0))
    with pytest.raises(ValueError):
        hvd.allreduce(own(3), average=True, op=hvd.Sum)


def test_errors_at_the_call():
    size = hvd.size()
    rows = torch.ones(size)
    refused = [
        (ValueError, lambda: hvd.broadcast(rows, size)),
        (ValueError, lambda: hvd.alltoall(torch.ones(size + 1))),
        (ValueError, lambda: hvd.alltoall(rows, [2] * size)),
        (ValueError, lambda: hvd.alltoall(rows, [1] * (size - 1))),
        (ValueError, lambda: hvd.alltoall(rows, torch.ones(size, dtype=torch.int64))),
        (ValueError, lambda: hvd.alltoall(rows, torch.ones(size))),
        (ValueError, lambda: hvd.reducescatter(torch.tensor(1.0))),
        (ValueError, lambda: hvd.grouped_reducescatter([torch.tensor(1.0)])),
        (ValueError, lambda: hvd.grouped_allreduce([])),
        (ValueError, lambda: hvd.allreduce(torch.tensor([True]))),
        (ValueError, lambda: hvd.broadcast_parameters(network().named_parameters(), 0)),
        (hvd.HorovodInternalError, lambda: hvd.reducescatter(rows, op=hvd.Min)),
        (hvd.HorovodInternalError, lambda: hvd.grouped_reducescatter([rows], op=hvd.Adasum)),
        (IndexError, lambda: hvd.allgather(torch.tensor(1.0))),
        (AttributeError, lambda: hvd.allreduce(1.0)),
    ]
    for kind, call in refused:
        with pytest.raises(kind):
            call()


def test_disagreements_fail_on_every_rank_and_leave_the_job_usable():
    odd, size = min(hvd.rank(), 1), hvd.size()
    dtype = [torch.float32, torch.int32][odd]
    calls = [
        lambda: hvd.allreduce(torch.ones(2 + odd)),
        lambda: hvd.allreduce(torch.ones([(2, 3), (3, 2)][odd])),
        lambda: hvd.allreduce(torch.ones(2, dtype=dtype)),
        lambda: hvd.allreduce(torch.ones(2), op=[hvd.Min, hvd.Max][odd]),
        lambda: hvd.allreduce(torch.ones(2), prescale_factor=1.0 + odd),
        lambda: hvd.allreduce(torch.ones(2), postscale_factor=1.0 + odd),
        lambda: hvd.allgather(torch.ones(2, 2 + odd)),
        lambda: hvd.allgather(torch.ones(2, dtype=dtype)),
        lambda: hvd.broadcast(torch.ones(2), odd),
        lambda: hvd.broadcast(torch.ones(2 + odd), 0),
        lambda: hvd.alltoall(torch.ones(size, 2 + odd)),
        lambda: hvd.alltoall(torch.ones(size, dtype=dtype)),
        lambda: hvd.reducescatter(torch.ones(size + odd)),
        lambda: hvd.synchronize(hvd.allreduce_async(torch.ones(2 + odd))),
    ]
    for call in calls:
        with pytest.raises(hvd.HorovodInternalError):
            call()
    same(hvd.allreduce(own(2)), stacked(2).mean(0))


# Collectives


def test_allreduce_in_every_form():
    for dtype in REDUCIBLE:
        for shape in [(), (0,), (5,), (2, 3, 4), (70000,)]:
            parts = stacked(*shape, dtype=dtype)
            total = parts.double().sum(0)
            expected = {
                hvd.Sum: total,
                hvd.Average: total / hvd.size(),
                hvd.Min: parts.amin(0) if parts.numel() else total,
                hvd.Max: parts.amax(0) if parts.numel() else total,
                hvd.Product: parts.double().prod(0),
            }
            for op, result in expected.items():
                tensor = own(*shape, dtype=dtype)
                same(hvd.allreduce(tensor, op=op), result.to(dtype))
                same(hvd.synchronize(hvd.allreduce_async(tensor, op=op)), result.to(dtype))
                same(tensor, parts[hvd.rank()])
                assert hvd.allreduce_(tensor, op=op) is tensor
                same(tensor, result.to(dtype))


def test_scale_factors_to_the_last_bit():
    before, after = 0.3719, 2.1337
    for dtype in REDUCIBLE:
        wide = torch.float32 if dtype in (torch.float16, torch.float32) else torch.float64

        def times(tensor, factor, dtype=dtype, wide=wide):
            return (tensor.to(wide) * torch.tensor(factor, dtype=torch.float64).to(wide)).to(dtype)

        # Two ranks contribute, so that the order of the additions plays no part.
        parts = [sample(rank, 50, dtype=dtype) * 7 * (rank < 2) for rank in ranks()]
        total = times(parts[0], before) + times(parts[1], before)
        scales = {"prescale_factor": before, "postscale_factor": after}
        for op, factor in [(hvd.Sum, after), (hvd.Average, after / hvd.size())]:
            expected, tensor = times(total, factor), parts[hvd.rank()]
            assert torch.equal(hvd.allreduce(tensor, op=op, **scales), expected), (dtype, op)
            assert torch.equal(hvd.allreduce_(tensor.clone(), op=op, **scales), expected)
            assert torch.equal(hvd.grouped_allreduce([tensor, tensor], op=op, **scales)[1], expected)
            assert torch.equal(hvd.allgather(hvd.reducescatter(tensor, op=op, **scales)), expected)


def test_integers_truncate_toward_zero():
    last = int(hvd.rank() == hvd.size() - 1)
    assert hvd.allreduce(torch.tensor([1 + last, -1 - last])).tolist() == [1, -1]
    assert hvd.allreduce(torch.tensor(3), op=hvd.Sum, prescale_factor=0.5).item() == hvd.size()


def test_grouped_allreduce_mixes_dtypes_and_sizes():
    layout = [((3,), torch.float32), ((), torch.int64), ((2, 2), torch.float32), ((70000,), torch.float64)]
    expected = [stacked(*shape, dtype=dtype).sum(0) for shape, dtype in layout]

    def tensors():
        return [own(*shape, dtype=dtype) for shape, dtype in layout]

    results = hvd.grouped_allreduce(tensors(), op=hvd.Sum)
    assert type(results) is list
    same(results, expected)
    results = hvd.synchronize(hvd.grouped_allreduce_async(tensors(), op=hvd.Sum, name="group"))
    assert type(results) is tuple
    same(results, expected)
    for call in [
        hvd.grouped_allreduce_,
        lambda *a, **k: hvd.synchronize(hvd.grouped_allreduce_async_(*a, **k)),
    ]:
        inputs = tensors()
        results = call(inputs, op=hvd.Sum)
        assert type(results) is tuple and list(map(id, results)) == list(map(id, inputs))
        same(inputs, expected)


def test_compression():
    for dtype in [torch.float32, torch.float64, torch.int32]:
        sent, ctx = hvd.Compression.fp16.compress(own(3, dtype=dtype))
        assert sent.dtype == (torch.float16 if dtype.is_floating_point else dtype)
        same(hvd.Compression.fp16.decompress(sent, ctx), own(3, dtype=dtype))
    tensor, rounded = torch.full((hvd.size(),), 1 + 2**-14), torch.ones(hvd.size())
    options = {"compression": hvd.Compression.fp16}
    assert torch.equal(hvd.allreduce(tensor, op=hvd.Max, **options), rounded)
    assert torch.equal(hvd.grouped_allreduce([tensor], op=hvd.Max, **options)[0], rounded)
    assert hvd.reducescatter(tensor, op=hvd.Sum, **options).item() == hvd.size()
    assert hvd.grouped_reducescatter([tensor], op=hvd.Sum, **options)[0].item() == hvd.size()


def test_sparse_allreduce():
    def rows(rank):
        return torch.sparse_coo_tensor([[0, rank + 1]], sample(rank, 2, 3), (9, 3))

    total = sum(rows(rank).to_dense() for rank in ranks())
    for op, expected in [(hvd.Average, total / hvd.size()), (hvd.Sum, total), (hvd.Max, total)]:
        result = hvd.sparse_allreduce_async(rows(hvd.rank()), "rows", op)()
        assert result.is_sparse and not result.is_coalesced() and result._nnz() == 2 * hvd.size()
        same(result.to_dense(), expected)


def test_allgather_of_unequal_and_empty_parts():
    for dtype in [*REDUCIBLE, torch.uint8, torch.int8, torch.int16]:
        expected = torch.cat([sample(rank, 2 * rank, 3, dtype=dtype) for rank in ranks()])
        tensor = own(2 * hvd.rank(), 3, dtype=dtype)
        same(hvd.allgather(tensor), expected)
        same(hvd.synchronize(hvd.allgather_async(tensor)), expected)
    pair = [own(hvd.rank() + 1), own(1, 2)]
    expected = torch.cat([sample(rank, rank + 1) for rank in ranks()]), stacked(1, 2).flatten(0, 1)
    for results in [hvd.grouped_allgather(pair), hvd.synchronize(hvd.grouped_allgather_async(pair))]:
        assert type(results) is tuple
        same(results, expected)


def test_broadcast_in_every_form():
    for dtype in [*REDUCIBLE, torch.uint8, torch.int8, torch.int16]:
        for root in ranks():
            tensor, expected = own(2, 3, dtype=dtype), sample(root, 2, 3, dtype=dtype)
            same(hvd.broadcast(tensor, root), expected)
            same(hvd.synchronize(hvd.broadcast_async(tensor, root)), expected)
            same(tensor, own(2, 3, dtype=dtype))
            other = tensor.clone()
            assert hvd.broadcast_(tensor, root) is tensor
            assert hvd.synchronize(hvd.broadcast_async_(other, root)) is other
            same([tensor, other], [expected, expected])


def test_alltoall():
    rank, size = hvd.rank(), hvd.size()
    same(hvd.alltoall(own(size, 2)), stacked(size, 2)[:, rank])
    result, received = hvd.synchronize(hvd.alltoall_async(own(size, 2)))
    same([result, received], [stacked(size, 2)[:, rank], torch.ones(size, dtype=torch.int32)])

    # Rank r sends r rows to everybody, and has two rows more, which are dropped.
    expected = torch.cat([sample(r, r * size + 2, 2)[r * rank : r * (rank + 1)] for r in ranks()])
    for splits in [[rank] * size, torch.full((size,), rank, dtype=torch.int32)]:
        result, received = hvd.alltoall(own(rank * size + 2, 2), splits)
        same([result, received], [expected, torch.arange(size, dtype=torch.int32)])


def test_reducescatter_gives_spare_rows_to_the_lowest_ranks():
    for rows in [5, 1]:
        expected = stacked(rows, 2).sum(0).tensor_split(hvd.size())[hvd.rank()]
        tensor = own(rows, 2)
        same(hvd.reducescatter(tensor), expected / hvd.size())
        same(hvd.synchronize(hvd.reducescatter_async(tensor, op=hvd.Sum)), expected)
        results = hvd.grouped_reducescatter([tensor, tensor.long()], op=hvd.Sum)
        assert type(results) is list
        same(results, [expected, expected.long()])
        results = hvd.synchronize(hvd.grouped_reducescatter_async([tensor, tensor], op=hvd.Sum))
        assert type(results) is tuple
        same(results, (expected, expected))


def adasum(a, b):
    dot = (a * b).sum()
    return (1 - dot / (2 * a.square().sum())) * a + (1 - dot / (2 * b.square().sum())) * b


def adasum_of(parts):
    half = len(parts) // 2
    return adasum(adasum_of(parts[:half]), adasum_of(parts[half:])) if half else parts[0]


def test_adasum():
    if hvd.size() & (hvd.size() - 1):
        with pytest.raises(NotImplementedError):
            hvd.allreduce(own(4), op=hvd.Adasum)
        return
    same(hvd.allreduce(own(4, 4), op=hvd.Adasum), adasum_of(stacked(4, 4)))
    results = hvd.grouped_allreduce([own(16), own(24)], op=hvd.Adasum)
    same(results, [adasum_of(stacked(16)), adasum_of(stacked(24))])
    same(hvd.allreduce(own(16) * (hvd.rank() == 0), op=hvd.Adasum), sample(0, 16))
    with process_set([0]) as first:
        if first.included():
            with pytest.raises(NotImplementedError):
                hvd.allreduce(own(4), op=hvd.Adasum, process_set=first)


def test_objects():
    offset = hvd.rank()
    assert hvd.broadcast_object(lambda: offset + 1, root_rank=1)() == 2
    value = {"rank": hvd.rank()}
    assert (hvd.broadcast_object(value) is value) == (hvd.rank() == 0)
    assert hvd.broadcast_object(value if hvd.rank() == 0 else None, name="value") == {"rank": 0}
    assert hvd.allgather_object("x" * 5000 * hvd.rank()) == ["x" * 5000 * rank for rank in ranks()]


def test_broadcast_parameters():
    for form in [
        lambda m: m.state_dict(),
        lambda m: list(m.named_parameters()),
        lambda m: list(m.parameters()),
    ]:
        model = network(seed=hvd.rank())
        assert hvd.broadcast_parameters(form(model), root_rank=1) is None
        same_weights(model, network(seed=1))


def gradient(collective, tensor, incoming):
    tensor.requires_grad_()
    result = collective(tensor)
    result.backward(incoming(result.shape))
    return tensor.grad


def test_gradient_rules():
    rank, size = hvd.rank(), hvd.size()

    def incoming(shape):
        return own(*shape)

    scales = {"prescale_factor": 3.0, "postscale_factor": 0.5}
    total, mean = stacked(4).sum(0), stacked(4).mean(0)
    same(gradient(hvd.allreduce, own(4), incoming), mean)
    same(gradient(lambda x: hvd.allreduce(x, op=hvd.Sum, **scales), own(4), incoming), total * 1.5)
    same(gradient(lambda x: hvd.allreduce(x, op=hvd.Max), own(4), incoming), stacked(4).amax(0))
    same(gradient(lambda x: hvd.grouped_allreduce([x, x * 2])[1], own(4), incoming), mean * 2)
    same(gradient(lambda x: hvd.broadcast(x, 1), own(4), incoming), mean * (rank == 1))
    same(gradient(hvd.alltoall, own(size), incoming), stacked(size)[:, rank])

    counts = [r + 1 for r in ranks()]
    expected = stacked(sum(counts)).mean(0).split(counts)[rank]
    same(gradient(hvd.allgather, own(rank + 1), incoming), expected)
    same(gradient(lambda x: hvd.grouped_allgather([x, x])[0], own(rank + 1), incoming), expected)
    returned = torch.cat([sample(r, sum(counts)).split(counts)[rank] for r in ranks()])
    splits = torch.full((size,), rank + 1, dtype=torch.int32)
    same(gradient(lambda x: hvd.alltoall(x, splits)[0], own((rank + 1) * size), incoming), returned)

    gathered = stacked(2).flatten()
    same(gradient(hvd.reducescatter, own(2 * size), incoming), gathered)
    scaled = gradient(lambda x: hvd.reducescatter(x, op=hvd.Sum, **scales), own(2 * size), incoming)
    same(scaled, gathered * size * 1.5)
    same(gradient(lambda x: hvd.grouped_reducescatter([x, x])[0], own(2 * size), incoming), gathered)
    assert not hvd.synchronize(hvd.allreduce_async(own(2).requires_grad_())).requires_grad


def test_process_sets():
    rank, members = hvd.rank(), list(ranks())[1:]
    world = hvd.global_process_set
    assert (world.process_set_id, world.ranks, world.rank()) == (0, list(ranks()), rank)
    unregistered = hvd.ProcessSet([0])
    assert unregistered.size() is None and unregistered.rank() is None
    with process_set(members[::-1]) as rest, process_set(hvd.ProcessSet([0])) as first:
        assert (rest.process_set_id, first.process_set_id) == (1, 2)
        assert (rest.ranks, rest.size(), rest.included()) == (members, len(members), rank > 0)
        for duplicate in [members, list(ranks())]:
            with pytest.raises(ValueError):
                hvd.add_process_set(duplicate)
        mine, other = (rest, first) if rank else (first, rest)
        assert mine.rank() == max(rank - 1, 0)
        with pytest.raises(ValueError):
            other.rank()
        with pytest.raises(ValueError):
            hvd.allreduce(own(2), name="outside", process_set=other)
        with pytest.raises(ValueError):
            hvd.broadcast(own(2), other.ranks[0], name="far root", process_set=mine)

        parts, root, count = stacked(6)[mine.ranks], mine.ranks[-1], mine.size()
        on = {"process_set": mine, "name": "inside"}
        same(hvd.allreduce(own(6), **on), parts.mean(0))
        same(hvd.grouped_allreduce([own(6)], **on), [parts.mean(0)])
        same(hvd.allgather(own(6), **on), parts.flatten())
        same(hvd.broadcast(own(6), root, **on), sample(root, 6))
        same(hvd.alltoall(own(6), **on), parts.view(count, count, -1)[:, mine.rank()].flatten())
        same(hvd.reducescatter(own(6), **on), parts.mean(0).chunk(count)[mine.rank()])
        assert hvd.broadcast_object(rank, root, **on) == root
        hvd.barrier(process_set=mine)
    assert rest.process_set_id is None
    assert not hvd.remove_process_set(rest) and not hvd.remove_process_set(world)


def test_the_timeline_is_complete_when_stopped_and_can_start_again():
    with tempfile.TemporaryDirectory() as folder:
        for name, mark_cycles in [("a.json", False), ("a.json", True), ("b.json", True)]:
            path = os.path.join(folder, name)
            hvd.start_timeline(path, mark_cycles=mark_cycles)
            for _ in range(3):
                hvd.allreduce(own(2), name="fc.weight")
                hvd.broadcast(own(2), 0, name="fc.bias")
                time.sleep(0.02)  # Horovod's writer is a thread of its own
            hvd.stop_timeline()
            assert os.path.exists(path) == (hvd.rank() == 0)
            if hvd.rank() == 0:
                with open(path) as file:
                    events = json.load(file)
                details = [event.get("args", {}) for event in events]
                assert any("start_time_since_epoch_in_micros" in detail for detail in details)
                assert {"allreduce.fc.weight", "broadcast.fc.bias"} <= {d.get("name") for d in details}
                phases = {event.get("name") for event in events}
                assert {"NEGOTIATE_ALLREDUCE", "ALLREDUCE", "NEGOTIATE_BROADCAST", "BROADCAST"} <= phases
                assert ("CYCLE_START" in phases) == mark_cycles


# DistributedOptimizer


def test_the_wrapper_is_a_subclass_that_shares_the_groups():
    model = network()
    original = torch.optim.Adam(model.parameters())
    names = [*model.named_parameters(), ("extra", nn.Parameter(torch.ones(1)))]
    optimizer = hvd.DistributedOptimizer(original, iter(names))
    assert optimizer is not original and isinstance(optimizer, torch.optim.Adam)
    assert type(optimizer).__name__ == "Adam" and type(optimizer) is not torch.optim.Adam
    assert optimizer.param_groups[0] is original.param_groups[0]
    assert all(optimizer._parameter_names[parameter] == name for name, parameter in model.named_parameters())


def test_the_optimizer_refuses_bad_arguments():
    model = network()
    pairs = list(model.named_parameters())
    for options in [
        {"named_parameters": list(model.parameters())},
        {"named_parameters": [*pairs, pairs[0]]},
        {"named_parameters": pairs[1:]},
        {"backward_passes_per_step": 0},
        {"gradient_predivide_factor": 2.0, "op": hvd.Sum},
        {"groups": -1},
    ]:
        with pytest.raises(ValueError):
            hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=1), **options)


class Negating:
    @staticmethod
    def compress(tensor):
        return -tensor.flatten().double(), tensor.shape

    @staticmethod
    def decompress(tensor, ctx):
        return -tensor.view(ctx).float()


def test_training_equals_one_process_with_every_option():
    variants = [
        lambda model: {},
        lambda model: {"named_parameters": None},
        lambda model: {"op": hvd.Sum},
        lambda model: {"gradient_predivide_factor": 4.0},
        lambda model: {"groups": 2},
        lambda model: {"num_groups": 3},
        lambda model: {"groups": [[model[0].weight, model[2].bias]]},
        lambda model: {"backward_passes_per_step": 3},
        lambda model: {"compression": Negating},
        lambda model: {"compression": hvd.Compression.fp16},
    ]
    for variant in variants:
        model, reference = network(), network()
        options = {"named_parameters": model.named_parameters(), **variant(model)}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.02, 0.9), **options)
        plain = torch.optim.SGD(reference.parameters(), 0.02, 0.9)
        divisor = 1 if options.get("op") == hvd.Sum else hvd.size()
        tolerance = {"rtol": 0, "atol": 3e-3 if options.get("compression") is hvd.Compression.fp16 else 1e-5}
        for step in range(3):
            optimizer.zero_grad()
            plain.zero_grad()
            # The last step of an accumulating optimizer comes early.
            for each in range(max(1, options.get("backward_passes_per_step", 1) - step // 2)):
                loss_of(model, hvd.rank(), step + each).backward()
                (sum(loss_of(reference, rank, step + each) for rank in ranks()) / divisor).backward()
            optimizer.step()
            plain.step()
            torch.testing.assert_close(model[0].weight.grad, reference[0].weight.grad, **tolerance)
        same_weights(model, reference, **tolerance)
        if hvd.rank() == 0:
            torch.testing.assert_close(
                optimizer.state_dict()["state"], plain.state_dict()["state"], **tolerance
            )


def test_gradients_pair_by_name_in_any_order_and_unused_ones_are_zero():
    sizes = {"a": 300000, "b": 300000, "c": 2, "d": 2, "lonely": 2, "unused": 2}
    parameters = {name: nn.Parameter(torch.ones(size)) for name, size in sizes.items()}
    frozen = nn.Parameter(torch.ones(1), requires_grad=False)
    order = 1 if hvd.rank() else -1
    pairs = [*parameters.items(), ("frozen", frozen)][::order]
    optimizer = hvd.DistributedOptimizer(
        torch.optim.SGD([p for _, p in pairs], lr=1, weight_decay=0.5), pairs
    )
    for name in "abcd"[::order]:
        (parameters[name] * ord(name)).sum().backward()
    if hvd.rank() == 0:
        (parameters["lonely"] * 4).sum().backward()
    optimizer.step()
    expected = {**{name: ord(name) for name in "abcd"}, "lonely": 4 / hvd.size(), "unused": 0}
    for name, value in expected.items():
        same(parameters[name].grad, torch.full((sizes[name],), float(value)))
    assert parameters["unused"].tolist() == [0.5, 0.5] and frozen.grad is None


def test_misplaced_calls_raise_assertion_errors():
    model = network()
    optimizer = wrap(model)
    loss_of(model, 0).backward()
    with pytest.raises(AssertionError):
        optimizer.zero_grad()
    with pytest.raises(AssertionError):
        loss_of(model, 0).backward()
    optimizer.step()
    optimizer.zero_grad()
    optimizer.set_backward_passes_per_step(2)
    loss_of(model, 0).backward()
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.zero_grad()
    loss_of(model, 0).backward()
    loss_of(model, 0).backward()
    optimizer.step()


def test_synchronize_for_clipping():
    weight = nn.Parameter(torch.zeros(1))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1), [("clipped", weight)], op=hvd.Sum)
    weight.sum().backward()
    optimizer.synchronize()
    assert weight.grad.item() == hvd.size()
    weight.grad.clamp_(max=0.5)
    with warnings.catch_warnings(), optimizer.skip_synchronize():
        warnings.simplefilter("error")
        optimizer.step()
    assert weight.item() == -0.5

    optimizer.zero_grad()
    weight.sum().backward()
    optimizer.synchronize()
    with pytest.warns(UserWarning) as caught:
        optimizer.step()
    assert len(caught) == 1
    assert "optimizer.step() called without optimizer.skip_synchronize()" in str(caught[0].message)
    assert weight.grad.item() == hvd.size() ** 2


def test_sparse_gradients_stay_sparse():
    for sparse_as_dense in [False, True]:
        torch.manual_seed(0)
        model = nn.Embedding(9, 2, sparse=True)
        reference = copy.deepcopy(model)
        optimizer = wrap(model, sparse_as_dense=sparse_as_dense)
        model(torch.tensor([0, hvd.rank() + 1])).square().sum().backward()
        for rank in ranks():
            (reference(torch.tensor([0, rank + 1])).square().sum() / hvd.size()).backward()
        optimizer.step()
        assert model.weight.grad.is_sparse
        same(model.weight.grad.to_dense(), reference.weight.grad.to_dense())


def test_adasum_combines_the_changes_of_local_steps():
    if hvd.size() & (hvd.size() - 1):
        with pytest.raises(NotImplementedError):
            model = network()
            optimizer = wrap(model, op=hvd.Adasum)
            optimizer.step()
        return
    model, changes = network(), []
    for rank in ranks():
        alone = network()
        loss_of(alone, rank).backward()
        torch.optim.Adam(alone.parameters(), lr=0.1).step()
        changes.append({name: value - model.state_dict()[name] for name, value in alone.state_dict().items()})
    expected = {
        name: value + adasum_of([c[name] for c in changes]) for name, value in model.state_dict().items()
    }
    optimizer = wrap(model, torch.optim.Adam, op=hvd.Adasum)
    loss_of(model, hvd.rank()).backward()
    optimizer.synchronize()
    optimizer.step()
    same(dict(model.state_dict()), expected)
    with pytest.raises(AssertionError), optimizer.skip_synchronize():
        pass


def test_broadcast_optimizer_state_copies_state_and_options():
    def trained(rank):
        model = network()
        optimizer = torch.optim.Adam(
            model.parameters(), 0.1 * (rank + 1), (0.5, 0.9 - rank / 10), amsgrad=True
        )
        for step in range(rank + 1):
            loss_of(model, rank, step).backward()
            optimizer.step()
        return optimizer

    optimizer, expected = trained(hvd.rank()), trained(1).state_dict()
    hvd.broadcast_optimizer_state(optimizer, root_rank=1)
    same(optimizer.state_dict()["state"], expected["state"])
    assert optimizer.state_dict()["param_groups"] == expected["param_groups"]
    assert type(optimizer.param_groups[0]["betas"]) is tuple
    with pytest.raises(ValueError):
        hvd.broadcast_optimizer_state(torch.optim.LBFGS(network().parameters()), 0)


def test_broadcasting_a_fresh_optimizer_leaves_zero_gradients():
    model = nn.Sequential(nn.Embedding(4, 2, sparse=True), nn.Linear(2, 2))
    model[1].bias.requires_grad_(False)
    optimizer = wrap(model)
    hvd.broadcast_optimizer_state(optimizer, 0, model)
    assert model[1].bias.grad is None
    same(model[1].weight.grad, torch.zeros(2, 2))
    assert model[0].weight.grad.is_sparse and not model[0].weight.grad.to_dense().any()


def test_sync_batch_norm_refuses_flat_input():
    with pytest.raises(ValueError):
        hvd.SyncBatchNorm(3)(torch.ones(3))


def test_torch_state_syncs_commits_and_restores_in_place():
    model = network(hvd.rank())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1 + hvd.rank(), momentum=0.9)
    loss_of(model, hvd.rank()).backward()
    optimizer.step()
    state = hvd.elastic.TorchState(model, optimizer, batch=20 + hvd.rank())
    roots = hvd.broadcast_object(copy.deepcopy(model), name="roots")
    state.batch, state.untracked = -1, 1
    state.sync()
    same_weights(model, roots)
    assert state.batch == 20 and optimizer.param_groups[0]["lr"] == 0.1
    state.batch = 21
    state.commit()
    momenta = copy.deepcopy(optimizer.state_dict()["state"])
    optimizer.step()
    state.batch, state.untracked = 22, 2
    state.restore()
    same_weights(model, roots)
    same(optimizer.state_dict()["state"], momenta)
    assert state.model is model and state.optimizer is optimizer and (state.batch, state.untracked) == (21, 2)

    state.model = network(7)
    nn.init.zeros_(state.model[0].weight)
    state.restore()
    same_weights(state.model, network(7))
    assert hvd.elastic.TorchState().model is None


def test_state_handlers_callbacks_and_host_updates():
    from horovod.common.exceptions import HostsUpdatedInterrupt
    from horovod.torch.elastic import state as handlers

    events = []

    class Recorder(handlers.StateHandler):
        def save(self):
            events.append(f"save {self.value}")

        def restore(self):
            events.append("restore")

        def sync(self):
            events.append("sync")

    registry = handlers.get_handler_registry()
    handlers.set_handler_registry([*registry, (complex, Recorder)])
    try:
        state = hvd.elastic.TorchState(number=1j)
    finally:
        handlers.set_handler_registry(registry)
    state.register_reset_callbacks([lambda: events.append("reset")])
    state.number = 2j
    state.restore()
    state.sync()
    state.on_reset()
    assert events == ["save 2j", "restore", "sync", "reset"]
    for timestamp, update in enumerate([1, 2], 1):
        state.on_hosts_updated(timestamp, update)
        with pytest.raises(HostsUpdatedInterrupt) as raised:
            state.commit()
        assert raised.value.skip_sync == (update == 1)
    state.check_host_updates()


def test_the_elastic_sampler_deals_out_what_remains():
    def share(indices):
        return (indices + indices[: -len(indices) % hvd.size()])[hvd.rank() :: hvd.size()]

    assert list(hvd.elastic.ElasticSampler(range(7), shuffle=False)) == share(list(range(7)))
    sampler, order = hvd.elastic.ElasticSampler(range(23), seed=5), list(range(23))
    sampler.set_epoch(2)
    random.Random(7).shuffle(order)
    state = hvd.elastic.TorchState(sampler=sampler)
    sampler.record_batch(99, 2)
    assert list(sampler) == share(order)
    state.commit()
    sampler.record_batch(0, 2)
    state.restore()
    state.sync()
    rest = order[2 * hvd.size() :]
    assert sampler.state_dict() == {"epoch": 2, "processed_num": 2 * hvd.size()}
    assert sampler.remaining_indices == rest and list(sampler) == share(rest)
    assert len(sampler) == sampler.num_samples == sampler.total_size / hvd.size() == len(share(rest))
    sampler.set_epoch(3)
    assert sampler.processed_num == 0 and len(sampler.remaining_indices) == 23


# Horovod numbers unnamed calls, and these leave the ranks' counts unequal. So they come last.


def test_an_optimizer_on_a_process_set():
    members = list(ranks())[1:]
    with process_set(members) as rest:
        model, reference = network(), network()
        optimizer = wrap(model, process_set=rest)
        loss_of(model, hvd.rank()).backward()
        optimizer.step()
        team = members if rest.included() else [0]
        (sum(loss_of(reference, rank) for rank in team) / len(team)).backward()
        torch.optim.SGD(reference.parameters(), lr=0.1).step()
        same_weights(model, reference)


def test_join():
    last = hvd.size() // 2
    if hvd.rank() == last:
        four = torch.tensor([4.0])
        same(hvd.allreduce(four, name="mean"), four / hvd.size())
        assert hvd.allreduce(four, name="least", op=hvd.Min).item() == 0
        same(hvd.grouped_allreduce([four, four.long()], name="both", op=hvd.Sum), [four, four.long()])
        with pytest.raises(hvd.HorovodInternalError):
            hvd.allgather(four, name="gathered")
        with pytest.raises(hvd.HorovodInternalError):
            hvd.broadcast(four, last, name="sent")
        model, reference = network(), network()
        optimizer = wrap(model)
        loss_of(model, 0).backward()
        optimizer.step()
        (loss_of(reference, 0) / hvd.size()).backward()
        same(model[0].weight.grad, reference[0].weight.grad)
    assert hvd.join() == last
