"""Training loops that run on a model with tables, and on its plain twin in one process."""

import contextlib
import copy
import logging
from unittest import mock

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradwire as gw
from tests.kv.helpers import seeded

RATE, BATCH, ROWS = 0.1, 6, 12


class Model(nn.Module):
    """The bag's table grows."""

    def __init__(self, store="dist_sync", reduce="mean"):
        super().__init__()
        store = gw.kv.create(store)
        rescale = 1 if reduce == "mean" else 1 / gw.size()
        self.sgd = gw.kv.optimizer("sgd", learning_rate=RATE, rescale_grad=rescale)
        options = {"optimizer": self.sgd, "reduce": reduce, "seed": 0}
        self.words = gw.kv.Embedding(ROWS, 3, store, **options)
        self.inner = nn.ModuleDict()
        self.inner["bag"] = gw.kv.EmbeddingBag(None, 3, store, max_bytes=1 << 16, **options)
        torch.manual_seed(0)
        self.head = nn.Linear(3, 1)

    def forward(self, ids, *, looks_up=True, reentrant=None):
        def block(hidden):
            return (hidden + torch.mul(*self.look_up(ids))).tanh()

        hidden = ids[:, :1].sin().expand(-1, 3).requires_grad_(torch.is_grad_enabled())
        for _ in range(2 if looks_up else 0):
            hidden = (
                block(hidden) if reentrant is None else checkpoint(block, hidden, use_reentrant=reentrant)
            )
        return self.head(hidden)

    def look_up(self, ids):
        return self.words(ids[:, 0]), self.inner["bag"](ids)

    def twin(self):
        twin = Model.__new__(Model)
        nn.Module.__init__(twin)
        twin.words = self.words.to_embedding()
        twin.inner = nn.ModuleDict({"bag": self.inner["bag"].to_embedding_bag(torch.arange(ROWS))})
        twin.head = copy.deepcopy(self.head)
        return twin


def batch(number):
    return (seeded(number, BATCH, 2).abs() * 40).long() % ROWS


def own(ids):
    return ids.tensor_split(gw.size())[gw.rank()]


class Run:
    """What a program may use. In one process, `share` is the whole batch and `no_sync` does nothing."""

    def __init__(self, model, optimizer, *, network=None, share=None, no_sync=contextlib.nullcontext):
        self.model, self.optimizer, self.no_sync = model, optimizer, no_sync
        self.network = network or model
        self.is_plain, self.share = share is None, share or (lambda ids: ids)

    def loss(self, number, **options):
        return (self.network(self.share(batch(number)), **options) - 2).square().mean()


def plain_steps(run, **options):
    for step in range(3):
        run.optimizer.zero_grad()
        run.loss(step, **options).backward()
        run.optimizer.step()


def reentrant_checkpoints(run):
    plain_steps(run, reentrant=True)


def other_checkpoints(run):
    plain_steps(run, reentrant=False)


def accumulation(run):
    for step in range(3):
        with run.no_sync() if step else contextlib.nullcontext():
            run.loss(step).backward()
        run.loss(step + 10).backward()
        run.optimizer.step()
        run.optimizer.zero_grad(set_to_none=step != 1)


def dropped_gradients(run):
    for step, drop in enumerate([run.optimizer.zero_grad, run.model.zero_grad]):
        for set_to_none in (True, False):
            run.loss(step + 10).backward()
            loss = run.loss(step)
            drop(set_to_none=set_to_none)
            loss.backward()
            run.optimizer.step()
            drop()


def loss_scale(run, *, unscales=False):
    scaler = torch.amp.GradScaler("cpu", init_scale=256.0)
    for step in range(4):
        run.optimizer.zero_grad()
        for part in range(2):
            scaler.scale(run.loss(step + 10 * part) * (1e38 if (step, part) == (1, 0) else 1)).backward()
        if unscales:
            scaler.unscale_(run.optimizer)
        scaler.step(run.optimizer)
        scaler.update()


def unscaled_by_the_script(run):
    loss_scale(run, unscales=True)


def closures(run):
    def closure():
        run.optimizer.zero_grad()
        (loss := run.loss(0)).backward()
        return loss

    run.optimizer.step(closure)
    run.optimizer.step(closure=closure)


def frozen_and_thawed(run):
    run.model.requires_grad_(False)
    run.model.head.requires_grad_(True)
    plain_steps(run)
    run.model.inner.requires_grad_()
    plain_steps(run)


def skipped_lookups(run):
    """In turn the first worker, all workers and none skip the tables."""
    for step, skipping in enumerate([{0}, set(range(gw.size())), set()]):
        run.optimizer.zero_grad()
        shares = dict(enumerate(batch(step).tensor_split(gw.size())))
        ranks = list(shares) if run.is_plain else [gw.rank()]
        outputs = [run.network(shares[rank], looks_up=rank not in skipping) for rank in ranks]
        torch.cat(outputs).square().mean().backward()
        run.optimizer.step()


ANY_WRAPPER = [
    plain_steps,
    reentrant_checkpoints,
    other_checkpoints,
    accumulation,
    dropped_gradients,
    loss_scale,
    unscaled_by_the_script,
    closures,
    frozen_and_thawed,
    skipped_lookups,
]


def compare(program, wrap, *, model=None, **options):
    """`wrap(model, optimizer)` gives the distributed `Run`. Returns what gradwire has warned of."""
    model = model or Model()
    twin = model.twin()
    model.words.store.barrier()
    program(Run(twin, torch.optim.SGD(twin.parameters(), RATE, **options)))
    with warnings() as logged:
        run = wrap(model, torch.optim.SGD(model.parameters(), RATE, **options))
        program(run)
    torch.testing.assert_close(model.twin().state_dict(), twin.state_dict())
    return logged


@contextlib.contextmanager
def warnings():
    logged = []
    logger = logging.getLogger("gradwire")
    with mock.patch.object(logger, "warning", lambda text, *values: logged.append(text % values)):
        yield logged
