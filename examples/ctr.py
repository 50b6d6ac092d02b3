"""Predicts clicks on Criteo's logs, with a table for each feature that lives only on the servers.

    gradwire run -n 2 --servers 1 --max-restarts 3 examples/ctr.py --train FILE --valid FILE --output DIR

With --output, the same command resumes a run that was stopped, and DIR/models is a Triton repository.
"""

import argparse
import itertools
import tempfile
import time
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import common
import numpy as np
import torch
from readers import criteo
from readers.files import DataError
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits as logloss

import gradwire as gw

FEATURES = [f"c{number + 1}" for number in range(criteo.CATEGORY_FIELDS)]
DIM = 10
# Rare ids get memorised once rows repeat. A small set still needs a few epochs to make enough updates.
SMALL_SET_ROWS, SMALL_SET_EPOCHS = 500_000, 3
LOG_STEPS, SAVE_STEPS = 200, 1000
RECORD = np.dtype([("label", "f4"), ("dense", "f4", criteo.DENSE_FIELDS), ("ids", "i8", len(FEATURES))])


class Net(nn.Module):
    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__()
        # A horovod store holds no tables.
        store = common.create_store("dist_sync" if args.store.lower() == "horovod" else args.store)
        table = partial(
            gw.kv.Embedding,
            None,  # any id may come
            DIM,
            store,
            optimizer=gw.kv.optimizer("adam", learning_rate=args.lr),
            reduce="mean",
            max_rows=args.max_rows,
            admit_after=args.admit_after,
            std=0.01,
            seed=args.seed,
        )
        self.tables = gw.kv.EmbeddingCollection({name: table(name=name) for name in FEATURES})
        widths = [len(FEATURES) * DIM + criteo.DENSE_FIELDS, 400, 400, 400]
        hidden = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
        self.layers = nn.Sequential(*hidden, nn.Linear(widths[-1], 1))

    def forward(self, dense: Tensor, ids: Tensor) -> Tensor:
        vectors = self.tables({name: ids[:, column] for column, name in enumerate(FEATURES)})
        return self.layers(torch.cat([*vectors.values(), dense], 1)).squeeze(1)


class Clicks:
    """Rows that were parsed once, into a temporary file. So they need not fit in memory to be shuffled."""

    def __init__(self, blocks: Iterable[criteo.Rows]) -> None:
        with tempfile.TemporaryFile() as file:
            for rows in blocks:
                records = np.empty(len(rows.ids), RECORD)
                records["label"], records["dense"], records["ids"] = rows
                records.tofile(file)
            self.records = np.asarray(np.memmap(file, RECORD, "r"))

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> np.void:
        return self.records[index]

    def __getitems__(self, indices: list[int]) -> np.ndarray:
        return self.records[indices]


def collate(records: np.ndarray) -> list[Tensor]:
    return [torch.from_numpy(np.asarray(records, RECORD)[field].copy()) for field in RECORD.names]


def labelled(path: Path) -> Iterator[criteo.Rows]:
    for rows in criteo.read(path):
        if rows.labels is None:
            raise DataError(
                f"{path} has rows without labels, as Criteo's test file has; hold out training rows"
            )
        yield rows


def load(path: Path | None, is_for_training: bool) -> Clicks:
    if path is None:
        return Clicks(
            [criteo.synthetic(33_000, seed=0) if is_for_training else criteo.synthetic(8_000, seed=1)]
        )
    return Clicks(labelled(path))


def make_feed(path: Path | None, args: argparse.Namespace, *, is_for_training: bool) -> gw.Feed:
    return gw.Feed(
        partial(load, path, is_for_training),  # a function, so any feeders do the parsing
        batch_size=args.batch_size,
        shuffle=is_for_training,
        seed=args.seed,
        collate_fn=collate,
        device=gw.device(),
    )


@torch.no_grad()
def evaluate(model: Net, feed: gw.Feed) -> common.Metrics:
    """Over all workers' rows together: a mean of their AUCs would be another number."""
    model.eval()
    pairs = [torch.stack([labels, model(dense, ids)], 1).cpu() for labels, dense, ids in feed.as_loader()]
    labels, logits = gw.allgather(torch.cat(pairs)).double().unbind(1)
    auc = float(roc_auc_score(labels, logits)) if 0 < labels.mean() < 1 else None
    return {"auc": auc, "logloss": logloss(logits, labels).item(), "valid_rows": len(labels)}


def save(state: gw.State, args: argparse.Namespace) -> None:
    if args.output:
        state.save(args.output / "checkpoints", keep=2, incremental=True)  # only the rows that changed


@gw.elastic
def train(state: gw.State, valid: gw.Feed, args: argparse.Namespace) -> None:
    """After a loss this is called again, so all that must carry over is in `state`."""
    model, optimizer, feed = state.model, state.optimizer, state.feed
    while state.epoch < (args.epochs or (SMALL_SET_EPOCHS if state.epoch_rows < SMALL_SET_ROWS else 1)):
        model.train()
        rows_before, started, rate = state.rows, time.monotonic(), 0
        for labels, dense, ids in feed:  # the rest of the current epoch
            optimizer.zero_grad()
            logloss(model(dense, ids), labels).backward()
            optimizer.step()  # of the tables too
            state.steps, state.rows = state.steps + 1, state.rows + feed.last_share[1]
            rate = round((state.rows - rows_before) / (time.monotonic() - started))
            if state.steps % LOG_STEPS == 0:
                common.report(f"{state.rows:,} examples, {rate:,} examples/s")
            if state.steps % SAVE_STEPS == 0:
                save(state, args)
            state.commit()
        state.metrics = metrics = evaluate(model, valid) | {"examples_per_s": rate}
        state.epoch, state.epoch_rows, state.rows = state.epoch + 1, state.rows, 0
        common.report(
            f"epoch {state.epoch}: {rate:,} examples/s, auc {metrics['auc']}, logloss {metrics['logloss']}"
        )
        save(state, args)


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add, positive = parser.add_argument, common.positive
    add("--train", type=Path, help="a file, or a folder of parts")
    add("--valid", type=Path, help="a file, or a folder of parts")
    add("--output", type=Path, help="a folder for checkpoints and the exported model (default: keep nothing)")
    add("--store", default="dist_sync", help="the name of the tables' KVStore (default: %(default)s)")
    add("--epochs", type=positive, help=f"default: {SMALL_SET_EPOCHS}, or 1 from {SMALL_SET_ROWS:,} rows")
    add("--batch-size", type=positive, default=1000, help="for each worker (default: %(default)s)")
    add("--max-rows", type=positive, default=1_000_000, help="of each table (default: %(default)s)")
    add("--admit-after", type=positive, default=2, help="steps with an id until it gets a row (default: 2)")
    add("--lr", type=float, default=1e-3)
    add("--seed", type=int, default=0)
    args = parser.parse_args(arguments)
    if (args.train is None) != (args.valid is None):
        parser.error("give both --train and --valid, or neither for synthetic rows")
    if args.seed < 0:
        parser.error("--seed must not be negative")
    return args


def main(arguments: list[str]) -> common.Metrics:
    args = parse(arguments)
    if args.train is None:
        common.report(
            "No files were given, so the rows are synthetic. The metrics say nothing about real clicks."
        )
    else:
        for path in (args.train, args.valid):
            next(labelled(path))  # a wrong path should not wait until after training
    torch.manual_seed(args.seed)
    model = Net(args).to(gw.device())
    feed = make_feed(args.train, args, is_for_training=True)
    valid = make_feed(args.valid, args, is_for_training=False)
    optimizer = gw.DistributedOptimizer(torch.optim.Adam(model.parameters(), args.lr), model, feed=feed)
    state = gw.State(
        model=model, optimizer=optimizer, feed=feed, epoch=0, steps=0, rows=0, epoch_rows=0, metrics={}
    )
    if args.output and state.load(args.output / "checkpoints"):
        common.report(f"resuming from {args.output}, after {state.steps} steps")
    train(state, valid, args)

    if args.output:  # the served model takes the same raw ids
        _, dense, ids = next(iter(valid.as_loader()))
        gw.export.triton(model, {"dense": dense[:8], "ids": ids[:8]}, args.output / "models", "clicks")
    return state.metrics | {
        "train_rows": state.epoch_rows,
        "epochs": state.epoch,
        "synthetic": not args.train,
    }


if __name__ == "__main__":
    common.run(main)
