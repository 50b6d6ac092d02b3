"""Whole objects that the first release saved with `torch.save`. The file names their classes' old modules."""

import pickle
from pathlib import Path

import torch
from torch.testing import assert_close

import gradwire as gw
import horovod.torch as hvd

FIXTURE = Path(__file__).with_name("fixtures") / "pickles-v1.pt"


def test_a_released_model_optimizer_and_sampler_load_and_carry_on():
    saved = torch.load(FIXTURE, weights_only=False)
    model, optimizer, x = saved["model"], saved["optimizer"], saved["x"]
    assert [type(layer) for layer in model[1:]] == [gw.SyncBatchNorm, gw.SyncBatchNorm, hvd.SyncBatchNorm]
    assert type(optimizer) is type(saved["horovod_optimizer"]) is torch.optim.SGD
    hvd.init()
    try:
        model(x).sin().sum().backward()
        optimizer.step()
        assert_close(model.eval()(x), saved["output_after_a_step"])
        assert list(saved["sampler"]) == saved["order"]
    finally:
        hvd.shutdown()
        gw.shutdown()


def test_the_hook_that_a_saved_ddp_model_names_is_found():
    assert pickle.loads(b"cgradwire.training.ddp\nddp_hook\n.") is gw.ddp_hook
