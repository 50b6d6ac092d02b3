"""`hvd.elastic`, with real kills. The cases that Horovod passes too are in `contract.py`."""

import json
import re
import threading

import pytest
import torch
from torch import nn

import horovod
import horovod.torch as hvd
from horovod.common.elastic import ObjectState, run_fn
from tests.horovod import elastic_job
from tests.horovod.contract import loss_of, network, wrap
from tests.horovod.elastic_job import EPOCHS, SAMPLES, list_hosts
from tests.horovod.test_differences import on_ranks
from tests.support.jobs import finish, gradwire_run, run_command, started, wait_until
from tests.support.requirements import ROOT


def reports_of(outcome):
    reports = map(json.loads, re.findall(r"\{.*\}", outcome.succeeded().stdout))
    return sorted(reports, key=lambda report: report["ranks"][1])


def check_training(reports):
    """Each sample counted once in each epoch, and the weights are one process's on the same batches."""
    batches = reports[0]["batches"]
    seen = [index for batch in batches for index in batch]
    epochs = [sorted(seen[start : start + SAMPLES]) for start in range(0, len(seen), SAMPLES)]
    assert epochs == [list(range(SAMPLES))] * EPOCHS
    model, optimizer = elastic_job.build(0)
    scheduler = elastic_job.schedule(optimizer)
    for batch in batches:
        optimizer.zero_grad()
        elastic_job.loss_of(model, batch).backward()
        optimizer.step()
        scheduler.step()
    expected = nn.utils.parameters_to_vector(model.parameters()).tolist()
    for report in reports:
        assert report["weights"] == reports[0]["weights"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_a_dropped_host_then_a_kill_below_the_minimum_then_a_new_host(tmp_path):
    list_hosts(tmp_path, "localhost:2\n127.0.0.1:1\n")
    plan = {2: "localhost:2\n", 7: 0}
    flags = ["-np", 3, "--min-np", 2, "--host-discovery-script", f"cat {tmp_path / 'hosts'}"]
    command = ["horovodrun", *flags, "python", elastic_job.__file__, tmp_path, json.dumps(plan)]
    log = tmp_path / "log"
    with log.open("w") as stderr, started(command, stderr=stderr) as job:
        wait_until(lambda: "waiting up to" in log.read_text() or job.poll() is not None, "the wait", 150)
        assert job.poll() is None, log.read_text()
        list_hosts(tmp_path, "localhost:2\n127.0.0.1:1\n")
        survivor, newcomer = reports = reports_of(finish(job))
    check_training(reports)
    assert [len(batch) for batch in survivor["batches"][:9]] == [6, 6, 6, 4, 4, 4, 4, 4, 4]
    assert (survivor["ranks"], survivor["sizes"], survivor["variables"]) == (
        [1, 0],
        [3, 2, 2],
        ["0", "2", "1"],
    )
    assert (newcomer["ranks"], newcomer["sizes"], newcomer["variables"]) == ([1, 1], [2], ["1", "2", "1"])


@pytest.mark.slow
def test_run_shrinks_to_one_worker_and_grows_after_the_cooldown(tmp_path):
    list_hosts(tmp_path, "localhost:2\n")
    (report,) = horovod.run(
        elastic_job.main,
        (tmp_path, {"3": 1, "4": "localhost:2\n"}),
        num_proc=2,
        min_num_proc=1,
        cooldown_range=(1, 1),
        host_discovery_script=f"cat {tmp_path / 'hosts'}",
    )
    check_training([report])
    assert report["sizes"] == [2, 1, 2]


@pytest.mark.slow
def test_a_replacement_for_rank_0_takes_the_survivors_state(tmp_path):
    outcome = gradwire_run("-n", 2, "--max-restarts", 1, elastic_job.__file__, tmp_path, json.dumps({5: 0}))
    replacement, survivor = reports = reports_of(outcome)
    check_training(reports)
    assert (replacement["sizes"], survivor["sizes"]) == ([2], [2, 2])


def test_the_manuals_program_runs_as_printed(tmp_path):
    section = (ROOT / "docs/horovod.md").read_text().partition("## Elastic jobs")[2]
    program, session = re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)[:2]
    command, *output = session.splitlines()
    (tmp_path / "elastic.py").write_text(program)
    outcome = run_command(command.removeprefix("$ ").split(), cwd=tmp_path).succeeded()
    assert outcome.stdout.splitlines() == output and "SIGKILL" in outcome.stderr


@on_ranks()
def test_object_state_rolls_back_and_retries():
    state, seen, resets = ObjectState(hvd.broadcast_object, hvd.rank, items=[hvd.rank()]), [], []
    state.register_reset_callbacks([lambda: resets.append("callback")])

    def train(state):
        seen.append(list(state.items))
        state.items.append(len(seen))
        if len(seen) == 1:
            state.commit()
            state.items.append("lost")
            hvd.allreduce(torch.ones(1 + hvd.rank()))
        if len(seen) == 2 and hvd.rank() == 0:
            state.on_hosts_updated(0, 1)
        state.commit()
        return "done"

    assert run_fn(train, lambda: resets.append("reset"))(state) == "done"
    assert seen == [[0], [0, 1], [0, 1, 2]] and resets == ["reset", "callback"] * 2


@on_ranks()
def test_an_error_that_repeats_is_raised_and_leaves_no_step_half_done():
    model, calls = network(), []
    optimizer = wrap(model)

    @hvd.elastic.run
    def train(state):
        calls.append(hvd.size())
        loss_of(model, 0).backward()
        hvd.allreduce(torch.ones(1 + hvd.rank()), name="wrong")

    with pytest.raises(hvd.HorovodInternalError, match="wrong"):
        train(hvd.elastic.TorchState(model))
    assert calls == [2, 2]
    optimizer.step()


@on_ranks()
def test_plain_values_keep_their_identity_and_need_not_be_copyable():
    losses, model = [1], network()
    state = hvd.elastic.TorchState(model, losses=losses, last=None, parts={"model": model})
    state.last = threading.Lock()
    state.save()
    losses.append(2)
    state.restore()
    assert state.losses is losses and losses == [1] and state.parts["model"] is model


@on_ranks(3)
def test_the_last_sample_is_dealt_to_every_rank():
    sampler = hvd.elastic.ElasticSampler(range(7), shuffle=False)
    sampler.record_batch(0, 2)
    sampler.reset()
    assert list(sampler) == [6]


@pytest.mark.gpu
@on_ranks()
def test_on_gpus():
    device = torch.device("cuda", hvd.local_rank() % torch.cuda.device_count())
    model, seen = network(hvd.rank()).to(device), []
    optimizer = hvd.DistributedOptimizer(torch.optim.Adam(model.parameters()), model.named_parameters())

    @hvd.elastic.run
    def train(state):
        seen.append(model[0].weight.detach().clone())
        model(torch.ones(1, 3, device=device)).sum().backward()
        optimizer.step()
        if len(seen) == 1:
            raise hvd.HorovodInternalError("once")

    train(hvd.elastic.TorchState(model, optimizer))
    torch.testing.assert_close(seen, [network(0)[0].weight.detach().to(device)] * 2)
