"""Labels each pixel of PASCAL VOC's photographs (Everingham and others) with a fully convolutional network.

gradwire run -n 2 --servers 1 examples/voc_segmentation.py --data DIR
"""

import random
from pathlib import Path

import common
import torch
from readers import voc
from torch import Tensor, nn
from torch.nn import functional

import gradwire as gw

CROP_HEIGHT, CROP_WIDTH = 320, 480


def conv(inputs: int, outputs: int, stride: int = 1, dilation: int = 1) -> nn.Module:
    """Group norm works on batches of one, and has no statistics that asynchronous workers would not share."""
    layer = nn.Conv2d(inputs, outputs, 3, stride, dilation, dilation, bias=False)
    return nn.Sequential(layer, nn.GroupNorm(8, outputs), nn.ReLU())


class FCN(nn.Module):
    """Scores at a sixteenth of the resolution, refined by scores at an eighth (Long and others, 2015)."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(conv(3, 16, 2), conv(16, 32, 2), conv(32, 64, 2), conv(64, 64))
        self.coarse = nn.Sequential(conv(64, 128, 2), conv(128, 128, dilation=2), conv(128, 128, dilation=4))
        self.score_fine, self.score_coarse = nn.Conv2d(64, voc.CLASSES, 1), nn.Conv2d(128, voc.CLASSES, 1)

    def forward(self, photos: Tensor) -> Tensor:
        fine = self.fine(photos)
        coarse = functional.interpolate(self.score_coarse(self.coarse(fine)), fine.shape[2:], mode="bilinear")
        return functional.interpolate(coarse + self.score_fine(fine), photos.shape[2:], mode="bilinear")


def load(pair: voc.Pair) -> tuple[Tensor, Tensor]:
    photo, mask = (torch.from_numpy(array).to(gw.device()) for array in voc.read(pair))
    return (photo.float() - 115) / 60, mask.long()


def random_crop(photo: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """A photograph smaller than the crop is padded with pixels that do not count, and not left out."""
    spare_y, spare_x = mask.shape[0] - CROP_HEIGHT, mask.shape[1] - CROP_WIDTH
    top, left = random.randint(0, max(spare_y, 0)), random.randint(0, max(spare_x, 0))
    margins = [-left, left - spare_x, -top, top - spare_y]  # a negative margin cuts
    return functional.pad(photo, margins), functional.pad(mask, margins, value=voc.IGNORED)


@torch.no_grad()
def evaluate(model: FCN, pairs: list[voc.Pair]) -> tuple[float, float]:
    """Pixel accuracy, and mean intersection over union for the classes that occur, on whole photographs."""
    counts = torch.zeros(voc.CLASSES**2, dtype=torch.int64, device=gw.device())
    for photo, mask in map(load, pairs[gw.rank() :: gw.size()]):
        cells = mask * voc.CLASSES + model(photo[None])[0].argmax(0)
        counts += cells[mask != voc.IGNORED].bincount(minlength=len(counts))
    confusion = gw.allreduce(counts, "sum").view(voc.CLASSES, -1).double()
    right, actual, guessed = confusion.diag(), confusion.sum(1), confusion.sum(0)
    return (right.sum() / actual.sum()).item(), (right / (actual + guessed - right))[actual > 0].mean().item()


def main(arguments: list[str]) -> common.Metrics:
    parser = common.training_parser(__doc__, store="dist_async", epochs=100, batch_size=1, lr=0.002)
    parser.add_argument("--data", type=Path, required=True, help="VOC2012, or a folder above it")
    options = parser.parse_args(arguments)

    store = common.create_store(options.store)
    train, val = voc.pairs(options.data, "train"), voc.pairs(options.data, "val")
    own = train[gw.rank() :: gw.size()]
    steps = common.steps_per_epoch(len(own), options.batch_size)

    random.seed(options.seed + gw.rank())
    torch.manual_seed(options.seed + gw.rank())
    model = FCN().to(gw.device())
    schedule = common.warm_cosine(options.lr, options.epochs * steps)
    trainer = gw.kv.Trainer(model, "adam", {"lr_scheduler": schedule}, kvstore=store)

    for epoch in range(1, options.epochs + 1):
        total = 0.0
        for batch in common.shuffled_batches(len(own), steps):
            if len(batch):  # the pairs may not go round
                photos, masks = map(
                    torch.stack, zip(*(random_crop(*load(own[i])) for i in batch), strict=True)
                )
                loss = functional.cross_entropy(
                    model(photos), masks, ignore_index=voc.IGNORED, reduction="none"
                ).mean()
                loss.backward()
                total += loss.item()
            trainer.step(store.num_workers, ignore_stale_grad=True)
        common.log_epoch(epoch, total / steps)

    common.agree_on_model(model, store)
    names = ("pixel_accuracy", "mean_iou", "val_pixel_accuracy", "val_mean_iou")
    metrics = dict(zip(names, evaluate(model, train) + evaluate(model, val), strict=True))
    return metrics | {"store": store.type, "workers": gw.size()}


if __name__ == "__main__":
    common.run(main)
