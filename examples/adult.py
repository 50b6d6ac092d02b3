"""Predicts high incomes in the Adult census records (Becker and Kohavi; CC BY 4.0), wide and deep.

    python examples/adult.py --data DIR
    gradwire run -n 2 examples/adult.py --data DIR

The store is local_allreduce_device for one worker, and dist_sync for more. Both tables live in it, and a step
moves only the rows that its batch uses.
"""

import itertools
import zlib
from pathlib import Path

import common
import numpy as np
import torch
from readers import census, files
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits as logloss

import gradwire as gw

TABLE_ROWS, DIM = 1 << 16, 8
# The wide part has a weight for each value of a column, and for each combination in a cross.
CROSSES = [("education", "occupation"), ("relationship", "occupation"), ("marital-status", "sex")]
WIDE = [
    *zip(census.CATEGORIES),
    ("age",),
    ("hours-per-week",),
    ("capital-gain",),
    ("capital-loss",),
    *CROSSES,
]


class WideAndDeep(nn.Module):
    def __init__(self, store: gw.kv.KVStore, seed: int) -> None:
        super().__init__()
        self.wide = gw.kv.EmbeddingBag(TABLE_ROWS, 1, store, mode="sum", std=0, name="wide")
        self.deep = gw.kv.Embedding(TABLE_ROWS, DIM, store, std=0.05, seed=seed, name="deep")
        widths = [len(census.CATEGORIES) * DIM + len(census.NUMBERS), 50, 25]
        hidden = [nn.Sequential(nn.Linear(*pair), nn.ReLU()) for pair in itertools.pairwise(widths)]
        self.layers = nn.Sequential(*hidden, nn.Linear(widths[-1], 1))

    def forward(self, ids: Tensor, numbers: Tensor) -> Tensor:
        embedded = self.deep(ids[:, : len(census.CATEGORIES)]).flatten(1)
        return (self.wide(ids) + self.layers(torch.cat([embedded, numbers], 1))).squeeze(1)


def own_part(records: census.Records, train: census.Records) -> list[Tensor]:
    """This worker's ids, numbers and labels. Ids are hashes, so workers need no vocabulary in common."""
    labels, numbers, categories = (array[gw.rank() :: gw.size()] for array in records)
    columns = dict(zip(census.NUMBERS + census.CATEGORIES, [*numbers.T, *categories.T], strict=True))
    ids = [
        [
            zlib.crc32(" ".join(map(str, names + values)).encode()) % TABLE_ROWS
            for values in zip(*map(columns.get, names), strict=True)
        ]
        for names in WIDE
    ]
    known = np.log1p(train.numbers)
    scaled = np.nan_to_num((np.log1p(numbers) - np.nanmean(known, 0)) / (np.nanstd(known, 0) + 1e-6))
    tensors = torch.tensor(ids).T, torch.tensor(scaled).float(), torch.tensor(labels)
    return [tensor.to(gw.device()) for tensor in tensors]


@torch.no_grad()
def evaluate(model: WideAndDeep, ids: Tensor, numbers: Tensor, labels: Tensor) -> common.Metrics:
    """Over all workers' records together: a mean of their AUCs would be another number."""
    labels, logits = gw.allgather(torch.stack([labels, model(ids, numbers)], 1)).cpu().double().unbind(1)
    return {
        "auc": float(roc_auc_score(labels, logits)) if 0 < labels.mean() < 1 else None,
        "accuracy": ((logits > 0) == labels).double().mean().item(),
        "logloss": logloss(logits, labels).item(),
        "test_rows": len(labels),
    }


def main(arguments: list[str]) -> common.Metrics:
    parser = common.training_parser(__doc__, store=None, epochs=5, batch_size=128, lr=0.02)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--data", type=Path, help="the folder of adult.data and adult.test")
    source.add_argument("--synthesize", action="store_true", help="make up records instead")
    options = parser.parse_args(arguments)

    store = common.create_store(options.store or ("dist_sync" if gw.size() > 1 else "local_allreduce_device"))
    if options.synthesize:
        common.report("The records are synthetic. The metrics say nothing about real incomes.")
        train, test = census.synthetic(8000, seed=0), census.synthetic(2000, seed=1)
    else:
        paths = (
            files.find(options.data, f"adult.{part}*", "unpack UCI's adult.zip there")[0]
            for part in ("data", "test")
        )
        train, test = map(census.read, paths)
    ids, numbers, labels = own_part(train, train)
    steps = common.steps_per_epoch(len(labels), options.batch_size)

    torch.manual_seed(options.seed + gw.rank())
    model = WideAndDeep(store, options.seed).to(gw.device())
    schedule = common.warm_cosine(options.lr, options.epochs * steps)
    trainer = gw.kv.Trainer(
        model, "adam", {"lr_scheduler": schedule}, kvstore=store
    )  # updates the tables too

    for epoch in range(1, options.epochs + 1):
        total = 0.0
        for batch in common.shuffled_batches(len(labels), steps):
            loss = logloss(model(ids[batch], numbers[batch]), labels[batch], reduction="sum")
            loss.backward()
            trainer.step(options.batch_size * store.num_workers)  # gradients are summed over workers
            total += loss.item()
        common.log_epoch(epoch, total / len(labels))

    common.agree_on_model(model, store)
    facts = {"synthetic": options.synthesize, "store": store.type, "workers": gw.size()}
    return evaluate(model, *own_part(test, train)) | facts


if __name__ == "__main__":
    common.run(main)
