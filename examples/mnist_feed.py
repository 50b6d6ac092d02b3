"""Trains on MNIST behind a costly blur, which feeders take off the workers' hands.

    gradwire run -n 1 --feeders 0 examples/mnist_feed.py --data DIR
    gradwire run -n 1 --feeders 4 examples/mnist_feed.py --data DIR

Both runs end with the same weights. With feeders, only their hosts need DIR.
`examples/mnist.py --data DIR --download` fetches the files.
"""

import argparse
import time
from functools import partial
from pathlib import Path

import common
import torch
from mnist import Net, load_mnist
from torch import Tensor, nn
from torch.utils.data import Dataset

import gradwire as gw

LOG_EVERY = 20


class Blurred(Dataset[tuple[Tensor, Tensor]]):
    """A Gaussian blur of random width, in many small passes, to stand for heavy augmentation."""

    def __init__(self, folder: Path, split: str, passes: int, limit: int | None) -> None:
        self.images, self.labels = load_mnist(folder, split)[:limit]
        self.passes = passes

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image, variance = self.images[index], 0.5 * torch.rand(()).item()
        for _ in range(self.passes):
            side = variance / self.passes / 2  # the variances of the passes add up
            taps = torch.tensor([side, 1 - 2 * side, side])
            padded = nn.functional.pad(image, (1, 1, 1, 1), mode="replicate")
            image = nn.functional.conv2d(padded, torch.outer(taps, taps)[None, None])
        return image, self.labels[index]


def train_one_epoch(model: nn.Module, optimizer: torch.optim.Optimizer, feed: gw.Feed) -> float:
    """Returns the seconds that it took."""
    model.train()
    started, waited_before = time.perf_counter(), feed.status()["waiting_s"]
    for step, (images, labels) in enumerate(feed, 1):
        optimizer.zero_grad()
        nn.functional.nll_loss(model(images), labels).backward()
        optimizer.step()
        if gw.rank() == 0 and (step % LOG_EVERY == 0 or step == len(feed)):
            seconds = time.perf_counter() - started
            waiting = (feed.status()["waiting_s"] - waited_before) / seconds
            print(
                f"epoch {feed.epoch + 1}, step {step} of {len(feed)}: "
                f"{1000 * seconds / step:.0f} ms per step, {waiting:.0%} of it waiting for data"
            )
    return time.perf_counter() - started


@torch.no_grad()
def evaluate(model: nn.Module, feed: gw.Feed) -> float:
    model.eval()
    correct = seen = 0
    for images, labels in feed:
        correct += int((model(images).argmax(1) == labels).sum())
        seen += len(labels)
    correct, seen = gw.allreduce(torch.tensor([correct, seen]), "sum").tolist()
    return correct / seen


def main(arguments: list[str]) -> common.Metrics:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the folder of MNIST's idx files")
    parser.add_argument("--epochs", type=common.positive, default=1)
    parser.add_argument("--batch-size", type=common.positive, default=64, help="for all workers together")
    parser.add_argument("--blur-passes", type=common.positive, default=20, help="the cost of each image")
    parser.add_argument("--limit", type=common.positive, help="use only this many images of each split")
    args = parser.parse_args(arguments)

    # Functions, so that the images are loaded where the batches are made.
    train_source = partial(Blurred, args.data, "train", args.blur_passes, args.limit)
    test_source = partial(Blurred, args.data, "test", 1, args.limit)
    train = gw.Feed(train_source, global_batch_size=args.batch_size, shuffle=True, device=gw.device())
    test = gw.Feed(test_source, batch_size=250, device=gw.device())

    torch.manual_seed(gw.rank())  # each worker has its own dropout, and takes rank 0's weights
    model = Net().to(gw.device())
    optimizer = gw.DistributedOptimizer(torch.optim.Adadelta(model.parameters()), model, feed=train)
    steps = args.epochs * len(train)  # also waits for the source, which is no part of a step's time
    seconds = sum(train_one_epoch(model, optimizer, train) for _ in range(args.epochs))
    return {
        "accuracy": evaluate(model, test),
        "step_ms": round(1000 * seconds / steps, 1),
        "waiting_share": round(train.status()["waiting_s"] / seconds, 3),
        "workers": gw.size(),
        "feeders": len(train.status()["feeders"]),
    }


if __name__ == "__main__":
    common.run(main)
