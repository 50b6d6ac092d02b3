"""What a worker records, and that recording never gets in the way."""

import logging
import math
import os
import shutil
import threading
import time

import numpy as np
import pytest
import torch

import gradwire as gw
from gradwire.report.run import Run
from gradwire.runtime.context import context
from gradwire.trace import recorder, runs
from gradwire.trace.meter import meter
from tests.support.jobs import wait_until
from tests.support.pool import shared_pool
from tests.trace.support import STEPS, Recorded, SlowSGD, record, recording, train


def quick(steps=3):
    train(lambda step: 0, batches=[torch.ones(1, 4)] * steps)


def with_horovod():
    import horovod.torch as hvd

    hvd.init()
    model = torch.nn.Linear(4, 100, bias=False)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), model.named_parameters())
    return model, optimizer.zero_grad, optimizer.step


def with_kvstore():
    model = torch.nn.Linear(4, 100, bias=False)
    trainer = gw.kv.Trainer(model, "sgd", kvstore="dist_async")
    return model, trainer.zero_grad, lambda: trainer.step(1)


@pytest.mark.parametrize(
    ("build", "api", "nbytes"), [(with_horovod, "horovod", 1600), (with_kvstore, "kv", 3200)]
)
def test_other_optimizers_are_recorded(tmp_path, build, api, nbytes):
    def job():
        model, zero_grad, step = build()
        for _ in range(STEPS + 1):
            time.sleep(0.01)
            zero_grad()
            model(torch.ones(4)).sum().backward()
            step()

    found = record(shared_pool(2), tmp_path, job)
    assert found.total.steps == 2 * STEPS and found.run.facts["api"] == api
    assert (
        found.per_step("compute") >= 0.01 and found.per_step("communication") and found.per_step("optimizer")
    )
    assert found.total.moved_bytes == found.total.steps * nbytes


@pytest.mark.alone
def test_two_optimizers_share_a_step_and_the_phases_add_up_to_the_clock(tmp_path):
    first, second = (SlowSGD([torch.nn.Parameter(torch.ones(50))]) for _ in range(2))
    ends = []
    with recording(tmp_path):
        for _ in range(4):
            first.step()
            ends.append(time.monotonic())
            second.step()
        time.sleep(0.2)  # what follows the last step is no part of any
    found = Recorded(tmp_path)
    assert (found.total.step, found.total.steps) == (4, 3) and found.per_step("optimizer") >= 0.02
    assert found.total.duration_s == pytest.approx(ends[-1] - ends[0], abs=0.02)


def test_a_closure_is_compute_and_another_threads_wait_is_nothing(tmp_path):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])
    with recording(tmp_path):
        for _ in range(3):
            thread = threading.Thread(target=meter.waited, args=[time.monotonic() - 5])
            thread.start(), thread.join()
            optimizer.step(lambda: time.sleep(0.01))
    found = Recorded(tmp_path)
    assert (
        found.per_step("compute") >= 0.01
        and found.per_step("optimizer") == found.per_step("communication") == 0
    )


def test_metrics_keep_their_values_and_steps(tmp_path):
    weight = torch.ones(1, requires_grad=True)
    with recording(tmp_path):
        gw.log(before=1)
        quick()
        gw.log(loss=weight * 2, rate=np.float32(0.5), array=np.array([3]), done=True, lost=math.nan)
        gw.log(step=70, loss=-math.inf)
    found = {name: [point[:2] for point in own[0]] for name, own in Run.read(tmp_path).metrics().items()}
    assert math.isnan(found.pop("lost")[0][1])
    assert found == {
        "before": [(0, 1)],
        "loss": [(3, 2), (70, -math.inf)],
        "rate": [(3, 0.5)],
        "array": [(3, 3)],
        "done": [(3, 1)],
    }


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"loss": torch.ones(2)}, r"loss=\.\.\..*shape \(2,\)"),
        ({"loss": "0.5"}, "real number"),
        ({"loss": None}, "real number"),
        ({"loss": 1j}, "real number"),
        ({"step": 1.5}, "whole number"),
        ({"x" * 201: 1}, "200 characters"),
        ({f"loss {n}": 1 for n in range(257)}, "256 different names"),
    ],
)
def test_what_is_no_metric_is_refused(tmp_path, arguments, complaint):
    with recording(tmp_path), pytest.raises(gw.UsageError, match=complaint):
        gw.log(**arguments)


def test_a_flood_of_values_is_averaged(tmp_path):
    with recording(tmp_path):
        for step in range(50_000):
            gw.log(step=step, value=step)
    points = Run.read(tmp_path).metrics()["value"][0]
    assert len(points) < 15_000 and points[-1].step == 49_999
    assert points[:4096] == [(step, step, 1) for step in range(4096)]
    assert sum(value * weight for _, value, weight in points) == pytest.approx(sum(range(50_000)))


def test_nothing_is_written_without_steps_or_when_switched_off(tmp_path):
    with recording(tmp_path / "idle"):
        gw.allreduce(torch.ones(1))
    with recording(tmp_path / "off", GRADWIRE_RECORD="0"):
        quick()
        gw.log(loss=1)
    assert not list(tmp_path.iterdir())


def test_a_folder_that_cannot_be_made_or_vanishes_costs_one_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    with caplog.at_level(logging.WARNING, "gradwire"):
        with recording(tmp_path / "file" / "runs"):
            quick()
        with recording(tmp_path / "runs"):
            quick()
            wait_until(
                lambda: any(f.read_text().count("window") for f in tmp_path.glob("runs/*/*.jsonl")), "a write"
            )
            shutil.rmtree(tmp_path / "runs")
            quick()
    warnings = [entry.getMessage() for entry in caplog.records]
    assert len(warnings) == 2 and all("worker 0 trains on without its records" in text for text in warnings)


def test_a_disk_that_hangs_holds_up_neither_the_steps_nor_the_exit(tmp_path, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(recorder.RecordFile, "append", lambda *_: released.wait(60))
    monkeypatch.setattr(recorder, "_CLOSE_TIMEOUT_S", 0.05)
    with recording(tmp_path):
        quick(20)
        thread = context.recorder._thread
    assert thread.is_running
    released.set()


def test_old_runs_go_but_for_live_ones_and_the_users_files(tmp_path):
    names = [f"2020010{day}-000000-abcdef" for day in range(1, 6)]
    for name in (*names, "my best run"):
        (tmp_path / name / "tensorboard").mkdir(parents=True)
        for file in ("worker-0-a.jsonl", "report.html"):
            (tmp_path / name / file).touch()
            if name != names[1]:
                os.utime(tmp_path / name / file, (0, 0))
    (tmp_path / names[2] / "notes.txt").touch()
    with recording(tmp_path, GRADWIRE_KEEP_RUNS="2"):
        quick()
    assert [run.name for run in runs.list_runs(tmp_path)][:-1] == [names[1], names[4]]
    assert [file.name for file in (tmp_path / names[2]).iterdir()] == ["notes.txt"]
    assert (tmp_path / "my best run" / "report.html").exists() and not (tmp_path / names[0]).exists()


def test_tensorboard_reads_the_metrics_and_times(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with recording(tmp_path, GRADWIRE_TENSORBOARD="1"):
        train(lambda step: 0.01, batches=[torch.ones(1, 4)] * 3, after=lambda: gw.log(loss=meter.step / 4))
    events = EventAccumulator(str(Run.read(tmp_path).folder / "tensorboard" / "worker-0")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("loss")] == [(1, 0.25), (2, 0.5), (3, 0.75)]
    assert events.Scalars("ms per step/compute")[0].value >= 10


def test_a_compiled_step_gets_no_graph_break_from_the_hooks(tmp_path):
    class Descent(torch.optim.Optimizer):
        def step(self):
            weight.sub_(1)

    weight = torch.ones(2)
    optimizer = Descent([weight], {})
    step = torch.compile(lambda: optimizer.step(), backend="eager", fullgraph=True)
    with recording(tmp_path):
        step(), step()
    assert weight.tolist() == [-1, -1]


@pytest.mark.gpu
def test_recording_never_waits_for_the_gpu(tmp_path):
    model = torch.nn.Linear(4, 1).cuda()
    optimizer = gw.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.0), model)
    batch, value = torch.ones(4, device="cuda"), torch.zeros((), device="cuda")

    def step():
        model(batch).sum().backward()
        optimizer.step()
        gw.log(count=value.add_(1))

    with recording(tmp_path):
        for _ in range(8):
            step()
        torch.cuda.synchronize()
        torch.cuda._sleep(3_000_000_000)
        behind_the_sleep = torch.cuda.current_stream().record_event()
        for _ in range(4):
            step()
        assert not behind_the_sleep.query()
    run = Run.read(tmp_path)
    assert [point[:2] for point in run.metrics()["count"][0]] == [(n, n) for n in range(1, 13)]
    assert run.facts["gpu"]


@pytest.mark.gpu
def test_a_wait_in_backwards_own_thread_is_communication(tmp_path):
    def job():
        batches = [torch.ones(1, 4, device=gw.device())] * (STEPS + 1)
        train(lambda step: 0.05 * gw.rank(), batches=batches, model=torch.nn.Linear(4, 4).to(gw.device()))

    early, _ = record(shared_pool(2), tmp_path, job).run.workers()
    assert early.per_step("communication") > 0.03
