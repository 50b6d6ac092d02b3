"""A program as a user would write it for gradwire, with public names only. Every worker runs this."""

from contextlib import nullcontext
from itertools import chain, islice, pairwise

import torch

import gradwire as gw
from tests.programs import model as parts
from tests.programs.data import ROWS, WIDTH, Data, collate_readable


def train(program, folder, is_resuming):
    """Trains to the end, or to the program's checkpoint. Gives what `alone.train` does, and "first rows"."""
    script = _Script(program)
    found = {"first rows": script.rows()} if program.table and not is_resuming else {}
    if is_resuming and not script.state.load(folder):
        raise AssertionError("the checkpoint was not found")
    if script.train_until(None if is_resuming else script.data.save_point()):
        script.state.save(folder)
        return {**found, **script.norms}
    model = script.model
    found |= model.dense() | (dict(model.norm.named_buffers("norm")) if program.norm else {})
    found |= {"table.weight": script.rows()} if program.table else {}
    found |= {"loss scale": torch.tensor(script.scaler.get_scale()), **script.norms}
    return {name: value.detach().clone() for name, value in found.items()}


class _Script:
    def __init__(self, program):
        self.program, self.data, self.norms = program, Data(program), {}
        # Ranks start from different weights, of which rank 0's must win.
        model = parts.Model(program, program.seed + gw.rank(), _make_table(program))
        self.model = gw.SyncBatchNorm.convert_sync_batchnorm(model)
        self.feed = _make_feed(program, self.data)
        self.loader = self.feed.as_loader() if program.loop == "as_loader" else self.feed
        model.add_hook("before wrapping")
        options = {"bucket_bytes": 200, "overlap": True} if program.small_buckets else {}
        self.optimizer = gw.DistributedOptimizer(
            parts.make_optimizer(program, model), model, shard=bool(program.shard), feed=self.feed, **options
        )
        model.add_hook("after wrapping")
        model.add_hook("post-accumulate")
        self.scheduler, self.scaler = (
            parts.make_scheduler(program, self.optimizer),
            parts.make_scaler(program),
        )
        held = {name: getattr(self, name) for name in ("model", "optimizer", "scheduler", "scaler", "feed")}
        self.state = gw.State(**held, epoch=0, step=0)

    def rows(self):
        self.model.table.store.barrier()
        rows = self.model.table.to_embedding(torch.arange(ROWS)).weight.detach()
        self.model.table.store.barrier()
        return rows

    def train_until(self, save_point):
        """Whether it stopped there."""
        program, state = self.program, self.state
        while (state.epoch, state.step) != save_point:
            if state.epoch == program.epochs:
                return False
            self.model.freeze_table(state.epoch)
            with self.optimizer.join() if program.data == "join" else nullcontext():
                batches, left = self._batches(), self._batch_count() - state.step * program.accumulate
                for first in range(0, left, program.accumulate):
                    self._step(batches, min(program.accumulate, left - first))
                    state.step += 1
                    if (state.epoch, state.step) == save_point:
                        return True
                sees_end = not program.takes_len or left < self._batch_count()  # as a resumed loop does
                if sees_end and next(batches, None) is not None:
                    raise AssertionError(f"epoch {state.epoch} has too many batches")
            if program.data == "join" and program.scaler:  # a rank with no batches must be given the state
                steps = self.data.steps_by_rank(gw.size())
                self.scaler.load_state_dict(
                    gw.broadcast_object(self.scaler.state_dict(), steps.index(max(steps)))
                )
            state.epoch, state.step = state.epoch + 1, 0
        return True

    def _own_shares(self):
        shares = (each[gw.rank()] for each in self.data.shares(self.state.epoch, gw.size()))
        return [share for share in shares if share is not None]

    def _batch_count(self):
        return len(self._own_shares() if self.feed is None else self.loader)

    def _batches(self):
        program = self.program
        if program.loop == "set_epoch":
            self.feed.set_epoch(self.state.epoch)
        if self.feed is None:
            batches = map(self.data.batch, self._own_shares()[self.state.step * program.accumulate :])
        else:
            batches = islice(self.loader, len(self.loader) if program.takes_len else None)
        if program.fetch == "one ahead":
            return (batch for batch, _ in pairwise(chain(batches, [None])))
        return batches

    def _step(self, batches, count):
        program, model, optimizer = self.program, self.model, self.optimizer
        window = (next(batches) for _ in range(count))
        for number, batch in enumerate(list(window) if program.fetch == "a step's batches" else window, 1):
            tokens = int(batch["mask"].sum())
            if number == 1:
                if program.discards:
                    parts.losses_of(program, model, batch, 1)[0].backward()
                parts.zero_grad(program, model, optimizer)
            is_local = program.no_sync == "always" or (program.no_sync and number < count)
            with optimizer.no_sync() if is_local else nullcontext():
                # With no tokens the loss is NaN, as a mean of nothing is.
                divisor = tokens if program.weighted else tokens * program.accumulate
                for loss in parts.losses_of(program, model, batch, divisor):
                    with optimizer.weighted(tokens) if program.weighted else nullcontext():
                        parts.backward(program, model, self.scaler.scale(loss))
        if (norm := parts.finish_step(program, model, optimizer, self.scaler, self.scheduler)) is not None:
            self.norms[f"norm in epoch {self.state.epoch}, step {self.state.step}"] = norm.detach()


def _make_table(program):
    if not program.table:
        return None
    options = {"sgd": {}, "adam": {"epsilon": parts.EPSILON}, "adagrad": {"eps": parts.EPSILON}}
    rescale = 1 / gw.size() if program.rescale_grad else 1
    optimizer = gw.kv.optimizer(
        program.table_optimizer,
        learning_rate=parts.TABLE_RATE,
        rescale_grad=rescale,
        **options[program.table_optimizer],
    )
    options = {"optimizer": optimizer, "seed": program.seed} | (
        {} if program.rescale_grad else {"reduce": "mean"}
    )
    rows = None if program.growing else ROWS
    if program.table == "embedding":
        return gw.kv.Embedding(rows, WIDTH, **options)
    return gw.kv.EmbeddingBag(rows, WIDTH, mode=program.table[4:], **options)


def _make_feed(program, data):
    if program.data != "feed":
        return None
    options = {"empty_share": "pad"} if program.pad else {}
    collate = collate_readable if program.drops else None
    return gw.Feed(data, global_batch_size=data.batch_size, collate_fn=collate, **options)
