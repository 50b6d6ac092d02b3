"""Each operation of torch.distributed gives what it gives on Gloo, on seeded random inputs."""

import os
import random
import warnings
from inspect import signature
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import gradwire as gw
from tests.backend.support import SIZE, default_group, drawn, gloo, on_workers, pool

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64]
SHAPES = [(1,), (5,), (3, 4), (2, 1, 3), (70_001,), (), (0,), (300_000,)]


class Case:
    """Every member draws the same case, and its own tensors for it."""

    def __init__(self, seed, group):
        self._seed, self._count = seed, 0
        self.random = choose = random.Random(seed)
        self.group, self.rank, self.size = group, dist.get_rank(group), dist.get_world_size(group)
        self.shape = SHAPES[seed % len(SHAPES)]
        self.dtype = choose.choice(FLOATS + INTEGERS)
        ops = [ReduceOp.SUM, ReduceOp.MIN, ReduceOp.MAX, ReduceOp.PRODUCT]
        self.op = choose.choice(ops + [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR] * (self.dtype in INTEGERS))
        self.root = choose.randrange(self.size)
        self.is_root = self.rank == self.root
        self.rows = [[choose.randrange(4) for _ in range(self.size)] for _ in range(self.size)]
        self._is_async = choose.random() < 0.5

    def tensor(self, shape=None):
        self._count += 1
        seed = (self._seed * 100 + self._count) * SIZE + self.rank
        return drawn(seed, self.shape if shape is None else shape, self.dtype)

    def tensors(self):
        return [self.tensor() for _ in range(self.size)]

    def whole(self):
        first, *rest = self.shape or (1,)
        return self.tensor((self.size * first, *rest))

    def share(self):
        return self.tensor(self.shape or (1,))

    def call(self, function, *args, **kwargs):
        work = function(*args, **kwargs, group=self.group, async_op=self._is_async)
        if self._is_async:
            work.wait()


def all_reduce(case):
    case.call(dist.all_reduce, tensor := case.tensor(), case.op)
    return tensor


def all_reduce_coalesced(case):
    case.call(dist.all_reduce_coalesced, tensors := [case.tensor(), case.tensor((7,))], case.op)
    return tensors


def reduce(case):
    case.call(dist.reduce, tensor := case.tensor(), group_dst=case.root, op=case.op)
    return tensor if case.is_root else None  # Gloo leaves partial sums elsewhere


def broadcast(case):
    case.call(dist.broadcast, tensor := case.tensor(), group_src=case.root)
    return tensor


def all_gather(case):
    case.call(dist.all_gather, outs := case.tensors(), case.tensor())
    return outs


def all_gather_into_tensor(case):
    case.call(dist.all_gather_into_tensor, out := case.whole(), case.share())
    return out


def all_gather_coalesced(case):
    outs = [[case.share(), case.tensor((2,))] for _ in range(case.size)]
    case.call(dist.all_gather_coalesced, outs, [case.share(), case.tensor((2,))])
    return outs


def gather(case):
    own, outs = case.tensor(), case.tensors() if case.is_root else None
    case.call(dist.gather, own, outs, group_dst=case.root)
    return outs


def scatter(case):
    out, parts = case.tensor(), case.tensors() if case.is_root else None
    case.call(dist.scatter, out, parts, group_src=case.root)
    return out


def reduce_scatter(case):
    case.call(dist.reduce_scatter, out := case.tensor(), case.tensors(), case.op)
    return out


def reduce_scatter_tensor(case):
    case.call(dist.reduce_scatter_tensor, out := case.share(), case.whole(), case.op)
    return out


def all_to_all_single(case):
    case.call(dist.all_to_all_single, out := case.whole(), case.whole())
    return out


def all_to_all_single_uneven(case):
    sent, received = case.rows[case.rank], [row[case.rank] for row in case.rows]
    out = case.tensor((sum(received), 3))
    case.call(dist.all_to_all_single, out, case.tensor((sum(sent), 3)), received, sent)
    return out


def coalescing_manager(case):
    results = [case.tensor(), case.tensor((2,)), case.whole(), case.whole(), case.share(), case.share()]
    for calls in (
        [(dist.all_reduce, tensor, case.op) for tensor in results[:2]],
        [(dist.all_gather_into_tensor, out, case.share()) for out in results[2:4]],
        [(dist.reduce_scatter_tensor, out, case.whole(), case.op) for out in results[4:]],
    ):
        with dist._coalescing_manager(case.group):
            for function, *arguments in calls:
                function(*arguments, group=case.group)
    return results


def batch_isend_irecv(case):
    outs, ahead, behind = (
        [case.tensor(), case.tensor()],
        (case.rank + 1) % case.size,
        (case.rank - 1) % case.size,
    )
    sends = [dist.P2POp(dist.isend, case.tensor(), None, case.group, tag, ahead) for tag in (1, 2)]
    receives = [dist.P2POp(dist.irecv, outs[tag - 1], None, case.group, tag, behind) for tag in (2, 1)]
    for work in dist.batch_isend_irecv(sends + receives):
        work.wait()
    return outs


def objects(case):
    own, options = [case.rank, "é" * case.rank, case.tensor((3,)).tolist()], {"group": case.group}
    everyones, roots, share, copied = [None] * case.size, [None] * case.size, [None], list(own)
    dist.all_gather_object(everyones, own, **options)
    dist.gather_object(own, roots if case.is_root else None, group_dst=case.root, **options)
    dist.scatter_object_list(share, everyones[::-1], group_src=case.root, **options)
    dist.broadcast_object_list(copied, group_src=case.root, **options)
    if case.rank == 0:
        dist.send_object_list(own, group_dst=1, **options)
    elif case.rank == 1:
        dist.recv_object_list(own, group_src=0, **options)
    return torch.tensor(list(repr([everyones, roots, share, copied, own]).encode()))


def sparse_all_reduce(case):
    tensor = (drawn(case.rank + case.root, (6, 3)) * (drawn(case.rank, (6, 1)) > 0)).to_sparse(
        1 + case.root % 2
    )
    case.call(dist.all_reduce, tensor)
    return tensor.indices(), tensor.values()


def complex_and_boolean(case):
    tensors = [drawn(case.rank, (9,), dtype) for dtype in (torch.complex64, torch.bool)]
    case.call(dist.all_reduce, tensors[0])
    case.call(dist.all_reduce, tensors[1], ReduceOp.MAX)
    return tensors


OPERATIONS = [
    all_reduce,
    all_reduce_coalesced,
    reduce,
    broadcast,
    all_gather,
    all_gather_into_tensor,
    all_gather_coalesced,
    gather,
    scatter,
    reduce_scatter,
    reduce_scatter_tensor,
    all_to_all_single,
    all_to_all_single_uneven,
    coalescing_manager,
    batch_isend_irecv,
    objects,
    sparse_all_reduce,
    complex_and_boolean,
]


def compare(ours, theirs, seeds, operations=OPERATIONS):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # of the names that all supported versions have
        for number, operation in enumerate(OPERATIONS):
            for seed in range(number * 101, number * 101 + seeds * (operation in operations)):
                results = [operation(Case(seed, group)) for group in (ours, theirs)]
                label = f"{operation.__name__}, seed {seed}"
                torch.testing.assert_close(*results, rtol=0, atol=0, msg=f"{label}: {{}}".format)


@on_workers
def test_the_default_group():
    compare(dist.group.WORLD, gloo(), seeds=len(SHAPES))


@on_workers
def test_a_subgroup():
    ours, theirs = dist.new_group([0, 2]), gloo([0, 2])
    if dist.get_rank() != 1:
        assert dist.get_backend(ours) == "gradwire"
        compare(ours, theirs, seeds=3)


def test_over_tcp():
    def run():
        gw.shutdown()
        try:
            with mock.patch.dict(os.environ, GRADWIRE_TRANSPORT="gloo"), default_group():
                compare(dist.group.WORLD, gloo(), seeds=3)
        finally:
            gw.shutdown()

    pool().run(run)


@on_workers
def test_a_group_of_one():
    groups = [dist.new_subgroups(1, backend=name)[0] for name in ("gradwire", "gloo")]
    compare(*groups, seeds=1, operations=set(OPERATIONS) - {batch_isend_irecv, objects})


@pytest.mark.skipif("sort_ranks" not in signature(dist.new_group).parameters, reason="this torch sorts ranks")
@on_workers
def test_a_group_whose_ranks_are_not_in_order():
    groups = [dist.new_group([2, 0, 1], backend=name, sort_ranks=False) for name in ("gradwire", "gloo")]
    compare(*groups, seeds=2)


@on_workers
def test_what_only_nccl_has_matches_one_process():
    rank = dist.get_rank()
    inputs = [drawn(each, (SIZE, 4)) for each in range(SIZE)]
    factors = [0.5, 2.0, 0.25]
    for op, expected in (
        (ReduceOp.AVG, sum(inputs) / SIZE),
        (dist._make_nccl_premul_sum(factors[rank]), sum(map(torch.mul, inputs, factors))),
        (dist._make_nccl_premul_sum(torch.tensor([0.5])), sum(inputs) / 2),
    ):
        own, total, at_root, share = inputs[rank], inputs[rank].clone(), inputs[rank].clone(), torch.empty(4)
        dist.all_reduce(total, op)
        dist.reduce(at_root, 1, op)
        dist.reduce_scatter_tensor(share, own, op)
        torch.testing.assert_close(
            (total, at_root, share), (expected, expected if rank == 1 else own, expected[rank])
        )
        assert torch.equal(own, drawn(rank, (SIZE, 4)))

    dist.all_gather(outs := [torch.empty(each, 2) for each in range(SIZE)], drawn(rank, (rank, 2)))
    torch.testing.assert_close(outs, [drawn(each, (each, 2)) for each in range(SIZE)])
    dist.reduce_scatter(out := torch.empty(rank), [torch.full((each,), 1.0 + rank) for each in range(SIZE)])
    assert out.tolist() == [6] * rank
    outs = [torch.empty(rank + 2 * each) for each in range(SIZE)]
    dist.all_to_all(outs, [drawn(rank, (each + 2 * rank,)) for each in range(SIZE)])
    torch.testing.assert_close(outs, [drawn(each, (rank + 2 * each,)) for each in range(SIZE)])


@on_workers
def test_tensors_that_are_not_contiguous():
    rank, inputs = dist.get_rank(), [drawn(each, (SIZE, 4)).t() for each in range(SIZE)]
    dist.all_reduce(total := inputs[rank].clone())
    dist.all_gather_into_tensor(whole := torch.empty(SIZE, 4 * SIZE).t(), inputs[rank])
    dist.reduce_scatter_tensor(share := torch.empty(SIZE, 4).t(), whole)
    work = dist.isend(inputs[rank], (rank + 1) % SIZE)
    dist.recv(received := torch.empty(SIZE, 4).t(), (rank - 1) % SIZE)
    work.wait()
    expected = sum(inputs), torch.cat(inputs), SIZE * inputs[rank], inputs[rank - 1]
    torch.testing.assert_close((total, whole, share, received), expected)
