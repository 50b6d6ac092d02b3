"""Saving and resuming in one process."""

import glob
import random
import sys
import threading

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim import lr_scheduler

import gradwire as gw
from gradwire.state.checkpoint import background, saving
from tests.state.checkpoint.support import assert_identical, folders, loaded_step, marked, seed
from tests.support.jobs import run_command, write_script

RECIPES = {
    "adam": lambda p: (o := torch.optim.AdamW(p, fused=True), lr_scheduler.OneCycleLR(o, 0.1, total_steps=9)),
    "sgd": lambda p: (o := torch.optim.SGD(p, 0.1, momentum=0.9), lr_scheduler.MultiStepLR(o, [2, 5])),
}


def build(recipe="adam", device="cpu"):
    model = nn.Sequential(
        nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Dropout(0.3), nn.Flatten(), nn.Linear(12, 1)
    )
    model.to(device, memory_format=torch.channels_last)
    optimizer, scheduler = RECIPES[recipe](model.parameters())
    scaler = torch.amp.GradScaler(device, growth_interval=2)
    return gw.State(model=model, optimizer=optimizer, scheduler=scheduler, scaler=scaler, step=0, losses=[])


def train(state, until, device="cpu"):
    while state.step < until:
        x = torch.randn(4, 2, 3, 3, device=device) * random.gauss(1, 0.1) + np.random.normal()
        state.optimizer.zero_grad()
        loss = state.model(x).square().mean()
        state.scaler.scale(loss).backward()
        state.scaler.step(state.optimizer)
        state.scaler.update()
        state.scheduler.step()
        state.step += 1
        state.losses.append(loss.item())


@pytest.fixture
def held_writes(monkeypatch):
    """Keeps background saves from writing until this event is set."""
    release, write_files = threading.Event(), saving._Save._write_files
    monkeypatch.setattr(saving._Save, "_write_files", lambda self: release.wait(60) and write_files(self))
    yield release
    release.set()


def check_resume(place, recipe, device, held_writes):
    seed(0)
    undisturbed = build(recipe, device)
    train(undisturbed, 8, device)

    seed(0)
    first = build(recipe, device)
    assert first.load(place) is False
    train(first, 3, device)
    first.save(place, background=True)
    train(first, 8, device)
    held_writes.set()
    first.wait()

    seed(1)
    resumed = build(recipe, device)
    assert resumed.load(place) is True and resumed.step == 3
    train(resumed, 8, device)
    for state in (first, resumed):
        assert_identical(state.model.state_dict(), undisturbed.model.state_dict())
        assert (state.losses, state.scaler.get_scale()) == (
            undisturbed.losses,
            undisturbed.scaler.get_scale(),
        )


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_run_resumes_bit_for_bit_from_a_save_that_training_overtook(place, recipe, held_writes):
    check_resume(place, recipe, "cpu", held_writes)


@pytest.mark.gpu
def test_a_run_on_the_gpu_resumes_bit_for_bit(tmp_path, held_writes):
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        check_resume(tmp_path, "adam", "cuda", held_writes)


def test_weights_load_without_gradwire_whatever_wrapped_the_model(tmp_path):
    def tied():
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.utils.spectral_norm(nn.Linear(2, 2)))
        model[1].weight = model[0].weight
        return model

    model, plain, resumed = tied(), tied(), tied()
    state = gw.State(model=torch.compile(nn.DataParallel(model), backend="eager"))
    state.save(tmp_path, background=True)
    assert gw.State(model=resumed).load(tmp_path)
    (path,) = glob.glob(f"{tmp_path}/checkpoint-*/model.worker-0.safetensors")
    assert_identical(safetensors.torch.load_file(path), dict(model.state_dict()))
    assert_identical(resumed.state_dict(), model.state_dict())
    assert not torch.equal(plain[0].weight, model[0].weight)


def test_loading_unpickles_nothing(tmp_path, monkeypatch):
    state = build()
    train(state, 1)
    state.save(tmp_path)
    resumed, called = build(), set()

    def note(frame, event, function):
        module = (
            getattr(function, "__module__", None) if event == "c_call" else frame.f_globals.get("__name__")
        )
        called.add(f"{module} {type(getattr(function, '__self__', None))}")

    sys.setprofile(note)
    threading.setprofile(note)
    try:
        resumed.load(tmp_path)
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    assert resumed.step == 1 and any("tensor_file" in name for name in called)
    assert [name for name in called if "pickle" in name.lower()] == []


def test_a_state_may_load_some_parts_and_gains_saved_values(tmp_path):
    state = build()
    train(state, 2)
    state.best = 0.25
    state.save(tmp_path)
    partial = gw.State(model=build().model)
    partial.load(tmp_path)
    assert_identical(partial.model.state_dict(), state.model.state_dict())
    assert (partial.best, partial.step) == (0.25, 2) and not hasattr(partial, "optimizer")


@pytest.mark.parametrize(
    ("name", "part", "complaint"),
    [
        ("other", nn.Linear(2, 3), r"weight was saved with the shape \(2, 2\), not \(3, 2\)"),
        ("other", nn.Linear(2, 2, bias=False), "bias is not in the module"),
        ("other", 5, "kind value"),
        ("optimizer", torch.optim.SGD([torch.zeros(1)]), r"groups have \[1\] parameters, not \[2\]"),
        ("added", 0, "nothing was saved under that name"),
    ],
)
def test_a_part_that_does_not_fit_changes_nothing(tmp_path, name, part, complaint):
    saved = marked(1)
    saved.other, saved.optimizer = nn.Linear(2, 2), torch.optim.SGD(saved.model.parameters())
    saved.save(tmp_path)
    state = marked(0)
    setattr(state, name, part)
    with pytest.raises(gw.UsageError, match=f"{name!r} does not fit .*{complaint}"):
        state.load(tmp_path)
    assert state.step == 0 and not state.model.weight.any()


def test_one_checkpoint_can_be_chosen_or_copied(place):
    for step in (1, 2):
        marked(step).save(place)
    gw.storage.copy(folders(place)[0], f"{place}-best")
    assert [loaded_step(url) for url in (folders(place)[0], f"{place}-best/", place)] == [1, 1, 2]


def test_a_chosen_checkpoint_that_is_absent_or_damaged_is_no_reason_to_delete_others(tmp_path):
    absent = "checkpoint-00000009-0123abcd"
    with pytest.raises(gw.storage.DamagedError, match=f"there is no {absent} in .*It holds no checkpoint$"):
        loaded_step(tmp_path / absent)
    marked(1).save(tmp_path)
    with pytest.raises(gw.storage.DamagedError, match=r"The newest there is checkpoint-00000001-\w+$"):
        loaded_step(tmp_path / absent)
    (only,) = folders(tmp_path)
    gw.storage.delete(f"{only}/worker-0.json")
    with pytest.raises(
        gw.storage.DamagedError, match=r"json is missing\. Restore it, or load another"
    ) as caught:
        loaded_step(only)
    assert "delete them" not in str(caught.value)


def test_bad_arguments_are_refused(tmp_path):
    for name in ("save", "commit", "_private", "a/b"):
        with pytest.raises(gw.UsageError, match="cannot be called"):
            gw.State(**{name: 0})
    for keep in (0, -1, 1.5, True):
        with pytest.raises(gw.UsageError, match="keep"):
            marked(0).save(tmp_path, keep=keep)
    (tmp_path / "model.pt").touch()
    for call in (marked(0).save, marked(0).load):
        with pytest.raises(gw.UsageError, match="is a file"):
            call(tmp_path / "model.pt")


@pytest.mark.service
def test_a_mistyped_bucket_is_no_fresh_start_and_a_client_can_be_given(minio, bucket, monkeypatch):
    with pytest.raises(gw.storage.MissingBucketError):
        marked(0).load("s3://absent/run")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    marked(1).save(bucket, client=minio.admin)
    with pytest.raises(gw.storage.CredentialsError):
        marked(0).load(bucket)
    assert marked(0).load(bucket, client=minio.admin)


def test_background_saves_hold_one_copy_however_many_there_are(tmp_path):
    weights = torch.ones(1 << 20)
    state = gw.State(weights=weights, tied=weights)
    background.buffer().release()
    blocks = set()
    for _ in range(3):
        state.save(tmp_path, background=True)
        blocks.add(background.buffer().block)
    state.wait()
    (block,) = blocks
    assert weights.nbytes <= block.nbytes < 1.01 * weights.nbytes


def test_a_background_save_outlives_the_script_and_a_change_of_directory(tmp_path):
    script = """
        import os, threading, torch, gradwire as gw
        from gradwire.state.checkpoint.saving import _Save
        write_files = _Save._write_files
        _Save._write_files = lambda self: threading.main_thread().join() or write_files(self)
        gw.State(weights=torch.ones(10)).save("run", background=True)
        os.chdir("/")
    """
    run_command([sys.executable, write_script(tmp_path, script)], cwd=tmp_path).succeeded()
    state = gw.State()
    assert state.load(tmp_path / "run") and state.weights.sum() == 10
