"""Trains on the handwritten digits that come with scikit-learn, so it needs no download.

gradwire run -n 2 examples/digits.py
"""

import json

import torch
from rich.progress import track
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset, random_split

import gradwire as gw

EPOCHS = 40

gw.init()
torch.manual_seed(0)
pixels, digits = load_digits(return_X_y=True)
dataset = TensorDataset(torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits))
train, test = random_split(dataset, [0.8, 0.2])

model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)).to(gw.device())
feed = gw.Feed(train, global_batch_size=64, shuffle=True)
optimizer = gw.DistributedOptimizer(torch.optim.Adam(model.parameters(), lr=0.005), model, feed=feed)

for _ in track(range(EPOCHS), f"training on {gw.size()} workers", disable=gw.rank() > 0):
    for x, y in feed:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x.to(gw.device())), y.to(gw.device()))
        loss.backward()
        optimizer.step()
        gw.log(loss=loss)

if gw.rank() == 0:
    x, y = dataset[test.indices]
    accuracy = (model(x.to(gw.device())).argmax(1).cpu() == y).float().mean().item()
    print(json.dumps({"accuracy": round(accuracy, 4), "workers": gw.size()}))
