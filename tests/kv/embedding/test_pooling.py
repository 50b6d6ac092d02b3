"""Bags, weights and padding, against torch's layers."""

import random

import pytest
import torch
from torch import nn

import gradwire as gw
from tests.kv.helpers import seeded

ROWS = 7


def assert_trains_alike(table, layer, *arguments, use=lambda out: out):
    got, wanted = use(table(*arguments)), use(layer(*arguments))
    torch.testing.assert_close(got, wanted)
    slopes = seeded(1, *got.shape)
    ((got + wanted) * slopes).sum().backward()
    torch.optim.SGD(layer.parameters(), lr=0.01).step()
    torch.testing.assert_close(table.to_embedding(torch.arange(ROWS)).weight, layer.weight)


@pytest.mark.parametrize("seed", range(40))
def test_any_bags_equal_torchs(seed):
    draw = random.Random(seed)
    mode, padding, has_last = draw.choice(["sum", "mean", "max"]), draw.choice([None, 0, 3]), seed % 2 == 0
    options = {"mode": mode, "padding_idx": padding, "include_last_offset": has_last}
    rows, dim = draw.choice([ROWS, None]), draw.choice([1, 7, 8, 16, 21])
    bag = gw.kv.EmbeddingBag(rows, dim, "local", optimizer=gw.kv.optimizer("sgd"), **options)
    layer = nn.EmbeddingBag.from_pretrained(
        bag.to_embedding(torch.arange(ROWS)).weight.data, False, **options
    )
    lengths = torch.tensor([0, *(draw.choice([0, 1, 2, 9]) for _ in range(4)), 1])
    ids = torch.tensor([draw.randrange(ROWS) for _ in range(lengths.sum())])
    offsets = lengths.cumsum(0)[: None if has_last else -1]
    if seed % 5 == 0:
        ids, offsets = ids.repeat(3, 1), None
    elif seed % 5 == 1:
        ids, offsets = ids.unsqueeze(1), None
    weights = seeded(seed, *ids.shape) if mode == "sum" and seed % 3 else None
    assert_trains_alike(bag, layer, ids, offsets, weights)


@pytest.mark.parametrize(
    "use",
    [
        lambda out: torch.cat([torch.ones(3, 5), out], 1),
        lambda out: out.sum(0),
        lambda out: out.sum(1),
        lambda out: out.T.contiguous(),
    ],
    ids=["some columns", "one row for all", "one column for all", "transposed"],
)
def test_a_gradient_may_have_any_strides(use):
    bag = gw.kv.EmbeddingBag(ROWS, 21, "local", optimizer=gw.kv.optimizer("sgd"))
    layer, ids = bag.to_embedding_bag(), torch.tensor([[0, 3], [3, 6], [1, 1]])
    assert_trains_alike(bag, layer, ids, use=use)


def test_weights_that_learn_get_torchs_gradient():
    bag = gw.kv.EmbeddingBag(ROWS, 3, "local", mode="sum", padding_idx=2, optimizer=gw.kv.optimizer("sgd"))
    ids, weights = torch.tensor([[1, 2], [4, 1]]), seeded(0, 2, 2).requires_grad_()
    ours, torchs = (
        torch.autograd.grad(layer(ids, None, weights).square().sum(), weights)
        for layer in (bag, bag.to_embedding_bag())
    )
    torch.testing.assert_close(ours, torchs)


@pytest.mark.parametrize(("rows", "padding"), [(ROWS, 2), (ROWS, -5), (None, 2)])
def test_padding_gives_zeros_and_never_learns(rows, padding):
    table = gw.kv.Embedding(rows, 3, "local", padding_idx=padding, optimizer=gw.kv.optimizer("sgd"))
    layer = table.to_embedding(torch.arange(ROWS))
    assert layer.padding_idx == table.padding_idx == 2 and not layer.weight[2].any()
    assert_trains_alike(table, layer, torch.tensor([[2, 1], [6, 2]]))
    assert not table(torch.tensor([2])).any()
    assert rows or table.ids().tolist() == [1, 6]


def test_a_negative_padding_id_of_a_growing_table_is_that_id():
    bag = gw.kv.EmbeddingBag(None, 3, "local", padding_idx=-1)
    assert torch.equal(bag(torch.tensor([[5, -1, -1]])), bag(torch.tensor([[5]])))


def test_a_padding_row_that_torch_would_give_out_is_refused():
    table, layer = gw.kv.Embedding(ROWS, 3, "local", padding_idx=0), nn.Embedding(ROWS, 3, padding_idx=0)
    table.load_state_dict(layer.state_dict())
    assert torch.equal(table(torch.arange(ROWS)), layer.weight)
    with pytest.raises(gw.UsageError, match="gives zeros for padding_idx=0"):
        table.load_state_dict({"weight": torch.ones(ROWS, 3)})


@pytest.mark.parametrize(
    ("offsets", "has_last", "message"),
    [
        (None, False, "1-D ids with a 1-D tensor of offsets"),
        (torch.tensor([0.0]), False, "int64 or int32 offsets"),
        (torch.tensor([1, 2]), False, "rise from 0 to at most 3"),
        (torch.tensor([0, 2, 1]), False, "rise from 0"),
        (torch.tensor([0, 4]), False, "at most 3"),
        (torch.tensor([0, 2]), True, "must end with 3"),
        (torch.tensor([], dtype=torch.int64), True, "must end with 3"),
    ],
)
def test_bad_offsets_are_named_before_any_row_is_added(offsets, has_last, message):
    bag = gw.kv.EmbeddingBag(None, 2, "local", include_last_offset=has_last)
    with pytest.raises(gw.UsageError, match=message):
        bag(torch.arange(3), offsets)
    assert not len(bag.ids())


@pytest.mark.parametrize("padding", [ROWS, -ROWS - 1, 0.5])
def test_padding_must_be_an_id(padding):
    with pytest.raises(gw.UsageError, match="padding_idx must be"):
        gw.kv.Embedding(ROWS, 2, "local", padding_idx=padding)
