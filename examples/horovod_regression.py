"""Regression with a small MLP, as a Horovod user writes it.

    horovodrun -np 2 python examples/horovod_regression.py

The settings are in hp.json. The data is Friedman's first benchmark function (1991), with noise of variance 1:
no model can have a test loss below 1, and always guessing the mean gives about 25.
"""

import argparse
import json
import math
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import horovod.torch as hvd

FEATURES = 10
COUNTS = ("batch_size", "epochs", "train_samples", "test_samples", "seed")


def read_settings(path: Path) -> dict[str, Any]:
    try:
        hp = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        sys.exit(f"cannot read a JSON object from {path}: {error}")

    def number(key: str, value: Any, *, whole: bool) -> float:
        if type(value) not in (int, float) or not 0 <= value < math.inf or (whole and value % 1):
            sys.exit(f"{path}: {key} needs a {'whole ' * whole}number of 0 or more, not {value!r}")
        return int(value) if whole else float(value)

    widths = hp.get("hidden_widths")
    if not widths or not isinstance(widths, list):
        sys.exit(f"{path}: hidden_widths needs a list such as [64, 64], not {widths!r}")
    settings = {
        key: number(key, hp.get(key), whole=key in COUNTS) for key in (*COUNTS, "dropout", "learning_rate")
    }
    return {**settings, "hidden_widths": [number("hidden_widths", width, whole=True) for width in widths]}


def friedman(samples: int, seed: int) -> TensorDataset:
    """Five of the ten features play no part."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.rand(samples, FEATURES, generator=generator)
    y = 10 * torch.sin(torch.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2 + 10 * x[:, 3] + 5 * x[:, 4]
    y += torch.randn(samples, generator=generator)
    return TensorDataset(4 * (x - 0.5), y.unsqueeze(1))


def build_model(widths: list[int], dropout: float) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in zip([FEATURES, *widths], widths, strict=False):
        layers += [nn.Linear(inputs, outputs), nn.GELU(), nn.Dropout(dropout)]
    return nn.Sequential(*layers, nn.Linear(widths[-1], 1))


def test_loss(model: nn.Module, data: TensorDataset, device: torch.device) -> float:
    """Each rank takes its own samples. Averaging sums and counts keeps unequal shares from skewing it."""
    x, y = (tensor[hvd.rank() :: hvd.size()].to(device) for tensor in data.tensors)
    model.eval()
    with torch.no_grad():
        own = torch.tensor([nn.functional.mse_loss(model(x), y, reduction="sum").item(), len(y)])
    error, count = hvd.allreduce(own, name="test_loss")
    return float(error / count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--settings", type=Path, default=Path(__file__).with_name("hp.json"))
    hp = read_settings(parser.parse_args().settings)

    hvd.init()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", hvd.local_rank() % torch.cuda.device_count())
        torch.cuda.set_device(device)
    torch.manual_seed(hp["seed"] + hvd.rank())

    train_data, test_data = friedman(hp["train_samples"], seed=1), friedman(hp["test_samples"], seed=2)
    sampler = DistributedSampler(train_data, num_replicas=hvd.size(), rank=hvd.rank(), seed=hp["seed"])
    loader = DataLoader(train_data, batch_size=hp["batch_size"], sampler=sampler)

    model = build_model(hp["hidden_widths"], hp["dropout"]).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=hp["learning_rate"] * hvd.size())
    optimizer = hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)

    loss = test_loss(model, test_data, device)
    for epoch in range(hp["epochs"]):
        sampler.set_epoch(epoch)
        model.train()
        for x, y in loader:
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x.to(device)), y.to(device)).backward()
            optimizer.step()
        loss = test_loss(model, test_data, device)
        if hvd.rank() == 0:
            print(f"epoch {epoch + 1}: test loss {loss:.3f}")
    if hvd.rank() == 0:
        print(json.dumps({"test_loss": round(loss, 4), "epochs": hp["epochs"], "workers": hvd.size()}))


if __name__ == "__main__":
    main()
