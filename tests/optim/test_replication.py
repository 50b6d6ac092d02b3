import copy

import pytest
import torch
from torch import nn, optim

import gradwire as gw
from tests.optim.reference import (
    adam,
    assert_matches,
    batch,
    mlp,
    run,
    share,
    simple_step,
)


def test_only_rank_0_has_loaded_a_checkpoint(shard):
    def check():
        torch.manual_seed(0)
        alone = nn.Sequential(mlp(), nn.BatchNorm1d(1)).double()
        plain = optim.AdamW(alone.parameters(), lr=0.02)
        simple_step(alone, plain, batch(0))
        model = nn.Sequential(mlp(), nn.BatchNorm1d(1)).double()
        optimizer = optim.AdamW(model.parameters())
        if gw.rank() == 0:
            model.load_state_dict(alone.state_dict())
            optimizer.load_state_dict(copy.deepcopy(plain.state_dict()))
        optimizer = gw.DistributedOptimizer(optimizer, model, shard=shard)
        assert_matches(model, alone, 0)
        simple_step(model.eval(), optimizer, share(batch(1)))
        simple_step(alone.eval(), plain, batch(1))
        assert_matches(model, alone)

    run(check)


def test_different_models_are_named():
    def check():
        model = nn.Linear(2, 3 + (gw.rank() == 2))
        with pytest.raises(gw.MismatchError, match=r"rank 2 has weight: torch.float32 \(4, 2\)"):
            gw.DistributedOptimizer(adam(model.parameters()), model)

    run(check)
