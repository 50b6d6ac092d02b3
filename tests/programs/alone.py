"""The reference: a program in plain PyTorch, in one process, on the global batches."""

from itertools import chain

import torch
from torch import nn, optim

from tests.programs import model as parts
from tests.programs.data import Data, windows


def train(program, first_rows):
    """Gives the final weights and buffers, and each step's gradient norm, by name."""
    data, table = Data(program), _make_table(program, first_rows)
    model = parts.Model(program, program.seed, table)
    dense = parts.make_optimizer(program, model)
    scheduler, scaler = parts.make_scheduler(program, dense), parts.make_scaler(program)
    optimizer = _Together([dense, _table_optimizer(program, table)] if table else [dense])
    for moment in ("before wrapping", "after wrapping", "post-accumulate"):
        model.add_hook(moment)
    found, save_point = {}, data.save_point()
    for epoch in range(program.epochs):
        model.freeze_table(epoch)
        # Only under `join` do the global batches depend on the number of workers.
        workers, _ = program.resume_as if save_point and epoch >= save_point[0] else program.job
        batches = [data.batch([*chain(*filter(None, shares))]) for shares in data.shares(epoch, workers)]
        for step, window in enumerate(windows(batches, program.accumulate)):
            if program.discards:
                parts.losses_of(program, model, window[0], 1)[0].backward()
            parts.zero_grad(program, model, optimizer)
            counts = [int(batch["mask"].sum()) for batch in window]
            for batch, count in zip(window, counts, strict=True):
                passes = 2 if program.losses == "two passes" else 1
                divisor = max(passes * sum(counts), 1) if program.weighted else count * program.accumulate
                for loss in parts.losses_of(program, model, batch, divisor):
                    parts.backward(program, model, scaler.scale(loss))
            if (norm := parts.finish_step(program, model, optimizer, scaler, scheduler)) is not None:
                found[f"norm in epoch {epoch}, step {step}"] = norm
    found |= {"loss scale": torch.tensor(scaler.get_scale())}
    return found | dict(model.named_parameters()) | dict(model.named_buffers())


class _Together:
    """The dense layers' optimizer and the table's, which are clipped together and skip the same steps."""

    def __init__(self, optimizers):
        self._optimizers = optimizers
        self.param_groups = [group for optimizer in optimizers for group in optimizer.param_groups]

    def zero_grad(self, set_to_none):
        for optimizer in self._optimizers:
            optimizer.zero_grad(set_to_none)

    def step(self):
        for optimizer in self._optimizers:
            optimizer.step()

    def clip_grad_norm_(self, max_norm, norm_type):
        parameters = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        norm = nn.utils.get_total_norm([p.grad.to_dense().double() for p in parameters], norm_type)
        for parameter in parameters:
            parameter.grad = parameter.grad * (max_norm / (norm + 1e-6)).clamp(max=1).item()
        return norm


def _make_table(program, rows):
    options = {"freeze": False, "sparse": program.table_optimizer == "adam"}
    if program.table == "embedding":
        return nn.Embedding.from_pretrained(rows.clone(), **options)
    return program.table and nn.EmbeddingBag.from_pretrained(rows.clone(), mode=program.table[4:], **options)


def _table_optimizer(program, table):
    """The counterparts that `docs/mxnet.md` names."""
    parameters, rate = table.parameters(), parts.TABLE_RATE
    if program.table_optimizer == "adam":
        return optim.SparseAdam(parameters, rate, eps=parts.EPSILON)
    if program.table_optimizer == "adagrad":
        return optim.Adagrad(parameters, rate, eps=0, initial_accumulator_value=parts.EPSILON)
    return optim.SGD(parameters, rate)
