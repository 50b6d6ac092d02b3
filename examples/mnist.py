"""Trains a small convolutional network on MNIST (LeCun and Cortes; CC BY-SA 3.0).

gradwire run -n 2 examples/mnist.py --data DIR --epochs 2
"""

import argparse
import gzip
import json
import math
import struct
import sys
import urllib.request
import zlib
from pathlib import Path

import torch
from rich.progress import track
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import gradwire as gw

MIRROR = "https://ossci-datasets.s3.amazonaws.com/mnist/"
FILES = {
    "train": ("train-images-idx3-ubyte", "train-labels-idx1-ubyte"),
    "test": ("t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"),
}


class Net(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(
            nn.Conv2d(1, 32, 3),
            nn.ReLU(),
            nn.Conv2d(32, 64, 3),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Dropout(0.25),
            nn.Flatten(),
            nn.Linear(9216, 128),
            nn.ReLU(),
            nn.Linear(128, 10),
            nn.LogSoftmax(1),
        )


def find(folder: Path, name: str) -> Path | None:
    """Some unpacking tools write a dot before "idx", and torchvision keeps the files in a subfolder."""
    names = [spelling + suffix for spelling in (name, name.replace("-idx", ".idx")) for suffix in ("", ".gz")]
    paths = (place / name for place in (folder, folder / "MNIST" / "raw") for name in names)
    return next((path for path in paths if path.is_file()), None)


def read_idx(folder: Path, name: str, dims: int) -> Tensor:
    if (path := find(folder, name)) is None:
        raise gw.UsageError(f"{folder} has no {name} or {name}.gz: check --data, or pass --download")
    data = path.read_bytes()
    try:
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        magic, *shape = struct.unpack_from(f">{1 + dims}I", data)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise gw.UsageError(f"{path} is damaged ({error}): fetch it again") from None
    body = bytearray(data[4 * (1 + dims) :])
    if magic != 0x800 + dims or not body or len(body) != math.prod(shape):
        raise gw.UsageError(f"{path} is not a whole idx file of bytes in {dims} dimensions: fetch it again")
    return torch.frombuffer(body, dtype=torch.uint8).view(shape)


def load_mnist(folder: Path | str, split: str) -> TensorDataset:
    """Normalised images of shape (1, 28, 28) with their labels, for the split "train" or "test"."""
    images, labels = (
        read_idx(Path(folder), name, dims) for name, dims in zip(FILES[split], (3, 1), strict=True)
    )
    if images.shape != (len(labels), 28, 28):
        raise gw.UsageError(f"{folder} has {len(labels)} {split} labels for images of {tuple(images.shape)}")
    return TensorDataset(images.unsqueeze(1).float().div_(255).sub_(0.1307).div_(0.3081), labels.long())


def download(folder: Path, mirror: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in (*FILES["train"], *FILES["test"]):
        if find(folder, name) is None:
            partial = folder / f"{name}.{gw.rank()}.partial"
            with urllib.request.urlopen(f"{mirror.rstrip('/')}/{name}.gz", timeout=60) as response:
                partial.write_bytes(response.read())
            partial.rename(folder / f"{name}.gz")


@torch.no_grad()
def evaluate(model: nn.Module, dataset: TensorDataset) -> float:
    """Each test image counts once, however many workers share them."""
    model.eval()
    correct = torch.zeros((), dtype=torch.int64, device=gw.device())
    for images, labels in DataLoader(dataset, 250, sampler=gw.Sampler(dataset, shuffle=False)):
        correct += (model(images.to(gw.device())).argmax(1) == labels.to(gw.device())).sum()
    return gw.allreduce(correct, "sum").item() / len(dataset)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--data", type=Path, required=True, help="the folder of MNIST's idx files, gzipped or not"
    )
    parser.add_argument("--download", action="store_true", help="fetch the files that are missing")
    parser.add_argument("--mirror", default=MIRROR, help="where --download fetches them")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=32, help="for each worker")
    parser.add_argument("--limit", type=int, help="train on only this many images")
    args = parser.parse_args()

    gw.init()
    if args.download and gw.local_rank() == 0:
        download(args.data, args.mirror)
    gw.barrier()
    train, test = TensorDataset(*load_mnist(args.data, "train")[: args.limit]), load_mnist(args.data, "test")

    torch.manual_seed(gw.rank())  # each worker has its own dropout, and takes rank 0's weights
    model = Net().to(gw.device())
    optimizer = gw.DistributedOptimizer(torch.optim.Adadelta(model.parameters()), model, shard=True)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
    sampler = gw.Sampler(train)
    loader = DataLoader(train, args.batch_size, sampler=sampler)

    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        model.train()
        with optimizer.join():  # one worker may have a batch more than another
            for images, labels in track(loader, f"epoch {epoch + 1}", disable=gw.rank() > 0):
                optimizer.zero_grad()
                nn.functional.nll_loss(model(images.to(gw.device())), labels.to(gw.device())).backward()
                optimizer.step()
        scheduler.step()

    accuracy = evaluate(model, test)
    if gw.rank() == 0:
        print(json.dumps({"accuracy": accuracy, "epochs": args.epochs, "workers": gw.size()}))


if __name__ == "__main__":
    try:
        main()
    except gw.UsageError as error:
        sys.exit(str(error))
