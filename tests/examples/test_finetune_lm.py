"""`examples/finetune_lm.py` against plain PyTorch, with a tiny GPT-2 and a tokenizer of whole words."""

import json
import random

import pytest
import torch
from safetensors.torch import load_file

from gradwire.feed.sampling.order import shuffled
from tests.support.jobs import gradwire_run, write_script
from tests.support.requirements import ROOT

WORDS = ["<end>", "the", "a", "cat", "café", "sat", "ran", "on", "past", "mat"]
LENGTH, BATCH, ACCUMULATE, EPOCHS, LR = 12, 4, 3, 2, 0.003
# Worker 1 dies once, in the second epoch, with a batch's gradients accumulated.
SCRIPT = """
    import itertools, os
    import common, finetune_lm
    import gradwire as gw

    count_targets, calls = finetune_lm.count_targets, itertools.count(1)

    def count_or_die(*arguments):
        if next(calls) == 10 and gw.rank() == 1 and not os.path.exists("killed"):
            os.mkdir("killed")
            os.kill(os.getpid(), 9)
        return count_targets(*arguments)

    finetune_lm.count_targets = count_or_die
    common.run(finetune_lm.main)
"""


def save_tiny_model(folder):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token=WORDS[0]).save_pretrained(folder)
    sizes = {"vocab_size": len(WORDS), "n_positions": LENGTH, "n_embd": 16, "n_layer": 1, "n_head": 2}
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    model.save_pretrained(folder)
    return model.eval()


def write_text(path, paragraphs, **options):
    """Gives the samples that the example should make of it. The last paragraph needs two."""
    rng = random.Random(path.name)
    lengths = [rng.choice([1, 2, LENGTH - 2]) for _ in range(paragraphs - 1)] + [LENGTH + 2]
    *short, long = [[0, *(rng.randrange(1, len(WORDS)) for _ in range(n)), 0] for n in lengths]
    text = "\n \n\n".join("\n".join(WORDS[n] for n in ids[1:-1]) for ids in (*short, long))
    path.write_text(text, **options)
    return [torch.tensor(ids) for ids in (*short, long[:LENGTH], long[LENGTH - 1 :])]


def token_losses(model, samples):
    """One sample at a time, so with no padding."""
    logits = torch.cat([model(sample[None, :-1]).logits[0] for sample in samples])
    return torch.nn.functional.cross_entropy(logits, torch.cat([s[1:] for s in samples]), reduction="none")


def train_alone(model, samples):
    """Gives the last epoch's mean loss."""
    optimizer = torch.optim.AdamW(model.parameters(), LR)
    orders = [torch.tensor(shuffled(len(samples), 0, epoch, 0, len(samples))) for epoch in range(EPOCHS)]
    steps = [indices for order in orders for indices in order.split(BATCH * ACCUMULATE)]
    losses = []
    for step, indices in enumerate(steps):
        optimizer.param_groups[0]["lr"] = LR * (1 - step / len(steps))
        optimizer.zero_grad()
        losses.append(token_losses(model, [samples[index] for index in indices]))
        losses[-1].mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return torch.cat(losses[-len(steps) // EPOCHS :]).mean().item()


@pytest.mark.slow
def test_two_workers_of_which_one_dies_end_as_one_process_does(tmp_path):
    model = save_tiny_model(tmp_path / "tiny")
    # 17 and 5 samples: in each last batch, worker 1's share is empty. An epoch's last step is short too.
    train = write_text(tmp_path / "train.txt", 16, encoding="utf-16", newline="\r\n")
    valid = write_text(tmp_path / "valid.txt", 4, encoding="utf-8")
    files = ["--model", "tiny", "--train", "train.txt", "--valid", "valid.txt"]
    sizes = ["--length", LENGTH, "--batch-size", BATCH, "--accumulate", ACCUMULATE, "--epochs", EPOCHS]
    job = ["-n", 2, "--feeders", 1, "--max-restarts", 1, write_script(tmp_path, SCRIPT)]
    environment = {"PYTHONPATH": ROOT / "examples", "HF_HUB_OFFLINE": 1}
    outcome = gradwire_run(*job, *files, *sizes, "--lr", LR, cwd=tmp_path, env=environment, timeout_s=280)
    metrics = json.loads(outcome.succeeded().lines(0)[-1])
    assert "was killed by SIGKILL; replacing it" in outcome.stderr, outcome

    assert metrics["train_loss"] == pytest.approx(train_alone(model, train), abs=1e-5)
    assert metrics["valid_loss"] == pytest.approx(token_losses(model, valid).mean().item(), abs=1e-5)
    saved, expected = load_file(tmp_path / "finetuned/model/model.safetensors"), model.state_dict()
    assert saved.keys() == expected.keys() - {"lm_head.weight"}  # which is tied to the embedding
    for name, weight in saved.items():
        torch.testing.assert_close(weight, expected[name], rtol=0, atol=LR / 50)
