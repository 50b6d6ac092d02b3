"""`hvd.elastic.ElasticSampler`."""

import random
from collections.abc import Iterator, Mapping, Sized
from itertools import cycle, islice

from torch.utils.data import Sampler

from horovod.common import basics


class ElasticSampler(Sampler[int]):
    """Deals out the samples of an epoch that have not been recorded yet. Give it to the `TorchState`.

    All ranks get equally many: up to `size() - 1` of the remaining samples come twice to even them out.
    """

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset, self.shuffle, self.seed = dataset, shuffle, seed
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        """Forgets what was recorded, so call it when an epoch has ended."""
        self.epoch, self.processed_num = epoch, 0
        self.reset()

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Counts one batch on every rank. Iteration reflects it after the next `reset`."""
        self.processed_num += batch_size * self.num_replicas

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        self.epoch, self.processed_num = state_dict["epoch"], state_dict["processed_num"]
        self.reset()

    def reset(self) -> None:
        """Deals out what remains among today's ranks."""
        self.num_replicas, self.rank = basics.size(), basics.rank()
        order = list(range(len(self.dataset)))
        if self.shuffle:
            random.Random(self.seed + self.epoch).shuffle(order)
        self.remaining_indices = order[self.processed_num :]
        self.num_samples = -(-len(self.remaining_indices) // self.num_replicas)
        self.total_size = self.num_samples * self.num_replicas

    def __iter__(self) -> Iterator[int]:
        padded = islice(cycle(self.remaining_indices), self.rank, self.total_size, self.num_replicas)
        self.indices = list(padded)
        return iter(self.indices)

    def __len__(self) -> int:
        return self.num_samples
