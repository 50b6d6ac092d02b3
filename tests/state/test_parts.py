"""A State knows an object of gradwire's only by its participants."""

import pytest
from torch import nn

import gradwire as gw
from gradwire.runtime.participant import STORE, Participant
from gradwire.state.parts import Parts


class Tally(Participant):
    kind = STORE

    def __init__(self, count):
        self.count, self.calls = count, []

    def settle(self):
        self.calls.append("settle")

    def worker_state(self):
        return self.count

    def load_worker_state(self, state, *, resized):
        self.count = state


class Owner:
    def __init__(self, *participants):
        self.participants = participants

    def __participants__(self):
        return self.participants


class Layer(nn.Identity, Owner):
    def __init__(self, *participants):
        super().__init__()
        self.participants = participants


def test_a_store_counts_once_and_only_stores_are_numbered():
    shared, own = Tally(0), Tally(0)
    parts = Parts({"trainer": Owner(Participant(), shared, own), "model": nn.Sequential(Layer(shared))})
    assert list(parts.stores.items()) == [(shared, ["model.0:0", "trainer:0"]), (own, ["trainer:1"])]
    assert list(parts.capture()) == ["model", "store-0", "store-1"]


def test_a_store_is_found_by_its_path_when_its_number_has_changed(tmp_path):
    first, second = Tally(1), Tally(2)
    gw.State(a=Owner(first), b=Owner(second), follower=Owner(Participant())).save(tmp_path)
    assert first.calls == second.calls == ["settle"]
    resumed = Tally(0)
    state = gw.State(b=Owner(resumed))
    assert state.load(tmp_path) and resumed.count == 2
    assert list(vars(state)) == ["b"]
    with pytest.raises(gw.UsageError, match="no KVStore contents for 'c'"):
        gw.State(c=Owner(resumed)).load(tmp_path)
