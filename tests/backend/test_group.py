"""Work handles, errors, and the life of a group."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import gradwire as gw
from tests.backend.support import SIZE, default_group, drawn, gloo, on_workers, pool


@on_workers
def test_a_call_returns_before_the_peers_make_it_and_then_runs_unwatched():
    rank, tensor, side = dist.get_rank(), torch.ones(300_000), gloo()
    if rank == 0:
        work = dist.all_reduce(tensor, async_op=True)
        doubled = work.get_future().then(lambda done: 2 * done.value()[0])
        with pytest.raises(gw.DeadlineError):
            work.wait(timedelta(milliseconds=10))
        assert not work.is_completed() and not doubled.done()
    dist.barrier(side)
    if rank != 0:
        dist.all_reduce(tensor)
    dist.barrier(side)  # the others get here only if rank 0's call ran without a wait
    if rank == 0:
        assert torch.futures.wait_all([doubled])[0].eq(2 * SIZE).all()
        assert work.is_completed() and work.is_success() and work.result()[0] is tensor
    assert tensor.eq(SIZE).all()


@on_workers
def test_transfers_pair_by_tag_then_by_order_and_come_from_any_rank():
    rank, sizes = dist.get_rank(), (3, 100_000, 0)
    if rank != 0:
        works = [dist.isend(drawn(rank + n, (n,)), 0, tag=tag) for tag in (1, 2) for n in sizes]
        works.append(dist.isend(torch.tensor(rank), 0, tag=3))
        torch.futures.wait_all([work.get_future() for work in works])
        return
    senders = [(dist.recv(number := torch.tensor(0), tag=3), number.item()) for _ in range(2)]
    assert sorted(senders) == [(1, 1), (2, 2)]
    for tag, sender, n in [(tag, sender, n) for tag in (2, 1) for sender in (2, 1) for n in sizes]:
        dist.recv(received := torch.empty(n), sender, tag=tag)
        assert torch.equal(received, drawn(sender + n, (n,)))


@on_workers
def test_every_mismatch_names_the_ranks_and_leaves_the_group_usable():
    rank = dist.get_rank()
    odd, even = torch.ones(6 if rank == 1 else 3), torch.ones(3)

    def lists(like, only=None):
        return [like.clone() for _ in range(SIZE)] if only in (None, rank) else None

    for call in (
        lambda: dist.all_reduce(odd),
        lambda: dist.all_reduce(odd, async_op=True).get_future().then(lambda done: done.value()).wait(),
        lambda: dist.all_reduce(even.double() if rank == 1 else even),
        lambda: dist.all_reduce(even, dist.ReduceOp.MAX if rank == 1 else dist.ReduceOp.SUM),
        lambda: dist.broadcast(odd, 0),
        lambda: dist.broadcast(even, int(rank == 1)),
        lambda: dist.reduce(odd, 0),
        lambda: dist.all_gather(lists(even), odd),
        lambda: dist.all_gather_into_tensor(torch.empty(9), odd),
        lambda: dist.gather(odd, lists(even, 0), 0),
        lambda: dist.scatter(odd, lists(even, 0), 0),
        lambda: dist.reduce_scatter(odd, lists(even)),
        lambda: dist.reduce_scatter_tensor(torch.empty(1), odd),
        lambda: dist.all_to_all(lists(even), lists(odd)),
        lambda: dist.all_to_all_single(even, odd),
        lambda: dist.group.WORLD.allgather_coalesced([[each] for each in lists(even)], [odd]).wait(),
        lambda: dist.barrier() if rank == 1 else dist.all_reduce(even),
    ):
        with pytest.raises(gw.MismatchError, match=rf"(?s)worker {rank}: .*rank 1 "):
            call()
    with pytest.raises(gw.MismatchError, match=r"float32\[8\] is not 3 times float32\[3\]"):
        dist.all_gather_into_tensor(torch.empty(8), even)
    if rank != 2:
        with pytest.raises(
            gw.MismatchError, match=r"rank 0 sends float32\[3\], where rank 1 expects float32\[6\]"
        ):
            dist.send(odd, 1) if rank == 0 else dist.recv(odd, 0)
    dist.all_reduce(even)
    assert even.tolist() == [SIZE] * 3 and odd.eq(1).all()


@on_workers
def test_backward_raises_our_own_error_through_ddp():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    loss = model(torch.ones(2)).sum()
    with pytest.raises(gw.MismatchError, match="rank 1 sent barrier"):
        dist.barrier() if dist.get_rank() == 1 else loss.backward()


@on_workers
def test_what_is_lacking_or_wrong_raises_by_name():
    group, rank = dist.group.WORLD, dist.get_rank()
    for call, words in (
        (lambda: group.split_group([0]), "no split_group"),
        (lambda: dist.all_reduce(torch.ones(1), dist.ReduceOp.BAND), "bitwise_and takes integers"),
        (lambda: dist.all_reduce(torch.ones(1, device="meta")), "not on meta"),
        (lambda: dist.all_gather([torch.ones(1)], torch.ones(1)), "a list of 3 tensors"),
        (lambda: dist.isend(torch.ones(1), rank), f"cannot send to rank {rank}"),
        (lambda: dist.broadcast(torch.ones(1), group_src=3), "no rank 3"),
    ):
        with pytest.raises(gw.UsageError, match=words):
            call()


@on_workers
def test_the_short_forms_of_a_groups_methods():
    group, rank = dist.group.WORLD, dist.get_rank()
    largest, roots, total = (torch.tensor([rank]) for _ in range(3))
    group.allreduce(largest, dist.ReduceOp.MAX).wait()
    group.broadcast(roots, 1).wait()
    group.reduce(total, root=0).wait()
    group.allgather(everyones := [torch.tensor([0]) for _ in range(SIZE)], torch.tensor([rank])).wait()
    group.barrier().wait()
    assert torch.cat([largest, roots, total, *everyones]).tolist() == [2, 1, rank or 3, 0, 1, 2]
    assert group.name() == "gradwire" and (group.rank(), group.size()) == (rank, SIZE)


@on_workers
def test_autograd_and_inference_mode_do_not_notice_a_call_as_with_gloo():
    weight = torch.ones(2, requires_grad=True)
    saved = weight.exp()
    dist.all_reduce(saved)
    saved.sum().backward()
    with torch.inference_mode():
        metric = torch.ones(2)
    dist.all_reduce(metric)
    work = dist.isend(torch.ones(2, 2), (dist.get_rank() + 1) % SIZE)
    with torch.inference_mode():
        dist.recv(received := torch.zeros(2, 2).t(), (dist.get_rank() - 1) % SIZE)
    work.wait()
    assert metric.tolist() == [SIZE] * 2 and received.eq(1).all()


@on_workers
def test_timeouts_and_monitored_barrier_name_the_missing_rank():
    dist.monitored_barrier()
    dist.monitored_barrier(gloo(), timedelta(seconds=60))
    brief = timedelta(milliseconds=200)
    groups = dist.new_group([0, 1]), dist.new_group([0, 1], brief), dist.new_group([0, 1], brief)
    if dist.get_rank() == 0:
        for call in (
            lambda: dist.monitored_barrier(groups[0], brief),
            lambda: dist.all_reduce(torch.ones(1), group=groups[1]),
            lambda: dist.recv(torch.ones(1), 1, groups[2]),
        ):
            with pytest.raises(gw.DeadlineError, match="rank 1"):
                call()
    dist.barrier()


@on_workers
def test_a_peer_that_has_destroyed_the_group_is_named():
    group, rank, tensor = dist.new_group([0, 1]), dist.get_rank(), torch.ones(1)
    if rank == 1:
        dist.barrier(group)
        dist.send(tensor, 0, group)
        dist.destroy_process_group(group)
    elif rank == 0:
        dist.barrier(group)
        dist.recv(tensor, 1, group)
        for call in (dist.recv, dist.all_reduce):
            with pytest.raises(gw.PeerError, match="worker 1 has left"):
                call(tensor, group=group)
    dist.barrier()


def test_starting_again_and_starting_through_torch(tmp_path):
    def total(group=None):
        dist.all_reduce(tensor := torch.ones(1), group=group)
        return tensor.item()

    def run():
        gw.init()
        place = {"rank": gw.rank(), "world_size": SIZE}
        dist.init_process_group("gloo", init_method=f"file://{tmp_path}/gloo", **place)
        with pytest.raises(gw.UsageError, match="already runs on gloo"):
            gw.init_process_group()
        assert total(dist.new_group(backend="gradwire")) == SIZE
        dist.destroy_process_group()

        dist.init_process_group("gradwire", init_method=f"file://{tmp_path}/ours", **place)
        gw.init_process_group()
        assert total() == SIZE
        gw.shutdown()
        with pytest.raises(gw.UsageError, match=r"ended with gw\.shutdown"):
            total()
        with default_group():
            assert total() == total(gloo()) == SIZE

        with pytest.raises(gw.UsageError, match="torch's rank 0 of 1 is gradwire's"):
            dist.init_process_group("gradwire", store=dist.HashStore(), rank=0, world_size=1)
        dist.distributed_c10d._world.group_count = 0  # torch counted the group that it did not make

    pool().run(run)


def test_starting_listens_on_no_new_port():
    def run():
        import psutil

        def ports():
            return {each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"}

        gw.init()
        before = ports()
        with default_group():
            dist.barrier()
            assert ports() <= before

    pool().run(run)
