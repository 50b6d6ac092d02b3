import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close

import gradwire as gw
from tests.optim.reference import (
    assert_matches,
    batch,
    both_normalised,
    loss_of,
    sgd,
    share,
    simple_step,
)
from tests.support.pool import shared_pool


def test_batch_norm_forgets_the_feed_of_an_earlier_optimizer():
    def check():
        feed = SimpleNamespace(last_share=(gw.rank(), 3))  # a feed keeps the share of its last batch
        (model, _), (alone, plain) = both_normalised(feed=feed)
        simple_step(model, gw.DistributedOptimizer(sgd(model.parameters()), model), share(batch(0)))
        simple_step(alone, plain, batch(0))
        assert_matches(model, alone)

    shared_pool(3).run(check)


@pytest.mark.parametrize("options", [{}, {"affine": False, "momentum": None}, {"track_running_stats": False}])
def test_sync_batch_norm_equals_one_batch_norm_on_all_samples(options):
    def check():
        torch.manual_seed(0)
        sizes, whole = [5, 0, 1], (torch.randn(6, 3, 2, 2, dtype=torch.float64) + 1e4).requires_grad_()
        own = whole.detach().split(sizes)[gw.rank()].requires_grad_()
        norm, plain = gw.SyncBatchNorm(3, **options).double(), nn.BatchNorm2d(3, **options).double()
        output, expected = norm(own), plain(whole)
        output.sin().sum().backward()
        expected.sin().sum().backward()
        assert_close(output, expected.split(sizes)[gw.rank()])
        assert_close(own.grad, whole.grad.split(sizes)[gw.rank()])
        assert_close(norm.state_dict(), plain.state_dict())
        for ours, theirs in zip(norm.parameters(), plain.parameters(), strict=True):
            assert_close(gw.allreduce(ours.grad, "sum"), theirs.grad)
        halved = torch.randn(4, 3, dtype=torch.bfloat16, requires_grad=True)
        gw.SyncBatchNorm(3, **options)(halved).sum().backward()
        assert halved.grad.dtype is torch.bfloat16
        if gw.rank() == 0:
            assert_close(norm.eval()(own), plain.eval()(own))

    shared_pool(3).run(check)


class ThenRelu(nn.BatchNorm2d):
    def __init__(self):
        super().__init__(3)
        self.activation = nn.PReLU()

    def forward(self, x, gain=2):
        return gain * self.activation(super().forward(x))


class Functional(nn.BatchNorm2d):
    def forward(self, x):
        statistics = (self.running_mean, self.running_var)
        return F.batch_norm(x, *statistics, 1 + self.weight, self.bias, self.training, 0.3) * x.mean(1, True)


class Builtin(nn.BatchNorm2d):
    def forward(self, x):
        return torch.batch_norm(x, self.weight, self.bias, None, None, True, 0.1, 1e-3, False)


class NamesItsBase(nn.BatchNorm2d):
    def forward(self, x):
        return nn.BatchNorm2d.forward(self, x).tanh()


class Frozen(nn.BatchNorm2d):
    def forward(self, x):
        return x * (self.weight * self.running_var.rsqrt()).view(-1, 1, 1) + self.bias.view(-1, 1, 1)


class ChannelsLast(nn.modules.batchnorm._BatchNorm):
    def _check_input_dim(self, x):
        assert x.dim() == 2

    def forward(self, x):
        return super().forward(x.movedim(1, -1).reshape(-1, 3)).view(len(x), 2, 2, 3).movedim(-1, 1)


class TorchsThenTanh(nn.SyncBatchNorm):
    def forward(self, x):
        return super().forward(x).tanh()


class Nested(nn.BatchNorm2d):
    def __init__(self):
        super().__init__(3)
        self.inner = NamesItsBase(3)

    def forward(self, x):
        return self.inner(x.sin()) * super().forward(x)


class FreezesItsNorms(nn.Sequential):
    def train(self, mode=True):
        for layer in self:
            layer.train(mode and not isinstance(layer, nn.BatchNorm2d))
        return self


class Aliased(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = self.second = nn.BatchNorm2d(3)
        self.unregistered = [self.first]

    def forward(self, x):
        return self.unregistered[0](self.second(self.first(x).sin()).sin())


def hooked():
    layer = nn.BatchNorm2d(3)
    layer.gain = 3
    layer.register_forward_pre_hook(lambda _, args: args[0].sin())
    layer.register_forward_hook(lambda module, _, output: output * module.gain)
    layer.register_full_backward_hook(lambda _, inputs, outputs: (2 * inputs[0],))
    layer.register_buffer("scratch", torch.ones(1), persistent=False)
    return layer


def patched():
    layer = nn.BatchNorm2d(3)
    original = layer.forward
    layer.forward = lambda x: original(x).tanh()
    return layer


def parametrized():
    return parametrize.register_parametrization(nn.BatchNorm2d(3), "weight", nn.Softplus())


def no_longer_tracking():
    layer = nn.BatchNorm2d(3)
    layer.track_running_stats = False
    return layer


LAYERS = {
    "super": ThenRelu,
    "functional": lambda: Functional(3),
    "builtin": lambda: Builtin(3),
    "base by name": lambda: NamesItsBase(3),
    "frozen": lambda: Frozen(3),
    "channels last": lambda: ChannelsLast(3),
    "torch's": lambda: nn.SyncBatchNorm(3),
    "subclass of torch's": lambda: TorchsThenTanh(3),
    "nested": Nested,
    "isinstance": lambda: FreezesItsNorms(nn.BatchNorm2d(3)),
    "aliased": Aliased,
    "hooked": hooked,
    "patched": patched,
    "parametrized": parametrized,
    "pruned": lambda: prune.l1_unstructured(nn.BatchNorm2d(3), "weight", 1),
    "lazy": lambda: nn.LazyBatchNorm2d(momentum=None),
    "evaluating": lambda: nn.BatchNorm2d(3).eval(),
    "no longer tracking": no_longer_tracking,
}


def assert_computes_alike(model, plain):
    sizes, whole = [4, 0, 2], torch.randn(6, 3, 2, 2, dtype=torch.float64, requires_grad=True)
    own = whole.detach().split(sizes)[gw.rank()].requires_grad_()
    output, expected = model(own), plain(whole)
    output.sin().sum().backward()
    expected.sin().sum().backward()
    assert_close(output, expected.split(sizes)[gw.rank()])
    assert_close(own.grad, whole.grad.split(sizes)[gw.rank()])
    assert_close(model.state_dict(), plain.state_dict())
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_close(gw.allreduce(ours.grad, "sum"), theirs.grad)


@pytest.mark.parametrize("kind", LAYERS)
def test_conversion_changes_nothing_but_the_statistics(kind):
    def check():
        torch.manual_seed(0)
        model, plain = (
            gw.SyncBatchNorm.convert_sync_batchnorm(LAYERS[kind]().double()),
            LAYERS[kind]().double(),
        )
        assert_computes_alike(model, plain)
        assert_computes_alike(model.train(), plain.train())
        if gw.rank() == 0:
            x = torch.randn(2, 3, 2, 2, dtype=torch.float64)
            assert_close(model.eval()(x), plain.eval()(x))

    shared_pool(3).run(check)


def test_converted_layers_can_be_copied_pickled_and_converted_again():
    def check():
        torch.manual_seed(0)
        plain = nn.Sequential(ThenRelu(), nn.BatchNorm2d(3), nn.LazyBatchNorm2d(), parametrized()).double()
        model = nn.Sequential(ThenRelu(), nn.BatchNorm2d(3), nn.LazyBatchNorm2d(), parametrized()).double()
        for _ in range(2):
            assert gw.SyncBatchNorm.convert_sync_batchnorm(model) is model
        assert_computes_alike(model, plain)
        assert_computes_alike(copy.deepcopy(model), copy.deepcopy(plain))
        for network in (model, plain):
            parametrize.remove_parametrizations(network[3], "weight")
        model, plain = pickle.loads(pickle.dumps((model, plain)))
        assert all(isinstance(layer, gw.SyncBatchNorm) for layer in model)
        assert_computes_alike(model, plain)

    shared_pool(3).run(check)


def test_a_layer_that_takes_its_own_statistics_is_refused():
    class Centering(nn.BatchNorm1d):
        def forward(self, x):
            return x - x.mean(0)

    def check():
        with pytest.raises(gw.UsageError, match=r"Centering.*its own mean\(\)"):
            gw.SyncBatchNorm.convert_sync_batchnorm(Centering(3))(torch.ones(2, 3))

    shared_pool(3).run(check)


def test_horovods_class_converts_too_and_keeps_to_a_group():
    def check():
        import horovod.torch as hvd

        hvd.init()
        torch.manual_seed(0)
        model = hvd.SyncBatchNorm.convert_sync_batchnorm(ThenRelu().double())
        assert isinstance(model, hvd.SyncBatchNorm)
        assert_computes_alike(model, ThenRelu().double())
        if gw.rank() < 2:
            pair, x = hvd.SyncBatchNorm.convert_sync_batchnorm(nn.BatchNorm1d(6).double(), range(2)), batch(0)
            assert_close(pair(x.chunk(2)[gw.rank()]), nn.BatchNorm1d(6).double()(x).chunk(2)[gw.rank()])

    shared_pool(3).run(check)


def by_formula(layer, inputs, _):
    variance, mean = torch.var_mean(inputs[0], (0, 2), correction=0, keepdim=True)
    return (inputs[0] - mean) / (variance + layer.eps).sqrt() * layer.weight[:, None] + layer.bias[:, None]


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("sizes", [[4, 4, 4], [5, 1, 2], [3, 0, 1]])
def test_a_penalty_on_derivatives_trains_as_in_one_process(sizes, order):
    def train(model, optimizer, x):
        optimizer.zero_grad()
        slopes = scores = model(x.requires_grad_()).tanh()
        for _ in range(order):
            (slopes,) = torch.autograd.grad(slopes.sin().sum(), x, create_graph=True)
        (scores.mean() + (slopes.norm(dim=1) - 1).square().mean()).backward()
        optimizer.step()

    def check():
        job, reference = both_normalised(feed=SimpleNamespace(last_share=(sizes[gw.rank()], sum(sizes))))
        if order == 2:  # torch's kernel takes the statistics for constants in a third derivative
            reference[0][2].register_forward_hook(by_formula)
        for step in range(2):
            train(*job, batch(step, sum(sizes)).split(sizes)[gw.rank()])
            train(*reference, batch(step, sum(sizes)))
        assert_matches(job[0], reference[0])

    shared_pool(3).run(check)


@pytest.mark.filterwarnings("ignore:Using backward")
def test_a_backward_that_keeps_its_graph_is_weighted_like_any_other():
    def check():
        sizes = [5, 1, 2]
        job, reference = both_normalised(feed=SimpleNamespace(last_share=(sizes[gw.rank()], 8)))
        for (model, optimizer), x in [(job, batch(0, 8).split(sizes)[gw.rank()]), (reference, batch(0, 8))]:
            loss_of(model, x).backward(create_graph=True)
            optimizer.step()
        assert_matches(job[0], reference[0])

    shared_pool(3).run(check)
