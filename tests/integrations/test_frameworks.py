"""Trainer, Accelerate and Lightning on two workers, against plain PyTorch in one process.

The frameworks take long to import, so all tests share one job, and this process imports none of them.
"""

import itertools
import os
import re
import runpy

import pytest
import torch
from torch.nn.functional import mse_loss
from torch.testing import assert_close

import gradwire as gw
from tests.feed.helpers import feeds_of
from tests.support.pool import Pool
from tests.support.requirements import ROOT

pytestmark = pytest.mark.slow

# Global batches of 5, 5, 5, 5 and 1: unequal shares, and then an empty one.
SIZE, STEPS, EPOCHS, RATE = 21, 5, 3, 0.1
OPTIONS = {"global_batch_size": 5, "shuffle": True, "seed": 3, "empty_share": "pad"}


@pytest.fixture(scope="module")
def job():
    with Pool(workers=2, as_torchrun=True) as pool:
        yield pool


class Samples:
    """Notes what is loaded. Texts differ in how many of their tokens count."""

    def __init__(self, kind):
        self.kind, self.loaded = kind, []

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        self.loaded.append(index)
        if self.kind == "points":
            return {"inputs": torch.randn(3), "labels": torch.randn(1)}
        tokens = torch.randint(16, (6,))
        labels = torch.full_like(tokens, -100)
        labels[1 : 2 + index % 5] = tokens[1 : 2 + index % 5]
        return {"input_ids": tokens, "labels": labels}


class Line(torch.nn.Linear):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(3, 1)

    def forward(self, inputs, labels):
        return {"loss": mse_loss(super().forward(inputs), labels)}


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))


@pytest.fixture(scope="module")
def epochs():
    """The global batches, by kind of sample. Made here, since a worker's feed would find its peers."""
    feeds = {kind: feeds_of(1, Samples(kind), **OPTIONS)[0] for kind in ("texts", "points")}
    return {kind: [list(feed) for _ in range(EPOCHS)] for kind, feed in feeds.items()}


def trained_alone(model, epochs, accumulated, loss_of):
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    for batches in map(iter, epochs):
        while group := list(itertools.islice(batches, accumulated)):
            optimizer.zero_grad()
            loss_of(model, group).backward()
            optimizer.step()
    return model.state_dict()


def mean_over_tokens(model, group):
    return model(**{name: torch.cat([batch[name] for batch in group]) for name in group[0]}).loss


def summed_losses(model, group):
    return sum(model(**batch)["loss"] for batch in group)


def loaded_after(batches):
    """What this worker loads in all epochs, but for so many batches."""
    samples = Samples("points")
    feed = feeds_of(2, samples, **OPTIONS)[gw.rank()]
    for number, _ in enumerate(itertools.chain(*[feed] * EPOCHS), 1):
        if number == batches:
            samples.loaded.clear()
    return samples.loaded


@pytest.mark.parametrize("kind", ["texts", "points"])
def test_trainer_equals_one_process_and_resumes_without_replay(job, epochs, tmp_path, kind):
    def run():
        from transformers import TrainingArguments

        from gradwire.integrations.transformers import FeedTrainer

        class OwnLoss(FeedTrainer):
            def compute_loss(self, model, inputs, **_):
                return model(**inputs)["loss"]

        build = gpt2 if kind == "texts" else Line

        def train(folder, checkpoint=None, **options):
            arguments = TrainingArguments(
                tmp_path / folder,
                use_cpu=True,
                num_train_epochs=EPOCHS,
                gradient_accumulation_steps=2,
                optim="sgd",
                learning_rate=RATE,
                lr_scheduler_type="constant",
                max_grad_norm=0,
                save_steps=1,
                disable_tqdm=True,
            )
            model, samples = build(), Samples(kind)
            feed = gw.Feed(samples, **OPTIONS | options)
            (FeedTrainer if kind == "texts" else OwnLoss)(model, arguments, train_dataset=feed).train(
                checkpoint
            )
            gw.barrier()
            return model.state_dict(), samples.loaded

        def mean_of_means(model, group):
            return summed_losses(model, group) / len(group)

        expected = trained_alone(
            build(), epochs[kind], 2, mean_over_tokens if kind == "texts" else mean_of_means
        )
        for step, batches in [(0, 0), (2, 4), (3, STEPS), (4, STEPS + 2)]:
            weights, loaded = train(
                f"from-{step}", str(tmp_path / f"from-0/checkpoint-{step}") if step else None
            )
            assert_close(weights, expected)
            assert loaded == loaded_after(batches)
        with pytest.raises(gw.UsageError, match="same data, global_batch_size"):
            train("other", str(tmp_path / "from-0/checkpoint-2"), global_batch_size=2)

    job.run(run)


def test_accelerate_equals_one_process_and_resumes_without_replay(job, epochs, tmp_path):
    def run():
        from accelerate import Accelerator, skip_first_batches

        from gradwire.integrations.accelerate import prepare_feed

        def train(batches):
            accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
            line, samples = Line(), Samples("points")
            feed = gw.Feed(samples, **OPTIONS)
            loader = prepare_feed(accelerator, feed)
            model, optimizer = accelerator.prepare(line, torch.optim.SGD(line.parameters(), lr=RATE))
            if batches:
                accelerator.load_state(tmp_path / str(batches))
            taken = batches
            for _ in range(feed.epoch, EPOCHS):
                for batch in loader:
                    with accelerator.accumulate(model):
                        accelerator.backward(model(**batch)["loss"] * loader.weight)
                        optimizer.step()
                        optimizer.zero_grad()
                    taken += 1
                    if not batches:
                        accelerator.save_state(tmp_path / str(taken))
            gw.barrier()
            return line.state_dict(), samples.loaded

        expected = trained_alone(
            Line(), epochs["points"], 2, lambda model, group: summed_losses(model, group) / 2
        )
        for batches in (0, 4, STEPS, STEPS + 2):
            weights, loaded = train(batches)
            assert_close(weights, expected)
            assert loaded == loaded_after(batches)
        with pytest.raises(gw.UsageError, match="prepare_feed"):
            next(iter(skip_first_batches(gw.Feed(Samples("points"), **OPTIONS).as_loader(), 1)))

    job.run(run)


def fit(folder, checkpoint=None, saving=None, validates=False, **options):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    from gradwire.integrations.lightning import FeedCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.line = Line()

        def training_step(self, batch):
            return self.line(**batch)["loss"]

        def validation_step(self, batch):
            validated.extend(batch.tolist())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=RATE)

    module, samples, validated = Module(), Samples("points"), []
    loaders = [gw.Feed(samples, **OPTIONS), *[gw.Feed(range(12), global_batch_size=2)] * validates]
    saver = [] if saving is None else [ModelCheckpoint(folder, "{step}", save_top_k=-1, **saving)]
    lightning.Trainer(
        accelerator="cpu",
        strategy="ddp",
        devices=2,
        callbacks=[FeedCallback(), *saver],
        enable_checkpointing=bool(saver),
        enable_progress_bar=False,
        enable_model_summary=False,
        logger=False,
        **options,
    ).fit(module, *(feed.as_loader() for feed in loaders), ckpt_path=checkpoint)
    gw.barrier()
    if validates and not checkpoint:  # the check before training takes two batches
        share = list(range(gw.rank(), 12, 2))
        assert validated == share[:2] + share * EPOCHS
    return module.line.state_dict(), samples.loaded


@pytest.mark.parametrize("validates", [False, True])
@pytest.mark.parametrize("end", [{"max_epochs": EPOCHS}, {"max_steps": EPOCHS * STEPS}], ids=str)
@pytest.mark.parametrize(
    ("saving", "steps"),
    [({"every_n_train_steps": 1}, [3, STEPS, STEPS + 2]), ({}, [STEPS, 2 * STEPS])],
    ids=str,
)
def test_lightning_equals_one_process_and_resumes_without_replay(
    job, epochs, tmp_path, saving, steps, end, validates
):
    def run():
        expected = trained_alone(Line(), epochs["points"], 1, summed_losses)
        for step in [0, *steps]:
            start = {"checkpoint": tmp_path / f"step={step}.ckpt"} if step else {"saving": saving}
            weights, loaded = fit(tmp_path, validates=validates, **start, **end)
            assert loaded == loaded_after(step), step
            assert_close(weights, expected)

    job.run(run)


def test_lightning_finishes_an_epoch_that_max_steps_cut_short(job, epochs, tmp_path):
    def run():
        fit(tmp_path, saving={}, max_steps=STEPS + 2)
        weights, loaded = fit(tmp_path, tmp_path / f"step={STEPS + 2}.ckpt", max_steps=EPOCHS * STEPS)
        assert loaded == loaded_after(STEPS + 2)
        assert_close(weights, trained_alone(Line(), epochs["points"], 1, summed_losses))

    job.run(run)


def test_a_framework_that_trains_on_fewer_workers_than_share_the_feed_is_refused():
    from gradwire.integrations.loading import loader_for

    with pytest.raises(gw.UsageError, match="shared by 2 workers, but the framework trains on 1"):
        loader_for(feeds_of(2, Samples("points"), **OPTIONS)[0], 1)


@pytest.mark.parametrize(("page", "number"), [("huggingface", 0), ("huggingface", 1), ("lightning", 0)])
def test_the_pages_programs_end_with_one_model_on_all_workers_and_after_a_restart(
    job, tmp_path, page, number
):
    text = (ROOT / "docs" / f"{page}.md").read_text()
    (tmp_path / "train.py").write_text(re.findall(r"```python\n(.*?)```", text, re.S)[number])

    def run():
        before = os.getcwd()
        os.chdir(tmp_path)
        try:
            script = runpy.run_path("train.py")
        finally:
            os.chdir(before)
        gw.barrier()
        return script["model"].state_dict()

    first, second = job.run(run), job.run(run)
    assert any(path.is_dir() and any(path.iterdir()) for path in tmp_path.iterdir()), "no checkpoint"
    assert_close([*first, *second], [first[0]] * 4)
