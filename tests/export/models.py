import torch
from torch import nn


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
