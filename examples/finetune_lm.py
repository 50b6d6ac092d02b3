"""Fine-tunes a causal language model on text files, and survives the loss of a worker.

    gradwire run -n 2 --feeders 1 --max-restarts 3 examples/finetune_lm.py --train TEXTS --valid MORE_TEXTS

Any number of workers ends with the weights that one would, to rounding. The same command resumes a run that
was stopped. The model goes to OUTPUT/model, where `from_pretrained` finds it.
"""

import argparse
import contextlib
import itertools
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import common
import torch
from readers.files import DataError, files_in, read_lines
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

import gradwire as gw

Batch = dict[str, Tensor]

IGNORED = -100  # the label that transformers leaves out of the loss


def read_paragraphs(path: Path) -> Iterator[str]:
    for file in files_in(path):
        lines = (line.rstrip() for _, line in read_lines(file))
        yield from ("\n".join(run) for has_text, run in itertools.groupby(lines, bool) if has_text)


def load_samples(path: Path, model_name: str, length: int) -> list[Tensor]:
    """Each paragraph's tokens, between end-of-text marks, in pieces of at most `length`.

    A piece starts with the last token of the one before, so every token is predicted exactly once.
    """
    if not (paragraphs := list(read_paragraphs(path))):
        raise DataError(f"{path} holds no text")
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    samples = []
    for ids in tokenizer(paragraphs, add_special_tokens=False, verbose=False)["input_ids"]:
        marked = torch.tensor([tokenizer.eos_token_id, *ids, tokenizer.eos_token_id])
        samples += [marked[start : start + length] for start in range(0, len(marked) - 1, length - 1)]
    return samples


def collate(samples: list[Tensor]) -> Batch:
    labels = pad_sequence(samples, batch_first=True, padding_value=IGNORED)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels != IGNORED, "labels": labels}


def make_feed(path: Path, args: argparse.Namespace, *, shuffle: bool) -> gw.Feed:
    return gw.Feed(
        partial(load_samples, path, args.model, args.length),  # a function, so the feeders do the tokenizing
        global_batch_size=args.batch_size,
        shuffle=shuffle,
        seed=args.seed,
        collate_fn=collate,
        device=gw.device(),
        empty_share="pad",  # a last batch may have fewer samples than workers, and GPT-2 fails on none
    )


def count_targets(batch: Batch, feed: gw.Feed) -> int:
    """How many tokens the model's loss is a mean over. A sample that only pads an empty share has none."""
    own_samples, _ = feed.last_share
    return int((batch["labels"][:, 1:] != IGNORED).sum()) if own_samples else 0


def sum_over_workers(loss: Tensor, targets: int) -> Tensor:
    """All workers' summed loss, and the number of tokens that it is for."""
    return gw.allreduce(torch.tensor([loss.item() * targets, targets], dtype=torch.float64), "sum")


@torch.no_grad()
def evaluate(model: nn.Module, feed: gw.Feed) -> float:
    """The mean loss of a token."""
    model.eval()
    loss, targets = sum(sum_over_workers(model(**batch).loss, count_targets(batch, feed)) for batch in feed)
    return float(loss / targets)


@gw.elastic
def train(state: gw.State, args: argparse.Namespace) -> None:
    """After a loss this is called again, so all that must carry over is in `state`."""
    model, optimizer, feed = state.model, state.optimizer, state.feed
    model.train(args.dropout)
    while state.epoch < args.epochs:
        for batch in feed:  # the rest of the current epoch
            state.batches += 1
            ends_step = state.batches % args.accumulate == 0 or state.batches == len(feed)
            targets = count_targets(batch, feed)
            # Each token of a step counts alike, whichever worker and batch it is in.
            with optimizer.weighted(targets), contextlib.nullcontext() if ends_step else optimizer.no_sync():
                loss = model(**batch).loss
                loss.backward()
            state.totals += sum_over_workers(loss, targets)
            if ends_step:
                optimizer.clip_grad_norm_(1.0)
                optimizer.step()
                optimizer.zero_grad()
                state.schedule.step()
                state.commit()
        state.loss = float(state.totals[0] / state.totals[1])
        state.epoch, state.batches = state.epoch + 1, 0
        state.totals.zero_()
        common.log_epoch(state.epoch, state.loss)
        state.save(args.output / "checkpoints", keep=1)


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add, positive = parser.add_argument, common.positive
    add(
        "--train",
        type=Path,
        required=True,
        help="a text file or a folder of them; blank lines end paragraphs",
    )
    add("--valid", type=Path, help="the same, to be scored at the end")
    add("--model", default="distilbert/distilgpt2", help="a name or a folder (default: %(default)s)")
    add("--output", type=Path, default=Path("finetuned"), help="default: %(default)s")
    add("--epochs", type=positive, default=1, help="default: %(default)s")
    add("--batch-size", type=positive, default=8, help="for all workers together (default: %(default)s)")
    add("--accumulate", type=positive, default=4, help="batches in a step (default: %(default)s)")
    add("--length", type=positive, default=256, help="the most tokens in a sample (default: %(default)s)")
    add("--lr", type=float, default=5e-5, help="at first; it falls to zero (default: %(default)s)")
    add("--dropout", action="store_true", help="the weights then depend on the number of workers")
    add("--seed", type=int, default=0)
    args = parser.parse_args(arguments)
    if args.length < 2:
        parser.error("--length must be at least 2: one token to read, and one to predict")
    return args


def main(arguments: list[str]) -> common.Metrics:
    args = parse(arguments)
    torch.manual_seed(args.seed + gw.rank())  # each worker has its own dropout
    feed = make_feed(args.train, args, shuffle=True)
    valid = args.valid and make_feed(args.valid, args, shuffle=False)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(gw.device())
    if args.length > (limit := getattr(model.config, "max_position_embeddings", math.inf)):
        raise gw.UsageError(f"--length is {args.length}, but {args.model} reads at most {limit} tokens")
    valid_batches = len(valid) if args.valid else 0  # reads the files, so a bad one fails before training

    optimizer = gw.DistributedOptimizer(torch.optim.AdamW(model.parameters(), args.lr), model, feed=feed)
    steps = args.epochs * math.ceil(len(feed) / args.accumulate)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
    state = gw.State(model=model, optimizer=optimizer, schedule=schedule, feed=feed)
    state.epoch, state.batches, state.loss, state.totals = 0, 0, None, torch.zeros(2, dtype=torch.float64)
    if state.load(args.output / "checkpoints"):
        common.report(f"resuming from {args.output}, after {state.epoch} of {args.epochs} epochs")
    train(state, args)

    metrics = {"train_loss": state.loss, "steps": steps, "workers": gw.size()}
    if valid_batches:
        metrics["valid_loss"] = evaluate(model, valid)
    if gw.rank() == 0:
        model.save_pretrained(args.output / "model")
        AutoTokenizer.from_pretrained(args.model).save_pretrained(args.output / "model")
    return metrics


if __name__ == "__main__":
    common.run(main)
