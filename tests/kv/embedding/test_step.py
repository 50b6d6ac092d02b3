"""Tables inside the module of a `gw.DistributedOptimizer`, against one process."""

import contextlib
from functools import partial

import pytest
import torch
from torch import nn

import gradwire as gw
from tests.kv.conftest import pool_of
from tests.kv.embedding import programs
from tests.kv.embedding.programs import RATE, Model, Run, batch, compare, own
from tests.kv.store.test_elastic import strike_once


def wrap(model, optimizer, **options):
    optimizer = gw.DistributedOptimizer(optimizer, model, **options)
    return Run(model, optimizer, share=own, no_sync=optimizer.no_sync)


def clipping(run):
    plain = partial(nn.utils.clip_grad_norm_, list(run.model.parameters()))
    scaler = torch.amp.GradScaler("cpu")
    for step, norm_type in enumerate([2, 1, torch.inf]):
        run.optimizer.zero_grad()
        scaler.scale(run.loss(step)).backward()
        scaler.unscale_(run.optimizer)
        (plain if run.is_plain else run.optimizer.clip_grad_norm_)(0.5, norm_type)
        scaler.step(run.optimizer)
        scaler.update()


def only_the_table_overflows(run):
    scaler = torch.amp.GradScaler("cpu")
    for step in range(2):
        run.optimizer.zero_grad()
        loss = run.loss(step)
        if step == 0 and (run.is_plain or gw.rank() == gw.size() - 1):
            loss = loss + run.model.words(torch.tensor([0])).sum() * 1e38
        scaler.scale(loss).backward()
        scaler.step(run.optimizer)
        scaler.update()


def only_tables_learn(run):
    run.model.head.requires_grad_(False)
    programs.accumulation(run)
    programs.loss_scale(run)


def weighted_shares(run):
    """Rank r has r + 1 samples in the first pass, and one in the second."""
    for step in range(2):
        run.optimizer.zero_grad()
        first = batch(step)[: sum(range(gw.size() + 1))].split(list(range(1, gw.size() + 1)))
        second = batch(step + 10)[: gw.size()].split(1)
        for ids in [torch.cat(first + second)] if run.is_plain else [first[gw.rank()], second[gw.rank()]]:
            with contextlib.nullcontext() if run.is_plain else run.optimizer.weighted(len(ids)):
                run.model(ids).square().mean().backward()
        run.optimizer.step()


def joining(run):
    """Rank r has 1 + 10 r batches, and changes the tables' rate after the first."""
    with contextlib.nullcontext() if run.is_plain else run.optimizer.join():
        for step in range(1 + 10 * (gw.size() - 1 if run.is_plain else gw.rank())):
            shares = batch(step).tensor_split(gw.size())
            ids = torch.cat(shares[(step + 9) // 10 :]) if run.is_plain else shares[gw.rank()]
            run.optimizer.zero_grad()
            run.model(ids).square().mean().backward()
            if step:
                run.optimizer.param_groups[0]["lr"] = RATE / 2
                if not run.is_plain:
                    run.model.sgd.learning_rate = RATE / 2
            run.optimizer.step()


def prefetching(run):
    for step in range(4):
        run.optimizer.zero_grad()
        for number in (2 * step, 2 * step + 1):
            loss = run.loss(number)
            if not run.is_plain:
                run.model.words.prefetch(own(batch(number + 1))[:, 0])
                run.model.inner["bag"].prefetch(own(batch(number + 1)))
            loss.backward()
        if step != 1:
            run.optimizer.step()


PROGRAMS = [
    *programs.ANY_WRAPPER,
    clipping,
    only_the_table_overflows,
    only_tables_learn,
    weighted_shares,
    joining,
    prefetching,
]
# Workers, the table's `reduce`, and `shard`.
SETTINGS = [("alone", "mean", False), ("one server", "sum", False), ("shards in three workers", "mean", True)]


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize(("layout", "reduce", "shard"), SETTINGS)
def test_tables_train_as_in_one_process(layout, reduce, shard, program):
    def work():
        gw.init()
        assert compare(program, partial(wrap, shard=shard), model=Model(reduce=reduce)) == []

    work() if layout == "alone" else pool_of(layout).run(work)


def test_a_loop_that_freezes_parameters_and_misses_a_table_is_named():
    def program(run):
        run.model.inner.requires_grad_(True)
        run.model.head.bias.requires_grad = False
        programs.plain_steps(run)

    [logged] = compare(program, wrap)
    assert "'embedding0' goes on learning" in logged


def test_a_step_with_no_lookup_is_no_step_of_adams(pool):
    def work():
        adam = gw.kv.optimizer("adam", learning_rate=0.1, lazy_update=False, epsilon=1e-12)
        model = nn.Sequential(gw.kv.Embedding(4, 2, optimizer=adam, reduce="mean"), nn.PReLU())
        twin = model[0].to_embedding()
        ours = gw.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0), model)
        for table, optimizer in [(model[0], ours), (twin, torch.optim.Adam(twin.parameters(), 0.1))]:
            for ids in ([0, 1], None, [1, 2]):
                optimizer.zero_grad()
                model[1](torch.ones(1) if ids is None else table(torch.tensor(ids))).sum().backward()
                optimizer.step()
        torch.testing.assert_close(model[0].to_embedding().weight, twin.weight)

    pool.run(work)


def accumulate_elastically(folder, victims):
    """Commits after each of a step's two passes. `victims` gives the rank that dies in some passes."""
    gw.init()
    model = Model(reduce="sum")
    outside = gw.kv.Embedding(1, 1, model.words.store, optimizer=model.sgd, std=0)
    optimizer = gw.DistributedOptimizer(torch.optim.SGD(model.parameters(), RATE), model)
    state = gw.State(model=model, outside=outside, optimizer=optimizer, passes=0)

    @gw.elastic
    def run(state):
        while state.passes < 8:
            ends_step = state.passes % 2
            with contextlib.nullcontext() if ends_step else outside.no_sync():
                (
                    model(own(batch(state.passes))).square().mean() + outside(torch.tensor([0])).sum()
                ).backward()
            if ends_step:
                optimizer.step()
                optimizer.zero_grad()
            if state.passes == 5:
                model.inner.requires_grad_(False)
            if victims.get(state.passes) == gw.rank():
                strike_once(folder, f"pass-{state.passes}", gw.rank())
            state.passes += 1
            state.commit()

    run(state)
    return model.twin().state_dict(), outside.to_embedding().weight.item(), gw.size()


@pytest.mark.slow
def test_a_job_shrinks_in_the_middle_of_an_accumulation(tmp_path):
    expected, _, _ = accumulate_elastically(tmp_path, {})
    [(weights, outside, workers)] = gw.run(
        lambda: accumulate_elastically(tmp_path, {5: 1}), workers=2, servers=1, min_workers=1
    )
    torch.testing.assert_close(weights, expected)
    assert (outside, workers) == (pytest.approx(-8 * RATE), 1)
