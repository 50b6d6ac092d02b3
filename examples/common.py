"""What the examples have in common: options, reporting, and training through a KVStore."""

import argparse
import json
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from readers.files import DataError
from torch import Tensor, nn

import gradwire as gw

Metrics = dict[str, Any]


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def training_parser(
    doc: str, *, store: str | None, epochs: int, batch_size: int, lr: float
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--store", default=store, help=f"a KVStore's name (default: {store or 'see above'})")
    parser.add_argument("--epochs", type=positive, default=epochs, help="default: %(default)s")
    parser.add_argument(
        "--batch-size", type=positive, default=batch_size, help="for each worker (default: %(default)s)"
    )
    parser.add_argument("--lr", type=float, default=lr, help="the peak learning rate (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    return parser


def create_store(name: str) -> gw.kv.KVStore:
    store = gw.kv.create(name)
    if store.num_workers < gw.size():
        raise gw.UsageError(f"--store {name} is for one process; with {gw.size()} workers, use dist_sync")
    return store


def steps_per_epoch(own_samples: int, batch_size: int) -> int:
    """The same on every worker, as a synchronous store needs. Smaller parts get smaller batches."""
    return math.ceil(gw.allreduce(torch.tensor(own_samples), "max").item() / batch_size)


def shuffled_batches(samples: int, steps: int) -> tuple[Tensor, ...]:
    """Each index once, in `steps` batches whose sizes differ by one at most."""
    return torch.randperm(samples).tensor_split(steps)


def warm_cosine(peak: float, steps: int) -> Callable[[int], float]:
    """A learning rate for each update: it rises for a tenth of the steps, and falls to zero by the end."""
    return lambda step: peak * min(10 * step / steps, (1 + math.cos(math.pi * step / (steps + 1))) / 2)


@torch.no_grad()
def agree_on_model(model: nn.Module, store: gw.kv.KVStore) -> None:
    """Gives all workers one model to evaluate."""
    if store.type == "dist_async":  # each worker has the weights as of its own last step
        store.barrier()
        params = list(model.parameters())
        store.pull(range(len(params)), params)
    for buffer in model.buffers():  # a store holds no batch norm statistics
        if buffer.is_floating_point():
            gw.allreduce_(buffer)


def report(line: str) -> None:
    if gw.rank() == 0:
        print(line, flush=True)


def log_epoch(epoch: int, loss: float) -> None:
    gw.log(loss=loss)
    report(f"epoch {epoch}: loss {loss:.4f}")


def run(main: Callable[[list[str]], Metrics]) -> None:
    """Ends with the metrics as one line of JSON, or with the cause if the user can mend it."""
    try:
        report(json.dumps(main(sys.argv[1:])))
    except (DataError, gw.UsageError) as error:
        sys.exit(f"{Path(sys.argv[0]).name}: {error}")
