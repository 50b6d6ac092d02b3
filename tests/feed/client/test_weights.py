"""Which share a backward pass is weighted by, and the warnings about training on shares."""

import itertools
import logging.handlers
import pickle

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import TensorDataset, default_collate

import gradwire as gw
from tests.feed.datasets import Numbers
from tests.feed.helpers import feeds_of, indices
from tests.support.pool import shared_pool

DATA = TensorDataset(torch.randn(9, 3), torch.randn(9, 1))
WEIGHTS = [1.0, 1.0, 0.0]  # worker 1's, of global batches of 4, 4 and 1


@pytest.fixture
def model():
    return torch.nn.Identity()


@pytest.fixture
def second_worker(model):
    def build(source=DATA, **options):
        feed = feeds_of(2, source, global_batch_size=4, **options)[1]
        return feed, feed.__weights__(model)

    return build


def one_ahead(batches):
    return (batch for batch, _ in itertools.pairwise(itertools.chain(batches, [None])))


def claims(batches, model, weights, prepare):
    found = []
    for inputs, _ in batches:
        model(input=prepare(inputs))
        found.append(weights.peek())
        assert weights.claim() == found[-1]
    return found


@pytest.mark.parametrize("empty_share", ["empty", "pad"])
@pytest.mark.parametrize("loop", [iter, list, one_ahead])
def test_a_batch_is_recognised_however_early_it_was_fetched(second_worker, model, loop, empty_share, caplog):
    feed, weights = second_worker(empty_share=empty_share)
    found = claims(loop(feed), model, weights, lambda inputs: inputs[:, :2])
    assert found == WEIGHTS and not caplog.text
    torch.jit.script(model)  # no hook is left


def test_a_model_can_be_pickled_while_batches_wait(second_worker, model):
    feed, _weights = second_worker()
    (inputs, _), *_ = feed
    assert b"gradwire" not in pickle.dumps(model) and pickle.loads(pickle.dumps(model))(inputs) is inputs


def test_copied_batches_are_weighted_by_their_order(second_worker, model, caplog):
    feed, weights = second_worker()
    assert claims(feed, model, weights, torch.clone) == WEIGHTS
    with torch.no_grad():
        list(feed)
    assert claims(feed, model, weights, torch.clone) == WEIGHTS and not caplog.text


@pytest.mark.parametrize("loop", [list, one_ahead])
def test_copied_batches_that_were_fetched_ahead_draw_a_warning_if_they_differ(
    second_worker, model, loop, caplog
):
    feed, weights = second_worker(drop_last=True)
    assert claims(loop(feed), model, weights, torch.clone) == [1.0, 1.0] and not caplog.text
    feed, weights = second_worker()
    claims(loop(feed), model, weights, torch.clone)
    assert caplog.text.count("optimizer.weighted") == 1


def test_a_step_that_is_rolled_back_before_backward_is_no_fetching_ahead(second_worker, model, caplog):
    feed, weights = second_worker()
    start = feed.state_dict()
    next(iter(feed))
    feed.load_state_dict(start)
    assert claims(feed, model, weights, torch.clone) == WEIGHTS and not caplog.text


def test_a_second_pass_through_one_graph_has_the_same_weight(second_worker, model, caplog):
    feed, weights = second_worker()
    first, _, last = feed
    model(first)
    assert (weights.claim(), weights.claim()) == (1.0, 1.0) and not caplog.text
    model(first), model(last)
    weights.claim()
    assert "optimizer.weighted" in caplog.text


@pytest.mark.parametrize(
    ("collate", "warns"),
    [
        (lambda samples: default_collate(samples[1:]), True),
        (lambda samples: {"x": default_collate(samples[1:])[0]}, True),
        (lambda samples: None, True),
        (default_collate, False),
        (list, False),
        (lambda samples: tuple(zip(*samples, strict=True)), False),
        (lambda samples: default_collate(samples * 2), False),
        (lambda samples: pad_sequence([inputs for inputs, _ in samples]), False),
        (lambda samples: object(), False),
    ],
)
def test_a_collate_fn_that_drops_samples_draws_a_warning(second_worker, collate, warns, caplog):
    feed, weights = second_worker(collate_fn=collate, drop_last=True)
    for _ in feed:
        weights.claim()
    assert caplog.text.count("optimizer.weighted") == warns


def test_padding_is_one_real_sample_that_does_not_count(second_worker):
    feed, weights = second_worker(Numbers(5), empty_share="pad")
    seen = [(indices([batch]), feed.last_share, weights.is_padding()) for batch in feed]
    assert seen == [([2, 3], (2, 4), False), ([4], (0, 1), True)]


def test_no_batch_is_taken_for_padding_if_the_feed_does_not_pad(second_worker, caplog):
    feed, weights = second_worker()
    assert not any(weights.peek_padding() or weights.is_padding() for _ in list(feed)) and not caplog.text


def test_a_failure_is_put_down_to_an_empty_share_only_while_one_is_held():
    def hints():
        feed, member = gw.Feed(DATA, global_batch_size=4), gw.collectives.world.current().member
        during = [member.crash_hint for _ in feed]
        after = member.crash_hint
        gathered = list(feed)
        found = [*during, after, member.crash_hint]
        del gathered
        for _ in feed:
            pass
        return [hint is not None and 'empty_share="pad"' in hint for hint in found]

    assert shared_pool(workers=2).run(hints) == [[False] * 5, [False, False, True, False, True]]


@pytest.mark.parametrize(
    ("way", "warning"),
    [
        ("alone", "nothing has combined their gradients"),
        ("by hand", None),
        ("wrapped", None),
        ("padded", "the sample that pads an empty share"),
    ],
)
def test_training_that_ignores_the_shares_draws_a_warning(way, warning):
    def train():
        logged = logging.handlers.BufferingHandler(100)
        logging.getLogger("gradwire.feed").addHandler(logged)
        feed = gw.Feed(DATA, global_batch_size=4, empty_share="pad" if way == "padded" else "empty")
        model = torch.nn.Linear(3, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        if way in ("wrapped", "padded"):
            optimizer = gw.DistributedOptimizer(optimizer, model)
        for inputs, _ in feed:
            optimizer.zero_grad()
            (loss := model(inputs).sum()).backward()
            gw.allreduce(loss.detach())
            for parameter in model.parameters() if way == "by hand" else ():
                parameter.grad = gw.allreduce(parameter.grad)
            optimizer.step()
        logging.getLogger("gradwire.feed").removeHandler(logged)
        return [record.getMessage() for record in logged.buffer]

    messages = shared_pool(workers=2).run(train)[1]
    assert [warning in message for message in messages] == [True] if warning else not messages
