"""A real language model, which cannot take a batch of no samples."""

import copy

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

import gradwire as gw
from tests.support.jobs import gradwire_run, write_script
from tests.support.pool import shared_pool

pytestmark = pytest.mark.slow


def test_gpt2_trains_on_padded_shares_as_in_one_process():
    def run():
        from transformers import GPT2Config, GPT2LMHeadModel

        def train(model, optimizer, batches):
            for tokens in batches:
                optimizer.zero_grad()
                model(tokens, labels=tokens).loss.backward()
                optimizer.step()
            return model.state_dict()

        torch.manual_seed(0)
        model = GPT2LMHeadModel(
            GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=2)
        ).eval()
        alone, data = copy.deepcopy(model), torch.randint(16, (9, 6))
        with pytest.raises(RuntimeError):
            model(data[:0])
        feed = gw.Feed(data, global_batch_size=4, empty_share="pad")
        optimizer = gw.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0.1), model, feed=feed)
        expected = train(alone, torch.optim.SGD(alone.parameters(), lr=0.1), DataLoader(data, 4))
        assert_close(train(model, optimizer, feed), expected)

    shared_pool(workers=2).run(run)


def test_the_jobs_error_names_the_empty_share_and_the_option(tmp_path):
    program = """
        import gradwire as gw

        for batch in gw.Feed(range(3), global_batch_size=2):
            batch.view(len(batch), -1)
            gw.barrier()
    """
    outcome = gradwire_run("-n", 2, write_script(tmp_path, program))
    verdict = outcome.stderr.partition("the job failed")[2]
    assert outcome.status and "worker 1" in verdict and 'empty_share="pad"' in verdict, outcome
