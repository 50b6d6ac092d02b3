import pytest
from torch import optim

import gradwire as gw
from gradwire.optim import optimizer_state
from tests.optim.reference import (
    assert_matches,
    batch,
    both,
    compare,
    large_mlp,
    run,
    share,
    simple_step,
)


def test_sharded_state_is_divided_guarded_and_reloadable():
    def check():
        (model, optimizer), (alone, plain) = compare(make_model=large_mlp, shard=True)
        held = sum(piece.state["exp_avg"].nbytes for piece in optimizer_state.state_pieces(optimizer))
        assert held < 0.34 * sum(parameter.nbytes for parameter in model.parameters())
        with pytest.raises(gw.UsageError, match="consolidate"):
            optimizer.state_dict()
        optimizer.consolidate()
        saved = optimizer.state_dict()
        resumed = gw.DistributedOptimizer(optim.Adam(model.parameters()), model, shard=True)
        resumed.load_state_dict(saved)
        simple_step(model, resumed, share(batch(9)))
        simple_step(alone, plain, batch(9))
        assert_matches(model, alone)
        with pytest.raises(gw.UsageError, match="newer optimizer"):
            optimizer.step()

    run(check)


class Normalised(optim.SGD):
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                parameter.grad /= parameter.grad.norm()
        return super().step(closure)


class Renamed(optim.Adam):
    pass


def test_an_optimizer_that_may_not_be_sliced_is_refused_or_split_by_tensors():
    def check():
        for make in (Normalised, optim.LBFGS):
            with pytest.raises(gw.UsageError, match="shard=False"):
                both(make_optimizer=make, shard=True)
        compare(make_optimizer=Normalised, shard="tensors")
        compare(make_optimizer=Renamed, shard=True)

    run(check)
