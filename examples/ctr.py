"""Predicts clicks on Criteo's logs, with an embedding table that lives only on the servers.

gradwire run -n 2 --servers 1 examples/ctr.py --train train.txt.gz --valid valid.txt
"""

import argparse
import itertools
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from readers import criteo
from readers.files import DataError
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits as logloss

import gradwire as gw

DIM = 10
# Rare ids get memorised once rows repeat. A small set still needs a few epochs to make enough updates.
SMALL_SET_ROWS, SMALL_SET_EPOCHS = 500_000, 3
LOG_INTERVAL_S = 10

Source = Callable[[], Iterable[criteo.Rows]]
Batch = tuple[Tensor, Tensor, Tensor, int]  # this worker's labels, dense values and ids; all workers' count


class Net(nn.Module):
    def __init__(self, store: gw.kv.KVStore, seed: int) -> None:
        super().__init__()
        self.table = gw.kv.Embedding(criteo.TABLE_ROWS, DIM, store, std=0.01, seed=seed)
        widths = [criteo.CATEGORY_FIELDS * DIM + criteo.DENSE_FIELDS, 400, 400, 400]
        hidden = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
        self.layers = nn.Sequential(*hidden, nn.Linear(widths[-1], 1))

    def forward(self, dense: Tensor, ids: Tensor) -> Tensor:
        return self.layers(torch.cat([self.table(ids).flatten(1), dense], 1)).squeeze(1)


def labelled(path: Path) -> Iterator[criteo.Rows]:
    for rows in criteo.read(path):
        if rows.labels is None:
            raise DataError(
                f"{path} has rows without labels, as Criteo's test file has; hold out training rows"
            )
        yield rows


def batches(
    blocks: Iterable[criteo.Rows], size: int, shuffle: np.random.Generator | None = None
) -> Iterator[Batch]:
    """Every worker reads all rows and keeps its share of each batch, so all take the same number of steps."""

    def share(rows: criteo.Rows) -> Batch:
        own = rows.take(np.arange(gw.rank(), len(rows.ids), gw.size()))
        labels, dense, ids = (torch.from_numpy(array).to(gw.device()) for array in own)
        return labels, dense, ids, len(rows.ids)

    waiting, step = None, size * gw.size()
    for rows in blocks:
        rows = rows.take(shuffle.permutation(len(rows.ids))) if shuffle else rows
        waiting = criteo.Rows(*map(np.concatenate, zip(waiting, rows, strict=True))) if waiting else rows
        while len(waiting.ids) >= step:
            yield share(waiting.take(slice(step)))
            waiting = waiting.take(slice(step, None))
    if waiting and len(waiting.ids):
        yield share(waiting)


def train_epoch(model: Net, trainer: gw.kv.Trainer, data: Iterable[Batch]) -> tuple[int, float]:
    """Gives the number of examples, and how many that were per second."""
    seen, started = 0, time.monotonic()
    logged = started
    for (labels, dense, ids, count), upcoming in itertools.pairwise(itertools.chain(data, [None])):
        loss = logloss(model(dense, ids), labels, reduction="sum")
        if upcoming:
            model.table.prefetch(upcoming[2])
        loss.backward()
        trainer.step(count)  # gradients are summed over workers, so this is the global batch's size
        seen += count
        if time.monotonic() - logged > LOG_INTERVAL_S:
            logged = time.monotonic()
            report(f"{seen:,} examples, {seen / (logged - started):,.0f} examples/s")
    return seen, seen / (time.monotonic() - started)


@torch.no_grad()
def evaluate(model: Net, data: Iterable[Batch]) -> dict[str, float | None]:
    """Over all workers' rows together: a mean of their AUCs would be another number."""
    pairs = torch.cat([torch.stack([labels, model(dense, ids)], 1).cpu() for labels, dense, ids, _ in data])
    labels, logits = gw.allgather(pairs).double().unbind(1)
    auc = float(roc_auc_score(labels, logits)) if 0 < labels.mean() < 1 else None
    return {"auc": auc, "logloss": logloss(logits, labels).item(), "valid_rows": len(labels)}


def report(line: str) -> None:
    if gw.rank() == 0:
        print(line, flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--train", type=Path, help="a file, or a folder of parts")
    parser.add_argument("--valid", type=Path, help="a file, or a folder of parts")
    parser.add_argument("--store", default="dist_sync", help="a KVStore's name (default: dist_sync)")
    parser.add_argument(
        "--epochs", type=int, help=f"default: {SMALL_SET_EPOCHS}, or 1 from {SMALL_SET_ROWS:,} rows"
    )
    parser.add_argument("--batch-size", type=int, default=1000, help="for each worker (default: 1000)")
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if (options.train is None) != (options.valid is None):
        parser.error("give both --train and --valid, or neither for synthetic rows")
    if options.batch_size < 1 or options.seed < 0 or (options.epochs is not None and options.epochs < 1):
        parser.error("--batch-size and --epochs must be positive, and --seed not negative")
    return options


def sources(options: argparse.Namespace) -> tuple[Source, Source]:
    if options.train is None:
        report("No files were given, so the rows are synthetic. The metrics say nothing about real clicks.")
        return lambda: [criteo.synthetic(33_000, seed=0)], lambda: [criteo.synthetic(8_000, seed=1)]
    next(labelled(options.valid))  # a wrong path should not wait until after training
    return lambda: labelled(options.train), lambda: labelled(options.valid)


def main(options: argparse.Namespace) -> None:
    store = gw.kv.create(options.store)
    if store.num_workers < gw.size():
        sys.exit(f"--store {options.store} is for one process; with more workers, use dist_sync")
    train, valid = sources(options)
    torch.manual_seed(options.seed)
    optimizer = gw.kv.optimizer("adam", learning_rate=options.lr)
    # On the Trainer's store the table shares its optimizer. A horovod store can hold no table.
    model = Net(store if store.is_capable("optimizer") else gw.kv.create("dist_sync"), options.seed).to(
        gw.device()
    )
    if model.table.store is not store:
        model.table.store.set_optimizer(gw.kv.optimizer("adam", learning_rate=options.lr))
    trainer = gw.kv.Trainer(model, optimizer, kvstore=store)
    shuffle = np.random.default_rng(options.seed)
    for epoch in itertools.count(1):
        rows, rate = train_epoch(model, trainer, batches(train(), options.batch_size, shuffle))
        if store.type == "dist_async":  # each worker has the weights as of its own last step
            store.barrier()
            store.pull(range(len(params := list(model.parameters()))), params)
        metrics = evaluate(model, batches(valid(), options.batch_size))
        report(f"epoch {epoch}: {rate:,.0f} examples/s, auc {metrics['auc']}, logloss {metrics['logloss']}")
        if epoch == (options.epochs or (SMALL_SET_EPOCHS if rows < SMALL_SET_ROWS else 1)):
            break
    facts = {
        "train_rows": rows,
        "epochs": epoch,
        "examples_per_s": round(rate),
        "synthetic": not options.train,
    }
    report(json.dumps(metrics | facts))


if __name__ == "__main__":
    try:
        main(parse_arguments())
    except (DataError, gw.UsageError) as error:
        sys.exit(f"ctr.py: {error}")
