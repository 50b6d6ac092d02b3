"""python -m benchmarks.tables [workers] [servers] [--turns N]

26 pooled tables with Adagrad on two workers, in turns with TorchRec's fused, sharded ones. `workers`
keeps our shards in the workers, as TorchRec does; `servers` puts them in one server, on the same cores.
`benchmarks/install_peers.sh` installs the peer.
"""

import argparse
import itertools
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import gradwire as gw
from benchmarks.harness import duration, in_turns, print_table, torch_gloo

NAMES = [f"c{number}" for number in range(26)]
ROWS, DIM, DENSE_FIELDS, BATCH, RATE = 100_000, 16, 13, 1024, 0.01
PEERS = Path(os.environ.get("GRADWIRE_TOOLS", ".tools"), "peers").absolute()
SERVERS = {"workers": 0, "servers": 1}


class OurTables(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        options = {"mode": "sum", "std": 0.01, "reduce": "mean"}
        adagrad = gw.kv.optimizer("adagrad", learning_rate=RATE)
        self.bags = gw.kv.EmbeddingCollection(
            {name: gw.kv.EmbeddingBag(ROWS, DIM, optimizer=adagrad, name=name, **options) for name in NAMES}
        )

    def forward(self, ids: Tensor) -> Callable[[], Tensor]:
        pooled = torch.cat([*self.bags(dict(zip(NAMES, ids, strict=True))).values()], 1)
        return lambda: pooled


class TheirTables(nn.Module):
    def __init__(self) -> None:
        import torchrec
        from torch.distributed.optim import _apply_optimizer_in_backward

        super().__init__()
        configs = [
            torchrec.EmbeddingBagConfig(
                name=name, embedding_dim=DIM, num_embeddings=ROWS, feature_names=[name]
            )
            for name in NAMES
        ]
        self.bags = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
        self.jagged = torchrec.KeyedJaggedTensor
        _apply_optimizer_in_backward(torch.optim.Adagrad, self.bags.parameters(), {"lr": RATE})

    def forward(self, ids: Tensor) -> Callable[[], Tensor]:
        """The exchange of the pooled rows goes on until the result is called."""
        lengths = torch.full([ids.shape[0] * ids.shape[1]], ids.shape[2])
        pooled = self.bags(self.jagged(NAMES, ids.flatten(), lengths=lengths))
        return lambda: pooled.wait().values()


class TablesAlone(nn.Module):
    def __init__(self, tables: nn.Module) -> None:
        super().__init__()
        self.tables = tables

    def forward(self, dense: Tensor, ids: Tensor, labels: Tensor) -> Tensor:
        return self.tables(ids)().square().mean()


class DLRM(nn.Module):
    """The sizes for Kaggle's Criteo data in Naumov et al., Deep Learning Recommendation Model (2019)."""

    def __init__(self, tables: nn.Module) -> None:
        super().__init__()
        self.tables = tables
        self.pairs = tuple(torch.triu_indices(len(NAMES) + 1, len(NAMES) + 1, 1))
        self.bottom = layers(DENSE_FIELDS, 512, 256, 64, DIM)
        self.top = layers(DIM + len(self.pairs[0]), 512, 256, 1)[:-1]

    def forward(self, dense: Tensor, ids: Tensor, labels: Tensor) -> Tensor:
        pooled, hidden = self.tables(ids), self.bottom(dense)
        vectors = torch.cat([hidden, pooled()], 1).view(len(dense), -1, DIM)
        products = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        logits = self.top(torch.cat([hidden, products], 1)).squeeze(1)
        return nn.functional.binary_cross_entropy_with_logits(logits, labels)


def layers(*widths: int) -> nn.Sequential:
    return nn.Sequential(
        *(one for pair in itertools.pairwise(widths) for one in (nn.Linear(*pair), nn.ReLU()))
    )


def sharded(model: nn.Module) -> nn.Module:
    """TorchRec also puts the dense layers under DDP."""
    from torchrec.distributed import DistributedModelParallel
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder

    class TableWise(EmbeddingBagCollectionSharder):
        def sharding_types(self, compute_device_type: str) -> list[str]:
            return ["table_wise"]

        def compute_kernels(self, sharding_type: str, compute_device_type: str) -> list[str]:
            return ["fused"]

    return DistributedModelParallel(model, device=torch.device("cpu"), sharders=[TableWise()])


def stepper(model: nn.Module, optimizer: Any, ids_per_bag: int) -> Callable[[], None]:
    draws = np.random.default_rng(gw.rank())
    batches = [torch.from_numpy(draws.zipf(1.1, (len(NAMES), BATCH, ids_per_bag)) % ROWS) for _ in range(8)]
    dense, labels, upcoming = (
        torch.rand(BATCH, DENSE_FIELDS),
        torch.rand(BATCH).round(),
        itertools.cycle(batches),
    )

    def step() -> None:
        model(dense, next(upcoming), labels).backward()
        if optimizer is not None:
            optimizer.step()
            optimizer.zero_grad()

    return step


def measure(turns: int) -> list[list[str]]:
    """Each of our steps waits for the update of the one before, so a turn holds as many updates as steps."""
    sys.path.append(str(PEERS))
    rows = []
    with torch_gloo():
        for kind, label in ((TablesAlone, "tables alone"), (DLRM, "DLRM step")):
            theirs, ours = kind(TheirTables()), kind(OurTables())
            their_optimizer = our_optimizer = None
            if kind is DLRM:
                their_optimizer = torch.optim.SGD(
                    [*theirs.bottom.parameters(), *theirs.top.parameters()], RATE
                )
                our_optimizer = gw.DistributedOptimizer(torch.optim.SGD(ours.parameters(), RATE), ours)
            sides = {"theirs": (sharded(theirs), their_optimizer), "ours": (ours, our_optimizer)}
            for ids_per_bag in (1, 20):
                steps = {name: stepper(*side, ids_per_bag) for name, side in sides.items()}
                peer, own = in_turns(steps, calls=5, turns=turns, between=gw.barrier).values()
                rows.append([label, str(ids_per_bag), duration(peer), duration(own), f"{peer / own:.2f}x"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("places", nargs="*")
    parser.add_argument("--turns", type=int, default=7)
    options = parser.parse_args()
    if not set(options.places) <= SERVERS.keys():
        parser.error(f"choose from {', '.join(SERVERS)}")
    if not (PEERS / "torchrec").exists():
        sys.exit("TorchRec is not installed: run benchmarks/install_peers.sh")
    rows = []
    for place in options.places or SERVERS:
        work = partial(measure, options.turns)
        measured = gw.run(work, workers=2, servers=SERVERS[place], env={"OMP_NUM_THREADS": "1"})[0]
        rows += [[place, *row] for row in measured]
    print_table(["our shards in", "work", "ids in a bag", "TorchRec", "gradwire", "ratio"], rows)


if __name__ == "__main__":
    main()
