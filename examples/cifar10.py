"""Classifies CIFAR-10 (Krizhevsky, Nair and Hinton) with a Trainer, each worker on its own part of the data.

    gradwire run -n 2 --servers 1 examples/cifar10.py --data DIR --store dist_async

The store may be dist_sync, dist_async, dist_device_sync or horovod.
"""

import itertools
from pathlib import Path

import common
import torch
from readers import cifar
from torch import Tensor, nn
from torch.nn import functional

import gradwire as gw


def conv(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(conv(inputs, outputs, 3, stride), nn.ReLU(), conv(outputs, outputs, 3))
        self.shortcut = conv(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(self.body(x) + self.shortcut(x))


def resnet18() -> nn.Module:
    stem = [conv(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    blocks = itertools.starmap(Residual, itertools.pairwise([64, 64, 64, 128, 128, 256, 256, 512, 512]))
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, cifar.CLASSES))


def cnn() -> nn.Module:
    stages = [
        nn.Sequential(conv(*widths, 3), nn.MaxPool2d(2), nn.ReLU())
        for widths in itertools.pairwise([3, 16, 32, 64])
    ]
    return nn.Sequential(*stages, nn.Flatten(), nn.Linear(64 * 4 * 4, cifar.CLASSES))


def mlp() -> nn.Module:
    hidden = [nn.Sequential(nn.Linear(*widths), nn.ReLU()) for widths in itertools.pairwise([3072, 256, 128])]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(128, cifar.CLASSES))


MODELS = {"resnet18": resnet18, "cnn": cnn, "mlp": mlp}


def own_part(folder: Path, split: str, limit: int | None) -> tuple[Tensor, Tensor]:
    images, labels = (
        torch.tensor(array[gw.rank() : limit : gw.size()]) for array in cifar.read(folder, split)
    )
    return images.to(gw.device()), labels.to(gw.device())


def scaled(images: Tensor) -> Tensor:
    return (images.float() - 120) / 64


def augmented(images: Tensor) -> Tensor:
    """Shifts each image by up to two pixels, and mirrors half of them."""
    padded = functional.pad(images, [2] * 4, "reflect")
    corners = torch.randint(5, (len(images), 2)).tolist()
    images = torch.stack(
        [image[:, y : y + 32, x : x + 32] for image, (y, x) in zip(padded, corners, strict=True)]
    )
    return torch.where(torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5, images.flip(3), images)


@torch.no_grad()
def accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    model.eval()
    guesses = torch.cat([model(scaled(batch)).argmax(1) for batch in images.split(250)])
    return gw.allgather((guesses == labels).double()).mean().item()


def main(arguments: list[str]) -> common.Metrics:
    parser = common.training_parser(__doc__, store="dist_sync", epochs=5, batch_size=64, lr=0.02)
    parser.add_argument("--data", type=Path, required=True, help="the folder of CIFAR-10's binary version")
    parser.add_argument("--model", choices=MODELS, default="resnet18")
    parser.add_argument("--limit", type=common.positive, help="use only this many images of each split")
    options = parser.parse_args(arguments)

    store = common.create_store(options.store)
    images, labels = own_part(options.data, "train", options.limit)
    test = own_part(options.data, "test", options.limit)
    steps = common.steps_per_epoch(len(images), options.batch_size)
    if len(images) < 2 * steps:
        raise gw.UsageError("batch norm needs two images in each batch; raise --batch-size or --limit")

    torch.manual_seed(options.seed + gw.rank())  # the Trainer gives every worker rank 0's weights
    model = MODELS[options.model]().to(gw.device())
    schedule = common.warm_cosine(options.lr, options.epochs * steps)
    settings = {"lr_scheduler": schedule, "momentum": 0.9, "wd": 5e-4}
    trainer = gw.kv.Trainer(model, "nag", settings, kvstore=store)

    for epoch in range(1, options.epochs + 1):
        total = 0.0
        for batch in common.shuffled_batches(len(images), steps):
            loss = functional.cross_entropy(
                model(augmented(scaled(images[batch]))), labels[batch], reduction="sum"
            )
            loss.backward()
            trainer.step(len(batch) * store.num_workers)  # gradients are summed over workers
            total += loss.item()
        common.log_epoch(epoch, total / len(images))

    common.agree_on_model(model, store)
    return {
        "accuracy": accuracy(model, *test),
        "model": options.model,
        "store": store.type,
        "workers": gw.size(),
    }


if __name__ == "__main__":
    common.run(main)
