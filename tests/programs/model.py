"""The parts of a program that are the same in a job and in one process. Nothing here uses gradwire."""

import torch
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

from tests.programs.data import WIDTH

MAX_NORM, TABLE_RATE = 0.4, 0.1
# Large, so that adaptive optimizers neither hide a gradient's scale nor magnify its rounding.
EPSILON = 0.05


class NormThenTanh(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).tanh()


class Model(nn.Module):
    """In float64, but for the table, which can only be float32."""

    def __init__(self, program, seed, table):
        super().__init__()
        torch.manual_seed(seed)
        self.program = program
        self.first, self.middle, self.last = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.head = nn.Linear(WIDTH, 2)
        if program.shared:
            self.last.weight = self.middle.weight
        if program.unused:
            self.unused = nn.Linear(WIDTH, 3)
        if program.branch:
            self.branch = nn.Linear(WIDTH, WIDTH)
        if program.norm:
            self.norm = (NormThenTanh if program.norm == "subclass" else nn.BatchNorm1d)(WIDTH, eps=EPSILON)
        self.double()
        self.table = table

    def forward(self, batch):
        hidden = self.first(batch["inputs"]).tanh()
        if self.program.checkpoint:
            hidden = checkpoint(
                self._block, hidden, batch, use_reentrant=self.program.checkpoint == "reentrant"
            )
        else:
            hidden = self._block(hidden, batch)
        if self.program.two_lookups:
            hidden = self._add_rows(hidden, batch, batch["ids"].flip(1) // 2)
        if self.program.branch and (chosen := batch["takes_branch"]).any():
            hidden = hidden.index_add(0, chosen.nonzero()[:, 0], self.branch(hidden[chosen]).tanh())
        return self.head(self.last(hidden).tanh())

    def _block(self, hidden, batch):
        if self.program.table:
            hidden = self._add_rows(hidden, batch, batch["ids"])
        hidden = self.middle(hidden)
        if self.program.norm:
            hidden = self.norm(hidden.transpose(1, 2)).transpose(1, 2)
        return hidden.tanh()

    def _add_rows(self, hidden, batch, ids):
        if not (chosen := batch["has_ids"]).any() and self.program.sparse_ids:
            return hidden
        rows = self.table(ids[chosen]).double()
        rows = rows if rows.dim() == 3 else rows[:, None].expand(-1, hidden.shape[1], -1)
        if self.program.overflow == "table" and rows.requires_grad:
            rows.register_hook(lambda gradient: gradient * batch["gain"][chosen, None, None])
        return hidden.index_add(0, chosen.nonzero()[:, 0], rows)

    def dense(self):
        return {name: value for name, value in self.named_parameters() if not name.startswith("table.")}

    def freeze_table(self, epoch):
        if self.program.frozen == "by its parent":
            self.requires_grad_(False)
            for parameter in self.dense().values():
                parameter.requires_grad_(True)
        elif self.program.frozen:
            self.table.requires_grad_(self.program.frozen == "for one epoch" and epoch > 0)

    def add_hook(self, moment):
        if self.program.hook != moment:
            return
        if moment == "post-accumulate":
            self.middle.weight.register_post_accumulate_grad_hook(_mask_in_place)
        else:
            self.middle.weight.register_hook(torch.tril)


def _mask_in_place(parameter):
    parameter.grad.tril_()


def make_optimizer(program, model):
    parameters = list(model.dense().values())
    if program.two_groups:
        parameters = [{"params": parameters[1::2], "lr": 0.02}, {"params": parameters[::2]}]
    kind, options = {
        "sgd": (optim.SGD, {"lr": 0.1}),
        "momentum": (optim.SGD, {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.1}),
        "adam": (optim.Adam, {"lr": 0.05, "eps": EPSILON}),
        "adamw": (optim.AdamW, {"lr": 0.05, "eps": EPSILON, "weight_decay": 0.1, "fused": True}),
        "rmsprop": (optim.RMSprop, {"lr": 0.01, "eps": EPSILON, "momentum": 0.5}),
        "adagrad": (optim.Adagrad, {"lr": 0.1, "eps": EPSILON}),
    }[program.optimizer]
    return kind(parameters, **options)


def make_scheduler(program, optimizer):
    if program.scheduler == "exponential":
        return lr_scheduler.ExponentialLR(optimizer, 0.8)
    if program.scheduler == "cosine":
        return lr_scheduler.CosineAnnealingLR(optimizer, 20)
    return lr_scheduler.LambdaLR(optimizer, lambda step: 2 / (2 + step)) if program.scheduler else None


def make_scaler(program):
    return torch.amp.GradScaler("cpu", init_scale=256.0, growth_interval=2, enabled=bool(program.scaler))


def zero_grad(program, model, optimizer):
    if program.zero_grad == "model":
        model.zero_grad()
    else:
        optimizer.zero_grad(set_to_none=program.zero_grad != "to zeros")


def losses_of(program, model, batch, divisor):
    """One loss for each backward pass: a sum over the batch's tokens, over `divisor`."""
    if program.losses == "gradient penalty":
        batch = {**batch, "inputs": batch["inputs"].detach().requires_grad_()}
    scores, extras = model(batch).unbind(2)
    errors = (scores - batch["targets"]).square()
    terms = [errors * batch["gain"][:, None] if program.overflow == "loss" else errors]
    if program.losses == "gradient penalty":
        (slopes,) = torch.autograd.grad(scores.sum(), batch["inputs"], create_graph=True)
        terms.append((slopes.square().sum(2) - 1).square())
    elif program.losses:
        terms.append((extras + batch["targets"]).square() / 2)
    losses = [(term * batch["mask"]).sum() / divisor for term in terms]
    return losses if program.losses == "two passes" else [sum(losses)]


def backward(program, model, loss):
    keeps_graph = program.losses == "two passes"
    if not program.by_hand:
        loss.backward(retain_graph=keeps_graph)
        return
    parameters = list(model.dense().values())
    gradients = torch.autograd.grad(loss, parameters, retain_graph=keeps_graph, allow_unused=True)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        if gradient is not None:
            parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient


def finish_step(program, model, optimizer, scaler, scheduler):
    """All that follows backward. Gives the norm that clipping found, if any."""
    norm = None
    # Until gradients have been averaged, a rank with no samples has none.
    if program.hook == "edit" and not (program.no_sync == "always" and model.middle.weight.grad is None):
        _mask_in_place(model.middle.weight)
    if program.clip:
        scaler.unscale_(optimizer)
        if program.clip == "torch's":
            norm = nn.utils.clip_grad_norm_(model.dense().values(), MAX_NORM)
        else:
            norm = optimizer.clip_grad_norm_(MAX_NORM, 2 if program.clip == "2-norm" else torch.inf)
    scaler.step(optimizer)
    scaler.update()
    if scheduler:
        scheduler.step()
    return norm
