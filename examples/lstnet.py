"""Forecasts time series with LSTNet (Lai, Chang, Yang and Liu, 2018), through SageMaker's `train` entry.

    gradwire run -n 2 examples/lstnet.py --data exchange_rate.txt.gz

On SageMaker the options are hyperparameters, and the channels `train` and `test` stand in for --data. Each
host trains on its own files. --write-channels makes them.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import common
import numpy as np
import torch
from readers import files, series
from torch import Tensor, nn

import gradwire as gw

WINDOW, FILTERS, FILTER_WIDTH, HIDDEN, SKIP, SKIP_HIDDEN, HIGHWAY = 168, 50, 6, 50, 24, 5, 24


class LSTNet(nn.Module):
    """From (batch, WINDOW, series) to (batch, series), both in the data's own units."""

    def __init__(self, mean: Tensor, deviation: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("deviation", deviation)
        self.conv = nn.Conv1d(len(mean), FILTERS, FILTER_WIDTH)
        self.gru, self.skip_gru = nn.GRU(FILTERS, HIDDEN), nn.GRU(FILTERS, SKIP_HIDDEN)
        self.dropout = nn.Dropout(0.2)
        self.output = nn.Linear(HIDDEN + SKIP * SKIP_HIDDEN, len(mean))
        self.autoregression = nn.Linear(HIGHWAY, 1)

    def forward(self, windows: Tensor) -> Tensor:
        x = ((windows - self.mean) / self.deviation).transpose(1, 2)
        steps = self.dropout(self.conv(x).relu()).permute(2, 0, 1)  # time, batch, filter
        # The skip GRU reads each phase of the period as a sequence of its own.
        phases = steps[len(steps) % SKIP :].unflatten(0, (-1, SKIP)).transpose(1, 2).flatten(1, 2)
        states = [self.gru(steps)[1][0], self.skip_gru(phases)[1].view(len(x), -1)]
        y = self.output(self.dropout(torch.cat(states, 1))) + self.autoregression(x[..., -HIGHWAY:]).squeeze(
            2
        )
        return y * self.deviation + self.mean


def spans(parts: list[np.ndarray], horizon: int) -> list[Tensor]:
    """Views of each run of rows from a window to its target. None crosses from one part to the next."""
    tensors = (torch.tensor(part, dtype=torch.float32, device=gw.device()) for part in parts)
    return [span.T for rows in tensors for span in rows.unfold(0, WINDOW + horizon, 1)]


def fit(store: gw.kv.KVStore, own: list[Tensor], width: int, options: argparse.Namespace) -> LSTNet:
    targets = gw.allgather(
        torch.cat([torch.empty(0, width, device=gw.device()), *(span[-1:] for span in own)])
    )
    torch.manual_seed(options.seed + gw.rank())
    model = LSTNet(targets.mean(0), targets.std(0, correction=0).clamp(min=1e-6)).to(gw.device())
    # Weight decay keeps the recurrent part from memorising the past. The linear part needs none.
    model.autoregression.weight.wd_mult, model.autoregression.weight.lr_mult = 0, 4
    steps = common.steps_per_epoch(len(own), options.batch_size)
    schedule = common.warm_cosine(options.lr, options.epochs * steps)
    settings = {"lr_scheduler": schedule, "clip_gradient": 10, "wd": 0.03}
    trainer = gw.kv.Trainer(model, "adam", settings, kvstore=store)
    for epoch in range(1, options.epochs + 1):
        total = 0.0
        for batch in common.shuffled_batches(len(own), steps):
            if len(batch):  # there may be fewer files than hosts
                rows = torch.stack([own[i] for i in batch])
                loss = ((model(rows[:, :WINDOW]) - rows[:, -1]) / model.deviation).abs().mean(1).sum()
                loss.backward()
                total += loss.item()
            trainer.step(options.batch_size * store.num_workers, ignore_stale_grad=True)
        common.log_epoch(epoch, total / max(len(own), 1))
    common.agree_on_model(model, store)
    return model.eval()


@torch.no_grad()
def evaluate(model: LSTNet, own: list[Tensor]) -> common.Metrics:
    """RSE is the RMSE over the deviation of all targets. The baseline repeats the window's last row."""
    results = [torch.empty(0, 3, len(model.mean), device=gw.device())]
    for start in range(0, len(own), 256):
        rows = torch.stack(own[start : start + 256])
        results.append(torch.stack([rows[:, -1], model(rows[:, :WINDOW]), rows[:, WINDOW - 1]], 1))
    targets, forecasts, last = gw.allgather(torch.cat(results)).double().unbind(1)
    rmse, last_rmse = ((guess - targets).square().mean().sqrt() for guess in (forecasts, last))
    spread = targets.std(correction=0)
    errors = {
        "rse": rmse / spread,
        "rmse": rmse,
        "last_value_rse": last_rmse / spread,
        "last_value_rmse": last_rmse,
    }
    return {name: error.item() for name, error in errors.items()} | {"test_rows": len(targets)}


def read(path: Path, least_rows: int) -> np.ndarray:
    if len(rows := series.read(path)) < least_rows:
        raise files.DataError(f"{path} has {len(rows)} rows, but this window and horizon need {least_rows}")
    return rows


def train(
    hyperparameters: dict[str, Any],
    channel_input_dirs: dict[str, str],
    input_data_config: dict[str, Any],
    hosts: list[str],
    current_host: str,
) -> LSTNet:
    """SageMaker's entry. Rank 0's model goes to model.pt."""
    options = parse([f"--{name.replace('_', '-')}={value}" for name, value in hyperparameters.items()])
    store, parts = common.create_store(options.store), {}
    for channel in ("train", "test"):
        if channel not in channel_input_dirs:
            raise gw.UsageError(f"the job needs a channel named {channel}")
        paths = files.files_in(Path(channel_input_dirs[channel]))
        if input_data_config[channel].get("S3DistributionType") != "ShardedByS3Key":
            paths = paths[hosts.index(current_host) :: len(hosts)]
        parts[channel] = [read(path, WINDOW + options.horizon) for path in paths]
        if not sum(gw.allgather_object(len(paths))):
            raise files.DataError(f"the channel {channel} has no files")
    widths = set().union(*gw.allgather_object({part.shape[1] for group in parts.values() for part in group}))
    if len(widths) > 1:
        raise files.DataError(f"the channels' files differ in their numbers of series: {sorted(widths)}")
    own = {channel: gw.sagemaker.split_on_host(spans(parts[channel], options.horizon)) for channel in parts}
    model = fit(store, own["train"], widths.pop(), options)
    common.report(json.dumps(evaluate(model, own["test"])))
    return model


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = common.training_parser(__doc__, store="dist_sync", epochs=8, batch_size=32, lr=0.005)
    parser.add_argument("--data", type=Path, help="one series file, or its folder; split 60/20/20 in time")
    parser.add_argument("--horizon", type=common.positive, default=12, help="default: %(default)s")
    parser.add_argument("--validate", action="store_true", help="score the middle part, and not the last")
    parser.add_argument("--write-channels", type=Path, metavar="DIR", help="write train/ and test/, and stop")
    parser.add_argument("--hosts", type=common.positive, default=2, help="how many files train/ gets")
    return parser.parse_args(arguments)


def main(arguments: list[str]) -> common.Metrics:
    options = parse(arguments)
    if options.data is None or len(paths := files.files_in(options.data)) != 1:
        raise gw.UsageError("outside SageMaker, --data must name a series file, or a folder with just one")
    context = WINDOW + options.horizon - 1  # the rows before a target that its forecast may need
    rows = read(paths[0], 2 * (context + options.hosts))

    def part(targets: np.ndarray) -> np.ndarray:
        return rows[targets[0] - context : targets[-1] + 1]

    training, validation, test = np.split(np.arange(len(rows)), [len(rows) * 3 // 5, len(rows) * 4 // 5])
    training, scored = training[context:], validation if options.validate else test
    if options.write_channels:
        for channel, shares in {"train": np.array_split(training, options.hosts), "test": [scored]}.items():
            if (folder := options.write_channels / channel).exists():
                raise gw.UsageError(f"{folder} exists already, and its files would mix with the new ones")
            folder.mkdir(parents=True)
            for number, targets in enumerate(shares):
                np.savetxt(folder / f"part-{number}.csv", part(targets), "%.9g", ",")
        return {"train_rows": len(training), "test_rows": len(scored)}
    own = [spans([part(targets)], options.horizon)[gw.rank() :: gw.size()] for targets in (training, scored)]
    return evaluate(fit(common.create_store(options.store), own[0], rows.shape[1], options), own[1])


def is_on_sagemaker() -> bool:
    try:
        gw.sagemaker.environment()
    except gw.UsageError:
        return False
    return True


if __name__ == "__main__":
    if is_on_sagemaker() and not any(argument.startswith("--data") for argument in sys.argv):
        gw.init()
        gw.sagemaker.run(train)
    else:
        common.run(main)
