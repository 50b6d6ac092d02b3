"""Trains a tiny model in each of five usual ways, and prints the weights. It knows nothing of gradwire.

One process runs them all, since imports are costly. Accelerate forms the group, and the rest adopt it.
"""

import json
import os

import lightning
import psutil
import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from transformers import Trainer, TrainingArguments

torch.manual_seed(0)
SAMPLES = [{"x": torch.randn(3), "labels": torch.randn(2)} for _ in range(16)]


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.linear = torch.nn.Linear(3, 2)

    def forward(self, x, labels):
        return {"loss": (self.linear(x) - labels).square().mean()}


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def train(model, optimizer, loader, backward=torch.Tensor.backward):
    for batch in loader:
        optimizer.zero_grad()
        backward(model(**batch)["loss"])
        optimizer.step()


def own_share():
    return DataLoader(SAMPLES, 2, sampler=DistributedSampler(SAMPLES, shuffle=False))


def one_process():
    model = Regression()
    train(model, sgd(model), DataLoader(SAMPLES, 4))
    return model.linear.weight


def accelerate():
    accelerator, model = Accelerator(cpu=True), Regression()
    train(*accelerator.prepare(model, sgd(model), DataLoader(SAMPLES, 2)), accelerator.backward)
    return model.linear.weight


def ddp():
    model = Regression()
    train(DistributedDataParallel(model), sgd(model), own_share())
    return model.linear.weight


def fsdp2():
    model = fully_shard(Regression(), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    train(model, sgd(model), own_share())
    return model.linear.weight.full_tensor()


def trainer():
    model = Regression()
    options = {"per_device_train_batch_size": 2, "num_train_epochs": 1, "learning_rate": 0.1}
    arguments = TrainingArguments("out", use_cpu=True, save_strategy="no", disable_tqdm=True, **options)
    Trainer(model, arguments, train_dataset=SAMPLES).train()
    return model.linear.weight


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Regression()

    def training_step(self, batch):
        assert not psutil.Process().children(), "Lightning has started a job of its own"
        return self.model(**batch)["loss"]

    def configure_optimizers(self):
        return sgd(self)


def lit():
    module = Lit()
    options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "max_epochs": 1, "barebones": True}
    lightning.Trainer(**options).fit(module, own_share())
    return module.model.linear.weight


weights = {
    kind.__name__: kind().flatten().tolist() for kind in (one_process, accelerate, ddp, fsdp2, trainer, lit)
}
os.write(1, f"REPORT {json.dumps({'rank': dist.get_rank(), 'weights': weights})}\n".encode())
dist.barrier()
