"""From a bucket to a served model: reads arrays, trains with checkpoints, and writes a Triton repository.

    gradwire run -n 2 examples/s3_regression.py s3://bucket/demo --generate

The folder holds `train.npz` and `test.npz`, each with features `x` and targets `y`, and the settings in
`hp.json`. It gains `checkpoints/` and `models/`. Run it again, and it resumes. A local folder works too.
"""

import argparse
import dataclasses
import json
import math
import sys

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import gradwire as gw


@dataclasses.dataclass
class Settings:
    epochs: int = 10
    batch_size: int = 128  # of all workers together
    learning_rate: float = 0.005
    hidden_size: int = 64


def read_settings(url: str) -> Settings:
    """Numbers may be quoted, as SageMaker writes them."""
    with gw.storage.open(url, "rb") as file:
        try:
            given = json.load(file)
        except ValueError as error:
            sys.exit(f"{url} is not valid JSON: {error}")
    settings = Settings()
    if not isinstance(given, dict) or not given.keys() <= vars(settings).keys():
        sys.exit(f"{url} must be an object with some of the keys {list(vars(settings))}, not {given}")
    for name, value in given.items():
        kind = type(getattr(settings, name))
        try:
            number = float(str(value))
        except ValueError:
            number = math.nan
        if not 0 < number < math.inf or kind(number) != number:
            sys.exit(f"{url}: {name} must be a positive {kind.__name__}, not {value!r}")
        setattr(settings, name, kind(number))
    return settings


def read_arrays(url: str) -> tuple[Tensor, Tensor]:
    arrays = gw.storage.load(gw.storage.cached(url))  # one download for all workers of a host
    if not {"x", "y"} <= arrays.keys() or not len(arrays["x"]) == len(arrays["y"]) > 0:
        sys.exit(f"{url} must hold the arrays x and y, with one row for each sample")
    x, y = (torch.from_numpy(arrays[name].astype(np.float32)).reshape(len(arrays[name]), -1) for name in "xy")
    return x, y


def generate(folder: str) -> None:
    """Write synthetic data and default settings, where the folder has none."""
    rng = np.random.default_rng(0)
    for name, rows in (("train", 4000), ("test", 1000)):
        x = rng.normal(size=(rows, 8))
        y = np.sin(x[:, 0]) + x[:, 1] * x[:, 2] + 0.5 * x[:, 3] + 0.1 * rng.normal(size=rows)
        if not gw.storage.exists(f"{folder}/{name}.npz"):
            print(f"writing {rows} synthetic rows to {folder}/{name}.npz")
            gw.storage.save(f"{folder}/{name}.npz", {"x": x, "y": y})
    if not gw.storage.exists(f"{folder}/hp.json"):
        with gw.storage.open(f"{folder}/hp.json", "w") as file:
            json.dump(vars(Settings()), file, indent=2)


class Regressor(nn.Module):
    """Scales its inputs and outputs itself, so that the served model takes raw features."""

    def __init__(self, x: Tensor, y: Tensor, hidden_size: int) -> None:
        super().__init__()
        self.x_mean, self.y_mean = nn.Buffer(x.mean(0)), nn.Buffer(y.mean(0))
        self.x_scale, self.y_scale = (nn.Buffer(t.std(0).where(t.std(0) > 0, 1)) for t in (x, y))
        self.layers = nn.Sequential(
            nn.Linear(x.shape[1], hidden_size),
            nn.GELU(),
            nn.Linear(hidden_size, hidden_size),
            nn.GELU(),
            nn.Linear(hidden_size, y.shape[1]),
        )

    def forward(self, features: Tensor) -> Tensor:
        return self.layers((features - self.x_mean) / self.x_scale) * self.y_scale + self.y_mean


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", help="an s3:// URL or a path")
    parser.add_argument("--generate", action="store_true", help="first write whichever input is missing")
    arguments = parser.parse_args()
    folder = arguments.folder.rstrip("/")

    gw.init()
    if arguments.generate and gw.rank() == 0:
        generate(folder)
    gw.barrier()
    settings = read_settings(f"{folder}/hp.json")
    train, test = read_arrays(f"{folder}/train.npz"), read_arrays(f"{folder}/test.npz")

    torch.manual_seed(0)
    model = Regressor(*train, settings.hidden_size).to(gw.device())
    feed = gw.Feed(
        TensorDataset(*train), global_batch_size=settings.batch_size, shuffle=True, device=gw.device()
    )
    adam = torch.optim.Adam(model.parameters(), lr=settings.learning_rate)
    optimizer = gw.DistributedOptimizer(adam, model, feed=feed)
    state = gw.State(model=model, optimizer=optimizer, feed=feed, epoch=0)
    state.load(f"{folder}/checkpoints")
    first_epoch = state.epoch

    while state.epoch < settings.epochs:
        for x, y in feed:
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
        state.epoch += 1
        state.save(f"{folder}/checkpoints", keep=2, background=True)
        if gw.rank() == 0:
            print(f"finished epoch {state.epoch} of {settings.epochs}")
    state.wait()

    if gw.rank() == 0:
        x, y = (tensor.to(gw.device()) for tensor in test)
        with torch.no_grad():
            error = nn.functional.mse_loss(model(x), y).item()
        version = gw.export.triton(model, x[:8], f"{folder}/models", "regression")
        r2 = 1 - error / y.var(0, correction=0).mean().item()
        print(
            json.dumps({"test_mse": error, "r2": r2, "resumed_from_epoch": first_epoch, "version": version})
        )


if __name__ == "__main__":
    main()
