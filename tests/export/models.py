import torch
from torch import nn

import gradwire as gw


class Ranker(nn.Module):
    """Several inputs and outputs, of several types, some with one number per sample."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.table = nn.Embedding(10, 4)
        self.layers = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout(0.5))

    def forward(self, features, item):
        logits = self.layers(features + self.table(item))
        return {"logits": logits, "best": logits.argmax(1)}

    @staticmethod
    def batch(rows):
        generator = torch.Generator().manual_seed(rows)
        return torch.randn(rows, 4, generator=generator), torch.randint(10, (rows,), generator=generator)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Recommender(nn.Module):
    """A growing table and bags of every mode, which have learnt from a `batch` of seed 0."""

    def __init__(self, store="dist_sync", include_last_offset=False):
        super().__init__()
        shared = {"store": store, "optimizer": gw.kv.optimizer("sgd", learning_rate=0.3), "std": 0.5}
        bags = shared | {"padding_idx": 0, "include_last_offset": include_last_offset}
        self.user = gw.kv.Embedding(None, 3, **shared)
        self.tags = gw.kv.EmbeddingCollection(
            {mode: gw.kv.EmbeddingBag(7, 2, mode=mode, **bags) for mode in ("sum", "mean", "max")}
        )
        self.include_last_offset = include_last_offset
        self(*self.batch([2] * 40, seed=0)).square().sum().backward()

    def forward(self, user, tags):
        ids, offsets, _ = tags
        pooled = self.tags({"sum": tags, "mean": (ids, offsets), "max": (ids, offsets)})
        return torch.cat([self.user(user), *pooled.values()], 1)

    def batch(self, lengths, *, seed, is_padded=False):
        """Every other user is unknown, unless the seed is 0."""
        generator = torch.Generator().manual_seed(seed)
        user = torch.arange(len(lengths)) * 0x1234_5678_9ABC_DEF1
        user[1::2] += seed
        lengths = torch.tensor(lengths)
        shape = (len(lengths), int(lengths.max())) if is_padded else (int(lengths.sum()),)
        ids, weights = torch.randint(7, shape, generator=generator), torch.rand(shape, generator=generator)
        if is_padded:
            return user, (ids * (torch.arange(shape[1]) < lengths[:, None]), None, weights)
        offsets = nn.functional.pad(lengths.cumsum(0), (1, 0))
        return user, (ids, offsets if self.include_last_offset else offsets[:-1], weights)
