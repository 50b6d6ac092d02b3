"""A synchronous table in the wrapped model trains as `nn.Embedding` would."""

import copy
import logging
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

import gradwire as gw
from tests.optim.reference import Plain, run, share


class Scorer(nn.Module):
    def __init__(self, table, head):
        super().__init__()
        self.table, self.head = table, head

    def forward(self, ids):
        return (self.head(self.table(ids)) - ids[:, None].float().sin()).square().mean()


def scorers(**options):
    torch.manual_seed(0)
    table = gw.kv.Embedding(9, 4, optimizer=gw.kv.optimizer("sgd", learning_rate=0.1), reduce="mean")
    model = Scorer(table, nn.Linear(4, 1))
    alone = Scorer(table.to_embedding(), copy.deepcopy(model.head))
    fused = options.pop("fused", False)
    Plain(plain := optim.SGD(alone.parameters(), lr=0.1))
    optimizer = gw.DistributedOptimizer(optim.SGD(model.parameters(), lr=0.1, fused=fused), model, **options)
    return model, optimizer, alone, plain


def ids_of(seed, count=12):
    return torch.randint(9, (count,), generator=torch.Generator().manual_seed(seed))


def assert_equal(model, alone):
    model.table.store.barrier()
    assert_close(model.table.to_embedding().weight, alone.table.weight)
    assert_close(model.head.state_dict(), alone.head.state_dict())
    model.table.store.barrier()


@pytest.mark.parametrize("counts", [False, True], ids=["feed", "weighted"])
def test_accumulation_with_unequal_shares_and_clipping(shard, counts):
    def check():
        feed = SimpleNamespace(last_share=None)
        model, optimizer, alone, plain = scorers(shard=shard, feed=feed)
        for step in range(3):
            model(ids_of(9)).backward()
            (optimizer if step % 2 else model).zero_grad()
            if counts:  # the pass above had no count
                optimizer.zero_grad()
            plain.zero_grad()
            batches = []
            for number, sizes in enumerate([[1, 0, 6], [2, 5, 3], [4, 1, 0]]):
                batches.append(ids_of(10 * step + number, sum(sizes)))
                own, feed.last_share = batches[-1].split(sizes)[gw.rank()], (sizes[gw.rank()], sum(sizes))
                block = optimizer.weighted(len(own)) if counts else nullcontext()
                with optimizer.no_sync() if number == step else nullcontext(), block:
                    model(own).backward()
            sum(map(alone, [torch.cat(batches)] if counts else batches)).backward()
            norm_type = (2, 1, torch.inf)[step]
            assert_close(optimizer.clip_grad_norm_(0.2, norm_type), plain.clip_grad_norm_(0.2, norm_type))
            optimizer.step()
            plain.step()
        assert_equal(model, alone)

    run(check)


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"shard": True}], ids=str)
def test_an_overflow_in_either_part_on_one_rank_skips_both_everywhere(options):
    def check():
        model, optimizer, alone, plain = scorers(**options)
        scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
        for step in range(4):
            optimizer.zero_grad()
            loss = model(share(ids_of(step)))
            if gw.rank() == 1 and step in (1, 2):
                loss = loss + torch.inf * (model.table(ids_of(0)) if step == 1 else model.head.bias).sum()
            scaler.scale(loss).backward()
            if step == 3:
                scaler.unscale_(optimizer)
                optimizer.clip_grad_norm_(0.1)
            scaler.step(optimizer)
            scaler.update()
            if step in (0, 3):
                plain.zero_grad()
                alone(ids_of(step)).backward()
                plain.clip_grad_norm_(0.1 if step else torch.inf)
                plain.step()
        assert scaler.get_scale() == 16
        assert_equal(model, alone)

    run(check)


def test_join_and_ranks_that_look_nothing_up(shard):
    def loss(model, step, rank):
        return model.head.bias.sum() if step == rank - 1 else model(ids_of(step + 10 * rank))

    def check():
        model, optimizer, alone, plain = scorers(shard=shard)
        with optimizer.join():
            for step in range(2 * gw.rank()):
                optimizer.zero_grad()
                loss(model, step, gw.rank()).backward()
                optimizer.clip_grad_norm_(0.3)
                optimizer.step()
        for step in range(4):
            plain.zero_grad()
            torch.stack([loss(alone, step, rank) for rank in range(3) if step < 2 * rank]).mean().backward()
            plain.clip_grad_norm_(0.3)
            plain.step()
        assert_equal(model, alone)

    run(check)


@pytest.mark.parametrize("workers", [1, 3])
def test_only_the_table_trains(shard, workers):
    def check():
        model, optimizer, alone, plain = scorers(shard=shard)
        for network, trainer, ids in ((model, optimizer, share(ids_of(0))), (alone, plain, ids_of(0))):
            network.head.requires_grad_(False)
            scaler = torch.amp.GradScaler("cpu")
            for _ in range(2):
                trainer.zero_grad()
                scaler.scale(network(ids)).backward()
                scaler.step(trainer)
                scaler.update()
        assert_equal(model, alone)

    run(check, workers)


@pytest.mark.parametrize("deals_again", [False, True])
def test_a_commit_holds_gradients_that_wait_for_their_step(shard, deals_again):
    def check():
        model, optimizer, alone, plain = scorers(shard=shard)
        (participant,) = optimizer.__participants__()
        batches = [ids_of(number, 5 + number).split([1, 4, number]) for number in range(3)]

        def backward(number):
            with optimizer.weighted(len(own := batches[number][gw.rank()])):
                model(own).backward()

        backward(0)
        with optimizer.no_sync():
            backward(1)
        progress = copy.deepcopy(participant.progress())
        backward(0)
        participant.leave_generation()
        participant.enter_generation()
        participant.forget_step()
        participant.load_progress(progress, gw.allgather_object(progress) if deals_again else [])
        backward(2)
        optimizer.step()
        alone(torch.cat([ids for each in batches for ids in each])).backward()
        plain.step()
        assert_equal(model, alone)

    run(check)


def test_setting_each_grad_to_none_clears_the_table_too():
    def check():
        model, optimizer, alone, plain = scorers()
        for network, trainer, part in ((model, optimizer, share), (alone, plain, lambda ids: ids)):
            (network(part(ids_of(0))) * torch.inf).backward()
            for parameter in network.parameters():
                parameter.grad = None
            network(part(ids_of(1))).backward()
            network.head.zero_grad()
            network(part(ids_of(2))).backward()
            trainer.step()
        assert_equal(model, alone)

    run(check)


def test_a_table_follows_the_newest_optimizer_and_says_so_if_that_never_steps():
    def check():
        model, optimizer, alone, plain = scorers()
        model.extra = nn.Parameter(torch.zeros(1))
        newer = gw.DistributedOptimizer(optim.SGD([model.extra]), model)
        with mock.patch.object(logging.getLogger("gradwire.optim"), "warning") as warning:
            for _ in range(20):
                (model(ids_of(0)) * 0).backward()
                optimizer.step()
        assert "not being updated" in warning.call_args[0][0]
        del newer
        optimizer.step()
        for network, trainer in ((model, optimizer), (alone, plain)):
            (network(ids_of(1)) + network(ids_of(2))).backward()
            network(ids_of(1)).backward()
            trainer.step()
        assert_equal(model, alone)

    run(check)


@pytest.mark.parametrize("workers", [1, 3])
def test_loops_over_the_parameters_warn_that_they_miss_the_table(workers):
    def clip(model, loss):
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)

    def halve(model, loss):
        loss.backward()
        model.head.weight.grad /= 2

    def fill(model, loss):
        (model.head.weight.grad,) = torch.autograd.grad(loss, model.head.weight)

    def check():
        scripts = {clip: "clip_grad_norm_", halve: "scale the loss", fill: "by hand"}
        for script, words in {**scripts, lambda _, loss: loss.backward(): None}.items():
            model, optimizer, _, _ = scorers()
            with mock.patch.object(logging.getLogger("gradwire.optim"), "warning") as warning:
                for _ in range(2):
                    optimizer.zero_grad()
                    script(model, model(ids_of(0)))
                    optimizer.step()
            assert [words in call[0][0] for call in warning.call_args_list] == ([True] if words else [])

    run(check, workers)


@pytest.mark.parametrize("cause", ["before wrapping", "group="])
def test_a_table_that_cannot_wait_for_the_step_is_named(cause):
    def check():
        model, optimizer, _, _ = scorers(group=[gw.rank()] if cause == "group=" else None)
        if cause != "group=":
            model.table = gw.kv.Embedding(9, 4, optimizer=gw.kv.optimizer("sgd"))
        with mock.patch.object(logging.getLogger("gradwire.optim"), "warning") as warning:
            for _ in range(2):
                model(ids_of(0)).backward()
                optimizer.step()
        (call,) = warning.call_args_list
        assert call[0][2] == model.table.__step_tables__()[0].key and cause in call[0][3]

    run(check)
