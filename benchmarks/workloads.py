"""The training steps that the benchmarks share, and DDP's ways to run them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

import gradwire as gw
from examples.mnist import Net

Step = Callable[[], None]


def mlp(*widths: int) -> nn.Module:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


@dataclass(frozen=True)
class Workload:
    model: Callable[[], nn.Module]
    batch_shape: tuple[int, ...]
    uses_adam: bool
    steps_per_turn: int
    device: torch.device | str = "cpu"
    bucket_mb: int | None = None

    def optimizer(self, parameters: Iterable[Tensor], *, fused: bool) -> Optimizer:
        if self.uses_adam:
            return torch.optim.Adam(parameters, lr=1e-5, fused=fused)
        return torch.optim.Adadelta(parameters, lr=1e-2)  # torch has no fused Adadelta

    def step(self, model: nn.Module, optimizer: Optimizer) -> Step:
        # Random labels on changing inputs keep the gradients from vanishing into slow denormal numbers.
        inputs = torch.randn(16, *self.batch_shape, device=self.device)
        labels = torch.empty(self.batch_shape[0], dtype=torch.int64, device=self.device)
        batches = iter(range(1 << 62))

        def step() -> None:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs[next(batches) % 16]), labels.random_(10)).backward()
            optimizer.step()

        return step

    def ddp(self, *, tuned: bool) -> Step:
        """Tuned means bucket views, a static graph and fused Adam."""
        model = DistributedDataParallel(
            self.model().to(self.device),
            gradient_as_bucket_view=tuned,
            static_graph=tuned,
            bucket_cap_mb=self.bucket_mb,
        )
        return self.step(model, self.optimizer(model.parameters(), fused=tuned))

    def gradwire(self, *, shard: bool, compression: str | None = None) -> Step:
        model = self.model().to(self.device)
        optimizer = self.optimizer(model.parameters(), fused=True)
        bucket_bytes = self.bucket_mb and self.bucket_mb << 20
        return self.step(
            model,
            gw.DistributedOptimizer(
                optimizer, model, shard=shard, compression=compression, bucket_bytes=bucket_bytes
            ),
        )

    def alone(self) -> Step:
        model = self.model().to(self.device)
        return self.step(model, self.optimizer(model.parameters(), fused=True))


WORKLOADS = {
    "tiny": Workload(lambda: mlp(2, 4, 4, 10), (1, 2), uses_adam=True, steps_per_turn=100),
    "cnn": Workload(Net, (32, 1, 28, 28), uses_adam=False, steps_per_turn=6),
    "wide": Workload(lambda: mlp(784, 2048, 2048, 2048, 10), (32, 784), uses_adam=True, steps_per_turn=4),
}
# Each layer is a bucket. The norms keep a deep model's gradients from vanishing.
MANY_BUCKETS = Workload(
    lambda: nn.Sequential(
        *(nn.Sequential(nn.Linear(512, 512), nn.LayerNorm(512), nn.ReLU()) for _ in range(32))
    ),
    (32, 512),
    uses_adam=True,
    steps_per_turn=2,
    bucket_mb=1,
)
GPU_WORKLOADS = {
    "deep": Workload(lambda: mlp(784, *[2048] * 8, 10), (8192, 784), uses_adam=True, steps_per_turn=4),
}
