"""An optimizer can be pickled. Whatever holds a store refuses, and says what to do."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

import gradwire as gw

RELEASED = Path(__file__).parent / "fixtures" / "optimizer-v1.pickle"  # sgd with momentum, after one update


def test_the_first_version_of_a_pickled_optimizer_still_loads_and_is_still_what_is_written():
    optimizer, store = pickle.loads(RELEASED.read_bytes()), gw.kv.create()
    assert (optimizer.name, optimizer.momentum, optimizer.num_update) == ("sgd", 0.5, 1)
    assert pickle.dumps(optimizer, 2) == RELEASED.read_bytes()
    optimizer.learning_rate = 1
    store.set_optimizer(optimizer)
    store.init("w", torch.zeros(1))
    for _ in range(2):
        store.push("w", torch.ones(1))
    assert store.pull("w").item() == -2.5


def test_a_copied_optimizer_has_its_own_options():
    optimizer = gw.kv.optimizer("adam", learning_rate=0.5)
    other = copy.deepcopy(optimizer)
    optimizer.learning_rate = 0.1
    assert other.learning_rate == 0.5


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.deepcopy])
def test_a_model_with_a_table_and_its_trainer_are_refused_with_the_remedy(duplicate):
    store = gw.kv.create()
    model = nn.Sequential(gw.kv.Embedding(3, 2, store), nn.Linear(2, 1))
    trainer = gw.kv.Trainer(model, "sgd", kvstore=store)
    model(torch.tensor([1])).sum().backward()
    trainer.step(1)
    for holder in (store, model, trainer):
        with pytest.raises(gw.UsageError, match=r"save it with gw\.State"):
            duplicate(holder)
